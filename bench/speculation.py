"""One request at a time, with speculation and without: python bench/speculation.py MODEL

The passages are from the Python language reference, which ships with Python.
"""

import argparse
import time
from pydoc_data.topics import topics

from radixlm_srt import Engine, SamplingParams

TOKENS = 256
NAMES = ("objects", "naming", "exceptions", "import", "class", "try")
SUBJECTS = ("a lighthouse keeper", "the first frost", "a lost map", "two rival bakers", "a night train", "an old dog")


def tasks():
    passages = [" ".join(topics[name].split()[12:300]) for name in NAMES]
    greedy = [SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)] * len(NAMES)
    yield "copying", [f"Text:\n{text}\n\nThe same text again:\n{text[:20].strip()}" for text in passages], greedy
    # Every twelfth word is misspelt, so a model that mends them leaves the draft again and again.
    marred = [" ".join(word + word[-1] * (i % 12 == 11) for i, word in enumerate(text.split())) for text in passages]
    yield "editing", [f"Text:\n{text}\n\nWith its typos corrected:\n{text[:20].strip()}" for text in marred], greedy
    # Sampled: a small model's greedy prose goes round in circles, which would flatter speculation.
    sampled = [SamplingParams(max_tokens=TOKENS, temperature=0.8, seed=i, ignore_eos=True) for i in range(len(NAMES))]
    yield "free prose", [f"A short story about {subject}.\n\n" for subject in SUBJECTS], sampled


def seconds(engine, prompts, params):
    engine.flush_cache()
    start = time.perf_counter()
    for prompt, own in zip(prompts, params, strict=True):
        engine.generate(prompt, own)
    return time.perf_counter() - start


def compare(plain, drafting, repeat):
    print(f"{'':12}{'plain s':>9}{'drafting s':>12}{'times faster':>14}{'drafted':>9}{'accepted':>10}")
    for name, prompts, params in tasks():
        before = drafting._frontend.core.stats
        runs = [[seconds(engine, prompts, params) for engine in (plain, drafting)] for _ in range(repeat)]
        off, on = (sorted(side)[repeat // 2] for side in zip(*runs, strict=True))
        after = drafting._frontend.core.stats
        drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
        print(f"{name:12}{off:9.3f}{on:12.3f}{off / on:14.2f}{drafted // repeat:9}{accepted // repeat:10}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--speculate", type=int, default=8)
    parser.add_argument("--repeat", type=int, default=3)
    given = parser.parse_args()
    options = {"kv_tokens": 8192, "quiet": True}
    with Engine(given.model, **options) as plain, Engine(given.model, speculate=given.speculate, **options) as drafting:
        compare(plain, drafting, given.repeat)
