"""Assembles the grammar of a whole reply: a thought, then constrained text or tool calls."""

import json
import re
from typing import Literal

from ..common.errors import RequestError
from ..text.reasoning import CLOSE, OPEN
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import LLAMA_TAG, Tools
from .parts import Part, json_part, literal
from .vocabulary import token_name

Thought = Literal["none", "optional", "begun"]
TAGS = re.compile(r"(</?\w+>|\[[A-Z_]+\]|<\|\w+\|>)")


def reply_grammar(
    lead: str,
    body: Part | None,
    tools: Tools | None,
    thought: Thought,
    whitespace_pattern: str | None,
    tokenizer: Tokenizer,
) -> str:
    if body and not tools and thought == "none" and not lead:
        return json.dumps({"grammars": [body]})
    lark = Lark(tokenizer)
    parts = [body | {"name": "body"}] if body else []
    answer = "@body"
    if tools:
        for i, (name, schema) in enumerate(tools.schemas.items()):
            parts.append(json_part(schema, whitespace_pattern, "tools") | {"name": f"tool_{i}"})
            lark.rules.append(f"call_{i}: {lark.text(name + tools.format.after_name)} @tool_{i}")
        answer = _tool_rules(lark, tools, has_body=body is not None)
    lark.rules.append(f"answer: {answer}")
    if thought == "none":
        start = f"{literal(lead)} answer" if lead else "answer"
    else:
        rest = f'{lark.until(CLOSE)} "\\n\\n" answer'
        start = rest if thought == "begun" else f"{lark.text(OPEN)} {rest} | answer"
    return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *lark.rules])}, *parts]})


def _tool_rules(lark: "Lark", tools: Tools, has_body: bool) -> str:
    form = tools.format
    lark.rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(tools.schemas))))
    more = f"({lark.text(form.between)} call)*" if tools.parallel else ""
    lark.rules.append(f"calls: {lark.text(form.before_name)} call {more} {lark.text(form.end)}")
    tag = f"({lark.text(LLAMA_TAG)})?" if form.only_at_start and lark.control(LLAMA_TAG) else ""
    called = f"{tag} {lark.text(form.start)} calls"
    if tools.required:
        return called
    if has_body:
        if form.only_at_start:
            message = (
                "This model's tool calls look like JSON replies, so tools and a constraint cannot both be optional"
            )
            raise RequestError(message, "tool_choice")
        return f"{called} | @body"
    if form.only_at_start:
        # The parser reads text, so prose must not spell out what begins a call.
        lark.rules.append(f"PROSE: TEXT & ~(/\\s*/ {literal(LLAMA_TAG)}? {literal(form.start)} TEXT)")
        return f"{called} | PROSE"
    return f"{lark.until(form.start)} calls | TEXT"


class Lark:
    """Writes tags as the model does: as one token where it has one, and else as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.rules = ["TEXT: /(?s:.*)/"]

    def control(self, tag: str) -> str | None:
        token = self._tokenizer.backend.token_to_id(tag)
        return token_name(token) if token in self._tokenizer.control_ids else None

    def text(self, text: str) -> str:
        pieces = [self.control(piece) or literal(piece) for piece in TAGS.split(text) if piece]
        return " ".join(pieces)

    def until(self, tag: str) -> str:
        """Any text, then the tag. Spelled out it counts too, since the reply is parsed as text."""
        rule = f"until_{len(self.rules)}"
        self.rules.append(f"{rule}[lazy]: TEXT {literal(tag)}")
        return f"({rule} | TEXT {token})" if (token := self.control(tag)) else rule
