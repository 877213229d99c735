"""Finds the replies in a batch whose JSON was cut short, which would otherwise pass for results."""

import orjson

from ..api.service import Json
from ..common.errors import RequestError
from ..common.outputs import Output
from ..frontend.choice import Choice

CUT_SHORT = "cut_short"  # the error's code


def cut_short(choices: list[Choice], outputs: list[Output], body: bytes) -> RequestError | None:
    """The error of a reply that ends within its JSON or its tool calls. ``body`` is that reply."""
    for choice, output in zip(choices, outputs, strict=True):
        if choice.constraint is None:
            continue
        if isinstance(output.matched_stop, str):
            cause = f"the stop string {output.matched_stop!r:.80}. Leave that out"
        elif output.finish_reason == "length" and not choice.job.close_within_budget:
            cause = f"the limit of {len(output.token_ids)} tokens. Raise that"
        else:
            continue
        if not _is_whole(choice, output, orjson.loads(body)):
            return RequestError(f"The reply's JSON was cut short by {cause}.", code=CUT_SHORT)
    return None


def _is_whole(choice: Choice, output: Output, reply: Json) -> bool:
    has_calls, ended_calls = _calls(reply, output.index)
    if has_calls:
        return ended_calls
    if choice.constraint and choice.constraint.parse:
        try:
            choice.constraint.parse(output.text)  # That of a regex or a grammar takes any text.
        except ValueError:
            return False
    return True


def _calls(reply: Json, index: int) -> tuple[bool, bool]:
    """Whether a choice of any route's reply has tool calls, and whether it ends as calls do."""
    if "choices" in reply:
        choice = reply["choices"][index]
        return "tool_calls" in choice.get("message", ()), choice["finish_reason"] == "tool_calls"
    if "output" in reply:  # Responses
        return any("call_id" in item for item in reply["output"]), reply["status"] == "completed"
    kinds = [block["type"] for block in reply["content"]]  # Messages
    return "tool_use" in kinds, reply["stop_reason"] == "tool_use"
