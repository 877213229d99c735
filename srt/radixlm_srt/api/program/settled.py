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


class Settled(NamedTuple):
    ids: "array[int]"
    text_start: TextStart  # how the text after them is to be tokenised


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
