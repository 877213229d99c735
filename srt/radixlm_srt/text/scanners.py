"""Finds tags and stop strings in text that arrives piece by piece.

A marker may be divided between pieces, so text that could be the start of one is held back.
"""

from collections.abc import Sequence
from typing import NamedTuple


def partial_match(text: str, marker: str, start: int = 0) -> int:
    """The length of the longest end of ``text[start:]`` that could still grow into ``marker``."""
    earliest = max(len(text) - len(marker) + 1, start)
    at = text.find(marker[0], earliest)
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) - at if at >= 0 else 0


class TagScanner:
    """Passes on the text before a tag, less the blanks that come right before the tag."""

    def __init__(self, tag: str, blanks: str) -> None:
        """``blanks`` lists the characters that count as blank."""
        self._tag = tag
        self._blanks = blanks
        self._held = ""  # what may be the start of the tag
        # The blanks since the last other text. A model may write them without end, so they are
        # kept apart from the text that each push reads.
        self._padding: list[str] = []

    def push(self, text: str, final: bool) -> tuple[str, str | None]:
        """Returns the text that became certain, and what follows the tag if the tag has come."""
        before, found, after = (self._held + text).partition(self._tag)
        if final and not found:
            return "".join(self._padding) + before, None

        tag_start = len(before)
        if not found:
            tag_start -= partial_match(before, self._tag)
        self._held = before[tag_start:]

        certain = before[:tag_start].rstrip(self._blanks)
        last_blanks = before[len(certain) : tag_start]
        if certain:  # The earlier blanks turned out not to touch the tag.
            certain = "".join(self._padding) + certain
            self._padding = []
        self._padding.append(last_blanks)
        return certain, after if found else None


class StopMatch(NamedTuple):
    """Where a stop string was found. The least match is the one that ends first."""

    end: int
    start: int
    stop: str


class StopScanner:
    """Passes on text up to the first stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        # For each stop, how much of its beginning ends the held text. Without this, each stop
        # would search all the text that another one holds back.
        self._overlaps = [0] * len(stops)
        self.held = ""
        self.matched: str | None = None  # the stop string that ended the text

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that became certain. Only with ``may_stop`` can a stop end in it."""
        if not self._stops:
            return text
        held_length = len(self.held)
        text = self.held + text

        matches = []
        overlaps = []
        for stop, overlap in zip(self._stops, self._overlaps, strict=True):
            earliest = held_length - overlap
            if may_stop and (at := text.find(stop, earliest)) >= 0:
                matches.append(StopMatch(end=at + len(stop), start=at, stop=stop))
            overlaps.append(partial_match(text, stop, earliest))

        if matches:
            # The stop that ends first wins, so it does not matter how tokens divide the text.
            first = min(matches)
            self.matched = first.stop
            self.held = ""
            return text[: first.end if self._include_stop else first.start]

        self._overlaps = overlaps
        certain_length = len(text) - max(overlaps)
        self.held = text[certain_length:]
        return text[:certain_length]

    def flush(self, last_text: str = "") -> str:
        """End the text, and return all that has not been passed on."""
        return self.held + last_text
