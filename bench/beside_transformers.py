"""Times radixlm beside transformers' generate on this CPU, in the same dtype: python bench/beside_transformers.py"""

import argparse
import random
import statistics
import time

import torch
import transformers

from radixlm_srt import Engine, SamplingParams
from radixlm_srt.commands.bench.workloads import ids

NEW_TOKENS = 32


def one_request(rng: random.Random) -> list[list[int]]:
    return [ids(rng, 128)]


def sixteen_questions(rng: random.Random) -> list[list[int]]:
    document = ids(rng, 1000)
    return [document + ids(rng, 12) for _ in range(16)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    engine = Engine(args.model, device="cpu", dtype=args.dtype, quiet=True)

    def theirs(prompts: list[list[int]]) -> None:
        batch = torch.tensor(prompts)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(batch, attention_mask=torch.ones_like(batch), do_sample=False, **lengths)

    def ours(prompts: list[list[int]]) -> None:
        engine.generate(prompts, SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True))

    rng = random.Random(0)
    for generate in (theirs, ours):
        generate(one_request(rng))
    for workload in (one_request, sixteen_questions):
        seconds: dict[object, list[float]] = {theirs: [], ours: []}
        for _ in range(3):
            prompts = workload(rng)  # New ids each time, so the cache starts cold.
            for generate, times in seconds.items():
                start = time.perf_counter()
                generate(prompts)
                times.append(time.perf_counter() - start)
        slow, fast = map(statistics.median, seconds.values())
        print(f"{workload.__name__}: transformers {slow:.2f} s, radixlm {fast:.2f} s, {slow / fast:.1f} times faster")


if __name__ == "__main__":
    main()
