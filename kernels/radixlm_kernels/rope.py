"""`reference.rope_store` in Triton: head norms, rotation and the write to the KV pool, fused."""

import triton
import triton.language as tl
from torch import Tensor

from .arrays import ceil_div
from .launch import await_inputs, early_launch, release_next

BLOCK_HEADS = 16


def rope_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotations: Tensor,
    head_norms: Tensor | None,
    eps: float,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    _, kv_heads, size = keys.shape
    tokens, width = qkv.shape
    all_heads = width // size
    query_heads = all_heads - 2 * kv_heads
    q = qkv.new_empty(tokens, query_heads, size)
    _rope_store[(tokens, ceil_div(all_heads, BLOCK_HEADS))](
        qkv,
        positions,
        slots,
        rotations,
        head_norms,
        eps,
        keys,
        values,
        q,
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        BLOCK_HEADS=BLOCK_HEADS,
        PADDED_HALF=triton.next_power_of_2(size // 2),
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
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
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
    rotation = rotations + tl.load(positions + token).to(tl.int64) * SIZE + column
    cos = tl.load(rotation, in_half)
    sin = tl.load(rotation + half, in_half)
    if head_norms is not None:
        gains = head_norms + tl.where(is_query, 0, SIZE) + column
        low_gains = tl.load(gains, inside)
        high_gains = tl.load(gains + half, inside)

    await_inputs(EARLY)
    source = qkv + (token * all_heads + head) * SIZE + column
    low = tl.load(source, inside, 0).to(tl.float32)
    high = tl.load(source + half, inside, 0).to(tl.float32)

    # Values are stored as they are.
    target = values + (slot * KV_HEADS + head - QUERY_HEADS - KV_HEADS) * SIZE + column
    tl.store(target, low, inside & is_value)
    tl.store(target + half, high, inside & is_value)

    # Queries and keys are normalised and rotated first.
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + eps)[:, None]
        low = low * scale * low_gains.to(tl.float32)
        high = high * scale * high_gains.to(tl.float32)
    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin

    target = q + (token * QUERY_HEADS + head) * SIZE + column
    tl.store(target, rotated_low, inside & is_query)
    tl.store(target + half, rotated_high, inside & is_query)
    target = keys + (slot * KV_HEADS + head - QUERY_HEADS) * SIZE + column
    tl.store(target, rotated_low, inside & ~is_query & ~is_value)
    tl.store(target + half, rotated_high, inside & ~is_query & ~is_value)
