"""What the executor asks of a backend."""

import asyncio
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Self

from ..errors import BackendError
from ..ir import Checkpoint, Json, Result
from ..transcript import Template, Transcript
from .loop import LoopThread

ROUTING = ("cache_salt", "priority")  # the options that every request of a run carries, a select too

OnText = Callable[[str, Json], None]  # new text, and the counts so far


class Prompt(NamedTuple):
    transcript: Transcript
    text: str
    checkpoint: Checkpoint  # the longest beginning of the text whose ids are known
    program: str  # the same for all the calls of a run
    lease: str


class Backend(ABC):
    """Use it in a ``with`` block or call `close`. Otherwise it ends when nothing refers to it."""

    def __init__(self) -> None:
        self._loop = LoopThread()
        self._stop = weakref.finalize(self, self._loop.close)

    @abstractmethod
    async def _template(self, variables: Json | None) -> Template: ...

    @abstractmethod
    async def _generate(self, prompt: Prompt, options: Json, on_text: OnText | None) -> Result: ...

    @abstractmethod
    async def _score(self, prompt: Prompt, choices: tuple[str, ...], unconditional: bool, options: Json) -> Result:
        """The result has no text. Its meta has ``input_token_logprobs``, and the unconditional ones if asked."""

    @abstractmethod
    def _release(self, lease: str) -> None: ...

    @abstractmethod
    def flush_cache(self) -> None:
        """Make the runtime forget every prefix that no running request uses."""

    def close(self) -> None:
        """Programs that are still running end with a `BackendError`."""
        self._stop()

    def shutdown(self) -> None:
        """SGLang's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self._loop.refuse_to_block("Call it through asyncio.to_thread().")
        self._loop.soon(lambda: None)  # Raises if it is closed.
        asyncio.run_coroutine_threadsafe(work(), self._loop.loop).result()


_default: Backend | None = None


def set_default_backend(backend: Backend | None) -> None:
    global _default
    _default = None if backend is None else choose_backend(backend)


def choose_backend(given: object) -> Backend:
    backend = _default if given is None else given
    if backend is None:
        raise BackendError("There is no backend. Pass backend=..., or call radixlm.set_default_backend().")
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a radixlm.Engine, RuntimeEndpoint or OpenAI, not {backend!r:.100}")
    return backend


def flush_cache(backend: Backend | None = None) -> None:
    choose_backend(backend).flush_cache()
