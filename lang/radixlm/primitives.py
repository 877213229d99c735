"""`gen` and `select`, which leave text to the model, and the table of their sampling options.

docs/language.md describes their arguments.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard, cast

from .dtypes import LEADING_SPACE, read_dtype
from .ir import Concatenation, Expression, Gen, Json, Select, terms_of
from .scoring import Method, greedy_token_selection, total_probability
from .tools import read_tools

MAX_N = 1024
TOOL_CHOICES = (None, "auto", "required")
EXCLUSIVE = ("dtype", "regex", "json_schema", "grammar", "choices")  # A gen takes one at most.


class Option(NamedTuple):
    """Who takes a sampling option, and how each backend sends it."""

    run_default: bool = True  # `run` takes it too, as the default of every gen.
    routing: bool = False  # Only `run` takes it, and every request carries it, a select too.
    native_name: str | None = None  # the runtime's name for it, where that differs
    native_outer: bool = False  # The runtime takes it beside "sampling_params", not within.
    openai: bool = False  # OpenAI's API takes it under the same name.
    # Where that API lacks it: a value that changes nothing, and so is let pass.
    # SGLang's programs often spell out these defaults.
    neutral: Any = None


# A new option needs a line here and a parameter of `gen`. The other modules read this table.
SAMPLING_OPTIONS = {
    "cache_salt": Option(routing=True, native_outer=True, neutral=""),
    "priority": Option(routing=True, native_outer=True, neutral=0),
    # How much is written
    "n": Option(),
    "max_tokens": Option(native_name="max_new_tokens", openai=True),
    "min_tokens": Option(native_name="min_new_tokens", neutral=0),
    "stop": Option(openai=True),
    "stop_token_ids": Option(neutral=[]),
    "stop_regex": Option(),
    "ignore_eos": Option(),
    # How a token is drawn
    "temperature": Option(openai=True),
    "top_p": Option(openai=True),
    "top_k": Option(neutral=-1),
    "min_p": Option(neutral=0),
    "frequency_penalty": Option(openai=True),
    "presence_penalty": Option(openai=True),
    "repetition_penalty": Option(neutral=1),
    "logit_bias": Option(run_default=False, openai=True),
    "seed": Option(run_default=False, native_name="sampling_seed", openai=True),
    "heal": Option(native_outer=True),
    # Constraints
    "regex": Option(run_default=False),
    "json_schema": Option(run_default=False),
    "grammar": Option(run_default=False, native_name="ebnf"),
    "choices": Option(run_default=False),
    "close_within_budget": Option(run_default=False),
    LEADING_SPACE: Option(run_default=False, native_outer=True, neutral=True),  # A dtype sets it.
    # Logprobs
    "return_logprob": Option(native_outer=True),
    "logprob_start_len": Option(native_outer=True, neutral=-1),
    "top_logprobs_num": Option(native_outer=True, neutral=0),
    "return_text_in_logprobs": Option(native_outer=True),
    # For a trainer
    "processed_logprobs": Option(run_default=False),
    "return_token_ids": Option(run_default=False, native_outer=True),
}
ROUTING = tuple(name for name, option in SAMPLING_OPTIONS.items() if option.routing)


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    min_tokens: int | None = None,
    n: int | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] | None = None,
    stop_regex: str | Sequence[str] | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    ignore_eos: bool | None = None,
    return_logprob: bool | None = None,
    logprob_start_len: int | None = None,
    top_logprobs_num: int | None = None,
    return_text_in_logprobs: bool | None = None,
    dtype: Any = None,
    choices: Sequence[str] | None = None,
    choices_method: Method | None = None,
    regex: str | None = None,
    json_schema: str | Mapping[str, Any] | None = None,
    *,
    grammar: str | None = None,
    close_within_budget: bool | None = None,
    repetition_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    seed: int | None = None,
    heal: bool | None = None,
    list_append: bool = False,
    tools: Sequence[Callable[..., Any]] | None = None,
    tool_choice: str | None = None,
    processed_logprobs: bool | None = None,
    return_token_ids: bool | None = None,
) -> Expression:
    """Let the model continue the text, and keep what it writes as the variable ``name``."""
    given = without_none(locals())
    _check_name(name)
    exclusive = [key for key in EXCLUSIVE if key in given]
    if len(exclusive) > 1:
        raise TypeError(f"gen() cannot take both {exclusive[0]} and {exclusive[1]}")
    if tool_choice not in TOOL_CHOICES or (tool_choice and not tools):
        raise ValueError(
            f'tool_choice needs tools, and is "auto" or "required", not {tool_choice!r}'
        )

    if choices is not None:
        if tools is not None:
            raise TypeError("gen() cannot take both choices and tools")
        if logit_bias:
            raise TypeError("gen() cannot take both choices and logit_bias")
        if n not in (None, 1):
            raise TypeError("gen() cannot take both choices and n")
        selection = select(name, choices, temperature or 0.0, choices_method or total_probability)
        return replace(selection, seed=seed, list_append=list_append)

    options = {key: value for key, value in given.items() if key in SAMPLING_OPTIONS}
    parse: Callable[[str], Any] | None = None
    if json_schema is not None:
        parse = json.loads
    elif dtype is not None:
        constraint, parse = read_dtype(dtype)
        options |= constraint
    return Gen(
        name,
        checked_options(options),
        parse,
        list_append=list_append,
        tools=None if tools is None else read_tools(tools),
        must_call=tool_choice == "required",
    )


def use_tools(
    name: str | None, tools: Sequence[Callable[..., Any]], *, max_steps: int = 10, **options: Any
) -> Expression:
    """Let the model call tools until it answers, and keep the answer as the variable ``name``.

    After ``max_steps`` rounds of calls it has to answer. The options are `gen`'s, for each reply.
    """
    if type(max_steps) is not int or max_steps < 1:
        raise ValueError(f"max_steps must be a positive integer, not {max_steps!r}")
    if tools is None:
        raise TypeError("tools must be a list of functions, not None")
    reply = cast(Gen, gen(name, tools=tools, **options))
    return replace(reply, max_steps=max_steps)


def gen_int(
    name: str | None = None, max_tokens: int | None = None, *arguments: Any, **options: Any
) -> Expression:
    """`gen` with ``dtype=int``."""
    return _gen_typed(int, name, max_tokens, arguments, options)


def gen_string(
    name: str | None = None, max_tokens: int | None = None, *arguments: Any, **options: Any
) -> Expression:
    """`gen` with ``dtype=str``, which writes a JSON string."""
    return _gen_typed(str, name, max_tokens, arguments, options)


def _gen_typed(
    dtype: type, name: str | None, max_tokens: int | None, arguments: Sequence[Any], options: Json
) -> Expression:
    """Call `gen` with a dtype. As in SGLang, ``arguments`` are gen's from after min_tokens."""
    options["dtype"] = dtype
    min_tokens = options.pop("min_tokens", None)
    return gen(name, max_tokens, min_tokens, *arguments, **options)


def select(
    name: str | None = None,
    choices: Sequence[str] | None = None,
    temperature: float = 0.0,
    choices_method: Method = total_probability,
) -> Select:
    """Append the choice that the model finds likeliest, and keep it as the variable ``name``."""
    _check_name(name)
    listed = () if choices is None or isinstance(choices, str) else tuple(choices)
    if not listed or not all(isinstance(choice, str) and choice for choice in listed):
        raise ValueError(
            f"choices must be a list of strings, none of them empty, not {choices!r:.200}"
        )
    if not isinstance(choices_method, Method):
        raise TypeError(f"choices_method must be one of radixlm's, not {choices_method!r}")
    can_draw = choices_method is not greedy_token_selection  # whose scores are not numbers
    if not (temperature >= 0 and (can_draw or temperature == 0)):
        raise ValueError(
            f"select() cannot take the temperature {temperature!r} with {choices_method!r}"
        )
    return Select(name, listed, temperature, choices_method)


def separate_reasoning(expr: Expression, model_type: str | None = None) -> Expression:
    """Move each gen's thought out of the text, to the variable ``NAME_reasoning_content``."""
    terms = [
        replace(term, separates_thought=True) if _keeps_thought(term) else term
        for term in terms_of(expr)
    ]
    return Concatenation(tuple(terms))


def _keeps_thought(term: object) -> TypeGuard[Gen]:
    return isinstance(term, Gen) and term.tools is None  # With tools, it is always set apart.


def without_none(arguments: Json) -> Json:
    """The arguments that were given: None stands for one that was not."""
    return {key: value for key, value in arguments.items() if value is not None}


def checked_options(options: Json) -> Json:
    """Check the sampling options that the language itself acts on, and give a copy of them all.

    The backend checks the rest. In the copy, ``stop`` and ``stop_regex`` are always sequences.
    """
    n = options.get("n", 1)
    if type(n) is not int or not 1 <= n <= MAX_N:
        raise ValueError(f"n must be an integer from 1 to {MAX_N}, not {n!r}")
    # Lists are copied too: a request is sent later, and the body may change them meanwhile.
    copied: Json = {
        key: value.copy() if isinstance(value, list | dict) else value
        for key, value in options.items()
    }
    for key in ("stop", "stop_regex"):
        if isinstance(copied.get(key), str | re.Pattern):
            copied[key] = [copied[key]]
    if "stop_regex" in copied:
        copied["stop_regex"] = [re.compile(pattern) for pattern in copied["stop_regex"]]
    return copied


def _check_name(name: object) -> None:
    if not isinstance(name, str | None):
        raise TypeError(f"The first argument is the variable's name, not {name!r:.100}")
