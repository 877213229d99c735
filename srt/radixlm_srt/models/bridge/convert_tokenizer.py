"""Makes a tokenizer.json of a tokenizer's older files, by transformers' rules for its class.

The frontend runs this as a program, to stay free of torch. Its last line of output is that
file's text, and on a failure its last line of errors is the cause.
"""

import sys
from pathlib import Path

import sentencepiece
import transformers

from ...checkpoint.hub import read_json


def convert(folder: Path, trust_remote_code: bool) -> str:
    transformers.logging.set_verbosity_error()
    loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise ValueError(f"a {type(loaded).__name__} has no such form")
    # A class that looks for other files than these makes an empty tokenizer, and says nothing.
    if backend.get_vocab_size() < _count_pieces(folder):
        raise ValueError(f"a {type(loaded).__name__} does not read them: check tokenizer_class")
    text: str = backend.to_str()
    return text


def _count_pieces(folder: Path) -> int:
    if (folder / "vocab.json").is_file():
        return len(read_json(folder / "vocab.json"))
    return len(sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")))


def main(folder: str, trust_remote_code: str) -> None:
    try:
        text = convert(Path(folder), trust_remote_code == "True")
    except Exception as error:  # Its loaders let many kinds through.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split())[:400])
    # On a line of its own, whatever a model's code has printed.
    sys.stdout.buffer.write(b"\n" + text.encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
