"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ..checkpoint.hub import read_json
from ..common.errors import StartupError
from .marked_backend import marked_backend
from .marks import MARK, Spellings, unmarked

# These must reach the text even where a model calls them special: a reply is split at them.
# A model's reply format may add its own.
PARSED_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")
CONTROL_TOKEN = re.compile(r"<(?!0x..>).*>|\[/?[A-Z_]+\]")  # such as <|im_end|> and [/INST]
MARKUP = re.compile(r"</?([a-z]+|h[1-6])>")  # such as Gemma's <table>, which is ordinary text
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # how SentencePiece writes a single byte
SENTENCEPIECE_DECODERS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
BATCH_CHARACTERS = 2**15


class Tokenizer:
    """A byte-level or SentencePiece tokenizer, read from a model's folder.

    Attributes:
        backend: The tokenizers library's own object.
        settings: The contents of tokenizer_config.json and special_tokens_map.json.
        named: The text of bos_token, eos_token and the like.
        special_ids: The tokens that `skip_special_tokens` leaves out.
        control_ids: The tokens that are never part of constrained text, special or not.
        is_byte_level: Whether its pieces spell bytes. Otherwise it is SentencePiece.
        drops_first_space: Whether encoding puts a space before a text's first word, which decoding
            takes away again. SentencePiece does.
        token_bytes: Gives the bytes that a token stands for.
    """

    def __init__(self, folder: Path, converted: str | None = None) -> None:
        """``converted`` is the text of tokenizer.json, for a folder that has only older files."""
        path = folder / "tokenizer.json"
        self.backend = _load_backend(path, converted)
        self.settings = read_json(folder / "special_tokens_map.json")
        self.settings |= read_json(folder / "tokenizer_config.json")
        self.named = _named_tokens(self.settings)
        self._add_listed_tokens()

        added = self.backend.get_added_tokens_decoder()
        self._added_text: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids = frozenset(
            i for i, token in added.items() if token.special and token.content not in PARSED_TAGS
        )
        self.control_ids = frozenset(i for i, token in added.items() if _is_control(token))

        decoders = _read_decoders(self.backend)
        self._byte_of = _alphabet(decoders, path)
        self.is_byte_level = self._byte_of is not None
        self.drops_first_space = _drops_first_space(decoders)
        self.token_bytes = cache(self._token_bytes)
        self._marked_backend = self.backend
        self._markable = Spellings(())

    def keep_in_text(self, tags: Iterable[str]) -> None:
        """Never leave these tokens out of decoded text."""
        self.special_ids -= set(map(self.backend.token_to_id, tags))

    def expect_marks(self, spellings: Iterable[str]) -> None:
        """Prepare to encode text in which these control tokens may be marked as text."""
        wanted = set(spellings)
        added = self.backend.get_added_tokens_decoder().items()
        controls = {token_id: token.content for token_id, token in added if token.content in wanted}
        self._marked_backend = marked_backend(self.backend, controls, self.is_byte_level)
        self._markable = Spellings(controls.values())

    @cached_property
    def longest_token(self) -> int:
        """The length, in characters, of the longest piece in the vocabulary."""
        return max(map(len, self.backend.get_vocab()))

    def named_id(self, name: str) -> int | None:
        """The id of bos_token, eos_token or the like, if the model has one."""
        return self.backend.token_to_id(self.named[name]) if name in self.named else None

    def skipped_ids(self, skip_special_tokens: bool) -> frozenset[int]:
        """The tokens to leave out of decoded text."""
        return self.special_ids if skip_special_tokens else frozenset()

    def encode(
        self, texts: Sequence[str], add_special_tokens: bool = True, marked: bool = False
    ) -> list[list[int]]:
        """The ids of each text. ``marked`` texts are as marks.py describes."""
        if marked and any(MARK in text for text in texts):
            return [self._encode_marked(text, add_special_tokens) for text in texts]
        encoded = []
        for batch in _short_batches(texts):
            encoded += _encode(self.backend, batch, add_special_tokens)
        return encoded

    def _encode_marked(self, text: str, add_special_tokens: bool) -> list[int]:
        plain = unmarked(text)
        # Some marks are only a precaution, and turn out to lie in no control token.
        if self._markable.count(plain) == self._markable.count(text):
            return _encode(self.backend, [plain], add_special_tokens)[0]
        return _encode(self._marked_backend, [text], add_special_tokens)[0]

    def all_token_bytes(self) -> Iterator[bytes]:
        """The bytes of every token, without filling the cache of `token_bytes`."""
        return map(self._token_bytes, self.backend.get_vocab().values())

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped = self.skipped_ids(skip_special_tokens)
        data = b"".join(self.token_bytes(token) for token in ids if token not in skipped)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def count_bytes(self, ids: Iterable[int]) -> int:
        """The size of the tokens' text, without making it."""
        return sum(len(self.token_bytes(token)) for token in ids)

    def _token_bytes(self, token_id: int) -> bytes:
        """The bytes of a token: none for an id that pads the model's vocabulary past ours."""
        piece: str = self.backend.id_to_token(token_id) or ""
        if self._byte_of is None:
            return _sentencepiece_bytes(piece)
        if token_id in self._added_text:  # These are not written in the byte-level alphabet.
            return self._added_text[token_id].encode()
        return b"".join(self._byte_of.get(char) or char.encode() for char in piece)

    def _add_listed_tokens(self) -> None:
        """Add the tokens that some models list only in tokenizer_config.json."""
        known = self.backend.get_added_tokens_decoder()
        listed = self.settings.get("added_tokens_decoder", {})
        for key in sorted(listed, key=int):  # Each gets the next free id.
            token_id = int(key)
            if token_id in known:
                continue
            entry = listed[key]
            content = entry["content"]
            flags = {name: entry[name] for name in ADDED_TOKEN_FLAGS if name in entry}
            self.backend.add_tokens([tokenizers.AddedToken(content, **flags)])
            if self.backend.token_to_id(content) != token_id:
                raise StartupError(
                    f"tokenizer.json and tokenizer_config.json disagree on the id of {content!r}. "
                    "Download them again."
                )


def byte_level_alphabet() -> dict[str, bytes]:
    """The byte that each character of a byte-level tokenizer's pieces stands for.

    Printable Latin-1 bytes stand for themselves, and the rest are numbered from U+0100.
    """
    alphabet = {}
    next_stand_in = 0x100
    for byte in range(256):
        char = chr(byte)
        if char == " " or not char.isprintable():
            char = chr(next_stand_in)
            next_stand_in += 1
        alphabet[char] = bytes([byte])
    return alphabet


def _sentencepiece_bytes(piece: str) -> bytes:
    if byte := BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _short_batches(texts: Sequence[str]) -> Iterator[list[str]]:
    """Group texts for the library's thread pool, where a long batch would make the next one wait.

    A long text goes alone, and so is encoded by the calling thread.
    """
    batch: list[str] = []
    characters = 0
    for text in texts:
        if batch and characters + len(text) > BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
        batch.append(text)
        characters += len(text)
    if batch:
        yield batch


def _encode(
    backend: tokenizers.Tokenizer, texts: list[str], add_special_tokens: bool
) -> list[list[int]]:
    # The batch call, unlike encode(), releases the GIL.
    encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    if add_special_tokens:
        return [_with_one_bos(encoding) for encoding in encodings]
    return [encoding.ids for encoding in encodings]


def _with_one_bos(encoding: tokenizers.Encoding) -> list[int]:
    """The ids, less the BOS that was added to a text that had one, as a rendered chat does."""
    ids: list[int] = encoding.ids
    doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]
    return ids[1:] if doubled else ids


def _load_backend(path: Path, converted: str | None) -> tokenizers.Tokenizer:
    if converted is None and not path.is_file():
        raise StartupError(
            f"{path.parent} has no tokenizer.json, no tokenizer.model, and no vocab.json with "
            "merges.txt. Name a model that has a tokenizer with the `tokenizer` option."
        )
    try:
        backend = tokenizers.Tokenizer.from_str(converted or path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"{path} cannot be read ({error}). Download it again.") from error
    # A file saved during training may carry these, and would cut or pad prompts without a word.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {}
    for name, value in settings.items():
        if name.endswith("_token") and isinstance(value, str | dict):
            named[name] = value["content"] if isinstance(value, dict) else value
    return named


def _is_control(token: tokenizers.AddedToken) -> bool:
    text = token.content
    if token.special or text in PARSED_TAGS:
        return True
    return bool(CONTROL_TOKEN.fullmatch(text)) and not MARKUP.fullmatch(text)


def _read_decoders(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The settings of the tokenizer's decoder, or of each in a sequence of them, by type."""
    outer = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    return {decoder.get("type"): decoder for decoder in outer.get("decoders", [outer])}


def _alphabet(decoders: Mapping[str, Any], path: Path) -> dict[str, bytes] | None:
    """The alphabet of a byte-level tokenizer, or None for SentencePiece. Others are refused."""
    if set(decoders) == {"ByteLevel"}:
        return byte_level_alphabet()
    if set(decoders) <= SENTENCEPIECE_DECODERS:
        return None
    raise StartupError(
        f"{path} decodes with {list(decoders)}. "
        "Only byte-level and SentencePiece tokenizers are supported."
    )


def _drops_first_space(decoders: Mapping[str, Any]) -> bool:
    if "Strip" in decoders:
        return True
    return "Metaspace" in decoders and decoders["Metaspace"].get("prepend_scheme") != "never"
