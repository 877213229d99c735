"""One matrix of every expert, as `Strips` whose tensors are indexed by expert first.

In a gated stack, a strip has the gates of 8 units and then their other halves.
"""

import torch
from torch import Tensor

from ..linear.quantized import Quantized, nibbles, pad
from ..linear.strips import STRIP_LINES, Layout, Lines, Strips, pack_lines
from .interface import MXFP4_GROUP, Expert, Matrix, Mxfp4


def stack_one(expert: Expert) -> tuple[Strips, Strips]:
    """An expert's gated matrix and its last one."""
    layout = _layout(expert.gate)
    order = _order(expert.gate)
    if _layout(expert.up) != layout or not _same(order, _order(expert.up)):
        raise ValueError("An expert's gate and up matrices differ in format or in act-order.")

    # The units are put in the order in which the last matrix reads them.
    unit_order = _order(expert.down)
    gates = _lines(expert.gate, expert.gate_bias)
    ups = _lines(expert.up, expert.up_bias)
    gated = Lines._make(_interleave(*pair, unit_order) for pair in zip(gates, ups, strict=True))
    down = _lines(expert.down, expert.down_bias)
    return pack_lines(layout, gated, order), pack_lines(_layout(expert.down), down, order=None)


def put(whole: Strips | None, one: Strips, index: int, count: int) -> Strips:
    """Copy one expert's matrix to its place among ``count``. The first makes room for all."""
    if whole is None:
        parts = [None if part is None else part.new_empty(count, *part.shape) for part in one[1:-1]]
        whole = Strips._make([one.layout, *parts, None])
    if one.layout != whole.layout or (one.bias is None) != (whole.bias is None):
        raise ValueError(f"Expert {index} differs from its layer's first in shape, format or bias.")
    if one.order is not None and whole.order is None:
        in_order = torch.arange(len(one.order), dtype=torch.int32, device=one.order.device)
        whole = whole._replace(order=in_order.repeat(count, 1))
    for target, part in zip(whole[1:], one[1:], strict=True):
        if target is not None and part is not None:
            target[index] = part
    return whole


def _layout(matrix: Matrix) -> Layout:
    if isinstance(matrix, Quantized):
        return Layout.of(matrix)
    if isinstance(matrix, Mxfp4):
        outputs, groups = matrix.scales.shape
        return Layout("mxfp4", 4, outputs, groups * MXFP4_GROUP, MXFP4_GROUP)
    outputs, inputs = matrix.shape
    return Layout("float", 8 * matrix.itemsize, outputs, inputs, group=inputs)


def _order(matrix: Matrix) -> Tensor | None:
    return matrix.order if isinstance(matrix, Quantized) else None


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def _lines(matrix: Matrix, bias: Tensor | None) -> Lines:
    if isinstance(matrix, Mxfp4):
        return Lines(nibbles(matrix.blocks).flatten(1), matrix.scales, bias=bias)
    if isinstance(matrix, Quantized):
        return Lines.of(matrix)._replace(bias=bias)
    return Lines(matrix, bias=bias)


def _interleave(gates: Tensor | None, ups: Tensor | None, order: Tensor | None) -> Tensor | None:
    """The rows of both, half a strip of each in turn."""
    if gates is None or ups is None:
        return None
    half = STRIP_LINES // 2
    ordered = [rows if order is None else rows[order] for rows in (gates, ups)]
    halves = [pad(rows, 0, half).unflatten(0, (-1, half)) for rows in ordered]
    return torch.cat(halves, 1).flatten(0, 1)
