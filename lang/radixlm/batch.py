"""Runs one program on many sets of arguments, and gives their states in order."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from inspect import BoundArguments

from .body import Body
from .options import Options
from .state import State

BATCH_THREADS = 256  # A body holds one only while it runs or waits for a value.
BATCH_WINDOW = 2048  # programs started ahead of the first that has not ended

logger = logging.getLogger("radixlm")


def run_in_order(
    body: Body,
    batch: Sequence[BoundArguments],
    options: Options,
    *,
    threads: int,
    progress_bar: bool,
) -> Iterator[State]:
    """Yield each state once it has ended. If the caller stops early, the rest are cancelled."""
    from tqdm.auto import tqdm

    window: deque[State] = deque()  # started, and not yet given
    errors: list[BaseException] = []
    pool = ThreadPoolExecutor(threads, thread_name_prefix="radixlm-batch")
    bar = tqdm(total=len(batch), desc=body.name, unit="program") if progress_bar else None

    def take_oldest() -> State:
        """Wait for the oldest state. It leaves the window only then, so that Ctrl-C cancels it."""
        if error := window[0].error():
            errors.append(error)
        return window.popleft()

    try:
        for index, arguments in enumerate(batch):
            state, start = body.prepare(arguments, options, index)
            window.append(state)
            if bar is not None:
                state._run.ended.then(bar.update)
            if body.is_async:
                options.backend._loop.soon(start)
            else:
                pool.submit(start)
            if len(window) == BATCH_WINDOW:
                yield take_oldest()
        while window:
            yield take_oldest()
    finally:
        for state in window:
            state.cancel()
        pool.shutdown(wait=not window)  # After Ctrl-C, a body may still be in a call of its own.
        if bar is not None:
            bar.close()
    if errors:
        logger.warning(
            "%d of %d programs failed. The first error: %r", len(errors), len(batch), errors[0]
        )
