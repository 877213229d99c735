"""What the routes of every API share, apart from HTTP. `radixlm batch` runs on it too.

A route that generates is a function from a `Service` and a request's fields to a `Prepared`.
Its caller submits the choices, and hands their outputs to the writer.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from ..common.errors import RequestError, StartupError
from ..common.fields import with_fields
from ..common.outputs import Output
from ..common.params import SamplingParams
from ..frontend.chat import Chat, ChatCall, chat_prompt
from ..frontend.chat_reader import ChatReader
from ..frontend.choice import Choice
from ..frontend.frontend import Frontend, Prompt
from ..frontend.jobs import ProgramPart
from ..text.formats import Tools
from .body import BodyReader, RefusedFieldError
from .errors import ApiError
from .image_store import ImageStore
from .json_pieces import JsonList
from .request_size import MAX_TOKENS_PER_REQUEST, check_prompt_tokens, fit_request
from .responses.store import ResponseStore

MAX_CHOICES_PER_REQUEST = 2048  # prompts times n
MAX_MESSAGES = 2**14  # Some templates read all the messages again for each.
# A request of more choices is prepared and written in a thread, to keep other streams moving.
INLINE_CHOICES = 16

Json = dict[str, Any]


class Writer(Protocol):
    """Puts one request's outputs into its API's shapes."""

    def whole(self, outputs: list[Output]) -> Json | list[Json] | JsonList:
        """The reply to a request that is not streamed. `json_pieces.encode` makes text of it."""

    def events(self, output: Output) -> list[Json]:
        """The events for one part of a stream."""

    def last_events(self) -> list[Json]:
        """The events that follow a stream's last part."""


class Prepared(NamedTuple):
    """A validated request that has not been started."""

    choices: list[Choice]
    writer: Writer
    stream: bool
    # By each id that the request or its reply has: the choices that it stands for.
    ids: Mapping[str, Sequence[Choice]] = {}


class Service:
    """A frontend as the APIs see it: under a model's name, and with limits on one request."""

    def __init__(
        self,
        frontend: Frontend,
        model_name: str | None,
        store_name: str = "0",
        other_names: Sequence[str] = (),
    ) -> None:
        """``store_name``, of letters and digits, goes into the id of each response."""
        self.frontend = frontend
        self.model_name = model_name or frontend.config.model
        self.other_names = other_names  # that requests may use too
        self.base_names = (self.model_name, *other_names)
        for name in self.base_names:
            if name in frontend.adapters:
                raise StartupError(f"{name!r} names both the model and an adapter.")
        self.read = BodyReader().read
        self.image_files = ImageStore()
        self.responses = ResponseStore(store_name)

    def check_model(self, name: str) -> str | None:
        """Refuse a `model` that is not served. Returns the adapter that it names, if any."""
        # SGLang's documentation has its users send "default", and name an adapter as MODEL:NAME.
        if name in (*self.base_names, "default", ""):
            return None
        for prefix in ("", *(f"{base}:" for base in (*self.base_names, "default"))):
            adapter = name.removeprefix(prefix)
            if adapter in self.frontend.adapters:
                return adapter
        served = " or ".join(map(repr, self.base_names))
        message = f"The model {name!r:.200} does not exist. --served-model-name is {served}."
        if self.frontend.adapters.named:
            message += " /v1/models lists the adapters."
        raise ApiError(404, message, param="model", code="model_not_found")

    def encode(
        self, prompts: Sequence[Prompt], add_special_tokens: bool = True
    ) -> list[Sequence[int]]:
        """Tokenise a request's prompts, unless together they are clearly too many tokens."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if sum(map(len, texts)) > MAX_TOKENS_PER_REQUEST:
            self.frontend.check_lengths(texts)
            check_prompt_tokens(sum(map(self.frontend.length_bound.fewest_tokens, texts)))
        return self.frontend.encode(prompts, add_special_tokens)

    def prepare(
        self,
        prompts: Sequence[Sequence[int]],
        params: Sequence[SamplingParams],
        tools: Tools | None = None,
        program: ProgramPart | None = None,
        repeated_bytes: int = 0,
    ) -> list[Choice]:
        """Validate a request and make its choices, unless it is too large.

        ``repeated_bytes`` is how much the reply gives back of the request itself.
        """
        params = fit_request(prompts, params, self.frontend.limits.context_length, repeated_bytes)
        return self.frontend.prepare(prompts, params, tools, program)

    def chat(self, chat: Chat) -> ChatCall:
        """Validate a chat and make its choices. A reply runs to the context's end at most.

        Errors name `prompt`, `messages`, `tools`, `tool_choice` and the fields of `SamplingParams`.
        """
        check_message_count(chat.messages)
        prompt = chat_prompt(self.frontend, chat)
        params = self.within_context(chat.params, len(prompt.ids))
        choices = self.prepare([prompt.ids], [params], prompt.tools)
        closing_tag = self.frontend.template.format.thought.close
        reader = ChatReader(prompt.new_parser, self.frontend.tokenizer, closing_tag, params.n)
        return ChatCall(choices, reader)

    def within_context(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """Cut `max_tokens` to what the context leaves after a prompt."""
        room = self.frontend.limits.fit(prompt_length, 0 if params.max_tokens == 0 else None)
        if params.max_tokens is not None and params.max_tokens > room:
            return with_fields(params, max_tokens=room)
        return params


class PromptBatch(NamedTuple):
    prompts: Sequence[Prompt]
    single: bool  # The field held one prompt, not a list of them.


def prompt_batch(value: str | list[Any], name: str) -> PromptBatch:
    """Read a field that takes one prompt or a list of them, each as text or as token ids."""
    if isinstance(value, str):
        return PromptBatch([value], single=True)
    kinds = set(map(type, value))
    if len(kinds) > 1:
        raise RequestError(f"{name} must be text, token ids, or a list of one of those kinds", name)
    if kinds <= {int}:
        return PromptBatch([value], single=True)
    return PromptBatch(value, single=False)


def check_batch_size(choices: int, name: str) -> None:
    if choices > MAX_CHOICES_PER_REQUEST:
        limit = f"the most in one request is {MAX_CHOICES_PER_REQUEST}"
        raise RequestError(f"Prompts times n is {choices}, and {limit}", name)


def check_message_count(messages: Sequence[object]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"messages has more than {MAX_MESSAGES} entries", "messages")


@contextmanager
def wire_names(names: Mapping[str, str]) -> Iterator[None]:
    """Make errors name a field as the client sent it. ``names`` maps our names to the client's."""
    try:
        yield
    except RefusedFieldError:
        raise
    except RequestError as error:
        message = str(error)
        for ours, theirs in names.items():
            # A name like "prompt" or "regex" is also a word: it is the field only at the start.
            pattern = rf"\b{ours}\b" if "_" in ours else rf"^{ours}\b"
            message = re.sub(pattern, theirs, message)
        param = error.param
        if param is not None and param in names:
            param = names[param]
        raise RequestError(message, param, error.code) from None
