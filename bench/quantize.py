"""Writes a model in each quantised format, with that format's own library, for bench/perplexity.py.

python bench/quantize.py MODEL TEXT FOLDER [FORMAT ...]

tests/quantized/make.py says how to install the libraries.
"""

import argparse
import contextlib
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

GROUP = 64  # The usual 128 does not divide every small model's width.
SAMPLES = 16  # to calibrate on
LENGTH = 256  # of each, in tokens


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)


def gptq(source, samples, out):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        bits=4, group_size=GROUP, sym=True, desc_act=False, device="cpu", offload_to_disk=False
    )
    model = GPTQModel.load(source, config, dtype=torch.bfloat16)
    inputs = [{"input_ids": ids, "attention_mask": [1] * LENGTH} for ids in samples]
    model.quantize(inputs, backend=BACKEND.GPTQ_TORCH)
    model.save(out)


def copy_tensors(module, state, prefix, metadata):
    """A hook that makes a module's state dict hold copies of its tensors."""
    for name, tensor in state.items():
        if name.startswith(prefix):
            state[name] = tensor.clone()


def awq(source, samples, out):
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.bfloat16)
    # Its search changes weights in place, and restores them from `.cpu()`. On a CPU that is no
    # copy, so the hook makes one.
    for module in model.model.model.layers.modules():
        module.register_state_dict_post_hook(copy_tensors)
    settings = {"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model.quantize(tokenizer, settings, samples, max_calib_seq_len=LENGTH)
    model.save_quantized(out)


def compressed(source, samples, out, preset, kv=None):
    """Write one of compressed-tensors' presets, rounding to nearest.

    The samples give only static scales: the inputs', and with ``kv`` the KV cache's.
    """
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = load(source)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size and scheme.weights.type == "int":
        scheme.weights.group_size = GROUP
    recipe = QuantizationModifier(
        config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=kv
    )
    if kv:
        dataset = torch.utils.data.DataLoader([{"input_ids": torch.tensor(ids)} for ids in samples])
        oneshot(model=model, recipe=recipe, dataset=dataset, pipeline="basic")
    else:
        oneshot(model=model, recipe=recipe, pipeline="datafree")
    model.save_pretrained(out, save_compressed=True)


def fp8(source, samples, out):
    """Write FP8 with transformers' own rounding and config. Its whole pipeline needs a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = load(source)
    settings = transformers.FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    model.save_pretrained(out)
    tensors = load_file(f"{out}/model.safetensors")
    matrices = {name: tensor for name, tensor in tensors.items() if name.endswith("proj.weight")}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(matrices)
    save_file(tensors, f"{out}/model.safetensors", {"format": "pt"})
    model.config.quantization_config = settings
    model.config.save_pretrained(out)


FORMATS = {
    "fp8": fp8,
    "ct-fp8": partial(compressed, preset="FP8_DYNAMIC"),
    "ct-fp8-static": partial(compressed, preset="FP8", kv={"num_bits": 8, "type": "float"}),
    "ct-nvfp4": partial(compressed, preset="NVFP4A16"),
    "ct-mxfp4": partial(compressed, preset="MXFP4A16"),
    "ct-int8": partial(compressed, preset="W8A8"),
    "ct-int4": partial(compressed, preset="W4A16"),
    "gptq": gptq,
    "awq": awq,
}


def calibration_samples(tokenizer, text):
    ids = tokenizer.encode(text)[: SAMPLES * LENGTH]
    return torch.tensor(ids).view(SAMPLES, LENGTH).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name")
    parser.add_argument(
        "text", type=Path, help=f"a file of at least {SAMPLES * LENGTH} tokens, to calibrate on"
    )
    parser.add_argument("folder", type=Path, help="gets a folder for each format")
    parser.add_argument(
        "formats", nargs="*", default=FORMATS, help=f"of {', '.join(FORMATS)}; default: all"
    )
    given = parser.parse_args()
    source = snapshot_download(given.model, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    samples = calibration_samples(tokenizer, given.text.read_text())
    for name in given.formats:
        out = str(given.folder.resolve() / name)
        # The libraries leave logs in the working directory.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            FORMATS[name](source, samples, out)
        tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main()
