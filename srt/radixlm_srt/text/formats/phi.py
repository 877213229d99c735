"""Phi-4-mini: a JSON list of calls between tags. Its template writes no calls."""

from collections.abc import Sequence

from .arguments import to_json
from .base import ReplyFormat, Tool, Turn

SYSTEM = "You are a helpful assistant with some tools."


class Phi(ReplyFormat):
    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool] | None
    ) -> tuple[list[Turn], Sequence[Tool] | None]:
        """The template reads the tools from the system message, as JSON text."""
        if tools:
            if turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": SYSTEM})
            turns[0]["tools"] = to_json([tool["function"] for tool in tools])
        return turns, tools


PHI_4_MINI = Phi(
    name="phi4-mini",
    marks=("<|tool|>", "<|/tool|>"),
    tags=("<|tool_call|>", "<|/tool_call|>"),
    stops=("<|end|>",),
    start="<|tool_call|>",
    before_name='[{"name": "',
    after_name='", "arguments": ',
    between='}, {"name": "',
    end="}]<|/tool_call|>",
)
