"""What routing needs of a request. It is read from the text, so the front needs no tokenizer."""

from array import array
from bisect import bisect_right
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import orjson

from ..api.service import MAX_CHOICES_PER_REQUEST
from ..common.params import MAX_CHOICES

# The lengths at which a prompt is compared with earlier ones: each an eighth more, so a long one has few.
CUTS = (0, *(round(64 * 1.125**power) for power in range(107)))
LAST_MESSAGES = 8  # It is compared at their ends too, where a conversation's previous turn ended.


class Prompt(NamedTuple):
    size: int = 0  # in bytes, or four to a token
    marks: tuple[tuple[int, int], ...] = ()  # a length, and a hash of the prompt that far; the shortest first
    program: str = ""
    rows: int = 1  # that it takes in a batch: one for each choice of each prompt


def read_prompt(fields: dict[str, Any]) -> Prompt:
    """Of any generating route. The fields are not validated yet, so anything may be in them."""
    if isinstance(messages := fields.get("messages"), list):
        parts = [orjson.dumps(fields.get("tools")), *map(_message, messages)]
    else:
        parts = [_first_prompt(fields.get(name)) for name in ("prompt", "input_ids", "ids", "text")]
    text, ends = b"".join(parts), list(accumulate(map(len, parts)))[-LAST_MESSAGES:]
    cuts, hashes = CUTS[: bisect_right(CUTS, len(text))], [hash(_first_prompt(fields.get("cache_salt")))]
    for start, end in pairwise(cuts):
        hashes.append(hash((hashes[-1], text[start:end])))
    marks = dict(zip(cuts[1:], hashes[1:], strict=True))
    for end in ends:
        if (before := bisect_right(cuts, end) - 1) and end not in marks:
            marks[end] = hash((hashes[before], text[cuts[before] : end]))
    program = fields.get("program")
    program = program[:64] if isinstance(program, str) else ""
    return Prompt(len(text), tuple(sorted(marks.items())), program, _rows(fields))


def _rows(fields: dict[str, Any]) -> int:
    """A count that the replica will refuse must not make it look busy meanwhile."""
    prompts = max(len(_prompts(fields.get(name))) for name in ("prompt", "input_ids", "text"))
    is_openai = fields.get("prompt") or fields.get("messages")
    settings = fields if is_openai else fields.get("sampling_params")
    if not is_openai and isinstance(options := fields.get("choices"), list):  # a program's select
        rows = max(len(options), 1) * (2 if fields.get("unconditional") else 1)
    elif isinstance(settings, list):
        rows = sum(map(_choices, settings[: MAX_CHOICES_PER_REQUEST + 1]))
    else:
        rows = prompts * _choices(settings)
    return rows if rows <= MAX_CHOICES_PER_REQUEST else 1


def _choices(settings: Any) -> int:
    n = settings.get("n") if isinstance(settings, dict) else None
    return int(n) if isinstance(n, int | float) and 1 <= n <= MAX_CHOICES else 1


def _message(message: Any) -> bytes:
    """The role goes first, whatever order the client wrote."""
    if not isinstance(message, dict):
        return b""
    return orjson.dumps([message.get(name) for name in ("role", "content", "tool_calls")])


def _prompts(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]


def _first_prompt(value: Any) -> bytes:
    value = _prompts(value)[0]
    try:
        return value.encode() if isinstance(value, str) else array("i", value).tobytes()
    except (TypeError, OverflowError):
        return b""
