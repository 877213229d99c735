"""What a CPU's quantised layers share: a matrix in tiles, as ``[tile, input, output of the tile]``.

torch's kernels read such tiles, but are fast for a few tokens only. For more, the same tiles are
widened a few at a time and multiplied as floats, so the matrix is held once.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .plain import Linear, has_onednn, onednn_product
from .quantized import WEIGHTS_AT_ONCE, Quantized, pad, unpack

TILE = 128  # outputs. A matrix is padded to a multiple of this.


class TiledLinear(Linear):
    """``weight = field * scale + offset``, with a scale and an offset for each output and group."""

    few_tokens: int  # the most for which the kernel beats widening
    tiles: Tensor  # uint8, as [tile, input, byte]
    _scales: Tensor  # [tile, group, output]
    _offsets: Tensor | None  # likewise

    def __init__(self, matrix: Quantized, bias: Tensor | None, widen_to: torch.dtype) -> None:
        self.bias = bias
        self._outputs = len(matrix.words)
        self._order = matrix.order
        self._widen_to = widen_to
        self._dense_product = onednn_product if has_onednn(widen_to) else F.linear

    def by_kernel(self, x: Tensor) -> Tensor:
        """The product with the padded matrix, as is `by_widening`."""
        raise NotImplementedError

    def by_widening(self, x: Tensor) -> Tensor:
        x = x.to(self._widen_to)
        count, _, width = self._scales.shape
        at_once = max(WEIGHTS_AT_ONCE // (x.shape[1] * width), 1)
        parts = [slice(first, first + at_once) for first in range(0, count, at_once)]
        return torch.cat([self._dense_product(x, self._widened(part)) for part in parts], 1)

    def _multiply(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = x.index_select(1, self._order)
        is_few = 0 < len(x) <= self.few_tokens
        product = self.by_kernel(x) if is_few else self.by_widening(x)
        if product.shape[1] > self._outputs:
            product = product[:, : self._outputs].contiguous()
        if self.bias is not None:
            product = product + self.bias
        return product.to(x.dtype)

    def _widened(self, part: slice) -> Tensor:
        """Those tiles' weights, as ``[output, input]``."""
        groups = self._scales.shape[1]
        weights = self._fields(self.tiles[part]).unflatten(1, (groups, -1))
        weights *= self._scales[part, :, None].float().contiguous()
        if self._offsets is not None:
            weights += self._offsets[part, :, None].float().contiguous()
        by_input = weights.flatten(1, 2).transpose(0, 1)
        side_by_side = torch.empty(by_input.shape, dtype=self._widen_to).copy_(by_input)
        return side_by_side.flatten(1).T

    def _fields(self, tiles: Tensor) -> Tensor:
        """Those tiles' fields, centred on zero, in float32, as ``[tile, input, output]``."""
        raise NotImplementedError


def unpack_by_tile(matrix: Quantized) -> Iterator[Tensor]:
    """The fields of each `TILE` outputs, as ``[output, input]``."""
    for words in matrix.words.split(TILE):
        yield padded(unpack(words, matrix.bits))


def scales_and_offsets(matrix: Quantized, group: int) -> tuple[Tensor, Tensor]:
    """Both as ``[output, group]``, in groups that divide the matrix's own."""
    assert matrix.zeros is not None
    own_groups = torch.arange(0, matrix.inputs, group) // matrix.group
    scales = matrix.scales.float()[:, own_groups]
    centre = 2 ** (matrix.bits - 1)
    offsets = (centre - matrix.zeros[:, own_groups].float()) * scales
    return padded(scales), padded(offsets)


def padded(rows: Tensor) -> Tensor:
    return pad(rows, 0, TILE)


def nibbles(data: Tensor, interleaved: bool) -> Tensor:
    """A byte for each nibble: low and high by turns, or else all of a line's low ones first."""
    if not interleaved:
        return torch.cat([data & 15, data >> 4], -1)
    pairs = data.short()
    return pairs.bitwise_or_(pairs * 16).bitwise_and_(0x0F0F).view(torch.uint8)
