"""What a program is made of. A state is a list of items, and each `Call` in it is a node of the program's graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .scoring import Method
from .waiting import Work

Json = dict[str, Any]
Lane = tuple[tuple[int, int], ...]  # from the root to a state: which fork() of its parent, and which of the forks


class Expression:
    def __add__(self, other: "str | Expression") -> "Expression":
        return Concatenation(parts(self) + parts(other))

    def __radd__(self, other: str) -> "Expression":
        return Concatenation(parts(other) + parts(self))

    def __str__(self) -> str:
        raise TypeError("gen(), select() and roles cannot go in an f-string, having no text yet. Join them with +.")


@dataclass(frozen=True)
class Gen(Expression):
    name: str | None
    options: Json  # those given, with a dtype's constraint
    parse: Callable[[str], Any] | None = None
    separates: bool = False  # its thought from its answer


@dataclass(frozen=True)
class Select(Expression):
    name: str | None
    choices: tuple[str, ...]
    temperature: float
    method: Method
    seed: int | None = None


@dataclass(frozen=True)
class Role(Expression):
    name: str
    begins: bool


@dataclass(frozen=True)
class Concatenation(Expression):
    parts: tuple[str | Expression, ...]


def parts(value: object) -> tuple[str | Expression, ...]:
    if isinstance(value, Concatenation):
        return value.parts
    if isinstance(value, str | Expression):
        return (value,)
    raise TypeError(f"A program is made of text, gen(), select() and roles, not {type(value).__name__}")


class Checkpoint(NamedTuple):
    """A beginning of a state's text, and the token ids that the model had for it."""

    text: str = ""
    ids: str = ""  # as the backend gave them


@dataclass(slots=True)
class Result:
    text: str
    meta: Json
    checkpoint: Checkpoint | None = None
    computed: int | None = None  # characters at the prompt's end that were not cached
    forced: Sequence[Sequence[int]] = ()  # ranges of the text that a grammar dictated
    thought: str = ""
    closing: str = ""  # The end of a thought that was open before the call. It stays wherever the opening does.


@dataclass(eq=False)
class Call(Work[Result]):
    """A `gen` or `select` in its place. It depends on every call among the items before it."""

    op: Gen | Select
    before: tuple["Item", ...]
    lane: Lane
    number: int  # among its lane's calls
    choice: int = 0  # of n
    # While it streams: the text so far, and the latest counts.
    chunks: list[str] = field(default_factory=list)
    meta: Json = field(default_factory=dict)
    began: float | None = None
    ended: float | None = None

    def __post_init__(self) -> None:
        super().__init__()

    def is_made_in(self, lane: Lane) -> bool:
        """Or in an ancestor. Otherwise only its text has been put there, as by a join."""
        return lane[: len(self.lane)] == self.lane


class Argument(NamedTuple):
    """Stands for a parameter in a compiled program."""

    name: str


Item = str | Role | Call | Argument


class Scope(NamedTuple):
    """The text of ``items[start:]``."""

    items: tuple[Item, ...]
    start: int


class Thought(NamedTuple):
    call: Call


class Plain(NamedTuple):
    value: Any


Variable = Call | Scope | Thought | Plain | list["Variable"]
