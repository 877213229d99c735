"""A language for LLM programs. The names below are its whole public interface."""

from .backends.base import flush_cache, set_default_backend
from .backends.native import Engine, Runtime, RuntimeEndpoint
from .backends.openai import OpenAI
from .errors import BackendError, Cancelled, CompileError
from .images import image
from .primitives import gen, gen_int, gen_string, select, separate_reasoning, use_tools
from .program import Program, function
from .roles import (
    assistant,
    assistant_begin,
    assistant_end,
    system,
    system_begin,
    system_end,
    user,
    user_begin,
    user_end,
)
from .scoring import (
    distinct_prefix_probability,
    greedy_token_selection,
    token_length_normalized,
    total_probability,
    unconditional_likelihood_normalized,
)
from .state import State
from .tools import ToolCall, tool_result

__all__ = [
    "BackendError",
    "Cancelled",
    "CompileError",
    "Engine",
    "OpenAI",
    "Program",
    "Runtime",
    "RuntimeEndpoint",
    "State",
    "ToolCall",
    "assistant",
    "assistant_begin",
    "assistant_end",
    "distinct_prefix_probability",
    "flush_cache",
    "function",
    "gen",
    "gen_int",
    "gen_string",
    "greedy_token_selection",
    "image",
    "select",
    "separate_reasoning",
    "set_default_backend",
    "system",
    "system_begin",
    "system_end",
    "token_length_normalized",
    "tool_result",
    "total_probability",
    "unconditional_likelihood_normalized",
    "use_tools",
    "user",
    "user_begin",
    "user_end",
]
