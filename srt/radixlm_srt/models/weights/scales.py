"""Reads the scales that a checkpoint has for what a model computes: inputs, keys and values."""

import torch
from torch import Tensor

from ...common.errors import StartupError
from .formats import FLOATS, ONE_SCALE, Tensors

# Under a layer's attention, as compressed-tensors, ModelOpt and AutoFP8 name them.
KV_NAMES = [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale", "kv_scale")]
INPUT_NAMES = ("input_scale", "activation_scale")


def read_input_scale(tensors: Tensors, matrix: str) -> float:
    """The one scale by which all of a matrix's inputs are divided, before they are rounded."""
    names = [f"{matrix}.{suffix}" for suffix in INPUT_NAMES]
    name = next((name for name in names if tensors.shape(name) is not None), names[0])
    return _read(tensors, name, count=1, remedy="Leave quantize unset.").item()


def read_kv_scales(tensors: Tensors, attention: str, heads: int) -> Tensor | None:
    """The keys' scales and the values', as ``[2, head]``, if the layer has any."""
    for suffixes in KV_NAMES:
        names = [f"{attention}.{suffix}" for suffix in suffixes]
        if any(tensors.shape(name) is not None for name in names):
            remedy = "Leave kv_dtype at auto."
            return torch.stack([_read(tensors, name, heads, remedy) for name in names])
    return None


def _read(tensors: Tensors, name: str, count: int, remedy: str) -> Tensor:
    """So many scales, from as many or from one."""
    shape = tensors.shape(name)
    if shape is None or shape not in (*ONE_SCALE, (count, 1), (count, 1, 1)):
        shape = (count,)  # `read` says what is wrong with any other.
    scales = tensors.read(name, FLOATS, shape).float().flatten()
    is_usable = scales.isfinite() & (scales > 0)
    if not is_usable.all():
        value = scales[~is_usable][0].item()
        raise StartupError(f"The scale {name} is {value}, so it was never calibrated. {remedy}")
    return scales.expand(count)
