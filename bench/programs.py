"""Times three programs beside the same logic as concurrent OpenAI calls.

    python bench/programs.py URL

URL is a `radixlm serve` that has nothing else to do, and room in its pool for a whole run.
Its cache is flushed.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
import timeit
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import aiohttp
import orjson
import uvloop

import radixlm as rl
from radixlm.backends.native import NativeBackend

WORDS = [
    *("river", "market", "winter", "letter", "engine", "garden"),
    *("silver", "window", "bridge", "quiet", "early"),
]
SENTENCE_WORDS = 12
LABELS = [" sport", " business", " science", " world news"]
GREEDY = {"temperature": 0, "ignore_eos": True}
QUESTIONS = 32
ANSWER_TOKENS = 64  # and those of the summary
NOTE_CHARACTERS = 40  # of each answer, that the summary is made from
AGENT_TURNS = 8
THOUGHT_TOKENS = 32
TOOL_SECONDS = 0.02
STATS_SECONDS = 0.1  # for the server's counts to catch up


# Each program, then the same by the API


class Api:
    """A client of the completions API.

    It is on aiohttp and uvloop, as the language is. The openai package would add time of its own.
    """

    def __init__(self, session, url):
        self._session = session
        self._url = f"{url}/v1/completions"

    async def post(self, **fields):
        async with self._session.post(self._url, data=orjson.dumps(fields)) as response:
            response.raise_for_status()
            return orjson.loads(await response.read())["choices"]

    async def complete(self, prompt, max_tokens):
        (choice,) = await self.post(prompt=prompt, max_tokens=max_tokens, **GREEDY)
        return choice["text"]


@rl.function
def classify(s, shots, text):
    s += f"{shots}Text: {text}\nTopic:" + rl.select("topic", LABELS)


async def classify_by_api(api, shots, text):
    prompt = f"{shots}Text: {text}\nTopic:"
    labelled = [prompt + label for label in LABELS]
    totals = []
    for choice in await api.post(prompt=labelled, max_tokens=0, echo=True, logprobs=0):
        echo = choice["logprobs"]
        scored = zip(echo["text_offset"], echo["token_logprobs"], strict=True)
        totals.append(sum(logprob for offset, logprob in scored if offset >= len(prompt)))
    return LABELS[totals.index(max(totals))]


def ask_for_summary(answers):
    notes = "".join(answer[:NOTE_CHARACTERS] for answer in answers)
    return f"\nNotes:{notes}\nSummary:"


@rl.function
def review(s, document, questions):
    s += document
    forks = s.fork(len(questions))
    forks += [question + rl.gen("answer", ANSWER_TOKENS, **GREEDY) for question in questions]
    forks.join()
    s += ask_for_summary(s["answer"]) + rl.gen("summary", ANSWER_TOKENS, **GREEDY)


async def review_by_api(api, document, questions):
    requests = [api.complete(document + question, ANSWER_TOKENS) for question in questions]
    answers = await asyncio.gather(*requests)
    return await api.complete(document + ask_for_summary(answers), ANSWER_TOKENS)


@rl.function
def agent(s, task, results):
    s += task
    for result in results:
        s += "\nThought:" + rl.gen("thought", THOUGHT_TOKENS, **GREEDY)
        s.sync()
        time.sleep(TOOL_SECONDS)
        s += result


@rl.function
async def async_agent(s, task, results):
    s += task
    for result in results:
        s += "\nThought:" + rl.gen("thought", THOUGHT_TOKENS, **GREEDY)
        await s.sync()
        await asyncio.sleep(TOOL_SECONDS)
        s += result


async def agent_by_api(api, task, results):
    text = task
    for result in results:
        text += "\nThought:"
        text += await api.complete(text, THOUGHT_TOKENS)
        await asyncio.sleep(TOOL_SECONDS)
        text += result


# Their inputs


class Workload(NamedTuple):
    name: str
    program: rl.Program
    by_api: Callable
    batch: list[tuple]  # the arguments of each run
    calls: int  # that the whole batch makes

    def run_programs(self, backend):
        for state in self.program.run_batch(self.batch, backend=backend):
            state.text()  # Raises if it failed.

    async def run_by_api(self, api):
        await asyncio.gather(*(self.by_api(api, *arguments) for arguments in self.batch))


def prose(rng, word_count):
    words = [rng.choice(WORDS) for _ in range(word_count)]
    for last in range(SENTENCE_WORDS - 1, word_count, SENTENCE_WORDS):
        words[last] += "."
    return " ".join(words)


def workloads(rng, scale):
    """The workloads on random text, with their sizes divided by ``scale``."""
    shots = ""
    for _ in range(32 // scale):
        shots += f"Text: {prose(rng, 20)}\nTopic:{rng.choice(LABELS)}\n\n"
    texts = [(shots, prose(rng, 20)) for _ in range(64 // scale)]
    yield Workload("few-shot select", classify, classify_by_api, texts, calls=len(texts))

    questions = [f"\nQuestion: {prose(rng, 10)}?\nAnswer:" for _ in range(QUESTIONS)]
    documents = [(prose(rng, 6000 // scale), questions)]
    yield Workload(f"fork of {QUESTIONS}", review, review_by_api, documents, calls=QUESTIONS + 1)

    rules = prose(rng, 1000 // scale)
    tasks = []
    for _ in range(32 // scale):
        task = f"{rules}\nTask: {prose(rng, 50)}"
        results = [f"\nResult: {prose(rng, 100 // scale)}" for _ in range(AGENT_TURNS)]
        tasks.append((task, results))
    calls = AGENT_TURNS * len(tasks)
    yield Workload("agents, async", async_agent, agent_by_api, tasks, calls)
    yield Workload("agents, threads", agent, agent_by_api, tasks, calls)


# Measuring


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float  # of this process
    hit_rate: float
    best_hit_rate: float  # that any cache could reach on the same requests


def server_stats(url):
    with urllib.request.urlopen(f"{url}/server_info") as response:
        return json.load(response)["stats"]


def measure(backend, url, work):
    """Measure ``work()``, from an empty cache."""
    backend.flush_cache()
    before = server_stats(url)
    start = time.perf_counter()
    cpu_start = time.process_time()
    work()
    seconds = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start

    time.sleep(STATS_SECONDS)
    after = server_stats(url)
    prompt_tokens = after["prompt_tokens"] - before["prompt_tokens"]
    cached_tokens = after["cached_tokens"] - before["cached_tokens"]
    output_tokens = after["output_tokens"] - before["output_tokens"]
    # The tree holds each distinct token once. Those that were not generated had to be computed.
    distinct_tokens = after["used_slots"] + after["cached_slots"] - output_tokens
    return Measurement(
        seconds,
        cpu_seconds,
        hit_rate=cached_tokens / prompt_tokens,
        best_hit_rate=1 - distinct_tokens / prompt_tokens,
    )


def call_key(name, fields):
    return name, fields.get("ids"), fields.get("text")


class Replay(NativeBackend):
    """Answers at once with what a server said to the same call."""

    def __init__(self, replies):
        async def post(name, fields, on_event):
            on_event(orjson.loads(replies.get(call_key(name, fields), b"{}")))

        super().__init__()
        self._attach(post=post, post_release=post)


def record_replies(backend, workload):
    """Run the workload, and give the server's first reply to each distinct call."""
    replies = {}
    post = backend._post

    async def post_and_record(name, fields, on_event):
        key = call_key(name, fields)
        await post(name, fields, lambda reply: replies.setdefault(key, orjson.dumps(reply)))
        on_event(orjson.loads(replies[key]))

    backend._post = post_and_record
    workload.run_programs(backend)
    backend._post = post
    return replies


def language_cpu_seconds(backend, workload):
    """The language's own CPU time for the workload, without the HTTP library and the sockets."""
    with Replay(record_replies(backend, workload)) as replay:
        times = timeit.repeat(
            partial(workload.run_programs, replay),
            setup="gc.enable()",
            timer=time.process_time,
            repeat=3,
            number=1,
        )
    return statistics.median(times)


@dataclass
class Results:
    """One workload's measurements, in the order of its runs."""

    calls: int
    by_program: list[Measurement] = field(default_factory=list)
    by_api: list[Measurement] = field(default_factory=list)
    language_cpu_seconds: float = 0.0


def median_run(measurements):
    """The run that took the median time, the warm-up aside."""
    _warm_up, *runs = measurements
    return sorted(runs)[len(runs) // 2]


def print_table(results_by_name):
    heading = f"{'':16}{'program s':>10}{'API s':>8}{'hits':>8}{'best':>8}"
    print(f"{heading}  CPU ms a call: frontend, with HTTP, by the API")
    for name, results in results_by_name.items():
        program = median_run(results.by_program)
        api = median_run(results.by_api)
        line = f"{name:16}{program.seconds:10.3f}{api.seconds:8.3f}"
        line += f"{program.hit_rate:8.1%}{program.best_hit_rate:8.1%}{'':13}"
        for seconds in (results.language_cpu_seconds, program.cpu_seconds, api.cpu_seconds):
            line += f"{seconds / results.calls * 1000:12.2f}"
        print(line)


async def open_session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def main(url, repeat, scale):
    results_by_name = {}
    with (
        rl.RuntimeEndpoint(url) as backend,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        session = runner.run(open_session())

        def run_by_api(workload):
            runner.run(workload.run_by_api(Api(session, url)))

        for seed in range(repeat + 1):  # The first is a warm-up.
            for workload in workloads(random.Random(seed), scale):
                by_program = measure(backend, url, partial(workload.run_programs, backend))
                by_api = measure(backend, url, partial(run_by_api, workload))
                times = f"{by_program.seconds:.3f} s, and {by_api.seconds:.3f} s by the API"
                print(f"Run {seed}, {workload.name}: {times}", file=sys.stderr)

                results = results_by_name.setdefault(workload.name, Results(workload.calls))
                results.by_program.append(by_program)
                results.by_api.append(by_api)
                if seed == repeat:
                    results.language_cpu_seconds = language_cpu_seconds(backend, workload)
        runner.run(session.close())
    print_table(results_by_name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument(
        "--repeat", type=int, default=5, help="runs of each, on different text; the median is shown"
    )
    parser.add_argument("--scale", type=int, default=1, help="divide the sizes by this, for a CPU")
    main(**vars(parser.parse_args()))
