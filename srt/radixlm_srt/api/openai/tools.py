"""Reads OpenAI's `tools` and `tool_choice`, and writes the tool calls in a reply."""

from typing import Annotated, Any, Literal

import msgspec

from ...common.errors import RequestError
from ...text.formats import CallArguments, CallStart, Event, Tools
from ..service import Json
from .bodies import ChatBody

MAX_TOOLS = 1024
# With one of these, an object may have keys though its `properties` are empty.
OTHER_KEYS = (
    *("required", "minProperties", "additionalProperties", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf", "if", "not"),
    *("const", "enum"),
)


class ToolEntry(msgspec.Struct):
    """An entry of `tools`, or a `tool_choice` that names one."""

    function: Json
    type: Literal["function"] | None = None


class Function(msgspec.Struct):
    """What we read of an entry's function. The chat template is given all of it."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
    parameters: Any = None
    strict: Any = None


def read_tools(body: ChatBody) -> Tools | None:
    """Say which tools the model may or must call. Returns None where it may call nothing."""
    schemas = tool_schemas(body.tools)
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not schemas):
        return None

    parallel = body.parallel_tool_calls
    if isinstance(choice, dict):
        name = _read_function(choice, "tool_choice").name
        schemas = {name: schemas[name]} if name in schemas else {}
        parallel = False
    if not schemas:
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    functions = [tool["function"] for tool in body.tools]
    strict = frozenset(function["name"] for function in functions if function.get("strict"))
    return Tools(schemas, required=choice != "auto", parallel=parallel, strict=strict)


def tool_schemas(tools: list[Json]) -> dict[str, Any]:
    """Check the tools, and return the schema of each one's arguments by its name."""
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools has more than {MAX_TOOLS} entries", "tools")
    schemas: dict[str, Any] = {}
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        function = _read_function(tool, where)
        if function.name in schemas:
            raise RequestError(f"Two tools are named {function.name!r}", f"{where}.function.name")
        if not isinstance(function.strict, bool | None):
            message = f"strict must be true or false in the tool {function.name!r}"
            raise RequestError(message, f"{where}.function.strict")
        schemas[function.name] = _arguments_schema(function, where)
    return schemas


def _arguments_schema(function: Function, where: str) -> Json:
    """A function's parameters, narrowed to an object. If they list none, it is `{}`."""
    schema = function.parameters or {"properties": {}}
    types = schema.get("type", "object") if isinstance(schema, dict) else None
    if "object" not in (types if isinstance(types, list) else [types]):
        message = f"The parameters of {function.name!r} must be a schema of type object"
        raise RequestError(message, f"{where}.function.parameters")

    schema = schema | {"type": "object"}
    schema.pop("nullable", None)
    has_other_keys = any(schema.get(keyword, []) != [] for keyword in OTHER_KEYS)
    if schema.get("properties") == {} and not has_other_keys:
        schema["additionalProperties"] = False
    return schema


def _read_function(fields: Json, where: str) -> Function:
    try:
        entry = msgspec.convert(fields, ToolEntry)
    except msgspec.ValidationError:
        message = f"{where} must be of type function, and hold a function"
        raise RequestError(message, where) from None
    try:
        return msgspec.convert(entry.function, Function)
    except msgspec.ValidationError:
        message = f"{where} needs a name of up to 128 letters, digits and _.:-"
        raise RequestError(message, f"{where}.function.name") from None


def call_entries(events: list[Event], streamed: bool) -> list[Json]:
    """Write an entry of `tool_calls` for each call that the events touch."""
    entries: dict[int, Json] = {}
    for event in events:
        if not isinstance(event, CallStart | CallArguments):
            continue
        entry = entries.setdefault(event.call, {"function": {"arguments": ""}})
        if streamed:
            entry["index"] = event.call
        if isinstance(event, CallStart):
            entry |= {"id": event.id, "type": "function"}
            entry["function"]["name"] = event.name
        else:
            entry["function"]["arguments"] += event.text
    return list(entries.values())
