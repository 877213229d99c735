"""Write the quantised checkpoints in this folder, each with its format's own library.

Every checkpoint is a made-up one-layer model. Beside it, expected.safetensors holds `ids` and the
`logits` of a plain float32 transformers model whose weights that library unpacked from the saved
tensors. Scales are widened to float32 before unpacking, so the weights are not rounded to 16 bits.
Activations are never quantised.

Made on a CPU with gptqmodel 7.7.0, autoawq 0.2.9, llmcompressor 0.15.0, compressed-tensors 0.20.1,
transformers 5.27.1 and torch 2.13.0. Their pins conflict, so in a scratch environment that has
those last two:

    pip install accelerate datasets device-smi logbar loguru ninja nvidia-ml-py protobuf
    pip install py-cpuinfo pypcre threadpoolctl zstandard
    pip install --no-deps gptqmodel==7.7.0 autoawq==0.2.9
    pip install --no-deps llmcompressor==0.15.0 compressed-tensors==0.20.1
    pip install --no-deps auto-round defuser tokenicer torchao
    GPTQMODEL_CPU_WORKERS=2 python tests/quantized/make.py [NAME ...]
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

from tiny import make_model, reference_model  # noqa: E402

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
}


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
            parts[part] = tensor.float() if "scale" in part else tensor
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


def compressed(source, out, family, preset, ignore=(), weights=None, inputs=None):
    """llm-compressor's whole pipeline, rounding to nearest.

    ``weights`` and ``inputs`` change the preset, to give it smaller groups or blocks.
    """
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    set_fields(scheme.weights, weights)
    set_fields(scheme.input_activations, inputs)
    model = source_model(source, family, torch.bfloat16, zero_points=not scheme.weights.symmetric)
    static = scheme.input_activations is not None and not scheme.input_activations.dynamic
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head", *ignore])
    if static:
        samples = [{"input_ids": ids} for ids in random_ids(16, 64)]
        dataset = torch.utils.data.DataLoader(samples)
        oneshot(model=model, recipe=recipe, dataset=dataset, pipeline="basic")
    else:
        oneshot(model=model, recipe=recipe, dataset=None, pipeline="datafree")
    model.save_pretrained(out, save_compressed=True)

    settings, tensors = read(out)
    (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    for module, parts in take_modules(tensors, ".weight_scale"):
        tensors[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"]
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
    "fp8-block": fp8,
}


def make(name):
    folder = HERE / name
    # The libraries leave logs in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source = Path("source")
        out = Path("out")
        weights = FIXTURES[name](source, out)
        model = reference_model(source)
        tied_head = {"lm_head.weight": weights["model.embed_tokens.weight"]}
        model.load_state_dict(tied_head | weights)
        ids = random_ids(12)
        with torch.no_grad():
            logits = model(ids[None]).logits[0]
        folder.mkdir(exist_ok=True)
        save_file({"ids": ids, "logits": logits}, folder / "expected.safetensors")
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(out / file, folder / file)


if __name__ == "__main__":
    for name in sys.argv[1:] or FIXTURES:
        make(name)
