"""Checks a chat's tools, and says which of them its reply may call."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ..common.errors import RequestError
from ..text.formats import Tools

Tool = Mapping[str, Any]
Json = dict[str, Any]

MAX_TOOLS = 1024
TOOL_NAME = "[A-Za-z0-9_.:-]{1,128}"
# With one of these, an object may have keys though its `properties` are empty.
OTHER_KEYS = (
    *("required", "minProperties", "additionalProperties", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf", "if", "not"),
    *("const", "enum"),
)


class ToolChoice(NamedTuple):
    """Whether a reply may call tools or must, and which."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # Only these may be called. The prompt still shows all.
    parallel: bool = True  # whether one reply may hold several calls


class ToolEntry(msgspec.Struct):
    """An entry of `tools`, or a `tool_choice` that names one."""

    function: Json
    type: Literal["function"] | None = None


class Function(msgspec.Struct):
    """What we read of an entry's function. The chat template is given all of it."""

    name: Annotated[str, msgspec.Meta(pattern=rf"\A{TOOL_NAME}\Z")]
    parameters: Any = None
    strict: Any = None


def read_tools(tools: Sequence[Tool], choice: ToolChoice) -> Tools | None:
    """Say which tools the model may or must call. Returns None where it may call nothing."""
    schemas = tool_schemas(tools)
    if choice.names is not None:
        if not set(choice.names) <= set(schemas):
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
        schemas = {name: schemas[name] for name in choice.names}
    if choice.mode == "none" or (choice.mode == "auto" and not schemas):
        return None
    if not schemas:
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")

    functions = [tool["function"] for tool in tools]
    strict = frozenset(function["name"] for function in functions if function.get("strict"))
    required = choice.mode == "required"
    return Tools(schemas, required=required, parallel=choice.parallel, strict=strict)


def read_tool_choice(choice: object, parallel: bool) -> ToolChoice:
    """Read a `tool_choice` as Chat Completions and `Engine.chat` take it."""
    match choice:
        case "auto" | "none" | "required":
            return ToolChoice(choice, parallel=parallel)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
        }:
            names = [_read_function(tool, "tool_choice").name for tool in tools]
            return ToolChoice(mode, names, parallel)
        case {"function": _}:
            name = _read_function(choice, "tool_choice").name
            return ToolChoice("required", [name], parallel=False)
    message = "tool_choice must be auto, none, required, or of type function or allowed_tools"
    raise RequestError(message, "tool_choice")


def tool_schemas(tools: Sequence[Tool]) -> dict[str, Any]:
    """Check the tools, and return the schema of each one's arguments by its name."""
    if not isinstance(tools, list | tuple):
        raise RequestError("tools must be a list", "tools")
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


def _read_function(fields: object, where: str) -> Function:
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
