"""Tokens in, text out: bytes, incremental UTF-8, then stop strings. What has come out is never taken back."""

import codecs
from collections.abc import Sequence

from ..common.params import SamplingParams
from .tokenizer import Tokenizer


def partial_match(text: str, marker: str, start: int = 0) -> int:
    """The length of the longest end of ``text[start:]`` that could still grow into ``marker``."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, start))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) - at if at >= 0 else 0


class TagScanner:
    """Passes on the text before a tag, less the ``blanks`` next to it. None stands for all whitespace."""

    def __init__(self, tag: str, blanks: str | None) -> None:
        self._tag, self._blanks, self._held = tag, blanks, ""
        # A model may write blanks without end, so they are kept apart from the text that each push reads.
        self.padding: list[str] = []

    def push(self, text: str, final: bool) -> tuple[str, str | None]:
        """The text that is now certain, and what follows the tag if that has come."""
        text, found, rest = (self._held + text).partition(self._tag)
        if final and not found:
            return "".join(self.padding) + text, None
        safe = len(text) if found else len(text) - partial_match(text, self._tag)
        certain, self._held = text[:safe].rstrip(self._blanks), text[safe:]
        blank = text[len(certain) : safe]
        if certain:
            certain, self.padding = "".join(self.padding) + certain, []
        self.padding.append(blank)
        return certain, rest if found else None


class StopScanner:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        # How much of each stop ends the text. Without it, each stop would search all that another one holds.
        self._lengths = [0] * len(stops)
        self.held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        old, text = len(self.held), self.held + text
        # The stop that ends first wins, so the result does not depend on how tokens divide the text.
        found = [
            (at + len(stop), at, stop)
            for stop, length in zip(self._stops, self._lengths, strict=True)
            if may_stop and (at := text.find(stop, old - length)) >= 0
        ]
        if found:
            end, start, self.matched = min(found)
            self.held = ""
            return text[: end if self._include_stop else start]
        self._lengths = [
            partial_match(text, stop, old - length) for stop, length in zip(self._stops, self._lengths, strict=True)
        ]
        safe = len(text) - max(self._lengths)
        self.held = text[safe:]
        return text[:safe]


class TextPipeline:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, healed: bool = False
    ) -> None:
        """If ``healed``, the output begins by spelling the prompt's last token again."""
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.skipped_ids(params.skip_special_tokens)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt of token ids may end inside a character.
        self._utf8.decode(b"".join(map(self._token_bytes, prompt[-3:])))
        self._begun = False
        self._repeated = len(self._token_bytes(prompt[-1])) if healed else 0
        self._first_word = tokenizer.drops_first_space and all(token in self._skipped for token in prompt)
        self.stops = StopScanner(params.stop, params.include_stop)

    def push(self, token: int, may_stop: bool) -> str:
        if token in self._skipped:
            return ""
        data = self._token_bytes(token)
        if self._repeated:
            data, self._repeated = data[self._repeated :], max(self._repeated - len(data), 0)
        text, self._begun = self._utf8.decode(data), True
        if self._first_word and text:
            text, self._first_word = text.removeprefix(" "), False
        return self.stops.push(text, may_stop)

    @property
    def between_characters(self) -> bool:
        return not self._utf8.getstate()[0]

    def flush(self) -> str:
        """What is still held, when the output ends for another reason than a stop string."""
        return self.stops.held + self._utf8.decode(b"", final=self._begun)
