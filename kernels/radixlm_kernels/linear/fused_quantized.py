"""Products with a quantised matrix on a GPU. Inputs stay in 16 bits.

One or two tokens are multiplied straight from the words; up to 128, on the tensor cores, with the
words widened in registers. For more, the matrix is widened into a temporary and takes the dense path.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import fused
from ..fused import await_inputs, dot_side, early_launch, multiprocessors, release_next
from .plain import Linear, Norm
from .quantized import Quantized, unit_columns

FEW_TOKENS = 2
WIDEN_FROM = 129  # tokens. With a second tile of them, 4-bit products measured slower than widening.
SIGN_AND_MAGNITUDE = tl.constexpr(-0x78100000)  # 0x87F00000: a float8's bits, where a float32 has them


@triton.jit
def _load_units(
    matrix: tl.tuple, rows: tl.tensor, units: tl.tensor, UNITS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """Words as [unit, row, 4], with each unit's scale and zero. With units first, Triton lays threads along them."""
    words, scales, zeros = matrix
    columns: tl.constexpr = 128 // BITS
    inside = (units < UNITS)[:, None]
    cells = (rows[None, :] * UNITS + units[:, None])[:, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    packed = tl.load(words + cells, inside[:, :, None], 0, eviction_policy="evict_first")
    groups = rows[None, :] * ((UNITS * columns + GROUP - 1) // GROUP) + units[:, None] // (GROUP // columns)
    return packed, tl.load(scales + groups, inside, 0), tl.load(zeros + groups, inside, 0)


@triton.jit
def _widened(
    matrix: tl.tuple, rows: tl.tensor, step: tl.tensor, UNITS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Four units of each row, as [row, column] in float32."""
    words, scales, zeros = matrix
    width: tl.constexpr = 512 // BITS
    inputs: tl.constexpr = UNITS * 128 // BITS
    at = step * 16 + tl.arange(0, 16)[None, :]
    packed = tl.load(words + rows[:, None] * (4 * UNITS) + at, at < 4 * UNITS, 0, eviction_policy="evict_first")
    packed, shifts = packed.reshape(rows.shape[0], 4, 1, 4), (tl.arange(0, 32 // BITS) * BITS)[None, None, :, None]
    if zeros.dtype.element_ty == tl.uint8:
        # The bits of 2**23 + n. The conversion instruction is several times slower.
        bits = ((packed >> shifts) & (2**BITS - 1)) | 0x4B000000
    else:
        bits = ((packed << (24 - shifts)) >> 4) & SIGN_AND_MAGNITUDE
    values = bits.reshape(rows.shape[0], width).to(tl.float32, bitcast=True)
    # A column of scales at a time, which the tensor cores' layout takes without a trip through shared memory.
    span: tl.constexpr = width if GROUP % width == 0 else 128 // BITS
    scale, zero = tl.zeros_like(values), tl.zeros_like(values)
    for first in tl.static_range(0, width, span):
        group = rows * ((inputs + GROUP - 1) // GROUP) + tl.minimum(step * width + first, inputs - 1) // GROUP
        later = (tl.arange(0, width) >= first)[None, :] if first else True
        scale = tl.where(later, tl.load(scales + group).to(tl.float32)[:, None], scale)
        if zeros.dtype.element_ty == tl.uint8:
            zero = tl.where(later, tl.load(zeros + group).to(tl.float32)[:, None] + 2.0**23, zero)
    return (values - zero if zeros.dtype.element_ty == tl.uint8 else values * 2.0**120) * scale


@triton.jit
def _vector_product(
    x: tl.tensor,
    matrix: tl.tuple,
    bias: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: float,
    OUTPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A field masked in place reads as a tiny float32, exactly, so a weight costs one AND and one multiply-add.

    The inputs are scaled up by 2**90 to meet it, and the sum by the rest.
    """
    release_next(EARLY)
    token, block, at = tl.program_id(0) % TOKENS, tl.program_id(0) // TOKENS, tl.arange(0, ROWS)
    each: tl.constexpr = ROWS // 2 if GATED else ROWS
    rows = tl.minimum(block * each + at % each, OUTPUTS - 1) + at // each * OUTPUTS
    inputs: tl.constexpr = UNITS * 128 // BITS
    packed, scale, zero = _load_units(matrix, rows, tl.arange(0, CHUNK), UNITS, BITS, GROUP)
    total, squares = tl.zeros((CHUNK, ROWS), tl.float32), tl.zeros((CHUNK, 1), tl.float32)
    await_inputs(EARLY)
    for first in range(0, UNITS, CHUNK):
        units = first + tl.arange(0, CHUNK)
        if UNITS > CHUNK:
            next_packed, next_scale, next_zero = _load_units(matrix, rows, units + CHUNK, UNITS, BITS, GROUP)
        inside, dots = (units < UNITS)[:, None, None], tl.zeros((CHUNK, ROWS, 4), tl.float32)
        sums = tl.zeros((CHUNK, 1, 4), tl.float32)
        for field in tl.static_range(32 // BITS):
            columns = units[:, None, None] * (128 // BITS) + 4 * field + tl.arange(0, 4)[None, None, :]
            vector = tl.load(x + token * inputs + columns, inside, 0).to(tl.float32)
            if norm is not None:
                squares += tl.sum(vector * vector, 2)
                vector *= tl.load(norm + columns, inside, 0).to(tl.float32)
            if zero.dtype == tl.uint8:
                sums += vector
                # Only the low 24 bits are in proportion, so the top byte comes down first.
                fields = (packed >> (field * BITS // 24 * 24)) & ((2**BITS - 1) << (field * BITS % 24))
                dots += fields.to(tl.float32, bitcast=True) * (vector * 2.0 ** (90 - field * BITS % 24))
            else:
                fields = ((packed << (24 - 8 * field)) >> 4) & SIGN_AND_MAGNITUDE
                dots += fields.to(tl.float32, bitcast=True) * (vector * 2.0**90)
        if zero.dtype == tl.uint8:
            total += (tl.sum(dots, 2) * 2.0**59 - zero.to(tl.float32) * tl.sum(sums, 2)) * scale.to(tl.float32)
        else:
            total += tl.sum(dots, 2) * 2.0**30 * scale.to(tl.float32)
        if UNITS > CHUNK:
            packed, scale, zero = next_packed, next_scale, next_zero
    result = tl.sum(total, 0)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / inputs + eps)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gate, up = result.reshape(2, each).T.split()
        result = gate * tl.sigmoid(gate) * up
    outputs = block * each + tl.arange(0, each)
    if ADD:
        result += tl.load(out + token * OUTPUTS + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, result, outputs < OUTPUTS)


@triton.jit(do_not_specialize=["count", "each"])
def _partial_products(
    x: tl.tensor,
    matrix: tl.tuple,
    parts: tl.tensor,
    count: int,
    each: int,
    OUTPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each block takes ``each`` steps of four units along a row: few rows alone could not fill the device."""
    release_next(EARLY)
    tokens, rows = tl.arange(0, TOKENS), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    width: tl.constexpr = 512 // BITS
    inputs: tl.constexpr = UNITS * 128 // BITS
    start, total = tl.program_id(1) * each, tl.zeros((ROWS, TOKENS), tl.float32)
    await_inputs(EARLY)
    for step in range(start, tl.minimum(start + each, (UNITS + 3) // 4)):
        columns = step * width + tl.arange(0, width)[None, :]
        block = tl.load(x + tokens[:, None] * inputs + columns, (tokens[:, None] < count) & (columns < inputs), 0)
        weights = _widened(matrix, tl.minimum(rows, OUTPUTS - 1), step, UNITS, BITS, GROUP)
        total = tl.dot(weights.to(block.dtype), block.T, total, input_precision="ieee")
    cells = (tl.program_id(1) * count + tokens[None, :]) * OUTPUTS + rows[:, None]
    tl.store(parts + cells, total, (tokens[None, :] < count) & (rows[:, None] < OUTPUTS))


@triton.jit(do_not_specialize=["splits"])
def _finish(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    splits: int,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    token, columns = tl.program_id(0), tl.program_id(1) * 512 + tl.arange(0, 512)
    width: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    inside, result, up = columns < OUTPUTS, tl.zeros((512,), tl.float32), tl.zeros((512,), tl.float32)
    await_inputs(EARLY)
    for split in tl.range(splits, loop_unroll_factor=4):
        cells = parts + (split * tl.num_programs(0) + token) * width + columns
        result += tl.load(cells, inside, 0)
        if GATED:
            up += tl.load(cells + OUTPUTS, inside, 0)
    if bias is not None:
        result += tl.load(bias + columns, inside).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + columns, inside).to(tl.float32)
    if GATED:
        result *= tl.sigmoid(result) * up
    if ADD:
        result += tl.load(out + token * OUTPUTS + columns, inside).to(tl.float32)
    tl.store(out + token * OUTPUTS + columns, result, inside)


@triton.jit
def _widen(
    matrix: tl.tuple,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    step, rows = tl.program_id(0), tl.minimum(tl.program_id(1) * 64 + tl.arange(0, 64), OUTPUTS - 1)
    inputs: tl.constexpr = UNITS * 128 // BITS
    values = _widened(matrix, rows, step, UNITS, BITS, GROUP)
    columns = step * (512 // BITS) + tl.arange(0, 512 // BITS)[None, :]
    tl.store(out + rows[:, None].to(tl.int64) * inputs + columns, values, columns < inputs)


def _vector_tile(units: int, bits: int) -> tuple[int, int]:
    """Rows, and units at a time, as measured on an H100. Long chunks must leave few threads idle in the last."""
    if -units % 128 > units // 5:
        return 8, 32
    if bits == 4 and units > 256:
        return (8, 256) if 384 < units <= 512 else (4, 128)
    return 8, 128


class FusedQuantizedLinear(Linear):
    def __init__(
        self, matrix: Quantized, bias: Tensor | None, dense: Callable[[Tensor, Tensor | None], Linear]
    ) -> None:
        self.matrix, self.bias, self._dense = matrix, bias, dense
        self.name = f"{matrix.kind} weights in fused Triton, widened for cuBLAS from {WIDEN_FROM} tokens"
        # A kernel's tuple cannot hold None, so zeros that are not bytes stand for none.
        self._tensors = (matrix.words, matrix.scales, matrix.scales if matrix.zeros is None else matrix.zeros)
        self._shape = (matrix.inputs // unit_columns(matrix.bits), matrix.bits, matrix.group)
        self._ordered_gains: Tensor | None = None

    def normed(self, x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
        x, norm = self._ordered(x), self._ordered_norm(norm)
        return self._product(x, norm, out) if len(x) < WIDEN_FROM else self._widened(x).normed(x, norm, out)

    def gated(self, x: Tensor, norm: Norm) -> Tensor:
        x, norm = self._ordered(x), self._ordered_norm(norm)
        return self._product(x, norm, gated=True) if len(x) < WIDEN_FROM else self._widened(x).gated(x, norm)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if len(x := self._ordered(x)) < WIDEN_FROM:
            self._product(x, out=residual, add=True)
        else:
            self._widened(x).add_to(residual, x)

    def _ordered(self, x: Tensor) -> Tensor:
        return x if self.matrix.order is None else x.index_select(-1, self.matrix.order)

    def _ordered_norm(self, norm: Norm) -> Norm:
        """A matrix always follows the same norm."""
        if self._ordered_gains is None:
            self._ordered_gains = self._ordered(norm.weight)
            if self.matrix.order is not None and norm.weight.is_cuda:
                torch.cuda.synchronize()  # Kernels read gains before they wait for what is ahead of them.
        return Norm(self._ordered_gains, norm.eps)

    def _widened(self, x: Tensor) -> Linear:
        weight = x.new_empty(len(self.matrix.words), x.shape[1])
        _widen[(-(-self._shape[0] // 4), -(-len(weight) // 64))](self._tensors, weight, len(weight), *self._shape)
        return self._dense(weight, self.bias)

    def _product(
        self, x: Tensor, norm: Norm | None = None, out: Tensor | None = None, gated: bool = False, add: bool = False
    ) -> Tensor:
        count, all_rows, units = len(x), len(self.matrix.words), self._shape[0]
        outputs, early = all_rows >> gated, early_launch(x.device)
        out = x.new_empty(count, outputs) if out is None else out
        if count <= FEW_TOKENS:
            (gains, eps), (rows, chunk) = norm or (None, 0.0), _vector_tile(units, self.matrix.bits)
            shape: tuple[Any, ...] = (outputs, *self._shape, gated, add, count, rows, chunk)
            _vector_product[(count * -(-outputs // (rows >> gated)),)](
                x, self._tensors, self.bias, gains, out, eps, *shape, num_warps=chunk // 32, **early
            )
            return out
        x = x if norm is None else fused.rms_norm(x, *norm)
        tokens, rows, steps = dot_side(count), 128, -(-units // 4)
        # With more tokens, partial products cost more than idle multiprocessors.
        tiles, blocks = -(-all_rows // rows), multiprocessors(x.device) * (128 // tokens)
        each = max(-(-steps // max(blocks // tiles, 1)), 2)
        parts = x.new_empty(-(-steps // each), count, all_rows, dtype=torch.float32)
        shape = (all_rows, *self._shape, tokens, rows)
        _partial_products[(tiles, len(parts))](
            x, self._tensors, parts, count, each, *shape, num_warps=8, num_stages=3, **early
        )
        _finish[(count, -(-outputs // 512))](parts, self.bias, out, len(parts), outputs, gated, add, **early)
        return out
