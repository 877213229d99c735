"""What a program appends to its state: text, and requests for text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


class Expression:
    def __add__(self, other: "str | Expression") -> "Concatenation":
        return Concatenation(parts(self) + parts(other))

    def __radd__(self, other: str) -> "Concatenation":
        return Concatenation(parts(other) + parts(self))

    def __str__(self) -> str:
        raise TypeError("gen() cannot go in an f-string or be formatted, since it has no text yet. Join it with +.")


@dataclass(frozen=True)
class Gen(Expression):
    name: str | None
    sampling: dict[str, Any]  # by the names of the runtime's SamplingParams


@dataclass(frozen=True)
class Concatenation(Expression):
    items: tuple[str | Gen, ...]


def parts(value: object) -> tuple[str | Gen, ...]:
    if isinstance(value, str | Gen):
        return (value,)
    if isinstance(value, Concatenation):
        return value.items
    raise TypeError(f"A program is made of text and gen(), not {type(value).__name__}")


def gen(
    name: str | None = None,
    max_tokens: int = 128,
    *,
    min_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    ignore_eos: bool | None = None,
    seed: int | None = None,
    regex: str | None = None,
    json_schema: str | dict[str, Any] | None = None,
) -> Gen:
    """Let the model continue the text, and keep what it writes as the variable ``name``."""
    if not isinstance(name, str | None):
        raise TypeError(f"gen()'s first argument is the variable's name, not {name!r}")
    sampling = {key: value for key, value in locals().items() if key != "name" and value is not None}
    return Gen(name, sampling)
