"""The families that our own decoder runs, by config.json's `model_type`.

A family is a subclass of `Family`. Its fields are the settings that it reads, with the defaults
that transformers assumes, and `layer` names its blocks.
"""

from .base import Family
from .gemma3 import Gemma3
from .gemma4 import Gemma4, Gemma4Unified
from .gpt_oss import GptOss
from .llama import Llama
from .mistral import Mistral
from .mixtral import Mixtral
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .qwen3_5 import Qwen35, Qwen35Moe
from .qwen3_moe import Qwen3Moe
from .qwen3_next import Qwen3Next
from .smolvlm import SmolVlm

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "mixtral": Mixtral,
    "gpt_oss": GptOss,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm,
}
