"""Describes the request bodies for /openapi.json, with the ranges that this server accepts."""

from typing import Any

import msgspec

from ..api.body import Body
from ..api.service import Json, Service
from ..api.sglang import RENAMED, SamplingBody
from ..common.params import MAX_STOP_LENGTH, MAX_STOPS, RANGES
from ..text.chat_template import ROLES

TEXT_PART = {
    "type": "object",
    "properties": {"type": {"const": "text"}, "text": {"type": "string"}},
    "required": ["type", "text"],
}
MESSAGE = {
    "type": "object",
    "properties": {"role": {"enum": ROLES}, "content": {"type": ["string", "array", "null"], "items": TEXT_PART}},
    "required": ["role", "content"],
}


def request_body(body: type[Body], service: Service) -> Json:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": _schema(body, service)}}}}


def _schema(body: type[Body], service: Service) -> Json:
    # Nested types are written in place, since a route cannot add components.
    (root,), components = msgspec.json.schema_components([body], ref_template="{name}")

    def inline(node: Any) -> Any:
        if isinstance(node, dict):
            return inline(components[node["$ref"]]) if "$ref" in node else {k: inline(v) for k, v in node.items()}
        return [inline(item) for item in node] if isinstance(node, list) else node

    schema: Json = inline(root)
    narrower = _narrower(service)
    for name, field in schema["properties"].items():
        field |= narrower.get(name, {})
        if name == "sampling_params":
            one = _schema(SamplingBody, service)
            field["anyOf"] = [one, {"type": "array", "items": one}]
    return schema


def _narrower(service: Service) -> dict[str, Json]:
    frontend = service.frontend
    ranges: dict[str, Json] = {name: {"minimum": low, "maximum": high} for name, _, low, high in RANGES}
    ranges["max_tokens"] = ranges["min_tokens"] = {"minimum": 0, "maximum": frontend.limits.context_length - 1}
    token_ids = {"items": {"minimum": 0, "maximum": frontend.model.vocab - 1}}
    return {
        **ranges,
        **{theirs: ranges[ours] for ours, theirs in RENAMED.items() if ours in ranges},
        **dict.fromkeys(("top_logprobs", "top_logprobs_num"), ranges["logprobs"]),
        **dict.fromkeys(("stop_token_ids", "input_ids", "tokens"), token_ids),
        "max_completion_tokens": ranges["max_tokens"],
        "model": {"enum": [service.model_name, "default"], "default": "default"},
        "messages": {"items": MESSAGE, "minItems": 1},
        "prompt": token_ids | {"minLength": 1, "minItems": 1},
        "stop": {"maxItems": MAX_STOPS, "maxLength": MAX_STOP_LENGTH},
    }
