"""Times radixlm beside transformers' generate on this CPU, in the same dtype.

python bench/beside_transformers.py [MODEL]
"""

import argparse
import random
import statistics
import time

import torch
import transformers

from radixlm_srt import Engine, SamplingParams
from radixlm_srt.commands.bench.workloads import ids

NEW_TOKENS = 32
REPEATS = 3


def one_request(rng):
    return [ids(rng, 128)]


def sixteen_questions(rng):
    document = ids(rng, 1000)
    return [document + ids(rng, 12) for _ in range(16)]


def time_transformers(model, prompts):
    start = time.perf_counter()
    batch = torch.tensor(prompts)
    model.generate(
        batch,
        attention_mask=torch.ones_like(batch),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
    )
    return time.perf_counter() - start


def time_radixlm(engine, prompts):
    start = time.perf_counter()
    engine.generate(prompts, SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True))
    return time.perf_counter() - start


def compare(model, engine, workload, rng):
    """Print each side's median time for a workload."""
    their_times = []
    our_times = []
    for _ in range(REPEATS):
        prompts = workload(rng)  # New ids each time, so the cache starts cold.
        their_times.append(time_transformers(model, prompts))
        our_times.append(time_radixlm(engine, prompts))
    theirs = statistics.median(their_times)
    ours = statistics.median(our_times)
    print(
        f"{workload.__name__}: transformers {theirs:.2f} s, radixlm {ours:.2f} s, "
        f"{theirs / ours:.1f} times faster"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    given = parser.parse_args()
    dtype = getattr(torch, given.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype)
    engine = Engine(given.model, device="cpu", dtype=given.dtype, quiet=True)

    rng = random.Random(0)
    # Warm both up.
    time_transformers(model, one_request(rng))
    time_radixlm(engine, one_request(rng))
    for workload in (one_request, sixteen_questions):
        compare(model, engine, workload, rng)


if __name__ == "__main__":
    main()
