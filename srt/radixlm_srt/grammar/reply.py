"""Assembles the grammar of a whole reply: a thought, then constrained text or tool calls.

The outline is written in Lark, where ``@name`` refers to a subgrammar.
"""

import json
import re
from typing import Literal

from ..common.errors import RequestError
from ..text.formats import Tools
from ..text.reasoning import CLOSE, OPEN
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import LLAMA_TAG, ToolFormat
from .subgrammars import Subgrammar, lark_literal
from .tool_schemas import tool_subgrammars
from .vocabulary import token_name

# The reply has no thought, may open one, or starts inside one that the prompt has opened.
Thought = Literal["none", "optional", "begun"]

TAG = re.compile(r"(</?\w+>|\[[A-Z_]+\]|<\|\w+\|>)")  # what a model may have one token for


class GrammarWriter:
    """Collects the Lark rules and the subgrammars of one grammar.

    A tag is written as the model would write it: as one token where it has one, and else as text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules = ["TEXT: /(?s:.*)/"]
        self._subgrammars: list[Subgrammar] = []

    def add_rule(self, name: str, expression: str) -> None:
        self._rules.append(f"{name}: {expression}")

    def add_subgrammar(self, name: str, subgrammar: Subgrammar) -> None:
        self._subgrammars.append(subgrammar | {"name": name})

    def control(self, tag: str) -> str | None:
        """The name in Lark of the model's control token for a tag, if it has one."""
        token = self._tokenizer.backend.token_to_id(tag)
        return token_name(token) if token in self._tokenizer.control_ids else None

    def exactly(self, text: str) -> str:
        """An expression for a fixed text."""
        pieces = [piece for piece in TAG.split(text) if piece]
        return " ".join(self.control(piece) or lark_literal(piece) for piece in pieces)

    def until(self, tag: str) -> str:
        """An expression for any text and then a tag.

        The tag counts spelled out too, since the reply is parsed as text.
        """
        spelled_out = f"until_{len(self._rules)}"
        self.add_rule(f"{spelled_out}[lazy]", f"TEXT {lark_literal(tag)}")
        token = self.control(tag)
        return f"({spelled_out} | TEXT {token})" if token else spelled_out

    def finish(self, start: str) -> str:
        """The whole grammar in llguidance's JSON, with ``start`` as its first rule."""
        outline = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": outline}, *self._subgrammars]})


def reply_grammar(
    lead: str,
    body: Subgrammar | None,
    tools: Tools | None,
    thought: Thought,
    whitespace_pattern: str | None,
    tokenizer: Tokenizer,
    form: ToolFormat,
) -> str:
    """The grammar of a reply whose answer is ``body``, calls of ``tools``, or either.

    Before the answer comes the thought or, in a reply without one, the fixed text ``lead``.
    """
    if body and not tools and thought == "none" and not lead:
        return json.dumps({"grammars": [body]})

    writer = GrammarWriter(tokenizer)
    if body:
        writer.add_subgrammar("body", body)
    if tools:
        _add_calls(writer, form, tools, whitespace_pattern)
        writer.add_rule(
            "answer", _answer_with_tools(writer, form, tools, has_body=body is not None)
        )
    else:
        writer.add_rule("answer", "@body")
    return writer.finish(_start(writer, lead, thought))


def _start(writer: GrammarWriter, lead: str, thought: Thought) -> str:
    """An expression for the whole reply."""
    if thought == "none":
        return f"{lark_literal(lead)} answer" if lead else "answer"
    from_inside_thought = f'{writer.until(CLOSE)} "\\n\\n" answer'
    if thought == "begun":
        return from_inside_thought
    return f"{writer.exactly(OPEN)} {from_inside_thought} | answer"


def _add_calls(
    writer: GrammarWriter, form: ToolFormat, tools: Tools, whitespace_pattern: str | None
) -> None:
    """Add the rule `calls`, for all that follows the format's `start`."""
    for i, (name, subgrammar) in enumerate(tool_subgrammars(tools, whitespace_pattern)):
        writer.add_subgrammar(f"tool_{i}", subgrammar)
        writer.add_rule(f"call_{i}", f"{writer.exactly(name + form.after_name)} @tool_{i}")
    writer.add_rule("call", " | ".join(f"call_{i}" for i in range(len(tools.schemas))))

    before = writer.exactly(form.before_name)
    further_calls = f"({writer.exactly(form.between)} call)*" if tools.parallel else ""
    end = writer.exactly(form.end)
    writer.add_rule("calls", f"{before} call {further_calls} {end}")


def _answer_with_tools(
    writer: GrammarWriter, form: ToolFormat, tools: Tools, has_body: bool
) -> str:
    """An expression for calls or, unless they are required, for what may come in their place."""
    optional_tag = ""
    if form.only_at_start and writer.control(LLAMA_TAG):
        optional_tag = f"({writer.exactly(LLAMA_TAG)})?"
    only_calls = f"{optional_tag} {writer.exactly(form.start)} calls"

    if tools.required:
        return only_calls
    if has_body and form.only_at_start:
        raise RequestError(
            "This model's tool calls look like JSON replies, "
            "so tools and a constraint cannot both be optional",
            "tool_choice",
        )
    if has_body:
        return f"{only_calls} | @body"
    if form.only_at_start:
        # The parser reads text, so prose must not spell out what begins a call.
        like_a_call = f"/\\s*/ {lark_literal(LLAMA_TAG)}? {lark_literal(form.start)} TEXT"
        writer.add_rule("PROSE", f"TEXT & ~({like_a_call})")
        return f"{only_calls} | PROSE"
    return f"{writer.until(form.start)} calls | TEXT"
