"""The routes that answer without running the model."""

from importlib.metadata import PackageNotFoundError, version

import msgspec

from ..common.errors import RequestError
from ..frontend.jobs import check_ids
from .openai.bodies import DetokenizeBody, TokenizeBody
from .openai.tools import tool_schemas
from .service import Json, Service, check_batch_size, prompt_batch

MAX_CHARACTERS = 2**21
MAX_IDS = 2**20


def package_version() -> str:
    try:
        return version("radixlm")
    except PackageNotFoundError:  # Run from a checkout.
        return "unknown"


def model_card(service: Service, created: int) -> Json:
    card = {"id": service.model_name, "object": "model", "created": created, "owned_by": "radixlm"}
    return card | {"root": service.frontend.config.model, "max_model_len": service.frontend.limits.context_length}


def model_info(service: Service) -> Json:
    config = service.frontend.config
    return {
        "model_path": config.model,
        "tokenizer_path": config.tokenizer or config.model,
        "served_model_name": service.model_name,
        "model_type": service.frontend.model.family,
        "is_generation": True,
    }


def server_info(service: Service) -> Json:
    ready = service.frontend.core.ready
    return model_info(service) | {
        "version": package_version(),
        "device": ready.device,
        "dtype": ready.dtype,
        "kernels": ready.kernels,
        "context_length": ready.limits.context_length,
        "max_total_num_tokens": ready.limits.kv_tokens,
        "max_running_requests": ready.limits.max_running,
        "stats": msgspec.structs.asdict(service.frontend.core.stats),
    }


def tokenize(service: Service, fields: Json) -> Json:
    body, frontend = service.read(fields, TokenizeBody), service.frontend
    service.check_model(body.model)
    if body.messages is not None and body.prompt is None:
        tool_schemas(body.tools)
        options = (body.continue_final_message, body.add_generation_prompt, body.chat_template_kwargs, body.tools)
        texts = [frontend.template.render(body.messages, *options)]
    elif body.prompt is not None and body.messages is None:
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    else:
        raise RequestError("Give either prompt or messages", "prompt")
    check_batch_size(len(texts), "prompt")
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise RequestError(f"At most {MAX_CHARACTERS} characters can be tokenised in one request", "prompt")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    ids, limit = frontend.tokenizer.encode(texts, special), frontend.limits.context_length
    if isinstance(body.prompt, list):
        return {"tokens": ids, "count": [len(own) for own in ids], "max_model_len": limit}
    return {"tokens": ids[0], "count": len(ids[0]), "max_model_len": limit}


def detokenize(service: Service, fields: Json) -> Json:
    body, frontend = service.read(fields, DetokenizeBody), service.frontend
    service.check_model(body.model)
    batch, single = prompt_batch(body.tokens, "tokens")
    if sum(map(len, batch)) > MAX_IDS:
        raise RequestError(f"At most {MAX_IDS} ids can be detokenised in one request", "tokens")
    decode, vocab = frontend.tokenizer.decode, frontend.model.vocab
    texts = [decode(check_ids(ids, vocab, "tokens"), body.skip_special_tokens) for ids in batch]
    text = texts[0] if single else texts
    return {"prompt": text, "text": text}  # vLLM's name, and SGLang's
