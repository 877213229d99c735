"""Perplexity on the Python language reference, which ships with Python.

python bench/perplexity.py MODEL
"""

import argparse
import math
from pydoc_data.topics import topics

from radixlm_srt import Engine, SamplingParams

WINDOWS = 16
LENGTH = 512  # of each, in tokens


def windows(engine):
    """The openings of the first topics that are long enough."""
    texts = [engine.tokenize(topics[name]) for name in sorted(topics)]
    long_enough = [ids for ids in texts if len(ids) >= LENGTH]
    return [ids[:LENGTH] for ids in long_enough[:WINDOWS]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--kv-dtype", default="auto")
    options = vars(parser.parse_args())
    with Engine(**options, dtype="bfloat16", kv_tokens=WINDOWS * LENGTH, quiet=True) as engine:
        outputs = engine.generate(windows(engine), SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = []
    for output in outputs:
        scores = output.prompt_logprobs[1:]  # The first token has none.
        logprobs += [score.logprob for score in scores]
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    print(f"{perplexity:.2f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
