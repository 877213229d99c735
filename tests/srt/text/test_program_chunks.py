"""A program's text, tokenised in cached chunks, against the same text tokenised whole."""

import random

import pytest

from radixlm_srt.checkpoint.hub import find_folder
from radixlm_srt.text.continuation import Continuations
from radixlm_srt.text.tokenizer import Tokenizer
from tiny import REAL_MODEL, byte_level_tokenizer, sentencepiece_tokenizer, write_tokenizer

MADE_TOKENIZERS = {"bytes": byte_level_tokenizer, "sentencepiece": sentencepiece_tokenizer}
PIECES = [
    *("the", " the", " fox", " ", "  ", "\n", " 12", "3", "'s", "."),
    *("海", " é", "🦉", "<|end|>", "<|im_end|>", "x" * 90),
]


def related_texts(count):
    """Random texts, each of which goes on from a beginning of an earlier one."""
    rng = random.Random(0)
    texts = [""]
    for _ in range(count):
        base = rng.choice(texts)
        beginning = base[: rng.randint(0, len(base))]
        added = rng.choices(PIECES, k=rng.choice([1, 5, 400]))
        texts.append(beginning + "".join(added))
    return texts[1:]


@pytest.mark.parametrize("kind", ["real", "bytes", "sentencepiece"])
def test_text_in_chunks_has_the_ids_of_the_whole(tmp_path, kind):
    if kind == "real":
        folder = find_folder(REAL_MODEL, True)
    else:
        folder = write_tokenizer(tmp_path, MADE_TOKENIZERS[kind]())
    tokenizer = Tokenizer(folder)
    continuations = Continuations(tokenizer)

    for text in related_texts(150):
        for start in ("plain", "chat"):
            adds_special_tokens = start == "plain"
            (whole,) = tokenizer.encode([text], adds_special_tokens)
            assert list(continuations.encode(text, start, "")) == whole

        head_ids, rest, rest_start = continuations.split(text, "plain", "")
        (rest_ids,) = continuations.encode_each([rest + "fox"], rest_start)
        (whole,) = tokenizer.encode([text + "fox"])
        assert list(head_ids + rest_ids) == whole
    assert len(continuations._chunks) > 100

    for text in ("fox", " fox", "\n\nfox", "\x01"):
        ids = continuations.encode(text, "more", "")
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
