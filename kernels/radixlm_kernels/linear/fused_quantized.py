"""Products with a quantised matrix on a GPU. Inputs stay in 16 bits.

One or two tokens are multiplied straight from the words; up to 128, on the tensor cores, with the
words widened in registers. For more, the matrix is widened into a temporary and takes the dense
path. `quantized_kernels` has the kernels, and says what a line and a chunk are.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..arrays import ceil_div
from ..hazard import has_hazard
from ..launch import dot_side, early_launch, multiprocessors, shared_memory
from ..norm import rms_norm
from .plain import Linear, Norm
from .quantized import Quantized, unit_columns
from .quantized_kernels import partial_products, sum_partials, vector_product, widen

FEW_TOKENS = 2
# Tokens. With a second tile of them, 4-bit products measured slower than widening.
WIDEN_FROM = 129
UNITS_PER_CHUNK = 4
WARP_THREADS = 32

# What one block of each kernel takes.
PARTIAL_PRODUCTS_LINES = 128
PARTIAL_PRODUCTS_STAGES = 3
SUM_PARTIALS_OUTPUTS = 512
WIDEN_LINES = 64


class _VectorTile(NamedTuple):
    """What a block of `vector_product` reads at a time. It has a thread for each unit."""

    lines: int
    units: int


def _vector_tile(units: int, bits: int) -> _VectorTile:
    """The tile for lines of so many units, as measured on an H100."""
    # A long tile must leave few threads idle at the end of a line.
    idle_threads = -units % 128
    if idle_threads > units // 5:
        return _VectorTile(lines=8, units=32)
    if bits != 4 or units <= 256:
        return _VectorTile(lines=8, units=128)
    if 384 < units <= 512:
        return _VectorTile(lines=8, units=256)
    return _VectorTile(lines=4, units=128)


def _kernel_tensors(matrix: Quantized) -> tuple[Tensor, Tensor, Tensor]:
    """What `quantized_kernels` calls ``matrix``."""
    if matrix.zeros is not None:
        return matrix.words, matrix.scales, matrix.zeros
    if matrix.bits == 8:
        return matrix.words, matrix.scales, matrix.scales  # A kernel's tuple cannot hold None.
    assert matrix.factors is not None
    # Triton refuses a pointer to float8 on cards before Ada.
    scales = matrix.scales.view(torch.int8) if matrix.scales.itemsize == 1 else matrix.scales
    return matrix.words, scales, matrix.factors


def _stages(padded_tokens: int, bits: int, itemsize: int, room: int) -> int:
    """The stages of `partial_products` that fit in so many bytes of shared memory.

    On cards that are short of it, it holds the chunks that are loaded ahead, and a widened one.
    """
    columns = UNITS_PER_CHUNK * unit_columns(bits)
    chunk_bytes = columns * (padded_tokens * itemsize + PARTIAL_PRODUCTS_LINES * bits // 8)
    widened_bytes = columns * PARTIAL_PRODUCTS_LINES * itemsize
    chunks_ahead = (room - widened_bytes) // chunk_bytes
    return min(chunks_ahead + 1, PARTIAL_PRODUCTS_STAGES)


class FusedQuantizedLinear(Linear):
    """Picks one of the three products by the number of tokens. ``dense`` serves the last."""

    DERIVED = ("_gains", "_ordered_gains")  # from a norm's weights: see `refresh`

    def __init__(
        self,
        matrix: Quantized,
        bias: Tensor | None,
        dense: Callable[[Tensor, Tensor | None], Linear],
    ) -> None:
        self.matrix = matrix
        self.bias = bias
        self.name = (
            f"{matrix.kind} weights in fused Triton, widened for cuBLAS from {WIDEN_FROM} tokens"
        )
        self._dense = dense
        self._tensors = _kernel_tensors(matrix)
        self._lines = len(matrix.words)
        units = matrix.inputs // unit_columns(matrix.bits)
        self._chunks = ceil_div(units, UNITS_PER_CHUNK)
        self._layout = {"UNITS": units, "BITS": matrix.bits, "GROUP": matrix.group}
        self._vector_tile = _vector_tile(units, matrix.bits)
        # With one scale for a chunk, an old ptxas itself waits for every product.
        parts_chunks = matrix.group % (UNITS_PER_CHUNK * unit_columns(matrix.bits)) != 0
        self._risks_hazard = parts_chunks or matrix.kind == "fp4"
        self._gains: Tensor | None = None
        self._ordered_gains: Tensor | None = None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        x = self._ordered(x)
        if len(x) >= WIDEN_FROM:
            return self._widened(x)(x, out)
        return self._product(x, out=out)

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        x = self._ordered(x)
        norm = self._ordered_norm(norm)
        if len(x) >= WIDEN_FROM:
            return self._widened(x).normed(x, norm, out)
        return self._product(x, norm, out)

    def gated(self, x: Tensor, norm: Norm, gelu: bool = False) -> Tensor:
        x = self._ordered(x)
        norm = self._ordered_norm(norm)
        if len(x) >= WIDEN_FROM:
            return self._widened(x).gated(x, norm, gelu)
        return self._product(x, norm, gated=True, gelu=gelu)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        x = self._ordered(x)
        if len(x) >= WIDEN_FROM:
            self._widened(x).add_to(residual, x)
        else:
            self._product(x, out=residual, add=True)

    @torch.inference_mode()  # as the step was that first ordered them
    def refresh(self) -> None:
        """Order the norm's weights again, in place, after they or the order have been written."""
        if self._gains is not None and self._ordered_gains is not None:
            self._ordered_gains.copy_(self._ordered(self._gains))

    def _ordered(self, x: Tensor) -> Tensor:
        """The inputs, in the order of the matrix's columns."""
        return x if self.matrix.order is None else x.index_select(-1, self.matrix.order)

    def _ordered_norm(self, norm: Norm) -> Norm:
        """The norm, in that order. It is made once, since a matrix always follows the same norm."""
        if self._ordered_gains is None:
            self._gains = norm.weight
            self._ordered_gains = self._ordered(norm.weight)
            if self.matrix.order is not None and norm.weight.is_cuda:
                # Kernels read gains before they wait for what is ahead of them.
                torch.cuda.synchronize()
        return Norm(self._ordered_gains, norm.eps)

    def _widened(self, x: Tensor) -> Linear:
        """A temporary dense layer, in the dtype of ``x``."""
        weight = x.new_empty(self._lines, x.shape[1])
        widen[(self._chunks, ceil_div(self._lines, WIDEN_LINES))](
            self._tensors, weight, LINES=self._lines, BLOCK_LINES=WIDEN_LINES, **self._layout
        )
        return self._dense(weight, self.bias)

    def _product(
        self,
        x: Tensor,
        norm: Norm | None = None,
        out: Tensor | None = None,
        gated: bool = False,
        gelu: bool = False,
        add: bool = False,
    ) -> Tensor:
        """Multiply without widening the matrix in memory."""
        tokens = len(x)
        halves = 2 if gated else 1
        outputs = self._lines // halves
        if out is None:
            out = x.new_empty(tokens, outputs)
        around = {"GATED": gated, "GELU": gelu, "ADD": add}
        common = {"OUTPUTS": outputs, **around, **early_launch(x.device)}

        if tokens <= FEW_TOKENS:
            tile = self._vector_tile
            vector_product[(tokens * ceil_div(outputs, tile.lines // halves),)](
                x,
                self._tensors,
                self.bias,
                None if norm is None else norm.weight,
                out,
                0.0 if norm is None else norm.eps,
                TOKENS=tokens,
                BLOCK_LINES=tile.lines,
                BLOCK_UNITS=tile.units,
                num_warps=tile.units // WARP_THREADS,
                **self._layout,
                **common,
            )
            return out

        if norm is not None:
            x = rms_norm(x, norm.weight, norm.eps)
        partials = self._partial_products(x)
        sum_partials[(tokens, ceil_div(outputs, SUM_PARTIALS_OUTPUTS))](
            partials, self.bias, out, splits=len(partials), BLOCK=SUM_PARTIALS_OUTPUTS, **common
        )
        return out

    def _partial_products(self, x: Tensor) -> Tensor:
        """The product as ``[split, token, line]``, in as many splits as fill the device."""
        tokens = len(x)
        padded_tokens = dot_side(tokens)
        line_blocks = ceil_div(self._lines, PARTIAL_PRODUCTS_LINES)
        # With more tokens, partial products cost more than idle multiprocessors.
        wanted_blocks = multiprocessors(x.device) * (128 // padded_tokens)
        wanted_splits = max(wanted_blocks // line_blocks, 1)
        block_chunks = max(ceil_div(self._chunks, wanted_splits), 2)
        splits = ceil_div(self._chunks, block_chunks)

        partials = x.new_empty(splits, tokens, self._lines, dtype=torch.float32)
        partial_products[(line_blocks, splits)](
            x,
            self._tensors,
            partials,
            tokens,
            block_chunks,
            LINES=self._lines,
            PADDED_TOKENS=padded_tokens,
            BLOCK_LINES=PARTIAL_PRODUCTS_LINES,
            WAIT=self._risks_hazard and has_hazard(x.device),
            num_warps=8,
            num_stages=_stages(
                padded_tokens, self.matrix.bits, x.itemsize, shared_memory(x.device)
            ),
            **self._layout,
            **early_launch(x.device),
        )
        return partials
