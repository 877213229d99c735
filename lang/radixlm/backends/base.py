"""What a run asks of a backend, and which backend it gets by default."""

import asyncio
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Self, TypeVar

from ..bridge import OnEvent, load_runtime
from ..carry import Checkpoint
from ..errors import BackendError
from ..ir import Json, Result
from ..text.splicing import Rendering
from ..text.template import Template
from ..text.transcript import Transcript
from .loop import LoopThread

T = TypeVar("T")
OnText = Callable[[str, Json], None]  # takes new text, and the counts so far
# Sends one call to the runtime. It takes the call's name, its fields, and who gets the reply.
Post = Callable[[str, Json, OnEvent], Coroutine[Any, Any, None]]


class Reply(NamedTuple):
    """Says that a gen writes a whole message, which may call the transcript's tools."""

    must_call: bool
    is_constrained: bool  # Its answer, if it gives one, is held to a constraint.


class CallInput(NamedTuple):
    """What a call continues, and the run that it belongs to."""

    transcript: Transcript
    rendering: Rendering | None  # if the transcript has messages
    text: str
    marked_text: str  # the same, with the template's marks
    checkpoint: Checkpoint  # the longest beginning of the text whose ids are known
    program: str  # the same for all the calls of a run
    lease: str  # under which the runtime keeps the text cached; empty for none
    reply: Reply | None = None
    fork_bytes: int = 0  # in a fork's first call: the size of the text that is the fork's own
    post: Post | None = None  # If given, a native backend sends the call through this.

    @property
    def template(self) -> Template | None:
        return self.rendering.template if self.rendering else None


class Backend(ABC):
    """A model that programs run on.

    Use it in a ``with`` block or call `close`. Otherwise it ends when nothing refers to it.
    """

    def __init__(self) -> None:
        load_runtime()
        self._loop = LoopThread()
        self._stop = weakref.finalize(self, self._loop.close)

    @abstractmethod
    async def _template(self, variables: Json | None) -> Template:
        """The model's chat template, with these variables."""

    async def _model(self) -> Json:
        """What tells this model from another, wherever it is served."""
        return {"backend": type(self).__name__}

    @abstractmethod
    async def _generate(self, source: CallInput, options: Json, on_text: OnText | None) -> Result:
        """Continue the text. With ``on_text``, stream to it as well."""

    @abstractmethod
    async def _score(
        self, source: CallInput, choices: tuple[str, ...], unconditional: bool, options: Json
    ) -> Result:
        """Find the logprobs of each choice's tokens after the text.

        The result has no text. Its meta has ``input_token_logprobs``, and if ``unconditional``
        also ``unconditional_token_logprobs``.
        """

    @abstractmethod
    def _release(self, lease: str) -> None:
        """End a lease. This is called on the backend's loop."""

    @abstractmethod
    def flush_cache(self) -> None:
        """Make the runtime forget every prefix that no running request uses."""

    def close(self) -> None:
        """Stop the backend. Programs that are still running end with a `BackendError`."""
        self._stop()

    def shutdown(self) -> None:
        """SGLang's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_on_loop(self, make_coroutine: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine on the backend's loop, and block until it ends."""
        self._loop.refuse_to_block("Call it through asyncio.to_thread().")
        self._loop.soon(lambda: None)  # Raises if the loop is closed.
        return asyncio.run_coroutine_threadsafe(make_coroutine(), self._loop.loop).result()


_default: Backend | None = None


def set_default_backend(backend: Backend | None) -> None:
    """Set the backend of the runs that are given none."""
    global _default
    _default = None if backend is None else choose_backend(backend)


def choose_backend(given: object) -> Backend:
    """The given backend, or else the default one."""
    backend = _default if given is None else given
    if backend is None:
        raise BackendError(
            "There is no backend. Pass backend=..., or call radixlm.set_default_backend()."
        )
    if not isinstance(backend, Backend):
        raise TypeError(
            f"backend must be a radixlm.Engine, RuntimeEndpoint or OpenAI, not {backend!r:.100}"
        )
    return backend


def flush_cache(backend: Backend | None = None) -> None:
    """Empty the cache of this backend, or of the default one."""
    choose_backend(backend).flush_cache()
