"""Decode speed as the context grows, for prompts that share their text and prompts that do not.

python bench/context_sweep.py MODEL --tokenizer NAME --plot context.png

The plot needs matplotlib.
"""

import argparse
import random
from collections import namedtuple

from radixlm_srt.commands.bench.floor import Floor, Sizes
from radixlm_srt.commands.bench.offline import Timer
from radixlm_srt.commands.bench.workloads import Request, ids
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend.frontend import Frontend

ROWS = 90
STEPS = 64  # of decoding, which are timed
QUESTION = 16  # tokens at the end of each prompt, which are its own
CONTEXTS = (100, 500, 1000, 2000, 3000, 4000, 6000, 8000)

# The rate that was measured, and the device's limit, are in tokens a second.
Point = namedtuple("Point", ["context", "rate", "limit"])


def measure(frontend):
    """A list of points for each kind of prompt, as far as the pool holds the context."""
    device = frontend.core.call("measure_device")
    timer = Timer(frontend, Floor(frontend.model, Sizes.of(frontend), **device))
    rng = random.Random(0)
    results = {}
    for kind, documents in (("shared", 1), ("distinct", ROWS)):
        texts = [ids(rng, CONTEXTS[-1]) for _ in range(documents)] * (ROWS // documents)
        for context in CONTEXTS:
            slots = documents * context + ROWS * (QUESTION + 2 * STEPS)
            if slots > frontend.limits.kv_tokens:
                break
            prompts = [text[: context - QUESTION] + ids(rng, QUESTION) for text in texts]
            point = time_decoding(timer, prompts, context)
            results.setdefault(kind, []).append(point)
            speeds = f"{point.rate:7,} tokens/s, limit {point.limit:7,}"
            print(f"{kind:9}{context:6} tokens of context: {speeds}", flush=True)
    return results


def time_decoding(timer, prompts, context):
    # The first call fills the cache. The other two differ by STEPS steps of decoding alone.
    for max_tokens in (1, 2, 2 + STEPS):
        timer([Request(prompt, max_tokens) for prompt in prompts])
    short, long = timer.timings[-2:]
    tokens = ROWS * STEPS
    return Point(
        context,
        rate=round(tokens / (long.seconds - short.seconds)),
        limit=round(tokens / (long.floor - short.floor)),
    )


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for kind, points in results.items():
        contexts, rates, limits = zip(*points, strict=True)
        (line,) = axes.plot(contexts, rates, marker="o", label=f"{kind} prompts")
        axes.plot(contexts, limits, linestyle="--", color=line.get_color(), label=f"limit, {kind}")
    axes.set(xlabel="Tokens of context", ylabel=f"Tokens a second at batch {ROWS}", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model's shape: its weights are random")
    parser.add_argument("--tokenizer")
    parser.add_argument("--plot", help="an image file to write")
    given = parser.parse_args()
    config = EngineConfig(
        model=given.model, tokenizer=given.tokenizer, random_weights=True, context_length=20000
    )
    results = measure(Frontend(config))
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
