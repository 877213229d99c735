"""Chooses the source of a model's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from tqdm import tqdm

from ...common.errors import StartupError
from ..specs.model import ModelSpec
from .base import Weights
from .checkpoint import Checkpoint
from .formats import FP8_ROWS
from .random_weights import RandomWeights


@contextmanager
def open_weights(
    spec: ModelSpec,
    files: Sequence[str],
    dtype: torch.dtype,
    device: torch.device,
    quantize: bool,
    quiet: bool,
) -> Iterator[Weights]:
    """The weights in ``files``, all of which must be read by the end; with none, random ones."""
    if not files:
        scheme = FP8_ROWS if quantize else spec.quantization
        yield RandomWeights(scheme, dtype, device)
        return
    with tqdm(desc="Loading weights", unit=" tensors", leave=False, disable=quiet) as progress:
        checkpoint = Checkpoint(files, spec, quantize, dtype, device, progress)
        yield checkpoint
    unused = checkpoint.unused()
    if unused:
        raise StartupError(
            f"The checkpoint has {len(unused)} tensors that a {spec.family} model with this "
            f"config.json does not use, such as {unused[0]}. Ignoring them would change its "
            "output: check that the two belong together."
        )
