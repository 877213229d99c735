"""How `select` ranks its choices, from the logprob of each of their tokens. docs/language.md has the formulas."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Logprobs = Sequence[Sequence[float]]  # by choice, then by token


@dataclass(frozen=True, repr=False)
class Method:
    name: str
    # From the logprobs after the text, and those after no text. The greatest wins.
    rank: Callable[[Logprobs, Logprobs], Sequence[Any]]
    unconditional: bool = False

    def __repr__(self) -> str:
        return self.name


def _token_by_token(given: Logprobs, alone: Logprobs) -> list[list[float]]:
    longest = max(map(len, given))
    return [[*tokens, *[fmean(tokens)] * (longest - len(tokens))] for tokens in given]


total_probability = Method("total_probability", lambda given, _: [sum(tokens) for tokens in given])
token_length_normalized = Method("token_length_normalized", lambda given, _: [fmean(tokens) for tokens in given])
greedy_token_selection = Method("greedy_token_selection", _token_by_token)
unconditional_likelihood_normalized = Method(
    "unconditional_likelihood_normalized",
    lambda given, alone: [fmean(ours) - fmean(theirs) for ours, theirs in zip(given, alone, strict=True)],
    unconditional=True,
)


def decide(method: Method, temperature: float, seed: int | None, meta: dict[str, Any]) -> int:
    """The index of the choice. ``meta`` holds the logprobs, and gains the figures made of them."""
    given, alone = (
        [[entry[0] or 0.0 for entry in entries] for entries in meta.get(key, ())]
        for key in ("input_token_logprobs", "unconditional_token_logprobs")
    )
    scores = meta["scores"] = method.rank(given, alone)
    meta["probabilities"] = _softmax([sum(tokens) for tokens in given], 1)
    meta["normalized_prompt_logprobs"] = [fmean(tokens) for tokens in given]
    if temperature:
        return random.Random(seed).choices(range(len(scores)), _softmax(scores, temperature))[0]
    return scores.index(max(scores))


def _softmax(scores: Sequence[float], temperature: float) -> list[float]:
    best = max(scores)
    weights = [math.exp((score - best) / temperature) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]
