"""Write the quantised checkpoints in this folder, each with its format's own library.

Every checkpoint is a made-up one-layer model. Beside it, expected.safetensors holds `ids` and the
`logits` of a plain float32 transformers model whose weights that library unpacked from the saved
tensors. Scales are widened to float32 before unpacking, so the weights are not rounded to 16 bits.
Activations, keys and values are not rounded there. `rounded_logits`, where there are any, are with
the layers' inputs rounded to FP8 as well, by the library's own functions.

Made on a CPU with gptqmodel 7.7.0, autoawq 0.2.9, llmcompressor 0.15.0, compressed-tensors 0.20.1,
nvidia-modelopt 0.49.0, transformers 5.27.1 and torch 2.13.0. Their pins conflict, so in a scratch
environment that has those last two:

    pip install accelerate datasets device-smi logbar loguru ninja nvidia-ml-py protobuf
    pip install py-cpuinfo pypcre threadpoolctl zstandard
    pip install --no-deps gptqmodel==7.7.0 autoawq==0.2.9
    pip install --no-deps llmcompressor==0.15.0 compressed-tensors==0.20.1
    pip install omegaconf pulp scipy
    pip install --no-deps nvidia-modelopt==0.49.0
    pip install --no-deps auto-round defuser tokenicer torchao
    GPTQMODEL_CPU_WORKERS=2 python tests/quantized/make.py [NAME ...]

Those with compressed-tensors' KV scales need transformers 5.17. With 5.27 it silently writes none.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from tiny import edit_json, make_model, reference_model  # noqa: E402

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}
KV_SCALES = (".k_scale", ".v_scale")


def random_ids(*shape):
    generator = torch.Generator().manual_seed(shape[0])
    return torch.randint(3, 280, shape, generator=generator)


def source_model(folder, family, dtype, zero_points=False):
    make_model(folder, family, **SHAPE)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
    if zero_points:
        # A row with no negative weight has the zero point 0, which GPTQ's v1 format cannot store
        # without a borrow. These rows fall first in a packed word, last in one, and side by side.
        rows = [0, 15, 18, 19]
        weight = model.model.layers[0].self_attn.o_proj.weight.data
        weight[rows] = weight[rows].abs() / 2 + 0.05
    model.save_pretrained(folder)
    return model


def read(folder):
    """A checkpoint's quantisation settings, and its tensors."""
    config = json.loads((folder / "config.json").read_text())
    return config["quantization_config"], load_file(folder / "model.safetensors")


def take_modules(tensors, marker):
    """Remove and yield the tensors of each module that has one named ``marker``. Biases stay."""
    modules = [name.removesuffix(marker) for name in tensors if name.endswith(marker)]
    for module in modules:
        prefix = f"{module}."
        names = [name for name in tensors if name.startswith(prefix) and not name.endswith(".bias")]
        parts = {}
        for name in names:
            part = name.removeprefix(prefix)
            tensor = tensors.pop(name)
            is_wide = "scale" in part and tensor.itemsize > 1
            parts[part] = tensor.float() if is_wide else tensor
        yield module, parts


def gptq(source, out, family, **options):
    """GPTQModel's whole pipeline, calibrated on random tokens."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    source_model(source, family, torch.float16, zero_points=not options["sym"])
    defaults = {"bits": 4, "desc_act": False}
    config = QuantizeConfig(device="cpu", offload_to_disk=False, **defaults | options)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    texts = random_ids(16, 64).tolist()
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in texts]
    model.quantize(samples, backend=BACKEND.GPTQ_TORCH)
    model.save(str(out))

    settings, tensors = read(out)
    packing = {name: settings[name] for name in ("bits", "group_size", "sym", "desc_act")}
    for module, parts in take_modules(tensors, ".qweight"):
        layer = TorchLinear(
            **packing,
            in_features=len(parts["g_idx"]),
            out_features=parts["scales"].shape[1],
            bias=False,
        )
        layer.load_state_dict(parts, assign=True)
        if settings["checkpoint_format"] == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, settings["bits"], torch.int32)
        tensors[f"{module}.weight"] = layer.dequantize_weight().T
    return tensors


def awq(source, out):
    """AutoAWQ's min/max rounding, layer packer and config, without its search for scales."""
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model = source_model(source, "qwen2", torch.float16, zero_points=True)
    options = SimpleNamespace(w_bit=4, group_size=32, zero_point=True)
    for name, linear in list(model.model.named_modules()):
        if not isinstance(linear, torch.nn.Linear):
            continue
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, linear.weight.data)
        linear.weight.data = rounded
        scales = scales.T.contiguous()
        zeros = zeros.T.contiguous()
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zeros)
        model.model.set_submodule(name, packed)
    model.config.quantization_config = AwqConfig(q_group_size=32).to_transformers_dict()
    model.save_pretrained(out)

    settings, tensors = read(out)
    for module, parts in take_modules(tensors, ".qweight"):
        weight = dequantize_gemm(**parts, bits=settings["bits"], group_size=settings["group_size"])
        tensors[f"{module}.weight"] = weight.T
    return tensors


def set_fields(target, changes):
    for name, value in (changes or {}).items():
        setattr(target, name, value)


def compressed(source, out, family, preset, ignore=(), weights=None, inputs=None, kv=None):
    """llm-compressor's whole pipeline, rounding to nearest.

    ``weights`` and ``inputs`` change the preset, to give it smaller groups or blocks. ``kv`` is
    the strategy of the KV cache's scales, if it has any.
    """
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    set_fields(scheme.weights, weights)
    set_fields(scheme.input_activations, inputs)
    model = source_model(source, family, torch.bfloat16, zero_points=not scheme.weights.symmetric)
    static = scheme.input_activations is not None and scheme.input_activations.dynamic is not True
    recipe = QuantizationModifier(
        config_groups={"group_0": scheme},
        ignore=["lm_head", *ignore],
        kv_cache_scheme=kv and {"num_bits": 8, "type": "float", "strategy": kv},
    )
    if static or kv:
        samples = [{"input_ids": ids} for ids in random_ids(16, 64)]
        dataset = torch.utils.data.DataLoader(samples)
        oneshot(model=model, recipe=recipe, dataset=dataset, pipeline="basic")
    else:
        oneshot(model=model, recipe=recipe, dataset=None, pipeline="datafree")
    model.save_pretrained(out, save_compressed=True)

    settings, tensors = read(out)
    (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
    assert bool(settings["kv_cache_scheme"]) == bool(kv)
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    for module, parts in take_modules(tensors, ".weight_scale"):
        tensors[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"]
        if "weight_packed" in parts and scheme.weights.type == "float":
            tensors[f"{module}.weight"] = unrounded_fp4(parts, compressor, scheme.weights)
        elif scheme.input_activations and scheme.input_activations.type == "float":
            scale = parts.get("input_scale")
            tensors[f"{module}.rounding"] = partial(round_inputs, scheme.input_activations, scale)
    return tensors


def unrounded_fp4(parts, compressor, settings):
    """The steps of the library's `decompress`, which itself works in bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    packed = parts["weight_packed"]
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    scales = compressor._decompress_scale(parts["weight_scale"], torch.float32)
    return dequantize(values, scales, args=settings, global_scale=parts.get("weight_global_scale"))


def round_inputs(settings, scale, module, inputs):
    """A hook that rounds a layer's inputs as compressed-tensors does."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    (x,) = inputs
    if scale is None:
        scale, _ = compute_dynamic_scales_and_zp(x, settings, module)
    return fake_quantize(x, scale, None, settings)


def modelopt(source, out, family, preset, kv=False, own_file=False):
    """ModelOpt's whole pipeline. Older versions wrote their settings only to their ``own_file``."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = source_model(source, family, torch.bfloat16)
    config = getattr(mtq, preset)
    if kv:
        config = config | {"quant_cfg": config["quant_cfg"] + mtq.FP8_KV_CFG["quant_cfg"]}
    mtq.quantize(model, config, lambda model: model(random_ids(16, 64)))
    export_hf_checkpoint(model, torch.bfloat16, export_dir=out)

    _, tensors = read(out)
    if own_file:
        edit_json(out / "config.json", drop=["quantization_config"])
    else:
        (out / "hf_quant_config.json").unlink()
    for module, parts in take_modules(tensors, ".weight_scale"):
        weight = parts["weight"]
        scale = parts["weight_scale"]
        if "weight_scale_2" in parts:
            shape = torch.Size([len(weight), 2 * weight.shape[1]])
            tensors[f"{module}.weight"] = NVFP4QTensor(shape, torch.float32, weight).dequantize(
                scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            tensors[f"{module}.weight"] = weight.float() * scale.reshape(-1, 1)
    return tensors


def fp8(source, out):
    """transformers' quantise operation and config. Its whole pipeline needs a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = source_model(source, "qwen3", torch.bfloat16)
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = load_file(source / "model.safetensors")
    projections = {name: tensors[name] for name in tensors if name.endswith("proj.weight")}
    tensors |= Fp8Quantize(quantizer).convert(projections)
    model.config.quantization_config = config
    model.config.save_pretrained(out)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})

    _, tensors = read(out)
    for module, parts in take_modules(tensors, ".weight_scale_inv"):
        tensors[f"{module}.weight"] = Fp8Dequantize(quantizer).convert(parts)["weight"]
    return tensors


FIXTURES = {
    "gptq-symmetric": partial(gptq, family="qwen2", group_size=32, sym=True),
    "gptq-asymmetric": partial(gptq, family="llama", group_size=64, sym=False),
    "gptq-act-order": partial(gptq, family="qwen2", group_size=32, sym=True, desc_act=True),
    "gptq-v2": partial(
        gptq, family="llama", group_size=-1, sym=False, format="gptq_v2", act_group_aware=False
    ),
    "gptq-8bit": partial(gptq, family="llama", bits=8, group_size=32, sym=True),
    "awq": awq,
    "ct-fp8-channel": partial(compressed, family="qwen2", preset="FP8_DYNAMIC"),
    "ct-fp8-tensor": partial(compressed, family="llama", preset="FP8"),
    "ct-fp8-block": partial(
        compressed,
        family="llama",
        preset="FP8_BLOCK",
        weights={"block_structure": [32, 32]},
        inputs={"group_size": 32},
    ),
    "ct-int4": partial(
        compressed,
        family="llama",
        preset="W4A16",
        weights={"group_size": 32},
        ignore=["model.layers.0.mlp.down_proj"],
    ),
    "ct-int4-asymmetric": partial(
        compressed, family="qwen2", preset="W4A16_ASYM", weights={"group_size": 32}
    ),
    "ct-int8": partial(compressed, family="llama", preset="W8A8"),
    "ct-nvfp4": partial(compressed, family="qwen2", preset="NVFP4", kv="attn_head"),
    "ct-mxfp4": partial(compressed, family="llama", preset="MXFP4A16", kv="tensor"),
    "fp8-block": fp8,
    "modelopt-fp8": partial(modelopt, family="llama", preset="FP8_DEFAULT_CFG", kv=True),
    "modelopt-nvfp4": partial(modelopt, family="qwen3", preset="NVFP4_DEFAULT_CFG", own_file=True),
}


def take_roundings(weights):
    """Remove and yield the hook of each module whose inputs are rounded."""
    for name in [name for name in weights if name.endswith(".rounding")]:
        yield name.removesuffix(".rounding"), weights.pop(name)


def make(name):
    folder = HERE / name
    # The libraries leave logs in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source = Path("source")
        out = Path("out")
        weights = FIXTURES[name](source, out)
        model = reference_model(source)
        tied_head = {"lm_head.weight": weights["model.embed_tokens.weight"]}
        roundings = dict(take_roundings(weights))
        kept = {name: each for name, each in weights.items() if not name.endswith(KV_SCALES)}
        model.load_state_dict(tied_head | kept)
        model.requires_grad_(False)
        ids = random_ids(12)
        expected = {"ids": ids, "logits": model(ids[None]).logits[0]}
        for module, hook in roundings.items():
            model.get_submodule(module).register_forward_pre_hook(hook)
        if roundings:
            expected["rounded_logits"] = model(ids[None]).logits[0]
        folder.mkdir(exist_ok=True)
        save_file(expected, folder / "expected.safetensors")
        for file in ("config.json", "hf_quant_config.json", "model.safetensors"):
            if (out / file).exists():
                shutil.copyfile(out / file, folder / file)


if __name__ == "__main__":
    for name in sys.argv[1:] or FIXTURES:
        make(name)
