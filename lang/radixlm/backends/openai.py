"""A backend for any OpenAI-compatible API.

What that API cannot promise is refused, since a server may ignore a field that it does not know.
"""

import json
import os
from collections.abc import Container, Sequence
from os.path import commonprefix
from typing import Any

from ..errors import BackendError
from ..images import with_image_parts
from ..ir import Json, Message, Result
from ..primitives import ROUTING, SAMPLING_OPTIONS
from ..text.template import Template
from ..text.transcript import Transcript
from .base import Backend, CallInput, OnText
from .http import HttpClient

DEFAULT_URL = "https://api.openai.com/v1"
COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")


class OpenAI(Backend):
    """A model behind an OpenAI-compatible API.

    A text with roles goes to the chat API, and one without to the completions API.
    """

    def __init__(
        self,
        model_name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        extra_body: Json | None = None,
        timeout: float | None = 600,
    ) -> None:
        super().__init__()
        base_url = base_url or os.environ.get("OPENAI_BASE_URL") or DEFAULT_URL
        api_key = api_key or os.environ.get("OPENAI_API_KEY")
        self._client = HttpClient(base_url, self._loop, api_key=api_key, timeout=timeout)
        self._plain_template = Template(_render_plainly)
        self._common_fields = {"model": model_name, **(extra_body or {})}

    async def _template(self, variables: Json | None) -> Template:
        if variables:
            raise _cannot(
                "set chat_template_kwargs for a run. Put it in extra_body, if the server takes it"
            )
        return self._plain_template

    async def _model(self) -> Json:
        return self._common_fields

    async def _generate(self, source: CallInput, options: Json, on_text: OnText | None) -> Result:
        fields = _sampling_fields(options)
        if source.transcript.has_messages:
            url = f"{self._client.url}/chat/completions"
            fields["max_completion_tokens"] = fields.pop("max_tokens")
            fields["messages"] = _messages_to_answer(source.transcript)
            fields |= _tool_fields(source)
        else:
            _refuse_images(source)
            url = f"{self._client.url}/completions"
            fields["prompt"] = source.text
        if on_text:
            fields["stream"] = True
            fields["stream_options"] = {"include_usage": True}

        reply = _Reply(on_text)
        await self._client.post(url, self._common_fields | fields, reply.add)
        text = "".join(reply.texts)
        finish_reason = reply.meta["finish_reason"]
        if not finish_reason:
            raise BackendError(f"The reply from {self._client.url} ended without a finish_reason")
        result = Result(text, reply.meta)
        if source.reply:
            result.set_reply(text, reply.meta.get("reasoning_content", ""), reply.tool_calls)
        if finish_reason["type"] == "stop" and not reply.tool_calls:
            _check_answer(text, fields)
        return result

    async def _score(
        self, source: CallInput, choices: tuple[str, ...], unconditional: bool, options: Json
    ) -> Result:
        for name in ROUTING:
            if name in options:
                _refuse_unless_neutral(name, options[name])
        if source.transcript.has_messages or unconditional or not source.text:
            raise _cannot(
                "select in a conversation, with no text before it, or by unconditional likelihood"
            )
        _refuse_images(source)
        fields = {
            "prompt": [source.text + choice for choice in choices],
            "max_tokens": 0,
            "echo": True,
            "logprobs": 1,
        }
        replies: list[Json] = []
        url = f"{self._client.url}/completions"
        await self._client.post(url, self._common_fields | fields, replies.append)
        try:
            meta = _read_scores(replies[0], len(source.text), len(choices))
        except (LookupError, TypeError, ValueError) as error:
            raise _cannot("select here: the server gave no logprobs for the prompt") from error
        return Result(text="", meta=meta)

    def _release(self, lease: str) -> None:
        pass  # It holds none.

    def flush_cache(self) -> None:
        raise _cannot("flush a cache")


class _Reply:
    """Gathers the text and the meta info of either API's reply, whole or streamed."""

    def __init__(self, on_text: OnText | None) -> None:
        self.texts: list[str] = []
        self.meta: Json = {"finish_reason": None}
        self._on_text = on_text
        self._calls: dict[int, Json] = {}  # by index

    @property
    def tool_calls(self) -> list[Json]:
        return list(self._calls.values())

    def add(self, event: Json) -> None:
        meta = self.meta
        if usage := event.get("usage"):
            meta.update(_counts(usage))
        for choice in event.get("choices") or ():
            message = choice.get("message") or choice.get("delta") or {}
            if message.get("refusal"):
                raise BackendError(f"The model refused: {message['refusal']}")
            text = choice.get("text") or message.get("content") or ""
            self.texts.append(text)
            thought = message.get("reasoning_content") or message.get("reasoning")
            if thought:
                meta["reasoning_content"] = meta.get("reasoning_content", "") + thought
            for position, piece in enumerate(message.get("tool_calls") or ()):
                self._add_to_call(piece.get("index", position), piece)
            if reason := choice.get("finish_reason"):
                # As on our own backends, a reply that ends with its calls has stopped.
                meta["finish_reason"] = {"type": "stop" if reason == "tool_calls" else reason}
            if self._on_text:
                self._on_text(text, dict(meta))

    def _add_to_call(self, index: int, piece: Json) -> None:
        """Take a whole call, or a streamed piece of one."""
        function = {"name": "", "arguments": ""}
        empty = {"id": f"call_{index}", "type": "function", "function": function}
        call = self._calls.setdefault(index, empty)
        call["id"] = piece.get("id") or call["id"]
        given = piece.get("function") or {}
        call["function"]["name"] = given.get("name") or call["function"]["name"]
        call["function"]["arguments"] += given.get("arguments") or ""


def _counts(usage: Json) -> Json:
    counts = usage | (usage.get("prompt_tokens_details") or {})
    return {name: counts[name] for name in COUNTS if name in counts}


def _sampling_fields(options: Json) -> Json:
    """The request's fields for a gen's options. An option that the API lacks is refused."""
    fields = {}
    for name, value in options.items():
        if SAMPLING_OPTIONS[name].openai:
            if value != []:
                fields[name] = value
        elif name != "json_schema":
            _refuse_unless_neutral(name, value)

    schema = options.get("json_schema")
    if schema is not None:
        if isinstance(schema, str):
            schema = json.loads(schema)
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "value", "strict": True, "schema": schema},
        }
    return fields


def _refuse_unless_neutral(name: str, value: Any) -> None:
    """Raise for an option that the API lacks, unless this value of it changes nothing."""
    if value is False or value == SAMPLING_OPTIONS[name].neutral:
        return
    if name in ("regex", "choices"):
        raise _cannot(f"do {name} (nor dtype int, float, bool or words, which need it)")
    raise _cannot(f"do {name}")


def _refuse_images(source: CallInput) -> None:
    if source.transcript.pictures:
        raise _cannot("take an image outside a role")


def _tool_fields(source: CallInput) -> Json:
    """Tools stay listed for a later gen that has none, so that the prompt's beginning stays too."""
    if not source.transcript.tools:
        return {}
    choice = "none"
    if source.reply:
        choice = "required" if source.reply.must_call else "auto"
    return {"tools": source.transcript.tools, "tool_choice": choice}


def _messages_to_answer(transcript: Transcript) -> list[Message]:
    """The messages before the reply. The chat API can only write a whole one."""
    loose_text = "".join(transcript.loose.values())
    if loose_text.strip() or not transcript.opens_reply:
        raise _cannot(
            "continue a message. In a conversation, all text must be in roles, "
            "and gen() must begin assistant()"
        )
    return with_image_parts(transcript.ended_messages, transcript.pictures)


def _read_scores(reply: Json, text_length: int, choice_count: int) -> Json:
    """A select's meta info, from a reply that echoes the text with each choice after it."""
    in_order = sorted(reply["choices"], key=lambda choice: choice["index"])
    echoes = [choice["logprobs"] for choice in in_order]
    if len(echoes) != choice_count:
        raise ValueError(f"{len(echoes)} prompts were scored, not {choice_count}")

    # The text is not tokenised alone, so the tokens that lie within it stand for it.
    within_text = min(_tokens_within(echo, text_length) for echo in echoes)
    shared = len(commonprefix([echo["tokens"] for echo in echoes]))
    start = min(within_text, shared)
    entries = []
    for echo in echoes:
        scored = zip(echo["token_logprobs"][start:], echo["tokens"][start:], strict=True)
        entries.append([[float(logprob), None, token] for logprob, token in scored])
    return {"input_token_logprobs": entries, "prompt_tokens": start}


def _tokens_within(echo: Json, characters: int) -> int:
    """How many of an echoed prompt's tokens end within its first ``characters``."""
    token_ends = echo["text_offset"][1:]
    return len([end for end in token_ends if end <= characters])


def _check_answer(text: str, fields: Json) -> None:
    """Raise if the server has ignored a field of the request."""
    if fields.get("tool_choice") == "required":
        raise BackendError(f"The server called no tool, though it had to: {text!r:.200}")
    if "response_format" in fields:
        _check_document(text, fields["response_format"]["json_schema"]["schema"])


def _check_document(text: str, schema: Json) -> None:
    import jsonschema

    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError) as error:
        raise BackendError(
            f"The server did not hold its reply to the schema: {text!r:.200}"
        ) from error


def _render_plainly(
    messages: Sequence[Message],
    *,
    tools: Sequence[Json] = (),
    continue_final_message: bool = False,
    add_generation_prompt: bool = False,
    images: Container[str] = (),
) -> str:
    """Write each message as ``role: content``, for `State.text`. The API is sent the messages."""
    text = "".join(map(_plain_message, messages))
    if continue_final_message:
        return text.removesuffix("\n")
    if add_generation_prompt:
        return text + "assistant: "
    return text


def _plain_message(message: Message) -> str:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = "".join(f"[{each['name']} {each.get('arguments', '')}]" for each in functions)
    return f"{message['role']}: {message['content']}{calls}\n"


def _cannot(what: str) -> BackendError:
    return BackendError(f"OpenAI's API cannot {what}. A radixlm.Engine or RuntimeEndpoint can.")
