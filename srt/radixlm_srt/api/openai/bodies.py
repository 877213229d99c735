"""The bodies of OpenAI's requests, with the extensions that vLLM's and SGLang's users send."""

from typing import Any, ClassVar, Literal

import msgspec

from ..body import Body


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    # Extensions.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False  # vLLM's name
    no_stop_trim: bool = False  # SGLang's
    cache_salt: str | None = None
    priority: int | None = None
    # Constraints: OpenAI's, SGLang's, then vLLM's.
    response_format: dict[str, Any] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    # The engine's own.
    choices: list[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    close_within_budget: bool | None = None

    INERT: ClassVar[tuple[str, ...]] = (
        "user",
        "request_id",
        "rid",
        "spaces_between_special_tokens",
        "guided_decoding_backend",
    )
    REFUSED = {
        "structural_tag": (),
        **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds", "lora_path", "extra_key"), ()),
        **dict.fromkeys(("custom_logit_processor", "session_params", "stop_regex", "allowed_token_ids"), ()),
        **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("use_beam_search", "return_hidden_states"), (False,)),
        **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
        **dict.fromkeys(("return_prompt_token_ids", "return_meta_info"), (False,)),
        **dict.fromkeys(("input_ids", "session_id", "custom_params", "watermark", "thinking"), ()),
        "length_penalty": (1,),
    }


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True

    REFUSED = {**GenerationBody.REFUSED, "suffix": ("",), "tools": ([],), "tool_choice": ("none", "auto")}


class ChatBody(GenerationBody, kw_only=True):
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

    INERT = (
        *GenerationBody.INERT,
        *("metadata", "safety_identifier", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    REFUSED = {
        **GenerationBody.REFUSED,
        **dict.fromkeys(("audio", "prediction", "web_search_options", "moderation", "chat_template"), ()),
        **dict.fromkeys(("functions", "documents"), ([],)),
        "function_call": ("none", "auto"),
        **dict.fromkeys(("store", "echo", "add_special_tokens"), (False,)),
        **dict.fromkeys(("stream_reasoning", "include_reasoning"), (True,)),
        "best_of": (1,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }


class TokenizeBody(Body, kw_only=True):
    model: str = ""
    prompt: str | list[str] | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    tools: list[dict[str, Any]] = []

    REFUSED = {"chat_template": (), "reasoning_effort": (), "return_token_strs": (False,)}


class DetokenizeBody(Body, kw_only=True):
    model: str = ""
    tokens: list[int | list[int]]
    skip_special_tokens: bool = False
