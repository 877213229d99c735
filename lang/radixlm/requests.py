"""Turns one call, whose dependencies have ended, into a request to the backend."""

import hashlib
from collections.abc import Sequence
from re import Match, Pattern

from . import bridge
from .backends.base import OnText, Prompt
from .errors import BackendError
from .ir import Call, Checkpoint, Gen, Json, Result, Select
from .options import Options
from .scoring import decide
from .transcript import Template, Transcript


class _Matched(Exception):
    """A stop_regex has matched. Raised through the backend, this ends the request."""


def make_prompt(call: Call, template: Template | None, program: str, lease: str) -> Prompt:
    transcript = Transcript.of(call.before)
    text = transcript.text(template)
    if template and transcript.opens_reply and isinstance(call.op, Select) and not call.op.choices[0].startswith(" "):
        text += template.reply_gap
    # Usually the last call's, unless the template has since rewritten what that covered.
    earlier = (item for item in reversed(call.before) if isinstance(item, Call) and item.is_made_in(call.lane))
    known = (item.result.checkpoint for item in earlier)
    checkpoint = next((each for each in known if each and text.startswith(each.text)), Checkpoint())
    return Prompt(transcript, text, checkpoint, program, lease)


async def request(call: Call, prompt: Prompt, options: Options, index: int, on_text: OnText | None) -> Result:
    """``index`` is the program's place in its batch."""
    seed = None if options.seed is None else derive_seed(options.seed, index, call.lane, call.number)
    if isinstance(call.op, Select):
        return await _select(call.op, prompt, options, seed if call.op.seed is None else call.op.seed)
    sampling = options.sampling | call.op.options
    if (seed := sampling.get("seed", seed)) is not None:
        sampling["seed"] = derive_seed(seed, call.choice) if call.choice else seed
    last = next((item for item in reversed(call.before) if item != ""), None)
    if isinstance(last, Call) and isinstance(last.op, Select) and not prompt.text.endswith(" "):
        sampling.setdefault("heal", False)  # A choice is a whole word: "y" must not become "yes".
    return await _generate(call.op, prompt, options, sampling, on_text)


def derive_seed(*place: object) -> int:
    """From where a call stands in the program, never from when it runs."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


async def _select(op: Select, prompt: Prompt, options: Options, seed: int | None) -> Result:
    result = await options.backend._score(prompt, op.choices, op.method.unconditional, options.sampling)
    result.text = op.choices[decide(op.method, op.temperature, seed, result.meta)]
    return result


async def _generate(op: Gen, prompt: Prompt, options: Options, sampling: Json, on_text: OnText | None) -> Result:
    sampling.pop("n", None)
    if own_stop := sampling.pop("own_stop", None):
        sampling["stop"] = [*sampling.get("stop", ()), *own_stop]
    # What may yet be cut from the text is not streamed.
    if patterns := sampling.pop("stop_regex", None):
        result = await _until_match(patterns, prompt, options, sampling)
    else:
        result = await options.backend._generate(prompt, sampling, None if op.separates else on_text)
    if op.separates:
        begun = prompt.transcript.unfinished
        thought, result.closing, result.text = bridge.split_thought(prompt.text, begun, result.text)
        result.thought, result.forced = result.meta.get("reasoning_content", thought), ()
    return result


async def _until_match(patterns: Sequence[Pattern[str]], prompt: Prompt, options: Options, sampling: Json) -> Result:
    """Matched here, where a slow pattern costs no other client of the server anything."""
    if sampling.get("return_logprob"):
        raise BackendError("stop_regex and return_logprob cannot be used together")
    so_far = Result("", {})

    def cut(end: int, final: bool) -> bool:
        """A match that touches the end may not hold once more text comes, as with \\b."""
        found = [m for pattern in patterns if (m := pattern.search(so_far.text, 0, end)) and (final or m.end() < end)]
        if match := min(found, key=Match.start, default=None):
            so_far.text = so_far.text[: match.start()]
            so_far.meta = so_far.meta | {"finish_reason": {"type": "stop", "matched": match[0]}}
        return match is not None

    def watch(text: str, meta: Json) -> None:
        seen, so_far.text, so_far.meta = len(so_far.text), so_far.text + text, meta
        # A character at a time, so that the result does not depend on how the text arrived.
        if any(cut(end + 1, final=False) for end in range(seen, len(so_far.text))):
            raise _Matched

    try:
        result = await options.backend._generate(prompt, sampling, watch)
    except _Matched:
        return so_far
    return so_far if cut(len(so_far.text), final=True) else result
