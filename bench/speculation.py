"""One request at a time, with speculation and without: python bench/speculation.py MODEL

The passages are from the Python language reference, which ships with Python.
"""

import argparse
import time
from collections import namedtuple
from pydoc_data.topics import topics
from statistics import median_high

from radixlm_srt import Engine, SamplingParams

TOKENS = 256
TOPICS = ("objects", "naming", "exceptions", "import", "class", "try")
SUBJECTS = (
    "a lighthouse keeper",
    "the first frost",
    "a lost map",
    "two rival bakers",
    "a night train",
    "an old dog",
)

Task = namedtuple("Task", ["name", "prompts", "params"])  # It has params for each prompt.


def tasks():
    passages = [" ".join(topics[name].split()[12:300]) for name in TOPICS]
    greedy = [SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)] * len(passages)
    copying = [rewriting_prompt(text, "The same text again") for text in passages]
    yield Task("copying", copying, greedy)

    editing = [rewriting_prompt(misspell(text), "With its typos corrected") for text in passages]
    yield Task("editing", editing, greedy)

    # Sampled: a small model's greedy prose goes round in circles, which would flatter speculation.
    stories = [f"A short story about {subject}.\n\n" for subject in SUBJECTS]
    sampled = [
        SamplingParams(max_tokens=TOKENS, temperature=0.8, seed=seed, ignore_eos=True)
        for seed in range(len(stories))
    ]
    yield Task("free prose", stories, sampled)


def rewriting_prompt(text, heading):
    return f"Text:\n{text}\n\n{heading}:\n{text[:20].strip()}"


def misspell(text):
    """Double every twelfth word's last letter.

    A model that mends them leaves the draft again and again.
    """
    words = text.split()
    for i in range(11, len(words), 12):
        words[i] += words[i][-1]
    return " ".join(words)


def time_task(engine, task):
    engine.flush_cache()
    start = time.perf_counter()
    for prompt, params in zip(task.prompts, task.params, strict=True):
        engine.generate(prompt, params)
    return time.perf_counter() - start


def compare(plain, drafting, task, repeat):
    """Run a task on both engines, and return its line of the table."""
    before = drafting._frontend.core.stats
    plain_times = []
    drafting_times = []
    for _ in range(repeat):
        plain_times.append(time_task(plain, task))
        drafting_times.append(time_task(drafting, task))
    after = drafting._frontend.core.stats

    off = median_high(plain_times)
    on = median_high(drafting_times)
    drafted = (after.drafted_tokens - before.drafted_tokens) // repeat
    accepted = (after.accepted_tokens - before.accepted_tokens) // repeat
    return f"{task.name:12}{off:9.3f}{on:12.3f}{off / on:14.2f}{drafted:9}{accepted:10}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--speculate", type=int, default=8)
    parser.add_argument("--repeat", type=int, default=3)
    given = parser.parse_args()
    options = {"kv_tokens": 8192, "quiet": True}
    with (
        Engine(given.model, **options) as plain,
        Engine(given.model, speculate=given.speculate, **options) as drafting,
    ):
        print("              plain s  drafting s  times faster  drafted  accepted")
        for task in tasks():
            print(compare(plain, drafting, task, given.repeat), flush=True)


if __name__ == "__main__":
    main()
