"""What the replies of /v1/completions and /v1/chat/completions have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import ClassVar

from ...common.outputs import Output
from ..json_pieces import json_list
from ..service import Json, Service
from .bodies import GenerationBody, StreamOptions


def token_text(data: bytes) -> str:
    """OpenAI's spelling of a token, which may hold only some of a character's bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Usage:
    """Counts one request's tokens.

    A prompt counts once, and as cached only as far as none of its choices computed it.
    """

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._cached_by_prompt: dict[int, int] = {}
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._forced_tokens = 0

    def add(self, output: Output) -> None:
        self._completion_tokens += len(output.token_ids)
        self._forced_tokens += output.forced_tokens
        prompt_index = output.index // self._choices_per_prompt
        counted = self._cached_by_prompt.get(prompt_index)
        if counted is None:
            self._prompt_tokens += output.prompt_tokens
            self._cached_tokens += output.cached_tokens
            self._cached_by_prompt[prompt_index] = output.cached_tokens
        elif output.cached_tokens < counted:
            self._cached_tokens -= counted - output.cached_tokens
            self._cached_by_prompt[prompt_index] = output.cached_tokens

    def json(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"forced_tokens": self._forced_tokens},
        }


class OpenAIWriter(ABC):
    """Writes a reply's envelope and its usage. A subclass writes the choices."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, service: Service, body: GenerationBody) -> None:
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._options = body.stream_options or StreamOptions()
        self._usage = Usage(body.n)

    @abstractmethod
    def choice(self, output: Output) -> Json:
        """An output's entry in a whole reply's `choices`."""

    @abstractmethod
    def chunk_choices(self, output: Output) -> list[Json]:
        """The entries for one part of a stream. Each is sent in a chunk of its own."""

    def whole(self, outputs: list[Output]) -> Json:
        for output in outputs:
            self._usage.add(output)
        choices = json_list(self.choice, outputs, at_once=1)
        return {**self._envelope, "choices": choices, "usage": self._usage.json()}

    def events(self, output: Output) -> list[Json]:
        self._usage.add(output)
        usage: Json = {}
        if self._options.continuous_usage_stats:
            usage["usage"] = self._usage.json()
        elif self._options.include_usage:
            usage["usage"] = None  # until the last chunk
        choices = self.chunk_choices(output)
        return [{**self._envelope, "choices": [choice], **usage} for choice in choices]

    def last_events(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [{**self._envelope, "choices": [], "usage": self._usage.json()}]
