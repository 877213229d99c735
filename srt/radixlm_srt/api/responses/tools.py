"""Offers a request's tools to the model as plain functions, which are all that templates know."""

from collections.abc import Iterable
from typing import NamedTuple

from ...common.errors import RequestError
from ...frontend.tools import ToolChoice
from ..conversation import function_tool
from ..service import Json
from .bodies import CustomTool, FunctionTool, Namespace, ResponseBody, Tool

CUSTOM_ARGUMENT = "input"  # the one argument of a custom tool's function


class Origin(NamedTuple):
    """The tool that a function stands for, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Functions:
    """The functions for some tools, and the way back from each one's name."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.offered: list[Json] = []
        self._origins: dict[str, Origin] = {}
        for tool in tools:
            if isinstance(tool, Namespace):
                for member in tool.tools:
                    self._add(member, tool.name)
            else:
                self._add(tool, namespace=None)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def _add(self, tool: FunctionTool | CustomTool, namespace: str | None) -> None:
        name = function_name(tool.name, namespace)
        self._origins[name] = Origin(tool.name, namespace, isinstance(tool, CustomTool))
        if isinstance(tool, FunctionTool):
            function = function_tool(name, tool.description, tool.parameters, bool(tool.strict))
        else:
            function = function_tool(name, tool.description, _custom_schema(tool), strict=False)
        self.offered.append(function)


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _custom_schema(tool: CustomTool) -> Json:
    """One string. The model is shown its grammar, but cannot be held to it inside a call."""
    text = {"type": "string"}
    if tool.format and tool.format.definition:
        text["description"] = (
            f"Follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    return {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: text},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }


def tool_choice(body: ResponseBody) -> ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=body.parallel_tool_calls)
    if choice.type != "allowed_tools" and choice.name is not None:
        name = function_name(choice.name, choice.namespace)
        return ToolChoice("required", [name], parallel=False)
    if choice.type == "allowed_tools" and choice.mode and choice.tools is not None:
        names = [function_name(tool.name, tool.namespace) for tool in choice.tools]
        return ToolChoice(choice.mode, names, body.parallel_tool_calls)
    message = "tool_choice needs a name or, with the type allowed_tools, a mode and tools"
    raise RequestError(message, "tool_choice")
