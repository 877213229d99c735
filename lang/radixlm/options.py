"""The options of a run: those keywords of `Program.run` that are not the body's."""

from dataclasses import dataclass, field

from .backends.base import Backend, choose_backend
from .ir import Json
from .primitives import SAMPLING_OPTIONS, checked_options, without_none

# The keywords that give a default to every gen, each with the name that it has there.
GEN_DEFAULTS = {name: name for name, option in SAMPLING_OPTIONS.items() if option.run_default}
GEN_DEFAULTS["max_new_tokens"] = "max_tokens"
SETTINGS = ("backend", "stream", "seed", "timeout", "chat_template_kwargs")
IGNORED = ("use_thread",)  # SGLang's, which changes nothing here
OPTION_NAMES = frozenset({*GEN_DEFAULTS, *SETTINGS, *IGNORED})


@dataclass(frozen=True)
class Options:
    """A run's settings, and in ``sampling`` the defaults of its gens."""

    backend: Backend
    stream: bool = False
    seed: int | None = None
    timeout: float | None = None
    chat_template_kwargs: Json | None = None
    sampling: Json = field(default_factory=dict)


def read_options(keywords: Json) -> Options:
    """Check a run's keywords, and sort them into settings and sampling defaults."""
    if unknown := keywords.keys() - OPTION_NAMES:
        known = ", ".join(sorted(OPTION_NAMES))
        raise TypeError(f"There is no option {unknown.pop()!r}. The options are {known}.")
    given = without_none(keywords)
    _check_seed(given.get("seed"))
    _check_timeout(given.get("timeout"))

    settings = {name: given[name] for name in SETTINGS if name in given}
    settings["backend"] = choose_backend(given.get("backend"))
    sampling = {}
    for name, value in given.items():
        if name in GEN_DEFAULTS:
            sampling[GEN_DEFAULTS[name]] = value
    return Options(**settings, sampling=checked_options(sampling))


def _check_seed(seed: object) -> None:
    if seed is not None and type(seed) is not int:
        raise TypeError(f"seed must be an integer, not {seed!r}")


def _check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
