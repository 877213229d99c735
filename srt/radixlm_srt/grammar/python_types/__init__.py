"""Turns a Python type into a constraint, and the text that it yields back into a value."""

import enum
import json
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from ...common.errors import RequestError

Parser = Callable[[str], Any]


class TypeConstraint(NamedTuple):
    """A type, said as one of SamplingParams' other constraints."""

    field: str  # json_schema, regex, choices or grammar
    value: Any
    parse: Parser  # from the finished text to a value of the type


def from_type(kind: Any) -> TypeConstraint:
    """The constraint for a term of outlines, a set of words, or any type that Pydantic knows."""
    if type(kind).__module__.startswith("outlines."):
        return _from_outlines(kind)
    members = _members_by_word(kind)
    if members:
        return TypeConstraint("choices", list(members), partial(_choose, members))
    return _from_pydantic(kind)


def _members_by_word(kind: Any) -> dict[str, Any]:
    """The members of an Enum or a Literal, if they are all strings. Other types have none."""
    if isinstance(kind, enum.EnumType):
        members: list[Any] = list(kind)
    elif get_origin(kind) is Literal:
        members = list(get_args(kind))
    else:
        return {}
    values = [member.value if isinstance(member, enum.Enum) else member for member in members]
    if not all(isinstance(value, str) for value in values):
        return {}
    return dict(zip(values, members, strict=True))


def _choose(members: dict[str, Any], text: str) -> Any:
    if text not in members:
        raise ValueError(f"{text!r} is not one of the choices")
    return members[text]


def _from_pydantic(kind: Any) -> TypeConstraint:
    # Imported here, since Pydantic is slow to load and few requests need it.
    from pydantic import TypeAdapter

    from .core import RefusedTypeError
    from .generator import ParsableSchema

    subject = f"output_type {kind!r:.100}"
    try:
        adapter = TypeAdapter(kind)
        schema = adapter.json_schema(schema_generator=ParsableSchema)
    except RefusedTypeError as error:
        raise RequestError(f"{subject} is refused: {error.message}", "output_type") from error
    except Exception as error:  # Pydantic raises several unrelated kinds.
        raise RequestError(f"{subject} has no JSON schema: {error}", "output_type") from error

    # Forbid other keys. Pydantic would drop them, so the model should not spend tokens on them.
    definitions = schema.get("$defs", {})
    for subschema in (schema, *definitions.values()):
        if "properties" in subschema:
            subschema.setdefault("additionalProperties", False)
    return TypeConstraint("json_schema", schema, adapter.validate_json)


def _from_outlines(term: Any) -> TypeConstraint:
    from outlines.types import dsl

    if isinstance(term, dsl.JsonSchema):
        return TypeConstraint("json_schema", term.schema, parse=json.loads)
    if isinstance(term, dsl.CFG):
        return TypeConstraint("grammar", term.definition, parse=str)
    try:
        return TypeConstraint("regex", dsl.to_regex(term), parse=str)
    except TypeError as error:
        raise RequestError(f"output_type cannot be made a regex: {error}", "output_type") from error
