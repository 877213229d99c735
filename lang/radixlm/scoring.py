"""How `select` ranks its choices, from the logprob of each of their tokens.

docs/language.md has the formulas.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Logprobs = Sequence[Sequence[float]]  # by choice, then by token


@dataclass(frozen=True, repr=False)
class Method:
    """A way to score choices. The greatest score wins."""

    name: str
    # Takes the choices' logprobs after the text, and their logprobs after no text.
    rank: Callable[[Logprobs, Logprobs], Sequence[Any]]
    unconditional: bool = False  # whether it needs the second of those

    def __repr__(self) -> str:
        return self.name


def _sums(given: Logprobs, alone: Logprobs) -> list[float]:
    return [sum(tokens) for tokens in given]


def _means(given: Logprobs, alone: Logprobs) -> list[float]:
    return [fmean(tokens) for tokens in given]


def _token_by_token(given: Logprobs, alone: Logprobs) -> list[list[float]]:
    """The logprobs themselves, as lists compare. A short choice is padded with its mean."""
    longest = max(map(len, given))
    padded = []
    for tokens in given:
        padding = [fmean(tokens)] * (longest - len(tokens))
        padded.append([*tokens, *padding])
    return padded


def _gains_from_text(given: Logprobs, alone: Logprobs) -> list[float]:
    """How much the text raises each choice's mean logprob."""
    pairs = zip(given, alone, strict=True)
    return [fmean(with_text) - fmean(without_text) for with_text, without_text in pairs]


total_probability = Method("total_probability", _sums)
token_length_normalized = Method("token_length_normalized", _means)
greedy_token_selection = Method("greedy_token_selection", _token_by_token)
unconditional_likelihood_normalized = Method(
    "unconditional_likelihood_normalized", _gains_from_text, unconditional=True
)


def decide(method: Method, temperature: float, seed: int | None, meta: dict[str, Any]) -> int:
    """Pick a choice, and give its index.

    ``meta`` holds the logprobs, and gains the figures that are made of them.
    """
    given = _logprobs(meta.get("input_token_logprobs", ()))
    alone = _logprobs(meta.get("unconditional_token_logprobs", ()))
    scores = method.rank(given, alone)
    meta["scores"] = scores
    meta["probabilities"] = _softmax(_sums(given, alone), temperature=1)
    meta["normalized_prompt_logprobs"] = _means(given, alone)
    if not temperature:
        return scores.index(max(scores))
    (index,) = random.Random(seed).choices(range(len(scores)), _softmax(scores, temperature))
    return index


def _logprobs(choices: Sequence[Sequence[Sequence[Any]]]) -> Logprobs:
    """The logprobs out of ``[logprob, id, text]`` entries.

    A token with nothing before it has none, and counts as 0.
    """
    return [[logprob or 0.0 for logprob, _id, _text in entries] for entries in choices]


def _softmax(scores: Sequence[float], temperature: float) -> list[float]:
    best = max(scores)
    weights = [math.exp((score - best) / temperature) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]
