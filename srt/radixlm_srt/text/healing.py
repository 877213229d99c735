"""Token healing. A model has hardly seen a lone space before a word, or a word cut at an odd place.

So the prompt's last token is taken back, and the first one drawn must begin with the same text.
"""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .tokenizer import Tokenizer


class Healing(NamedTuple):
    token: int
    text: str
    mask: bytes  # a bit for each token that begins with the text


class Healer:
    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        ids, controls = tokenizer.backend.get_vocab(), tokenizer.control_ids
        # Pieces spell their bytes one by one, so those with a common beginning are neighbours.
        self._pieces = sorted(piece for piece, token in ids.items() if token < vocab and token not in controls)
        self._ids = [ids[piece] for piece in self._pieces]
        self.healing = lru_cache(512)(self._healing)

    def _healing(self, token: int) -> Healing | None:
        """None unless the token ends in a space, letter or digit, and a longer one begins with it."""
        text = self._tokenizer.token_bytes(token).decode(errors="replace")
        if "\ufffd" in text or not (text[-1:] == " " or text[-1:].isalnum()) or token in self._tokenizer.control_ids:
            return None
        piece = self._tokenizer.backend.id_to_token(token) or ""
        longer = self._ids[bisect_left(self._pieces, piece) : bisect_left(self._pieces, piece + "\U0010ffff")]
        if len(longer) < 2:
            return None
        allowed = np.zeros(-(-self._vocab // 32) * 32, bool)
        allowed[longer] = True
        return Healing(token, text, np.packbits(allowed, bitorder="little").tobytes())
