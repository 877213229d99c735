"""POST /v1/chat/completions: renders a conversation, and writes the reply as a message."""

from ...common.errors import RequestError
from ...common.outputs import Logprob, Output
from ...common.params import SamplingParams, constraint_field
from ...text.chat_template import content_text
from ...text.formats import ReplyParser, Text, Thought
from ..errors import UNSUPPORTED
from ..json_pieces import json_list
from ..service import Json, Prepared, Service, check_message_count, wire_names
from .bodies import ChatBody
from .constraint_fields import ConstraintFields, constraint_fields
from .params import sampling_params
from .tools import call_entries, read_tools
from .writer import OpenAIWriter, token_text


def chat_call(service: Service, fields: Json) -> Prepared:
    frontend = service.frontend
    body = service.read(fields, ChatBody)
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    check_message_count(body.messages)
    variables = _template_variables(body, frontend.template.source)
    constraint = constraint_fields(body)
    tools = read_tools(body)

    with wire_names(_wire_names(body, constraint)):
        params = _params(body, constraint)
        prompt = frontend.template.render(
            body.messages,
            body.continue_final_message,
            body.add_generation_prompt,
            variables,
            body.tools if tools else None,
        )
        choices = service.prepare([frontend.encode_chat(prompt)], [params], tools)

    begun_reply = ""
    if body.continue_final_message:
        begun_reply = content_text(body.messages[-1].get("content") or "", "messages")
    parsers = [
        frontend.template.reply_parser(
            prompt,
            tools,
            begun_reply=begun_reply,
            constrained=constraint_field(params) is not None,
            separate_thought=body.separate_reasoning,
        )
        for _ in choices
    ]
    writer = ChatWriter(service, body, parsers, params.skip_special_tokens)
    return Prepared(choices, writer, body.stream)


def _template_variables(body: ChatBody, template_source: str) -> Json:
    variables = dict(body.chat_template_kwargs)
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in template_source:
            message = "reasoning_effort is not supported by this model's chat template"
            raise RequestError(message, "reasoning_effort", UNSUPPORTED)
        variables["reasoning_effort"] = body.reasoning_effort
    return variables


def _wire_names(body: ChatBody, constraint: ConstraintFields) -> dict[str, str]:
    names = {"prompt": "messages", "logprobs": "top_logprobs", **constraint.wire_names}
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    return names


def _params(body: ChatBody, constraint: ConstraintFields) -> SamplingParams:
    max_tokens = body.max_completion_tokens
    if max_tokens is None:
        max_tokens = body.max_tokens
    logprobs = None
    if body.logprobs:
        logprobs = body.top_logprobs or 0
    return sampling_params(body, constraint, max_tokens=max_tokens, logprobs=logprobs)


class ChatWriter(OpenAIWriter):
    """Writes each choice as a message, with its thought and its tool calls set apart."""

    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self,
        service: Service,
        body: ChatBody,
        parsers: list[ReplyParser],
        skip_special_tokens: bool,
    ) -> None:
        """``parsers`` holds one for every choice."""
        super().__init__(service, body)
        self._tokenizer = service.frontend.tokenizer
        self._parsers = parsers
        self._skipped = self._tokenizer.skipped_ids(skip_special_tokens)
        self._begun: set[int] = set()  # the choices whose role has been streamed

    def choice(self, output: Output) -> Json:
        said = self._message_fields(output, streamed=False)
        no_content = None if "tool_calls" in said else ""
        return {
            "index": output.index,
            "message": {"role": "assistant", "content": no_content, "refusal": None} | said,
            "logprobs": self._logprobs(output),
            "finish_reason": self._finish_reason(output),
        }

    def chunk_choices(self, output: Output) -> list[Json]:
        """Stream as OpenAI does: the role alone, then the text, then the finish reason alone."""
        entries = []
        empty: Json = {"index": output.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if output.index not in self._begun:
            self._begun.add(output.index)
            role = {"role": "assistant", "content": "", "refusal": None}
            entries.append(empty | {"delta": role})

        delta = self._message_fields(output, streamed=True)
        if output.logprobs and not delta:
            delta = {"content": ""}
        if delta:
            entries.append(empty | {"delta": delta, "logprobs": self._logprobs(output)})

        if output.finish_reason:
            entries.append(empty | {"finish_reason": self._finish_reason(output)})
        return entries

    def _message_fields(self, output: Output, streamed: bool) -> Json:
        """Divide an output's text into thought, content and calls. What is empty is left out."""
        final = output.finish_reason is not None
        events = self._parsers[output.index].push(output.text, final)
        reasoning = "".join(event.text for event in events if isinstance(event, Thought))
        content = "".join(event.text for event in events if isinstance(event, Text))
        calls = call_entries(events, streamed)

        fields: Json = {}
        if reasoning:
            fields["reasoning_content"] = reasoning
        if content:
            fields["content"] = content
        if calls:
            fields["tool_calls"] = calls
        return fields

    def _finish_reason(self, output: Output) -> str | None:
        stopped = output.finish_reason == "stop"
        if stopped and self._parsers[output.index].has_whole_calls:
            return "tool_calls"
        return output.finish_reason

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
