"""What the routes of every API share, apart from HTTP. `radixlm batch` runs on it too."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from ..common.errors import RequestError
from ..common.outputs import Output
from ..common.params import SamplingParams
from ..frontend.choice import Choice
from ..frontend.frontend import Frontend, Prompt
from ..frontend.jobs import Hints
from ..text.tool_calls import Tools
from .body import BodyReader
from .errors import ApiError

MAX_CHOICES_PER_REQUEST = 2048  # prompts times n
MAX_TOKENS_PER_REQUEST = 2**21  # in all its choices' prompts; a scored token's alternatives count too

Json = dict[str, Any]


class Writer(Protocol):
    """Puts one request's outputs into its API's shapes."""

    def whole(self, outputs: list[Output]) -> Json | list[Json]: ...

    def events(self, output: Output) -> list[Json]: ...

    def last_events(self) -> list[Json]: ...


class Prepared(NamedTuple):
    """A validated request that has not been started."""

    choices: list[Choice]
    writer: Writer
    stream: bool


class Service:
    def __init__(self, frontend: Frontend, model_name: str | None) -> None:
        self.frontend = frontend
        self.model_name = model_name or frontend.config.model
        self.read = BodyReader().read

    def check_model(self, name: str) -> None:
        # SGLang's documentation has its users send "default".
        if name not in (self.model_name, "default", ""):
            message = f"The model {name!r:.200} does not exist. --served-model-name is {self.model_name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def prepare(
        self,
        prompts: Sequence[Sequence[int]],
        params: Sequence[SamplingParams],
        tools: Tools | None = None,
        hints: Hints | None = None,
    ) -> list[Choice]:
        """A few kilobytes with a large n could otherwise ask for a reply of gigabytes."""
        size = sum(len(p) * own.n * (1 + (own.prompt_logprobs or 0)) for p, own in zip(prompts, params, strict=True))
        if size > MAX_TOKENS_PER_REQUEST:
            raise RequestError(
                f"Prompt tokens times n, with their logprobs' alternatives, come to {size}. The most in one "
                f"request is {MAX_TOKENS_PER_REQUEST}: split it.",
                "prompt",
            )
        return self.frontend.prepare(prompts, params, tools, hints)


def prompt_batch(prompt: str | list[Any], name: str) -> tuple[Sequence[Prompt], bool]:
    """The prompts in a field that takes one or many, and whether it held just one."""
    kinds = {int} if isinstance(prompt, str) else set(map(type, prompt))
    if len(kinds) > 1:
        raise RequestError(f"{name} must be text, token ids, or a list of one of those kinds", name)
    return (prompt, False) if kinds - {int} else ([prompt], True)


def check_batch_size(choices: int, name: str) -> None:
    if choices > MAX_CHOICES_PER_REQUEST:
        raise RequestError(
            f"Prompts times n is {choices}, and the most in one request is {MAX_CHOICES_PER_REQUEST}", name
        )


@contextmanager
def wire_names(names: Mapping[str, str]) -> Iterator[None]:
    """Make errors name a field as the client sent it, where the runtime calls it something else."""
    try:
        yield
    except RequestError as error:
        message = str(error)
        for ours, theirs in names.items():
            # A name like "prompt" or "regex" is also a word: it stands for the field only at the start.
            message = re.sub(rf"\b{ours}\b" if "_" in ours else rf"^{ours}\b", theirs, message)
        raise RequestError(message, names.get(error.param or "", error.param), error.code) from None
