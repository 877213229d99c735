"""What a program is made of.

A body appends text and expressions to a state, which keeps them as a list of items. Each `gen` or
`select` becomes a `Call` there, a node of the program's graph. A variable points into the items.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .scoring import Method
from .waiting import Work

Json = dict[str, Any]

# The way from a run's first state to one of its forks. Each pair says which fork() of the parent
# was taken, and which of its forks. They are plain tuples because seeds are made from their repr.
ForkPath = tuple[tuple[int, int], ...]


class Expression:
    """Something other than plain text that can be appended to a state. Join them with ``+``."""

    def __add__(self, other: "str | Expression") -> "Expression":
        return Concatenation(terms_of(self) + terms_of(other))

    def __radd__(self, other: str) -> "Expression":
        return Concatenation(terms_of(other) + terms_of(self))

    def __str__(self) -> str:
        raise TypeError(
            "gen(), select() and roles cannot go in an f-string, having no text yet. "
            "Join them with +."
        )


@dataclass(frozen=True)
class Gen(Expression):
    """Text for the model to write."""

    name: str | None
    options: Json  # those that were given, with a dtype's constraint
    parse: Callable[[str], Any] | None = None  # from the text to what `State.value` gives
    separates_thought: bool = False


@dataclass(frozen=True)
class Select(Expression):
    """Texts for the model to choose among."""

    name: str | None
    choices: tuple[str, ...]
    temperature: float
    method: Method
    seed: int | None = None


@dataclass(frozen=True)
class Role(Expression):
    """The beginning or the end of a message."""

    name: str
    begins: bool


@dataclass(frozen=True)
class Concatenation(Expression):
    terms: tuple[str | Expression, ...]


def terms_of(value: object) -> tuple[str | Expression, ...]:
    """The texts and single expressions that were joined to make ``value``."""
    if isinstance(value, Concatenation):
        return value.terms
    if isinstance(value, str | Expression):
        return (value,)
    raise TypeError(
        f"A program is made of text, gen(), select() and roles, not {type(value).__name__}"
    )


class Checkpoint(NamedTuple):
    """A beginning of a state's text, and the token ids that the model had for it."""

    text: str = ""
    ids: str = ""  # as the backend gave them


@dataclass(slots=True)
class Result:
    """What a call ends with."""

    text: str
    meta: Json
    checkpoint: Checkpoint | None = None
    computed: int | None = None  # characters at the prompt's end that were not cached
    forced: Sequence[Sequence[int]] = ()  # ranges of the text that a grammar dictated
    thought: str = ""
    # The end of a thought that was open before the call. It stays wherever the opening does.
    closing: str = ""


@dataclass(eq=False)
class Call(Work[Result]):
    """A `gen` or `select` in its place. It depends on every call among the items before it."""

    op: Gen | Select
    before: tuple["Item", ...]
    path: ForkPath  # of the state that made it
    number: int  # among that state's calls
    choice: int = 0  # which of a gen's n
    # While it streams: the text so far, and the latest counts.
    chunks: list[str] = field(default_factory=list)
    meta: Json = field(default_factory=dict)
    began: float | None = None
    ended: float | None = None

    def __post_init__(self) -> None:
        super().__init__()

    def is_made_in(self, path: ForkPath) -> bool:
        """Whether the state at ``path``, or an ancestor of it, made this call.

        Otherwise only the call's text has been put there, as by a join.
        """
        return path[: len(self.path)] == self.path


class Argument(NamedTuple):
    """Stands for a parameter in a compiled program."""

    name: str


Item = str | Role | Call | Argument


class Scope(NamedTuple):
    """A variable that holds the text of ``items[start:]``."""

    items: tuple[Item, ...]
    start: int


class Thought(NamedTuple):
    """A variable that holds the thought that was taken out of a call's text."""

    call: Call


class Plain(NamedTuple):
    """A variable that the body set itself."""

    value: Any


Variable = Call | Scope | Thought | Plain | list["Variable"]


def calls_in(items: Sequence[Item]) -> list[Call]:
    return [item for item in items if isinstance(item, Call)]


def has_roles(items: Sequence[Item]) -> bool:
    return any(isinstance(item, Role) for item in items)
