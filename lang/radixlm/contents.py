"""What one state holds, and the rules for appending to it."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .carry import Carry, Checkpoint
from .executor import Run
from .history import EMPTY, History
from .ir import Call, ForkPath, Gen, Item, Offer, Plain, Role, Select, Thought, Variable

CHANGEABLE = frozenset({Plain, list, deque, set, dict, Counter, OrderedDict, defaultdict})


@dataclass(slots=True)
class Contents:
    """The body's `State` and the caller's are two views of one of these."""

    history: History = EMPTY
    open_role: str | None = None
    variables: dict[str, Variable] = field(default_factory=dict)
    own_variables: dict[str, Variable] = field(default_factory=dict)  # set since it was forked
    growing_lists: frozenset[str] = frozenset()  # the variables that `list_append` has added to
    path: ForkPath = ()
    forked_at: int | None = None  # the history's length at that time, until its first call
    call_count: int = 0
    fork_count: int = 0
    last_call: Call | None = None  # that it or an ancestor made
    carry: Carry = field(default_factory=Carry)  # which that call fills in

    def forks(self, size: int) -> list["Contents"]:
        self.fork_count += 1
        paths = [(*self.path, (self.fork_count, index)) for index in range(size)]
        return [self._copy(path, forked_at=len(self.history)) for path in paths]

    def continued(self) -> "Contents":
        """A copy for another run to go on from.

        Its calls are numbered on from these, so that one seed does not repeat its draws.
        """
        contents = self._copy(path=(), forked_at=None)
        contents.call_count = self.call_count
        contents.fork_count = self.fork_count
        contents.growing_lists = frozenset()
        contents.drop_ids()  # That run may have another model.
        contents.variables = _unshared(self.variables, copies={})
        return contents

    def drop_ids(self) -> None:
        self.carry = replace(self.carry, checkpoint=Checkpoint())

    def drop_carry(self) -> None:
        self.carry = Carry()

    def _copy(self, path: ForkPath, forked_at: int | None) -> "Contents":
        return replace(
            self,
            variables=dict(self.variables),
            own_variables={},
            path=path,
            forked_at=forked_at,
            call_count=0,
            fork_count=0,
        )

    def set(self, name: str, variable: Variable) -> None:
        self.variables[name] = variable
        self.own_variables[name] = variable

    def has_finished_setting(self, name: str) -> bool:
        """Whether a reader need not wait for the body to end.

        It must for a variable of an earlier run, and for a list that is being added to.
        """
        return name in self.own_variables and name not in self.growing_lists

    def append(self, term: Item | Gen | Select, run: Run) -> None:
        """Add one term of an expression, or one item of a fork that is being joined."""
        if isinstance(term, Gen) and term.tools is not None:
            self._append_reply(term, run)
            return
        if not isinstance(term, Role) and term != "":
            self._check_not_after_reply()
        if isinstance(term, Gen | Select):
            self._append_call(term, run)
            return
        if isinstance(term, Role):
            self._change_role(term)
            run.need_template()
        self.history = self.history.plus(term)

    def _append_reply(self, op: Gen, run: Run) -> None:
        """Add a gen that has tools. It is a whole message, and opens one if no role is open."""
        if self.open_role is None:
            self.append(Role("assistant", begins=True), run)
            self._append_reply(op, run)
            self.append(Role("assistant", begins=False), run)
            return
        if self.history.last_item() != Role("assistant", begins=True):
            raise ValueError("A gen with tools must begin an assistant's message")
        self.history = self.history.plus(Offer(tuple(tool.entry for tool in op.tools or ())))
        self._append_call(op, run)

    def _check_not_after_reply(self) -> None:
        """A template writes a message's calls last, so nothing can follow them within it."""
        last = self.history.last_item()
        if isinstance(last, Call) and isinstance(last.op, Gen) and last.op.tools is not None:
            raise ValueError("A gen with tools must end its message")

    def _append_call(self, op: Gen | Select, run: Run) -> None:
        """Start a call, or the n calls of a gen. The text goes on with the first."""
        count = op.options.get("n", run.default_n) if isinstance(op, Gen) else 1
        self.call_count += 1
        calls = [
            Call(op, self.history, self.path, self.call_count, choice, previous=self.last_call)
            for choice in range(count)
        ]
        calls[0].forked_at = self.forked_at
        variables = self._variables_of(op, calls)  # It may refuse, so no call has started yet.
        carries = [run.add(call, self.carry) for call in calls]

        if op.list_append:
            self.growing_lists = self.growing_lists.union(variables)
        for name, variable in variables.items():
            self.set(name, variable)
        self.history = self.history.plus(calls[0])
        self.last_call = calls[0]
        self.forked_at = None
        self.carry = carries[0]

    def _variables_of(self, op: Gen | Select, calls: list[Call]) -> dict[str, Variable]:
        """The variables that a gen or a select sets."""
        if op.name is None:
            return {}
        variables = {op.name: _one_or_list(calls)}
        if isinstance(op, Gen) and (op.separates_thought or op.tools is not None):
            thoughts = [Thought(call) for call in calls]
            variables[f"{op.name}_reasoning_content"] = _one_or_list(thoughts)
        if op.list_append:
            return {name: [*self._list_in(name), last] for name, last in variables.items()}
        return variables

    def _list_in(self, name: str) -> list[Variable]:
        variable = self.variables.get(name, [])
        if isinstance(variable, Plain) and isinstance(variable.value, list):
            return [Plain(value) for value in variable.value]
        if not isinstance(variable, list):
            raise ValueError(f"list_append cannot add to {name!r}, which holds no list")
        return variable

    def _change_role(self, role: Role) -> None:
        must_be_open = None if role.begins else role.name
        if self.open_role != must_be_open:
            verb = "begin" if role.begins else "end"
            where = "where no role is open"
            if self.open_role:
                where = f"inside the {self.open_role} role"
            raise ValueError(f"The {role.name} role cannot {verb} {where}")
        self.open_role = role.name if role.begins else None


def _one_or_list(variables: Sequence[Variable]) -> Variable:
    return variables[0] if len(variables) == 1 else list(variables)


def _unshared(value: Any, copies: dict[int, Any]) -> Any:
    """Variables, or a value, with copies of the collections that a body could change in place.

    Any other object is shared, since it may be a client or a model.
    """
    if isinstance(value, Plain):
        return Plain(_unshared(value.value, copies))
    if type(value) not in CHANGEABLE:
        return value
    if id(value) not in copies:
        duplicate = copies[id(value)] = copy.copy(value)
        members = value.values() if isinstance(value, dict) else value
        # A long chat has thousands of calls, which this passes over without a loop in Python.
        if not isinstance(value, set) and not CHANGEABLE.isdisjoint(map(type, members)):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                duplicate[key] = _unshared(each, copies)
    return copies[id(value)]
