"""The forks of a state, and the two ways to join them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from .roles import is_message

if TYPE_CHECKING:
    from .state import State


class Forks:
    """What `State.fork` gives: a sequence of states that can be appended to all at once."""

    def __init__(self, parent: "State", states: list["State"]) -> None:
        self._parent = parent
        self._states = states
        self._inherited_items = len(parent._contents.history)

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator["State"]:
        return iter(self._states)

    def __getitem__(self, index: int) -> "State":
        return self._states[index]

    def __setitem__(self, index: int, state: "State") -> None:
        """Allow ``forks[i] += ...``, which assigns the fork back, and nothing else."""
        if state is not self._states[index]:
            raise TypeError("A fork cannot be replaced. Append to it with +=.")

    def __iadd__(self, value: Any) -> Self:
        """Append to all: the same for each, a list with one each, or a function of the index.

        A list of messages is one thing, which each fork gets whole.
        """
        is_list = isinstance(value, list | tuple) and not any(map(is_message, value))
        if is_list and len(value) != len(self):
            raise ValueError(
                f"There are {len(self)} forks, and {len(value)} things to append to them"
            )
        for index, state in enumerate(self._states):
            if is_list:
                state += value[index]
            elif callable(value):
                state += value(index)
            else:
                state += value
        return self

    def join(self, mode: str = "gather_variable") -> Any:
        """Wait for the forks, and give the parent each variable that they set, as a list.

        With ``"concate_and_append"``, the parent gains their texts instead, one after another.
        """
        run = self._parent._run
        run.check_live()
        if mode == "gather_variable":
            self._gather_variables()
        elif mode == "concate_and_append":
            self._append_texts()
        else:
            raise ValueError(
                f'mode must be "gather_variable" or "concate_and_append", not {mode!r}'
            )
        run.announce()
        calls = []
        for state in self._states:
            calls += state._contents.history.latest_calls()
        return self._parent._wait_for(calls)

    def _gather_variables(self) -> None:
        gathered: dict[str, list[Any]] = {}
        for state in self._states:
            for name, variable in state._contents.own_variables.items():
                gathered.setdefault(name, []).append(variable)
        for name, variables in gathered.items():
            self._parent._contents.set(name, variables)

    def _append_texts(self) -> None:
        for state in self._states:
            for item in state._contents.history.since(self._inherited_items):
                self._parent._append(item)
