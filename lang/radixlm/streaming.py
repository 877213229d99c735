"""Reads a variable, or a state's whole text, in pieces as the model writes them.

Each generator here yields pieces, and between them the signals that its caller must wait for.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from .dtypes import without_leading_space
from .executor import Run
from .ir import Call, Gen, Item, Json, Variable, has_roles
from .reading import text_of
from .transcript import text_after
from .waiting import Signal


class Piece(NamedTuple):
    text: str
    meta: Json


Pieces = Generator[Piece | Signal, None, None]


def pieces_of_variable(run: Run, variable: Variable) -> Pieces:
    """A call's text as it comes. Any other variable is one piece."""
    if isinstance(variable, Call):
        yield from _pieces_of_value(variable)
        return
    text = yield from text_of(run, variable)
    if not isinstance(text, str):
        raise TypeError(
            f"Only a variable that holds one text can be iterated, not a {type(text).__name__}"
        )
    yield Piece(text, meta={})


def _pieces_of_value(call: Call) -> Pieces:
    """A call's text, less the space that may come before a typed value."""
    pieces = _pieces_of_call(call)
    for piece in pieces:
        if isinstance(piece, Signal):
            yield piece
            continue
        if text := without_leading_space(call.op, piece.text):
            yield Piece(text, piece.meta)
        break
    yield from pieces


def _pieces_of_call(call: Call) -> Pieces:
    chunks_sent = 0
    done = False
    while not done:
        # These two are taken before the chunks are looked at, so that nothing is missed.
        news = call.news
        done = call.done.is_set
        chunks = call.chunks[chunks_sent:]
        if chunks:
            chunks_sent += len(chunks)
            yield Piece("".join(chunks), call.meta)
        elif not done:
            yield news
    result = yield from call.outcome()
    if result.text and not chunks_sent:  # It was not streamed.
        yield Piece(result.text, result.meta)


def pieces_of_text(run: Run, growing_items: list[Item], *, follow_body: bool) -> Pieces:
    """A state's text. With ``follow_body``, also what the body appends until it ends."""
    start = 0  # the first item that has not been given
    while True:
        # These two are taken before the items are looked at, so that nothing is missed.
        news = run.news
        may_grow = follow_body and not run.body.done.is_set
        items = tuple(growing_items)
        end, call = _next_call(items, start)

        # What a template makes of a message is known only once a call follows it, or the body ends.
        if call is None and may_grow and has_roles(items[start:]):
            yield news
            continue
        template = yield from run.ready(items[:end])
        if text := text_after(items[:end], start, template):
            yield Piece(text, meta={})

        if call is not None:
            start = end + 1
            yield from _closing_of_thought(call)
            yield from _pieces_of_call(call)
        elif may_grow:
            start = end
            yield news
        elif run.body.error:
            raise run.body.error
        else:
            return


def _next_call(items: Sequence[Item], start: int) -> tuple[int, Call | None]:
    """The first call from ``start`` on, after its index. With none, the index is the items' end."""
    for index in range(start, len(items)):
        item = items[index]
        if isinstance(item, Call):
            return index, item
    return len(items), None


def _closing_of_thought(call: Call) -> Pieces:
    """The tag that ends a thought which was open before the call, and so stays in the text."""
    if isinstance(call.op, Gen) and call.op.separates_thought:
        result = yield from call.outcome()
        if result.closing:
            yield Piece(result.closing, meta={})
