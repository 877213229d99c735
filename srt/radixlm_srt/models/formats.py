"""Reads one matrix from each quantised format's tensors."""

from typing import Protocol

import torch
from torch import Tensor

from radixlm_kernels.linear.quantized import WHOLE_ROW, Quantized, pack, unit_columns

from ..checkpoint.quantization import Quantization
from ..common.errors import StartupError

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
ALL = slice(0, None)
WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)
AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # which of a word's fields holds each of its eight outputs


class Module(Protocol):
    """The tensors under one matrix's name."""

    name: str

    def shape(self, part: str) -> tuple[int, ...] | None: ...

    def read(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int, cut: tuple[slice, ...] = ()) -> Tensor: ...


def read_quantized(
    module: Module, scheme: Quantization, outputs: int, inputs: int, rows: slice, columns: slice
) -> Quantized | None:
    """None for a matrix that the checkpoint left in 16 bits. ``columns`` must pass `can_cut`."""
    bits, each, group = scheme.bits, 32 // scheme.bits, min(scheme.group or inputs, inputs)
    groups, cut = -(-inputs // group), (rows, columns)

    def unpacked(part: str, dim: int, *shape: int, add: int = 0, cut: tuple[slice, ...] = (ALL, ALL)) -> Tensor:
        """A tensor of this shape, which words hold from the low bits up along ``dim``."""
        start, stop, _ = cut[dim].indices(shape[dim])
        cut = (*cut[:dim], slice(start // each, -(-stop // each)), *cut[dim + 1 :])
        words = module.read(part, WORDS, *(-(-n // each) if i == dim else n for i, n in enumerate(shape)), cut=cut)
        data = (words + add).movedim(dim, -1).contiguous().view(torch.uint8)
        fields = torch.stack([data & 15, data >> 4], -1) if bits == 4 else data
        fields = fields.reshape(len(data), -1, each)[..., AWQ_FIELDS if scheme.method == "awq" else slice(None)]
        return fields.flatten(1).narrow(1, start % each, stop - start).movedim(-1, dim)

    zeros: Tensor | None
    if scheme.method in ("gptq", "awq"):
        if module.shape("qweight") is None:
            return None
        fields = unpacked("qweight", int(scheme.method == "awq"), inputs, outputs, cut=cut[::-1]).T
        scales = module.read("scales", FLOATS, groups, outputs).T
        # The one was taken from a whole word's fields at once, so a zero point of 0 has borrowed from the next.
        ones = (2**32 - 1) // (2**bits - 1)
        zeros = unpacked("qzeros", 1, groups, outputs, add=ones * scheme.zero_offset).T
    else:
        part = "weight_scale_inv" if module.shape("weight_scale") is None else "weight_scale"
        if (stored := module.shape(part)) is None:
            return None
        block = scheme.block_rows
        if stored in ((), (1,), (1, 1)):
            scales = module.read(part, FLOATS, *stored).reshape(1, 1).expand(outputs, groups)
        else:
            scales = module.read(part, FLOATS, -(-outputs // block), groups).repeat_interleave(block, 0)[:outputs]
        # Integers here are signed, and so are zero points. Packed ones have been moved up by half their range.
        half, zero_shape = 2 ** (bits - 1), module.shape("weight_zero_point")
        zeros = None if scheme.floating else torch.full_like(scales, half, dtype=torch.uint8)
        if module.shape("weight_packed"):
            fields = unpacked("weight_packed", 1, outputs, inputs, cut=cut)
            zeros = unpacked("weight_zero_point", 0, outputs, groups) if zero_shape else zeros
        elif scheme.floating:
            fields = module.read("weight", (torch.float8_e4m3fn,), outputs, inputs, cut=cut).view(torch.uint8)
        else:
            fields = (module.read("weight", (torch.int8,), outputs, inputs, cut=cut).short() + half).byte()
            if zero_shape:
                zeros = (module.read("weight_zero_point", (torch.int8,), outputs, groups).short() + half).byte()

    check_width(module.name, inputs, bits)
    order = _order(module, inputs, group)
    words = pack(fields if order is None else fields[:, order], bits)
    own = rows, slice(columns.start // group, -(-(columns.stop or inputs) // group))
    scales, zeros = _copy(scales[own]), None if zeros is None else _copy(zeros[own])
    return Quantized(words, scales, zeros, bits, group if scales.shape[1] > 1 else WHOLE_ROW, order)


def can_cut(module: Module | None, scheme: Quantization, inputs: int, width: int) -> bool:
    """Whether each run of ``width`` columns is a quantised matrix by itself. Random weights have no ``module``."""
    group = min(scheme.group or inputs, inputs)
    aligned = width % unit_columns(scheme.bits) == 0 and (width % group == 0 or group % width == 0)
    return aligned and (module is None or _order(module, inputs, group) is None)


def _copy(view: Tensor) -> Tensor:
    """Even of one that is contiguous, which would keep the whole tensor alive."""
    return view.clone(memory_format=torch.contiguous_format)


def check_width(name: str, inputs: int, bits: int) -> None:
    if inputs % unit_columns(bits):
        raise StartupError(
            f"{name} has {inputs} inputs. In {bits} bits that must be a multiple of {unit_columns(bits)}."
        )


def _order(module: Module, inputs: int, group: int) -> Tensor | None:
    """With act-order, a group's columns lie scattered. This is the order that brings them together."""
    labels = next(
        (module.read(part, INDICES, inputs) for part in ("g_idx", "weight_g_idx") if module.shape(part)), None
    )
    if labels is None or (labels == -1).all():  # compressed-tensors' mark for no order
        return None
    in_order = torch.arange(len(labels), device=labels.device) // group
    if torch.equal(labels.long(), in_order):
        return None
    ranked, order = labels.long().sort(stable=True)
    if not torch.equal(ranked, in_order):
        raise StartupError(f"The groups of {module.name} do not each have {group} inputs, as config.json says they do.")
    return order
