"""What the replies of /v1/completions and /v1/chat/completions have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ...common.outputs import FIRST_VERSION, Output
from ...frontend.choice import Choice
from ...frontend.usage import Usage
from ..json_pieces import json_list
from ..service import Json, Service
from .bodies import GenerationBody, StreamOptions


def token_text(data: bytes) -> str:
    """OpenAI's spelling of a token, which may hold only some of a character's bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "forced_tokens": usage.forced_tokens,
            "reasoning_tokens": usage.thought_tokens,
        },
    }


class OpenAIWriter(ABC):
    """Writes a reply's envelope and its usage. A subclass writes and counts the choices."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, service: Service, body: GenerationBody, lora: str | None, usage: Usage
    ) -> None:
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": lora or service.model_name,
        }
        self._options = body.stream_options or StreamOptions()
        self._usage = usage
        self._returns_ids = body.return_token_ids

    def ids(self, fields: Json, choices: Sequence[Choice]) -> dict[str, Sequence[Choice]]:
        """The ids that stand for the choices: the reply's, and the request's own if it has one."""
        names = (self._envelope["id"], fields.get("rid"), fields.get("request_id"))
        return {name: choices for name in names if isinstance(name, str)}

    @abstractmethod
    def choice(self, output: Output) -> Json:
        """An output's entry in a whole reply's `choices`."""

    @abstractmethod
    def chunk_choices(self, output: Output) -> list[Json]:
        """The entries for one part of a stream. Each is sent in a chunk of its own."""

    def whole(self, outputs: list[Output]) -> Json:
        choices = json_list(self.choice, outputs, at_once=1)
        self._note_version(outputs[0])  # A request's choices all have one.
        return {**self._envelope, "choices": choices, "usage": usage_json(self._usage)}

    def events(self, output: Output) -> list[Json]:
        self._note_version(output)
        choices = self.chunk_choices(output)
        usage: Json = {}
        if self._options.continuous_usage_stats:
            usage["usage"] = usage_json(self._usage)
        elif self._options.include_usage:
            usage["usage"] = None  # until the last chunk
        return [{**self._envelope, "choices": [choice], **usage} for choice in choices]

    def _note_version(self, output: Output) -> None:
        """A server whose weights were never updated keeps to OpenAI's own fields."""
        if self._returns_ids or output.weight_version != FIRST_VERSION:
            self._envelope["weight_version"] = output.weight_version

    def last_events(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [{**self._envelope, "choices": [], "usage": usage_json(self._usage)}]
