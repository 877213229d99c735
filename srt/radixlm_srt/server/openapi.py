"""Describes the request bodies for /openapi.json, with the ranges that this server accepts."""

from typing import Any

import msgspec

from ..api.anthropic.bodies import CountBody
from ..api.body import Body
from ..api.service import Json, Service
from ..api.sglang.bodies import RENAMED, SamplingBody
from ..common.checks import MAX_STOP_LENGTH, MAX_STOPS, Range
from ..common.fields import declarations
from ..common.params import SamplingParams
from ..text.turns import ROLES

TEXT_PART = {
    "type": "object",
    "properties": {"type": {"const": "text"}, "text": {"type": "string"}},
    "required": ["type", "text"],
}
IMAGE_PART = {
    "type": "object",
    "properties": {
        "type": {"const": "image_url"},
        "image_url": {"type": "object", "properties": {"url": {"type": "string"}}},
    },
    "required": ["type", "image_url"],
}
PART = {"anyOf": [TEXT_PART, IMAGE_PART]}
MESSAGE = {
    "type": "object",
    "properties": {
        "role": {"enum": ROLES},
        "content": {"type": ["string", "array", "null"], "items": PART},
    },
    "required": ["role", "content"],
}


def request_body(body: type[Body], service: Service) -> Json:
    """What to add to a route's entry, since FastAPI does not see the body that the route reads."""
    content = {"application/json": {"schema": _schema(body, _limits(service))}}
    return {"requestBody": {"required": True, "content": content}}


def _schema(body: type[Body], limits: dict[str, Json]) -> Json:
    (root,), components = msgspec.json.schema_components([body], ref_template="{name}")
    schema: Json = _without_references(root, components)
    for name, field in schema["properties"].items():
        if name == "messages" and issubclass(body, CountBody):  # It has a shape of its own.
            continue
        field |= limits.get(name, {})
        if name == "sampling_params":
            for_one_prompt = _schema(SamplingBody, limits)
            field["anyOf"] = [for_one_prompt, {"type": "array", "items": for_one_prompt}]
    return schema


def _without_references(node: Any, components: Json) -> Any:
    """Copy a schema with its nested types written in place. A route cannot add components."""
    if isinstance(node, list):
        return [_without_references(item, components) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _without_references(components[node["$ref"]], components)
    return {
        key: _without_references(value, components)
        for key, value in node.items()
        if key != "discriminator"  # It refers to components by name.
    }


def _limits(service: Service) -> dict[str, Json]:
    """By a field's name in any body, the keywords that narrow its type to what is accepted."""
    frontend = service.frontend
    token_ids = {"items": {"minimum": 0, "maximum": frontend.model.vocab - 1}}
    models = [*service.base_names, "default", *frontend.adapters.named]
    return {
        **_number_ranges(frontend.limits.context_length),
        "model": {"enum": models, "default": "default"},
        "messages": {"items": MESSAGE, "minItems": 1},
        "prompt": token_ids | {"minLength": 1, "minItems": 1},
        "input_ids": token_ids,
        "tokens": token_ids,
        "stop": {"maxItems": MAX_STOPS, "maxLength": MAX_STOP_LENGTH},
        "stop_sequences": {"maxItems": MAX_STOPS},
        "stop_token_ids": token_ids,
    }


def _number_ranges(context_length: int) -> dict[str, Json]:
    """The ranges that `SamplingParams` declares, under every API's name for each."""
    ranges: dict[str, Json] = {}
    for field in declarations(SamplingParams):
        for check in field.checks:
            if isinstance(check, Range):
                ranges[field.name] = {"minimum": check.low, "maximum": check.high}

    output_length = {"minimum": 0, "maximum": context_length - 1}
    for name in ("max_tokens", "min_tokens", "max_completion_tokens", "max_output_tokens"):
        ranges[name] = output_length
    for name in ("top_logprobs", "top_logprobs_num"):
        ranges[name] = ranges["logprobs"]
    for ours, theirs in RENAMED.items():
        if ours in ranges:
            ranges[theirs] = ranges[ours]
    return ranges
