"""A reply format: how one family of models writes its thoughts and its tool calls."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ..reasoning import THINK, ThoughtTags
from .arguments import Arguments, JsonArguments
from .reader import Reader, Reading

Turn = dict[str, Any]  # a message that has been checked, and whose content is one string
Tool = Mapping[str, Any]  # an entry of OpenAI's `tools`
# Where a prompt leaves the reply: with no thought to come, free to open one, inside one, or
# right after one's closing tag.
ThoughtState = Literal["none", "optional", "begun", "closed"]

# Clients send a thought back under one of these. A checked message has it under all or none.
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
NAME = re.compile(r'[^\s"<>\[{]*')  # of a tool
BLANKS = re.compile(r"\s*")


class Tools(NamedTuple):
    """The calls that one request lets the model make."""

    schemas: dict[str, Any]  # the JSON Schema of each tool's arguments, by the tool's name
    required: bool  # the reply must be a call
    parallel: bool  # the reply may hold several calls
    strict: frozenset[str] = frozenset()  # the tools whose schemas must be enforced in full


class Expected(NamedTuple):
    """What a parser knows of a reply beforehand."""

    tools: Tools | None = None
    constrained: bool = False  # the answer is held to a constraint, so no call can follow text
    continued: bool = False  # the prompt holds the answer's beginning


class Style(NamedTuple):
    """The details in which one format's templates differ. text/habits.py reads them off each."""

    before_thought: str = ""
    thought_start: str = ""  # after the opening tag
    thought_end: str = "\n"  # before the closing tag
    thought_to_text: str = "\n\n"
    thought_to_call: str = "\n\n"
    text_to_call: str = ""
    after_calls: str = ""
    python_booleans: bool = False  # True and False, where arguments are not JSON


UNSPACED = Style(thought_end="", thought_to_text="", thought_to_call="")


class Grammar(Protocol):
    """Writes the parts of a reply's grammar, as expressions in Lark. See grammar/reply.py."""

    def exactly(self, text: str) -> str: ...
    def literal(self, text: str) -> str: ...
    def control(self, tag: str) -> str | None: ...
    def until(self, tag: str, text: str = "TEXT") -> str: ...
    def rule(self, *options: str) -> str: ...
    def terminal(self, expression: str) -> str: ...
    def arguments(self, tool: str, spacing: str | None = None) -> str: ...


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """One format's tags, grammar and parser. A reply is a thought, then text, then calls.

    Two calls read:
        start before_name NAME after_name ARGUMENTS between NAME after_name ARGUMENTS end
    """

    name: str
    marks: tuple[str, ...]  # A template that holds all of these has this format.
    tags: tuple[str, ...]  # those in its calls that a model may have one token for
    stops: tuple[str, ...] = ()  # the tokens that end a turn, whatever the model's files say

    start: str
    before_name: str = ""
    after_name: str = ""
    between: str = ""  # empty if a reply holds only one call
    end: str = ""
    arguments: Arguments = field(default_factory=JsonArguments)

    thought: ThoughtTags = THINK
    thinks: bool = False  # Where this is not set, the template and the tokenizer decide.
    style: Style = field(default_factory=Style)

    @property
    def parsed_tags(self) -> tuple[str, ...]:
        """The tokens that must reach the parser, even where a model calls them special."""
        return (*self.tags, self.thought.open, self.thought.close)

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    # The grammar.

    def answer_grammar(
        self, grammar: Grammar, tools: Tools | None, body: str | None, thought: ThoughtState
    ) -> str:
        """An expression for all that follows any thought: calls, ``body``, or else free text."""
        to_text = self.style.thought_to_text if thought == "begun" else ""
        to_call = self.style.thought_to_call if thought in ("begun", "closed") else ""
        text = "TEXT"
        if thought == "optional":  # The parser would take text that spells the tag for a thought.
            opening = grammar.literal(self.thought.open)
            text = grammar.terminal(f"TEXT & ~(/\\s*/ {opening} TEXT)")
        if not tools:
            return f"{grammar.exactly(to_text)} {body or text}"

        calls = f"{grammar.exactly(to_call)} {self._only_calls(grammar, tools)}"
        if tools.required:
            return calls
        other = self._unless_calls(grammar, tools, body, text)
        return grammar.rule(calls, f"{grammar.exactly(to_text)} {other}")

    def _only_calls(self, grammar: Grammar, tools: Tools) -> str:
        return f"{grammar.exactly(self.start)} {self._after_start(grammar, tools)}"

    def _unless_calls(self, grammar: Grammar, tools: Tools, body: str | None, text: str) -> str:
        """An expression for an answer that does not begin with a call."""
        if body:
            return body
        then_calls = f"{grammar.until(self.start, text)} {self._after_start(grammar, tools)}"
        return grammar.rule(then_calls, text)

    def _after_start(self, grammar: Grammar, tools: Tools) -> str:
        call = grammar.rule(
            *(
                f"{grammar.exactly(name + self.after_name)} {grammar.arguments(name)}"
                for name in tools.schemas
            )
        )
        further = ""
        if tools.parallel and self.between:
            further = f"({grammar.exactly(self.between)} {call})*"
        end = grammar.exactly(self.end + self.style.after_calls)
        return grammar.rule(f"{grammar.exactly(self.before_name)} {call} {further} {end}")

    # The parser. The grammar dictates every character around a call, so it need not guess.

    def read_answer(self, reply: Reader, expected: Expected) -> Reading[None]:
        """Read all that follows the thought."""
        if not expected.tools:
            yield from reply.content_to_end()
            return
        if expected.constrained:
            yield from reply.run(BLANKS)
            if not (yield from reply.skip(self.start)):
                yield from reply.content_to_end()
        else:
            yield from reply.content_until(self.start, self.style.text_to_call)

        yield from reply.past(self.before_name)
        while True:
            name = yield from reply.run(NAME)
            yield from reply.past(self.after_name)
            yield from self._read_call(reply, name, expected.tools)
            yield from reply.past(self.between)

    def _read_call(self, reply: Reader, name: str, tools: Tools) -> Reading[None]:
        reply.begin_call(name, self.new_call_id())
        yield from self.arguments.read(reply, tools.schemas.get(name))
        reply.in_call = False

    # The prompt.

    def write_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Calls as the model would write them, for a template that cannot."""
        calls = [
            f"{function['name']}{self.after_name}{self.arguments.write(function['arguments'])}"
            for function in functions
        ]
        return self.start + self.before_name + self.between.join(calls) + self.end

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool] | None
    ) -> tuple[list[Turn], Sequence[Tool] | None]:
        """Put a conversation as the family's templates need it. The turns may be changed."""
        return turns, tools
