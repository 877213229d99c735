"""The keywords of `run` that are not the body's."""

from dataclasses import dataclass, field
from typing import Any

from .backends.base import ROUTING, Backend, choose_backend
from .ir import Json
from .primitives import checked

# Defaults for every gen(), by the name that it has there.
SAMPLING = {"max_new_tokens": "max_tokens"} | {
    name: name
    for name in (
        *("max_tokens", "min_tokens", "n", "stop", "stop_token_ids", "stop_regex", "ignore_eos", "heal"),
        *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
        *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"),
        *ROUTING,
    )
}
SETTINGS = ("backend", "stream", "seed", "timeout", "chat_template_kwargs")
NAMES = frozenset({*SAMPLING, *SETTINGS, "use_thread"})  # SGLang's use_thread changes nothing here.


@dataclass(frozen=True)
class Options:
    backend: Backend
    stream: bool = False
    seed: int | None = None
    timeout: float | None = None
    chat_template_kwargs: Json | None = None
    sampling: Json = field(default_factory=dict)


def read_options(given: dict[str, Any]) -> Options:
    if unknown := given.keys() - NAMES:
        raise TypeError(f"There is no option {unknown.pop()!r}. The options are {', '.join(sorted(NAMES))}.")
    given = {name: value for name, value in given.items() if value is not None}
    if type(given.get("seed", 0)) is not int:
        raise TypeError(f"seed must be an integer, not {given['seed']!r}")
    if not (isinstance(timeout := given.get("timeout", 1), int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    given["backend"] = choose_backend(given.get("backend"))
    sampling = {"max_tokens": 128} | {SAMPLING[name]: value for name, value in given.items() if name in SAMPLING}
    return Options(**{name: given[name] for name in SETTINGS if name in given}, sampling=checked(sampling))
