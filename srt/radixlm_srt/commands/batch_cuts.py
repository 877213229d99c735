"""Finds the replies in a batch whose JSON was cut short, which would otherwise pass for results."""

from collections.abc import Callable

import orjson

from ..api.service import Json
from ..common.errors import RequestError
from ..common.outputs import Output
from ..frontend.choice import Choice

CUT_SHORT = "cut_short"  # the error's code


def cut_short(
    request: Json, choices: list[Choice], outputs: list[Output], reply: bytes, call_start: str
) -> RequestError | None:
    """The error of a reply that ends within its JSON or its tool calls.

    ``request`` and ``reply`` are the two bodies. ``call_start`` is how the model begins a call.
    """
    fields = None
    for choice, output in zip(choices, outputs, strict=True):
        cause = _early_end(request, choice, output)
        if choice.constraint is None or cause is None:
            continue
        fields = fields or orjson.loads(reply)
        has_calls, is_whole = _calls(fields, output.index)
        if not has_calls:  # One that is cut before its name ends is given as text.
            parse = choice.constraint.parse or str  # That of a regex or a grammar takes any text.
            is_whole = _parses(parse, output.text) and not _owes_call(request, output, call_start)
        if not is_whole:
            return RequestError(f"The reply's JSON was cut short by {cause}.", code=CUT_SHORT)
    return None


def _early_end(request: Json, choice: Choice, output: Output) -> str | None:
    """What ended an output before the model did, with the remedy."""
    if isinstance(output.matched_stop, str):
        return f"the stop string {output.matched_stop!r:.80}. Leave that out"
    if output.matched_stop in (request.get("stop_token_ids") or ()):
        return f"the stop token {output.matched_stop}. Leave that out"
    if output.finish_reason == "length" and not choice.job.close_within_budget:
        return f"the limit of {len(output.token_ids)} tokens. Raise that"
    return None


def _owes_call(request: Json, output: Output, call_start: str) -> bool:
    """Whether a reply had to make a call, or has begun one."""
    mode = request.get("tool_choice") or "auto"
    if isinstance(mode, dict):  # Each API has a shape of its own.
        allowed = mode.get("allowed_tools") or mode
        mode = allowed.get("mode") or mode.get("type")
    if not request.get("tools") or mode == "none":
        return False
    return mode not in ("auto", "allowed_tools") or call_start in output.text


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text)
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
