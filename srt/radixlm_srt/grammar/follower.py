"""Follows one grammar for the core's requests, in a sandbox. The core's side is `remote.py`."""

import os
from array import array
from multiprocessing.connection import Connection
from typing import NamedTuple

from ..common.outputs import FinishReason
from .compiled import SANDBOX_LIMITS, Compiled, GrammarError, Source, compile_grammar
from .sandbox import allow_cpu
from .state import GrammarState
from .vocabulary import Vocabulary

TOKEN_SECONDS = 10  # of CPU time
NICENESS = 5  # Where processors are short, the core's loop goes first.
MAX_ERROR_LENGTH = 500


class Question(NamedTuple):
    """Asks what follows a draw. It holds all that a new sandbox would need to answer it."""

    job_id: int
    output: "array[int]"  # the tokens before the draw
    drawn: int | None
    room: int


class Answer(NamedTuple):
    """The result of `GrammarState.follow`, and the mask for the draw after it."""

    job_id: int
    tokens: list[int]
    ended: FinishReason | None
    mask: bytes = b""
    error: str = ""


def follow_requests(connection: Connection, vocabulary: Vocabulary) -> None:
    """Take questions in batches, each with the jobs that have ended, and answer one by one."""
    os.nice(NICENESS)
    source, jump_forward = connection.recv()
    follower = Follower(source, vocabulary, jump_forward)
    while True:
        questions, ended_jobs = connection.recv()
        for question in questions:
            connection.send(follower.answer(question))
        for job_id in ended_jobs:
            follower.states.pop(job_id, None)


class Follower:
    """A grammar and its requests' states. A request fails only on a lexer that is all its own."""

    def __init__(self, source: Source, vocabulary: Vocabulary, jump_forward: bool) -> None:
        self.states: dict[int, GrammarState] = {}  # by job id
        self._source = source
        self._vocabulary = vocabulary
        self._jump_forward = jump_forward
        self._compiled: Compiled | None = None

    def answer(self, question: Question) -> Answer:
        while True:
            is_fresh = self._compiled is None
            try:
                return self._follow(question)
            except GrammarError as error:
                # The lexer keeps its error, so every state must be made again.
                self._compiled = None
                self.states.clear()
                if is_fresh:
                    return Answer(question.job_id, [], "error", error=str(error))

    def _follow(self, question: Question) -> Answer:
        state = self.states.get(question.job_id) or self._retrace(question)
        allow_cpu(TOKEN_SECONDS)
        tokens = [] if state.ended else state.follow(question.drawn, question.room)
        mask = b""
        # One token more at the start, since a token that heals the prompt does not count.
        room = question.room if question.output else question.room + 1
        if not state.ended and len(tokens) < room:
            mask = state.next_mask()
        if state.ended == "error" or state.matcher.is_error():
            raise GrammarError((state.matcher.get_error() or state.problem)[:MAX_ERROR_LENGTH])
        return Answer(question.job_id, tokens, state.ended, mask)

    def _retrace(self, question: Question) -> GrammarState:
        """Make a state that stands at the end of a request's output."""
        if self._compiled is None:
            allow_cpu(TOKEN_SECONDS)
            self._compiled = compile_grammar(self._source, self._vocabulary, SANDBOX_LIMITS)
        state = GrammarState(self._compiled, self._vocabulary, self._jump_forward, patient=True)
        room = question.room + len(question.output)
        for token in question.output:
            allow_cpu(TOKEN_SECONDS)
            room -= 1
            state.retrace(token, room)
        self.states[question.job_id] = state
        return state
