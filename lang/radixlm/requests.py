"""Turns one call, whose dependencies have ended, into a request to the backend."""

import hashlib

from . import bridge
from .backends.base import Backend, CallInput, OnText, Reply
from .carry import Carry
from .dtypes import LEADING_SPACE, OWN_STOP
from .ir import Call, Gen, Json, Result, Select
from .options import Options
from .primitives import EXCLUSIVE
from .scoring import decide
from .stop_regex import generate_until_match
from .text.splicing import render
from .text.template import Template

DEFAULT_MAX_TOKENS = 128
DEFAULT_REPLY_TOKENS = 4096  # of a gen with tools, which may think and write several calls
SEED_BYTES = 7


def make_input(
    call: Call, carry: Carry, template: Template | None, program: str, lease: str
) -> CallInput:
    """Render the text before a call, and find how much of it has known token ids."""
    transcript = carry.transcript.extended(call.before.since(carry.length))
    rendering = None
    if template is None:
        text = marked = transcript.unfinished
    else:
        rendering = render(transcript, template, carry.rendering)
        marked = rendering.marked
        text = template.marks.remove(marked)
    # A gen writes the space that opens a reply for itself. A select's choices may lack it.
    lacks_space = isinstance(call.op, Select) and not call.op.choices[0].startswith(" ")
    if lacks_space and template and transcript.opens_reply:
        text += template.reply_gap
        marked += template.reply_gap

    reply = None
    if isinstance(call.op, Gen) and call.op.tools is not None:
        reply = Reply(call.op.must_call, any(name in call.op.options for name in EXCLUSIVE))
    checkpoint = carry.checkpoint.within(text)
    fork_bytes = _fork_bytes(call, text)
    return CallInput(
        transcript, rendering, text, marked, checkpoint, program, lease, reply, fork_bytes
    )


def _fork_bytes(call: Call, text: str) -> int:
    """The size of the text from a fork's first own words on, or 0 if that is not known.

    It is only a hint for the cache, so the words are searched for, which spares a rendering.
    """
    if call.forked_at is None:
        return 0
    own = [item for item in call.before.since(call.forked_at) if isinstance(item, str) and item]
    if not own:
        return 0
    end = len(text) - sum(len(words.strip()) for words in own[1:])
    for words in (own[0], own[0].strip()):  # A template may trim them.
        start = text.rfind(words, 0, end)
        if start >= 0:
            return len(text[start:].encode(errors="replace"))
    return 0


async def request(
    call: Call, source: CallInput, options: Options, batch_index: int, on_text: OnText | None
) -> Result:
    """Have the backend answer a call. ``batch_index`` is the program's place in its batch."""
    seed = None
    if options.seed is not None:
        seed = derive_seed(options.seed, batch_index, call.path, call.number)
    if isinstance(call.op, Select):
        return await _select(call.op, source, options, seed)

    sampling = options.sampling | call.op.options
    sampling.setdefault("max_tokens", DEFAULT_REPLY_TOKENS if source.reply else DEFAULT_MAX_TOKENS)
    seed = sampling.get("seed", seed)
    if seed is not None and call.step:
        seed = derive_seed(seed, "step", call.step)
    if seed is not None:
        sampling["seed"] = derive_seed(seed, call.choice) if call.choice else seed
    if _follows_select(call) and not source.text.endswith(" "):
        sampling.setdefault("heal", False)  # A choice is a whole word: "y" must not become "yes".
    return await _generate(call.op, source, options.backend, sampling, on_text)


def derive_seed(*place: object) -> int:
    """Make a seed from where a call stands in the program, never from when it runs."""
    digest = hashlib.blake2b(repr(place).encode(), digest_size=SEED_BYTES).digest()
    return int.from_bytes(digest)


def _follows_select(call: Call) -> bool:
    """Whether a select comes just before the call, with no text between them."""
    last = call.before.last_item()
    return isinstance(last, Call) and isinstance(last.op, Select)


async def _select(op: Select, source: CallInput, options: Options, seed: int | None) -> Result:
    if op.seed is not None:
        seed = op.seed
    backend = options.backend
    result = await backend._score(source, op.choices, op.method.unconditional, options.sampling)
    winner = decide(op.method, op.temperature, seed, result.meta)
    result.text = op.choices[winner]
    return result


async def _generate(
    op: Gen, source: CallInput, backend: Backend, sampling: Json, on_text: OnText | None
) -> Result:
    """Act on the options that are the language's own, and leave the rest to the backend."""
    sampling.pop("n", None)  # Each of the n is a call of its own.
    if own_stop := sampling.pop(OWN_STOP, None):
        sampling["stop"] = [*sampling.get("stop", ()), *own_stop]
    patterns = sampling.pop("stop_regex", None)

    if op.separates_thought:
        on_text = None  # What may yet be cut from the text is not streamed.
    if patterns:
        sampling.pop(LEADING_SPACE, None)  # A pattern would take it for part of the value.
        result = await generate_until_match(backend, source, sampling, patterns, on_text)
    else:
        result = await backend._generate(source, sampling, on_text)
    if op.separates_thought:
        _separate_thought(source, result)
    return result


def _separate_thought(source: CallInput, result: Result) -> None:
    """Leave only the answer in the result's text."""
    form = source.template.reply_format if source.template else None
    reply = bridge.split_thought(source.text, source.transcript.unfinished, result.text, form)
    result.text = reply.answer
    result.closing = reply.closing
    result.thought = result.meta.get("reasoning_content", reply.thought)  # if a server split it
    result.forced = ()  # They were ranges of the whole text.
