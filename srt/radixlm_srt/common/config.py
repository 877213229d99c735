"""An engine's settings. Both processes read the same frozen object."""

import re
from dataclasses import dataclass, fields

from .errors import StartupError

DTYPES = ("auto", "bfloat16", "float16", "float32")
LONGEST_DRAFT = 64
GPU_MEMORY_FRACTION = 0.95
CPU_MEMORY_FRACTION = 0.3  # Its memory is shared with everything else that the user runs.


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """docs/engine.md describes each field. None means chosen from the device and the model."""

    model: str
    tokenizer: str | None = None
    chat_template: str | None = None
    device: str = "auto"
    tp: int = 1
    dtype: str = "auto"
    quantize: str | None = None
    kv_dtype: str = "auto"
    kv_tokens: int | None = None
    context_length: int | None = None
    memory_fraction: float | None = None
    max_running: int | None = None
    step_tokens: int | None = None
    lease_seconds: float = 300
    speculate: int = 0
    trust_remote_code: bool = False
    random_weights: bool = False
    overlap: bool = True
    prefix_cache: bool = True
    cuda_graphs: bool = True
    tree_attention: bool = True
    fused_linear: bool = True
    jump_forward: bool = True
    quiet: bool = False

    def __post_init__(self) -> None:
        for name in ("model", "tokenizer", "chat_template", "device", "dtype"):
            if type(getattr(self, name)) is not str and getattr(self, name) is not getattr(EngineConfig, name, ""):
                raise StartupError(f"{name} must be a string, not {getattr(self, name)!r}")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise StartupError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {self.device!r}")
        if self.dtype not in DTYPES:
            raise StartupError(f"dtype must be one of {', '.join(map(repr, DTYPES))}, not {self.dtype!r}")
        if self.quantize not in (None, "fp8"):
            raise StartupError(f"quantize must be 'fp8' or None, not {self.quantize!r}")
        if self.kv_dtype not in ("auto", "fp8"):
            raise StartupError(f"kv_dtype must be 'auto' or 'fp8', not {self.kv_dtype!r}")
        for name in ("kv_tokens", "context_length", "max_running", "step_tokens"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 1 <= value < 2**31):
                raise StartupError(f"{name} must be a positive integer under 2**31, not {value!r}")
        if type(self.tp) is not int or self.tp < 1:
            raise StartupError(f"tp must be a positive integer, not {self.tp!r}")
        if type(self.speculate) is not int or not 0 <= self.speculate <= LONGEST_DRAFT:
            raise StartupError(f"speculate must be an integer from 0 to {LONGEST_DRAFT}, not {self.speculate!r}")
        fraction = self.memory_fraction
        if fraction is not None and not (type(fraction) in (int, float) and 0 < fraction <= 1):
            raise StartupError(f"memory_fraction must be a float over 0 and at most 1, not {fraction!r}")
        if not (type(self.lease_seconds) in (int, float) and 0 <= self.lease_seconds < 2**31):
            raise StartupError(f"lease_seconds must be a number from 0 to 2**31, not {self.lease_seconds!r}")
        for name in (field.name for field in fields(self) if field.type is bool):
            if not isinstance(getattr(self, name), bool):
                raise StartupError(f"{name} must be True or False, not {getattr(self, name)!r}")
