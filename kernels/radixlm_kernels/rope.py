"""`reference.rope_store` in Triton: head norms, rotation and the write to the KV pool, fused."""

import triton
import triton.language as tl
from torch import Tensor

from .arrays import ceil_div
from .launch import await_inputs, early_launch, release_next
from .reference import QKV, Projected

BLOCK_HEADS = 16
BLOCK_NUMBERS = 2048  # A block takes fewer heads where they are large.


def rope_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotations: Tensor,
    head_norms: Tensor | None,
    eps: float,
    keys: Tensor,
    values: Tensor,
    projected: Projected = QKV,
    kv_scales: Tensor | None = None,
) -> Tensor:
    size = keys.shape[2]
    kv_heads = keys.shape[1] if projected.keys else 0
    tokens, width = qkv.shape
    query_heads = width // size - (2 if projected.values else 1) * kv_heads
    padded_half = triton.next_power_of_2(size // 2)
    block_heads = min(BLOCK_HEADS, max(BLOCK_NUMBERS // (2 * padded_half), 1))
    q = qkv.new_empty(tokens, query_heads, size)
    _rope_store[(tokens, ceil_div(query_heads + 2 * kv_heads, block_heads))](
        qkv,
        positions,
        slots,
        rotations,
        head_norms,
        eps,
        keys,
        values,
        q,
        kv_scales,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        PER_KV=query_heads // keys.shape[1],
        SIZE=size,
        BLOCK_HEADS=block_heads,
        PADDED_HALF=padded_half,
        OWN_VALUES=projected.values,
        NORMS_VALUES=projected.norms_values,
        BY_PAIR=positions.ndim == 2,
        **early_launch(qkv.device),
    )
    return q


# Positions and slots are slices of one buffer: without this, each alignment would compile anew.
@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotations: tl.tensor,
    head_norms: tl.tensor,
    eps: float,
    keys: tl.tensor,
    values: tl.tensor,
    q: tl.tensor,
    kv_scales: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PER_KV: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    OWN_VALUES: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    BY_PAIR: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Handle some of one token's heads, which run queries, keys, values. Each is in two halves."""
    release_next(EARLY)
    all_heads: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
    half: tl.constexpr = SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, PADDED_HALF)[None, :]
    in_half = column < half
    inside = in_half & (head < all_heads)
    is_query = head < QUERY_HEADS
    is_value = head >= QUERY_HEADS + KV_HEADS

    slot = tl.load(slots + token).to(tl.int64)
    if BY_PAIR:
        position = tl.load(positions + token * half + column, in_half, 0)
    else:
        position = tl.load(positions + token)
    rotation = rotations + position.to(tl.int64) * SIZE + column
    cos = tl.load(rotation, in_half)
    sin = tl.load(rotation + half, in_half)
    if head_norms is not None:
        gains = head_norms + tl.where(is_query, 0, SIZE) + column
        low_gains = tl.load(gains, inside)
        high_gains = tl.load(gains + half, inside)
    if kv_scales is not None:
        scale_index = tl.where(is_query, head // PER_KV, head - QUERY_HEADS)
        kv_scale = tl.load(kv_scales + scale_index, head < all_heads, 1)
        factor = tl.where(is_query, kv_scale, 1 / kv_scale)

    await_inputs(EARLY)
    if OWN_VALUES:
        source = qkv + (token * all_heads + head) * SIZE + column
    else:
        source_head = tl.where(is_value, head - KV_HEADS, head)
        source = qkv + (token * (all_heads - KV_HEADS) + source_head) * SIZE + column
    low = tl.load(source, inside, 0).to(tl.float32)
    high = tl.load(source + half, inside, 0).to(tl.float32)

    if NORMS_VALUES:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        value_low = low * scale
        value_high = high * scale
    else:
        value_low = low
        value_high = high
    if kv_scales is not None:
        value_low *= factor
        value_high *= factor
    target = values + (slot * KV_HEADS + head - QUERY_HEADS - KV_HEADS) * SIZE + column
    tl.store(target, value_low, inside & is_value)
    tl.store(target + half, value_high, inside & is_value)

    # Queries and keys are normalised and rotated first.
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        low = low * scale * low_gains.to(tl.float32)
        high = high * scale * high_gains.to(tl.float32)
    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin
    if kv_scales is not None:
        rotated_low *= factor
        rotated_high *= factor

    target = q + (token * QUERY_HEADS + head) * SIZE + column
    tl.store(target, rotated_low, inside & is_query)
    tl.store(target + half, rotated_high, inside & is_query)
    target = keys + (slot * KV_HEADS + head - QUERY_HEADS) * SIZE + column
    tl.store(target, rotated_low, inside & ~is_query & ~is_value)
    tl.store(target + half, rotated_high, inside & ~is_query & ~is_value)
