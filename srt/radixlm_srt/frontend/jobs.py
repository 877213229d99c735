"""Validates a request against the model, and turns it into the core's jobs."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.defaults import ModelDefaults
from ..common.errors import RequestError
from ..common.messages import ID_BYTES, Job, Limits
from ..common.params import SamplingParams
from ..grammar.constraints import Constraint
from ..text.healing import Healing

GREEDY_BELOW = 1e-5  # a temperature
GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
LONGEST_THOUGHT_OPENING = 6  # tokens: both tags, and two line breaks after each
SEED_BYTES = 8
# A job takes these from the request's parameters as they are, unless `make_jobs` adapts them.
SAME_NAMES = [field.name for field in fields(SamplingParams) if field.name in Job.__struct_fields__]


class ProgramPart(NamedTuple):
    """What a program adds to a request."""

    lease: str
    healing: Healing | None
    whole_reply: bool = False  # It writes a message, not just the text of a variable.
    leading_space: bool = False  # whether one may come before the constrained text
    fork_point: int = 0


def check_ids(ids: Any, vocab: int, name: str) -> "array[int]":
    """Pack token ids, and refuse any that the model does not have."""
    try:
        packed = _pack(ids)
    except (TypeError, OverflowError):
        message = f"{name} must hold only token ids, from 0 to {vocab - 1}"
        raise RequestError(message, name) from None
    values = np.frombuffer(packed, np.int32)
    if len(values) and values.view(np.uint32).max() >= vocab:  # A negative id is a large one there.
        outside = values[(values < 0) | (values >= vocab)]
        message = f"{name} holds the token id {outside[0]}, but ids go from 0 to {vocab - 1}"
        raise RequestError(message, name)
    return packed


def _pack(ids: Any) -> "array[int]":
    """Pack integers as int32. Raises TypeError or OverflowError for anything else."""
    if isinstance(ids, bytes | bytearray):  # array() would read them as machine words.
        raise TypeError
    if isinstance(ids, array):
        return ids if ids.typecode == "i" else array("i", ids)  # A long prompt is not copied.
    if not isinstance(ids, list):
        ids = list(ids)
    try:
        packed = array("i", array("I", ids).tobytes())  # Unsigned ones pack over twice as fast.
    except OverflowError:
        packed = array("i", ids)
    # array() takes booleans too, and an id too large for int32 now reads as a negative one.
    (suspects,) = (np.frombuffer(packed, np.int32) <= 1).nonzero()
    if any(type(ids[at]) is bool or packed[at] < 0 <= ids[at] for at in suspects.tolist()):
        raise TypeError
    return packed


def check_prompt(
    prompt: Sequence[int], params: SamplingParams, vocab: int, limits: Limits
) -> tuple[bytes, int]:
    """Return the prompt packed, and how many tokens may follow it."""
    if not prompt:
        raise RequestError("The prompt is empty", "prompt")
    max_tokens = limits.fit(len(prompt), params.max_tokens)
    if params.min_tokens > max_tokens:
        message = f"min_tokens is {params.min_tokens}, but only {max_tokens} fit after the prompt"
        raise RequestError(message, "min_tokens")
    return check_ids(prompt, vocab, "prompt").tobytes(), max_tokens


def make_jobs(
    tokens: bytes,
    max_tokens: int,
    params: SamplingParams,
    constraint: Constraint | None,
    program: ProgramPart | None,
    model: ModelDefaults,
    ids: Iterator[int],
    fleeting: int,
) -> list[Job]:
    """Make one job for each choice. ``tokens`` and ``max_tokens`` come from `check_prompt`."""
    if constraint:
        _check_room_to_close(constraint, max_tokens)
    if params.stop_token_ids:
        check_ids(params.stop_token_ids, model.vocab, "stop_token_ids")
    if params.logit_bias:
        check_ids(params.logit_bias, model.vocab, "logit_bias")

    job: dict[str, Any] = {name: getattr(params, name) for name in SAME_NAMES}
    job |= _sampling(params, model)
    job.update(
        prompt=tokens,
        fleeting=fleeting,
        max_tokens=max_tokens,
        stop_ids=_stop_ids(params, model, constrained=constraint is not None),
        logit_bias=dict(params.logit_bias or {}),
        prompt_logprobs_start=max(params.prompt_logprobs_start, 1),  # Position 0 has no score.
        grammar=constraint.key if constraint else None,
    )
    if program:
        job["lease"] = program.lease
        job["fork_point"] = program.fork_point
        if program.healing:
            _heal(job, program.healing)

    seed = secrets.randbits(8 * SEED_BYTES) if params.seed is None else params.seed
    jobs = []
    for choice in range(params.n):
        job["seed"] = _choice_seed(seed, choice)
        # The first choice scores the prompt for all, so that the others can share its KV.
        job["prompt_logprobs"] = params.prompt_logprobs if choice == 0 else None
        jobs.append(Job(id=next(ids), **job))
    return jobs


def fleeting_tokens(prompt: Sequence[int], thought_token: int | None) -> int:
    """How many of a prompt's last tokens open a thought, or an empty one.

    Most templates leave old thoughts out, so the next turn parts from this one before them.
    """
    tail = list(prompt[-LONGEST_THOUGHT_OPENING:])
    return len(tail) - tail.index(thought_token) if thought_token in tail else 0


def _check_room_to_close(constraint: Constraint, max_tokens: int) -> None:
    if constraint.shortest is not None and constraint.shortest > max_tokens:
        raise RequestError(
            f"close_within_budget needs {constraint.shortest} tokens for the shortest reply, "
            f"but has {max_tokens}",
            "max_tokens",
        )


def _sampling(params: SamplingParams, model: ModelDefaults) -> dict[str, Any]:
    """Fill in the model's defaults, and bring every way of asking for greedy decoding to one."""
    sampling = {}
    for name, default in model.sampling.items():
        given = getattr(params, name)
        sampling[name] = default if given is None else given
    if not 0 < sampling["top_k"] < model.vocab:
        sampling["top_k"] = 0  # no limit
    if sampling["temperature"] < GREEDY_BELOW or sampling["top_k"] == 1 or sampling["top_p"] == 0:
        sampling |= GREEDY
    return sampling


def _stop_ids(params: SamplingParams, model: ModelDefaults, constrained: bool) -> frozenset[int]:
    stop_ids = frozenset(params.stop_token_ids)
    if constrained or not params.ignore_eos:  # A grammar allows EOS only where it may end.
        stop_ids |= model.eos_ids
    if params.min_tokens and len(stop_ids) == model.vocab:
        message = "min_tokens cannot be met when every token is a stop token"
        raise RequestError(message, "min_tokens")
    return stop_ids


def _heal(job: dict[str, Any], healing: Healing) -> None:
    """Take the last token off a job's prompt, and make its first draw begin with the same text."""
    job["prompt"] = job["prompt"][:-ID_BYTES]
    job["healed"] = healing.token
    if job["min_tokens"]:
        job["min_tokens"] += 1  # The first draw may only give that token back.
    if job["grammar"] is None:  # A grammar begins with the text, so it needs no mask.
        job["first_mask"] = healing.mask


def _choice_seed(seed: int, choice: int) -> int:
    digest = hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=SEED_BYTES).digest()
    return int.from_bytes(digest)
