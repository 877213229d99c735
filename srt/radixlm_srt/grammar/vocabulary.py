"""A model's tokens, as llguidance must see them.

Control tokens are renamed: llguidance would otherwise turn forced text that spells one into the
token itself.
"""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from ..text.tokenizer import MARKUP, Tokenizer, byte_level_alphabet

TokenizerFile = dict[str, Any]  # the contents of a tokenizer.json

BYTES = 256  # Letters below this are bytes, and the rest are control tokens.
# The last letter stands for no token. `unique.marks` says what it is for.
PROBE_NAME = "<|radixlm-probe-7f3a9c|>"
HEAD_BYTES = 8


def token_name(token_id: int) -> str:
    """How a Lark grammar refers to a control token. No text is likely to hold this by chance."""
    return f"<|radixlm-control-token-7f3a9c-{token_id}|>"


class Vocabulary:
    """Two tokenizers for llguidance, and the translation between them.

    ``tokens`` has the model's own tokens. ``letters`` has only the 256 bytes and then the control
    tokens, so its masks are cheap enough for the search for an ending.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Iterable[int]) -> None:
        self.eos_ids = sorted(eos_ids)
        if not self.eos_ids:
            raise ValueError("the model has no end-of-sequence token")
        self._size = size
        controls = {token for token in tokenizer.control_ids if token < size}
        self._controls = sorted(controls | set(self.eos_ids))
        self._token_file = json.dumps(_token_file(tokenizer, set(self._controls), size))
        self._load()

    def __getstate__(self) -> tuple[list[int], int, list[int], str]:
        """What a sandbox is sent. llguidance's tokenizers cannot be pickled."""
        return self.eos_ids, self._size, self._controls, self._token_file

    def __setstate__(self, state: tuple[list[int], int, list[int], str]) -> None:
        self.eos_ids, self._size, self._controls, self._token_file = state
        self._load()

    def _load(self) -> None:
        self._letter_of = {token: BYTES + i for i, token in enumerate(self._controls)}
        self.tokens = LLTokenizer(self._token_file, n_vocab=self._size, eos_token=self.eos_ids)
        letter_file = json.dumps(_letter_file(self._controls))
        self.letters = LLTokenizer(letter_file, eos_token=self._letter_of[self.eos_ids[0]])
        self.eos_letter = self.letters.eos_token
        self.probe_letter = BYTES + len(self._controls)

    @cached_property
    def heads(self) -> NDArray[np.bytes_]:
        """The first HEAD_BYTES of each token. Only requests with unique arrays need them."""
        spellings = [self.tokens.decode_bytes([token]) for token in range(self._size)]
        return np.array(spellings, f"S{HEAD_BYTES}")

    def spell(self, token: int) -> list[int]:
        """The letters of a token."""
        if token in self._letter_of:
            return [self._letter_of[token]]
        return list(self.tokens.decode_bytes([token]))

    def spell_all(self, tokens: Iterable[int]) -> list[int]:
        return [letter for token in tokens for letter in self.spell(token)]

    def tokenize(self, letters: list[int]) -> list[int] | None:
        """The model's tokens for these letters, or None: some models lack certain bytes."""
        tokens: list[int] = []
        text = bytearray()  # the bytes since the last control token
        for letter in letters:
            if letter < BYTES:
                text.append(letter)
                continue
            tokens += self.tokens.tokenize_bytes(bytes(text))
            tokens.append(self._controls[letter - BYTES])
            text.clear()
        tokens += self.tokens.tokenize_bytes(bytes(text))
        return tokens if self.spell_all(tokens) == letters else None


def load_vocabulary(tokenizer: Tokenizer, size: int, eos_ids: Iterable[int]) -> Vocabulary | str:
    """The vocabulary, or else why there is none: such a model can still be served unconstrained."""
    try:
        return Vocabulary(tokenizer, size, eos_ids)
    except ValueError as error:
        return f"This model's tokenizer cannot be used for constrained generation: {error}"


def _token_file(tokenizer: Tokenizer, controls: set[int], size: int) -> TokenizerFile:
    """The model's own tokenizer, with its control tokens renamed and without a post-processor."""
    file: TokenizerFile = json.loads(tokenizer.backend.to_str())
    added = {token["id"]: token for token in file["added_tokens"] if token["id"] < size}
    _drop_pieces_from(file["model"], size)
    # An EOS id may be an ordinary token, which merges are built on: that keeps its name.
    new_names = {token: token_name(token) for token in controls if token in added}
    for token, name in new_names.items():
        added[token] = _control_entry(token, name)
    file["added_tokens"] = list(added.values())
    _rename_pieces(file["model"], new_names)
    _make_markup_ordinary(file)
    file["post_processor"] = None
    return file


def _drop_pieces_from(model: dict[str, Any], size: int) -> None:
    """Drop the tokens that the embedding has no row for, such as Gemma 3 1B's for an image."""
    vocab = model["vocab"]
    if not isinstance(vocab, dict):  # Unigram
        del vocab[size:]
        return
    dropped = {piece for piece, token in vocab.items() if token >= size}
    if not dropped:
        return
    model["vocab"] = {piece: token for piece, token in vocab.items() if token < size}
    merges = model.get("merges", [])
    model["merges"] = [pair for pair in merges if dropped.isdisjoint([*pair, "".join(pair)])]


def _make_markup_ordinary(file: TokenizerFile) -> None:
    """llguidance takes any added token in angle brackets for control, even Gemma's <table>."""
    added = file["added_tokens"]
    kept = [token for token in added if token["special"] or not MARKUP.fullmatch(token["content"])]
    vocab = file["model"]["vocab"]
    if len(kept) < len(added) and isinstance(vocab, dict):
        # An added token that the model does not list would get the next free id.
        vocab |= {token["content"]: token["id"] for token in added}
        file["added_tokens"] = kept


def _rename_pieces(model: dict[str, Any], new_names: dict[int, str]) -> None:
    """Rename tokens in the vocabulary of a tokenizer's model, which may list the added ones too."""
    vocab = model["vocab"]
    if isinstance(vocab, dict):  # BPE: the id of each piece
        unknown_id = vocab.get(model.get("unk_token"))
        if unknown_id in new_names:
            model["unk_token"] = new_names[unknown_id]
        model["vocab"] = {new_names.get(i, piece): i for piece, i in vocab.items()}
    else:  # Unigram: each piece with its score, in order of id
        model["vocab"] = [
            [new_names.get(i, piece), score] for i, (piece, score) in enumerate(vocab)
        ]


def _letter_file(controls: list[int]) -> TokenizerFile:
    """A byte-level tokenizer with no merges, and a letter for each control token and the probe."""
    vocab = {char: ord(byte) for char, byte in byte_level_alphabet().items()}
    added_tokens = []
    names = [*map(token_name, controls), PROBE_NAME]
    for letter, name in enumerate(names, BYTES):
        vocab[name] = letter
        added_tokens.append(_control_entry(letter, name))
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    return {
        "added_tokens": added_tokens,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def _control_entry(token_id: int, name: str) -> dict[str, Any]:
    """An entry of a tokenizer's added_tokens."""
    return {
        "id": token_id,
        "content": name,
        "special": True,
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
    }
