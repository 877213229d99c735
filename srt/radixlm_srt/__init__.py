"""The radixlm runtime. The names below are its whole public interface."""

from .engine import Engine
from .errors import EngineError, GenerationError, RequestError, StartupError
from .outputs import Logprob, Output
from .params import SamplingParams
from .stream import Stream

__all__ = [
    "Engine",
    "EngineError",
    "GenerationError",
    "Logprob",
    "Output",
    "RequestError",
    "SamplingParams",
    "StartupError",
    "Stream",
]
