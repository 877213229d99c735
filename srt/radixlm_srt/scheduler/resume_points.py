"""Foresees where others will go on from a request's text, in a model with windows or states."""

from collections import Counter
from collections.abc import Callable

from .kv_cache import KVCache
from .radix_tree import common_length
from .request import Request
from .states import LEAST_GAIN
from .waiting import WaitingQueue

MOST_BRANCHES = 8  # that are foreseen in one prompt
LONGEST_OPENING = 64  # tokens that questions may begin with alike

Spell = Callable[[int], bytes]  # gives a token's text


def plan_resume_points(
    request: Request, cache: KVCache, waiting: WaitingQueue, spell: Spell | None
) -> None:
    """Settle them for a request that is being admitted. With states, it also takes its own."""
    kv = request.kv
    prompt_length = request.tokens.prompt_length
    matched = max(kv.resume_points, default=0)  # It is past the cached tokens after a miss.
    if len(kv.slots) < request.job.fork_point < prompt_length:
        kv.resume_points.add(request.job.fork_point)
    if cache.windows:
        kv.resume_points.add(prompt_length)
        if request.gap() > cache.windows.window:
            kv.resume_points.update(_branches(request, waiting))
    elif cache.states:
        kv.resume_points.update(_branches(request, waiting))
        line_start = _line_start(request, matched, spell) if spell else None
        cache.states.start(kv, _exact_points(request), prompt_length, spare=line_start)


def has_branch_ahead(request: Request, waiting: WaitingQueue) -> bool:
    """Whether others part from an attached request far enough on to be worth a checkpoint."""
    furthest = max(request.kv.resume_points.union(_branches(request, waiting)))
    return furthest >= len(request.kv.slots) + LEAST_GAIN


def _branches(request: Request, waiting: WaitingQueue) -> list[int]:
    """Where most waiting requests part from this one, so that none of them has to miss."""
    tokens = request.tokens.known
    start = len(request.kv.slots)
    next_token = tokens[start : start + 1]
    branches: Counter[int] = Counter()
    for other in waiting.first():
        if other is not request and other.tokens.known[start : start + 1] == next_token:
            branches[common_length(tokens, other.reusable()[: len(tokens)])] += 1
    return [position for position, _ in branches.most_common(MOST_BRANCHES)]


def _line_start(request: Request, matched: int, spell: Spell) -> int | None:
    """Where the line begins in which a match ended, if that is near and yet to be computed.

    Two questions may open with the same words. A third that does not parts sooner, but seldom
    before that line, or before the end of an image.
    """
    earliest = max(len(request.kv.slots), matched - LONGEST_OPENING)
    for position in range(matched, earliest, -1):
        token = request.tokens.known[position - 1]
        is_image = token < 0
        if is_image or b"\n" in spell(token):
            return position
    return None


def _exact_points(request: Request) -> list[int]:
    """Where a request saves its state before its end, whoever else is waiting."""
    score_from = request.report.score_from
    if score_from is not None and not request.job.max_tokens:
        return [score_from]  # A select's choices all go on from there.
    prompt_length = request.tokens.prompt_length
    # The same prompt, or the next turn, computes a token at least.
    points = [prompt_length - max(request.job.fleeting, 1)]
    if request.lease:  # A program's next call may take back a token, to heal it.
        points.append(prompt_length - 2)
    return points
