"""Where a program's requests go. This is the one file of the language that touches the runtime."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple, Protocol, Self

import aiohttp

SGLANG_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}


class BackendError(RuntimeError):
    """The backend refused a request, failed it, or could not be reached."""


class Completion(NamedTuple):
    text: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


Complete = Callable[[str, dict[str, Any]], Awaitable[Completion]]


class Backend(Protocol):
    def _connect(self) -> AbstractAsyncContextManager[Complete]:
        """Lasts for one run of a program, on that run's event loop."""


class Engine:
    """A model on this machine. It takes the options of `radixlm_srt.Engine`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        import radixlm_srt

        self._engine = radixlm_srt.Engine(model, **options)

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Complete]:
        from radixlm_srt import EngineError, GenerationError, RequestError, SamplingParams

        async def complete(text: str, sampling: dict[str, Any]) -> Completion:
            try:
                output = await self._engine.generate_async(text, SamplingParams(**sampling))
            except (EngineError, GenerationError, RequestError) as error:
                raise BackendError(str(error)) from error
            return Completion(output.text, output.prompt_tokens, len(output.token_ids), output.cached_tokens)

        yield complete


class RuntimeEndpoint:
    """A running `radixlm serve`."""

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        self._url = base_url.rstrip("/").removesuffix("/v1") + "/generate"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Complete]:
        async def complete(text: str, sampling: dict[str, Any]) -> Completion:
            body = {"text": text, "sampling_params": {SGLANG_NAMES.get(k, k): v for k, v in sampling.items()}}
            try:
                async with session.post(self._url, json=body) as response:
                    if response.status != 200:
                        raise BackendError(f"{self._url} answered {response.status}: {await response.text()}")
                    reply = await response.json()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise BackendError(f"The request to {self._url} failed: {error}") from error
            return Completion(reply["text"], *(reply["meta_info"][name] for name in Completion._fields[1:]))

        # A generation may rightly take any time, so only connecting is limited.
        connector, timeout = aiohttp.TCPConnector(limit=512), aiohttp.ClientTimeout(sock_connect=30)
        async with aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=timeout) as session:
            yield complete
