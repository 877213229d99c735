"""Turns a Python type into a constraint, and the text that it yields back into a value."""

import enum
import json
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args, get_origin

from ..common.errors import RequestError

Parser = Callable[[str], Any]


def from_type(kind: Any) -> tuple[str, Any, Parser]:
    """The name of the SamplingParams field that says the same, its value, and the parser."""
    if type(kind).__module__.startswith("outlines."):
        return _from_term(kind)
    members = list(kind) if isinstance(kind, enum.EnumType) else get_args(kind) if get_origin(kind) is Literal else []
    words = {member.value if isinstance(member, enum.Enum) else member: member for member in members}
    if words and all(isinstance(word, str) for word in words):
        return "choices", list(words), partial(_choose, words)

    from pydantic import TypeAdapter

    try:
        adapter = TypeAdapter(kind)
        schema = adapter.json_schema()
    except Exception as error:  # Pydantic raises several unrelated kinds.
        raise RequestError(f"output_type {kind!r:.100} has no JSON schema: {error}", "output_type") from error
    # Pydantic would drop other keys, so the model should not spend tokens on them.
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return "json_schema", schema, adapter.validate_json


def _choose(words: dict[str, Any], text: str) -> Any:
    if text not in words:
        raise ValueError(f"{text!r} is not one of the choices")
    return words[text]


def _from_term(term: Any) -> tuple[str, Any, Parser]:
    from outlines.types import dsl

    if isinstance(term, dsl.JsonSchema):
        return "json_schema", term.schema, json.loads
    if isinstance(term, dsl.CFG):
        return "grammar", term.definition, str
    try:
        return "regex", dsl.to_regex(term), str
    except TypeError as error:
        raise RequestError(f"output_type cannot be made a regex: {error}", "output_type") from error
