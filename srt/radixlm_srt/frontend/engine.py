"""The Python interface to a model."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Self

from ..common.checks import check_flag, check_text
from ..common.config import EngineConfig
from ..common.errors import GenerationError, RequestError
from ..common.params import SamplingParams
from ..text.chat_template import Message
from .chat import Chat, chat_prompt
from .engine_call import EngineCall, Item, encode_together
from .frontend import Frontend, Prompt
from .images import count_image_parts
from .jobs import check_ids
from .progress import wait_with_progress
from .stream import Stream
from .tools import Tool, read_tool_choice, read_tools
from .weight_files import NamedTensors

Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Conversations = Sequence[Message] | Sequence[Sequence[Message]]


class Engine:
    """Runs a model in a process of its own. Any number of threads and event loops may share one.

    One prompt gives one `Output`. A list of prompts, or ``n`` over 1, gives a list, by prompt and
    then by choice. docs/engine.md lists the options.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(_make_config(model, options))

    def generate(
        self, prompts: Prompts, params: Params = None, *, return_exceptions: bool = False
    ) -> Any:
        """Complete text or token ids: one prompt or a list, with one ``params`` or one for each.

        With ``return_exceptions``, a prompt's error takes the place of its outputs.
        """
        return self._run(self._prepare(prompts, params, return_exceptions))

    async def generate_async(
        self, prompts: Prompts, params: Params = None, *, return_exceptions: bool = False
    ) -> Any:
        """`generate` for an event loop. Cancelling it aborts the requests."""
        call = await asyncio.to_thread(self._prepare, prompts, params, return_exceptions)
        return await self._run_async(call)

    def stream(self, prompts: Prompts, params: Params = None) -> Stream:
        """Start the requests, and return their outputs in parts as they come."""
        call = self._prepare(prompts, params)
        mailbox = self._frontend.core.submit(call.choices)
        return Stream(mailbox, owner=self)

    def chat(
        self,
        messages: Conversations,
        params: Params = None,
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> Any:
        """Answer one conversation or a list of them. The options are `chat_prompt`'s."""
        return self._run(self._prepare_chat(messages, params, options, return_exceptions))

    async def chat_async(
        self,
        messages: Conversations,
        params: Params = None,
        *,
        return_exceptions: bool = False,
        **options: Any,
    ) -> Any:
        """`chat` for an event loop."""
        call = await asyncio.to_thread(
            self._prepare_chat, messages, params, options, return_exceptions
        )
        return await self._run_async(call)

    def chat_stream(self, messages: Conversations, params: Params = None, **options: Any) -> Stream:
        """`chat` in parts. Each tool call comes whole, in one of them."""
        call = self._prepare_chat(messages, params, options)
        mailbox = self._frontend.core.submit(call.choices)
        return Stream(mailbox, owner=self)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[int]:
        """A conversation's token ids, to pass to `stream` or `generate`.

        The other options are `tools`, `tool_choice`, `parallel_tool_calls`, `thinking` and
        `reasoning_effort`.
        """
        if count_image_parts(messages):
            message = "Token ids cannot hold an image. Use chat or chat_stream"
            raise RequestError(message, "messages")
        chat = _make_chat(
            messages,
            SamplingParams(),
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            **options,
        )
        return chat_prompt(self._frontend, chat).ids

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` makes of ``text``."""
        (ids,) = self._frontend.tokenizer.encode([check_text(text, "text")])
        return ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of ``token_ids``, special tokens included."""
        ids = check_ids(token_ids, self._frontend.model.vocab, "token_ids")
        return self._frontend.tokenizer.decode(ids)

    def flush_cache(self) -> None:
        """Forget every cached prefix that no running request uses."""
        self._frontend.core.call("flush_cache")

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load an adapter, or replace the one of that name. Open requests keep the one they had."""
        self._frontend.adapters.load(name, check_text(_path_as_text(path), "path"))

    def unload_lora(self, name: str) -> None:
        """Make room for another adapter, once the open requests that use this one have ended."""
        self._frontend.adapters.unload(check_text(name, "name"))

    def update_weights(
        self,
        weights: str | os.PathLike[str] | NamedTensors,
        *,
        version: str | int | None = None,
        partial: bool = False,
    ) -> str:
        """Replace the weights by a folder's, or by named tensors, and return their version.

        It waits for the requests that were made before it, and empties the cache. With
        ``partial``, tensors that are not given keep their values.
        """
        return self._frontend.training.update_weights(weights, version, partial)

    def sleep(self) -> None:
        """Wait for open requests, and give the device's memory back. New ones are refused."""
        self._frontend.training.sleep()

    def wake(self) -> None:
        """Take the memory again, and serve with an empty cache."""
        self._frontend.training.wake()

    def close(self) -> None:
        """End the core process. Calls that are still waiting raise `EngineError`."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: EngineCall) -> Any:
        mailbox = self._frontend.core.submit(call.choices)
        try:
            if self._frontend.config.quiet:
                outputs = mailbox.get(whole=True)
            else:
                outputs = wait_with_progress(mailbox)
        except GenerationError as error:
            outputs = call.outputs_despite(error)
        return call.result(outputs)

    async def _run_async(self, call: EngineCall) -> Any:
        mailbox = self._frontend.core.submit(call.choices)
        try:
            outputs = await mailbox.get_async(whole=True)
        except GenerationError as error:
            outputs = call.outputs_despite(error)
        return call.result(outputs)

    def _prepare_chat(
        self,
        messages: Any,
        params: Params,
        options: dict[str, Any],
        return_exceptions: bool = False,
    ) -> EngineCall:
        check_flag(return_exceptions, "return_exceptions")
        is_list = _is_list_of_conversations(messages)
        conversations = messages if is_list else [messages]
        each = _params_for_each(params, count=len(conversations))
        # A bad option is the whole call's fault, so it is raised here.
        common = _make_chat((), SamplingParams(), **options)
        tools = read_tools(common.tools, common.tool_choice)

        def make_item(number: int) -> Item:
            chat = replace(common, messages=conversations[number], params=each[number])
            prompt = chat_prompt(self._frontend, chat)
            return Item(prompt.ids, tools, prompt.new_parser)

        call = EngineCall(is_list, return_exceptions)
        call.add_all(self._frontend, make_item, each)
        return call

    def _prepare(
        self, prompts: Prompts, params: Params, return_exceptions: bool = False
    ) -> EngineCall:
        check_flag(return_exceptions, "return_exceptions")
        given = _as_sequence(prompts)
        is_list = not _is_one_prompt(given)
        batch = given if is_list else [given]
        each = _params_for_each(params, count=len(batch))
        batch = encode_together(self._frontend, batch)

        call = EngineCall(is_list, return_exceptions)
        call.add_all(self._frontend, lambda number: Item(_as_sequence(batch[number])), each)
        return call


def _make_config(model: str | os.PathLike[str], options: dict[str, Any]) -> EngineConfig:
    """Turn `Engine`'s arguments into a config. An option that is None takes its default."""
    known = [field.name for field in fields(EngineConfig) if field.name != "model"]
    if unknown := set(options) - set(known):
        raise TypeError(
            f"Engine has no option {unknown.pop()!r}. Its options are {', '.join(known)}."
        )
    given = {name: _path_as_text(value) for name, value in options.items() if value is not None}
    return EngineConfig(model=_path_as_text(model), **given)


def _make_chat(
    messages: Sequence[Message],
    params: SamplingParams,
    *,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: Sequence[Tool] | None = None,
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    thinking: bool | None = None,
    reasoning_effort: str | None = None,
) -> Chat:
    check_flag(parallel_tool_calls, "parallel_tool_calls")
    if thinking is not None:
        check_flag(thinking, "thinking")
    if reasoning_effort is not None:
        check_text(reasoning_effort, "reasoning_effort")
    return Chat(
        messages=messages,
        params=params,
        tools=() if tools is None else tools,
        tool_choice=read_tool_choice(tool_choice, parallel_tool_calls),
        thinking=thinking,
        effort=reasoning_effort,
        template_variables=chat_template_kwargs,
        continue_final_message=continue_final_message,
    )


def _path_as_text(value: object) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_list_of_conversations(messages: object) -> bool:
    if not isinstance(messages, list | tuple):
        return False
    return any(isinstance(item, list | tuple) for item in messages)


def _is_one_prompt(given: Sequence[Any]) -> bool:
    """Whether this is text or a list of ids, and not a list of prompts."""
    if isinstance(given, str) or not given or isinstance(given[0], Integral):
        return True
    return not any(map(_is_sequence_or_array, given))  # A list's first prompt may be a bad one.


def _is_sequence_or_array(value: object) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _as_sequence(value: Any) -> Sequence[Any]:
    """A prompt or a list of prompts, with numpy's or torch's array turned into a list."""
    if isinstance(value, Sequence):
        return value
    if not _is_sequence_or_array(value):
        message = f"A prompt must be text or a list of token ids, not {type(value).__name__}"
        raise RequestError(message, "prompt")
    items: list[Any] = value.tolist()
    return items


def _params_for_each(params: Any, count: int) -> Sequence[SamplingParams]:
    """One `SamplingParams` for each of ``count`` prompts."""
    if params is None:
        params = SamplingParams()
    each = params if isinstance(params, list | tuple) else [params] * count
    if len(each) != count or not all(isinstance(own, SamplingParams) for own in each):
        message = f"params must be one SamplingParams, or a list of {count}: one for each prompt"
        raise RequestError(message, "params")
    return each
