"""The bodies of OpenAI's requests, with the extensions that vLLM's and SGLang's users send."""

from typing import Any, ClassVar, Literal

import msgspec

from ..body import ALWAYS, unless
from ..sampling import SharedSampling

NO_LIMIT = -1  # as a chat's limit on tokens, from clients that were written for other servers


class StreamOptions(msgspec.Struct):
    """Where a stream reports its usage: at its end, or in every chunk."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Reasoning(msgspec.Struct):
    """OpenRouter's way to say how much to think."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


class ThinkingOptions(msgspec.Struct):
    """The way of Anthropic, DeepSeek and GLM. Another type, like `adaptive`, decides nothing."""

    type: str | None = None
    budget_tokens: int | None = None

    @property
    def enabled(self) -> bool | None:
        return {"enabled": True, "disabled": False}.get(self.type or "")


class GenerationBody(SharedSampling, kw_only=True):
    """What a completion and a chat both take, beyond the sampling fields of every API."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    n: int = 1
    seed: int | None = None

    # Extensions.
    min_tokens: int | None = None
    include_stop_str_in_output: bool = False  # vLLM's name
    no_stop_trim: bool = False  # SGLang's name for the same
    cache_salt: str | None = None
    priority: int | None = None
    return_token_ids: bool = False

    # Further names for a constraint, which constraint_fields.py reads.
    response_format: dict[str, Any] | None = None  # OpenAI's
    ebnf: str | None = None  # SGLang's
    grammar: str | None = None  # the engine's own
    # vLLM's.
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    INERT: ClassVar[tuple[str, ...]] = (
        "user",
        "request_id",
        "rid",
        "spaces_between_special_tokens",
        "guided_decoding_backend",
    )
    REFUSED = {
        "allowed_token_ids": ALWAYS,
        "bad_words": unless([]),
        "custom_logit_processor": ALWAYS,
        "custom_params": ALWAYS,
        "extra_key": ALWAYS,
        "input_ids": ALWAYS,
        "length_penalty": unless(1),
        "logits_processors": unless([]),
        "lora": ALWAYS,  # `model` names an adapter.
        "lora_path": ALWAYS,
        "prompt_embeds": ALWAYS,
        "prompt_logprobs": ALWAYS,
        "return_hidden_states": unless(False),
        "return_meta_info": unless(False),
        "return_prompt_token_ids": unless(False),
        "return_tokens_as_token_ids": unless(False),
        "session_params": ALWAYS,
        "structural_tag": ALWAYS,
        "truncate_prompt_tokens": ALWAYS,
        "use_beam_search": unless(False),
        "watermark": ALWAYS,
    }


class CompletionBody(GenerationBody, kw_only=True):
    """A request to complete one prompt, or a list of them."""

    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True

    REFUSED = {
        **GenerationBody.REFUSED,
        "session_id": ALWAYS,
        "suffix": unless(""),
        "thinking": ALWAYS,
        "tool_choice": unless("none", "auto"),
        "tools": unless([]),
    }


class ChatBody(GenerationBody, kw_only=True):
    """A request to answer a conversation."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    separate_reasoning: bool = True
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    # Further ways to say how much to think, which thinking.py reads.
    reasoning: Reasoning | None = None
    thinking: ThinkingOptions | None = None
    enable_thinking: bool | None = None  # Qwen's
    thinking_token_budget: int | None = None  # vLLM's
    include_reasoning: bool = True

    INERT = (
        *GenerationBody.INERT,
        "metadata",
        "prediction",  # only a hint that may save time
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",  # asks for a copy in OpenAI's dashboard
        "stream_reasoning",
        "verbosity",
    )
    REFUSED = {
        **GenerationBody.REFUSED,
        "add_special_tokens": unless(False),
        "audio": ALWAYS,
        "best_of": unless(1),
        "chat_template": ALWAYS,
        "documents": unless([]),
        "echo": unless(False),
        "function_call": unless("none", "auto"),
        "functions": unless([]),
        "modalities": unless(["text"]),
        "moderation": ALWAYS,
        "web_search_options": ALWAYS,
    }
