"""The one file of the language that touches the runtime. Each function imports it, so `import radixlm` does not."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .errors import BackendError
from .ir import Json
from .transcript import Message, Template


def from_type(kind: Any) -> tuple[str, Any, Callable[[str], Any]]:
    from radixlm_srt.grammar.python_types import from_type

    return from_type(kind)


def split_thought(prompt: str, begun_reply: str, text: str) -> tuple[str, str, str]:
    """The thought; its closing tag, if the prompt opened it; and the answer."""
    from radixlm_srt.text.reasoning import CLOSE, ReasoningSplitter, starts_thinking

    thinking = starts_thinking(prompt, begun_reply)
    thought, answer = ReasoningSplitter(thinking, continued=bool(begun_reply)).push(text, final=True)
    _, tag, rest = text.partition(CLOSE)
    return thought, tag + rest.removesuffix(answer) if thinking else "", answer


def chat_template(source: str, tokens: Mapping[str, str]) -> Callable[[Json | None], Template]:
    """Give the result the template's variables."""
    from radixlm_srt import RequestError
    from radixlm_srt.text.chat_template import ChatTemplate

    compiled = ChatTemplate(source, tokens)

    def with_variables(variables: Json | None) -> Template:
        def render(messages: Sequence[Message], continue_final_message: bool, add_generation_prompt: bool) -> str:
            try:
                return compiled.render(messages, continue_final_message, add_generation_prompt, variables)
            except RequestError as error:
                raise BackendError(str(error)) from error

        return Template(render)

    plain = with_variables(None)
    return lambda variables: with_variables(variables) if variables else plain


class LocalServer:
    """The server's handlers of the language's calls, without HTTP."""

    def __init__(self, model: Any, options: Json) -> None:
        import radixlm_srt
        from radixlm_srt.api import program, service

        self._owned = isinstance(model, str | os.PathLike)
        if not self._owned and (options or not isinstance(model, radixlm_srt.Engine)):
            raise TypeError("Engine takes a model's name or folder and options, or else a radixlm_srt.Engine alone")
        self._engine = radixlm_srt.Engine(model, **options) if self._owned else model
        self._service, self._routes = service.Service(self._engine._frontend, None), program
        self._errors = radixlm_srt.EngineError, radixlm_srt.GenerationError, radixlm_srt.RequestError

    async def post(self, name: str, fields: Json, on_event: Callable[[Json], None]) -> None:
        try:
            if name == "flush_cache":
                await asyncio.to_thread(self._engine.flush_cache)
            elif name in self._routes.ANSWERS:
                on_event(self._routes.ANSWERS[name](self._service, fields))
            else:
                await self._generate(name, fields, on_event)
        except self._errors as error:
            raise BackendError(str(error)) from error

    async def _generate(self, name: str, fields: Json, on_event: Callable[[Json], None]) -> None:
        make_call = self._routes.CALLS[name]
        if self._routes.is_quick(fields):
            call = make_call(self._service, fields)
        else:
            call = await asyncio.to_thread(make_call, self._service, fields)
        mailbox = self._service.frontend.core.submit(call.choices)
        try:
            while outputs := await mailbox.get_async(whole=not call.stream):
                on_event(call.writer.whole(outputs))  # type: ignore[arg-type]
        finally:
            mailbox.abort()

    def close(self) -> None:
        if self._owned:
            self._engine.close()
