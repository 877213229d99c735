"""A second view of a model's tokenizer, for marked text (marks.py). It shares the vocabulary."""

from collections.abc import Mapping

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from .marks import MARK

SEAM = "\ufdd0"  # Unicode sets this aside for a program's own use.


def marked_backend(
    backend: tokenizers.Tokenizer, controls: Mapping[int, str], byte_level: bool
) -> tokenizers.Tokenizer:
    """A tokenizer that looks for control tokens, then drops the marks, then goes on as usual."""
    view = _view(backend, controls, mark_becomes="")
    if not _makes_control_of_text(view, controls):
        return view

    # Its model has the tokens as ordinary pieces too, as Unigram does. So a word ends at a mark.
    view = _view(backend, controls, mark_becomes=SEAM)
    steps = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    # Before bytes are respelled, but after SentencePiece has put a space before each part.
    steps.insert(0 if byte_level else len(steps), pre_tokenizers.Split(SEAM, "removed"))
    view.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return view


def _view(
    backend: tokenizers.Tokenizer, controls: Mapping[int, str], mark_becomes: str
) -> tokenizers.Tokenizer:
    view = tokenizers.Tokenizer(backend.model)
    steps = [] if backend.normalizer is None else [backend.normalizer]
    view.normalizer = normalizers.Sequence([normalizers.Replace(MARK, mark_becomes), *steps])
    if backend.pre_tokenizer is not None:
        view.pre_tokenizer = backend.pre_tokenizer
    if backend.post_processor is not None:
        view.post_processor = backend.post_processor

    added = []
    # In the order of their ids, since each gets the next free one.
    for token_id, token in sorted(backend.get_added_tokens_decoder().items()):
        copy = tokenizers.AddedToken(
            token.content,
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            special=token.special,
            # A normalised token is looked for when the marks have gone.
            normalized=token.normalized and token_id not in controls,
        )
        added.append(copy)
    view.add_tokens(added)
    return view


def _makes_control_of_text(view: tokenizers.Tokenizer, controls: Mapping[int, str]) -> bool:
    for token_id, text in controls.items():
        marked = text[0] + MARK + text[1:]
        if token_id in view.encode(f"{marked}\n{marked}", add_special_tokens=False).ids:
            return True
    return False
