"""What a model's files say of its end tokens and its sampling."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import RequestError, StartupError
from ..common.params import SamplingParams
from .hub import read_json

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class ModelDefaults:
    vocab: int
    eos_ids: frozenset[int]
    sampling: dict[str, Any]


def read_defaults(folder: Path, vocab: int, tokenizer_eos: int | None) -> ModelDefaults:
    path = folder / "generation_config.json"
    generation = read_json(path)
    # Chat models often name one end token in one file and a second in another.
    eos_ids: set[int] = set()
    for ids in (generation.get("eos_token_id"), read_json(folder / "config.json").get("eos_token_id"), tokenizer_eos):
        eos_ids.update(i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int) and 0 <= i < vocab)
    sampling = NEUTRAL | {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)  # type: ignore[arg-type]
    except RequestError as error:
        raise StartupError(f"In {path}, {error}. Repair it.") from error
    return ModelDefaults(vocab, frozenset(eos_ids), sampling)
