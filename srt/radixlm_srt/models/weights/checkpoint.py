"""Reads tensors from a model's files, and checks each against what config.json calls for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixlm_kernels.experts.interface import Expert
from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, Rounding

from ...checkpoint.hub import is_pickled
from ...common.errors import StartupError
from ..specs.experts import ExpertsSpec
from ..specs.model import DecoderSpec, ModelSpec
from .base import Asked, Cut
from .experts import StackedExpert, read_single
from .formats import FLOATS, FP8_ROWS, Dtypes, StoredMatrix, cuts_evenly, round_to_fp8
from .pickled import PickledFile
from .scales import read_input_scale, read_kv_scales

# RoPE's frequencies, which the config gives too, and what only quantised activations or keys need.
NOT_NEEDED = re.compile(
    r"\.(inv_freq|weight_shape|input_zero_point|(q|k|v|kv)_scale)$"
    r"|[._](input|input_global|activation)_scale$"
)
WEIGHT_SUFFIXES = ("weight", "qweight", "weight_packed")


class Checkpoint:
    """The `Weights` in a model's files."""

    _IF_LACKING = "Download it again, or check config.json."

    def __init__(
        self,
        files: Sequence[str],
        spec: ModelSpec,
        asked: Asked,
        dtype: torch.dtype,
        device: torch.device,
        progress: "tqdm[Any]",
        allow_pickle: bool = False,
    ) -> None:
        assert spec.decoder is not None
        self.device = device
        self.scheme = spec.quantization
        self._asked = asked
        self.dtype = dtype
        self._progress = progress
        # By the blocks' name for a tensor: its file, and its name there.
        self._stored: dict[str, tuple[Any, str]] = {}
        for path in files:
            file = PickledFile(path) if allow_pickle and is_pickled(path) else _open_safely(path)
            for name, stored_name in _needed_names(file.keys(), spec.decoder):
                self._stored[name] = (file, stored_name)
        self._unread = set(self._stored)
        progress.reset(total=len(self._stored))

    def has(self, matrix: str) -> bool:
        return any(f"{matrix}.{suffix}" in self._stored for suffix in WEIGHT_SUFFIXES)

    def tensor(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        return self.read(name, FLOATS, shape, cut).to(self.dtype)

    def exact(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        return self.read(name, FLOATS, shape, cut).float()

    def matrix(
        self, name: str, shape: tuple[int, int], cut: Cut, in_layer: bool
    ) -> Tensor | Quantized:
        if self.scheme:
            stored = StoredMatrix(self, name, self.scheme)
            if stored.is_quantized:  # A checkpoint may leave some matrices in 16 bits.
                return stored.load(shape, cut)
        weight = self.tensor(f"{name}.weight", shape, cut)
        return self.as_asked(name, weight) if in_layer else weight

    def as_asked(self, name: str, weight: Tensor) -> Tensor | Quantized:
        """A layer's 16-bit matrix, rounded if `quantize` asks for that."""
        return round_to_fp8(name, weight) if self._asked.weights else weight

    def rounding(self, matrix: str) -> Rounding | None:
        if not self._asked.inputs:
            return None
        scheme = self.scheme or FP8_ROWS
        if scheme.fixed_input_scales:
            return Rounding(scale=read_input_scale(self, matrix))
        return Rounding(group=scheme.input_group or WHOLE_ROW)

    def kv_scales(self, attention: str, heads: int) -> Tensor | None:
        if not self._asked.kv or (self.scheme and not self.scheme.kv_scales_suit_fp8):
            return None
        return read_kv_scales(self, attention, heads)

    def expert(self, name: str, spec: ExpertsSpec, index: int, units: slice) -> Expert:
        if self.has(f"{name}.0.gate_proj"):
            return read_single(self, f"{name}.{index}", spec, units)
        return StackedExpert(self, spec, index).load(name, units)

    def can_cut(self, name: str, inputs: int, width: int) -> bool:
        scheme = FP8_ROWS if self._asked.weights else self.scheme
        if scheme is None or scheme.only_experts:
            return True
        if not cuts_evenly(scheme, inputs, width):
            return False
        return StoredMatrix(self, name, scheme).column_order(inputs) is None

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name not in self._stored:
            return None
        file, stored_name = self._stored[name]
        if isinstance(file, PickledFile):
            return tuple(file.get_tensor(stored_name).shape)
        return tuple(file.get_slice(stored_name).get_shape())

    def read(
        self, name: str, dtypes: Dtypes, shape: tuple[int, ...], cut: tuple[slice, ...] = ()
    ) -> Tensor:
        """A cut of a tensor, on the device. The whole must have this shape and such a dtype."""
        if name not in self._stored:
            raise StartupError(f"The checkpoint lacks the tensor {name}. {self._IF_LACKING}")
        tensor = self._mapped(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            _, stored_name = self._stored[name]
            expected = "unquantised floats" if dtypes is FLOATS else dtypes[0]
            raise StartupError(
                f"The tensor {stored_name} is {tensor.dtype} {list(tensor.shape)}, where "
                f"config.json calls for {expected} {list(shape)}. "
                "Check that the two belong together."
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
        return not self._mapped(name).float().any()

    def _mapped(self, name: str) -> Tensor:
        file, stored_name = self._stored[name]
        tensor: Tensor = file.get_tensor(stored_name)
        return tensor


def _open_safely(path: str) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged ({error}). Download it again.") from error


class FiniteCheckpoint(Checkpoint):
    """Refuses the weights of a run that has diverged, and those that the dtype cannot hold."""

    _IF_LACKING = "Give every tensor under its name in the model's files, or set partial."

    def tensor(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...] = ()) -> Tensor:
        return check_finite(name, super().read(name, FLOATS, shape, cut).to(self.dtype))

    def read(
        self, name: str, dtypes: Dtypes, shape: tuple[int, ...], cut: tuple[slice, ...] = ()
    ) -> Tensor:
        return check_finite(name, super().read(name, dtypes, shape, cut))


def check_finite(name: str, tensor: Tensor) -> Tensor:
    """Floats of one byte pass unread. A fault in them shows in their scales."""
    if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
        extremes = torch.stack(tensor.aminmax())  # A NaN reaches both, and nothing large is made.
        if not extremes.isfinite().all():
            raise StartupError(f"The tensor {name} is not finite in {tensor.dtype}.")
    return tensor


def _needed_names(stored_names: list[str], decoder: DecoderSpec) -> Iterator[tuple[str, str]]:
    """Each tensor that text may need: the blocks' name for it, and the file's."""
    for stored_name in stored_names:
        name = decoder.renamed(stored_name)
        if not any(re.search(pattern, name) for pattern in decoder.ignored):
            yield name, stored_name
