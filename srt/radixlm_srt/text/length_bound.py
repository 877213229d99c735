"""Tells that a text has at least so many tokens, at a hundredth of the cost of tokenising it.

It knows, for each pair of bytes, the longest token that holds the pair. That gives two bounds:

- Between two bytes that no token holds together, one token ends and another begins.
- A byte whose token has at most 20 bytes is at least a twentieth of a token.
"""

import json
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tokenizer import Tokenizer

READ_AT_ONCE = 2**16  # characters
EDGE = 8  # characters at each end of those, which the text beside them may change
LAST_WHITESPACE = 0x3000
# The steps of a tokenizer that lose no character, and change none but a space into its mark.
FAITHFUL_STEPS = {"Sequence", "Prepend", "ByteLevel", "Metaspace", "Split", "Digits", "Punctuation"}
SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class LengthBound:
    """The bound for one tokenizer. It is 0 for one that may drop or rewrite text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        backend = tokenizer.backend
        steps = [*_steps(backend.normalizer), *_steps(backend.pre_tokenizer)]
        self._composes = {"type": "NFC"} in steps
        self._holds = all(map(_is_faithful, steps))
        self._is_sentencepiece = not tokenizer.is_byte_level
        self._longest = _longest_by_pair(tokenizer).ravel()

    def fewest_tokens(self, text: str, enough: int = sys.maxsize) -> int:
        """No more than the text's tokens. The count may end early once it is over ``enough``."""
        if not self._holds:
            return 0
        boundaries = 0
        shares = 0.0
        for start in range(0, len(text), READ_AT_ONCE):
            longest = self._longest_at_each_pair(text[start : start + READ_AT_ONCE])
            boundaries += int(np.count_nonzero(longest == 1))
            # A byte's token is the byte alone, or holds one of the two pairs that it is in.
            shares += float((1 / np.maximum(longest[:-1], longest[1:])).sum())
            if max(boundaries, shares) > enough + 1:
                break
        return max(boundaries, int(shares))

    def _longest_at_each_pair(self, text: str) -> NDArray[np.float64]:
        if self._composes:
            text = text[EDGE:-EDGE] if unicodedata.is_normalized("NFC", text) else ""
        if self._is_sentencepiece:
            text = text.replace("▁", " ")
        return self._longest[_pairs(text.encode())]


def _pairs(data: bytes) -> NDArray[np.intp]:
    """Each byte with the next, as one number."""
    values = np.frombuffer(data, np.uint8).astype(np.intp)
    return values[:-1] * 256 + values[1:]


def _longest_by_pair(tokenizer: Tokenizer) -> NDArray[np.float64]:
    """The length of the longest token with each pair: 1 if there is none, infinite if unknown."""
    by_length: dict[int, list[bytes]] = {}
    for data in tokenizer.all_token_bytes():
        by_length.setdefault(len(data), []).append(data)

    longest = np.ones((256, 256))
    for length in sorted(by_length.keys() - {0, 1}):
        tokens = np.frombuffer(b"".join(by_length[length]), np.uint8).reshape(-1, length)
        longest[tokens[:, :-1], tokens[:, 1:]] = length

    # Any number of bytes that have no token may become one unknown token, or none.
    unbounded = set(range(256)) - set(b"".join(by_length.get(1, [])))
    added = tokenizer.backend.get_added_tokens_decoder().values()
    if any(token.lstrip or token.rstrip for token in added):  # It takes in the spaces beside it.
        spaces = filter(str.isspace, map(chr, range(LAST_WHITESPACE + 1)))
        unbounded |= set("".join(spaces).encode())
    longest[list(unbounded), :] = np.inf
    longest[:, list(unbounded)] = np.inf
    return longest


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    """The settings of a normaliser or a pre-tokenizer, and of all those inside it."""
    waiting = [] if stage is None else [json.loads(stage.__getstate__())]
    while waiting:
        step = waiting.pop()
        yield step
        waiting += step.get("normalizers", []) + step.get("pretokenizers", [])


def _is_faithful(step: dict[str, Any]) -> bool:
    if step in (SPACE_TO_MARK, {"type": "NFC"}):
        return True
    return step["type"] in FAITHFUL_STEPS and step.get("behavior") != "Removed"
