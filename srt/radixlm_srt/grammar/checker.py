"""Tries each new grammar in a sandbox, so that a bad or costly one is refused before it runs."""

import hashlib
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import NamedTuple

from .compiled import SANDBOX_LIMITS, GrammarError, Source, compile_grammar
from .memory import heap_bytes
from .sandbox import ENDED, MEMORY_BYTES, Sandboxes, allow_cpu
from .state import LONGEST_FORCED
from .vocabulary import Vocabulary

# Times are of the CPU, so a busy machine refuses no more than an idle one.
COMPILE_SECONDS = 2
FIRST_TRY_SECONDS = 0.25
FIRST_TRIES_AT_ONCE = 4
SECOND_TRIES_AT_ONCE = 2
# Past either of these, the core does not compile a grammar in its own process.
HEAVY_SECONDS = 0.5
HEAVY_BYTES = 2**24
CACHED_VERDICTS = 4096  # Each takes a few KiB at most.


class Verdict(NamedTuple):
    """What trying a grammar showed."""

    problem: str | None = None  # why it is refused, in words that follow a field's name
    shortest: int | None = None  # the tokens of the shortest document, if closable and found
    heavy: bool = False


class Checker:
    """Gives verdicts to any thread, and remembers them. It keeps no compiled grammar.

    A grammar first gets a short try. Only if that runs out does it queue for a long one, so slow
    grammars wait for one another, and hold up a quick one by little.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.sandboxes = Sandboxes(vocabulary)
        self._first_tries = threading.Semaphore(FIRST_TRIES_AT_ONCE)
        self._second_tries = threading.Semaphore(SECOND_TRIES_AT_ONCE)
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        # By the text's hash and `closable`. The least recently used is first.
        self._verdicts: OrderedDict[tuple[bytes, bool], Future[Verdict]] = OrderedDict()

    def check(self, source: Source) -> Verdict:
        """Wait for a grammar's verdict. Threads that ask about the same one share the work."""
        self.sandboxes.check_usable()
        key = (hashlib.sha256(source.text.encode()).digest(), source.closable)
        ours = Future[Verdict]()
        with self._lock:
            future = self._verdicts.setdefault(key, ours)
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        if future is not ours:
            return self.check(source) if future.exception() else future.result()

        try:
            ours.set_result(self._judge(source))
        except BaseException as error:  # Ctrl-C too. It says nothing about the grammar.
            with self._lock:
                self._verdicts.pop(key, None)
            ours.set_exception(error)
            raise
        return ours.result()

    def close(self) -> None:
        self.sandboxes.close()
        self._idle = []

    def _judge(self, source: Source) -> Verdict:
        with self._first_tries:
            verdict = self._try(source, FIRST_TRY_SECONDS, self._take_idle())
        if verdict is None:
            with self._second_tries:
                verdict = self._try(source, COMPILE_SECONDS, connection=None)
        if verdict is None:
            self.sandboxes.check_usable()
            limits = f"{COMPILE_SECONDS} s and {MEMORY_BYTES // 2**30} GiB"
            return Verdict(f"did not compile within {limits}. Simplify it.")
        return verdict

    def _take_idle(self) -> Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _try(self, source: Source, seconds: float, connection: Connection | None) -> Verdict | None:
        """Compile in the sandbox given, or in a new one. Returns None if that was ended."""
        try:
            connection = connection or self.sandboxes.open(give_verdicts)
            connection.send((source, seconds))
            verdict: Verdict = connection.recv()
        except ENDED:
            return None
        with self._lock:
            # A sandbox that is not kept ends, and so gives back the memory that it has used.
            if not verdict.heavy and not verdict.problem and len(self._idle) < FIRST_TRIES_AT_ONCE:
                self._idle.append(connection)
        return verdict


def give_verdicts(connection: Connection, vocabulary: Vocabulary) -> None:
    """The sandbox's side."""
    while True:
        source, seconds = connection.recv()
        allow_cpu(seconds)
        connection.send(_compile_and_weigh(source, vocabulary))


def _compile_and_weigh(source: Source, vocabulary: Vocabulary) -> Verdict:
    heap_before = heap_bytes()
    began = time.process_time()
    try:
        compiled = compile_grammar(source, vocabulary, SANDBOX_LIMITS)
    except GrammarError as error:
        return Verdict(f"cannot be enforced: {error}")
    heavy = (
        time.process_time() - began > HEAVY_SECONDS
        or heap_bytes() - heap_before > HEAVY_BYTES
        or len(vocabulary.tokens.decode_bytes(compiled.opening)) > LONGEST_FORCED
    )
    shortest = None if compiled.shortest is None else len(compiled.shortest)
    return Verdict(shortest=shortest, heavy=heavy)
