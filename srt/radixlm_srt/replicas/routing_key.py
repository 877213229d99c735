"""Reads what routing needs from a request's body.

It works on the text as it was sent, so the front needs no tokenizer. The fields are not validated
yet, so anything may be in them.
"""

from array import array
from bisect import bisect_right
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import orjson

from ..api.anthropic.messages import BILLING_LINE
from ..api.responses.store import store_name
from ..api.service import MAX_CHOICES_PER_REQUEST
from ..common.params import MAX_CHOICES

# The lengths, in bytes, at which a prompt is compared with earlier ones. Each is an eighth more
# than the one before, so a long prompt has few.
CUTS = (0, *(round(64 * 1.125**power) for power in range(107)))
# A chat is also compared at the ends of its last messages, where its previous turn ended.
LAST_MESSAGES = 8
LONGEST_PROGRAM_ID = 64  # The rest of a longer one is ignored.
# What a prompt shows of a message, or of a response's input item, besides its role and content.
MESSAGE_FIELDS = ("tool_calls", "name", "arguments", "output")


class Mark(NamedTuple):
    """Stands for one prefix of a prompt."""

    length: int  # in bytes
    digest: int  # a hash of the cache salt and the prefix


class RoutingKey(NamedTuple):
    """All that the policy knows of a request. The defaults are for one without a prompt."""

    size: int = 0  # of the prompt in bytes, or four to a token
    marks: tuple[Mark, ...] = ()  # the shortest first
    program: str = ""  # the id of the program that made the call, if one did
    rows: int = 1  # that it takes in a batch: one for each choice of each prompt
    store: str | None = None  # the name of the store whose response it needs, if it needs one


def read_routing_key(fields: dict[str, Any]) -> RoutingKey:
    """Make the key for a request to any of the routes that generate."""
    pieces = _prompt_pieces(fields)
    salt = _first_as_bytes(fields.get("cache_salt"))
    program = fields.get("program")
    return RoutingKey(
        size=sum(map(len, pieces)),
        marks=_marks(pieces, salt),
        program=program[:LONGEST_PROGRAM_ID] if isinstance(program, str) else "",
        rows=_count_rows(fields),
        store=_needed_store(fields),
    )


def _needed_store(fields: dict[str, Any]) -> str | None:
    """The store that a request names by its previous response, or by a reference to an item."""
    id = fields.get("previous_response_id")
    items = fields.get("input")
    if not id and isinstance(items, list):
        id = next((item.get("id") for item in items if _is_reference(item)), None)
    return store_name(id) if isinstance(id, str) else None


def _is_reference(item: Any) -> bool:
    if not isinstance(item, dict) or "role" in item:
        return False
    return item.get("type") in (None, "item_reference")


def _prompt_pieces(fields: dict[str, Any]) -> list[bytes]:
    """The bytes that stand for the prompt: any chat's tools and messages, or the text or ids."""
    messages = fields.get("messages", fields.get("input"))
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        names = ("prompt", "input_ids", "ids", "text")
        return [_first_as_bytes(fields.get(name)) for name in names]

    tools = orjson.dumps(_content(fields.get("tools")))
    system = _content(fields.get("system", fields.get("instructions")))
    if system and isinstance(system[0], str):
        system[0] = BILLING_LINE.sub("", system[0])
    return [tools + orjson.dumps(system), *map(_message_as_bytes, messages)]


def _message_as_bytes(message: Any) -> bytes:
    """Encode a chat message with its role first, whatever order the client wrote."""
    if not isinstance(message, dict):
        return b""
    others = [message[name] for name in MESSAGE_FIELDS if message.get(name)]
    return orjson.dumps([message.get("role"), *_content(message.get("content")), *others])


def _content(content: Any) -> list[Any]:
    """Text or blocks, in a form that stays the same from turn to turn.

    Clients move `cache_control` to their newest message, and make its text a block to do so.
    """
    if not isinstance(content, list):
        return [content] if content else []
    return [_block(block) if isinstance(block, dict) else block for block in content]


def _block(block: dict[str, Any]) -> Any:
    if "text" in block:
        return block["text"]
    return {name: value for name, value in block.items() if name != "cache_control"}


def _first_as_bytes(value: Any) -> bytes:
    """Encode a text or ids, or the first of a list of them. Anything else gives no bytes."""
    first = _as_prompts(value)[0]
    try:
        if isinstance(first, str):
            return first.encode()
        return array("i", first).tobytes()
    except (TypeError, OverflowError):
        return b""


def _as_prompts(value: Any) -> list[Any]:
    """The prompts in a field that may hold one or several."""
    is_several = isinstance(value, list) and len(value) > 0 and isinstance(value[0], str | list)
    return value if is_several else [value]


def _marks(pieces: list[bytes], salt: bytes) -> tuple[Mark, ...]:
    """Hash the prompt up to each of the cuts, and up to the ends of its last pieces.

    Each hash builds on that of the cut before it, so a long text is read only once.
    """
    text = b"".join(pieces)
    cuts = CUTS[: bisect_right(CUTS, len(text))]
    digests = {0: hash(salt)}  # by length
    for start, end in pairwise(cuts):
        digests[end] = hash((digests[start], text[start:end]))

    piece_ends = list(accumulate(map(len, pieces)))
    for end in piece_ends[-LAST_MESSAGES:]:
        start = cuts[bisect_right(cuts, end) - 1]
        if 0 < start < end:  # A prefix shorter than the first cut gets no mark.
            digests[end] = hash((digests[start], text[start:end]))

    del digests[0]
    return tuple(Mark(length, digests[length]) for length in sorted(digests))


def _count_rows(fields: dict[str, Any]) -> int:
    """How many rows the request will take.

    A count that the replica will refuse gives 1: it must not make the replica look busy meanwhile.
    """
    rows = _rows_asked_for(fields)
    return rows if rows <= MAX_CHOICES_PER_REQUEST else 1


def _rows_asked_for(fields: dict[str, Any]) -> int:
    prompts = max(len(_as_prompts(fields.get(name))) for name in ("prompt", "input_ids", "text"))
    if fields.get("prompt") or fields.get("messages"):  # OpenAI's routes
        return prompts * _count_choices(fields)

    options = fields.get("choices")
    if isinstance(options, list):  # a program's select
        rows_per_option = 2 if fields.get("unconditional") else 1
        return max(len(options), 1) * rows_per_option

    settings = fields.get("sampling_params")
    if isinstance(settings, list):  # one for each prompt
        return sum(map(_count_choices, settings[: MAX_CHOICES_PER_REQUEST + 1]))
    return prompts * _count_choices(settings)


def _count_choices(settings: Any) -> int:
    """The ``n`` of some sampling settings, or 1 if they have no valid one."""
    n = settings.get("n") if isinstance(settings, dict) else None
    if isinstance(n, int | float) and 1 <= n <= MAX_CHOICES:
        return int(n)
    return 1
