"""What a program is made of.

A body appends text and expressions to a state, which keeps them as a history of items. Each `gen`
or `select` becomes a `Call` there, a node of the program's graph. A variable points into the items.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .scoring import Method
from .waiting import Signal, Work

if TYPE_CHECKING:
    from .carry import Checkpoint
    from .history import History
    from .tools import Tool

Json = dict[str, Any]
Message = dict[str, Any]  # in OpenAI's format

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
            "gen(), select(), images and roles cannot go in an f-string, having no text yet. "
            "Join them with +."
        )


@dataclass(frozen=True)
class Gen(Expression):
    """Text for the model to write."""

    name: str | None
    options: Json  # those that were given, with a dtype's constraint
    parse: Callable[[str], Any] | None = None  # from the text to what `State.value` gives
    separates_thought: bool = False
    list_append: bool = False
    # With these, even none, it writes a whole message: a thought, an answer and calls.
    tools: "tuple[Tool, ...] | None" = None
    must_call: bool = False
    max_steps: int | None = None  # With this it is a tool loop, which runs the calls too.


@dataclass(frozen=True)
class Select(Expression):
    """Texts for the model to choose among."""

    name: str | None
    choices: tuple[str, ...]
    temperature: float
    method: Method
    seed: int | None = None
    list_append: bool = False


@dataclass(frozen=True)
class Role(Expression):
    """The beginning or the end of a message."""

    name: str
    begins: bool
    fields: Json = field(default_factory=dict, hash=False)  # the message's, besides its content


class Picture(str):
    """An image. As text it is a reference, which a backend replaces."""

    file: bytes


@dataclass(frozen=True)
class Offer:
    """From here on, the prompt lists these tools."""

    tools: tuple[Json, ...] = field(hash=False)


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


@dataclass(slots=True)
class Result:
    """What a call ends with."""

    text: str
    meta: Json
    checkpoint: "Checkpoint | None" = None  # until it moves to the call's carry
    computed: int | None = None  # characters at the prompt's end that were not cached
    forced: Sequence[Sequence[int]] = ()  # ranges of the text that a grammar dictated
    thought: str = ""
    # The end of a thought that was open before the call. It stays wherever the opening does.
    closing: str = ""
    fields: Json | None = None  # that a gen with tools adds to its message
    token_ids: "TokenIds | None" = None  # only if the gen asked, since they are as long as a prompt

    def set_reply(self, answer: str, thought: str, tool_calls: list[Json]) -> None:
        """Make this the result of a gen with tools, whose text is only its message's content."""
        if answer != self.text:
            self.forced = ()  # They were ranges of the whole text.
        self.text = answer
        self.thought = thought
        self.fields = {}
        if thought:
            self.fields["reasoning_content"] = thought
        if tool_calls:
            self.fields["tool_calls"] = tool_calls


class TokenIds(NamedTuple):
    """What the model read and wrote in one gen."""

    packed: bytes  # the prompt's ids and then the output's, as native int32
    sampled: list[bool]  # for each of the output's


@dataclass(eq=False)
class Call(Work[Result]):
    """A `gen` or `select` in its place. It depends on every call among the items before it."""

    op: Gen | Select
    before: "History"
    path: ForkPath  # of the state that made it
    number: int  # among that state's calls
    choice: int = 0  # which of a gen's n
    previous: "Call | None" = field(default=None, repr=False)  # of that state, or an ancestor
    forked_at: int | None = None  # for a fork's first call: how many items the fork inherited
    step: int | None = None  # which reply of a tool loop it is
    steps: list["Item"] = field(default_factory=list, repr=False)  # that a tool loop has appended
    # While it streams: the text so far, and the latest counts.
    chunks: list[str] = field(default_factory=list)
    meta: Json = field(default_factory=dict)
    began: float | None = None
    ended: float | None = None

    def __post_init__(self) -> None:
        super().__init__()

    @property
    def is_loop(self) -> bool:
        return isinstance(self.op, Gen) and self.op.max_steps is not None

    def announce(self) -> None:
        """Wake whoever streams this call: its chunks or its steps have grown."""
        news = self.news
        if news is not self.done:
            self.news = Signal()
            news.set()


class Argument(NamedTuple):
    """Stands for a parameter in a compiled program."""

    name: str


Item = str | Role | Offer | Call | Argument


class Scope(NamedTuple):
    """A variable that holds the text of a history's items from ``start`` on."""

    history: "History"
    start: int


class Thought(NamedTuple):
    """A variable that holds the thought that was taken out of a call's text."""

    call: Call


class Plain(NamedTuple):
    """A variable that the body set itself."""

    value: Any


class Stored(NamedTuple):
    """A variable of a state that was saved. Each field is what a read gave, or a `Raised`."""

    text: Any
    value: Any
    meta: Any
    tool_calls: Sequence[Json] | Any  # in OpenAI's format


class Raised(NamedTuple):
    error: BaseException


Variable = Call | Scope | Thought | Plain | Stored | list["Variable"]


def calls_in(items: Iterable[Item]) -> list[Call]:
    return [item for item in items if isinstance(item, Call)]


def has_roles(items: Iterable[Item]) -> bool:
    """Whether the items' text depends on the chat template. A tool loop's steps have roles."""
    return any(
        isinstance(item, Role) or (isinstance(item, Call) and item.is_loop) for item in items
    )
