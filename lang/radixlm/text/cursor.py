"""Reads a state's text from its beginning to its end, a stretch at a time."""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

from ..history import History
from ..ir import Item, has_roles
from .splicing import Rendering, render
from .template import Template
from .transcript import Transcript


class Cursor(NamedTuple):
    """A place among a state's items. The calls that it passes must have their results."""

    transcript: Transcript = Transcript()  # of the items before it
    rendering: Rendering | None = None  # the latest, which makes the next one cheap
    at_start: bool = True

    def read(self, items: Sequence[Item], template: Template | None) -> tuple[str, "Cursor"]:
        """The text that these next items add, and the place after them."""
        after = self.skip(items)
        if not has_roles(items):
            return Transcript().extended(items).unfinished, after

        # A template needs the turns before too, so render them all with a mark at the place.
        assert template is not None
        mark = "" if self.at_start else uuid.uuid4().hex
        rendering = render(self.transcript.extended([mark, *items]), template, self.rendering)
        marked = rendering.marked
        if mark:
            _, _, marked = marked.partition(mark)
        return template.marks.remove(marked), after._replace(rendering=rendering)

    def skip(self, items: Sequence[Item]) -> "Cursor":
        if not items:
            return self
        return Cursor(self.transcript.extended(items), self.rendering, at_start=False)


def text_after(history: History, start: int, template: Template | None) -> str:
    """The end of a history's text that its items from ``start`` on account for."""
    items = history.since(start)
    cursor = Cursor()
    if has_roles(items):
        cursor = cursor.skip(history.since(0)[:start])
    text, _ = cursor.read(items, template)
    return text
