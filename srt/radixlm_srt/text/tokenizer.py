"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ..checkpoint.hub import read_json
from ..common.errors import StartupError

SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
THINKING_TAGS = ("<think>", "</think>")
PARSED_TAGS = (*THINKING_TAGS, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")
CONTROL = re.compile(r"<(?!0x..>).*>|\[/?[A-Z_]+\]")
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise StartupError(
                f"{folder} has no tokenizer.json. Name a model that has one with the `tokenizer` option, or write "
                "one with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)."
            )
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise StartupError(f"{path} cannot be read ({error}). Download it again.") from error
        # A file saved during training may carry these, and would cut or pad prompts without a word.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self.named = {  # bos_token, eos_token and the like
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self.settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._add_listed_tokens()
        added = self.backend.get_added_tokens_decoder()
        # The tags of thoughts and tool calls must reach the text, where the reply is parted at them.
        self.special_ids = frozenset(i for i, t in added.items() if t.special and t.content not in PARSED_TAGS)
        # Never part of constrained text, whether or not the model calls them special.
        self.control_ids = frozenset(i for i, t in added.items() if t.special or CONTROL.fullmatch(t.content))
        self._added = {i: token.content for i, token in added.items()}
        self._read_decoder(path)
        self.token_bytes = cache(self._token_bytes)

    def _add_listed_tokens(self) -> None:
        """Some models list added tokens only in tokenizer_config.json."""
        known = self.backend.get_added_tokens_decoder()
        for token_id, token in sorted((int(i), t) for i, t in self.settings.get("added_tokens_decoder", {}).items()):
            if token_id not in known:
                flags = {name: token[name] for name in ADDED_TOKEN_FLAGS if name in token}
                self.backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
                if self.backend.token_to_id(token["content"]) != token_id:
                    raise StartupError(
                        f"tokenizer.json and tokenizer_config.json disagree on the id of {token['content']!r}. "
                        "Download them again."
                    )

    def _read_decoder(self, path: Path) -> None:
        decoder: dict[str, Any] = json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else {}
        steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        self._byte_of = byte_level_alphabet() if set(steps) == {"ByteLevel"} else None
        if self._byte_of is None and not set(steps) <= SENTENCEPIECE_STEPS:
            raise StartupError(
                f"{path} decodes with {list(steps)}. Only byte-level and SentencePiece tokenizers are supported."
            )
        adds_space = steps.get("Metaspace", {"prepend_scheme": "never"}).get("prepend_scheme") != "never"
        # SentencePiece puts a space before a text's first word, which decoding takes away again.
        self.drops_first_space = adds_space or "Strip" in steps

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def named_id(self, name: str) -> int | None:
        return self.backend.token_to_id(self.named[name]) if name in self.named else None

    def encode(self, texts: Sequence[str], add_special_tokens: bool = True, together: bool = False) -> list[list[int]]:
        """``together`` uses a thread pool, where a long batch makes the next wait. So it is for short texts."""
        results = []
        for batch in [list(texts)] if together and texts else ([text] for text in texts):
            # The batch call, unlike encode(), releases the GIL.
            for encoding in self.backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens):
                ids = encoding.ids
                # The text began with BOS, as a rendered chat does, and the tokenizer added another.
                doubled = add_special_tokens and len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]
                results.append(ids[1:] if doubled else ids)
        return results

    def skipped_ids(self, skip_special_tokens: bool) -> frozenset[int]:
        return self.special_ids if skip_special_tokens else frozenset()

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped = self.skipped_ids(skip_special_tokens)
        text = b"".join(self.token_bytes(i) for i in ids if i not in skipped).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def _token_bytes(self, token_id: int) -> bytes:
        """Empty for the ids that pad a model's vocabulary past its tokenizer's."""
        if self._byte_of is not None and token_id in self._added:
            return self._added[token_id].encode()
        piece: str = self.backend.id_to_token(token_id) or ""
        if self._byte_of is not None:
            return b"".join(self._byte_of.get(char) or char.encode() for char in piece)
        if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()


def byte_level_alphabet() -> dict[str, bytes]:
    """Printable Latin-1 bytes stand for themselves, and the rest are numbered from U+0100."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): bytes([byte]) for byte in range(256)}
