"""Runs one program's body within the state of another."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from inspect import BoundArguments
from typing import TYPE_CHECKING, Any

from .ir import Expression
from .waiting import in_own_thread

if TYPE_CHECKING:
    from .body import Body
    from .state import State

BLOCKING_READ = (
    "A plain program that reads cannot be inlined with += in an async one, "
    "whose loop it would block. Write `await s.call(program, ...)`."
)


class Place(Enum):
    """Which code holds a state. That decides how its reads wait."""

    PLAIN_BODY = auto()  # They block.
    ASYNC_BODY = auto()  # They are awaited.
    INLINE_ON_LOOP = auto()  # A plain body within an async one can do neither.
    OUTSIDE = auto()  # The caller's block, until the body has got that far.


@dataclass(frozen=True, eq=False)
class Inline(Expression):
    """A body with its arguments, which runs when it is appended."""

    body: "Body"
    arguments: BoundArguments

    def append_to(self, state: "State") -> None:
        """Run the body at once, as ``+=`` must."""
        if state._place is Place.PLAIN_BODY:
            self.call_in(state)
        elif self.body.is_async:
            raise TypeError(
                f"{self.body.name} is async, and += cannot wait for it. "
                f"Write `await s.call({self.body.name}, ...)`."
            )
        else:
            self._start(state._seen_from(Place.INLINE_ON_LOOP))

    def call_in(self, state: "State") -> Any:
        """Give the body's result, or in an async body something to await for it."""
        own_view = state._seen_from(self.body.place)
        if state._place is Place.ASYNC_BODY:
            if self.body.is_async:
                return self._start(own_view)
            return in_own_thread(partial(self._start, own_view), "radixlm-body")
        if state._place is Place.INLINE_ON_LOOP:
            raise TypeError(BLOCKING_READ)
        if self.body.is_async:
            return state._run.await_on_loop(self._start(own_view))
        return self._start(own_view)

    def _start(self, state: "State") -> Any:
        return self.body.function(state, *self.arguments.args, **self.arguments.kwargs)
