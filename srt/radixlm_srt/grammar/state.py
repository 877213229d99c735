"""One request's place in its grammar. This runs for every constrained token."""

import math
from time import perf_counter

from ..common.outputs import FinishReason
from .closer import Closer
from .compiled import Compiled
from .pace import FOLLOW_SECONDS, TooSlowError
from .thought_budget import ThoughtCounter
from .unique.steering import Steering
from .vocabulary import Vocabulary

# The core gives up on more than these for one token, since both hold the GIL.
LONGEST_FORCED = 4096  # bytes
SEARCH_SECONDS = 0.04

NO_ENDING = "the search for an ending is too complex"
NO_NEW_ITEM = "an array under uniqueItems needs another item, and no new one can be written"


class GrammarState:
    """One request's place in its grammar, in the core or in a sandbox.

    In the core, an end with "error" is not the request's: the lexer may be too slow, or spoilt
    by others. A sandbox then makes a new state, has it `retrace` the output, and goes on.
    """

    def __init__(
        self, compiled: Compiled, vocabulary: Vocabulary, jump_forward: bool, patient: bool = False
    ) -> None:
        """With ``jump_forward``, tokens that the grammar forces are appended without a draw.

        A ``patient`` state takes as long as a token needs.
        """
        self.compiled = compiled
        self.matcher = compiled.matcher.deep_copy()
        self.ended: FinishReason | None = None
        self.problem = ""  # why it ended with "error", where the matcher does not say
        self.mask = b""  # for the next draw, once steering has turned one down at this position
        self._vocabulary = vocabulary
        self._eos_ids = vocabulary.eos_ids
        self._jump_forward = jump_forward
        self._patient = patient
        self._at_start = True
        self._closer = Closer(compiled, vocabulary) if compiled.letters else None
        self._steering = compiled.steering.deep_copy() if compiled.steering else None
        self._thought = ThoughtCounter(compiled.budget, vocabulary) if compiled.budget else None

    def next_mask(self) -> bytes:
        return self.mask or self.matcher.compute_bitmask()

    def allows(self, token: int) -> bool:
        """Whether the token is known to be allowed next.

        This asks the mask, which is stricter than the matcher about how forced text is split.
        """
        if not self.compiled.usable:
            return False
        mask_byte = self.next_mask()[token // 8]
        return bool(mask_byte & (1 << (token % 8)))

    def follow(self, drawn: int | None, room: int) -> list[int]:
        """Move past the token drawn, if any, and set `ended` if the output ends.

        Returns at most ``room`` tokens to append: the one drawn, then those that the grammar
        forces. Under close_within_budget, an ending replaces a token that leaves no room to finish.
        Returns none if the token would repeat an item of a unique array: it must be drawn again.
        """
        if self._patient:
            return self._advance(drawn, room)
        if not self.compiled.usable:
            return self._give_up()

        began = perf_counter()
        try:
            tokens = self._advance(drawn, room)
        except TooSlowError:
            tokens = self._give_up()
            began = -math.inf  # The work was cut short, so it counts as the worst.
        excess = perf_counter() - began - FOLLOW_SECONDS
        if excess > 0:
            self.compiled.pace.charge(excess)
        return tokens

    def retrace(self, token: int, room: int) -> None:
        """Move past a token that another state has let through, with ``room`` more after it."""
        self._at_start = False
        self.matcher.consume_token(token)
        if self._thought:
            self._thought.read(token)
        if self._steering:
            self._steering.admit(self._vocabulary.spell(token))
        if self._closer and not self._closer.admit(token, room, deadline=math.inf):
            self._give_up(NO_ENDING)

    def _advance(self, drawn: int | None, room: int) -> list[int]:
        matcher = self.matcher
        tokens = []
        if drawn is not None:
            tokens.append(drawn)
            if drawn in self._eos_ids and matcher.is_accepting():
                self.ended = "stop"
                return tokens
            # A mask that the lexer failed to make lets any token through, so that is not steered.
            steering = None if matcher.is_error() else self._steering
            if steering and not steering.admit(self._vocabulary.spell(drawn)):
                return self._turn_down(steering, drawn)
            self._at_start = False
            self.mask = b""
            matcher.consume_token(drawn)

        if self._jump_forward and not matcher.is_stopped():
            forced = self._forced_tokens()
            if forced:
                forced = forced[: room - len(tokens)]
                # Where the vocabulary lacks a byte, llguidance may refuse what it proposed.
                accepted = matcher.try_consume_tokens(forced)
                forced = forced[:accepted]
                tokens += forced
                if self._steering and not self._steering.admit(self._vocabulary.spell_all(forced)):
                    return self._give_up(NO_NEW_ITEM)

        if self._thought and not matcher.is_error():
            tokens += self._end_thought(self._thought, tokens, room - len(tokens))

        if matcher.is_error():
            return self._spoil()
        if self._steering and self._steering.matcher.is_error():
            return self._spoil(self._steering.matcher.get_error())
        if tokens and matcher.is_stopped():
            self.ended = "stop"
        return self._keep_closable(self._closer, tokens, room) if self._closer else tokens

    def _end_thought(self, thought: ThoughtCounter, tokens: list[int], room: int) -> list[int]:
        """Count new tokens, and return those that close the thought if its budget is spent."""
        for token in tokens:
            thought.read(token)
        ending = thought.ending(self.matcher)[:room]
        if ending:
            self._at_start = False
            self.matcher.consume_tokens(ending)
            if self._steering:
                self._steering.admit(self._vocabulary.spell_all(ending))
        if ending or thought.done:
            self._thought = None
        return ending

    def _turn_down(self, steering: Steering, drawn: int) -> list[int]:
        """Stay in place, under a mask without the token drawn."""
        self.mask = steering.narrow(self.next_mask(), drawn)
        if steering.matcher.is_error():
            return self._spoil(steering.matcher.get_error())
        return [] if any(self.mask) else self._give_up(NO_NEW_ITEM)

    def _forced_tokens(self) -> list[int]:
        if self._at_start:
            self._at_start = False
            return self.compiled.opening
        # Finding the bytes is bounded by the lexer's fuel, but tokenising them is not.
        length = len(self.matcher.compute_ff_bytes())
        if length > LONGEST_FORCED and not self._patient:
            raise TooSlowError
        return self.matcher.compute_ff_tokens() if length else []

    def _keep_closable(self, closer: Closer, tokens: list[int], room: int) -> list[int]:
        """Put an ending in place of the first token that would leave no room for one."""
        deadline = math.inf if self._patient else perf_counter() + SEARCH_SECONDS
        for at, token in enumerate(tokens):
            if closer.admit(token, room - at - 1, deadline):
                continue
            if closer.has_failed():
                return self._spoil(NO_ENDING)
            self.ended = "length"
            return tokens[:at] + closer.ending
        return tokens

    def _spoil(self, problem: str = "") -> list[int]:
        """Give up because a lexer has failed, which the grammar's other requests share."""
        self.compiled.spoilt.set()
        return self._give_up(problem)

    def _give_up(self, problem: str = "") -> list[int]:
        self.ended = "error"
        self.problem = problem
        return []
