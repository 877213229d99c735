"""How a request samples and when it stops. Every entry point builds this one type.

Each field is declared here, once, with its type and its check. The HTTP bodies
(api/sampling.py) and the ranges in /openapi.json are derived from these declarations.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from .checks import (
    Range,
    check_biases,
    check_choices,
    check_flag,
    check_salt,
    check_stop_patterns,
    check_stops,
    check_text,
    check_token_ids,
)
from .errors import RequestError
from .fields import check_fields

MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
MAX_INT32 = 2**31 - 1

# The fields that constrain the output. At most one may be given.
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar", "output_type")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A request's options, as docs/engine.md describes them. None always means the default."""

    # By default, until the context is full.
    max_tokens: Annotated[int | None, Range(int, 0, MAX_INT32)] = None
    min_tokens: Annotated[int, Range(int, 0, MAX_INT32)] = 0
    n: Annotated[int, Range(int, 1, MAX_CHOICES)] = 1

    # These five default to the model's generation_config.json.
    temperature: Annotated[float | None, Range(float, 0, 100)] = None
    top_k: Annotated[int | None, Range(int, -1, MAX_INT32)] = None
    top_p: Annotated[float | None, Range(float, 0, 1)] = None
    min_p: Annotated[float | None, Range(float, 0, 1)] = None
    repetition_penalty: Annotated[float | None, Range(float, 0.01, 100)] = None

    frequency_penalty: Annotated[float, Range(float, -2, 2)] = 0.0
    presence_penalty: Annotated[float, Range(float, -2, 2)] = 0.0
    logit_bias: Annotated[Mapping[int, float] | None, check_biases] = None
    seed: Annotated[int | None, Range(int, -(2**63), 2**64 - 1)] = None

    stop: Annotated[str | Sequence[str], check_stops] = ()
    stop_regex: Annotated[str | Sequence[str], check_stop_patterns] = ()
    stop_token_ids: Annotated[Sequence[int], check_token_ids] = ()
    include_stop: Annotated[bool, check_flag] = False
    ignore_eos: Annotated[bool, check_flag] = False
    skip_special_tokens: Annotated[bool, check_flag] = True

    logprobs: Annotated[int | None, Range(int, 0, MAX_TOP_LOGPROBS)] = None
    prompt_logprobs: Annotated[int | None, Range(int, 0, MAX_TOP_LOGPROBS)] = None
    prompt_logprobs_start: Annotated[int, Range(int, 0, MAX_INT32)] = 0
    # Makes the output's logprobs those of the distribution that each token was drawn from.
    processed_logprobs: Annotated[bool, check_flag] = False

    lora: Annotated[str | None, check_text] = None  # an adapter's name
    cache_salt: Annotated[str, check_salt] = ""
    priority: Annotated[int, Range(int, -MAX_INT32, MAX_INT32)] = 0

    # docs/structured-output.md describes these. A schema or a type is checked as it is compiled.
    json_schema: Mapping[str, Any] | str | None = None
    regex: Annotated[str | None, check_text] = None
    choices: Annotated[Sequence[str] | None, check_choices] = None
    grammar: Annotated[str | None, check_text] = None
    output_type: Any = None
    whitespace_pattern: Annotated[str | None, check_text] = None
    close_within_budget: Annotated[bool, check_flag] = False
    # The most tokens that a thought may have. A model that does not think is not affected.
    thinking_budget: Annotated[int | None, Range(int, 0, MAX_INT32)] = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None:
                object.__setattr__(self, name, getattr(SamplingParams, name))
        check_fields(self, SamplingParams)

        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) is over max_tokens ({self.max_tokens})"
            raise RequestError(message, "min_tokens")
        constraints = _given_constraints(self)
        if len(constraints) > 1:
            first, second, *_ = constraints
            raise RequestError(f"{first} and {second} cannot both be given", second)


def constraint_field(params: SamplingParams) -> str | None:
    """The name of the field that constrains the output."""
    constraints = _given_constraints(params)
    return constraints[0] if constraints else None


def _given_constraints(params: SamplingParams) -> list[str]:
    return [name for name in CONSTRAINTS if getattr(params, name) is not None]
