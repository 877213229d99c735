"""Turns a choice's tokens into text: first bytes, then UTF-8, then the search for stop strings.

Text that has come out is never taken back. This runs for every token.
"""

import codecs
from collections.abc import Sequence

from ..common.params import SamplingParams
from .scanners import StopScanner
from .stop_regex.scanner import PatternScanner
from .tokenizer import Tokenizer

MAX_UNFINISHED_BYTES = 3  # of a character, which has up to four in UTF-8


class TextPipeline:
    """Decodes the tokens that follow one prompt, one at a time."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        healed: bool = False,
        stops: PatternScanner | None = None,
        leading_space: bool = False,
    ) -> None:
        """If ``healed``, the output begins by spelling the prompt's last token again.

        ``stops`` is for a request that has patterns, and finds its stop strings too.
        With ``leading_space``, a space that begins the output is no part of any stop.
        """
        self.stops = stops or StopScanner(params.stop, params.include_stop)
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.skipped_ids(params.skip_special_tokens)
        self._may_lead_with_space = leading_space
        self._begun = False  # whether any token of the output has been decoded

        # A prompt of token ids may end inside a character, so the decoder reads its end first.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        last_tokens = prompt[-MAX_UNFINISHED_BYTES:]
        self._utf8.decode(b"".join(map(self._token_bytes, last_tokens)))

        # Two things are left out at the start: the bytes that repeat the prompt, and the space
        # that SentencePiece puts before a text's first word.
        self._repeated_bytes = len(self._token_bytes(prompt[-1])) if healed else 0
        self._drops_space = tokenizer.drops_first_space and self._skipped.issuperset(prompt)

    def push(self, token: int, may_stop: bool) -> str:
        """Decode one more token. Returns the text that became certain, which may be none."""
        if token in self._skipped:
            return ""
        data = self._token_bytes(token)
        if self._repeated_bytes:
            dropped = min(self._repeated_bytes, len(data))
            self._repeated_bytes -= dropped
            data = data[dropped:]
        text = self._utf8.decode(data)
        self._begun = True
        if self._drops_space and text:
            text = text.removeprefix(" ")
            self._drops_space = False
        if self._may_lead_with_space and text:
            self._may_lead_with_space = False
            if text.startswith(" "):
                return " " + self.stops.push(text[1:], may_stop)
        return self.stops.push(text, may_stop)

    @property
    def between_characters(self) -> bool:
        """Whether the bytes so far end with a whole character."""
        unfinished_bytes, _ = self._utf8.getstate()
        return not unfinished_bytes

    def flush(self) -> str:
        """The text still held back, for an output that ends other than at a stop string.

        An unfinished character that only the prompt has written is no part of the output.
        """
        return self.stops.flush(self._utf8.decode(b"", final=self._begun))
