"""The caller's side: from a request's fields to a grammar that is known to compile."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any, NamedTuple

from ..common.errors import RequestError
from ..common.params import SamplingParams
from ..text.chat_template import ChatTemplate
from ..text.reasoning import CLOSE, ReasoningSplitter, starts_thinking
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import Tools
from .compiler import COMPILE_SECONDS, MAX_GRAMMAR_BYTES, Compiler, GrammarError
from .parts import make_part
from .python_types import Parser, from_type
from .reply import Thought, reply_grammar


class Constraint(NamedTuple):
    key: str
    grammar: str
    parse: Parser | None
    shortest: int | None  # tokens, under close_within_budget


class Constraints:
    def __init__(self, compiler: Compiler, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._compiler, self._tokenizer = compiler, tokenizer
        self.thinks = CLOSE in template.source or tokenizer.backend.token_to_id(CLOSE) is not None
        self._reply_opening = template.reply_opening().strip() if self.thinks else ""

    def thought(self, prompt: Sequence[int]) -> Thought:
        """A model may begin a thought only where its template has just opened a reply."""
        text = self._tokenizer.decode(prompt).rstrip() if self.thinks else ""
        _, found, reply = text.rpartition(self._reply_opening) if self._reply_opening else ("", "", "")
        if starts_thinking(text, reply if found else ""):
            return "begun"
        opened = self._reply_opening and text.endswith(self._reply_opening) and not text.endswith(CLOSE)
        return "optional" if opened else "none"

    def build(self, params: SamplingParams, tools: Tools | None, thought: Thought, lead: str = "") -> Constraint:
        """``lead`` is text that must come first: the end of a prompt that is being healed."""
        named = params._constraint or "tools"
        for name in ("min_tokens", "ignore_eos"):
            if getattr(params, name):
                raise RequestError(
                    f"{name} cannot be used with {named}: the grammar decides where the output ends", name
                )
        parse: Parser | None = None
        body = None
        if params._constraint:
            field, value, parse = named, getattr(params, named), json.loads if named == "json_schema" else str
            if field == "output_type":
                field, value, parse = from_type(value)
            own_spaces = getattr(params.output_type, "whitespace_pattern", None)  # outlines' JsonSchema has one
            body = make_part(field, value, own_spaces if isinstance(own_spaces, str) else params.whitespace_pattern)
            if thought != "none":
                parse = partial(_after_thought, parse, thought == "begun")
        grammar = reply_grammar(lead, body, tools, thought, params.whitespace_pattern, self._tokenizer)
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{named} is over the limit of {MAX_GRAMMAR_BYTES // 2**20} MiB", named)
        future = self._compiler.compile(grammar, params.close_within_budget)
        while not future.running() and not future.done():  # Time in the queue is not this grammar's fault.
            wait([future], 0.05)
        try:
            shortest = future.result(COMPILE_SECONDS).shortest
        except GrammarError as error:
            raise RequestError(f"{named} cannot be enforced: {error}", named) from None
        except TimeoutError:
            raise RequestError(f"{named} did not compile within {COMPILE_SECONDS} s. Simplify it.", named) from None
        if params.close_within_budget and shortest is None:
            message = f"close_within_budget cannot be promised: no way to finish this {named} was found"
            raise RequestError(message, "close_within_budget")
        key = hashlib.sha256(grammar.encode()).hexdigest()
        return Constraint(key, grammar, parse, None if shortest is None else len(shortest))


def _after_thought(parse: Parser, begun: bool, text: str) -> Any:
    return parse(ReasoningSplitter(begun).push(text, final=True)[1])
