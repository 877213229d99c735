"""The kernels in plain torch: the CPU's path, and the definition that `fused` is tested against."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).mul_(weight).to(x.dtype)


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
    """Rotate queries and keys, write keys and values to their slots, and return the queries.

    ``rotations[position]`` holds the cosines, then the sines. ``head_norms[0]`` and ``[1]``, if given,
    are the weights of an RMS norm over each query head and each key head.
    """
    _, kv_heads, size = keys.shape
    heads = qkv.unflatten(1, (-1, size))
    qk = heads[:, :-kv_heads].float()
    if head_norms is not None:
        q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
        qk = torch.cat([rms_norm(q, head_norms[0], eps), rms_norm(k, head_norms[1], eps)], 1)
    cos, sin = rotations[positions].unsqueeze(1).chunk(2, -1)
    low, high = qk.chunk(2, -1)
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)
    store(keys, slots, qk[:, -kv_heads:])
    store(values, slots, heads[:, -kv_heads:])
    return qk[:, :-kv_heads]


def store(pool: Tensor, slots: Tensor, vectors: Tensor) -> None:
    """In a float8 pool, what is out of range becomes the largest value."""
    if pool.itemsize == 1:
        limit = torch.finfo(pool.dtype).max
        pool.view(torch.uint8)[slots] = vectors.clamp(-limit, limit).to(pool.dtype).view(torch.uint8)
    else:
        pool[slots] = vectors.to(pool.dtype)


def gather(pool: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    bits = pool.view(torch.uint8) if pool.itemsize == 1 else pool  # torch has few operators for float8.
    return bits.index_select(0, slots).view(pool.dtype).to(dtype)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def mask(logits: Tensor, rows: Tensor, bits: Tensor) -> None:
    """Set ``logits[rows[i], t]`` to -inf wherever bit ``t % 32`` of ``bits[i, t // 32]`` is clear."""
    allowed = (bits.unsqueeze(2) >> torch.arange(32, dtype=bits.dtype, device=bits.device)) & 1
    logits[rows] = logits[rows].masked_fill(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def pick(logits: Tensor, draws: Tensor, floors: Tensor | None, tokens: Tensor) -> Tensor:
    """Draw a token for each row of ``logits``, or -1 where the row has a NaN or no finite maximum.

    A row of ``draws`` is (cell, position, seed's low word, seed's high word, temperature's float32 bits).
    The draw is the largest of logit + temperature * Gumbel noise, among logits at or over the row's
    floor. The noise is a hash of seed, position and token id, so a row's neighbours cannot change it.
    The token is also written to ``tokens`` at the flat index ``cell``, with 0 in place of -1.
    """
    scores = logits.to(torch.float32, copy=True)
    usable = scores.amax(1).isfinite()
    if floors is not None:
        scores.masked_fill_(scores < floors[:, None], -torch.inf)
    for row, draw in zip(scores, draws.cpu().numpy(), strict=True):
        if temperature := float(draw[4:].view(np.float32)[0]):
            row.add_(_gumbel(draw.view(np.uint32), len(row)).to(row.device), alpha=temperature)
    picked = torch.where(usable, scores.argmax(1), -1).int()
    tokens.view(-1)[draws[:, 0]] = picked.clamp(min=0)
    return picked


def _gumbel(draw: NDArray[np.uint32], count: int) -> Tensor:
    position, low, high = draw[1:2], draw[2:3], draw[3:4]
    first = _mix(low ^ _mix(position))
    bits = _mix(_mix(np.arange(count, dtype=np.uint32) ^ first) + _mix(high + first))
    # Winners come from values near zero, where a float32 is finest.
    uniform = torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Any) -> Any:
    """MurmurHash3's 32-bit finaliser, over an array of uint32."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
