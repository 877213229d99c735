"""Checks an adapter's files against a model, and refuses what the runtime would compute wrongly."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, deserialize

from ...checkpoint.peft import ADAPTER_WEIGHTS, read_lora_settings
from ...common.errors import StartupError
from ..specs.model import ModelSpec
from .spec import AdapterSpec, Pair, adaptable_shapes

PREFIX = "base_model.model."  # which PEFT puts before a module's name
FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
FLOATS = ("F16", "BF16", "F32", "F64")

Stored = dict[str, Any]  # a tensor's "dtype", "shape" and "data"


def read_adapter(source: str, folder: Path, model: ModelSpec) -> AdapterSpec:
    settings = read_lora_settings(folder)
    file = folder / ADAPTER_WEIGHTS
    data = read_weights_file(file)
    shapes = adaptable_shapes(model)
    pairs = {}
    for stored_name, (a, b) in _factors(data).items():
        module = stored_name.removeprefix(PREFIX)
        name = _blocks_name(module, model)
        if name not in shapes:
            if not np.frombuffer(b["data"], np.uint8).any():
                continue  # Training never reached it, as text does not reach a vision tower.
            raise StartupError(
                f"It changes {module}, which is not among the projections of this model's "
                "attention, recurrent layers and MLPs. Only those may be changed, without routers "
                "and experts. Check that it was trained on this model."
            )
        outputs, inputs = shapes[name]
        rank = settings.rank(module)
        _check_factor(f"{module}.lora_A", a, [rank, inputs])
        _check_factor(f"{module}.lora_B", b, [outputs, rank])
        pairs[name] = Pair(stored_name, rank, settings.scale(module))

    file_digest = hashlib.sha256(data).hexdigest()
    digest = hashlib.sha256(msgspec.json.encode([file_digest, pairs], order="sorted")).hexdigest()
    return AdapterSpec(source, str(file), file_digest, digest, pairs)


def read_weights_file(file: Path) -> bytes:
    """All of it at once, and not mapped: a trainer may be about to write over it."""
    if not file.is_file():
        raise StartupError(f"There is no {file.name}. Only safetensors weights are read.")
    try:
        return file.read_bytes()
    except OSError as error:
        raise StartupError(f"{file.name} cannot be read: {error.strerror}.") from None


@contextmanager
def blaming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"The adapter {name!r} cannot be loaded. {error}") from None


def _factors(data: bytes) -> dict[str, tuple[Stored, Stored]]:
    """Both factors of each module, by its stored name."""
    try:
        tensors = dict(deserialize(data))
    except SafetensorError as error:
        raise StartupError(f"{ADAPTER_WEIGHTS} is damaged ({error}).") from None
    if not tensors:
        raise StartupError(f"{ADAPTER_WEIGHTS} holds no tensors.")
    factors = {}
    for name in sorted(tensors):
        found = FACTOR.fullmatch(name)
        if not found:
            raise StartupError(
                f"It has the tensor {name}, which is not supported: only lora_A and lora_B are."
            )
        try:
            factors[found[1]] = (
                tensors[f"{found[1]}.lora_A.weight"],
                tensors[f"{found[1]}.lora_B.weight"],
            )
        except KeyError as missing:
            raise StartupError(f"It lacks the tensor {missing.args[0]}.") from None
    return factors


def _blocks_name(module: str, model: ModelSpec) -> str:
    assert model.decoder is not None
    return model.decoder.renamed(f"{module}.weight").removesuffix(".weight")


def _check_factor(name: str, factor: Stored, shape: list[int]) -> None:
    if list(factor["shape"]) != shape or factor["dtype"] not in FLOATS:
        raise StartupError(
            f"Its {name} is {factor['dtype']} {list(factor['shape'])}, where the model and the "
            f"adapter's rank call for floats {shape}. Check that it was trained on this model."
        )
