"""The core's side of the grammars that are followed in sandboxes. Nothing here blocks the loop."""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

from ..common.errors import EngineError
from ..common.outputs import FinishReason
from .compiled import Source
from .follower import TOKEN_SECONDS, Answer, Question, follow_requests
from .sandbox import ENDED, MEMORY_BYTES, Sandboxes
from .vocabulary import Vocabulary

MAX_SANDBOXES = 16  # Further grammars wait for one.
SPREAD_FROM = 8  # the requests in each of a grammar's sandboxes at which it gets another
BATCH = 16  # questions in one message
TOO_COSTLY = f"one token took more than {TOKEN_SECONDS} s or {MEMORY_BYTES // 2**30} GiB"


class RemoteState:
    """Stands in for a `GrammarState` that is in a sandbox, by repeating its last answer."""

    def __init__(self, source: Source, may_spread: bool) -> None:
        self.source = source
        self.may_spread = may_spread  # over several sandboxes; not if each would take much memory
        self.waiting = True  # for an answer; meanwhile the request computes nothing
        self.ended: FinishReason | None = None
        self.mask = b""
        self._tokens: list[int] = []

    def take(self, answer: Answer) -> None:
        self.waiting = False
        self.ended = answer.ended
        self.mask = answer.mask
        self._tokens = answer.tokens

    def follow(self, drawn: int | None, room: int) -> list[int]:
        return self._tokens

    def allows(self, token: int) -> bool:
        return False  # It is not known, so a draft is not taken.


class Channel:
    """A thread that passes questions about one grammar to a sandbox, and its answers back."""

    def __init__(self, source: Source, remotes: "Remotes") -> None:
        self.source = source
        self.jobs: set[int] = set()
        # A question, the id of a job that has ended, or None to close.
        self.outbox: queue.SimpleQueue[Question | int | None] = queue.SimpleQueue()
        self._remotes = remotes
        self._connection: Connection | None = None
        threading.Thread(target=self._run, name="radixlm-sandbox", daemon=True).start()

    def _run(self) -> None:
        with self._remotes.places:
            while batch := self._next_batch():
                self._ask(*batch)
            if self._connection:
                self._connection.close()

    def _next_batch(self) -> tuple[deque[Question], list[int]] | None:
        """Wait for a question. Returns those that have piled up, and the jobs that have ended."""
        questions: deque[Question] = deque()
        ended_jobs = []
        while not questions or (len(questions) < BATCH and not self.outbox.empty()):
            message = self.outbox.get()
            if message is None:
                return None
            if isinstance(message, int):
                ended_jobs.append(message)
            elif message.job_id in self.jobs:
                questions.append(message)
        return questions, ended_jobs

    def _ask(self, questions: deque[Question], ended_jobs: list[int]) -> None:
        """Get every question answered. If a sandbox ends, a new one takes those that are left.

        Only a question that ends a new sandbox fails, since others may have filled an old one.
        """
        answers = self._remotes.answers
        while questions and self.jobs:
            is_fresh = self._connection is None
            try:
                connection = self._connection or self._connect()
                connection.send((questions, ended_jobs))
                while questions and self.jobs:
                    answers.put(connection.recv())
                    questions.popleft()
                    is_fresh = False
            except (*ENDED, EngineError) as error:
                self._connection = None
                if is_fresh:
                    cause = str(error) if isinstance(error, EngineError) else TOO_COSTLY
                    answers.put(Answer(questions.popleft().job_id, [], "error", error=cause))

    def _connect(self) -> Connection:
        self._connection = self._remotes.sandboxes.open(follow_requests)
        self._connection.send((self.source, self._remotes.jump_forward))
        return self._connection


class Remotes:
    """Gives each slow grammar its own sandboxes, for as long as it has requests."""

    def __init__(self, vocabulary: Vocabulary, jump_forward: bool, lanes: int) -> None:
        # For the channels' threads.
        self.sandboxes = Sandboxes(vocabulary)
        self.jump_forward = jump_forward
        self.places = threading.Semaphore(MAX_SANDBOXES)
        self.answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()

        self.jobs: dict[int, Channel] = {}  # by id
        self._channels: defaultdict[Source, list[Channel]] = defaultdict(list)
        self._spread_until = min(lanes, MAX_SANDBOXES // 2)  # channels in all

    def ask(self, state: RemoteState, question: Question) -> None:
        channel = self.jobs.get(question.job_id) or self._channel_for(state)
        self.jobs[question.job_id] = channel
        channel.jobs.add(question.job_id)
        channel.outbox.put(question)

    def take_answers(self, timeout: float) -> Iterator[Answer]:
        """Yield the answers that have come, after waiting so long for the first."""
        with suppress(queue.Empty):
            yield self.answers.get(timeout=timeout)
            while True:
                yield self.answers.get_nowait()

    def forget(self, job_id: int) -> None:
        """Drop a job that has ended, if it is one of ours. The last of a sandbox ends that."""
        channel = self.jobs.pop(job_id, None)
        if channel is None:
            return
        channel.jobs.remove(job_id)
        channel.outbox.put(job_id if channel.jobs else None)
        if not channel.jobs:
            self._channels[channel.source].remove(channel)
            if not self._channels[channel.source]:
                del self._channels[channel.source]

    def _channel_for(self, state: RemoteState) -> Channel:
        channels = self._channels[state.source]
        if channels:
            idlest = min(channels, key=lambda channel: len(channel.jobs))
            has_room = sum(map(len, self._channels.values())) < self._spread_until
            if len(idlest.jobs) < SPREAD_FROM or not (has_room and state.may_spread):
                return idlest
        channels.append(Channel(state.source, self))
        return channels[-1]
