"""Chooses the source of a model's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from tqdm import tqdm

from radixlm_kernels.choose import ADA

from ...common.config import W8A8
from ...common.errors import StartupError
from ..specs.model import ModelSpec
from .base import Asked, Weights
from .checkpoint import Checkpoint, FiniteCheckpoint
from .formats import FP8_ROWS
from .random_weights import RandomWeights


@contextmanager
def open_weights(
    spec: ModelSpec,
    files: Sequence[str],
    dtype: torch.dtype,
    device: torch.device,
    quantize: str | None,
    quiet: bool,
    fp8_kv: bool = False,
    finite: bool = False,
    allow_pickle: bool = False,
) -> Iterator[Weights]:
    """The weights in ``files``, all of which must be read by the end; with none, random ones.

    With ``finite``, a tensor that holds a NaN or an infinity is refused.
    Only files that the operator named at the start may be read with ``allow_pickle``.
    """
    asked = Asked(bool(quantize) and not spec.quantization, quantize == W8A8, fp8_kv)
    if asked.inputs and device.type == "cuda" and torch.cuda.get_device_capability(device) < ADA:
        name = torch.cuda.get_device_name(device)
        raise StartupError(f"quantize '{W8A8}' needs compute capability 8.9 or more, not a {name}.")
    if not files:
        scheme = FP8_ROWS if asked.weights else spec.quantization
        yield RandomWeights(scheme, dtype, device, asked.inputs)
        return
    with tqdm(desc="Loading weights", unit=" tensors", leave=False, disable=quiet) as progress:
        kind = FiniteCheckpoint if finite else Checkpoint
        checkpoint = kind(files, spec, asked, dtype, device, progress, allow_pickle)
        yield checkpoint
    unused = checkpoint.unused()
    if unused:
        raise StartupError(
            f"The checkpoint has {len(unused)} tensors that a {spec.family} model with this "
            f"config.json does not use, such as {unused[0]}. Ignoring them would change its "
            "output: check that the two belong together."
        )
