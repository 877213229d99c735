"""Rounds the experts of a tiny checkpoint into each format, as its library lays that out.

Each function takes a matrix, and returns its tensors by suffix and the weights that they stand for.
The layouts themselves are checked against the libraries' own files, in quantized/.
"""

import shutil

import torch

from families import edit_tensors, set_quantization

GROUP = 64  # An expert's 96 units end in a short group, and two ranks part the first.
# Those of a recurrent layer. Published checkpoints quantise only the large ones, if any.
LARGE_PROJECTIONS = ["in_proj_qkv.weight", "in_proj_z.weight", "in_proj_qkvz.weight"]
SMALL_PROJECTIONS = ["in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight"]
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _words(fields, order=range(8)):
    """Pack each eight columns into a word."""
    eights = fields.long().unflatten(1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def _integers(weight, labels):
    """Fields, scales and zero points, transposed; and the weights that they make."""
    groups = [weight[:, labels == label] for label in labels.unique()]
    scales = torch.stack([each.abs().amax(1) / 6 for each in groups]).half()
    zeros = torch.randint(7, 10, scales.shape)
    fields = (weight.T / scales[labels]).round().long() + zeros[labels]
    return fields, scales, zeros, ((fields - zeros[labels]) * scales[labels].float()).T


def gptq(weight, act_order=False):
    inputs = weight.shape[1]
    labels = torch.arange(inputs) // (32 if act_order else GROUP)
    if act_order:  # The same for the gate and the other half, which have the same inputs.
        labels = labels[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    fields, scales, zeros, rounded = _integers(weight, labels)
    stored = {"qweight": _words(fields.T).T, "qzeros": _words(zeros - 1), "scales": scales}
    return stored | {"g_idx": labels.int()}, rounded


def awq(weight):
    fields, scales, zeros, rounded = _integers(weight, torch.arange(weight.shape[1]) // GROUP)
    stored = {"qweight": _words(fields, AWQ_ORDER), "qzeros": _words(zeros, AWQ_ORDER)}
    return stored | {"scales": scales}, rounded


def packed(weight):
    """compressed-tensors' symmetric 4 bits."""
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, keepdim=True) / 7
    signed = (groups / scales).round()
    stored = {"weight_packed": _words(signed.flatten(1) + 8), "weight_scale": scales[..., 0]}
    return stored, (signed * scales).flatten(1)


def block_fp8(weight):
    outputs, inputs = weight.shape
    scales = (1 + torch.rand(-(-outputs // GROUP), -(-inputs // GROUP))) * weight.abs().max() / 448
    each = scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:outputs, :inputs]
    fields = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": fields, "weight_scale_inv": scales}, fields.float() * each


def row_fp8(weight):
    """What ``quantize="fp8"`` is to make of a matrix, which is stored as it is."""
    scales = weight.abs().amax(1, keepdim=True) / 448
    return {"weight": weight}, (weight / scales).to(torch.float8_e4m3fn).float() * scales


def mxfp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil()
    codes = ((groups / exponents.exp2())[..., None] - FLOAT4).abs().argmin(-1)
    blocks = (codes[..., 0::2] | codes[..., 1::2] << 4).byte()
    stored = {"blocks": blocks, "scales": (exponents[..., 0] + 127).byte()}
    return stored, (FLOAT4[codes] * exponents.exp2()).flatten(1)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
PACKED_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
PACKED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": PACKED_WEIGHTS}},
}
FORMATS = {
    "packed": (packed, PACKED),
    "gptq": (gptq, GPTQ),
    "gptq-act-order": (lambda weight: gptq(weight, act_order=True), GPTQ | {"group_size": 32}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP}),
    "fp8-block": (block_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    "quantize": (row_fp8, None),
}


def quantize_layers(folder, format_name, also=(), but=()):
    """Quantise a model in place. Return a second folder, with the rounded weights as floats.

    ``also`` has the endings of more names to quantise, besides the layers' projections. Names
    with any part in ``but`` stay as they are.
    """
    quantize, settings = FORMATS[format_name]
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-rounded"))
    transposed = "gpt_oss" in (folder / "config.json").read_text()
    rounded = {}

    def edit(name, tensor):
        if tensor.ndim == 3 and "experts" in name:
            stack = tensor.transpose(1, 2) if transposed else tensor
            parts, weights = zip(*map(quantize, stack), strict=True)
            rounded[name] = torch.stack([each.T if transposed else each for each in weights])
            return _stacked(name, parts, format_name)
        endings = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight", *also)
        is_left = any(part in name for part in but)
        if format_name == "mxfp4" or is_left or not name.endswith(endings):
            return {name: tensor}
        stored, rounded[name] = quantize(tensor)
        return {name.removesuffix("weight") + suffix: each for suffix, each in stored.items()}

    edit_tensors(folder if settings else twin, edit)
    if settings:
        set_quantization(folder, **settings)
    else:
        shutil.copy(folder / "model.safetensors", twin)
    edit_tensors(twin, lambda name, tensor: {name: rounded.get(name, tensor)})
    return twin


def _stacked(name, parts, format_name):
    """The experts' tensors in stacks, as gpt-oss and transformers' FP8 name them."""
    stored = {}
    for suffix in parts[0]:
        ending = "_" + suffix if format_name == "mxfp4" else suffix.removeprefix("weight")
        stored[name + ending] = torch.stack([part[suffix] for part in parts])
    return stored
