"""OpenAI's `tools` and `tool_choice`, and the tool calls in a reply."""

import re
import secrets
from typing import Any

from ...common.errors import RequestError
from ...text.tool_calls import MISTRAL, CallPart, ToolFormat, Tools
from ..service import Json
from .bodies import ChatBody

MAX_TOOLS = 128
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def tool_schemas(tools: list[Json]) -> dict[str, Any]:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools has more than {MAX_TOOLS} entries", "tools")
    schemas: dict[str, Any] = {}
    for i, tool in enumerate(tools):
        function = _function(tool, f"tools[{i}]")
        name, schema = function["name"], function.get("parameters") or NO_ARGUMENTS
        if name in schemas:
            raise RequestError(f"Two tools are named {name!r}", f"tools[{i}].function.name")
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise RequestError(
                f"The parameters of {name!r} must be a schema of type object", f"tools[{i}].function.parameters"
            )
        schemas[name] = schema | {"type": "object"}
    return schemas


def read_tools(body: ChatBody, form: ToolFormat) -> Tools | None:
    """None where the model may call nothing."""
    schemas, choice, parallel = tool_schemas(body.tools), body.tool_choice, body.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not schemas):
        return None
    if isinstance(choice, dict):
        name = _function(choice, "tool_choice")["name"]
        schemas, parallel = {name: schemas[name]} if name in schemas else {}, False
    if not schemas:
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return Tools(form, schemas, required=choice != "auto", parallel=parallel)


def _function(entry: Json, where: str) -> Json:
    function = entry.get("function")
    if entry.get("type") not in ("function", None) or not isinstance(function, dict):
        raise RequestError(f"{where} must be of type function, and hold a function", where)
    if not isinstance(function.get("name"), str) or not re.fullmatch(r"[\w.:-]{1,128}", function["name"], re.ASCII):
        raise RequestError(f"{where} needs a name of up to 128 letters, digits and _.:-", f"{where}.function.name")
    return function


def call_entries(parts: list[CallPart], form: ToolFormat, streamed: bool) -> list[Json]:
    """One entry for each call that the parts touch."""
    entries: dict[int, Json] = {}
    for call, name, arguments in parts:
        entry = entries.setdefault(call, {"function": {"arguments": ""}} | ({"index": call} if streamed else {}))
        entry["function"]["arguments"] += arguments
        if name is not None:
            # Mistral's templates refuse any id but nine letters and digits.
            call_id = secrets.token_hex(5)[:9] if form.start == MISTRAL.start else f"call_{secrets.token_hex(12)}"
            entry |= {"id": call_id, "type": "function"}
            entry["function"]["name"] = name
    return list(entries.values())
