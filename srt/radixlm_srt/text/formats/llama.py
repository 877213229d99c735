"""Llama 3.1 to 3.3: a reply that is one bare JSON object is a call."""

from ...common.errors import RequestError
from .base import BLANKS, NAME, Expected, Grammar, ReplyFormat, Tools
from .reader import Reader, Reading

PYTHON_TAG = "<|python_tag|>"  # It may come before a call.
# The template writes the first of each. The models write all of them.
STARTS = (
    '{"name": "',
    '{"name":"',
    '{"type": "function", "name": "',
    '{"type":"function","name":"',
)
AFTER_NAMES = ('", "parameters": ', '","parameters":')


class Llama(ReplyFormat):
    def _only_calls(self, grammar: Grammar, tools: Tools) -> str:
        if tools.required:
            return super()._only_calls(grammar, tools)
        after_name = grammar.rule(*map(grammar.literal, AFTER_NAMES))
        calls = [
            f"{grammar.literal(name)} {after_name} {grammar.arguments(name, spacing=' ?')}"
            for name in tools.schemas
        ]
        tag = grammar.control(PYTHON_TAG)
        start = grammar.rule(*map(grammar.literal, STARTS))
        call = f"{start} {grammar.rule(*calls)} {grammar.exactly(self.end)}"
        return f"{tag}? {call}" if tag else call

    def _unless_calls(self, grammar: Grammar, tools: Tools, body: str | None, text: str) -> str:
        if body:
            raise RequestError(
                "This model's tool calls look like JSON replies, "
                "so tools and a constraint cannot both be optional",
                "tool_choice",
            )
        # The parser reads text, so prose must not spell out what begins a call.
        starts = " | ".join(map(grammar.literal, STARTS))
        like_a_call = f"/\\s*/ {grammar.literal(PYTHON_TAG)}? ({starts}) TEXT"
        return grammar.terminal(f"{text} & ~({like_a_call})")

    def read_answer(self, reply: Reader, expected: Expected) -> Reading[None]:
        if expected.tools:
            yield from reply.run(BLANKS)
            yield from reply.skip(PYTHON_TAG)
            if (yield from reply.skip(*STARTS)):
                name = yield from reply.run(NAME)
                if (yield from reply.skip(*AFTER_NAMES)):
                    yield from self._read_call(reply, name, expected.tools)
                    return
        yield from reply.content_to_end()


LLAMA_3 = Llama(
    name="llama3",
    marks=("ipython",),
    tags=(),
    stops=("<|eot_id|>", "<|eom_id|>"),
    start=STARTS[0],
    after_name=AFTER_NAMES[0],
    end="}",
)
