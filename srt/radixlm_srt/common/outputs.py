"""What a request returns."""

import json
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort", "error"]
FIRST_VERSION = "0"  # of the weights that an engine starts with


class Logprob(NamedTuple):
    """A token's log-probability: the model's own, unless `processed_logprobs` was asked for."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest (token id, log-probability) pairs at that position


class ToolCall(NamedTuple):
    """A call that a reply makes. Its result goes back with `id` as the `tool_call_id`."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Output:
    """One choice's result. From a `Stream`, the part of it that is new since the last one."""

    index: int  # its place among the call's results: by prompt, then by choice
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None until a stream's last part
    matched_stop: str | int | None  # the stop string or token id that ended it
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that this request did not have to compute
    logprobs: list[Logprob] | None  # one for each of token_ids
    prompt_logprobs: list[Logprob | None] | None  # one for each prompt token; None if not scored
    forced_tokens: int = 0  # of token_ids, those that a grammar dictated and jump-forward appended
    weight_version: str = FIRST_VERSION  # of the weights that wrote all of it
    # A chat's `text`, taken apart. They are None in any other output.
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    # Computes `parsed`. It is not a field, so that asdict() gives plain data.
    _parse: InitVar[Callable[[], Any] | None] = None

    def __post_init__(self, _parse: Callable[[], Any] | None) -> None:
        vars(self)["_parse"] = _parse

    @property
    def parsed(self) -> Any:
        """The value that a constrained output spells.

        Raises ValueError if the output was cut short, or is not constrained.
        """
        parse = vars(self)["_parse"]
        if parse is None:
            raise ValueError(
                "Only a constrained output has a parsed value, and of a stream only the last part"
            )
        return parse()

    @property
    def message(self) -> dict[str, Any]:
        """A chat's whole reply as an assistant's message, to add to the conversation."""
        if self.content is None:
            raise ValueError("Only a chat's output has a message")
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [_as_in_a_message(call) for call in self.tool_calls]
        return message


def _as_in_a_message(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
