"""Reads a variable, or a state's whole text, in pieces as the model writes them.

Each generator here yields pieces, and between them the signals that its caller must wait for.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from .contents import Contents
from .dtypes import without_leading_space
from .executor import Run
from .ir import Call, Gen, Item, Json, Variable, has_roles
from .reading import text_of
from .text.cursor import Cursor
from .waiting import Signal


class Piece(NamedTuple):
    text: str
    meta: Json


Pieces = Generator[Piece | Signal, None, None]


def pieces_of_variable(run: Run, variable: Variable) -> Pieces:
    """A call's text as it comes, or that of each reply in a tool loop. Any other is one piece."""
    if isinstance(variable, Call):
        for step in _steps_of(variable):
            if isinstance(step, Signal):
                yield step
            elif isinstance(step, Call):
                yield from _pieces_of_value(step)
        return
    text = yield from text_of(run, variable)
    if not isinstance(text, str):
        raise TypeError(
            f"Only a variable that holds one text can be iterated, not a {type(text).__name__}"
        )
    yield Piece(text, meta={})


def _pieces_of_value(call: Call) -> Pieces:
    """A call's text, less the space that may come before a typed value."""
    pieces = pieces_of_call(call)
    for piece in pieces:
        if isinstance(piece, Signal):
            yield piece
            continue
        if text := without_leading_space(call.op, piece.text):
            yield Piece(text, piece.meta)
        break
    yield from pieces


def pieces_of_call(call: Call) -> Pieces:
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


def pieces_of_text(run: Run, contents: Contents, *, follow_body: bool) -> Pieces:
    """A state's text. With ``follow_body``, also what the body appends until it ends."""
    cursor = Cursor()
    unread: list[Item] = []  # none of them a call

    def read_them() -> Pieces:
        nonlocal cursor
        template = (yield from run.chat_template()) if has_roles(unread) else None
        text, cursor = cursor.read(unread, template)
        unread.clear()
        if text:
            yield Piece(text, meta={})

    for item in _items_of(run, contents, follow_body):
        if isinstance(item, Signal):
            # What a template makes of a message is known only once a call follows it.
            if not has_roles(unread):
                yield from read_them()
            yield item
        elif isinstance(item, Call):
            yield from read_them()
            yield from _closing_of_thought(item)
            yield from pieces_of_call(item)
            cursor = cursor.skip([item])
        else:
            unread.append(item)
    yield from read_them()
    if run.body.error:
        raise run.body.error


def _items_of(run: Run, contents: Contents, follow_body: bool) -> Iterator[Item | Signal]:
    """A state's items as they come, with the steps of each tool loop in its place."""
    given = 0
    while True:
        # These two are taken before the items are looked at, so that nothing is missed.
        news = run.news
        may_grow = follow_body and not run.body.done.is_set
        items = contents.history.since(given)
        given += len(items)
        for item in items:
            if isinstance(item, Call):
                yield from _steps_of(item)
            else:
                yield item
        if not may_grow:
            return
        yield news


def _steps_of(call: Call) -> Iterator[Item | Signal]:
    """A tool loop's items as they come. Any other call is its own one step."""
    if not call.is_loop:
        yield call
        return
    given = 0
    done = False
    while not done:
        news = call.news
        done = call.done.is_set
        steps = call.steps[given:]
        given += len(steps)
        yield from steps
        if not done:
            yield news
    yield from call.outcome()


def _closing_of_thought(call: Call) -> Pieces:
    """The tag that ends a thought which was open before the call, and so stays in the text."""
    if isinstance(call.op, Gen) and call.op.separates_thought:
        result = yield from call.outcome()
        if result.closing:
            yield Piece(result.closing, meta={})
