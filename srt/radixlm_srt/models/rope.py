"""The table of rotary position angles, with each supported kind of scaling."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpoint.rope import Rope


def rotation_table(rope: Rope, head_size: int, positions: int, device: torch.device) -> Tensor:
    """``[position]`` holds the cosines, then the sines. In float32, as the models were trained.

    Where only a part of a head is rotated, the other pairs come last and never turn.
    """
    rotated = rope.rotated(head_size)
    exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
    speeds = 1.0 / rope.rope_theta**exponents
    slowed = _slowed_share(rope, speeds)
    speeds = speeds / rope.factor * slowed + speeds * (1 - slowed)
    if rope.rope_type == "proportional":  # The slower pairs do not turn at all.
        speeds[int(rope.partial_rotary_factor * head_size // 2) :] = 0
    each_position = torch.arange(positions, dtype=torch.float32, device=device)
    angles = torch.outer(each_position, speeds.to(device))
    still_pairs = (0, (head_size - rotated) // 2)
    cosines = F.pad(angles.cos() * _amplitude(rope), still_pairs, value=1)
    sines = F.pad(angles.sin() * _amplitude(rope), still_pairs, value=0)
    return torch.cat([cosines, sines], 1)


def _slowed_share(rope: Rope, speeds: Tensor) -> Tensor:
    """For each pair of dimensions: 0 keeps its trained speed, and 1 divides that by the factor."""
    match rope.rope_type:
        case "linear" | "proportional":
            return torch.ones_like(speeds)
        case "llama3":
            return _llama3_share(rope, speeds)
        case "yarn":
            return _yarn_share(rope, pairs=len(speeds))
    return torch.zeros_like(speeds)


def _llama3_share(rope: Rope, speeds: Tensor) -> Tensor:
    """Falls from 1 to 0 as a pair's turns over the trained length pass through a band."""
    turns = rope.original_max_position_embeddings * speeds / (2 * math.pi)
    band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    return ((rope.high_freq_factor - turns) / band).clamp(0, 1)


def _yarn_share(rope: Rope, pairs: int) -> Tensor:
    """Rises from the pair that makes beta_fast turns over the trained length to beta_slow's."""

    def pair_that_makes(turns: float) -> float:
        positions_per_radian = rope.original_max_position_embeddings / (2 * math.pi * turns)
        return pairs * math.log(positions_per_radian, rope.rope_theta)

    first = pair_that_makes(rope.beta_fast)
    last = pair_that_makes(rope.beta_slow)
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    width = 0.001 if last == first else last - first
    return ((torch.arange(pairs) - first) / width).clamp(0, 1)


def _amplitude(rope: Rope) -> float:
    """YaRN scales queries and keys up, so that attention stays as sharp over more keys."""
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return rope.attn_factor * (1 + growth)
