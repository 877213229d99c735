"""Perplexity on the Python language reference, which ships with Python: python bench/perplexity.py MODEL"""

import argparse
import math
from pydoc_data.topics import topics

from radixlm_srt import Engine, SamplingParams

WINDOWS, LENGTH = 16, 512

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--kv-dtype", default="auto")
    with Engine(**vars(parser.parse_args()), dtype="bfloat16", kv_tokens=WINDOWS * LENGTH, quiet=True) as engine:
        texts = (engine.tokenize(topics[name]) for name in sorted(topics))
        prompts = [ids[:LENGTH] for ids in texts if len(ids) >= LENGTH][:WINDOWS]
        outputs = engine.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = [score.logprob for output in outputs for score in output.prompt_logprobs[1:]]
    print(f"{math.exp(-sum(logprobs) / len(logprobs)):.2f} over {len(logprobs)} tokens")
