"""The table of rotary position angles, with each supported kind of scaling."""

import math

import torch
from torch import Tensor

from ..checkpoint.config import Rope


def rotation_table(rope: Rope, head_size: int, positions: int, device: torch.device) -> Tensor:
    """``[position]`` holds the cosines, then the sines. In float32, as the models were trained."""
    speeds = 1.0 / rope.rope_theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    slowed = _slowed_share(rope, speeds)
    speeds = speeds / rope.factor * slowed + speeds * (1 - slowed)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device=device), speeds.to(device))
    return torch.cat([angles.cos(), angles.sin()], 1) * _amplitude(rope)


def _slowed_share(rope: Rope, speeds: Tensor) -> Tensor:
    """How far each pair of dimensions moves from its trained speed (0) to that speed over the factor (1)."""
    pairs, trained = len(speeds), rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = trained * speeds / (2 * math.pi)
        return ((rope.high_freq_factor - turns) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)).clamp(0, 1)
    if rope.rope_type == "yarn":
        # The pairs that make beta_fast and beta_slow turns over the trained length.
        first, last = (
            pairs * math.log(trained / (2 * math.pi * turns), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.full_like(speeds, rope.rope_type == "linear")


def _amplitude(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
