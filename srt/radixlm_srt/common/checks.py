"""Checks of the values in a request.

Each takes a value and its field's name. It returns the value as a plain Python object, even from
one of numpy's, or raises a `RequestError` that names the field.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from .errors import RequestError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_PATTERNS = 32
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_SALT_LENGTH = 1024


@dataclass(frozen=True)
class Range:
    """Checks that a value is a number from ``low`` to ``high``, both included."""

    kind: type[int] | type[float]
    low: float
    high: float

    def __call__(self, value: Any, name: str) -> float:
        accepted: type = Integral if self.kind is int else Real
        is_number = isinstance(value, accepted) and not isinstance(value, bool)
        if is_number and self.low <= value <= self.high:  # NaN fails the comparison too.
            return self.kind(value)
        noun = "an integer" if self.kind is int else "a number"
        message = f"{name} must be {noun} from {self.low} to {self.high}, not {value!r:.40}"
        raise RequestError(message, name)


BIAS = Range(float, -100, 100)


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {value!r:.40}", name)
    return value


def check_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {type(value).__name__}", name)
    try:
        return value.encode().decode()  # A plain str, even from a subclass such as numpy's.
    except UnicodeEncodeError as error:
        message = f"{name} is not valid Unicode: a lone surrogate at {error.start}"
        raise RequestError(message, name) from None


def check_salt(value: object, name: str) -> str:
    salt = check_text(value, name)
    if len(salt) > MAX_SALT_LENGTH:
        raise RequestError(f"{name} is longer than {MAX_SALT_LENGTH} characters", name)
    return salt


def check_choices(value: object, name: str) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise RequestError(f"{name} must be a list of at least one string", name)
    return tuple(check_text(choice, name) for choice in value)


def check_stops(value: object, name: str) -> tuple[str, ...]:
    """Takes one stop string, or a list of them."""
    stops = [value] if isinstance(value, str) else _check_list(value, name, MAX_STOPS)
    for stop in stops:
        if not 0 < len(check_text(stop, name)) <= MAX_STOP_LENGTH:
            message = f"each stop string must have 1 to {MAX_STOP_LENGTH} characters"
            raise RequestError(message, name)
    return tuple(stops)


def check_stop_patterns(value: object, name: str) -> tuple[str, ...]:
    """Takes one pattern, or a list of them. Their syntax is checked as they are compiled."""
    patterns = [value] if isinstance(value, str) else _check_list(value, name, MAX_STOP_PATTERNS)
    for pattern in patterns:
        if not 0 < len(check_text(pattern, name)) <= MAX_STOP_LENGTH:
            raise RequestError(f"{name} must have 1 to {MAX_STOP_LENGTH} characters", name)
    return tuple(patterns)


def check_token_ids(value: object, name: str) -> tuple[int, ...]:
    """Whether the model has these ids is checked later, when the model is known."""
    tokens = _check_list(value, name, MAX_LISTED_TOKENS)
    return tuple(_check_token_id(token, name) for token in tokens)


def check_biases(value: object, name: str) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_LISTED_TOKENS:
        raise RequestError(f"{name} must be a mapping of at most {MAX_LISTED_TOKENS} entries", name)
    return {_check_token_id(token, name): BIAS(bias, name) for token, bias in value.items()}


def _check_list(value: object, name: str, most: int) -> Sequence[Any]:
    if not isinstance(value, Sequence) or len(value) > most:
        raise RequestError(f"{name} must be a list of at most {most} entries", name)
    return value


def _check_token_id(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise RequestError(f"{name} holds {value!r:.40}, which is not a token id", name)
    return int(value)
