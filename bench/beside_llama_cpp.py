"""Times one request on this CPU beside llama.cpp, with weights of 16, 8 and 4 bits.

    pip install gguf
    python bench/beside_llama_cpp.py /usr/bin/llama-bench

Both sides run one shape on random weights. As in the checkpoints that each usually gets, radixlm's
output head is not quantised, and llama.cpp's is.

Debian's llama.cpp-tools runs at full speed. conda-forge's llama.cpp lacks AVX on x86.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Ggml

from radixlm_srt import Engine, SamplingParams
from radixlm_srt.commands.bench.workloads import ids

SHAPE = Path(__file__).parent / "models" / "qwen3-0.6b"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 128
NEW_TOKENS = 16
CONTEXT = 1024
REPEATS = 3
DISTINCT_ROWS = 64  # A GGUF matrix repeats so many, as quantising all would take minutes.
COLUMNS = ("bits", "decode", "llama.cpp", "ratio", "prompt", "llama.cpp", "ratio")
TABLE_LINE = "{:>4}" + "{:>11}" * 6


class Format(NamedTuple):
    bits: int
    ours: dict | None  # a quantization_config
    theirs: Ggml
    their_head: Ggml


FORMATS = [
    Format(16, None, Ggml.F16, Ggml.F16),  # faster there than BF16
    Format(8, {"quant_method": "gptq", "bits": 8, "group_size": -1}, Ggml.Q8_0, Ggml.Q8_0),
    Format(4, {"quant_method": "gptq", "bits": 4, "group_size": 128}, Ggml.Q4_0, Ggml.Q8_0),
]


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    decode: float


def time_radixlm(shape, quantization, dtype, folder):
    config = shape | {"quantization_config": quantization} if quantization else shape
    (folder / "config.json").write_text(json.dumps(config))
    rng = random.Random(0)
    with Engine(
        folder,
        tokenizer=TOKENIZER,
        random_weights=True,
        device="cpu",
        dtype=dtype,
        context_length=CONTEXT,
        kv_tokens=CONTEXT,
        quiet=True,
    ) as engine:
        time_request(engine, ids(rng, PROMPT_TOKENS), new_tokens=2)  # to warm up
        runs = [time_request(engine, ids(rng, PROMPT_TOKENS), NEW_TOKENS) for _ in range(REPEATS)]
    return Rates(*map(statistics.median, zip(*runs, strict=True)))


def time_request(engine, prompt, new_tokens):
    """The first call computes the prompt. The second finds it cached, so it only decodes."""
    seconds = []
    for max_tokens in (1, new_tokens):
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        engine.generate(prompt, params)
        seconds.append(time.perf_counter() - start)
    return Rates(prompt=len(prompt) / seconds[0], decode=new_tokens / seconds[1])


def time_llama_cpp(program, model, threads):
    def rate(prompt, new, cached):
        command = [program, "-m", model, "-t", threads, "-r", REPEATS, "-ngl", 0, "-o", "json"]
        command += ["-p", prompt, "-n", new, "-d", cached]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if run.returncode:
            raise SystemExit(f"llama-bench failed:\n{run.stderr}")
        (result,) = json.loads(run.stdout)
        return statistics.median(result["samples_ts"])

    return Rates(
        prompt=rate(prompt=PROMPT_TOKENS, new=0, cached=0),
        decode=rate(prompt=0, new=NEW_TOKENS, cached=PROMPT_TOKENS),
    )


def write_gguf(path, shape, layer_kind, head_kind):
    writer = gguf.GGUFWriter(path, arch=shape["model_type"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_context_length(CONTEXT)
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_key_length(head_size(shape))
    writer.add_value_length(head_size(shape))
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])
    for name, sizes in tensor_shapes(shape).items():
        if len(sizes) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(sizes, np.float32))
        else:
            kind = layer_kind if name.startswith("blk.") else head_kind
            writer.add_tensor(f"{name}.weight", random_matrix(*sizes, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def head_size(shape):
    return shape.get("head_dim", shape["hidden_size"] // shape["num_attention_heads"])


def tensor_shapes(shape):
    """By llama.cpp's names."""
    hidden = shape["hidden_size"]
    units = shape["intermediate_size"]
    queries = shape["num_attention_heads"] * head_size(shape)
    keys = shape["num_key_value_heads"] * head_size(shape)
    layer = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate": (units, hidden),
        "ffn_up": (units, hidden),
        "ffn_down": (hidden, units),
    }
    if shape["model_type"] == "qwen3":
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_size(shape),))

    shapes = {"token_embd": (shape["vocab_size"], hidden), "output_norm": (hidden,)}
    if not shape["tie_word_embeddings"]:
        shapes["output"] = shapes["token_embd"]
    for index in range(shape["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": sizes for name, sizes in layer.items()}
    return shapes


@cache
def random_matrix(outputs, inputs, kind):
    rows = np.random.default_rng(0).normal(0, 0.02, (DISTINCT_ROWS, inputs)).astype(np.float32)
    stored = gguf.quantize(rows, kind)
    return np.resize(stored, (outputs, stored.shape[1]))


def table_line(bits, ours, theirs):
    cells = []
    for our_rate, their_rate in ((ours.decode, theirs.decode), (ours.prompt, theirs.prompt)):
        cells += [f"{our_rate:.1f}", f"{their_rate:.1f}", f"{our_rate / their_rate:.2f}"]
    return TABLE_LINE.format(bits, *cells)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_bench", type=Path, help="the program llama-bench")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--dtype", default="auto", help="radixlm's")
    given = parser.parse_args()
    shape = json.loads((given.shape / "config.json").read_text())
    if shape["model_type"] not in ("llama", "qwen3") or "quantization_config" in shape:
        parser.error("The shape must be that of an unquantised llama or qwen3.")
    if not given.llama_bench.is_file():
        parser.error(f"There is no program {given.llama_bench}.")
    os.environ["OMP_NUM_THREADS"] = str(given.threads)  # The engine's core inherits it.

    print(f"Tokens a second on {given.threads} threads. A ratio over 1 favours radixlm.")
    print(TABLE_LINE.format(*COLUMNS))
    for each in FORMATS:
        with tempfile.TemporaryDirectory() as scratch:
            ours = time_radixlm(shape, each.ours, given.dtype, Path(scratch))
            model = Path(scratch, "model.gguf")
            write_gguf(model, shape, each.theirs, each.their_head)
            theirs = time_llama_cpp(given.llama_bench.resolve(), model, given.threads)
        print(table_line(each.bits, ours, theirs), flush=True)


if __name__ == "__main__":
    main()
