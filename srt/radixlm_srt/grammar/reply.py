"""Assembles the grammar of a whole reply: a thought, then constrained text or tool calls."""

import json
from typing import NamedTuple

from ..common.errors import RequestError
from ..text.formats import ReplyFormat, ThoughtState, Tools
from ..text.formats.arguments import JsonArguments
from ..text.tokenizer import Tokenizer
from .arguments import arguments_grammar
from .lark_writer import LarkWriter
from .schema import UnenforceableError
from .subgrammars import Subgrammar
from .thought_budget import budget_note
from .tool_schemas import tool_subgrammars


class Reply(NamedTuple):
    """What one request asks of its reply."""

    body: Subgrammar | None  # the answer's constraint
    tools: Tools | None
    thought: ThoughtState
    lead: str = ""  # text that must come first, in a reply without a thought
    whitespace_pattern: str | None = None
    thinking_budget: int | None = None
    leading_space: bool = False  # whether one may follow the lead


class ReplyWriter(LarkWriter):
    """The `Grammar` that a reply format writes to."""

    def __init__(self, reply: Reply, form: ReplyFormat, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, form.parsed_tags)
        self._reply = reply
        self._form = form
        self._arguments: dict[str, str] = {}  # by the tool's name

    def arguments(self, tool: str, spacing: str | None = None) -> str:
        """A tool's arguments. ``spacing`` is the whitespace pattern, if the request has none."""
        if not self._arguments:
            self._write_arguments(spacing)
        return self._arguments[tool]

    def _write_arguments(self, spacing: str | None) -> None:
        tools = self._reply.tools
        assert tools
        if self._reply.whitespace_pattern is not None:
            spacing = self._reply.whitespace_pattern
        is_json = isinstance(self._form.arguments, JsonArguments)
        for name, subgrammar in tool_subgrammars(tools, spacing, simple=not is_json):
            try:
                self._arguments[name] = arguments_grammar(
                    self, self._form, subgrammar, tools.schemas[name], strict=name in tools.strict
                )
            except UnenforceableError as error:
                message = f"The schema of the tool {name!r} cannot be enforced: {error}"
                raise RequestError(message, "tools") from error


def reply_grammar(reply: Reply, form: ReplyFormat, tokenizer: Tokenizer) -> str:
    """The grammar of a reply in a model's format, in llguidance's JSON."""
    may_think = reply.thought in ("optional", "begun")
    if reply.body and not (reply.tools or may_think or reply.lead or reply.leading_space):
        return json.dumps({"grammars": [reply.body]})

    writer = ReplyWriter(reply, form, tokenizer)
    body = writer.subgrammar(reply.body) if reply.body else None

    def answer(thought: ThoughtState) -> str:
        return form.answer_grammar(writer, reply.tools, body, thought)

    if not may_think:
        space = ' " "?' if reply.leading_space else ""
        return writer.finish(f"{writer.literal(reply.lead)}{space} {answer(reply.thought)}")

    start = f"{writer.until(form.thought.close)} {answer('begun')}"
    opening = ""
    if reply.thought == "optional":
        opening = form.style.before_thought + form.thought.open + form.style.thought_start
        start = f"{writer.exactly(opening)} {start} | {answer('optional')}"
    if reply.thinking_budget is None:
        return writer.finish(start)
    return writer.finish(start, **budget_note(reply.thinking_budget, opening, form, tokenizer))
