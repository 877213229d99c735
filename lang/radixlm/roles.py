"""The expressions that mark the messages of a conversation."""

from .ir import Concatenation, Expression, Role, terms_of


def message(role: str, expr: str | Expression | None) -> Expression:
    """A whole message: the role's beginning, ``expr``, and the role's end."""
    content = () if expr is None else terms_of(expr)
    return Concatenation((Role(role, begins=True), *content, Role(role, begins=False)))


def system(expr: str | Expression | None = None) -> Expression:
    return message("system", expr)


def user(expr: str | Expression | None = None) -> Expression:
    return message("user", expr)


def assistant(expr: str | Expression | None = None) -> Expression:
    return message("assistant", expr)


def system_begin() -> Expression:
    return Role("system", begins=True)


def system_end() -> Expression:
    return Role("system", begins=False)


def user_begin() -> Expression:
    return Role("user", begins=True)


def user_end() -> Expression:
    return Role("user", begins=False)


def assistant_begin() -> Expression:
    return Role("assistant", begins=True)


def assistant_end() -> Expression:
    return Role("assistant", begins=False)
