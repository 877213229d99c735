"""The first message that a worker process gets."""

import msgspec

from ..checkpoint.config import ModelConfig
from ..common.config import EngineConfig


class Start(msgspec.Struct):
    config: EngineConfig
    model: ModelConfig
    folder: str
    weights: list[str]
    tokenizer_folder: str
    eos_ids: frozenset[int]
    rank: int = 0
    rendezvous: str = ""  # a folder in which the ranks find one another, which lasts until they are ready
