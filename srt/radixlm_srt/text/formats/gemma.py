"""Gemma 4: calls with bare keys and raw strings, and a channel for the thought."""

from collections.abc import Sequence

from ..reasoning import ThoughtTags
from .arguments import BareKeyArguments
from .base import ReplyFormat, Style, Tool, Turn

QUOTE = '<|"|>'


class Gemma(ReplyFormat):
    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool] | None
    ) -> tuple[list[Turn], Sequence[Tool] | None]:
        """Make two messages of one that has both text and calls.

        The template would write the text after the calls' results, and end the model's turn there.
        """
        adapted = []
        for turn in turns:
            adapted.append(turn)
            if turn["content"].strip() and "tool_calls" in turn:
                calls = turn.pop("tool_calls")
                adapted.append({"role": "assistant", "content": "", "tool_calls": calls})
        return adapted, tools


GEMMA_4 = Gemma(
    name="gemma4",
    marks=("<|tool_call>", QUOTE),
    tags=("<|tool_call>", "<tool_call|>", QUOTE, "<|channel>"),
    stops=("<turn|>", "<|tool_response>"),
    start="<|tool_call>",
    before_name="call:",
    between="<tool_call|><|tool_call>call:",
    end="<tool_call|>",
    arguments=BareKeyArguments(QUOTE),
    thought=ThoughtTags("<|channel>thought", "<channel|>"),
    style=Style(thought_start="\n", thought_to_text="", thought_to_call=""),
)
