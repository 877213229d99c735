"""The kernels in plain torch: the CPU's path, and the definition that Triton's are tested by."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from .draws import CELL, POSITION, SEED_HIGH, SEED_LOW, TEMPERATURE


class Projected(NamedTuple):
    """What follows the queries in a layer's product, and so what `rope_store` writes."""

    keys: bool = True  # Without them it writes nothing: the layer reads another's keys and values.
    values: bool = True  # Without them the keys serve as values, as they are before their norm.
    norms_values: bool = False  # whether each value head is normed, with no weights


QKV = Projected()


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale).mul_(weight).to(x.dtype)


def add_normed(
    residual: Tensor, x: Tensor, other: Tensor | None, weights: Tensor, eps: float, factor: float
) -> None:
    """Add the RMS norm of ``x`` by ``weights[0]`` to ``residual``, and multiply that by ``factor``.

    With ``other``, ``x`` first becomes the sum of the two's norms, by the next rows of ``weights``.
    """
    wide = x.float()
    if other is not None:
        wide = rms_norm(wide, weights[1], eps) + rms_norm(other.float(), weights[2], eps)
    residual.copy_(rms_norm(wide, weights[0], eps).add_(residual).mul_(factor))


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
    """Rotate queries and keys, write keys and values to their slots, and return the queries.

    ``rotations[position]`` holds the cosines, then the sines. ``head_norms``, if given, holds the
    weights of an RMS norm over each query head, then those of one over each key head, if any.
    ``positions`` has one for each token, or else one for each token and pair of a head's numbers.

    Keys are stored divided by ``kv_scales[0, head]``, and values by ``kv_scales[1, head]``. Queries
    are multiplied by their keys' scale, so scores stay the same. The caller scales the result.
    """
    _, kv_heads, size = keys.shape
    heads = qkv.unflatten(1, (-1, size))
    if positions.ndim == 2:
        own_rotations = rotations.gather(0, positions.long().repeat(1, 2))
    else:
        own_rotations = rotations[positions]
    cos, sin = own_rotations.unsqueeze(1).chunk(2, -1)

    def rotated(vectors: Tensor, norm_index: int) -> Tensor:
        wide = vectors.float()
        if head_norms is not None:
            wide = rms_norm(wide, head_norms[norm_index], eps)
        low, high = wide.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    first_key = heads.shape[1]
    if projected.keys:
        first_key -= (2 if projected.values else 1) * kv_heads
        new_keys = rotated(heads[:, first_key : first_key + kv_heads], norm_index=1)
        new_values = heads[:, -kv_heads:]
        if projected.norms_values:
            new_values = rms_norm(new_values, 1.0, eps)
        if kv_scales is None:
            new_keys = new_keys.to(qkv.dtype)
        else:
            new_keys = new_keys / kv_scales[0, :, None]
            new_values = new_values / kv_scales[1, :, None]
        store(keys, slots, new_keys)
        store(values, slots, new_values)

    queries = rotated(heads[:, :first_key], norm_index=0)
    if kv_scales is not None:
        queries *= kv_scales[0].repeat_interleave(first_key // kv_heads)[:, None]
    return queries.to(qkv.dtype)


def store(pool: Tensor, slots: Tensor, vectors: Tensor) -> None:
    """Write vectors to their slots. In float8, what is out of range becomes the largest value."""
    if pool.itemsize == 1:
        limit = torch.finfo(pool.dtype).max
        narrow = vectors.clamp(-limit, limit).to(pool.dtype)
        pool.view(torch.uint8)[slots] = narrow.view(torch.uint8)
    else:
        pool[slots] = vectors.to(pool.dtype)


def gather(pool: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy the vectors in those slots side by side, in ``dtype``."""
    # torch has few operators for float8, so those are copied as bytes.
    bits = pool.view(torch.uint8) if pool.itemsize == 1 else pool
    return bits.index_select(0, slots).view(pool.dtype).to(dtype)


def gate_mul(gate_up: Tensor, gelu: bool = False) -> Tensor:
    """SiLU of the first half of the columns, or their GELU by tanh, times the second half."""
    gate, up = gate_up.chunk(2, -1)
    activated = F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)
    return activated.mul_(up)


def soft_cap(logits: Tensor, cap: float) -> None:
    """Make each logit ``cap * tanh(logit / cap)``, in place."""
    logits.copy_((logits.float() / cap).tanh_().mul_(cap))


def mask(logits: Tensor, indices: Tensor, bits: Tensor) -> None:
    """Forbid tokens by setting their logits to -inf.

    ``logits[indices[i], t]`` is forbidden if bit ``t % 32`` of ``bits[i, t // 32]`` is clear.
    """
    vocab = logits.shape[1]
    shifts = torch.arange(32, dtype=bits.dtype, device=bits.device)
    allowed = (bits.unsqueeze(2) >> shifts) & 1
    is_forbidden = allowed.flatten(1)[:, :vocab] == 0
    logits[indices] = logits[indices].masked_fill(is_forbidden, -torch.inf)


def nucleus_floors(logits: Tensor, limits: Tensor) -> Tensor:
    """For each draw, the lowest logit among the fewest tokens that hold top_p of its mass.

    ``limits[draw]`` is its temperature, then its top_p. The floor is -inf if top_p is 1 or more,
    or if the draw has a NaN or no finite maximum.
    """
    floors = limits.new_full((len(logits),), -torch.inf)
    for draw, (temperature, top_p) in enumerate(limits.tolist()):
        if top_p < 1 and logits[draw].amax().isfinite():
            floors[draw] = _nucleus_floor(logits[draw].float(), temperature, top_p)
    return floors


def _nucleus_floor(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    top = logits.amax()
    total = ((logits - top) / temperature).exp_().sum()
    # Tokens with under this mass each hold under 1 - top_p together, so only the rest are sorted.
    negligible = (1 - top_p) * total / len(logits) / 2
    likely = logits[logits >= top + temperature * negligible.log()]
    ranked = likely.sort(descending=True).values
    masses = ((ranked - top) / temperature).exp_()
    short_of_top_p = (masses.cumsum(0, dtype=torch.float64) < top_p * total.double()).sum()
    return ranked[short_of_top_p.clamp(max=len(ranked) - 1)]


def pick(logits: Tensor, draws: Tensor, floors: Tensor | None, tokens: Tensor) -> Tensor:
    """Make each draw from its logits. One with a NaN, or with no finite maximum, gives -1.

    The token drawn has the largest logit + temperature * Gumbel noise, among logits at or over the
    draw's floor. The noise is a hash of seed, position and token id, so other draws cannot change
    it. The token is also written to the draw's cell of ``tokens``, with 0 in place of -1.
    The module `draws` has the layout of a draw.
    """
    scores = logits.to(torch.float32, copy=True)
    usable = scores.amax(1).isfinite()
    if floors is not None:
        scores.masked_fill_(scores < floors[:, None], -torch.inf)
    for own_scores, draw in zip(scores, draws.cpu().numpy(), strict=True):
        temperature = float(draw.view(np.float32)[TEMPERATURE])
        if temperature:
            noise = _gumbel(draw.view(np.uint32), len(own_scores))
            own_scores.add_(noise.to(scores.device), alpha=temperature)
    picked = torch.where(usable, scores.argmax(1), -1).int()
    tokens.view(-1)[draws[:, CELL]] = picked.clamp(min=0)
    return picked


def pick_in_nucleus(
    logits: Tensor, draws: Tensor, floors: Tensor | None, limits: Tensor, tokens: Tensor
) -> Tensor:
    """`pick` among the tokens that also pass `nucleus_floors`."""
    own_floors = nucleus_floors(logits, limits)
    if floors is not None:
        own_floors = own_floors.maximum(floors)
    return pick(logits, draws, own_floors, tokens)


def _gumbel(draw: NDArray[np.uint32], vocab: int) -> Tensor:
    """Gumbel noise for each token id, from a hash of it and of a draw's seed and position."""
    fields = draw[:, None]  # Each stays an array, since numpy warns when a scalar overflows.
    first_key = _mix(fields[SEED_LOW] ^ _mix(fields[POSITION]))
    second_key = _mix(fields[SEED_HIGH] + first_key)
    ids = np.arange(vocab, dtype=np.uint32)
    bits = _mix(_mix(ids ^ first_key) + second_key)
    uniform = torch.from_numpy(bits.astype(np.float32))
    uniform.add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    # With -log(1 - u), winners come from values near zero, where a float32 is finest.
    exponential = uniform.neg_().log1p_().neg_()
    return exponential.log_().neg_()


def _mix(x: Any) -> Any:
    """MurmurHash3's 32-bit finaliser, over an array of uint32."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def move_rows(tensors: list[Tensor], slots: Tensor, buffer: Tensor, to_buffer: bool) -> None:
    """Copy between those rows of contiguous matrices and ``buffer``, which has all in a row."""
    widths = [tensor.shape[1] for tensor in tensors]
    for tensor, columns in zip(tensors, buffer.split(widths, 1), strict=True):
        if to_buffer:
            torch.index_select(tensor, 0, slots, out=columns)
        else:
            tensor.index_copy_(0, slots, columns)
