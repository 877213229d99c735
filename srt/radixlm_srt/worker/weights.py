"""Where a model's tensors come from."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixlm_kernels.choose import Kernels
from radixlm_kernels.quantized import WHOLE_ROW, Quantized, to_fp8

from ..config import EngineConfig
from ..errors import StartupError
from ..model_config import ModelConfig
from ..models.llama import Llama
from ..quantization import Quantization
from .formats import FLOATS, check_width, read_quantized

# RoPE's frequencies, which the config gives too; and what only quantised activations or keys would need.
NOT_NEEDED = re.compile(r"\.(inv_freq|weight_shape|input_zero_point|(input|activation|q|k|v|kv)_scale)$")


def load_llama(
    shape: ModelConfig,
    files: Sequence[str],
    kernels: Kernels,
    context_length: int,
    dtype: torch.dtype,
    device: torch.device,
    config: EngineConfig,
) -> Llama:
    """With no ``files``, the weights are random."""
    fp8 = config.quantize == "fp8"
    if not files:
        return Llama(shape, kernels, RandomWeights(shape.quantization, fp8, dtype, device), context_length)
    with tqdm(desc="Loading weights", unit=" tensors", leave=False, disable=config.quiet) as progress:
        checkpoint = Checkpoint(files, shape.quantization, fp8, dtype, device, progress)
        model = Llama(shape, kernels, checkpoint, context_length)
    if unused := checkpoint.unused():
        raise StartupError(
            f"The checkpoint has {len(unused)} tensors that a {shape.family} model with this config.json does not "
            f"use, such as {unused[0]}. Ignoring them would change its output: check that the two belong together."
        )
    return model


def _in_fp8(name: str, weight: Tensor) -> Quantized:
    check_width(name, weight.shape[1], 8)
    return to_fp8(weight)


class Checkpoint:
    def __init__(
        self,
        files: Sequence[str],
        scheme: Quantization | None,
        fp8: bool,
        dtype: torch.dtype,
        device: torch.device,
        progress: "tqdm[Any]",
    ) -> None:
        self._scheme, self._fp8, self._dtype, self._device, self._progress = scheme, fp8, dtype, device, progress
        self._files = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged ({error}). Download it again.") from error
            self._files.update(dict.fromkeys(file.keys(), file))
        self._unread = set(self._files)
        progress.reset(total=len(self._files))

    def has(self, matrix: str) -> bool:
        return any(f"{matrix}.{part}" in self._files for part in ("weight", "qweight", "weight_packed"))

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._files[name].get_slice(name).get_shape()) if name in self._files else None

    def get(self, name: str, *shape: int) -> Tensor:
        return self.read(name, FLOATS, *shape).to(self._dtype)

    def matrix(self, name: str, outputs: int, inputs: int, in_layer: bool) -> Tensor | Quantized:
        if self._scheme and (quantized := read_quantized(_Module(self, name), self._scheme, outputs, inputs)):
            return quantized
        weight = self.get(f"{name}.weight", outputs, inputs)
        return _in_fp8(name, weight) if self._fp8 and in_layer else weight

    def read(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint lacks the tensor {name}. Download it again, or check config.json.")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise StartupError(
                f"The tensor {name} is {tensor.dtype} {list(tensor.shape)}, where config.json calls for "
                f"{'unquantised floats' if dtypes is FLOATS else dtypes[0]} {list(shape)}. "
                "Check that the two belong together."
            )
        self._unread.discard(name)
        self._progress.update()
        return tensor.to(self._device, copy=True)  # A copy, so that nothing keeps the file mapped.

    def unused(self) -> list[str]:
        def is_zero(name: str) -> bool:
            """GPTQ gives every matrix a bias, and a symmetric scheme may store its zero points."""
            return name.endswith((".bias", "_zero_point")) and not self._files[name].get_tensor(name).float().any()

        return sorted(name for name in self._unread if not NOT_NEEDED.search(name) and not is_zero(name))


class _Module:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self.name = checkpoint, name

    def shape(self, part: str) -> tuple[int, ...] | None:
        return self._checkpoint.shape(f"{self.name}.{part}")

    def read(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        return self._checkpoint.read(f"{self.name}.{part}", dtypes, *shape)


class RandomWeights:
    """For timing a model's shape. Never zeros, which a GPU multiplies faster than real data."""

    def __init__(self, scheme: Quantization | None, fp8: bool, dtype: torch.dtype, device: torch.device) -> None:
        self._scheme, self._fp8, self._dtype, self._device = scheme, fp8, dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, matrix: str) -> bool:
        return False

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        return tensor.uniform_(-1e-3, 1e-3, generator=self._generator)

    def matrix(self, name: str, outputs: int, inputs: int, in_layer: bool) -> Tensor | Quantized:
        scheme = self._scheme
        if not in_layer or not (scheme or self._fp8):
            return self.get(name, outputs, inputs)
        if not scheme or scheme.floating:
            return _in_fp8(name, self.get(name, outputs, inputs))
        check_width(name, inputs, scheme.bits)
        group, half = scheme.group or WHOLE_ROW, 2 ** (scheme.bits - 1)
        data = torch.empty(outputs, inputs * scheme.bits // 8, dtype=torch.uint8, device=self._device)
        scales = self.get(name, outputs, -(-inputs // group)) / half
        zeros = torch.full_like(scales, half, dtype=torch.uint8)
        return Quantized(data.random_(generator=self._generator).view(torch.int32), scales, zeros, scheme.bits, group)
