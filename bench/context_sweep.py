"""Decode speed as the context grows, for prompts that share their text and prompts that do not.

python bench/context_sweep.py MODEL --tokenizer NAME --plot context.png    (the plot needs matplotlib)
"""

import argparse
import random

from radixlm_srt.commands.bench.floor import Floor, Sizes
from radixlm_srt.commands.bench.offline import Timer
from radixlm_srt.commands.bench.workloads import Request, ids
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend.frontend import Frontend

ROWS, STEPS, QUESTION = 90, 64, 16
CONTEXTS = (100, 500, 1000, 2000, 3000, 4000, 6000, 8000)


def measure(frontend):
    """For each kind of prompt, rows of (context, tokens a second, the device's limit)."""
    timer = Timer(frontend, Floor(frontend.model, Sizes.of(frontend), **frontend.core.call("measure_device")))
    rng, results = random.Random(0), {}
    for kind, documents in (("shared", 1), ("distinct", ROWS)):
        texts = [ids(rng, CONTEXTS[-1]) for _ in range(documents)] * (ROWS // documents)
        for context in CONTEXTS:
            if documents * context + ROWS * (QUESTION + 2 * STEPS) > frontend.limits.kv_tokens:
                break
            prompts = [text[: context - QUESTION] + ids(rng, QUESTION) for text in texts]
            # The first call fills the cache. The other two differ by STEPS steps of decoding alone.
            for count in (1, 2, 2 + STEPS):
                timer([Request(prompt, count) for prompt in prompts])
            short, long = timer.timings[-2:]
            row = (context, *(round(ROWS * STEPS / (long[i] - short[i])) for i in (0, 1)))
            results.setdefault(kind, []).append(row)
            print(f"{kind:9}{row[0]:6} tokens of context: {row[1]:7,} tokens/s, limit {row[2]:7,}", flush=True)
    return results


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for kind, rows in results.items():
        contexts, rates, limits = zip(*rows, strict=True)
        (line,) = axes.plot(contexts, rates, marker="o", label=f"{kind} prompts")
        axes.plot(contexts, limits, linestyle="--", color=line.get_color(), label=f"limit, {kind}")
    axes.set(xlabel="Tokens of context", ylabel=f"Tokens a second at batch {ROWS}", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model's shape: its weights are random")
    parser.add_argument("--tokenizer")
    parser.add_argument("--plot", help="an image file to write")
    given = parser.parse_args()
    config = EngineConfig(model=given.model, tokenizer=given.tokenizer, random_weights=True, context_length=20000)
    measured = measure(Frontend(config))
    if given.plot:
        plot(measured, given.plot)
