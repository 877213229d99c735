"""Tokens in, text out: bytes, incremental UTF-8, then stop strings. What has come out is never taken back."""

import codecs
from collections.abc import Sequence

from ..params import SamplingParams
from .tokenizer import Tokenizer


def partial_match(text: str, marker: str) -> int:
    """The length of the longest end of ``text`` that could still grow into ``marker``."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) - at if at >= 0 else 0


class StopScanner:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self.held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        old, text = len(self.held), self.held + text
        # The stop that ends first wins, so the result does not depend on how tokens divide the text.
        found = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start, self.matched = min(found)
            self.held = ""
            return text[: end if self._include_stop else start]
        safe = len(text) - max(partial_match(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


class TextPipeline:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, healed: bool = False
    ) -> None:
        """If ``healed``, the output begins by spelling the prompt's last token again."""
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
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
