"""The errors that callers see."""

from collections.abc import Sequence

from .outputs import Output

GRAMMAR_FAILED = "The grammar could not go on"  # how the core begins such an error


class RequestError(ValueError):
    """A request was refused before any of it ran.

    ``param`` names the field at fault. ``code`` is OpenAI's code for the fault, if it has one.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(RuntimeError):
    """The engine is closed or asleep, or its core process has failed."""


class StartupError(EngineError):
    """The engine cannot start. The message gives the cause and the remedy."""


class GenerationError(RuntimeError):
    """A request failed while it ran.

    ``outputs`` holds what the call produced, the other requests' outputs too.
    """

    def __init__(self, message: str, outputs: Sequence[Output] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)


class TooCostlyError(GenerationError):
    """A request's own grammar or stop pattern proved too hard as it ran. A retry will not help."""
