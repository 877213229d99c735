"""Token healing: takes a prompt's last token back, and has the model draw one that extends it.

A model has hardly seen a lone space before a word, or a word cut at an odd place. So the first
token drawn may be any that begins with the text of the one taken back.
"""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..common.messages import MASK_WORD_BITS
from .tokenizer import Tokenizer

CACHED_HEALINGS = 512
LAST_CHARACTER = "\U0010ffff"  # sorts after every other
REPLACEMENT_CHARACTER = "\ufffd"  # what a broken character decodes to


class Healing(NamedTuple):
    """A token that was taken back, and what may be drawn in its place."""

    token: int
    text: str
    mask: bytes  # a bit for each token that begins with the text


class Healer:
    """Tells, through ``healing(token)``, how to heal a prompt that ends with a token."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer = tokenizer
        self._mask_bits = math.ceil(vocab / MASK_WORD_BITS) * MASK_WORD_BITS
        id_of = tokenizer.backend.get_vocab()
        controls = tokenizer.control_ids
        # Pieces spell their bytes one by one, so those with a common beginning are neighbours.
        self._pieces = sorted(
            piece for piece, token in id_of.items() if token < vocab and token not in controls
        )
        self._ids = [id_of[piece] for piece in self._pieces]
        self.healing = lru_cache(CACHED_HEALINGS)(self._healing)

    def _healing(self, token: int) -> Healing | None:
        """None unless the token ends in a space, letter or digit, and a longer one extends it."""
        text = self._tokenizer.token_bytes(token).decode(errors="replace")
        if token in self._tokenizer.control_ids or REPLACEMENT_CHARACTER in text:
            return None
        last = text[-1:]
        if last != " " and not last.isalnum():
            return None
        candidates = self._tokens_beginning_with(token)
        if len(candidates) <= 1:  # The token itself is one of them.
            return None
        allowed = np.zeros(self._mask_bits, bool)
        allowed[candidates] = True
        return Healing(token, text, mask=np.packbits(allowed, bitorder="little").tobytes())

    def _tokens_beginning_with(self, token: int) -> list[int]:
        piece = self._tokenizer.backend.id_to_token(token) or ""
        start = bisect_left(self._pieces, piece)
        end = bisect_left(self._pieces, piece + LAST_CHARACTER)
        return self._ids[start:end]
