"""Digests of Python values and code, which are the same in every process.

A function of the user's counts with all that it refers to: globals, closure, other functions. A
library's function or class counts by its name alone.

Checkpoint files hold these digests. After a change to how one is made, no older file resumes.
"""

import copyreg
import dataclasses
import dis
import hashlib
import inspect
import json
import sys
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from random import Random
from tokenize import TokenError
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    UnionType,
)
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from ..libraries import is_library
from ..parameters import Parameters

DIGEST_BYTES = 16
PICKLE_PROTOCOL = 4
SCALARS = (type(None), bool, int, float, complex, str)
RECORDS = (partial, tuple, SimpleNamespace)  # Their parts are the user's.
# By name, since what these are changes with Python's version.
TYPE_FORMS: dict[Any, str] = {typing.Union: "union", UnionType: "union", Annotated: "annotated"}
# A class's other special attributes are mostly written by Python, and differ between its versions.
SPECIAL_METHODS = ("__init__", "__post_init__", "__call__", "__str__", "__format__", "__getitem__")


class Opaque(Exception):
    """A value has no content that another process could compare, as a socket has none."""


def digest(*parts: str) -> str:
    return _digest_of_bytes(json.dumps(parts).encode())


def _digest_of_bytes(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).hexdigest()


class Digester:
    """Makes digests. It reads each function and class once, so it is for one batch only."""

    def __init__(self, user_package: str, *, by_source: bool) -> None:
        """``user_package`` is the user's own even if it is installed.

        Bytecode is what truly runs, though its file has been edited since. But only source is the
        same under another Python.
        """
        self._user_package = user_package
        self._by_source = by_source
        self._definitions: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        # The values within the one being read, by id. Each is held, so that its id stays its own.
        self._seen: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any, *, strict: bool) -> str:
        """A value's digest. An opaque part raises if ``strict``, or else counts by its type."""
        try:
            return digest(self._value(value, strict))  # A scalar too: it may be a secret.
        finally:
            self._seen.clear()

    def of_code(self, function: FunctionType) -> str:
        """The digest of a function's own code and signature, without what it refers to."""
        declared = [function.__defaults__, function.__kwdefaults__, _annotations(function)]
        signature = self._value(declared, strict=False)
        if self._by_source:
            with suppress(OSError, SyntaxError, TokenError):  # One typed at a prompt has no source.
                return digest(textwrap.dedent(inspect.getsource(function.__code__)), signature)
        return digest(self._bytecode(function.__code__), signature)

    def references(self, function: FunctionType) -> dict[str, Any]:
        """The values outside a function that its code names."""
        found = {}
        attributes: set[str] = set()
        for code in _with_nested(function.__code__):
            attributes.update(code.co_names)
            for step in dis.get_instructions(code):
                is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
                if is_global and step.argval in function.__globals__:
                    found[step.argval] = function.__globals__[step.argval]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # It has not been set yet.
                found[name] = cell.cell_contents
        for name, value in list(found.items()):
            found.update(self._within_module(name, value, attributes))
        return {name: found[name] for name in sorted(found) if not name.startswith("__")}

    def _within_module(
        self, name: str, module: Any, attributes: set[str]
    ) -> Iterator[tuple[str, Any]]:
        """What a function may read from a module of the user's, as in ``prompts.SYSTEM``."""
        if isinstance(module, ModuleType) and self._is_users_module(module.__name__):
            for attribute in attributes & vars(module).keys():
                path = f"{name}.{attribute}"
                value = vars(module)[attribute]
                yield path, value
                yield from self._within_module(path, value, attributes - {attribute})

    def is_users_function(self, value: Any) -> typing.TypeGuard[FunctionType]:
        # Its __module__ may be that of a function which it wraps.
        is_function = isinstance(value, FunctionType)
        return is_function and self._is_users_module(value.__globals__.get("__name__") or "")

    def _is_users_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in (self._user_package, "__main__"):
            return True
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return not is_library(package, file)

    def _value(self, value: Any, strict: bool) -> str:
        if type(value) in SCALARS:
            return ascii(value)
        if type(value) is bytes:
            return _digest_of_bytes(value)
        if isinstance(value, FunctionType | type) and not typing.get_origin(value):
            return self._definition(value)
        if id(value) in self._seen:
            _, result = self._seen[id(value)]
            return result

        self._seen[id(value)] = (value, "itself")
        try:
            result = self._compound(value, strict)
        except (Opaque, RecursionError) as error:
            if strict:
                del self._seen[id(value)]
                raise Opaque(str(error)) from None
            result = _name(type(value))
        self._seen[id(value)] = (value, result)
        return result

    def _each(self, values: Iterable[Any], strict: bool) -> list[str]:
        return [self._value(value, strict) for value in list(values)]

    def _compound(self, value: Any, strict: bool) -> str:
        kind = type(value)
        if kind in (list, tuple):
            return digest(kind.__name__, *self._each(value, strict))
        if kind in (dict, MappingProxyType):
            return digest("dict", *self._each(value.items(), strict))
        if isinstance(value, set | frozenset):
            return digest("set", *sorted(self._each(value, strict)))
        if isinstance(value, PurePath):
            return digest("path", str(value))
        if isinstance(value, ModuleType):
            return digest("module", value.__name__)
        if isinstance(value, Enum):
            return digest("member", *self._each([kind, value.name, value.value], strict))
        if isinstance(value, MethodType):
            return digest("method", *self._each([value.__func__, value.__self__], strict))
        if isinstance(value, CodeType):
            return self._bytecode(value)
        if origin := typing.get_origin(value):
            origin = TYPE_FORMS.get(origin, origin)
            return digest("generic", *self._each([origin, *typing.get_args(value)], strict))
        if _name(kind) == "pydantic.TypeAdapter":  # Its state has addresses in it.
            return digest("adapter", *self._each([value._type, value._config], strict))
        if wrapped := _wrapped(value):
            return digest("wrapper", *self._each(wrapped, strict=False))
        return self._object(value, strict)

    def _object(self, value: Any, strict: bool) -> str:
        """Read an object as pickle would, whose own bytes differ from process to process."""
        kind = type(value)
        if isinstance(value, Random | Iterator):  # These change as they are used.
            raise Opaque(f"a {kind.__name__}")
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe: Any = reducer(value) if reducer else value.__reduce_ex__(PICKLE_PROTOCOL)
        except Exception:
            raise Opaque(f"a {kind.__name__}") from None
        if isinstance(recipe, str):  # the name of a singleton
            return digest("name", recipe)
        parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
        # A library's object with an opaque part is a client or the like, whose other parts
        # (ports, counters, times) say nothing about the results.
        is_record = isinstance(value, RECORDS) or dataclasses.is_dataclass(kind)
        is_data = is_record or self._is_users_module(kind.__module__)
        return digest("object", *self._each(parts, strict or not is_data))

    def _definition(self, value: FunctionType | type) -> str:
        if value not in self._definitions:
            self._definitions[value] = _name(value)  # for where it refers to itself
            read = self._class if isinstance(value, type) else self._function
            self._definitions[value] = read(value)
        return self._definitions[value]

    def _function(self, function: Any) -> str:
        if self.is_users_function(function):
            references = self._value(self.references(function), strict=False)
            return digest(self.of_code(function), references)
        if wrapped := _wrapped(function):
            return digest("wrapper", *self._each(wrapped, strict=False))
        return _name(function)

    def _class(self, kind: Any) -> str:
        if not self._is_users_module(kind.__module__):
            return _name(kind)
        parts = [kind.__name__, kind.__bases__, _annotations(kind), _attributes(kind)]
        if hasattr(kind, "model_json_schema"):  # Pydantic keeps its fields' limits elsewhere.
            with suppress(Exception):
                parts.append(json.dumps(kind.model_json_schema()))
        return self._value(parts, strict=False)

    def _bytecode(self, code: CodeType) -> str:
        names = [code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars]
        return self._value([code.co_code, code.co_consts, names], strict=False)


def _name(definition: Any) -> str:
    """A class or function by its package, whose inner modules may be moved between releases."""
    package = (definition.__module__ or "").partition(".")[0]
    return f"{package}.{definition.__qualname__}"


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _wrapped(value: Any) -> list[Any]:
    """What a decorator's result stands for, or nothing if this is not one."""
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    parameters = inspect.getattr_static(value, "_parameters", None)
    function: Callable[..., Any] | None = inspect.getattr_static(value, "__wrapped__", None)
    if isinstance(parameters, Parameters):  # It is a program.
        return [function, parameters.fixed]
    return [function] if callable(function) else []


def _annotations(definition: FunctionType | type) -> dict[str, Any]:
    """A definition's annotations, with those that are text resolved if they can be."""
    try:
        return inspect.get_annotations(definition, eval_str=True)
    except Exception:
        with suppress(NameError):  # From Python 3.14, any annotation may fail only when it is read.
            return inspect.get_annotations(definition)
    return {}


def _attributes(kind: type) -> dict[str, Any]:
    """The methods and constants that a class's author wrote."""
    if issubclass(kind, Enum):
        return {name: member.value for name, member in kind.__members__.items()}
    written = {}
    for name, value in vars(kind).items():
        is_generated = name == "__init__" and dataclasses.is_dataclass(kind)
        if issubclass(kind, tuple) and name in getattr(kind, "_fields", ()):
            continue  # A named tuple's getters differ between Python's versions.
        is_ordinary = not name.startswith(("__", "_abc_"))
        if is_ordinary or (name in SPECIAL_METHODS and not is_generated):
            written[name] = value
    return written
