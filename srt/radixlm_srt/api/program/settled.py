"""Reads and writes a program's settled ids."""

import base64
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ...common.checks import check_text
from ...common.errors import RequestError
from ...common.messages import ID_BYTES
from ...frontend.jobs import check_ids
from ...text.continuation import TextStart
from ...text.marks import unmarked
from ...text.tokenizer import Tokenizer
from ..service import Service
from .bodies import MAX_LEASE_LENGTH, ProgramBody

MAX_OPENING_TOKENS = 64  # that a template writes after a turn, to open the reply


class Settled(NamedTuple):
    ids: "array[int]"
    text_start: TextStart  # how the text after them is to be tokenised


class TurnEnd(NamedTuple):
    """The place before the token that ends a prompt's last turn."""

    bytes_before: int  # of the new ids
    characters_after: int


def find_turn_end(service: Service, text: str, ids: "array[int]") -> TurnEnd | None:
    """Find that place in a conversation's new text and its ids.

    Many templates rewrite a reply once another turn follows it. The ids before this place still
    hold then, so the next call need not tokenise the whole conversation again.
    """
    frontend = service.frontend
    for at in reversed(range(max(len(ids) - MAX_OPENING_TOKENS, 1), len(ids))):
        if ids[at] in frontend.defaults.eos_ids:
            ending = frontend.tokenizer.decode(ids[at:])
            # A tokenizer that drops or normalises characters leaves the place unknown.
            is_known = unmarked(text).endswith(ending)
            return TurnEnd(at * ID_BYTES, len(ending)) if is_known else None
    return None


def find_fork(service: Service, prompt: "array[int]", fork_bytes: int) -> int:
    """How many of a prompt's tokens come before a fork's own text. 0 if no pool needs to know."""
    frontend = service.frontend
    if not fork_bytes or not (frontend.limits.state_slots or frontend.limits.window):
        return 0
    shared = len(prompt)
    while shared and fork_bytes > 0:
        shared -= 1
        fork_bytes -= len(frontend.tokenizer.token_bytes(prompt[shared]))
    return shared


def read_settled(service: Service, body: ProgramBody) -> Settled:
    """Check the fields that every call has, and unpack its ids."""
    if len(body.ids) % ID_BYTES or len(body.lease) > MAX_LEASE_LENGTH:
        raise RequestError("ids or lease is not one that this server gave", "ids")
    service.frontend.check_lengths([unmarked(check_text(body.text, "text"))])
    ids = check_ids(array("i", body.ids), service.frontend.model.vocab, "ids")
    if ids:
        return Settled(ids, "more")
    return Settled(ids, "chat" if body.chat else "plain")


def pack_ids(ids: "array[int]") -> str:
    return base64.b64encode(ids).decode()


def count_characters(tokenizer: Tokenizer, ids: Sequence[int]) -> int:
    data = b"".join(map(tokenizer.token_bytes, ids))
    return len(data.decode(errors="replace"))
