"""The language's `chain`: several calls in one request, each of which continues the one before.

A link runs as the gen or select that the program would have sent by itself. Its events are that
call's, after one that says which text it was given: {"begins": TEXT}. The program compares that
with its own text, so a wrong guess about a link costs time and never changes a result.
"""

import asyncio
import base64
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from statistics import fmean
from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Struct

from ...common.errors import RequestError
from ...common.outputs import Output
from ...text.marks import as_marked, marked_after, unmarked
from ..body import MAX_BODY_BYTES, Body
from ..service import INLINE_CHOICES, Json, Prepared, Service

MAX_LINKS = 64
MAX_PIECES = 256  # of one link's text
RANKS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "mean": fmean}

# Validates one call, given its name and fields. The caller knows on which thread, and when not to.
Prepare = Callable[[str, Json], Awaitable[Prepared]]


class Quote(Struct):
    """Stands for the output of an earlier link."""

    link: int
    as_value: bool = False  # without the space that may come before a typed value

    def text(self, outputs: list[str]) -> str:
        output = outputs[self.link]
        return output.removeprefix(" ") if self.as_value else output


class Link(Struct, kw_only=True):
    """One call of a chain."""

    call: Literal["gen", "select"]
    fields: dict[str, Any]  # the call's, apart from its ids and text
    pieces: Annotated[list[str | Quote], Meta(max_length=MAX_PIECES)] = []  # the text before it
    rank: Literal["sum", "mean"] = "sum"  # For a select: what of a choice's logprobs decides.


class ChainBody(Body, kw_only=True):
    """A program's text so far, and the calls that go on from it."""

    ids: bytes = b""
    text: str = ""
    links: Annotated[list[Link], Meta(min_length=1, max_length=MAX_LINKS)]

    INERT = ("program", "cache_salt")  # by which a replica is chosen


def read_chain(service: Service, fields: Json) -> ChainBody:
    """Check a chain's shape. Each link's own fields are checked when its turn comes."""
    body = service.read(fields, ChainBody)
    for index, link in enumerate(body.links):
        if any(isinstance(piece, Quote) and not 0 <= piece.link < index for piece in link.pieces):
            raise RequestError(f"links[{index}] can quote only an earlier link", "links")
    return body


async def run_chain(
    service: Service, body: ChainBody, prepare: Prepare
) -> AsyncGenerator[Json, None]:
    """Run the links in turn, and yield their events. Closing this aborts the one that runs."""
    ids = body.ids
    text = body.text
    outputs: list[str] = []  # marked, by link
    for link in body.links:
        text += _joined(link.pieces, outputs)
        prepared = await prepare(link.call, link.fields | {"ids": ids, "text": text})
        yield {"begins": text}

        written = []
        event: Json = {}
        async with aclosing(_events(service, link, prepared)) as events:
            async for event in events:
                written.append(event.get("text", ""))
                yield event
        if "ids" not in event:
            return
        ids += base64.b64decode(event["ids"])
        if link.call == "gen":
            outputs.append(as_marked("".join(written)))
            text = _unsettled(text + outputs[-1], event["unsettled"])
        else:
            outputs.append(_winner(link, event))
            text = _unsettled(text, event["unsettled"]) + outputs[-1]


async def _events(service: Service, link: Link, prepared: Prepared) -> AsyncGenerator[Json, None]:
    def write(outputs: list[Output]) -> Json:
        return cast(Json, prepared.writer.whole(outputs))

    is_large = len(prepared.choices) > INLINE_CHOICES or link.fields.get("return_logprob")
    mailbox = service.frontend.core.submit(prepared.choices)
    try:
        while outputs := await mailbox.get_async(whole=not prepared.stream):
            yield await asyncio.to_thread(write, outputs) if is_large else write(outputs)
    finally:
        mailbox.abort()


def _joined(pieces: list[str | Quote], outputs: list[str]) -> str:
    length = sum(len(piece if isinstance(piece, str) else outputs[piece.link]) for piece in pieces)
    if length > MAX_BODY_BYTES:
        raise RequestError("A link's text is longer than a request may be", "links")
    return "".join(piece if isinstance(piece, str) else piece.text(outputs) for piece in pieces)


def _unsettled(marked: str, count: int) -> str:
    """The last ``count`` characters, among which marks are not counted."""
    return marked_after(marked, max(len(unmarked(marked)) - count, 0))


def _winner(link: Link, reply: Json) -> str:
    """The choice with the best score, or the first of those that tie."""
    rank = RANKS[link.rank]
    scores = []
    for entries in reply["meta_info"]["input_token_logprobs"]:
        scores.append(rank([logprob or 0.0 for logprob, _id, _text in entries] or [0.0]))
    return cast(str, link.fields["choices"][scores.index(max(scores))])
