"""Where a model's tensors come from."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixlm_kernels.choose import Kernels

from ..errors import StartupError
from ..model_config import ModelConfig
from ..models.llama import Llama

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def load_model(
    config: ModelConfig, files: Sequence[str], kernels: Kernels, dtype: torch.dtype, device: torch.device, quiet: bool
) -> Llama:
    """With no ``files``, the weights are random."""
    if not files:
        return Llama(config, kernels, RandomWeights(dtype, device))
    with tqdm(desc="Loading weights", unit=" tensors", leave=False, disable=quiet) as progress:
        checkpoint = Checkpoint(files, dtype, device, progress)
        model = Llama(config, kernels, checkpoint)
    # Old checkpoints store RoPE's frequencies, which the config gives too.
    if unused := sorted(name for name in checkpoint.unread if not name.endswith("rotary_emb.inv_freq")):
        raise StartupError(
            f"The checkpoint has {len(unused)} tensors that a {config.family} model with this config.json does not "
            f"use, such as {unused[0]}. Ignoring them would change its output: check that the two belong together."
        )
    return model


class Checkpoint:
    def __init__(self, files: Sequence[str], dtype: torch.dtype, device: torch.device, progress: "tqdm[Any]") -> None:
        self._dtype, self._device, self._progress = dtype, device, progress
        self._files = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged ({error}). Download it again.") from error
            self._files.update(dict.fromkeys(file.keys(), file))
        self.unread = set(self._files)
        progress.reset(total=len(self._files))

    def has(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint lacks the tensor {name}. Download it again, or check config.json.")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in FLOATS:
            raise StartupError(
                f"The tensor {name} is {tensor.dtype} {list(tensor.shape)}, where config.json calls for "
                f"unquantised floats {list(shape)}. Check that the two belong together."
            )
        self.unread.discard(name)
        self._progress.update()
        # A copy, so that nothing keeps the file mapped.
        return tensor.to(self._device, self._dtype, copy=True)


class RandomWeights:
    """For timing a model's shape. Never zeros, which a GPU multiplies faster than real data."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, name: str) -> bool:
        return False

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        return tensor.uniform_(-1e-3, 1e-3, generator=self._generator)
