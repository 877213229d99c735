"""The many names that OpenAI, vLLM and SGLang have for a constraint."""

from collections.abc import Iterator
from typing import Any

from ...common.errors import RequestError
from .bodies import GenerationBody

ANY_OBJECT = {"type": "object"}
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
STRUCTURED_OUTPUTS = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
    "whitespace_pattern": "whitespace_pattern",
}
# A request with one of these may have to wait for a compiler.
COMPILED_FIELDS = frozenset({*FLAT_FIELDS, "response_format", "structured_outputs", "tools", "sampling_params"})


def constraint_fields(body: GenerationBody) -> tuple[dict[str, Any], dict[str, str]]:
    """Values for SamplingParams, and the name that each came under."""
    values: dict[str, Any] = {}
    names: dict[str, str] = {}
    for theirs, ours, value in _given(body):
        rivals = [
            name for field, name in names.items() if (field == "whitespace_pattern") == (ours == "whitespace_pattern")
        ]
        if rivals:
            raise RequestError(f"{theirs} and {rivals[0]} cannot both be given", theirs)
        values[ours], names[ours] = value, theirs
    return values, names


def _given(body: GenerationBody) -> Iterator[tuple[str, str, Any]]:
    for theirs, ours in FLAT_FIELDS.items():
        if (value := getattr(body, theirs)) is not None:
            yield theirs, ours, value
    for key, value in (body.structured_outputs or {}).items():
        theirs = f"structured_outputs.{key}"
        if (
            value is None
            or (value is False and key not in STRUCTURED_OUTPUTS)
            or key in ("disable_any_whitespace", "disable_fallback")
        ):
            continue
        if key == "json_object":
            yield theirs, "json_schema", ANY_OBJECT
        elif key in STRUCTURED_OUTPUTS:
            yield theirs, STRUCTURED_OUTPUTS[key], value
        else:
            raise RequestError(f"{theirs} is not supported by this server", theirs, "unsupported_parameter")
    match body.response_format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object", "schema": schema} if schema is not None:  # llama.cpp's spelling
            yield "response_format", "json_schema", schema
        case {"type": "json_object"}:
            yield "response_format", "json_schema", ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict() | True as schema}}:
            yield "response_format", "json_schema", schema
        case _:
            message = "response_format must be of type text, json_object, or json_schema with json_schema.schema"
            raise RequestError(message, "response_format")
