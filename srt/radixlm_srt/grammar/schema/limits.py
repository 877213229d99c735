"""What a rewrite may cost, and how it says that a keyword cannot be enforced."""

import time
from typing import Any, NamedTuple

Schema = dict[str, Any]

MAX_SUBSCHEMAS = 5000  # Compiling takes stack for each link of a $ref chain,
MAX_PROPERTIES = 1000  # and time for each pair of an object's properties.
MAX_PARSER_ITEMS = 5 * MAX_PROPERTIES  # that llguidance's parser may hold at one position
MAX_ALTERNATIVES = 256  # that the keywords on one value may split it into
REWRITE_SECONDS = 1.0  # of the calling thread's CPU time
STEPS_BETWEEN_CHECKS = 200


class Place(NamedTuple):
    """A keyword in the schema as it was given."""

    node: Schema
    pointer: str  # to the node
    keyword: str

    def __str__(self) -> str:
        return f'"{self.keyword}" at {self.pointer}/{self.keyword}'


class UnenforceableError(ValueError):
    """A keyword cannot be enforced. Code that does not know which one leaves ``place`` empty."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.place = place

    def at(self, place: Place | None) -> "UnenforceableError":
        """Blame a keyword, unless a nearer one has been blamed."""
        self.place = self.place or place
        return self

    def __str__(self) -> str:
        return f"{self.place} {self.reason}" if self.place else f"it {self.reason}"


class OutOfTimeError(UnenforceableError):
    """The budget is spent."""


class Budget:
    """The CPU time left for rewriting. Use it only in the thread that made it."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + REWRITE_SECONDS
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        """Count steps of a few microseconds each, and now and then look at the clock."""
        self._steps += steps
        if self._steps >= STEPS_BETWEEN_CHECKS:
            self._steps = 0
            self.check()

    def check(self) -> None:
        if time.thread_time() > self._deadline:
            raise OutOfTimeError(f"takes more than {REWRITE_SECONDS:g} s to rewrite")


def check_alternatives(count: int) -> None:
    if count > MAX_ALTERNATIVES:
        raise UnenforceableError(f"splits a value into more than {MAX_ALTERNATIVES} alternatives")
