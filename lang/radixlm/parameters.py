"""Matches the arguments of a run to the parameters of a program's body."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import BoundArguments, Parameter, Signature
from typing import Any

from .ir import Json


def signature_of(function: Callable[..., Any]) -> Signature:
    """A signature whose annotations may name what is imported only for a type checker."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


@dataclass(frozen=True)
class Parameters:
    """A body's parameters after the state, and the values that `bind` or `compile` has fixed."""

    program_name: str
    signature: Signature
    fixed: Json = field(default_factory=dict)  # by parameter
    passed_over: frozenset[str] = frozenset()  # by positional arguments that are all text

    def preferring_text(self) -> "Parameters":
        """As a compiled program binds: texts go past the parameters with other defaults."""
        others = [
            name
            for name, parameter in self.signature.parameters.items()
            if parameter.default is not Parameter.empty and not isinstance(parameter.default, str)
        ]
        return replace(self, passed_over=frozenset(others))

    def fix(self, kwargs: Mapping[str, Any]) -> "Parameters":
        """The same parameters, with these values fixed too."""
        given = self._match((), kwargs, partly=True)
        return replace(self, fixed=self._with_fixed(given))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundArguments:
        """All the arguments of one run: those given, and those fixed."""
        given = self._match(args, kwargs, partly=False)
        arguments: Any = self._with_fixed(given)  # The stubs ask for an OrderedDict.
        return BoundArguments(self.signature, arguments)

    def _match(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, partly: bool) -> Json:
        """Give each argument to one of the parameters that are still open."""
        if repeated := self.fixed.keys() & kwargs.keys():
            raise TypeError(
                f"{self.program_name}(): {repeated.pop()} has been fixed, by bind() or compile()"
            )
        signature = self._open_signature()
        if args and self.passed_over and all(isinstance(each, str) for each in args):
            narrower = _without(signature, self.passed_over)
            with suppress(TypeError):
                return narrower.bind(*args, **kwargs).arguments
        bind = signature.bind_partial if partly else signature.bind
        try:
            return bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self.program_name}(): {error}") from None

    def _open_signature(self) -> Signature:
        """The signature less what is fixed. A ``**kwargs`` parameter can always take more."""
        if not self.fixed:
            return self.signature
        still_open = [
            parameter
            for name, parameter in self.signature.parameters.items()
            if name not in self.fixed or parameter.kind is Parameter.VAR_KEYWORD
        ]
        return self.signature.replace(parameters=still_open)

    def _with_fixed(self, given: Json) -> Json:
        merged = dict(self.fixed)
        for name, value in given.items():
            if name in self.fixed:  # Only a ``**kwargs`` parameter can be in both.
                merged[name] = self.fixed[name] | value
            else:
                merged[name] = value
        return merged


def _without(signature: Signature, names: frozenset[str]) -> Signature:
    kept = [each for each in signature.parameters.values() if each.name not in names]
    return signature.replace(parameters=kept)
