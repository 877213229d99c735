"""Where images let a span end, and which of a step's tokens they fill."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..common.errors import RequestError
from ..common.images import PlacedImage
from ..common.messages import TOO_LONG, Limits
from .request import Request
from .step import Piece, Span
from .windows import most_held

AXES = 3  # of a position: time, height and width


def check_images_fit(images: Sequence[PlacedImage], limits: Limits) -> None:
    """Raise if a request's images could not run even with the engine to itself."""
    tokens = sum({image.digest: image.tokens for image in images}.values())
    if tokens > limits.image_tokens:
        message = f"The images take {tokens} tokens, and the most is {limits.image_tokens}"
        raise RequestError(message, "prompt", TOO_LONG)

    whole_runs = [end - start for image in images if image.both_ways for start, end in image.runs]
    longest = max(whole_runs, default=0)
    at_once = f"This model computes an image's {longest} tokens in one step"
    if longest > limits.step_tokens:
        raise RequestError(f"{at_once}, and step_tokens is {limits.step_tokens}", "prompt")
    has_few_windows = limits.window and limits.window_tokens < limits.kv_tokens
    least = most_held(limits.window) + longest
    if has_few_windows and limits.window_tokens < least:
        raise RequestError(f"{at_once}, for which window_tokens must be {least}", "prompt")


def uncut_length(request: Request, length: int) -> int:
    """Shorten a request's next span if it would end among positions that must see one another.

    It may begin among them: what the cache holds of them was computed with all the others.
    """
    start = len(request.kv.slots)
    for image in request.job.images:
        if image.both_ways:
            for run_start, run_end in image.runs:
                if run_start < start + length < run_end:
                    return max(run_start - start, 0)
    return length


def pieces_of(span: Span, first_token: int) -> Iterator[tuple[PlacedImage, Piece]]:
    """The parts of a span that images fill. ``first_token`` is its place in the step."""
    for image in span.job.images:
        if image.end <= span.start or image.start >= span.end:
            continue
        passed = 0  # of the image's positions
        for run_start, run_end in image.runs:
            start = max(run_start, span.start)
            end = min(run_end, span.end)
            if start < end:
                token = first_token + start - span.start
                offset = passed + start - run_start
                yield image, Piece(image.digest, offset, token, span.row, start, end)
            passed += run_end - run_start


def add_shifts(span: Span, shifts: NDArray[np.int32]) -> None:
    """Add to ``shifts[axis, token]`` how far RoPE's position of each token is from its own.

    An image is a grid, at the time of its first position. What follows it goes on from its longer
    side, and so lags for the rest of the text.
    """
    for image in span.job.images:
        if image.start >= span.end:
            return
        tokens = image.end - image.start
        lag = tokens - max(image.columns, tokens // image.columns)
        shifts[:, max(image.end - span.start, 0) :] -= lag
        if image.end > span.start:
            positions = np.arange(max(image.start, span.start), min(image.end, span.end))
            index = positions - image.start
            in_grid = np.stack([np.zeros_like(index), *np.divmod(index, image.columns)])
            shifts[:, positions - span.start] += in_grid - index
