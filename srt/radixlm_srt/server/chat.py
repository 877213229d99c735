"""POST /v1/chat/completions"""

from ..errors import RequestError
from ..outputs import Logprob, Output
from ..text.reasoning import ReasoningSplitter, starts_thinking
from .openai_common import OpenAIWriter, sampling_params, token_text
from .openai_types import ChatBody
from .service import Call, Json, Service, wire_names


def chat_call(service: Service, fields: Json) -> Call:
    body, runtime = service.read(fields, ChatBody), service.runtime
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    variables = dict(body.chat_template_kwargs)
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in runtime.template.source:
            message = "reasoning_effort is not supported by this model's chat template"
            raise RequestError(message, "reasoning_effort", "unsupported_parameter")
        variables["reasoning_effort"] = body.reasoning_effort
    names, limit = {"prompt": "messages", "logprobs": "top_logprobs"}, body.max_tokens
    if body.max_completion_tokens is not None:
        names["max_tokens"], limit = "max_completion_tokens", body.max_completion_tokens
    with wire_names(names):
        params = sampling_params(body, max_tokens=limit, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
        text = runtime.template.render(
            body.messages, body.continue_final_message, body.add_generation_prompt, variables
        )
        choices = service.prepare([runtime.encode_chat(text)], [params])
    splitters = None
    if runtime.thinks and body.separate_reasoning:
        begun = str(body.messages[-1].get("content") or "") if body.continue_final_message else ""
        thinking = starts_thinking(text, begun)
        if thinking or not begun:
            splitters = [ReasoningSplitter(thinking, continued=bool(begun)) for _ in choices]
    return Call(choices, ChatWriter(service, body, splitters, params.skip_special_tokens), body.stream)


class ChatWriter(OpenAIWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, service: Service, body: ChatBody, splitters: list[ReasoningSplitter] | None, skip_special_tokens: bool
    ) -> None:
        super().__init__(service, body)
        self._tokenizer, self._splitters = service.runtime.tokenizer, splitters
        self._skipped = self._tokenizer.special_ids if skip_special_tokens else frozenset()
        self._begun: set[int] = set()

    def choice(self, output: Output) -> Json:
        message = {"role": "assistant", "content": "", "refusal": None} | self._text(output)
        logprobs = self._logprobs(output)
        return {"index": output.index, "message": message, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def chunk_choices(self, output: Output) -> list[Json]:
        """As OpenAI's: the role alone, then the text, then the finish reason alone."""
        chunks = []
        empty: Json = {"index": output.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if output.index not in self._begun:
            self._begun.add(output.index)
            chunks.append(empty | {"delta": {"role": "assistant", "content": "", "refusal": None}})
        if (delta := self._text(output)) or output.logprobs:
            chunks.append(empty | {"delta": delta or {"content": ""}, "logprobs": self._logprobs(output)})
        if output.finish_reason:
            chunks.append(empty | {"finish_reason": output.finish_reason})
        return chunks

    def _text(self, output: Output) -> dict[str, str]:
        reasoning, content = "", output.text
        if self._splitters:
            reasoning, content = self._splitters[output.index].push(output.text, final=bool(output.finish_reason))
        return {name: text for name, text in (("reasoning_content", reasoning), ("content", content)) if text}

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
