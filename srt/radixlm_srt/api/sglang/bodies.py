"""The body of SGLang's /generate, and the `sampling_params` inside it."""

from typing import Any

from ..body import ALWAYS, Body, unless
from ..openai.constraint_fields import FLAT_FIELDS
from ..sampling import SharedSampling

# From a field of SamplingParams to SGLang's name for it.
RENAMED = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "include_stop": "no_stop_trim",
    "grammar": "ebnf",
}


class SamplingBody(SharedSampling, kw_only=True):
    """How one prompt's choices are sampled."""

    max_new_tokens: int = 128
    min_new_tokens: int | None = None
    n: int = 1
    sampling_seed: int | None = None
    no_stop_trim: bool | None = None
    ebnf: str | None = None

    INERT = ("spaces_between_special_tokens", "stream_interval")
    REFUSED = {
        "beam_width": unless(1),
        "custom_params": unless({}),
        "response_format": ALWAYS,
        "structural_tag": ALWAYS,
        "structured_outputs": ALWAYS,
        "watermark": ALWAYS,
        # The engine's names for what is called otherwise here, or stands beside sampling_params.
        **dict.fromkeys(RENAMED, ALWAYS),
        "cache_salt": ALWAYS,
        "logprobs": ALWAYS,
        "lora": ALWAYS,
        "lora_path": ALWAYS,
        "output_type": ALWAYS,
        "priority": ALWAYS,
        "prompt_logprobs": ALWAYS,
    }
    REMEDIES = {
        **{ours: f"use {theirs}" for ours, theirs in RENAMED.items()},
        **dict.fromkeys(("cache_salt", "lora_path", "priority"), "put it beside sampling_params"),
    }


class GenerateBody(Body, kw_only=True):
    """A request to continue one prompt or several. A list gives a value for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: str | list[str | list[str] | None] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] | None = None
    top_logprobs_num: int | list[int] = 0
    return_text_in_logprobs: bool = False
    stream: bool = False
    rid: str | list[str] | None = None
    lora_path: str | list[str | None] | None = None  # an adapter's name, despite its own
    cache_salt: str | list[str] | None = None
    priority: int | None = None

    INERT = ("log_metrics", "no_logs", "custom_labels", "conversation_id", "routing_key")
    REFUSED = {
        "audio_data": unless([]),
        "custom_logit_processor": ALWAYS,
        "extra_key": ALWAYS,
        "input_embeds": unless([]),
        "lora": ALWAYS,
        "max_thinking_tokens": ALWAYS,
        "return_entropy": unless(False),
        "return_hidden_states": unless(False),
        "return_routed_experts": unless(False),
        "session_id": ALWAYS,
        "session_params": ALWAYS,
        "token_ids_logprob": unless([]),
        "video_data": unless([]),
        "watermark": ALWAYS,
        # These belong in sampling_params.
        **dict.fromkeys(SamplingBody.__struct_fields__, ALWAYS),
        **dict.fromkeys(FLAT_FIELDS, ALWAYS),
        "max_tokens": ALWAYS,
        "response_format": ALWAYS,
    }
    REMEDIES = {
        **dict.fromkeys(SamplingBody.__struct_fields__, "put it in sampling_params"),
        "max_tokens": "use sampling_params.max_new_tokens",
    }
