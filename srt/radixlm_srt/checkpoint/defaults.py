"""What a model's files say of its end tokens and its sampling."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import RequestError, StartupError
from ..common.params import SamplingParams
from .hub import read_json

# The sampling fields that a model may set, with the values that leave its distribution as it is.
NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
# The same for those that transformers' generate() would apply, and that requests do not take.
NOT_APPLIED: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "presence_penalty": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}

logger = logging.getLogger("radixlm")


@dataclass(frozen=True)
class ModelDefaults:
    """What a request takes from the model."""

    vocab: int
    eos_ids: frozenset[int]
    sampling: dict[str, Any]  # a value for each field in NEUTRAL


def read_defaults(folder: Path, vocab: int, tokenizer_eos: int | None) -> ModelDefaults:
    path = folder / "generation_config.json"
    generation = read_json(path)
    config = read_json(folder / "config.json")

    # Chat models often name one end token in one file and a second in another.
    eos_ids = set(_valid_ids(tokenizer_eos, vocab))
    for settings in (generation, config, config.get("text_config") or {}):
        eos_ids.update(_valid_ids(settings.get("eos_token_id"), vocab))

    for name, neutral in NOT_APPLIED.items():
        if generation.get(name) not in (None, neutral):
            logger.warning("%s sets %s, which radixlm does not apply", path, name)

    sampling = _sampling(generation)
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise StartupError(f"In {path}, {error}. Repair it.") from error
    return ModelDefaults(vocab, frozenset(eos_ids), sampling)


def _valid_ids(named: object, vocab: int) -> list[int]:
    """The token ids in a value that may hold one, a list of them, or none."""
    tokens = named if isinstance(named, list) else [named]
    return [token for token in tokens if isinstance(token, int) and 0 <= token < vocab]


def _sampling(generation: dict[str, Any]) -> dict[str, Any]:
    given = {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        given["temperature"] = 0.0
    return NEUTRAL | given
