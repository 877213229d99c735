"""A language for LLM programs. The names below are its whole public interface."""

from .backends import BackendError, Engine, RuntimeEndpoint
from .ir import gen
from .program import function

__all__ = ["BackendError", "Engine", "RuntimeEndpoint", "function", "gen"]
