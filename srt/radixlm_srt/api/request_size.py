"""The limits on all of one request's choices together.

A few kilobytes with a large n could otherwise ask for a reply of gigabytes.
"""

from collections.abc import Sequence

from ..common.errors import RequestError
from ..common.fields import with_fields
from ..common.params import SamplingParams

# In all its choices' prompts. A scored token's alternatives count too.
MAX_TOKENS_PER_REQUEST = 2**21
# Characters of stop strings, and entries of logit_bias and stop_token_ids: each choice has its own.
MAX_LISTED_PER_REQUEST = 2**19
MAX_REPLY_BYTES = 128 * 2**20
# What each is counted as, before the text is known. Chat's logprobs, the largest, average 81 bytes.
TOKEN_BYTES = 8
LOGPROB_BYTES = 96


def fit_request(
    prompts: Sequence[Sequence[int]],
    params: Sequence[SamplingParams],
    context_length: int,
    repeated_bytes: int,
) -> Sequence[SamplingParams]:
    """Refuse a request that is too large, or return the params to run it with.

    Choices with no max_tokens share what the others leave of the reply's size. ``repeated_bytes``
    is how much the reply gives back of the request itself.
    """
    _check_prompts(prompts, params)
    _check_lists(params)

    rooms = [max(context_length - len(prompt), 0) for prompt in prompts]
    size = repeated_bytes
    open_ended_size = 0  # of one token in each choice that has no max_tokens
    shortest = 1
    for prompt, own, room in zip(prompts, params, rooms, strict=True):
        size += own.n * LOGPROB_BYTES * _prompt_logprobs(prompt, own)
        if own.max_tokens is None:
            open_ended_size += own.n * _token_bytes(own)
            shortest = max(shortest, min(own.min_tokens, room))
        elif own.max_tokens <= room:  # Otherwise it is refused for that.
            size += own.n * _token_bytes(own) * own.max_tokens
    _check_reply(size + shortest * open_ended_size)
    if not open_ended_size:
        return params

    share = (MAX_REPLY_BYTES - size) // open_ended_size
    return [
        with_fields(own, max_tokens=share) if own.max_tokens is None and share < room else own
        for own, room in zip(params, rooms, strict=True)
    ]


def check_prompt_tokens(count: int) -> None:
    if count > MAX_TOKENS_PER_REQUEST:
        raise RequestError(
            f"Prompt tokens times n, with their logprobs' alternatives, come to at least {count}. "
            f"The most in one request is {MAX_TOKENS_PER_REQUEST}: split it.",
            "prompt",
        )


def _check_prompts(prompts: Sequence[Sequence[int]], params: Sequence[SamplingParams]) -> None:
    count = 0
    for prompt, own in zip(prompts, params, strict=True):
        alternatives = own.prompt_logprobs or 0
        count += len(prompt) * own.n * (1 + alternatives)
    check_prompt_tokens(count)


def _check_lists(params: Sequence[SamplingParams]) -> None:
    counts = dict.fromkeys(("stop", "logit_bias", "stop_token_ids"), 0)
    for own in params:
        counts["stop"] += own.n * sum(map(len, own.stop))
        counts["logit_bias"] += own.n * len(own.logit_bias or ())
        counts["stop_token_ids"] += own.n * len(own.stop_token_ids)
    for name, count in counts.items():
        if count > MAX_LISTED_PER_REQUEST:
            raise RequestError(
                f"{name} has a length of {count} in all the choices together. "
                f"The most in one request is {MAX_LISTED_PER_REQUEST}: split it.",
                name,
            )


def _check_reply(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise RequestError(
            f"The reply could take {-(-size // 2**20)} MiB, and the most is "
            f"{MAX_REPLY_BYTES // 2**20}. Lower n, max_tokens or the number of logprobs, "
            "or split the request.",
            "max_tokens",
        )


def _prompt_logprobs(prompt: Sequence[int], params: SamplingParams) -> int:
    if params.prompt_logprobs is None:
        return 0
    return max(len(prompt) - params.prompt_logprobs_start, 0) * (1 + params.prompt_logprobs)


def _token_bytes(params: SamplingParams) -> int:
    if params.logprobs is None:
        return TOKEN_BYTES
    return TOKEN_BYTES + LOGPROB_BYTES * (1 + params.logprobs)
