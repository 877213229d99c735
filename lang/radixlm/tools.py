"""Python functions as a model's tools, and the calls that it makes of them."""

import builtins
import inspect
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from inspect import Parameter
from typing import Annotated, Any

from . import bridge
from .ir import Expression, Json
from .parameters import signature_of
from .roles import message

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what OpenAI's API takes
CACHED_SIGNATURES = 256
COLLECTS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, eq=False)
class Tool:
    """A function, with what a model is told of it."""

    function: Callable[..., Any]
    entry: Json  # as OpenAI's API lists a tool
    parse: Callable[[str], Any]  # from a call's JSON to a Pydantic model of its arguments

    @property
    def name(self) -> str:
        return str(self.entry["function"]["name"])


def read_tools(functions: Sequence[Callable[..., Any]]) -> tuple[Tool, ...]:
    if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
        raise TypeError(f"tools must be a list of functions, not {functions!r:.200}")
    tools = tuple(map(_read_tool, functions))
    names = [tool.name for tool in tools]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two tools are named {name!r}")
    return tools


def _read_tool(function: Callable[..., Any]) -> Tool:
    """Describe a function. The keywords that a ``partial`` has fixed are hidden from the model."""
    described = function.func if isinstance(function, partial) else function
    fixed = function.keywords if isinstance(function, partial) else {}
    name = getattr(function, "__name__", None) or getattr(described, "__name__", "")
    if not NAME.fullmatch(name):
        raise TypeError(
            f"A tool needs a name of up to 64 ASCII letters, digits, _ and -, "
            f"which {function!r:.100} lacks. Define it with def."
        )
    _check_returns_result(described, name)
    try:
        parameters = tuple(
            _with_type(parameter, described)
            for parameter in signature_of(function).parameters.values()
            if parameter.kind not in COLLECTS and parameter.name not in fixed
        )
    except (NameError, ValueError) as error:
        raise TypeError(f"The signature of the tool {name} cannot be read: {error}") from error
    docstring = inspect.getdoc(described) or ""
    if _is_hashable(parameters):
        return Tool(function, *_describe_once(name, docstring, parameters, repr(parameters)))
    return Tool(function, *_describe(name, docstring, parameters))


def _check_returns_result(function: Callable[..., Any], name: str) -> None:
    from .program import Program  # It imports this file.

    if isinstance(function, Program):
        raise TypeError(
            f"{name} is a program. Make the tool a function that runs it and gives its answer."
        )
    if inspect.isasyncgenfunction(function):
        raise TypeError(f"The tool {name} must return its result, not yield it")


def _with_type(parameter: Parameter, function: Callable[..., Any]) -> Parameter:
    """Evaluate an annotation that is text. Those that the model never sees need not be defined."""
    if not isinstance(parameter.annotation, str):
        return parameter
    written = inspect.unwrap(function)
    names = getattr(written, "__globals__", None) or vars(inspect.getmodule(written) or builtins)
    return parameter.replace(annotation=eval(parameter.annotation, names))


def _is_field(default: object) -> bool:
    """Whether a parameter is declared as in ``limit: int = Field(5, description=...)``."""
    from pydantic.fields import FieldInfo

    return isinstance(default, FieldInfo)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _describe(
    name: str, docstring: str, parameters: tuple[Parameter, ...]
) -> tuple[Json, Callable[[str], Any]]:
    """A tool's entry, and the parser of its arguments."""
    # Imported here, since they are slow to load.
    import docstring_parser
    import pydantic

    documented = docstring_parser.parse(docstring)
    descriptions = {param.arg_name: param.description for param in documented.params}
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        kind = Any if parameter.annotation is Parameter.empty else parameter.annotation
        default = ... if parameter.default is Parameter.empty else parameter.default
        # By an alias, since Pydantic keeps some names, such as "schema", for itself.
        details: Json = {"alias": parameter.name}
        if description := descriptions.get(parameter.name):
            details["description"] = description
        fields[f"argument_{index}"] = (Annotated[kind, pydantic.Field(**details)], default)
    try:
        config = pydantic.ConfigDict(extra="forbid")
        constraint = bridge.from_type(pydantic.create_model(name, __config__=config, **fields))
    except (ValueError, pydantic.PydanticUserError) as error:
        raise TypeError(f"A model cannot write the arguments of {name}: {error}") from error

    function: Json = {"name": name, "description": (documented.description or "").strip()}
    function["parameters"] = _as_listed(constraint.value, parameters)
    return {"type": "function", "function": function}, constraint.parse


@lru_cache(CACHED_SIGNATURES)
def _describe_once(
    name: str, docstring: str, parameters: tuple[Parameter, ...], spelling: str
) -> tuple[Json, Callable[[str], Any]]:
    """A Pydantic model takes milliseconds. ``spelling`` tells a default of 1 from one of True."""
    return _describe(name, docstring, parameters)


def _as_listed(schema: Json, parameters: Sequence[Parameter]) -> Json:
    """Unlike a dtype's schema, a tool's lets the model leave out what has a default."""
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)  # It only repeats the name.
    schema["required"] = []
    for parameter in parameters:
        default = parameter.default
        if _is_field(default):
            default = Parameter.empty if default.is_required() else default.default
        if default is Parameter.empty:
            schema["required"].append(parameter.name)
        elif type(default) in (bool, int, float, str):
            schema["properties"][parameter.name]["default"] = default
    return schema


class ToolCall:
    """A model's call of a tool. Call it to run the function on its arguments."""

    def __init__(
        self, fields: Json, tools: Sequence[Tool], on_start: Callable[["ToolCall"], None]
    ) -> None:
        self._fields = fields  # in OpenAI's format
        self.id: str = fields["id"]
        self.name: str = fields["function"]["name"]
        self._json: str = fields["function"]["arguments"]
        self._tool = next((tool for tool in tools if tool.name == self.name), None)
        self._on_start = on_start
        # For view.py
        self._began = 0.0
        self._ended: float | None = None
        self._failed = False

    @cached_property
    def arguments(self) -> Json:
        """The arguments that the model gave, each of its parameter's type, or a ValueError."""
        if self._tool is None:
            return dict(json.loads(self._json))
        model = self._tool.parse(self._json or "{}")
        fields = type(model).model_fields
        given = [name for name in fields if name in model.model_fields_set]
        return {fields[name].alias: getattr(model, name) for name in given}

    @property
    def _is_async(self) -> bool:
        return self._tool is not None and inspect.iscoroutinefunction(self._tool.function)

    def __call__(self) -> Any:
        """Give the function's result. That of an async function is to be awaited."""
        if self._is_async:
            return self._call_async()
        with self._timed():
            return self._call()

    async def _call_async(self) -> Any:
        with self._timed():
            return await self._call()

    def _call(self) -> Any:
        if self._tool is None:
            raise LookupError(f"There is no tool named {self.name!r}")
        keywords = dict(self.arguments)
        parameters = signature_of(self._tool.function).parameters.values()
        for parameter in parameters:
            if parameter.name not in keywords and _is_field(parameter.default):
                keywords[parameter.name] = parameter.default.get_default(call_default_factory=True)
        positional = [
            keywords.pop(parameter.name, parameter.default)
            for parameter in parameters
            if parameter.kind is Parameter.POSITIONAL_ONLY
        ]
        return self._tool.function(*positional, **keywords)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._began = time.perf_counter()
        self._on_start(self)
        try:
            yield
        except BaseException:
            self._failed = True
            raise
        finally:
            self._ended = time.perf_counter()

    def __repr__(self) -> str:
        return f"<ToolCall {self.name} {self._json}>"


def tool_result(call: ToolCall, value: object) -> Expression:
    """The message that gives the model a call's result. Anything but text is written as JSON."""
    if not isinstance(call, ToolCall):
        raise TypeError(f"The first argument is one of s.tool_calls(name), not {call!r:.100}")
    if inspect.isawaitable(value):
        raise TypeError(f"The tool {call.name} is async: await its call")
    return message("tool", result_text(value), {"tool_call_id": call.id, "name": call.name})


def result_text(value: object) -> str:
    if isinstance(value, BaseException):
        text = f"Error: {type(value).__name__}: {value}"
    elif isinstance(value, str):
        text = value
    else:
        text = _as_json(list(value) if isinstance(value, Iterator) else value)
    # A file's name may hold a lone surrogate, which no prompt can.
    return text.encode(errors="backslashreplace").decode()


def _as_json(value: object) -> str:
    import pydantic_core

    try:
        data = pydantic_core.to_jsonable_python(value, fallback=str)
    except (TypeError, ValueError):  # such as bytes that are not text, or a list within itself
        data = str(value)
    return json.dumps(data, ensure_ascii=False)
