"""Where a model's tensors come from."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, to_fp8

from ..checkpoint.config import ModelConfig
from ..checkpoint.quantization import Quantization
from ..common.errors import StartupError
from .formats import ALL, FLOATS, can_cut, check_width, read_quantized

# RoPE's frequencies, which the config gives too; and what only quantised activations or keys would need.
NOT_NEEDED = re.compile(r"\.(inv_freq|weight_shape|input_zero_point|(input|activation|q|k|v|kv)_scale)$")
FP8_ROWS = Quantization("fp8", 8, floating=True)  # what `quantize` makes


@contextmanager
def open_weights(
    shape: ModelConfig, files: Sequence[str], dtype: torch.dtype, device: torch.device, quantize: bool, quiet: bool
) -> "Iterator[Source]":
    """With no ``files``, the weights are random. Otherwise every tensor must have been read by the end."""
    if not files:
        yield RandomWeights(shape.quantization or (FP8_ROWS if quantize else None), dtype, device)
        return
    with tqdm(desc="Loading weights", unit=" tensors", leave=False, disable=quiet) as progress:
        yield (checkpoint := Checkpoint(files, shape.quantization, quantize, dtype, device, progress))
    if unused := checkpoint.unused():
        raise StartupError(
            f"The checkpoint has {len(unused)} tensors that a {shape.family} model with this config.json does not "
            f"use, such as {unused[0]}. Ignoring them would change its output: check that the two belong together."
        )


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

    def get(self, name: str, *shape: int, cut: tuple[slice, ...] = ()) -> Tensor:
        return self.read(name, FLOATS, *shape, cut=cut).to(self._dtype)

    def matrix(
        self, name: str, outputs: int, inputs: int, in_layer: bool, rows: slice = ALL, columns: slice = ALL
    ) -> Tensor | Quantized:
        module = _Module(self, name)
        if self._scheme and (quantized := read_quantized(module, self._scheme, outputs, inputs, rows, columns)):
            return quantized
        weight = self.get(f"{name}.weight", outputs, inputs, cut=(rows, columns))
        return _in_fp8(name, weight) if self._fp8 and in_layer else weight

    def can_cut(self, name: str, inputs: int, width: int) -> bool:
        scheme = FP8_ROWS if self._fp8 else self._scheme
        return not scheme or can_cut(_Module(self, name), scheme, inputs, width)

    def read(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int, cut: tuple[slice, ...] = ()) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint lacks the tensor {name}. Download it again, or check config.json.")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise StartupError(
                f"The tensor {name} is {tensor.dtype} {list(tensor.shape)}, where config.json calls for "
                f"{'unquantised floats' if dtypes is FLOATS else dtypes[0]} {list(shape)}. "
                "Check that the two belong together."
            )
        self._progress.update(name in self._unread)
        self._unread.discard(name)
        # The file is mapped, so only the cut is read. It is copied, so that nothing keeps the file open.
        return tensor[cut].to(self._device, copy=True, memory_format=torch.contiguous_format)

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

    def read(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int, cut: tuple[slice, ...] = ()) -> Tensor:
        return self._checkpoint.read(f"{self.name}.{part}", dtypes, *shape, cut=cut)


class RandomWeights:
    """For timing a model's shape. Never zeros, which a GPU multiplies faster than real data."""

    def __init__(self, scheme: Quantization | None, dtype: torch.dtype, device: torch.device) -> None:
        self._scheme, self._dtype, self._device = scheme, dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, matrix: str) -> bool:
        return False

    def get(self, name: str, *shape: int, cut: tuple[slice, ...] = ()) -> Tensor:
        tensor = torch.empty(torch.empty(shape, device="meta")[cut].shape, dtype=self._dtype, device=self._device)
        return tensor.uniform_(-1e-3, 1e-3, generator=self._generator)

    def can_cut(self, name: str, inputs: int, width: int) -> bool:
        return not self._scheme or can_cut(None, self._scheme, inputs, width)

    def matrix(
        self, name: str, outputs: int, inputs: int, in_layer: bool, rows: slice = ALL, columns: slice = ALL
    ) -> Tensor | Quantized:
        scheme, outputs, inputs = self._scheme, len(range(outputs)[rows]), len(range(inputs)[columns])
        if not in_layer or not scheme:
            return self.get(name, outputs, inputs)
        if scheme.floating:
            return _in_fp8(name, self.get(name, outputs, inputs))
        check_width(name, inputs, scheme.bits)
        group, half = scheme.group or WHOLE_ROW, 2 ** (scheme.bits - 1)
        data = torch.empty(outputs, inputs * scheme.bits // 8, dtype=torch.uint8, device=self._device)
        scales = self.get(name, outputs, -(-inputs // group)) / half
        zeros = torch.full_like(scales, half, dtype=torch.uint8)
        return Quantized(data.random_(generator=self._generator).view(torch.int32), scales, zeros, scheme.bits, group)


Source = Checkpoint | RandomWeights
