"""Runs one program on many sets of arguments, and gives their states in order."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from inspect import BoundArguments
from pathlib import Path
from typing import Any, NamedTuple

from ..body import Body
from ..compiling.ordering import PrefixOrder
from ..errors import Cancelled
from ..options import Options
from ..state import State
from .batch_file import BatchFile
from .fingerprint import Job

BATCH_THREADS = 256  # A body holds one only while it runs or waits for a value.
BATCH_WINDOW = 2048  # programs that have been started, and whose states have not been given

logger = logging.getLogger("radixlm")


class Resume(NamedTuple):
    """How a batch keeps its checkpoint."""

    path: Path
    job: Job
    allow_changes: bool


class Started(NamedTuple):
    """An item that runs in this batch."""

    place: int
    state: State
    saved: Future[None] | None  # if there is a checkpoint


class Stored(NamedTuple):
    """An item whose state is in the checkpoint. It is read only when its turn comes."""

    offset: int


class Batch:
    """One call of `run_batch`. Nothing happens until its states are asked for."""

    def __init__(
        self,
        body: Body,
        items: Iterable[BoundArguments],
        options: Options,
        *,
        total: int | None,
        threads: int,
        progress_bar: bool,
        resume: Resume | None,
    ) -> None:
        self._body = body
        self._items = items
        self._options = options
        self._total = total
        self._progress_bar = progress_bar
        self._resume = resume
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="radixlm-batch")
        # Half the window, so that the oldest item, which is waited for, is never held back.
        self._order = PrefixOrder(self._begin, group_size=BATCH_WINDOW // 2)
        self._file: BatchFile | None = None
        self._bar: Any = None

        self._window: deque[Started | Stored] = deque()  # the items not yet given, in order
        self._started_count = 0  # in the window
        self._item_count = 0
        self._failure_count = 0
        self._first_failure = ""

    def as_list(self) -> list[State]:
        given: list[State] = []
        try:
            with closing(self.states()) as states:
                for state in states:
                    given.append(state)
        except KeyboardInterrupt as interrupt:
            _hand_over(interrupt, dict(enumerate(given)))
            raise
        return given

    def states(self) -> Generator[State, None, None]:
        """Yield each state once it has ended. If the caller stops early, the rest are cancelled."""
        with ExitStack() as stack:
            self._open(stack)
            stack.callback(self._stop)
            try:
                yield from self._run()
            except KeyboardInterrupt as interrupt:
                _hand_over(interrupt, self._finished_in_window())
                raise
        self._report()

    def _open(self, stack: ExitStack) -> None:
        if self._resume:
            path, job, allow_changes = self._resume
            self._file = BatchFile(path, job.fingerprint(), allow_changes=allow_changes)
            stack.callback(self._file.close)
        if self._progress_bar:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._total, desc=self._body.name, unit="program")
            stack.callback(self._bar.close)

    def _run(self) -> Iterator[State]:
        items = iter(self._items)
        while True:
            try:
                arguments = next(items, None)
                if arguments is None:
                    break
                self._add(arguments)
            except Exception:
                # The input is at fault from here on, which is no reason to lose what is under way.
                yield from self._take_all()
                raise
            while self._window and self._must_give_oldest():
                yield self._take_oldest()
        yield from self._take_all()

    def _add(self, arguments: BoundArguments) -> None:
        """Find the next item in the checkpoint, or else start it."""
        place = self._item_count
        self._item_count += 1
        key = self._resume.job.key(place, arguments) if self._resume else ""
        offset = self._file.claim(key) if self._file else None
        if offset is None:
            self._start(place, arguments, key)
        else:
            self._window.append(Stored(offset))
            self._advance_bar()

    def _start(self, place: int, arguments: BoundArguments, key: str) -> None:
        launch = self._body.prepare(arguments, self._options, place)
        state = launch.state
        saved = self._file.save_when_ended(key, state) if self._file else None
        if self._bar is not None:
            state._run.ended.then(self._advance_bar)
        self._window.append(Started(place, state, saved))
        try:
            self._order.add(launch, self._body.prefix_key(arguments))
        except Exception:
            self._window.pop()  # It will never end, so nothing may wait for it.
            raise
        self._started_count += 1

    def _begin(self, start: Callable[[], None]) -> None:
        if self._body.is_async:
            self._options.backend._loop.soon(start)
        else:
            self._pool.submit(start)

    def _advance_bar(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def _must_give_oldest(self) -> bool:
        return self._started_count == BATCH_WINDOW or isinstance(self._window[0], Stored)

    def _take_all(self) -> Iterator[State]:
        self._order.start_all()
        while self._window:
            yield self._take_oldest()

    def _take_oldest(self) -> State:
        """Wait for the oldest state. It leaves the window only then, so that Ctrl-C cancels it."""
        oldest = self._window[0]
        if isinstance(oldest, Stored):
            assert self._file
            state = self._file.load(oldest.offset)
        else:
            state = oldest.state
            self._wait_for(oldest)
            self._started_count -= 1
        self._window.popleft()
        return state

    def _wait_for(self, item: Started) -> None:
        if error := item.state.error():
            self._failure_count += 1
            self._first_failure = self._first_failure or repr(error)
        if item.saved and (error := item.saved.exception()):
            error.add_note(f"Item {item.place} of the batch could not be saved to its checkpoint.")
            raise error

    def _finished_in_window(self) -> dict[int, State]:
        """The states that ran to their end and have not been given, by their items' places."""
        finished = {}
        for item in self._window:
            if isinstance(item, Started):
                run = item.state._run
                if run.ended.is_set and not isinstance(run.failure, Cancelled):
                    finished[item.place] = item.state
        return finished

    def _stop(self) -> None:
        # The newest go first, so that no thread that comes free starts one of them.
        for item in reversed(self._window):
            if isinstance(item, Started):
                item.state.cancel()
        # After Ctrl-C, a body may still be in a call of its own.
        self._pool.shutdown(wait=not self._window)

    def _report(self) -> None:
        if self._failure_count:
            message = "%d of %d programs failed. The first error: %s"
            logger.warning(message, self._failure_count, self._item_count, self._first_failure)
        if self._file and self._file.unclaimed:
            message = "%d states in %s are of arguments that this batch did not have"
            logger.warning(message, self._file.unclaimed, self._file.path)


def _hand_over(interrupt: KeyboardInterrupt, states: dict[int, State]) -> None:
    """Put finished states on Ctrl-C's exception, before any that it has."""
    if not hasattr(interrupt, "finished"):
        interrupt.add_note("run_batch has left the states that had ended in this error's .finished")
    vars(interrupt)["finished"] = states | getattr(interrupt, "finished", {})
