"""What a batch's results depend on: the job, which is common to all its items, and each item."""

import platform
from collections import Counter
from collections.abc import Callable
from inspect import BoundArguments
from typing import Any, NamedTuple

from ..ir import Json
from ..options import Options
from ..parameters import Parameters
from ..primitives import ROUTING
from .digests import Digester, Opaque, digest


class Fingerprint(NamedTuple):
    """The digests of a job's parts, each under the name that an error gives it."""

    python: str  # the version that made the bytecode
    by_bytecode: dict[str, str]
    by_source: dict[str, str]

    def changes_from(self, earlier: "Fingerprint") -> list[str]:
        """The names of the parts that differ."""
        if self.python == earlier.python:
            now, then = self.by_bytecode, earlier.by_bytecode
        else:
            now, then = self.by_source, earlier.by_source
        return [name for name in now | then if now.get(name) != then.get(name)]


class Job:
    """A program with its fixed arguments and a batch's options."""

    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, options: Options
    ) -> None:
        self._function = function
        self._fixed = parameters.fixed
        self._options = options
        self._package = (getattr(function, "__module__", None) or "").partition(".")[0]
        self._item_digester = Digester(self._package, by_source=False)
        self._occurrences = Counter[str]()

    def fingerprint(self) -> Fingerprint:
        """Take it before any body has run, since a body may change a global."""
        settings = self._settings()
        return Fingerprint(
            python=platform.python_version(),
            by_bytecode=self._parts(Digester(self._package, by_source=False), settings),
            by_source=self._parts(Digester(self._package, by_source=True), settings),
        )

    def _settings(self) -> Json:
        options = self._options
        backend = options.backend
        given = {name: value for name, value in options.sampling.items() if name not in ROUTING}
        given["seed"] = options.seed
        given["chat_template_kwargs"] = options.chat_template_kwargs
        settings = {f"the option {name}": value for name, value in given.items()}
        settings |= {f"the argument {name}": value for name, value in self._fixed.items()}
        settings["the model"] = backend._run_on_loop(backend._model)
        return settings

    def _parts(self, digester: Digester, settings: Json) -> dict[str, str]:
        function = self._function
        # Look through a library's decorator, and a compiled program, to the user's function.
        while not digester.is_users_function(function) and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        if digester.is_users_function(function):
            parts = {"the body": digester.of_code(function)}
            values = digester.references(function) | settings
        else:
            parts = {}
            values = {"the body": function} | settings
        return parts | {name: digester.of(value, strict=False) for name, value in values.items()}

    def key(self, index: int, arguments: BoundArguments) -> str:
        """Name an item by its arguments, so that it is found again when others come or go.

        Call it once for each item, in order: equal items are told apart by their count.
        """
        parts = []
        for name, value in sorted(arguments.arguments.items()):
            if name in self._fixed and value is self._fixed[name]:
                continue
            try:
                parts += [name, self._item_digester.of(value, strict=True)]
            except Opaque as error:
                raise TypeError(
                    f"Item {index} of the batch: a checkpoint cannot tell whether {name} has "
                    f"changed, since it holds {error}. Pass plain data, or fix it with bind()."
                ) from None
        content = digest(*parts)
        if self._options.seed is not None:  # An item's own seed comes from its place.
            return f"{content} at {index}"
        self._occurrences[content] += 1
        return f"{content} #{self._occurrences[content]}"
