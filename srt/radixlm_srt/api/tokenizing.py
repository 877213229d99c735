"""POST /tokenize and /detokenize."""

from ..common.errors import RequestError
from ..frontend.chat import Chat, render_chat
from ..frontend.jobs import check_ids
from .body import ALWAYS, Body, unless
from .service import Json, Service, check_batch_size, check_message_count, prompt_batch

MAX_CHARACTERS = 2**21  # to tokenise in one request
MAX_IDS = 2**20  # to detokenise in one request
MAX_TEXT_BYTES = 8 * 2**20  # that those ids may spell


class TokenizeBody(Body, kw_only=True):
    """A request for the token ids of a prompt, or of a conversation."""

    model: str = ""
    prompt: str | list[str] | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    tools: list[Json] = []
    reasoning_effort: str | None = None

    REFUSED = {
        "chat_template": ALWAYS,
        "return_token_strs": unless(False),
    }


class DetokenizeBody(Body, kw_only=True):
    """A request for the text of one list of token ids, or of several."""

    model: str = ""
    tokens: list[int | list[int]]
    skip_special_tokens: bool = False


def tokenize(service: Service, fields: Json) -> Json:
    """Answer POST /tokenize, for one text, a list of texts, or a conversation."""
    body = service.read(fields, TokenizeBody)
    service.check_model(body.model)
    texts = _texts_to_tokenize(service, body)
    check_batch_size(len(texts), "prompt")
    if sum(map(len, texts)) > MAX_CHARACTERS:
        message = f"At most {MAX_CHARACTERS} characters can be tokenised in one request"
        raise RequestError(message, "prompt")

    is_chat = body.messages is not None
    add_special_tokens = body.add_special_tokens
    if add_special_tokens is None:
        add_special_tokens = not is_chat  # A chat template writes its own.
    batch = service.frontend.tokenizer.encode(texts, add_special_tokens, marked=is_chat)

    limit = service.frontend.limits.context_length
    if isinstance(body.prompt, list):
        return {"tokens": batch, "count": [len(ids) for ids in batch], "max_model_len": limit}
    (ids,) = batch
    return {"tokens": ids, "count": len(ids), "max_model_len": limit}


def _texts_to_tokenize(service: Service, body: TokenizeBody) -> list[str]:
    if body.prompt is not None and body.messages is None:
        return [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if body.messages is not None and body.prompt is None:
        check_message_count(body.messages)
        chat = Chat(
            messages=body.messages,
            tools=body.tools,
            effort=body.reasoning_effort,
            template_variables=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
            add_generation_prompt=body.add_generation_prompt,
        )
        return [render_chat(service.frontend, chat)]
    raise RequestError("Give either prompt or messages", "prompt")


def detokenize(service: Service, fields: Json) -> Json:
    """Answer POST /detokenize, for one list of ids or several."""
    body = service.read(fields, DetokenizeBody)
    service.check_model(body.model)
    batch, single = prompt_batch(body.tokens, "tokens")
    if sum(map(len, batch)) > MAX_IDS:
        raise RequestError(f"At most {MAX_IDS} ids can be detokenised in one request", "tokens")

    frontend = service.frontend
    checked = [check_ids(given, frontend.model.vocab, "tokens") for given in batch]
    if sum(map(frontend.tokenizer.count_bytes, checked)) > MAX_TEXT_BYTES:
        message = f"At most {MAX_TEXT_BYTES // 2**20} MiB of text can be detokenised in one request"
        raise RequestError(message, "tokens")
    texts = [frontend.tokenizer.decode(ids, body.skip_special_tokens) for ids in checked]
    text = texts[0] if single else texts
    return {"prompt": text, "text": text}  # vLLM's name, and SGLang's
