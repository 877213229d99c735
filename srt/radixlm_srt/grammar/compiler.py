"""Compiles the core's grammars in threads, into a cache that is bounded in bytes."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .compiled import CORE_LIMITS, STACK_BYTES, Compiled, GrammarError, Source, compile_grammar
from .memory import heap_bytes
from .pace import Pace
from .vocabulary import Vocabulary

CACHED_GRAMMARS = 128
CACHE_BYTES = 2**28
TRIM_EVERY_SECONDS = 1  # Lexers grow with use, so the cache is weighed even if nothing is new.
THREADS = 16  # more than the lanes, so that one grammar's copies cannot take them all

T = TypeVar("T")


class Copies:
    """A grammar's compiled copies, by lane."""

    def __init__(self) -> None:
        self.pace = Pace()
        self.lanes: dict[int, Future[Compiled]] = {}


class Compiler:
    """Compiles each grammar once for each lane, without holding up the thread that asks.

    A thread cannot be stopped, so this is for grammars that a `Checker` has found to be light.
    """

    def __init__(self, vocabulary: Vocabulary | str) -> None:
        """A string in place of the vocabulary says why there is none. Every grammar then fails."""
        self._vocabulary = vocabulary
        self.unusable = vocabulary if isinstance(vocabulary, str) else None
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="radixlm-grammar")
        self._cache: OrderedDict[Source, Copies] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()
        self._trimming = threading.Lock()
        self._heap_when_empty: int | None = None
        self._next_trim = 0.0

    @property
    def vocabulary(self) -> Vocabulary:
        if isinstance(self._vocabulary, str):
            raise GrammarError(self._vocabulary)
        return self._vocabulary

    def compile(self, grammar: str, closable: bool, lane: int = 0) -> Future[Compiled]:
        """Start compiling, unless the cache has it. ``closable`` is for close_within_budget."""
        source = Source(grammar, closable)
        with self._lock:
            copies = self._cache.get(source)
            if copies is None or copies.pace.lapsed:
                copies = Copies()
                self._cache[source] = copies
            self._cache.move_to_end(source)

            future = copies.lanes.get(lane)
            if future is None or _is_spoilt(future):
                future = self._submit(lambda: self._compile(source, lane, copies.pace))
                copies.lanes[lane] = future
            elif time.monotonic() > self._next_trim:
                self._next_trim = time.monotonic() + TRIM_EVERY_SECONDS
                self._submit(self._trim)
            return future

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue work. The pool may start a thread for it, which must get a large stack."""
        usual_size = threading.stack_size(STACK_BYTES)
        try:
            return self._threads.submit(work)
        finally:
            threading.stack_size(usual_size)

    def _compile(self, source: Source, lane: int, pace: Pace) -> Compiled:
        self._trim()
        compiled = compile_grammar(source, self.vocabulary, CORE_LIMITS, lane, pace)
        if compiled.steering:
            _ = self.vocabulary.heads  # Its first use is too slow for the loop.
        return compiled

    def _trim(self) -> None:
        """Drop the least recently used grammars, until the cache is within its limits.

        Its size is taken to be all that the heap has grown by since it was last empty. Growth
        with another cause therefore empties it, once.
        """
        if not self._trimming.acquire(blocking=False):
            return
        try:
            while self._size() > CACHE_BYTES or len(self._cache) > CACHED_GRAMMARS:
                if not self._drop_oldest():
                    self._heap_when_empty = None
        finally:
            self._trimming.release()

    def _size(self) -> int:
        heap = heap_bytes()
        if self._heap_when_empty is None or heap < self._heap_when_empty:
            self._heap_when_empty = heap
        return heap - self._heap_when_empty

    def _drop_oldest(self) -> bool:
        """Returns whether any is left. Requests that use a dropped grammar keep it alive."""
        with self._lock:
            if self._cache:
                self._cache.popitem(last=False)
            return bool(self._cache)


def _is_spoilt(future: Future[Compiled]) -> bool:
    return future.done() and not future.exception() and future.result().spoilt.is_set()
