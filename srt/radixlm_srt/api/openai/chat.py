"""POST /v1/chat/completions: renders a conversation, and writes the reply as a message."""

from array import array

from ...common.errors import RequestError
from ...common.fields import with_fields
from ...common.outputs import Logprob, Output
from ...common.params import SamplingParams
from ...frontend.chat import Chat
from ...frontend.chat_reader import ChatReader
from ...frontend.tools import read_tool_choice
from ...text.formats import CallArguments, CallStart, Event, Text, Thought
from ..json_pieces import json_list
from ..service import Json, Prepared, Service, wire_names
from .bodies import NO_LIMIT, ChatBody
from .constraint_fields import ConstraintFields, constraint_fields
from .params import sampling_params
from .thinking import Thinking, read_thinking
from .writer import OpenAIWriter, token_text


def chat_call(service: Service, fields: Json) -> Prepared:
    body = service.read(fields, ChatBody)
    lora = service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    constraint = constraint_fields(body)
    thinking = read_thinking(body)

    with wire_names(_wire_names(body, constraint, thinking)):
        params = with_fields(_params(body, constraint, lora), thinking_budget=thinking.budget)
        call = service.chat(_chat(body, params, thinking))
    prompt = call.choices[0].job.prompt
    writer = ChatWriter(service, body, lora, call.reader, params.skip_special_tokens, prompt)
    return Prepared(call.choices, writer, body.stream, writer.ids(fields, call.choices))


def _chat(body: ChatBody, params: SamplingParams, thinking: Thinking) -> Chat:
    return Chat(
        messages=body.messages,
        params=params,
        tools=body.tools,
        tool_choice=read_tool_choice(body.tool_choice, body.parallel_tool_calls),
        thinking=thinking.enabled,
        effort=thinking.effort,
        separate_thought=body.separate_reasoning,
        template_variables=body.chat_template_kwargs,
        continue_final_message=body.continue_final_message,
        add_generation_prompt=body.add_generation_prompt,
    )


def _wire_names(body: ChatBody, constraint: ConstraintFields, thinking: Thinking) -> dict[str, str]:
    names = {"prompt": "messages", "logprobs": "top_logprobs", **constraint.wire_names}
    names["thinking_budget"] = thinking.budget_field
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    return names


def _params(body: ChatBody, constraint: ConstraintFields, lora: str | None) -> SamplingParams:
    max_tokens = body.max_completion_tokens
    if max_tokens is None:
        max_tokens = body.max_tokens
    if max_tokens == NO_LIMIT:
        max_tokens = None
    logprobs = None
    if body.logprobs:
        logprobs = body.top_logprobs or 0
    return sampling_params(body, constraint, lora=lora, max_tokens=max_tokens, logprobs=logprobs)


def _message_fields(events: list[Event], streamed: bool) -> Json:
    """Write events as the fields of a message or a delta. What is empty is left out."""
    fields: Json = {}
    if thought := "".join(event.text for event in events if isinstance(event, Thought)):
        fields["reasoning_content"] = thought
        fields["reasoning"] = thought
    if text := "".join(event.text for event in events if isinstance(event, Text)):
        fields["content"] = text
    if calls := _call_entries(events, streamed):
        fields["tool_calls"] = calls
    return fields


def _call_entries(events: list[Event], streamed: bool) -> list[Json]:
    """Write an entry of `tool_calls` for each call that the events touch."""
    entries: dict[int, Json] = {}
    for event in events:
        if not isinstance(event, CallStart | CallArguments):
            continue
        entry = entries.setdefault(event.call, {"function": {"arguments": ""}})
        if streamed:
            entry["index"] = event.call
        if isinstance(event, CallStart):
            entry |= {"id": event.id, "type": "function"}
            entry["function"]["name"] = event.name
        else:
            entry["function"]["arguments"] += event.text
    return list(entries.values())


class ChatWriter(OpenAIWriter):
    """Writes each choice as a message, with its thought and its tool calls set apart."""

    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self,
        service: Service,
        body: ChatBody,
        lora: str | None,
        reader: ChatReader,
        skip_special_tokens: bool,
        prompt: bytes,
    ) -> None:
        """``prompt`` is its packed ids."""
        super().__init__(service, body, lora, reader.usage)
        self._tokenizer = service.frontend.tokenizer
        self._reader = reader
        excluded = body.reasoning is not None and body.reasoning.exclude
        self._shows_thought = body.include_reasoning and not excluded
        self._skipped = self._tokenizer.skipped_ids(skip_special_tokens)
        self._begun: set[int] = set()  # the choices whose role has been streamed
        # They go with the whole reply, or with a stream's first chunk.
        self._unsent: Json = {}
        if self._returns_ids:
            self._unsent["prompt_token_ids"] = array("i", prompt).tolist()

    def whole(self, outputs: list[Output]) -> Json:
        return super().whole(outputs) | self._unsent

    def events(self, output: Output) -> list[Json]:
        events = super().events(output)
        if self._unsent and events:
            events[0] |= self._unsent
            self._unsent = {}
        return events

    def choice(self, output: Output) -> Json:
        part = self._reader.read(output)
        said = _message_fields(self._shown(part.events), streamed=False)
        no_content = None if "tool_calls" in said else ""
        return {
            "index": output.index,
            "message": {"role": "assistant", "content": no_content, "refusal": None} | said,
            "logprobs": self._logprobs(output),
            "finish_reason": part.finish_reason,
            **self._token_ids(output),
        }

    def chunk_choices(self, output: Output) -> list[Json]:
        """Stream as OpenAI does: the role alone, then the text, then the finish reason alone."""
        entries = []
        empty: Json = {"index": output.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if output.index not in self._begun:
            self._begun.add(output.index)
            role = {"role": "assistant", "content": "", "refusal": None}
            entries.append(empty | {"delta": role})

        part = self._reader.read(output)
        delta = _message_fields(self._shown(part.events), streamed=True)
        ids = self._token_ids(output)
        if (output.logprobs or ids.get("token_ids")) and not delta:
            delta = {"content": ""}
        if delta:
            entries.append(empty | {"delta": delta, "logprobs": self._logprobs(output)} | ids)

        if output.finish_reason:
            entries.append(empty | {"finish_reason": part.finish_reason})
        return entries

    def _token_ids(self, output: Output) -> Json:
        return {"token_ids": output.token_ids} if self._returns_ids else {}

    def _shown(self, events: list[Event]) -> list[Event]:
        if self._shows_thought:
            return events
        return [event for event in events if not isinstance(event, Thought)]

    def _logprobs(self, output: Output) -> Json | None:
        if output.logprobs is None:
            return None
        content = json_list(self._scored_token, output.logprobs)
        return {"content": content, "refusal": None}

    def _scored_token(self, score: Logprob) -> Json:
        entry = self._token_entry(score.token_id, score.logprob)
        entry["top_logprobs"] = [self._token_entry(token, logprob) for token, logprob in score.top]
        return entry

    def _token_entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {
            "token": token_text(data),
            "logprob": logprob,
            # A special token that is left out of the text has no bytes either.
            "bytes": [] if token in self._skipped else list(data),
        }
