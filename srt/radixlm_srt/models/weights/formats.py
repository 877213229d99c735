"""Reads one matrix from each quantised format's tensors, into the kernels' one layout."""

from math import gcd
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from radixlm_kernels.arrays import ceil_div
from radixlm_kernels.linear.quantized import (
    WHOLE_ROW,
    Quantized,
    nibbles,
    pack,
    to_fp8,
    unit_columns,
)

from ...checkpoint.quantization import NVFP4_GROUP, Quantization
from ...common.errors import StartupError
from .base import ALL, Cut

Dtypes = tuple[torch.dtype, ...]
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FLOAT8 = (torch.float8_e4m3fn,)
BYTES = (torch.uint8,)
WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)
AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # which of a word's fields holds each of its eight outputs
ONE_SCALE = ((), (1,), (1, 1))  # the shapes of a scale for a whole matrix
FP8_ROWS = Quantization("fp8", 8, floating=True)  # what `quantize` makes


class Tensors(Protocol):
    """A checkpoint's tensors by name."""

    def shape(self, name: str) -> tuple[int, ...] | None: ...

    def read(
        self, name: str, dtypes: Dtypes, shape: tuple[int, ...], cut: tuple[slice, ...] = ()
    ) -> Tensor: ...


class Unpacked(NamedTuple):
    """A matrix with a byte for each weight. Each tensor has a row for each output."""

    fields: Tensor  # only the cut that was asked for
    scales: Tensor  # whole, with a column for each group
    zeros: Tensor | None  # likewise; None for floats
    factor: Tensor | None = None  # one float32, which multiplies all of a matrix of float4s


class StoredMatrix:
    """The tensors under one matrix's name."""

    def __init__(self, tensors: Tensors, name: str, scheme: Quantization) -> None:
        self._tensors = tensors
        self._name = name
        self._scheme = scheme
        self._is_gptq_like = scheme.method in ("gptq", "awq")

    @property
    def is_quantized(self) -> bool:
        return self._has("qweight" if self._is_gptq_like else self._scale_suffix())

    def load(self, shape: tuple[int, int], cut: Cut) -> Quantized:
        """A cut of the matrix. With an order, the columns are cut once they are in that order."""
        outputs, inputs = shape
        bits = self._scheme.bits
        group = _group_size(self._scheme, inputs)
        read = self._read_gptq_like if self._is_gptq_like else self._read_scaled
        if self._scheme.is_fp4:
            read = self._read_float4s
        order = self.column_order(inputs)
        stored_cut = cut if order is None else Cut(rows=cut.rows)
        fields, scales, zeros, factor = read(outputs, inputs, ceil_div(inputs, group), stored_cut)
        if order is not None:
            order = order[cut.columns]
            fields = fields[:, order]
        check_width(self._name, fields.shape[1], bits)

        first, last, _ = cut.columns.indices(inputs)
        own_group = _group_within(group, first, last, inputs)
        groups = torch.arange(first, last, own_group, device=scales.device) // group
        scales = scales[cut.rows].index_select(1, groups)
        if zeros is not None:
            zeros = zeros[cut.rows].index_select(1, groups)
        factors = None if factor is None else factor.repeat(len(fields))
        return Quantized(pack(fields, bits), scales, zeros, bits, own_group, order, factors)

    def column_order(self, inputs: int) -> Tensor | None:
        """The order that brings each group's columns together, where act-order scattered them."""
        suffix = "g_idx" if self._has("g_idx") else "weight_g_idx"
        if not self._has(suffix):
            return None
        labels = self._read(suffix, INDICES, (inputs,)).long()
        if (labels == -1).all():  # compressed-tensors' mark for no order
            return None
        group = _group_size(self._scheme, inputs)
        in_order = torch.arange(inputs, device=labels.device) // group
        if torch.equal(labels, in_order):
            return None
        ranked, order = labels.sort(stable=True)
        if not torch.equal(ranked, in_order):
            raise StartupError(
                f"The groups of {self._name} do not each have {group} inputs, "
                "as config.json says they do."
            )
        return order

    def _read_gptq_like(self, outputs: int, inputs: int, groups: int, cut: Cut) -> Unpacked:
        """GPTQ and AWQ store each tensor transposed. GPTQ packs along inputs, AWQ along outputs."""
        scheme = self._scheme
        packed_dim = 1 if scheme.method == "awq" else 0
        transposed = (cut.columns, cut.rows)
        fields = self._unpack("qweight", (inputs, outputs), packed_dim, transposed)
        scales = self._read("scales", FLOATS, (groups, outputs))
        # The offset was taken from a whole word's fields at once, so a zero point of 0 has
        # borrowed from the next. It is given back in the same way.
        one_in_each_field = (2**32 - 1) // (2**scheme.bits - 1)
        offset = one_in_each_field * scheme.zero_offset
        zeros = self._unpack("qzeros", (groups, outputs), packed_dim=1, add=offset)
        return Unpacked(fields.T, scales.T, zeros.T)

    def _read_scaled(self, outputs: int, inputs: int, groups: int, cut: Cut) -> Unpacked:
        """FP8 and compressed-tensors store a `weight`, packed or not, beside its scales."""
        scales = self._read_scales(outputs, groups)
        is_packed = self._has("weight_packed")
        if self._scheme.floating and not is_packed:
            floats = self._read("weight", FLOAT8, (outputs, inputs), cut)
            return Unpacked(floats.view(torch.uint8), scales, zeros=None)

        # Integers are signed, and so are zero points. Packing moved both up by half their range.
        half = 2 ** (self._scheme.bits - 1)

        def unsigned(
            suffix: str, shape: tuple[int, int], packed_dim: int, cut: tuple[slice, slice]
        ) -> Tensor:
            if is_packed:
                return self._unpack(suffix, shape, packed_dim, cut)
            signed = self._read(suffix, (torch.int8,), shape, cut)
            return signed.short().add(half).byte()

        suffix = "weight_packed" if is_packed else "weight"
        fields = unsigned(suffix, (outputs, inputs), packed_dim=1, cut=cut)
        if self._has("weight_zero_point"):
            zeros = unsigned("weight_zero_point", (outputs, groups), packed_dim=0, cut=(ALL, ALL))
            return Unpacked(fields, scales, zeros)
        if self._scheme.floating:
            return Unpacked(fields, scales, zeros=None)
        return Unpacked(fields, scales, torch.full_like(scales, half, dtype=torch.uint8))

    def _read_float4s(self, outputs: int, inputs: int, groups: int, cut: Cut) -> Unpacked:
        """NVFP4 and MXFP4 have two weights in a byte, the earlier one in its low half."""
        suffix = "weight_packed" if self._has("weight_packed") else "weight"
        first, last, _ = cut.columns.indices(inputs)
        own_bytes = (cut.rows, slice(first // 2, last // 2))
        data = self._read(suffix, BYTES, (outputs, inputs // 2), own_bytes)
        fields = nibbles(data).flatten(1)

        if self._scheme.group != NVFP4_GROUP:
            # MXFP4's scales are powers of two, stored as a bfloat16's exponent.
            exponents = self._read("weight_scale", BYTES, (outputs, groups))
            scales = (exponents.short() << 7).view(torch.bfloat16)
            return Unpacked(fields, scales, None, torch.ones(1, device=data.device))
        scales = self._read("weight_scale", FLOAT8, (outputs, groups))
        if self._scheme.method == "modelopt":
            return Unpacked(fields, scales, None, self._read_number("weight_scale_2"))
        return Unpacked(fields, scales, None, 1 / self._read_number("weight_global_scale"))

    def _read_number(self, suffix: str) -> Tensor:
        stored = self._tensors.shape(f"{self._name}.{suffix}")
        shape = stored if stored is not None and stored in ONE_SCALE else ()
        return self._read(suffix, FLOATS, shape).float().reshape(1)

    def _read_scales(self, outputs: int, groups: int) -> Tensor:
        """A scale for each row and group, from one for the matrix or one for each block of rows."""
        suffix = self._scale_suffix()
        stored = self._tensors.shape(f"{self._name}.{suffix}")
        if stored is not None and stored in ONE_SCALE:
            return self._read(suffix, FLOATS, stored).reshape(1, 1).expand(outputs, groups)
        block = self._scheme.block_rows
        scales = self._read(suffix, FLOATS, (ceil_div(outputs, block), groups))
        return scales.repeat_interleave(block, 0)[:outputs]

    def _unpack(
        self,
        suffix: str,
        shape: tuple[int, int],
        packed_dim: int,
        cut: tuple[slice, slice] = (ALL, ALL),
        add: int = 0,
    ) -> Tensor:
        """A cut of a tensor whose fields fill 32-bit words along one side, from the low bits up."""
        bits = self._scheme.bits
        per_word = 32 // bits
        start, stop, _ = cut[packed_dim].indices(shape[packed_dim])
        stored_shape = list(shape)
        stored_shape[packed_dim] = ceil_div(shape[packed_dim], per_word)
        stored_cut = list(cut)
        stored_cut[packed_dim] = slice(start // per_word, ceil_div(stop, per_word))
        words = self._read(suffix, WORDS, tuple(stored_shape), tuple(stored_cut)) + add

        data = words.movedim(packed_dim, -1).contiguous().view(torch.uint8)
        fields = nibbles(data) if bits == 4 else data
        fields = fields.reshape(len(data), -1, per_word)
        if self._scheme.method == "awq":
            fields = fields[..., AWQ_FIELDS]
        wanted = fields.flatten(1).narrow(1, start % per_word, stop - start)
        return wanted.movedim(-1, packed_dim)

    def _scale_suffix(self) -> str:
        return "weight_scale" if self._has("weight_scale") else "weight_scale_inv"

    def _has(self, suffix: str) -> bool:
        return self._tensors.shape(f"{self._name}.{suffix}") is not None

    def _read(
        self, suffix: str, dtypes: Dtypes, shape: tuple[int, ...], cut: tuple[slice, ...] = ()
    ) -> Tensor:
        return self._tensors.read(f"{self._name}.{suffix}", dtypes, shape, cut)


def round_to_fp8(name: str, weight: Tensor) -> Quantized:
    check_width(name, weight.shape[1], bits=8)
    return to_fp8(weight)


def cuts_evenly(scheme: Quantization, inputs: int, width: int) -> bool:
    """Whether runs of ``width`` columns fill whole units, and split no group unevenly."""
    if width % unit_columns(scheme.bits):
        return False
    group = _group_size(scheme, inputs)
    return width % group == 0 or group % width == 0


def check_width(name: str, inputs: int, bits: int) -> None:
    unit = unit_columns(bits)
    if inputs % unit:
        raise StartupError(
            f"{name} has {inputs} inputs. In {bits} bits that must be a multiple of {unit}."
        )


def _group_size(scheme: Quantization, inputs: int) -> int:
    return min(scheme.group or inputs, inputs)


def _group_within(group: int, first: int, last: int, inputs: int) -> int:
    """The size of a group in the columns ``first:last``: smaller if the cut parts a stored one."""
    if first // group == (last - 1) // group:
        return WHOLE_ROW
    return gcd(group, first) if last == inputs else gcd(group, first, last)
