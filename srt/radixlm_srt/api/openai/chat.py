"""POST /v1/chat/completions"""

from ...common.errors import RequestError
from ...common.outputs import Logprob, Output
from ...text.chat_template import content_text
from ...text.reasoning import ReasoningSplitter, starts_thinking
from ...text.tool_calls import ToolCallParser, tool_format
from ..service import Json, Prepared, Service, wire_names
from .bodies import ChatBody
from .common import OpenAIWriter, sampling_params, token_text
from .constraint_fields import constraint_fields
from .tools import call_entries, read_tools


def chat_call(service: Service, fields: Json) -> Prepared:
    body, frontend = service.read(fields, ChatBody), service.frontend
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    variables = dict(body.chat_template_kwargs)
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in frontend.template.source:
            message = "reasoning_effort is not supported by this model's chat template"
            raise RequestError(message, "reasoning_effort", "unsupported_parameter")
        variables["reasoning_effort"] = body.reasoning_effort
    names, limit = {"prompt": "messages", "logprobs": "top_logprobs"} | constraint_fields(body)[1], body.max_tokens
    tools = read_tools(body, tool_format(frontend.template.source))
    if body.max_completion_tokens is not None:
        names["max_tokens"], limit = "max_completion_tokens", body.max_completion_tokens
    with wire_names(names):
        params = sampling_params(body, max_tokens=limit, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
        text = frontend.template.render(
            body.messages,
            body.continue_final_message,
            body.add_generation_prompt,
            variables,
            body.tools if tools else None,
        )
        choices = service.prepare([frontend.encode_chat(text)], [params], tools)
    splitters = None
    # Calls are looked for only after the thought, so with tools it is always set apart.
    if frontend.constraints.thinks and (body.separate_reasoning or tools):
        begun = content_text(body.messages[-1].get("content") or "", "messages") if body.continue_final_message else ""
        thinking = starts_thinking(text, begun)
        if thinking or not begun:
            splitters = [ReasoningSplitter(thinking, continued=bool(begun)) for _ in choices]
    parsers = [ToolCallParser(tools.format, after_text=not params._constraint) for _ in choices] if tools else None
    return Prepared(choices, ChatWriter(service, body, splitters, parsers, params.skip_special_tokens), body.stream)


class ChatWriter(OpenAIWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        service: Service,
        body: ChatBody,
        splitters: list[ReasoningSplitter] | None,
        parsers: list[ToolCallParser] | None,
        skip_special_tokens: bool,
    ) -> None:
        super().__init__(service, body)
        self._tokenizer, self._splitters, self._parsers = service.frontend.tokenizer, splitters, parsers
        self._skipped = self._tokenizer.skipped_ids(skip_special_tokens)
        self._begun: set[int] = set()

    def choice(self, output: Output) -> Json:
        parts = self._parts(output, streamed=False)
        message = {"role": "assistant", "content": None if "tool_calls" in parts else "", "refusal": None} | parts
        logprobs = self._logprobs(output)
        return {"index": output.index, "message": message, "logprobs": logprobs, "finish_reason": self._reason(output)}

    def chunk_choices(self, output: Output) -> list[Json]:
        """As OpenAI's: the role alone, then the text, then the finish reason alone."""
        chunks = []
        empty: Json = {"index": output.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if output.index not in self._begun:
            self._begun.add(output.index)
            chunks.append(empty | {"delta": {"role": "assistant", "content": "", "refusal": None}})
        if (delta := self._parts(output, streamed=True)) or output.logprobs:
            chunks.append(empty | {"delta": delta or {"content": ""}, "logprobs": self._logprobs(output)})
        if output.finish_reason:
            chunks.append(empty | {"finish_reason": self._reason(output)})
        return chunks

    def _parts(self, output: Output, streamed: bool) -> Json:
        reasoning, content, calls, final = "", output.text, None, bool(output.finish_reason)
        if self._splitters:
            reasoning, content = self._splitters[output.index].push(content, final)
        if self._parsers:
            parser = self._parsers[output.index]
            content, call_parts = parser.push(content, final)
            calls = call_entries(call_parts, parser.form, streamed)
        parts = {"reasoning_content": reasoning, "content": content, "tool_calls": calls}
        return {name: part for name, part in parts.items() if part}

    def _reason(self, output: Output) -> str | None:
        called = self._parsers and self._parsers[output.index].has_whole_calls
        return "tool_calls" if called and output.finish_reason == "stop" else output.finish_reason

    def _logprobs(self, output: Output) -> Json | None:
        if output.logprobs is None:
            return None
        return {"content": [self._scored_token(score) for score in output.logprobs], "refusal": None}

    def _scored_token(self, score: Logprob) -> Json:
        return self._entry(*score[:2]) | {"top_logprobs": [self._entry(*pair) for pair in score.top]}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        # A special token that is left out of the text has no bytes either.
        return {"token": token_text(data), "logprob": logprob, "bytes": [] if token in self._skipped else list(data)}
