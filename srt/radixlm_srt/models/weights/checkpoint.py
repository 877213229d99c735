"""Reads tensors from safetensors files, and checks each against what config.json calls for."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixlm_kernels.linear.quantized import Quantized

from ...checkpoint.quantization import Quantization
from ...common.errors import StartupError
from .base import Cut
from .formats import FLOATS, FP8_ROWS, Dtypes, StoredMatrix, cuts_evenly, round_to_fp8

# RoPE's frequencies, which the config gives too, and what only quantised activations or keys need.
NOT_NEEDED = re.compile(
    r"\.(inv_freq|weight_shape|input_zero_point|(input|activation|q|k|v|kv)_scale)$"
)
WEIGHT_SUFFIXES = ("weight", "qweight", "weight_packed")


class Checkpoint:
    """The `Weights` in a model's files."""

    def __init__(
        self,
        files: Sequence[str],
        scheme: Quantization | None,
        quantize: bool,
        dtype: torch.dtype,
        device: torch.device,
        progress: "tqdm[Any]",
    ) -> None:
        self.device = device
        self._scheme = scheme
        self._quantize = quantize
        self._dtype = dtype
        self._progress = progress
        self._file_of: dict[str, Any] = {}  # by a tensor's name
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged ({error}). Download it again.") from error
            self._file_of.update(dict.fromkeys(file.keys(), file))
        self._unread = set(self._file_of)
        progress.reset(total=len(self._file_of))

    def has(self, matrix: str) -> bool:
        return any(f"{matrix}.{suffix}" in self._file_of for suffix in WEIGHT_SUFFIXES)

    def tensor(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        return self.read(name, FLOATS, shape, cut).to(self._dtype)

    def matrix(
        self, name: str, shape: tuple[int, int], cut: Cut, in_layer: bool
    ) -> Tensor | Quantized:
        if self._scheme:
            stored = StoredMatrix(self, name, self._scheme)
            if stored.is_quantized:  # A checkpoint may leave some matrices in 16 bits.
                return stored.load(shape, cut)
        weight = self.tensor(f"{name}.weight", shape, cut)
        if self._quantize and in_layer:
            return round_to_fp8(name, weight)
        return weight

    def can_cut(self, name: str, inputs: int, width: int) -> bool:
        scheme = FP8_ROWS if self._quantize else self._scheme
        if scheme is None:
            return True
        if not cuts_evenly(scheme, inputs, width):
            return False
        return StoredMatrix(self, name, scheme).column_order(inputs) is None

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name not in self._file_of:
            return None
        return tuple(self._file_of[name].get_slice(name).get_shape())

    def read(
        self, name: str, dtypes: Dtypes, shape: tuple[int, ...], cut: tuple[slice, ...] = ()
    ) -> Tensor:
        """A cut of a tensor, on the device. The whole must have this shape and such a dtype."""
        if name not in self._file_of:
            raise StartupError(
                f"The checkpoint lacks the tensor {name}. Download it again, or check config.json."
            )
        tensor: Tensor = self._file_of[name].get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            expected = "unquantised floats" if dtypes is FLOATS else dtypes[0]
            raise StartupError(
                f"The tensor {name} is {tensor.dtype} {list(tensor.shape)}, where config.json "
                f"calls for {expected} {list(shape)}. Check that the two belong together."
            )
        if name in self._unread:
            self._unread.remove(name)
            self._progress.update()
        # The file is mapped, so only the cut is read. The copy lets the file close.
        return tensor[tuple(cut)].to(self.device, copy=True, memory_format=torch.contiguous_format)

    def unused(self) -> list[str]:
        """The tensors that were not read, and that could change the model's output."""
        needed = [name for name in self._unread if not NOT_NEEDED.search(name)]
        return sorted(name for name in needed if not self._is_zero_offset(name))

    def _is_zero_offset(self, name: str) -> bool:
        """GPTQ gives every matrix a bias, and a symmetric scheme may store its zero points."""
        if not name.endswith((".bias", "_zero_point")):
            return False
        return not self._file_of[name].get_tensor(name).float().any()
