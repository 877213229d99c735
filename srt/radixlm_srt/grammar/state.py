"""One request's place in its grammar."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from ..common.outputs import FinishReason
from .compiler import LONGEST_ENDING, Compiled
from .ending import EndingSearch, completes
from .vocabulary import Vocabulary

STEP_EFFORT = 3000  # of a search on the scheduler's loop


class Closer:
    """Always holds an ending that fits the budget, and lets a token through only if it can find the next."""

    def __init__(self, compiled: Compiled, vocabulary: Vocabulary) -> None:
        assert compiled.letters is not None and compiled.shortest is not None
        self._matcher, self._vocabulary = compiled.letters.deep_copy(), vocabulary
        self.ending, self._hints = compiled.shortest, compiled.hints
        self._spelled = [letter for token in self.ending for letter in vocabulary.spell(token)]

    def admit(self, token: int, room: int) -> bool:
        """``room`` is what is left after the token. After a refusal, only `ending` may be used."""
        vocabulary, letters = self._vocabulary, self._vocabulary.spell(token)
        self._matcher.consume_tokens(letters)
        if self.ending[:1] == [token]:
            self.ending, self._spelled = self.ending[1:], self._spelled[len(letters) :]
            return True
        old = self._spelled
        # Within a string, the ending that served before still does.
        if len(self.ending) <= room and completes(self._matcher, old):
            return True
        search = EndingSearch(self._matcher, vocabulary.eos_letter, self._hints, STEP_EFFORT)
        found = old[len(letters) :] if old[: len(letters)] == letters else search.any(LONGEST_ENDING)
        return found is not None and (self._adopt(found, room) or self._adopt(search.shorten(found), room))

    def _adopt(self, letters: list[int], room: int) -> bool:
        tokens = self._vocabulary.tokenize(letters)
        if tokens is None or len(tokens) > room:
            return False
        self.ending, self._spelled = tokens, letters
        return True


class GrammarState:
    def __init__(self, compiled: Compiled, vocabulary: Vocabulary, jump_forward: bool) -> None:
        self.matcher, self.lane, self._spoilt = compiled.matcher.deep_copy(), compiled.lane, compiled.spoilt
        self.ended: FinishReason | None = None
        self._vocabulary, self._jump_forward = vocabulary, jump_forward
        self._closer = Closer(compiled, vocabulary) if compiled.letters else None

    @property
    def error(self) -> str:
        return f"The grammar could not go on: {self.matcher.get_error()[:500]}"

    def allows(self, token: int) -> bool:
        """By the mask, which is stricter than the matcher about how forced text is split."""
        return bool(self.matcher.compute_bitmask()[token // 8] >> token % 8 & 1)

    def follow(self, drawn: int | None, room: int) -> list[int]:
        """At most ``room`` tokens to append: the one drawn, then those that the grammar dictates.

        Where the token drawn would leave no room to finish, the ending comes in its place.
        """
        matcher, tokens = self.matcher, [] if drawn is None else [drawn]
        if drawn in self._vocabulary.eos_ids and matcher.is_accepting():
            self.ended = "stop"
            return tokens
        if drawn is not None:
            matcher.consume_token(drawn)
        if self._jump_forward and not matcher.is_stopped() and (forced := matcher.compute_ff_tokens()):
            forced = forced[: room - len(tokens)]
            # Where the vocabulary lacks a byte, llguidance proposes tokens that it will not accept.
            tokens += forced[: matcher.try_consume_tokens(forced)]
        if matcher.is_error():
            self.ended = "error"
            self._spoilt.set()
            return []
        if self._closer:
            for count, token in enumerate(tokens):
                if not self._closer.admit(token, room - count - 1):
                    self.ended = "length"
                    return tokens[:count] + self._closer.ending
        if tokens and matcher.is_stopped():
            self.ended = "stop"
        return tokens


Allowed = GrammarState | int | bytes  # what a guide allows, one token, or a mask


class MaskFiller:
    """A thread for each lane. Threads that shared a lane's lexer would only queue for its lock."""

    def __init__(self, lanes: int, vocab: int) -> None:
        self._words = -(-vocab // 32)
        self._executors = [LLExecutor(1) for _ in range(lanes)]  # These release the GIL.
        self._threads = ThreadPoolExecutor(lanes, "radixlm-masks")

    def fill(self, rows: Sequence[Allowed]) -> NDArray[np.int32]:
        """A bit for each token that a row may draw."""
        bits = np.zeros((len(rows), self._words), np.uint32)
        lanes: dict[int, list[tuple[LLMatcher, int]]] = {}
        for i, row in enumerate(rows):
            if isinstance(row, GrammarState):
                lanes.setdefault(row.lane, []).append((row.matcher, i))
            elif isinstance(row, bytes):
                bits[i] = np.frombuffer(row, np.uint32)
            else:
                bits[i, row // 32] = 1 << row % 32

        def fill_lane(lane: int) -> None:
            fill_next_token_bitmask_par(self._executors[lane], lanes[lane], bits.view(np.int32))

        list((self._threads.map if len(lanes) > 1 else map)(fill_lane, lanes))
        return bits.view(np.int32)
