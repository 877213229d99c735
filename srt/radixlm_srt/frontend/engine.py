"""The Python interface to a model."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Self

from ..common.config import EngineConfig
from ..common.errors import RequestError
from ..common.params import SamplingParams, check_text
from ..text.chat_template import Message
from .choice import Choice
from .frontend import Frontend, Prompt
from .jobs import check_ids
from .stream import Stream

Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Conversations = Sequence[Message] | Sequence[Sequence[Message]]


class Engine:
    """Runs a model in a process of its own. Any number of threads and event loops may share one.

    One prompt gives one `Output`. A list of prompts, or ``n`` over 1, gives a list, by prompt and then
    by choice. docs/engine.md lists the options.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        known = [field.name for field in fields(EngineConfig)]
        if unknown := set(options) - set(known):
            raise TypeError(f"Engine has no option {unknown.pop()!r}. Its options are {', '.join(known[1:])}.")
        given = {"model": model} | {name: value for name, value in options.items() if value is not None}
        settings: dict[str, Any] = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
        self._frontend = Frontend(EngineConfig(**settings))

    def generate(self, prompts: Prompts, params: Params = None) -> Any:
        """Complete text or token ids: one prompt or a list, with one ``params`` or one for each."""
        choices, single = self._prepare(prompts, params)
        outputs = self._frontend.core.submit(choices).get(whole=True)
        return outputs[0] if single else outputs

    async def generate_async(self, prompts: Prompts, params: Params = None) -> Any:
        """`generate` for an event loop. Cancelling it aborts the requests."""
        choices, single = await asyncio.to_thread(self._prepare, prompts, params)
        outputs = await self._frontend.core.submit(choices).get_async(whole=True)
        return outputs[0] if single else outputs

    def stream(self, prompts: Prompts, params: Params = None) -> Stream:
        """Start the requests, and return their outputs in parts as they come."""
        return Stream(self._frontend.core.submit(self._prepare(prompts, params)[0]), owner=self)

    def chat(self, messages: Conversations, params: Params = None, **template_options: Any) -> Any:
        """Answer one conversation or a list of them. The options are `chat_prompt`'s."""
        return self.generate(self._chat_prompts(messages, template_options), params)

    async def chat_async(self, messages: Conversations, params: Params = None, **template_options: Any) -> Any:
        return await self.generate_async(
            await asyncio.to_thread(self._chat_prompts, messages, template_options), params
        )

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A conversation's token ids, to pass to `stream` or `generate`."""
        text = self._frontend.template.render(messages, continue_final_message, variables=chat_template_kwargs)
        return self._frontend.encode_chat(text)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` makes of ``text``."""
        return self._frontend.tokenizer.encode([check_text(text, "text")])[0]

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._frontend.tokenizer.decode(check_ids(token_ids, self._frontend.model.vocab, "token_ids"))

    def flush_cache(self) -> None:
        """Forget every cached prefix that no running request uses."""
        self._frontend.core.call("flush_cache")

    def close(self) -> None:
        """End the core process. Calls that are still waiting raise `EngineError`."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chat_prompts(self, messages: Any, options: dict[str, Any]) -> Prompts:
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
            return [self.chat_prompt(conversation, **options) for conversation in messages]
        return self.chat_prompt(messages, **options)

    def _prepare(self, prompts: Any, params: Params) -> tuple[list[Choice], bool]:
        prompts = _plain(prompts)
        single = isinstance(prompts, str) or not prompts or not _is_prompt(prompts[0])
        batch = [prompts] if single else [_plain(prompt) for prompt in prompts]
        each = (
            params
            if isinstance(params, list | tuple)
            else [SamplingParams() if params is None else params] * len(batch)
        )
        if len(each) != len(batch) or not all(isinstance(own, SamplingParams) for own in each):
            raise RequestError(
                f"params must be one SamplingParams, or a list of {len(batch)}: one for each prompt", "params"
            )
        choices = self._frontend.prepare(batch, each)  # type: ignore[arg-type]
        return choices, single and len(choices) == 1


def _is_prompt(value: object) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _plain(prompt: Any) -> Any:
    if not _is_prompt(prompt):
        raise RequestError(f"A prompt must be text or a list of token ids, not {type(prompt).__name__}", "prompt")
    return prompt if isinstance(prompt, Sequence) else prompt.tolist()  # numpy's or torch's array
