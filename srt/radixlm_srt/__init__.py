"""The radixlm runtime. The names below are its whole public interface."""

from .common.errors import EngineError, GenerationError, RequestError, StartupError
from .common.outputs import Logprob, Output, ToolCall
from .common.params import SamplingParams
from .frontend.engine import Engine
from .frontend.stream import Stream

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
    "ToolCall",
]
