"""What /v1/completions and /v1/chat/completions have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from ...common.errors import RequestError
from ...common.outputs import Output
from ...common.params import SamplingParams
from ..service import Json, Service
from .bodies import GenerationBody, StreamOptions
from .constraint_fields import constraint_fields

SAME_NAMES = tuple(name for name in GenerationBody.__struct_fields__ if name in SamplingParams.__dataclass_fields__)


def sampling_params(body: GenerationBody, **own: Any) -> SamplingParams:
    if body.stream_options and not body.stream:
        raise RequestError("stream_options is only allowed when stream is true", "stream_options")
    shared: dict[str, Any] = {name: getattr(body, name) for name in SAME_NAMES} | {"stop": body.stop or None}
    shared |= constraint_fields(body)[0]
    return SamplingParams(include_stop=body.include_stop_str_in_output or body.no_stop_trim, **shared | own)


def token_text(data: bytes) -> str:
    """OpenAI's spelling of a token, which may be only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class OpenAIWriter(ABC):
    """The envelope and the usage. A subclass writes the choices."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, service: Service, body: GenerationBody) -> None:
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._n, self._options = body.n, body.stream_options or StreamOptions()
        self._prompts: dict[int, int] = {}  # each prompt's cached tokens
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = self._forced_tokens = 0

    @abstractmethod
    def choice(self, output: Output) -> Json: ...

    @abstractmethod
    def chunk_choices(self, output: Output) -> list[Json]: ...

    def whole(self, outputs: list[Output]) -> Json:
        for output in outputs:
            self._count(output)
        return {**self._head, "choices": [self.choice(output) for output in outputs], "usage": self._usage()}

    def events(self, output: Output) -> list[Json]:
        self._count(output)
        usage: Json = {}
        if self._options.include_usage or self._options.continuous_usage_stats:
            usage = {"usage": self._usage() if self._options.continuous_usage_stats else None}
        return [{**self._head, "choices": [choice], **usage} for choice in self.chunk_choices(output)]

    def last_events(self) -> list[Json]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._options.include_usage else []

    def _count(self, output: Output) -> None:
        """A prompt counts once, and as cached only as far as none of its choices computed it."""
        self._completion_tokens += len(output.token_ids)
        self._forced_tokens += output.forced_tokens
        prompt = output.index // self._n
        if prompt not in self._prompts:
            self._prompts[prompt] = output.cached_tokens
            self._prompt_tokens += output.prompt_tokens
            self._cached_tokens += output.cached_tokens
        elif (excess := self._prompts[prompt] - output.cached_tokens) > 0:
            self._prompts[prompt] -= excess
            self._cached_tokens -= excess

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"forced_tokens": self._forced_tokens},
        }
