"""Holds a strict tool to all of its schema, and any other tool to as much as can be enforced."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..common.errors import RequestError
from ..text.formats import Tools
from .schema import Schema
from .schema.tighten import subschemas
from .subgrammars import Subgrammar, schema_subgrammar

REWRITE_SECONDS = 4  # of CPU time for all of a request's tools. Each has its own limit too.
SEARCH_SECONDS = 4  # to find the tools that do not compile
OUTLINE_DEPTH = 4
OUTLINE_ENUM = 100  # values
ANY_OBJECT = {"type": "object"}

Result = TypeVar("Result")


def tool_subgrammars(
    tools: Tools, whitespace_pattern: str | None, simple: bool
) -> Iterator[tuple[str, Subgrammar]]:
    """Each tool's name, and the subgrammar of its arguments."""
    started = time.thread_time()
    for name, schema in tools.schemas.items():
        strict = name in tools.strict
        overtime = time.thread_time() - started - REWRITE_SECONDS
        if overtime > 0 and strict:
            message = f"The tools up to {name!r} take more than {REWRITE_SECONDS} s to rewrite"
            raise RequestError(message, "tools")
        if overtime > 0:
            schema = _outline(schema) if overtime < REWRITE_SECONDS else ANY_OBJECT
        yield name, _subgrammar(name, schema, strict, whitespace_pattern, simple)


def _subgrammar(
    name: str, schema: Schema, strict: bool, whitespace_pattern: str | None, simple: bool
) -> Subgrammar:
    subject = f"The schema of the tool {name!r}"
    try:
        subgrammar = schema_subgrammar(schema, whitespace_pattern, subject, strict, simple)
    except RequestError as error:
        if error.param != subject:
            raise
        raise RequestError(str(error), "tools") from error

    # Descriptions are most of a tool's bytes, and would count against the grammar's limit.
    for node in subschemas(subgrammar["json_schema"]):
        if isinstance(node.get("description"), str):
            del node["description"]
    return subgrammar


def compile_loosening(
    tools: Tools | None,
    compile_reply: Callable[[Tools | None], Result],
    compile_calls: Callable[[Tools], object],
) -> Result:
    """Compile a reply's grammar. If that fails, loosen the tools that are not strict.

    Some schemas pass the rewrite and are then too much for llguidance, alone or together.
    ``compile_calls`` compiles nothing but calls of the tools that it is given.
    """
    try:
        return compile_reply(tools)
    except RequestError as error:
        if tools is None or error.param in ("tool_choice", "whitespace_pattern"):
            raise
        failure = error
    if failure.param != "tools":
        compile_reply(None)  # The fault may be the constraint's own.

    loose = [name for name in tools.schemas if name not in tools.strict]
    at_fault = _outline_those_at_fault(tools, compile_calls)
    outlines = {name: _outline(tools.schemas[name]) for name in loose}
    for replaced in (at_fault, outlines, dict.fromkeys(loose, ANY_OBJECT)):
        if not replaced:
            continue
        try:
            return compile_reply(tools._replace(schemas=tools.schemas | replaced))
        except RequestError as error:
            failure = error
    raise failure


def _outline_those_at_fault(
    tools: Tools, compile_calls: Callable[[Tools], object]
) -> dict[str, Schema]:
    """Compile the tools one by one, the strict ones first. One of those that fails is refused."""
    deadline = time.monotonic() + SEARCH_SECONDS
    outlines = {}
    for name in sorted(tools.schemas, key=lambda name: name not in tools.strict):
        if time.monotonic() > deadline:
            break
        schema = tools.schemas[name]
        try:
            compile_calls(tools._replace(schemas={name: schema}, required=True))
        except RequestError as error:
            if name not in tools.strict:
                outlines[name] = _outline(schema)
            elif repr(name) in str(error):
                raise
            else:
                reason = str(error).removeprefix("tools ")
                raise RequestError(f"The schema of the tool {name!r} {reason}", "tools") from error
    return outlines


def _outline(schema: Any, depth: int = OUTLINE_DEPTH) -> Schema:
    """Only the names, types and short enums of a schema, which cost little to compile."""
    if not isinstance(schema, dict) or depth == 0:
        return {}
    outline = {key: schema[key] for key in ("type", "nullable", "required") if key in schema}
    if isinstance(schema.get("enum"), list) and len(schema["enum"]) <= OUTLINE_ENUM:
        outline["enum"] = schema["enum"]
    if "items" in schema and "prefixItems" not in schema:
        outline["items"] = _outline(schema["items"], depth - 1)

    properties = schema.get("properties")
    if isinstance(properties, dict):
        outline["properties"] = {key: _outline(one, depth - 1) for key, one in properties.items()}
        if schema.keys() & {"patternProperties", "$ref", "allOf", "anyOf", "oneOf"}:
            outline["additionalProperties"] = True
        elif "additionalProperties" in schema:
            outline["additionalProperties"] = schema["additionalProperties"] is not False
    return outline
