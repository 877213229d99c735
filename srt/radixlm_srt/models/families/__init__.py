"""The families that our own decoder runs, by config.json's `model_type`.

A family is a subclass of `Family`. Its fields are the settings that it reads, with the defaults
that transformers assumes, and `layer` names its blocks.
"""

from .base import Family
from .llama import Llama
from .mistral import Mistral
from .qwen2 import Qwen2
from .qwen3 import Qwen3

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
