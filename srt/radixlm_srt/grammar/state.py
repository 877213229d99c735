"""The core's side: each request's place in its grammar, and the masks that a step draws under.

This runs for every constrained token.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from ..common.outputs import FinishReason
from .closer import Closer
from .compiler import Compiled
from .vocabulary import Vocabulary

MAX_ERROR_LENGTH = 500
WORD_BITS = 32  # A mask is a row of words, with a bit for each token.


class GrammarState:
    """One request's place in its grammar."""

    def __init__(self, compiled: Compiled, vocabulary: Vocabulary, jump_forward: bool) -> None:
        """With ``jump_forward``, tokens that the grammar forces are appended without a draw."""
        self.matcher = compiled.matcher.deep_copy()
        self.lane = compiled.lane
        self.ended: FinishReason | None = None
        self._spoilt = compiled.spoilt
        self._eos_ids = vocabulary.eos_ids
        self._jump_forward = jump_forward
        self._closer = Closer(compiled, vocabulary) if compiled.letters else None

    @property
    def error(self) -> str:
        """The message for a request whose grammar has ended with "error"."""
        return f"The grammar could not go on: {self.matcher.get_error()[:MAX_ERROR_LENGTH]}"

    def allows(self, token: int) -> bool:
        """Whether the token may come next.

        This asks the mask, which is stricter than the matcher about how forced text is split.
        """
        mask_byte = self.matcher.compute_bitmask()[token // 8]
        return bool(mask_byte & (1 << (token % 8)))

    def follow(self, drawn: int | None, room: int) -> list[int]:
        """Move past the token drawn, if any, and set `ended` if the output ends.

        Returns at most ``room`` tokens to append: the one drawn, then those that the grammar
        forces. Under close_within_budget, an ending replaces a token that leaves no room to finish.
        """
        matcher = self.matcher
        tokens = []
        if drawn is not None:
            tokens.append(drawn)
            if drawn in self._eos_ids and matcher.is_accepting():
                self.ended = "stop"
                return tokens
            matcher.consume_token(drawn)

        if self._jump_forward and not matcher.is_stopped():
            forced = matcher.compute_ff_tokens()
            if forced:
                forced = forced[: room - len(tokens)]
                # Where the vocabulary lacks a byte, llguidance may refuse what it proposed.
                accepted = matcher.try_consume_tokens(forced)
                tokens += forced[:accepted]

        if matcher.is_error():
            self.ended = "error"
            self._spoilt.set()
            return []

        if self._closer:
            for at, token in enumerate(tokens):
                room_after = room - at - 1
                if not self._closer.admit(token, room_after):
                    self.ended = "length"
                    return tokens[:at] + self._closer.ending

        if tokens and matcher.is_stopped():
            self.ended = "stop"
        return tokens


# What a row may draw: whatever its grammar allows next, one given token, or a ready-made mask.
Allowed = GrammarState | int | bytes


class MaskFiller:
    """Computes a step's masks, with a thread for each lane.

    Threads that shared a lane's lexer would only queue for its lock.
    """

    def __init__(self, lanes: int, vocab: int) -> None:
        self._words = math.ceil(vocab / WORD_BITS)
        # An executor releases the GIL while it works.
        self._executors = [LLExecutor(num_threads=1) for _ in range(lanes)]
        self._threads = ThreadPoolExecutor(lanes, thread_name_prefix="radixlm-masks")

    def fill(self, rows: Sequence[Allowed]) -> NDArray[np.int32]:
        """A mask for each row, with a bit set for each token that it may draw."""
        bits = np.zeros((len(rows), self._words), np.uint32)
        # Each lane's matchers, each with the index of its mask, as llguidance takes them.
        lanes: dict[int, list[tuple[LLMatcher, int]]] = {}
        for i, allowed in enumerate(rows):
            if isinstance(allowed, GrammarState):
                lanes.setdefault(allowed.lane, []).append((allowed.matcher, i))
            elif isinstance(allowed, bytes):
                bits[i] = np.frombuffer(allowed, np.uint32)
            else:
                bits[i, allowed // WORD_BITS] = 1 << (allowed % WORD_BITS)
        masks = bits.view(np.int32)

        def fill_lane(lane: int) -> None:
            fill_next_token_bitmask_par(self._executors[lane], lanes[lane], masks)

        if len(lanes) > 1:
            list(self._threads.map(fill_lane, lanes))  # Reading the results waits for them.
        else:
            for lane in lanes:
                fill_lane(lane)
        return masks
