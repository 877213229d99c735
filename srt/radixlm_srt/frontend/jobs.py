"""Validates a request against the model, and turns it into the core's jobs."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.defaults import ModelDefaults
from ..common.errors import RequestError
from ..common.messages import Job, Limits
from ..common.params import SamplingParams
from ..grammar.constraints import Constraint
from ..text.healing import Healing

GREEDY_BELOW = 1e-5


class Hints(NamedTuple):
    """What a program adds to a request."""

    lease: str
    healing: Healing | None


def check_ids(ids: Any, vocab: int, name: str) -> "array[int]":
    try:
        if isinstance(ids, bytes | bytearray):  # array() would read them as machine words.
            raise TypeError
        packed = array("i", ids := ids if isinstance(ids, array | list) else list(ids))
        values = np.frombuffer(packed, np.int32)
        # It takes booleans for ids too. Only a 0 or a 1 can have been one.
        if any(type(ids[at]) is bool for at in np.flatnonzero(values <= 1).tolist()):
            raise TypeError
    except (TypeError, OverflowError):
        raise RequestError(f"{name} must hold only token ids, from 0 to {vocab - 1}", name) from None
    if len(outside := values[(values < 0) | (values >= vocab)]):
        raise RequestError(f"{name} holds the token id {outside[0]}, but ids go from 0 to {vocab - 1}", name)
    return packed


def check_prompt(prompt: Sequence[int], params: SamplingParams, vocab: int, limits: Limits) -> tuple[bytes, int]:
    """The prompt packed, and the tokens that may follow it."""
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
    hints: Hints | None,
    model: ModelDefaults,
    ids: Iterator[int],
) -> list[Job]:
    """One job for each choice."""
    if constraint and (constraint.shortest or 0) > max_tokens:
        message = f"close_within_budget needs {constraint.shortest} tokens for the shortest reply, but has {max_tokens}"
        raise RequestError(message, "max_tokens")
    for name in ("stop_token_ids", "logit_bias"):
        if listed := getattr(params, name):
            check_ids(listed, model.vocab, name)
    stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else model.eos_ids)
    if params.min_tokens and len(stop_ids) == model.vocab:
        raise RequestError("min_tokens cannot be met when every token is a stop token", "min_tokens")

    sampling = {
        name: default if (own := getattr(params, name)) is None else own for name, default in model.sampling.items()
    }
    if not 0 < sampling["top_k"] < model.vocab:
        sampling["top_k"] = 0
    if sampling["temperature"] < GREEDY_BELOW or sampling["top_k"] == 1 or sampling["top_p"] == 0:
        sampling |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    lease, healing = hints or ("", None)
    seed = secrets.randbits(64) if params.seed is None else params.seed
    return [
        Job(
            id=next(ids),
            prompt=tokens[:-4] if healing else tokens,
            max_tokens=max_tokens,
            min_tokens=params.min_tokens + bool(healing and params.min_tokens),
            stop_ids=stop_ids,
            seed=int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()),
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=dict(params.logit_bias or {}),
            logprobs=params.logprobs,
            # The first choice scores the prompt for all, so that the others can share its KV.
            prompt_logprobs=None if choice else params.prompt_logprobs,
            prompt_logprobs_start=max(params.prompt_logprobs_start, 1),
            cache_salt=params.cache_salt,
            priority=params.priority,
            grammar=constraint.key if constraint else None,
            close_within_budget=params.close_within_budget,
            lease=lease,
            healed=healing.token if healing else None,
            first_mask=healing.mask if healing and not constraint else b"",  # A grammar begins with the text.
            **sampling,
        )
        for choice in range(params.n)
    ]
