"""How `select` ranks its choices, from the logprob of each of their tokens.

docs/language.md has the formulas.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

Logprobs = Sequence[Sequence[float]]  # by choice, then by token
Tokens = tuple[Hashable, ...]

LEAST_SHARE = 1e-6  # A smaller remainder of a probability is lost in the rounding of logprobs.


class Evidence(NamedTuple):
    """What the backend found for each choice."""

    tokens: Sequence[Tokens]
    given: Logprobs  # after the text
    alone: Logprobs  # after no text, if the method asks for them


@dataclass(frozen=True, repr=False)
class Method:
    """A way to score choices. The greatest score wins."""

    name: str
    rank: Callable[[Evidence], Sequence[Any]]
    unconditional: bool = False  # whether it needs the logprobs after no text

    def __repr__(self) -> str:
        return self.name


def _sums(evidence: Evidence) -> list[float]:
    return [sum(tokens) for tokens in evidence.given]


def _means(evidence: Evidence) -> list[float]:
    return [fmean(tokens) for tokens in evidence.given]


def _token_by_token(evidence: Evidence) -> list[list[float]]:
    """The logprobs themselves, as lists compare. A short choice is padded with its mean."""
    longest = max(map(len, evidence.given))
    padded = []
    for tokens in evidence.given:
        padding = [fmean(tokens)] * (longest - len(tokens))
        padded.append([*tokens, *padding])
    return padded


def _gains_from_text(evidence: Evidence) -> list[float]:
    """How much the text raises each choice's mean logprob."""
    pairs = zip(evidence.given, evidence.alone, strict=True)
    return [fmean(with_text) - fmean(without_text) for with_text, without_text in pairs]


def _until_distinct(evidence: Evidence) -> list[float]:
    """Each choice's logprob as far as the first token that no other choice has there."""
    logprobs_of = dict(zip(evidence.tokens, evidence.given, strict=True))  # Repeats count once.
    scores: dict[Tokens, float] = {}
    groups = [list(logprobs_of)]  # Each holds choices whose first `depth` tokens are the same.
    depth = 0
    while groups:
        subgroups = []
        for group in groups:
            by_next_token = defaultdict(list)
            for tokens in group:
                by_next_token[tokens[depth : depth + 1]].append(tokens)
            ended = by_next_token.pop((), [])
            ways_on = [logprobs_of[sharing[0]][depth] for sharing in by_next_token.values()]
            for tokens in ended:  # It begins the others, so what sets it apart is not going on.
                scores[tokens] = sum(logprobs_of[tokens]) + _none_of(ways_on)
            for sharing in by_next_token.values():
                if len(sharing) == 1:
                    scores[sharing[0]] = sum(logprobs_of[sharing[0]][: depth + 1])
                else:
                    subgroups.append(sharing)
        groups = subgroups
        depth += 1
    return [scores[tokens] for tokens in evidence.tokens]


def _none_of(logprobs: Sequence[float]) -> float:
    """The logprob that the next token is none of those that have these."""
    remainder = 1 - sum(map(math.exp, logprobs))
    return math.log(max(remainder, LEAST_SHARE))


total_probability = Method("total_probability", _sums)
distinct_prefix_probability = Method("distinct_prefix_probability", _until_distinct)
token_length_normalized = Method("token_length_normalized", _means)
greedy_token_selection = Method("greedy_token_selection", _token_by_token)
unconditional_likelihood_normalized = Method(
    "unconditional_likelihood_normalized", _gains_from_text, unconditional=True
)


def decide(method: Method, temperature: float, seed: int | None, meta: dict[str, Any]) -> int:
    """Pick a choice, and give its index.

    ``meta`` holds the logprobs, and gains the figures that are made of them.
    """
    entries = meta.get("input_token_logprobs", ())
    evidence = Evidence(
        tokens=[tuple((token, text) for _logprob, token, text in choice) for choice in entries],
        given=_logprobs(entries),
        alone=_logprobs(meta.get("unconditional_token_logprobs", ())),
    )
    scores = method.rank(evidence)
    meta["scores"] = scores
    meta["probabilities"] = _softmax(_sums(evidence), temperature=1)
    meta["normalized_prompt_logprobs"] = _means(evidence)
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
