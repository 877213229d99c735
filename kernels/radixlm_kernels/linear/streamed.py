"""Hopper's product for a step's tokens, whatever the weights' kind. `streamed.cu` is its kernel.

One block stays on each multiprocessor. It starts to read its weights while the kernel ahead still
runs, and takes in the gate and the residual. `bench/linear.py` times it.
"""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..activation import GELU_CUBIC, GELU_FACTOR
from ..arrays import ceil_div
from ..hopper.program import Program, constants
from ..hopper.tensor_map import NO_MAP, SLAB_BYTES, tensor_map
from ..hopper.wgmma import TYPE_NAMES, wgmma_function
from ..launch import COPY_ALIGNMENT, HOPPER, generation, multiprocessors
from .plain import Around
from .streamed_plan import (
    GROUP_LINES,
    GROUP_WARPS,
    MOST_PIECES,
    MOST_TOKENS,
    Product,
    Tile,
    plan_plain,
    plan_widened,
)
from .strips import STRIP_LINES, Strips
from .widening import paired_type

RING_BYTES = 223 * 1024  # The rest of the shared memory is for the small kernels that overlap.
INPUT_BYTES = 128 * 1024  # of that, at most, unless the inputs would have too few stages
ENOUGH_INPUT_STAGES = 4
BARRIER_BYTES = 16  # of a stage
MOST_STAGES = 24
FEWEST_REGISTERS = 120  # of a thread, which it needs to join pieces
BLOCK_SLOTS = 2
LARGEST_TILE = 2 * GROUP_LINES * MOST_TOKENS  # sums

# The gate is x * sigmoid(x * (linear + cubic * x * x)): SiLU, or GELU.
SILU = (1.0, 0.0)
GELU = (GELU_FACTOR.value, GELU_FACTOR.value * GELU_CUBIC.value)

STEP_COLUMNS = 128  # of quantised weights
GROUP_SCALE_WORDS = 16  # of a strip
FLOAT4_SCALE_COLUMNS = {"mxfp4": 128, "nvfp4": 64}  # that have so many words of scales


class _Job(NamedTuple):
    """The struct of that name in the kernel."""

    inputs: bytes
    weights: bytes
    scales: bytes
    out: Tensor
    bias: Tensor | None
    line_scales: Tensor | None
    token_scales: Tensor | None
    partials: Tensor
    tokens: int
    outputs: int
    token_tiles: int
    line_tiles: int
    tile_steps: int
    wave_steps: int
    all_steps: int
    share_steps: int
    scale_columns: int
    adds: int
    gate_linear: float
    gate_cubic: float


class _Format(NamedTuple):
    """How the kernel reads a matrix."""

    kind: str  # of strips, or "" for a plain matrix
    slabs: int  # of the inputs, in a step
    line_bytes: int  # in a step, with any scales
    spare_registers: int  # of a thread, beside its sums
    early_stages: int  # that are filled before the kernel ahead has ended
    scale_words: int = 0  # of a strip, in a step
    scale_columns: int = 0  # for each GROUP_SCALE_WORDS


class StreamedProduct(ABC):
    """Ask `suits` first. A device's products share their partials, so no two streams may race."""

    def __init__(
        self, weights: Tensor, lines: int, bias: Tensor | None, line_scales: Tensor | None
    ) -> None:
        self._weights = weights
        self._lines = lines
        self._bias = bias
        self._line_scales = line_scales
        if generation(weights.device) == HOPPER:
            _partials(weights.device)  # A graph's capture would be too late for it.

    def suits(self, dtype: torch.dtype, gated: bool = False) -> bool:
        """Whether the kernel takes such a product."""
        halves = 2 if gated else 1
        return (
            generation(self._weights.device) == HOPPER
            and dtype.itemsize == 2
            and (self._bias is None or self._bias.dtype == dtype)
            and self._lines % (halves * STRIP_LINES) == 0
            and self._takes(dtype)
        )

    def multiply(
        self, x: Tensor, out: Tensor, around: Around, token_scales: Tensor | None = None
    ) -> None:
        """Fill ``out``, or add to it. Inputs in float8 have a scale for each token."""
        assert out.is_contiguous() and x.stride(1) == 1
        assert x.dtype == self._input_type(out.dtype)
        assert (token_scales is None) == (x.dtype == out.dtype)
        tokens, outputs = out.shape
        reading = self._format()
        inputs = x.view(torch.uint8)
        steps = ceil_div(inputs.shape[-1], reading.slabs * SLAB_BYTES)
        make_plan = plan_widened if reading.kind else plan_plain
        plan = make_plan(Product(tokens, self._lines, steps, multiprocessors(x.device)))
        tile = plan.tile
        weights, scales = self._maps(tile, halves=2 if around.gated else 1)
        gate_linear, gate_cubic = GELU if around.gelu else SILU
        box_tokens = tile.tokens // 2 if tile.is_paired else min(tokens, tile.tokens)
        job = _Job(
            inputs=tensor_map(inputs, (box_tokens, SLAB_BYTES), swizzled=True, is_cached=True),
            weights=weights,
            scales=scales,
            out=out,
            bias=self._bias,
            line_scales=self._line_scales,
            token_scales=token_scales,
            partials=_partials(x.device),
            tokens=tokens,
            outputs=outputs,
            token_tiles=plan.token_tiles,
            line_tiles=plan.line_tiles,
            tile_steps=steps,
            wave_steps=plan.wave_steps,
            all_steps=plan.all_steps,
            share_steps=plan.share_steps,
            scale_columns=reading.scale_columns,
            adds=around.add,
            gate_linear=gate_linear,
            gate_cubic=gate_cubic,
        )
        program = _program(reading, tile, around.gated, x.dtype, out.dtype)
        program.launch(plan.blocks, job)

    def _input_type(self, output_type: torch.dtype) -> torch.dtype:
        return output_type

    @abstractmethod
    def _takes(self, dtype: torch.dtype) -> bool: ...

    @abstractmethod
    def _format(self) -> _Format: ...

    @abstractmethod
    def _maps(self, tile: Tile, halves: int) -> tuple[bytes, bytes]:
        """Those of the weights and of any scales, whose boxes are one step of a tile."""


class StreamedPlain(StreamedProduct):
    """For a plain matrix in 16 bits, or in float8 with a scale for each line."""

    def __init__(self, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> None:
        super().__init__(weight, len(weight), bias, scales)

    def _input_type(self, output_type: torch.dtype) -> torch.dtype:
        return self._weights.dtype

    def _takes(self, dtype: torch.dtype) -> bool:
        line_bytes = self._weights.shape[1] * self._weights.itemsize
        return line_bytes % COPY_ALIGNMENT == 0

    def _format(self) -> _Format:
        return _Format("", 1, SLAB_BYTES, spare_registers=56, early_stages=MOST_STAGES)

    def _maps(self, tile: Tile, halves: int) -> tuple[bytes, bytes]:
        lines = self._weights.view(torch.uint8)
        # As [warp, row, line, byte].
        if halves == 2:
            by_warp = lines.unflatten(0, (2, -1, 8)).transpose(0, 1)
        else:
            by_warp = lines.unflatten(0, (-1, 2, 8))
        return tensor_map(by_warp, (tile.warps, 2, 8, SLAB_BYTES), swizzled=True), NO_MAP


class StreamedStrips(StreamedProduct):
    """For a quantised matrix. The inputs must be in the order of its columns."""

    def __init__(self, strips: Strips) -> None:
        super().__init__(strips.weights, strips.layout.outputs, strips.bias, strips.line_scales)
        self._layout = strips.layout
        self._scales = strips.scales

    def _takes(self, dtype: torch.dtype) -> bool:
        kind, _, _, inputs, group = self._layout
        fits_steps = group == inputs or group % STEP_COLUMNS == 0 or STEP_COLUMNS % group == 0
        is_aligned = inputs * dtype.itemsize % COPY_ALIGNMENT == 0
        is_paired = bool(paired_type(kind, dtype))
        return fits_steps and is_aligned and is_paired

    def _format(self) -> _Format:
        kind, bits, _, inputs, group = self._layout
        columns = FLOAT4_SCALE_COLUMNS.get(kind, group)
        is_whole_line = columns == inputs and kind not in FLOAT4_SCALE_COLUMNS
        scale_words = GROUP_SCALE_WORDS * (1 if is_whole_line else ceil_div(STEP_COLUMNS, columns))
        return _Format(
            kind,
            slabs=2,
            line_bytes=STEP_COLUMNS * bits // 8 + scale_words * 4 // STRIP_LINES,
            spare_registers=72,
            early_stages=3,  # More would hold up the norm ahead, and memory has time to spare.
            scale_words=scale_words,
            scale_columns=columns,
        )

    def _maps(self, tile: Tile, halves: int) -> tuple[bytes, bytes]:
        assert self._scales is not None
        strips = self._lines // STRIP_LINES // halves
        # A box has at most 256 elements on a side, so the words are taken two at a time.
        words = self._weights.view(1, halves, strips, -1).view(torch.int64)
        scales = self._scales.view(1, halves, strips, -1)
        box = (1, halves, tile.warps // halves)
        step_words = STRIP_LINES * STEP_COLUMNS * self._layout.bits // 64
        return (
            tensor_map(words, (*box, step_words), swizzled=False),
            tensor_map(scales, (*box, self._format().scale_words), swizzled=False),
        )


@cache
def _partials(device: torch.device) -> Tensor:
    """Each block's slots, as `Cut` describes them. All bits are set while none is in use."""
    # Cut from the block of a freed temporary, they would hold all of that block for good.
    torch.cuda.empty_cache()
    sums = multiprocessors(device) * BLOCK_SLOTS * LARGEST_TILE
    return torch.full((sums,), -1, dtype=torch.int16, device=device)


@cache
def _program(
    reading: _Format,
    tile: Tile,
    gated: bool,
    input_type: torch.dtype,
    output_type: torch.dtype,
) -> Program:
    warps, tokens, crew_blocks = tile
    groups = ceil_div(warps, GROUP_WARPS)
    input_bytes = reading.slabs * tokens * SLAB_BYTES
    weight_bytes = groups * GROUP_LINES * reading.line_bytes + BARRIER_BYTES
    input_stages = min(RING_BYTES // (input_bytes + weight_bytes), MOST_STAGES)
    input_stages = min(input_stages, max(INPUT_BYTES // input_bytes, ENOUGH_INPUT_STAGES))
    stages = min((RING_BYTES - input_stages * input_bytes) // weight_bytes, MOST_STAGES)
    preamble = constants(
        TOKENS=tokens,
        TILE_WARPS=warps,
        GATED=gated,
        STAGES=stages,
        INPUT_STAGES=input_stages,
        EARLY_STAGES=reading.early_stages,
        SLABS=reading.slabs,
        MOST_PIECES=MOST_PIECES,
        WIDENED=bool(reading.kind),
        KIND=f"Kind::{reading.kind}",
        SCALE_WORDS=reading.scale_words,
        ROUNDED=input_type != output_type,
        FLOAT16=f'"{TYPE_NAMES[output_type]}"',
        IS_BFLOAT16=output_type == torch.bfloat16,
    )
    preamble += wgmma_function("product", tokens, input_type, from_registers=bool(reading.kind))
    return Program(
        "linear/streamed.cu",
        preamble,
        groups,
        registers=max(tokens // 2 + reading.spare_registers, FEWEST_REGISTERS),
        shared_bytes=input_stages * input_bytes + stages * weight_bytes,
        widest_product=tokens,
        crew_blocks=crew_blocks,
    )
