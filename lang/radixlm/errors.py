"""The errors that callers see."""


class BackendError(RuntimeError):
    """The backend refused a request, failed it, or could not be reached."""


class Cancelled(RuntimeError):
    """The program was stopped before this value was ready."""


class CompileError(TypeError):
    """Never raised, since every program compiles. It remains for code that catches it."""
