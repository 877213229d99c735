"""Three programs, beside the same logic as concurrent OpenAI calls: python bench/programs.py URL

URL is a `radixlm serve` that has nothing else to do, and room in its pool for a whole run. Its cache is flushed.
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
from functools import partial

import aiohttp
import orjson
import uvloop

import radixlm as rl
from radixlm.backends.native import NativeBackend

WORDS = ["river", "market", "winter", "letter", "engine", "garden", "silver", "window", "bridge", "quiet", "early"]
LABELS = [" sport", " business", " science", " world news"]
GREEDY = {"temperature": 0, "ignore_eos": True}
TOOL_SECONDS = 0.02
STEPS = 8


def prose(rng, words):
    return " ".join(rng.choice(WORDS) + "." * (i % 12 == 11) for i in range(words))


class Api:
    """On aiohttp and uvloop, as the language is. The openai package would add time of its own."""

    def __init__(self, session, url):
        self._session, self._url = session, url

    async def post(self, **fields):
        async with self._session.post(f"{self._url}/v1/completions", data=orjson.dumps(fields)) as response:
            response.raise_for_status()
            return orjson.loads(await response.read())["choices"]

    async def complete(self, prompt, max_tokens):
        return (await self.post(prompt=prompt, max_tokens=max_tokens, **GREEDY))[0]["text"]


@rl.function
def classify(s, shots, text):
    s += f"{shots}Text: {text}\nTopic:" + rl.select("topic", LABELS)


async def classify_by_api(api, shots, text):
    prompt = f"{shots}Text: {text}\nTopic:"
    choices = await api.post(prompt=[prompt + label for label in LABELS], max_tokens=0, echo=True, logprobs=0)
    scored = [zip(each["logprobs"]["text_offset"], each["logprobs"]["token_logprobs"], strict=True) for each in choices]
    totals = [sum(logprob for at, logprob in pairs if at >= len(prompt)) for pairs in scored]
    return LABELS[totals.index(max(totals))]


@rl.function
def review(s, document, questions):
    s += document
    forks = s.fork(len(questions))
    forks += [question + rl.gen("answer", 64, **GREEDY) for question in questions]
    forks.join()
    s += "\nNotes:" + "".join(answer[:40] for answer in s["answer"]) + "\nSummary:" + rl.gen("summary", 64, **GREEDY)


async def review_by_api(api, document, questions):
    answers = await asyncio.gather(*(api.complete(document + question, 64) for question in questions))
    return await api.complete(f"{document}\nNotes:{''.join(answer[:40] for answer in answers)}\nSummary:", 64)


@rl.function
def agent(s, task, results):
    s += task
    for result in results:
        s += "\nThought:" + rl.gen("thought", 32, **GREEDY)
        s.sync()
        time.sleep(TOOL_SECONDS)
        s += result


@rl.function
async def async_agent(s, task, results):
    s += task
    for result in results:
        s += "\nThought:" + rl.gen("thought", 32, **GREEDY)
        await s.sync()
        await asyncio.sleep(TOOL_SECONDS)
        s += result


async def agent_by_api(api, task, results):
    for result in results:
        task += "\nThought:"
        task += await api.complete(task, 32)
        await asyncio.sleep(TOOL_SECONDS)
        task += result


def workloads(rng, scale):
    """Each with its arguments for a batch, and the number of calls that those make."""
    shots = "".join(f"Text: {prose(rng, 20)}\nTopic:{rng.choice(LABELS)}\n\n" for _ in range(32 // scale))
    texts = [(shots, prose(rng, 20)) for _ in range(64 // scale)]
    yield "few-shot select", classify, classify_by_api, texts, len(texts)
    questions = [f"\nQuestion: {prose(rng, 10)}?\nAnswer:" for _ in range(32)]
    yield "fork of 32", review, review_by_api, [(prose(rng, 6000 // scale), questions)], 33
    rules = prose(rng, 1000 // scale)
    tasks = [
        (f"{rules}\nTask: {prose(rng, 50)}", [f"\nResult: {prose(rng, 100 // scale)}" for _ in range(STEPS)])
        for _ in range(32 // scale)
    ]
    yield "agents, async", async_agent, agent_by_api, tasks, STEPS * len(tasks)
    yield "agents, threads", agent, agent_by_api, tasks, STEPS * len(tasks)


class Replay(NativeBackend):
    """Answers at once with what a server said to the same call, which leaves the language's own time."""

    def __init__(self, replies):
        async def post(name, fields, on_event):
            on_event(orjson.loads(replies.get((name, fields.get("ids"), fields.get("text")), b"{}")))

        super().__init__()
        self._attach(post, post)


def frontend_seconds(backend, run):
    """CPU time of ``run(backend)`` without the HTTP library and the sockets."""
    replies, post = {}, backend._post

    async def record(name, fields, on_event):
        await post(
            name, fields, lambda reply: replies.setdefault((name, fields["ids"], fields["text"]), orjson.dumps(reply))
        )
        on_event(orjson.loads(replies[name, fields["ids"], fields["text"]]))

    backend._post = record
    run(backend)
    backend._post = post
    with Replay(replies) as replay:
        return statistics.median(timeit.repeat(lambda: run(replay), "gc.enable()", time.process_time, 3, 1))


def stats(url):
    with urllib.request.urlopen(f"{url}/server_info") as response:
        return json.load(response)["stats"]


def measure(backend, url, work):
    """Seconds, this process's CPU seconds, the hit rate, and the best that any cache could reach on those requests."""
    backend.flush_cache()
    before, start, cpu = stats(url), time.perf_counter(), time.process_time()
    work()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    time.sleep(0.1)
    after = stats(url)
    prompt, cached, output = (after[key] - before[key] for key in ("prompt_tokens", "cached_tokens", "output_tokens"))
    # The tree now holds each distinct token once. Those that were not generated had to be computed.
    distinct = after["used_slots"] + after["cached_slots"] - output
    return seconds, cpu, cached / prompt, 1 - distinct / prompt


def main(url, repeat, scale):
    async def connect():
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def by_api(function, batch):
        await asyncio.gather(*(function(Api(session, url), *arguments) for arguments in batch))

    def by_program(program, batch, backend):
        for state in program.run_batch(batch, backend=backend):
            state.text()  # Raises if it failed.

    with rl.RuntimeEndpoint(url) as backend, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        session, rows, frontend = runner.run(connect()), {}, {}
        for seed in range(repeat + 1):  # The first is a warm-up.
            for name, program, function, batch, calls in workloads(random.Random(seed), scale):
                ours = measure(backend, url, partial(by_program, program, batch, backend))
                theirs = measure(backend, url, lambda: runner.run(by_api(function, batch)))  # noqa: B023
                rows.setdefault((name, calls), []).append((ours, theirs))
                print(f"Run {seed}, {name}: {ours[0]:.3f} s, and {theirs[0]:.3f} s by the API", file=sys.stderr)
                if seed == repeat:
                    frontend[name] = frontend_seconds(backend, partial(by_program, program, batch))
        runner.run(session.close())
    print(f"{'':16}{'program s':>10}{'API s':>8}{'hits':>8}{'best':>8}  CPU ms a call: frontend, with HTTP, by the API")
    for (name, calls), runs in rows.items():
        (seconds, cpu, hits, best), theirs = (sorted(side)[repeat // 2] for side in zip(*runs[1:], strict=True))
        each = "".join(f"{total / calls * 1000:12.2f}" for total in (frontend[name], cpu, theirs[1]))
        print(f"{name:16}{seconds:10.3f}{theirs[0]:8.3f}{hits:8.1%}{best:8.1%}{'':13}{each}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--repeat", type=int, default=5, help="runs of each, on different text; the median is shown")
    parser.add_argument("--scale", type=int, default=1, help="divide the sizes by this, for a CPU")
    main(**vars(parser.parse_args()))
