"""Reads a typed variable while the model is still writing it."""

from collections.abc import Generator
from typing import Any

from .executor import Run
from .ir import Call, Gen, Variable
from .reading import value_of
from .streaming import Piece, pieces_of_call
from .waiting import Signal

NUMBER_CHARACTERS = "0123456789+-.eE"
NOTHING = object()


def growing_values(run: Run, variable: Variable) -> Generator[Any | Signal, None, None]:
    """The JSON so far as plain data, each time that it has grown, and last the typed value."""
    if isinstance(variable, Call) and _streams_json(variable):
        text = ""
        latest: Any = NOTHING
        for piece in pieces_of_call(variable):
            if not isinstance(piece, Piece):
                yield piece
                continue
            text += piece.text
            data = _parse_beginning(text)
            if data is not NOTHING and data != latest:
                latest = data
                yield data
    yield (yield from value_of(run, variable))


def _streams_json(call: Call) -> bool:
    is_streamed = call.news is not call.done
    is_json = isinstance(call.op, Gen) and "json_schema" in call.op.options
    return is_streamed and is_json and not call.is_loop


def _parse_beginning(text: str) -> Any:
    """Parse unfinished JSON. A number is left out until it has ended: 12 may become 123."""
    import pydantic_core

    if text[-1:] in NUMBER_CHARACTERS and not _ends_within_string(text):
        text = text.rstrip(NUMBER_CHARACTERS)
    try:
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return NOTHING


def _ends_within_string(text: str) -> bool:
    without_escapes = text.replace("\\\\", "").replace('\\"', "")
    return without_escapes.count('"') % 2 == 1
