"""An engine's settings. The frontend and the core read the same frozen object."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from .errors import StartupError
from .fields import check_fields

DTYPES = ("auto", "bfloat16", "float16", "float32")
W8A8 = "fp8-w8a8"  # as `quantize`: the layers' inputs are in FP8, as their weights are
LONGEST_DRAFT = 64
HIGHEST_LORA_RANK = 1024
LONGEST_ADAPTER_NAME = 256
GPU_MEMORY_FRACTION = 0.95
CPU_MEMORY_FRACTION = 0.3  # Its memory is shared with everything else that the user runs.


@dataclass(frozen=True)
class MustBe:
    """A check of one setting: what it must be in words, and the test of that."""

    wanted: str
    holds: Callable[[Any], bool]

    def __call__(self, value: object, name: str) -> object:
        if not self.holds(value):
            raise StartupError(f"{name} must be {self.wanted}, not {value!r}")
        return value


def _one_of(*values: str | None) -> MustBe:
    spellings = [repr(value) for value in values]
    wanted = " or ".join(spellings) if len(values) == 2 else f"one of {', '.join(spellings)}"
    return MustBe(wanted, lambda value: value in values)


# Types are compared exactly, so that True is no number.
STRING = MustBe("a string", lambda value: type(value) is str)
NOT_EMPTY = MustBe("a string that is not empty", bool)
BOOLEAN = MustBe("True or False", lambda value: type(value) is bool)
POSITIVE = MustBe("a positive integer", lambda value: type(value) is int and value >= 1)
SIZE = MustBe(
    "a positive integer under 2**31",
    lambda value: type(value) is int and 1 <= value < 2**31,
)
DRAFT_LENGTH = MustBe(
    f"an integer from 0 to {LONGEST_DRAFT}",
    lambda value: type(value) is int and 0 <= value <= LONGEST_DRAFT,
)
FRACTION = MustBe(
    "a float over 0 and at most 1",
    lambda value: type(value) in (int, float) and 0 < value <= 1,
)
SECONDS = MustBe(
    "a number from 0 to 2**31",
    lambda value: type(value) in (int, float) and 0 <= value < 2**31,
)
DEVICE = MustBe(
    "'auto', 'cpu', 'cuda' or 'cuda:N'",
    lambda value: re.fullmatch(r"auto|cpu|cuda(:\d+)?", value) is not None,
)
LORA_RANK = MustBe(
    f"an integer from 1 to {HIGHEST_LORA_RANK}",
    lambda value: type(value) is int and 1 <= value <= HIGHEST_LORA_RANK,
)
ADAPTER_NAME = MustBe(
    f"1 to {LONGEST_ADAPTER_NAME} printable characters, other than 'default'",
    lambda value: (
        type(value) is str
        and 0 < len(value) <= LONGEST_ADAPTER_NAME
        and value.isprintable()
        and value != "default"  # In a request, that names the base model.
    ),
)


def _check_adapters(value: object, name: str) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise StartupError(f"{name} must map names to folders or Hub names, not be {value!r}")
    sources = {}
    for adapter, source in value.items():
        ADAPTER_NAME(adapter, f"Each name in {name}")
        if not isinstance(source, str | os.PathLike) or not source:
            raise StartupError(f"{name}[{adapter!r}] must be a folder or a Hub name")
        sources[adapter] = os.fspath(source)
    return sources


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """An engine's options, as docs/engine.md describes them.

    None means that the value is chosen from the device and the model.
    """

    model: Annotated[str, STRING]
    revision: Annotated[str | None, STRING, NOT_EMPTY] = None
    tokenizer: Annotated[str | None, STRING] = None
    chat_template: Annotated[str | None, STRING] = None
    reply_format: Annotated[str | None, STRING] = None
    device: Annotated[str, STRING, DEVICE] = "auto"
    tp: Annotated[int, POSITIVE] = 1
    dtype: Annotated[str, STRING, _one_of(*DTYPES)] = "auto"
    quantize: Annotated[str | None, _one_of("fp8", W8A8, None)] = None
    kv_dtype: Annotated[str, _one_of("auto", "fp8")] = "auto"
    kv_tokens: Annotated[int | None, SIZE] = None
    host_kv_tokens: Annotated[int | None, SIZE] = None
    window_tokens: Annotated[int | None, SIZE] = None
    state_slots: Annotated[int | None, SIZE] = None
    context_length: Annotated[int | None, SIZE] = None
    memory_fraction: Annotated[float | None, FRACTION] = None
    max_running: Annotated[int | None, SIZE] = None
    step_tokens: Annotated[int | None, SIZE] = None
    lease_seconds: Annotated[float, SECONDS] = 300
    speculate: Annotated[int, DRAFT_LENGTH] = 0
    images: Annotated[bool, BOOLEAN] = True
    image_hosts: Annotated[str | None, STRING] = None
    lora: Annotated[dict[str, str] | None, _check_adapters] = None
    max_loras: Annotated[int | None, SIZE] = None
    max_lora_rank: Annotated[int | None, LORA_RANK] = None
    trust_remote_code: Annotated[bool, BOOLEAN] = False
    trust_messages: Annotated[bool, BOOLEAN] = False
    random_weights: Annotated[bool, BOOLEAN] = False
    overlap: Annotated[bool, BOOLEAN] = True
    prefix_cache: Annotated[bool, BOOLEAN] = True
    cuda_graphs: Annotated[bool, BOOLEAN] = True
    tree_attention: Annotated[bool, BOOLEAN] = True
    fused_linear: Annotated[bool, BOOLEAN] = True
    jump_forward: Annotated[bool, BOOLEAN] = True
    background_compile: Annotated[bool, BOOLEAN] = True
    quiet: Annotated[bool, BOOLEAN] = False

    def __post_init__(self) -> None:
        check_fields(self, EngineConfig)
        if self.host_kv_tokens and not self.prefix_cache:
            raise StartupError("host_kv_tokens is a part of the prefix cache, which is turned off")
