"""The expressions that mark the messages of a conversation."""

import copy
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from .images import image
from .ir import Concatenation, Expression, Json, Role, terms_of

ROLES = ("system", "developer", "user", "assistant", "tool")


def message(role: str, expr: str | Expression | None, fields: Json | None = None) -> Expression:
    """A whole message: the role's beginning, ``expr``, and the role's end."""
    content = () if expr is None else terms_of(expr)
    beginning = Role(role, begins=True, fields=fields or {})
    return Concatenation((beginning, *content, Role(role, begins=False)))


def is_message(value: object) -> bool:
    """Whether it is meant as a message in OpenAI's format: a mapping, or an object of their SDK."""
    if hasattr(type(value), "model_dump"):
        return hasattr(value, "role")
    return isinstance(value, Mapping)


def from_messages(messages: Sequence[Any]) -> Expression:
    terms: list[str | Expression] = []
    for index, given in enumerate(messages):
        terms += terms_of(_from_message(given, where=f"Message {index}"))
    return Concatenation(tuple(terms))


def _from_message(given: Any, where: str) -> Expression:
    if not is_message(given):
        raise TypeError(f"{where} must be a dict with a role and content, not {given!r:.100}")
    listed = given if isinstance(given, Mapping) else given.model_dump()
    fields = {name: value for name, value in listed.items() if value not in (None, [])}
    role = fields.pop("role", None)
    if role not in ROLES:
        raise ValueError(f"{where} has the role {role!r:.40}, not one of {', '.join(ROLES)}")
    if "content" not in listed and role != "assistant":
        raise ValueError(f"{where} has no content")
    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_is_function_call, calls)):
        raise TypeError(f"The tool_calls of {where.lower()} must list function calls")
    content = _content(fields.pop("content", ""), where)
    return message(role, content, copy.deepcopy(fields))  # The caller may change them later.


def _content(content: Any, where: str) -> str | Expression:
    if isinstance(content, str | Expression):
        return content
    parts: list[Any] = content if isinstance(content, list) else [None]
    terms: list[str | Expression] = []
    for is_text, run in groupby(parts, key=_is_text_part):
        own = list(run)
        if is_text:  # A part's type names the field with its text.
            terms.append("\n".join(part[part["type"]] for part in own))
        else:
            terms += [term for part in own for term in terms_of(_image_of(part, where))]
    return Concatenation(tuple(terms))


def _image_of(part: object, where: str) -> Expression:
    """Only a data: URL is taken, since a message may come from anyone."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
            return image(url)
    raise TypeError(f"{where} may hold only text, and images as data: URLs")


def _is_text_part(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()} | {"type": "refusal", "refusal": str()}:
            return True
    return False


def _is_function_call(call: object) -> bool:
    match call:
        case {"function": {"name": str()}}:
            return True
    return False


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
