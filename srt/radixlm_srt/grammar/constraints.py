"""The frontend's side: turns a request's fields into a grammar that is known to compile."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..common.errors import RequestError
from ..common.params import SamplingParams, constraint_field
from ..text.chat_template import ChatTemplate
from ..text.formats import Expected, ReplyFormat, ReplyParser, Text, ThoughtState, Tools
from ..text.reasoning import ReasoningSplitter, starts_thinking
from ..text.tokenizer import Tokenizer
from .checker import Checker, Verdict
from .compiled import Source
from .compiler import Compiler
from .python_types import Parser, from_type
from .reply import Reply, reply_grammar
from .subgrammars import Subgrammar, make_subgrammar
from .tool_schemas import compile_loosening

MAX_GRAMMAR_BYTES = 2**20


class Constraint(NamedTuple):
    """The grammar of a request's whole reply, and how to read a value from that reply."""

    key: str  # a hash of the grammar
    grammar: str  # in llguidance's JSON
    parse: Parser | None  # None if the answer has no constraint
    shortest: int | None  # the tokens that the shortest reply takes, under close_within_budget
    heavy: bool  # whether the core must leave it to a sandbox
    leading_space: bool = False  # whether a space may come before the constrained text


class Constraints:
    """Builds the constraints of one model's requests."""

    def __init__(self, compiler: Compiler, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._compiler = compiler
        self._checker = None if compiler.unusable else Checker(compiler.vocabulary)
        self._tokenizer = tokenizer
        self._form = template.format
        self._template = template

    def start(self) -> None:
        """Start the process that checks grammars, so that the first of them need not wait."""
        if self._checker:
            self._checker.sandboxes.start()

    def close(self) -> None:
        if self._checker:
            self._checker.close()

    def thought(self, prompt: Sequence[int]) -> ThoughtState:
        """Where a prompt leaves the reply's thought."""
        if not self._form.thinks:
            return "none"
        return thought_state(self._tokenizer.decode(prompt), self._template)

    def build(
        self,
        params: SamplingParams,
        tools: Tools | None,
        thought: ThoughtState,
        lead: str = "",
        leading_space: bool = False,
    ) -> Constraint:
        """Write a request's grammar and wait until it has compiled, or raise RequestError.

        ``lead`` is text that must come first: the end of a prompt that is being healed.
        With ``leading_space``, one space may come between that and the constrained text.
        """
        # The field that errors name.
        field = constraint_field(params) or ("tools" if tools else "thinking_budget")
        _refuse_min_tokens(params, field)

        body = None
        parse = None
        if constraint_field(params):
            body, parse = _read_constraint(params, field)
            if thought in ("optional", "begun"):
                parse = partial(_parse_after_thought, parse, self._form, thought)
        spacing = params.whitespace_pattern
        reply = Reply(body, tools, thought, lead, spacing, params.thinking_budget, leading_space)

        def compile_reply(tools: Tools | None) -> tuple[str, Verdict]:
            grammar = reply_grammar(reply._replace(tools=tools), self._form, self._tokenizer)
            return grammar, self._compile(grammar, params.close_within_budget, field)

        def compile_calls(tools: Tools) -> None:
            calls = Reply(None, tools, "none", whitespace_pattern=spacing)
            grammar = reply_grammar(calls, self._form, self._tokenizer)
            self._compile(grammar, closable=False, field="tools")

        grammar, verdict = compile_loosening(tools, compile_reply, compile_calls)
        if params.close_within_budget and verdict.shortest is None:
            raise RequestError(
                f"close_within_budget cannot be promised: no way to finish this {field} was found",
                "close_within_budget",
            )
        return Constraint(
            key=hashlib.sha256(grammar.encode()).hexdigest(),
            grammar=grammar,
            parse=parse,
            shortest=verdict.shortest,
            heavy=verdict.heavy,
            leading_space=leading_space,
        )

    def _compile(self, grammar: str, closable: bool, field: str) -> Verdict:
        """Compile within the limits on size and time, or refuse the request by its field."""
        if len(grammar) > MAX_GRAMMAR_BYTES:
            mebibytes = MAX_GRAMMAR_BYTES // 2**20
            raise RequestError(f"{field} is over the limit of {mebibytes} MiB", field)

        if self._checker is None:
            raise RequestError(f"{field} cannot be enforced: {self._compiler.unusable}", field)
        verdict = self._checker.check(Source(grammar, closable))
        if verdict.problem:
            raise RequestError(f"{field} {verdict.problem}", field)
        return verdict


def thought_state(prompt: str, template: ChatTemplate) -> ThoughtState:
    """A model may begin a thought only where its template has just opened a reply."""
    if not template.format.thinks:
        return "none"
    tags = template.format.thought
    openings = [opening for opening in template.habits.openings if opening in prompt]
    begun_reply = min((prompt.rpartition(one)[2] for one in openings), key=len, default="")

    if starts_thinking(prompt, begun_reply, tags):
        return "begun"
    if prompt.endswith(tags.close):
        return "closed"
    return "optional" if openings and not begun_reply.strip() else "none"


def _refuse_min_tokens(params: SamplingParams, field: str) -> None:
    if params.min_tokens:
        raise RequestError(
            f"min_tokens cannot be used with {field}: the grammar decides where the output ends",
            "min_tokens",
        )


def _read_constraint(params: SamplingParams, field: str) -> tuple[Subgrammar, Parser]:
    """The grammar that a field asks for, and the parser for text that matches it."""
    value = getattr(params, field)
    parse: Parser = json.loads if field == "json_schema" else str
    if field == "output_type":
        field, value, parse = from_type(value)

    # A JsonSchema from outlines may bring a pattern of its own.
    whitespace_pattern = getattr(params.output_type, "whitespace_pattern", None)
    if not isinstance(whitespace_pattern, str):
        whitespace_pattern = params.whitespace_pattern
    return make_subgrammar(field, value, whitespace_pattern), parse


def _parse_after_thought(parse: Parser, form: ReplyFormat, thought: ThoughtState, text: str) -> Any:
    splitter = ReasoningSplitter(thinking=thought == "begun", tags=form.thought)
    events = ReplyParser(form, splitter, Expected(constrained=True)).push(text, final=True)
    return parse("".join(event.text for event in events if isinstance(event, Text)))
