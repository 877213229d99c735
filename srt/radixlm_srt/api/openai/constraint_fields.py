"""Reads a constraint under any of the names that OpenAI, vLLM and SGLang have for it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.errors import RequestError
from ..errors import UNSUPPORTED
from ..service import Json
from .bodies import GenerationBody

ANY_OBJECT = {"type": "object"}
# From a field of the body to its name in SamplingParams.
FLAT_FIELDS = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
    "choices": "choices",
    "grammar": "grammar",
    "whitespace_pattern": "whitespace_pattern",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
}
# The same, from a key of vLLM's `structured_outputs`.
STRUCTURED_OUTPUTS = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
    "whitespace_pattern": "whitespace_pattern",
}
IGNORED_OPTIONS = ("disable_any_whitespace", "disable_fallback")  # of `structured_outputs`


class ConstraintFields(NamedTuple):
    """A body's constraint and whitespace pattern, each under its name in `SamplingParams`."""

    values: dict[str, Any]
    wire_names: dict[str, str]  # the field of the body that each came in


class Given(NamedTuple):
    """One field that the client sent."""

    wire_name: str
    name: str  # in SamplingParams
    value: Any


def constraint_fields(body: GenerationBody) -> ConstraintFields:
    """Find a body's constraint and its whitespace pattern. A second of either is refused."""
    by_purpose: dict[str, Given] = {}
    for given in _all_given(body):
        purpose = "whitespace" if given.name == "whitespace_pattern" else "constraint"
        if purpose in by_purpose:
            message = f"{given.wire_name} and {by_purpose[purpose].wire_name} cannot both be given"
            raise RequestError(message, given.wire_name)
        by_purpose[purpose] = given
    return ConstraintFields(
        values={given.name: given.value for given in by_purpose.values()},
        wire_names={given.name: given.wire_name for given in by_purpose.values()},
    )


def _all_given(body: GenerationBody) -> Iterator[Given]:
    for wire_name, name in FLAT_FIELDS.items():
        value = getattr(body, wire_name)
        if value is not None:
            yield Given(wire_name, name, value)
    if body.structured_outputs:
        yield from _structured_outputs(body.structured_outputs)
    schema = _response_schema(body.response_format)
    if schema is not None:
        yield Given("response_format", "json_schema", schema)


def _structured_outputs(options: Json) -> Iterator[Given]:
    for key, value in options.items():
        wire_name = f"structured_outputs.{key}"
        if value is None or key in IGNORED_OPTIONS:
            continue
        if key in STRUCTURED_OUTPUTS:
            yield Given(wire_name, STRUCTURED_OUTPUTS[key], value)
        elif value is False:  # an option that is turned off
            continue
        elif key == "json_object":
            yield Given(wire_name, "json_schema", ANY_OBJECT)
        else:
            message = f"{wire_name} is not supported by this server"
            raise RequestError(message, wire_name, UNSUPPORTED)


def _response_schema(response_format: Json | None) -> Any:
    """The schema that OpenAI's `response_format` asks for, or None for free text."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": schema} if schema is not None:  # llama.cpp's way
            return schema
        case {"type": "json_object"}:
            return ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict() | True as schema}}:
            return schema
        case _:
            raise RequestError(
                "response_format must be of type text, json_object, "
                "or json_schema with json_schema.schema",
                "response_format",
            )
