"""Sends costly requests one at a time, and measures what each does to the server's other users.

python bench/isolation.py MODEL [--only WORD ...] [serve's flags]

Two neighbours run throughout: a stream, and one small JSON request after another, each with a new
schema. It exits with 1 if the stream's longest gap grows by 250 ms, a neighbour fails, or an input
gets a 5xx.
"""

import argparse
import itertools
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
from local_server import local_server

import radixlm as rl

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MOST_GROWTH_SECONDS = 0.25
BASELINE_SECONDS = 5
AFTERMATH_SECONDS = 1  # watched after an input has been answered
PATIENCE_SECONDS = 300
STREAM_TOKENS = 1000
STORY = "Once upon a time there was "


def post(url, path, **fields):
    """Send a request, read all of the reply, and give its status."""
    try:
        return httpx.post(url + path, json=fields, timeout=PATIENCE_SECONDS).status_code
    except httpx.HTTPError as error:
        return type(error).__name__


def post_at_once(url, requests, at_once):
    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(lambda fields: post(url, COMPLETIONS, **fields), requests))


def plain_token(url):
    """A token that is a whole word."""
    fields = {"prompt": " the", "add_special_tokens": False}
    return httpx.post(url + "/tokenize", json=fields).json()["tokens"][-1]


def object_of(properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def wide_schema(width):
    return object_of({f"field_{i}": {"type": "integer"} for i in range(width)})


# The inputs. Each takes the server's address, and gives an outcome for each of its requests.


def explosive_regex(url):
    fields = {"prompt": STORY, "regex": ".*a.{30}", "max_tokens": 64, "temperature": 1}
    return post_at_once(url, [fields | {"seed": seed} for seed in range(240)], at_once=12)


def counted_words(url):
    return [post(url, COMPLETIONS, prompt=STORY, regex=r"(\w+\s?){1,150}", max_tokens=200, seed=0)]


def ambiguous_grammar(url):
    params = {"ebnf": "start: a\na: a a | /[a-z ]/", "max_new_tokens": 24, "sampling_seed": 0}
    return [post(url, "/generate", text=STORY, sampling_params=params)]


def many_choices_of_a_wide_schema(url):
    return [post(url, COMPLETIONS, prompt="a", json_schema=wide_schema(1000), n=1024, max_tokens=8)]


def closing_a_wide_schema(url):
    schema = wide_schema(300) | {"required": ["field_150", "field_299"]}
    fields = {"json_schema": schema, "close_within_budget": True, "n": 32, "max_tokens": 40}
    return [post(url, COMPLETIONS, prompt="a", **fields)]


def long_forced_text(url):
    return [post(url, COMPLETIONS, prompt="a", regex="(ab){100000}", n=64, max_tokens=16)]


def long_forced_text_after_a_draw(url):
    return [post(url, COMPLETIONS, prompt="a", regex="[xy](ab){100000}", n=8, max_tokens=16)]


def regexes_of_length(url, repeats):
    patterns = [str(i) + r"\w\w\d" * repeats for i in range(8)]
    requests = [{"prompt": "a", "regex": pattern, "max_tokens": 4} for pattern in patterns]
    return post_at_once(url, requests, at_once=8)


def large_regexes(url):
    return regexes_of_length(url, repeats=12_000)


def hopeless_regexes(url):
    return regexes_of_length(url, repeats=110_000)


def regex_with_ignore_eos(url):
    return [post(url, COMPLETIONS, prompt="a", regex="[0-9]{3}", ignore_eos=True, max_tokens=64)]


def stop_regex_in_a_program(url):
    @rl.function
    def ramble(s):
        s += STORY + rl.gen("text", max_tokens=700, ignore_eos=True, stop_regex=".*FINAL")

    with rl.RuntimeEndpoint(url) as backend:
        try:
            ramble.run(backend=backend)["text"]
        except rl.BackendError as error:
            return [type(error).__name__]
    return [200]


def stop_regex_in_generate(url):
    params = {"max_new_tokens": 700, "ignore_eos": True, "stop_regex": ".*FINAL"}
    return [post(url, "/generate", text=STORY, sampling_params=params)]


def many_top_logprobs(url):
    messages = [{"role": "user", "content": "Count."}]
    fields = {"n": 1024, "max_tokens": 128, "logprobs": True, "top_logprobs": 20}
    return [post(url, CHAT, messages=messages, ignore_eos=True, **fields)]


def echoed_top_logprobs(url):
    fields = {"n": 128, "max_tokens": 1, "logprobs": 20, "echo": True}
    return [post(url, COMPLETIONS, prompt=[plain_token(url)] * 2000, **fields)]


def huge_prompt(url):
    words = random.Random(0).choices(["harbour", "lamp", "seven", "winter", "ships"], k=390_000)
    return [post(url, COMPLETIONS, prompt=" ".join(words)[:2_500_000], max_tokens=1)]


def huge_detokenize(url):
    """Ask for one of the longest tokens, a million times."""
    ids = httpx.post(url + "/tokenize", json={"prompt": "-" * 256}).json()["tokens"]
    ((token, _),) = Counter(ids).most_common(1)
    return [post(url, "/detokenize", tokens=[token] * 1_000_000)]


def one_schema_for_many_prompts(url):
    params = {"json_schema": wide_schema(500), "max_new_tokens": 4}
    prompts = [f"Record {i}:" for i in range(256)]
    return [post(url, "/generate", text=prompts, sampling_params=params)]


def many_tools(url):
    """Their descriptions take some 20,000 tokens, so a short context refuses them."""
    parameters = object_of({"id": {"type": "integer"}})
    functions = [{"name": f"tool_{i}", "parameters": parameters} for i in range(400)]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = [{"role": "user", "content": "Look up record 7."}]
    return [post(url, CHAT, messages=messages, tools=tools, tool_choice="required", max_tokens=32)]


INPUTS = {
    "regex .*a.{30}, 240 by twelves": explosive_regex,
    r"regex (\w+\s?){1,150}": counted_words,
    "ambiguous grammar": ambiguous_grammar,
    "n=1024, 1,000 properties": many_choices_of_a_wide_schema,
    "n=32, close_within_budget": closing_a_wide_schema,
    "n=64, (ab){100000}": long_forced_text,
    "n=8, [xy](ab){100000}": long_forced_text_after_a_draw,
    "8 large regexes": large_regexes,
    "8 hopeless regexes": hopeless_regexes,
    "regex with ignore_eos": regex_with_ignore_eos,
    "stop_regex in a program": stop_regex_in_a_program,
    "stop_regex in /generate": stop_regex_in_generate,
    "n=1024, top_logprobs": many_top_logprobs,
    "n=128, echoed top logprobs": echoed_top_logprobs,
    "2.5 MB prompt": huge_prompt,
    "/detokenize of 1M ids": huge_detokenize,
    "/generate, 256 prompts, 1 schema": one_schema_for_many_prompts,
    "400 tools": many_tools,
}


class Neighbours:
    """Other users of the server. They have a process, so that no input's client can delay them."""

    def __init__(self, url):
        self._url = url
        self._last_chunk = multiprocessing.Value("d", 0.0)
        self._longest_gap = multiprocessing.Value("d", 0.0)
        self._longest_json = multiprocessing.Value("d", 0.0)
        self._failures = multiprocessing.Value("i", 0)

    @contextmanager
    def running(self):
        process = multiprocessing.Process(target=self._run, daemon=True)
        process.start()
        try:
            while not self._last_chunk.value:
                if self._failures.value or not process.is_alive():
                    sys.exit("The neighbours cannot use the server")
                time.sleep(0.1)
            yield self
        finally:
            process.kill()

    def take(self):
        """The longest gap, the longest JSON request and the failures, since the last call."""
        open_gap = time.monotonic() - self._last_chunk.value
        gap = max(self._longest_gap.value, open_gap)
        figures = (gap, self._longest_json.value, self._failures.value)
        self._longest_gap.value = 0
        self._longest_json.value = 0
        self._failures.value = 0
        return figures

    def _run(self):
        threading.Thread(target=self._ask_for_json, daemon=True).start()
        fields = {
            "prompt": STORY,
            "max_tokens": STREAM_TOKENS,
            "logit_bias": {plain_token(self._url): 100},  # so that every token is a chunk
            "priority": -1,  # When it starts again, it does not queue behind an input's choices.
            "stream": True,
        }
        with httpx.Client(base_url=self._url, timeout=PATIENCE_SECONDS) as http:
            while True:
                try:
                    self._read_stream(http, fields)
                except (httpx.HTTPError, ValueError):
                    self._failures.value += 1
                    time.sleep(0.1)

    def _read_stream(self, http, fields):
        with http.stream("POST", COMPLETIONS, json=fields) as response:
            response.raise_for_status()
            for line in response.iter_lines():
                if line.startswith('data: {"error"'):
                    raise ValueError(line)
                now = time.monotonic()
                gap = now - (self._last_chunk.value or now)
                self._longest_gap.value = max(self._longest_gap.value, gap)
                self._last_chunk.value = now

    def _ask_for_json(self):
        for maximum in itertools.count(1):
            schema = {"type": "integer", "minimum": 0, "maximum": maximum}
            fields = {"prompt": "a", "json_schema": schema, "max_tokens": 2, "priority": -1}
            began = time.monotonic()
            if post(self._url, COMPLETIONS, **fields) != 200:
                self._failures.value += 1
            self._longest_json.value = max(self._longest_json.value, time.monotonic() - began)
            time.sleep(0.25)


def family_mebibytes(server):
    """The memory of a server and all its descendants. A fork counts only what it does not share."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.Error):
            is_fork = process.cmdline() == process.parent().cmdline()
            total += process.memory_full_info().uss if is_fork else process.memory_info().rss
    return total / 2**20


def run_and_watch(send, server):
    """Send an input. Returns its outcomes, its seconds and the peak growth in memory."""
    before = family_mebibytes(server.process)
    peak = before
    began = time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        outcomes = thread.submit(lambda: (send(server.url), time.monotonic() - began))
        while not outcomes.done():
            peak = max(peak, family_mebibytes(server.process))
            time.sleep(0.1)
    time.sleep(AFTERMATH_SECONDS)
    peak = max(peak, family_mebibytes(server.process))
    return *outcomes.result(), peak - before


def measure(name, server, neighbours, baseline):
    """Print one input's row, and return whether it met the bar."""
    neighbours.take()
    outcomes, seconds, memory = run_and_watch(INPUTS[name], server)
    gap, json_seconds, failures = neighbours.take()
    growth = gap - baseline
    counts = ", ".join(f"{count} x {outcome}" for outcome, count in Counter(outcomes).items())
    print(
        f"| {name} | {counts} | {seconds:.1f} | {1000 * growth:+.0f} | {1000 * json_seconds:.0f} "
        f"| {memory:+.0f} | {failures} |",
        flush=True,
    )
    answered = all(outcome in (200, 400, 413) for outcome in outcomes)
    return answered and growth < MOST_GROWTH_SECONDS and not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", default=[""], help="inputs whose names hold a word")
    options, flags = parser.parse_known_args()
    names = [name for name in INPUTS if any(word in name for word in options.only)]

    with (
        local_server(options.model, *flags) as server,
        Neighbours(server.url).running() as neighbours,
    ):
        time.sleep(AFTERMATH_SECONDS)
        neighbours.take()
        time.sleep(BASELINE_SECONDS)
        baseline, json_seconds, _ = neighbours.take()
        print(f"Alone: longest gap {1000 * baseline:.0f} ms, JSON {1000 * json_seconds:.0f} ms\n")
        print(
            "| Input | Outcome | Seconds | Growth of the gap, ms | Longest JSON, ms "
            "| Memory, MiB | Others failed |"
        )
        print("|---" * 7 + "|")
        missed = [name for name in names if not measure(name, server, neighbours, baseline)]
    if missed:
        sys.exit(f"Missed the bar: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
