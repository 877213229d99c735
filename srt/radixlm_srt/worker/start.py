"""The first message that a worker process gets."""

import msgspec

from ..common.config import EngineConfig
from ..models.adapters.spec import AdapterRoom, AdapterSpec
from ..models.specs.model import ModelSpec


class Start(msgspec.Struct):
    config: EngineConfig
    model: ModelSpec
    folder: str
    weights: list[str]  # the checkpoint's files, or none for random weights
    tokenizer_folder: str
    eos_ids: frozenset[int]
    converted_tokenizer: str | None = None  # the text of tokenizer.json, if its folder has none
    adapters: dict[str, AdapterSpec] = {}  # by name
    adapter_room: AdapterRoom | None = None
    is_updated: bool = False  # The files are those of an update, and not the folder's.
    tower_weights: list[str] = []  # the vision tower's files, if they may not be among `weights`
    rank: int = 0
    rendezvous: str = ""  # a folder in which the ranks find one another, until they are ready
