"""Reads one matrix from each quantised format's tensors."""

from typing import Protocol

import torch
from torch import Tensor

from radixlm_kernels.quantized import WHOLE_ROW, Quantized, pack, unit_columns

from ..errors import StartupError
from ..quantization import Quantization

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)
AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # which of a word's fields holds each of its eight outputs


class Module(Protocol):
    """The tensors under one matrix's name."""

    name: str

    def shape(self, part: str) -> tuple[int, ...] | None: ...

    def read(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor: ...


def read_quantized(module: Module, scheme: Quantization, outputs: int, inputs: int) -> Quantized | None:
    """None for a matrix that the checkpoint left in 16 bits."""
    bits, each, group = scheme.bits, 32 // scheme.bits, min(scheme.group or inputs, inputs)
    groups, labels = -(-inputs // group), None

    def unpacked(part: str, dim: int, *shape: int, add: int = 0) -> Tensor:
        """A tensor of this shape, which words hold from the low bits up along ``dim``."""
        words = module.read(part, WORDS, *(-(-n // each) if i == dim else n for i, n in enumerate(shape)))
        data = (words + add).movedim(dim, -1).contiguous().view(torch.uint8)
        fields = torch.stack([data & 15, data >> 4], -1) if bits == 4 else data
        fields = fields.reshape(len(data), -1, each)[..., AWQ_FIELDS if scheme.method == "awq" else slice(None)]
        return fields.flatten(1)[:, : shape[dim]].movedim(-1, dim)

    zeros: Tensor | None
    if scheme.method in ("gptq", "awq"):
        if module.shape("qweight") is None:
            return None
        fields = unpacked("qweight", int(scheme.method == "awq"), inputs, outputs).T
        scales = module.read("scales", FLOATS, groups, outputs).T
        # The one was taken from a whole word's fields at once, so a zero point of 0 has borrowed from the next.
        ones = (2**32 - 1) // (2**bits - 1)
        zeros = unpacked("qzeros", 1, groups, outputs, add=ones * scheme.zero_offset).T
        labels = module.read("g_idx", INDICES, inputs) if module.shape("g_idx") else None
    else:
        part = "weight_scale_inv" if module.shape("weight_scale") is None else "weight_scale"
        if (stored := module.shape(part)) is None:
            return None
        rows = scheme.block_rows
        if stored in ((), (1,), (1, 1)):
            scales = module.read(part, FLOATS, *stored).reshape(1, 1).expand(outputs, groups)
        else:
            scales = module.read(part, FLOATS, -(-outputs // rows), groups).repeat_interleave(rows, 0)[:outputs]
        # Integers here are signed, and so are zero points. Packed ones have been moved up by half their range.
        half, zero_shape = 2 ** (bits - 1), module.shape("weight_zero_point")
        zeros = None if scheme.floating else torch.full_like(scales, half, dtype=torch.uint8)
        if module.shape("weight_packed"):
            fields = unpacked("weight_packed", 1, outputs, inputs)
            zeros = unpacked("weight_zero_point", 0, outputs, groups) if zero_shape else zeros
        elif scheme.floating:
            fields = module.read("weight", (torch.float8_e4m3fn,), outputs, inputs).view(torch.uint8)
        else:
            fields = (module.read("weight", (torch.int8,), outputs, inputs).short() + half).byte()
            if zero_shape:
                zeros = (module.read("weight_zero_point", (torch.int8,), outputs, groups).short() + half).byte()
        labels = module.read("weight_g_idx", INDICES, inputs) if module.shape("weight_g_idx") else None

    check_width(module.name, inputs, bits)
    order = _order(module.name, labels, group)
    words = pack(fields if order is None else fields[:, order], bits)
    zeros = None if zeros is None else zeros.contiguous()
    return Quantized(words, scales.contiguous(), zeros, bits, group if groups > 1 else WHOLE_ROW, order)


def check_width(name: str, inputs: int, bits: int) -> None:
    if inputs % unit_columns(bits):
        raise StartupError(
            f"{name} has {inputs} inputs. In {bits} bits that must be a multiple of {unit_columns(bits)}."
        )


def _order(name: str, labels: Tensor | None, group: int) -> Tensor | None:
    """With act-order, a group's columns lie scattered. This is the order that brings them together."""
    if labels is None or (labels == -1).all():  # compressed-tensors' mark for no order
        return None
    in_order = torch.arange(len(labels), device=labels.device) // group
    if torch.equal(labels.long(), in_order):
        return None
    ranked, order = labels.long().sort(stable=True)
    if not torch.equal(ranked, in_order):
        raise StartupError(f"The groups of {name} do not each have {group} inputs, as config.json says they do.")
    return order
