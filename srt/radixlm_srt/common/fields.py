"""Checks a dataclass by what its fields declare.

A field names its checks beside its type, as in ``n: Annotated[int, Range(int, 1, 1024)] = 1``.
msgspec's constraints would not do: they refuse numpy's numbers, and take no message of ours.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

# Takes a value and its field's name. Returns the value to keep, or raises.
Check = Callable[[Any, str], Any]

T = TypeVar("T")


class Declaration(NamedTuple):
    """One field of a dataclass, with its annotation taken apart."""

    name: str
    type: Any
    default: Any
    checks: tuple[Check, ...]


@cache
def declarations(kind: type[Any]) -> tuple[Declaration, ...]:
    found = []
    for field in fields(kind):
        if get_origin(field.type) is Annotated:
            plain_type, *checks = get_args(field.type)
            found.append(Declaration(field.name, plain_type, field.default, tuple(checks)))
        else:
            found.append(Declaration(field.name, field.type, field.default, checks=()))
    return tuple(found)


def check_fields(instance: object, kind: type) -> None:
    """Run the checks that ``kind`` declares, and store what they return. A default is trusted."""
    for name, _, default, checks in declarations(kind):
        value = getattr(instance, name)
        if value is default:
            continue
        for check in checks:
            value = check(value, name)
        object.__setattr__(instance, name, value)  # The instance is frozen.


def with_fields(instance: T, **values: Any) -> T:
    """A copy with other values in some fields, where None means the default.

    Only those are checked, and each by itself, so the rest stay the very objects that they were.
    """
    changed = copy(instance)
    kind: type = type(instance)
    for name, _, default, checks in declarations(kind):
        if name not in values:
            continue
        value = values[name]
        if value is None:
            value = default
        else:
            for check in checks:
                value = check(value, name)
        object.__setattr__(changed, name, value)
    return changed
