"""Measures what compiling a program gains: by chains, by early text, and by a batch's order.

    python bench/compiled.py [form] [early] [batch]

It makes a model of one layer, with random weights, and serves it on loopback. So the model's
time for a token is small, as it is on a GPU. A proxy adds the round trip.
"""

import asyncio
import random
import sys
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import openai
from local_server import local_server

import radixlm as rl

sys.path.append(str(Path(__file__).parent.parent / "tests"))

ROUND_TRIP_SECONDS = 0.05
REPEATS = 9
FIELDS = ["name", "age", "city", "street", "job", "employer", "phone", "email", "hobby", "pet"]
FIELD = {"max_tokens": 4, "temperature": 0}
TOOL_SECONDS = 0.5
DOCUMENTS = 128
QUESTIONS = 8  # on each
POOL_TOKENS = 16384
SENTENCE = "the quick brown fox jumps over lazy dog and then other sleeps there"


def prose(words):
    return " ".join(random.choices(SENTENCE.split(), k=words))


# The proxy


async def delayed_copy(reader, writer):
    """Pass each piece on half a round trip after it came, however many are under way."""
    loop = asyncio.get_running_loop()
    pieces = asyncio.Queue()

    async def deliver():
        while True:
            due, data = await pieces.get()
            await asyncio.sleep(due - loop.time())
            if not data:
                writer.close()
                return
            writer.write(data)

    delivery = asyncio.create_task(deliver())
    data = b"begun"
    while data:
        try:
            data = await reader.read(2**16)
        except ConnectionError:
            data = b""
        pieces.put_nowait((loop.time() + ROUND_TRIP_SECONDS / 2, data))
    await delivery


@contextmanager
def far_away(url):
    """Give a loopback URL that leads to this one, and adds the round trip."""

    async def relay(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(
            delayed_copy(client_reader, writer), delayed_copy(reader, client_writer)
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)


# The programs


@rl.function
def form(s, text):
    s += text
    for field in FIELDS:
        s += f"\n{field}:" + rl.gen(field, ignore_eos=True, **FIELD)


def form_by_api(client, text):
    for field in FIELDS:
        text += f"\n{field}:"
        reply = client.completions.create(
            model="default", prompt=text, extra_body={"ignore_eos": True}, **FIELD
        )
        text += reply.choices[0].text


@rl.function
def after_tool(s, document):
    s += document
    time.sleep(TOOL_SECONDS)
    s += "\nThe tool found a fox. So:" + rl.gen("answer", ignore_eos=True, **FIELD)


@rl.function
def after_forks(s, document):
    forks = s.fork(2)
    forks += lambda index: f"Idea {index}:" + rl.gen("idea", 100, ignore_eos=True)
    forks.join()
    s += document + s["idea"][0] + s["idea"][1] + rl.gen("answer", ignore_eos=True, **FIELD)


@rl.function
def ask(s, question, document):
    s += f"{document}\nQ: {question}\nA:" + rl.gen("answer", max_tokens=1)


# The measurements


def report(title, ways, words):
    """Time each way on new texts, in turns, and print the medians. A first round warms up."""
    seconds = {name: [] for name in ways}
    for _ in range(1 + REPEATS):
        for name, way in ways.items():
            text = prose(words)
            began = time.perf_counter()
            way(text)
            seconds[name].append(time.perf_counter() - began)
    medians = {name: median(times[1:]) for name, times in seconds.items()}
    print(title)
    for name, taken in medians.items():
        print(f"  {name:12} {taken * 1000:6.0f} ms  {taken / medians['compiled']:.2f} x compiled")


def both_ways(program, backend):
    compiled = program.compile()
    return {
        "plain": lambda text: program.run(text, backend=backend).text(),
        "compiled": lambda text: compiled.run(text, backend=backend).text(),
    }


def measure_form(url):
    with (
        far_away(url) as far_url,
        rl.RuntimeEndpoint(far_url) as backend,
        openai.OpenAI(base_url=f"{far_url}/v1", api_key="none") as client,
    ):
        ways = {"OpenAI API": lambda text: form_by_api(client, text), **both_ways(form, backend)}
        title = f"A form of ten fields, with {ROUND_TRIP_SECONDS * 1000:.0f} ms of round trip"
        report(title, ways, words=100)
    with rl.RuntimeEndpoint(url) as backend:
        report("The same with none", both_ways(form, backend), words=100)


def measure_early(url):
    with rl.RuntimeEndpoint(url) as backend:
        title = f"A long document, then a tool of {TOOL_SECONDS} s"
        report(title, both_ways(after_tool, backend), words=3000)
    with far_away(url) as far_url, rl.RuntimeEndpoint(far_url) as backend:
        title = "Forks, then a long document, with the round trip"
        report(title, both_ways(after_forks, backend), words=3000)


def measure_batch(url):
    documents = [prose(400) for _ in range(DOCUMENTS)]
    items = [[prose(5), document] for document in documents for _ in range(QUESTIONS)]
    random.shuffle(items)
    print(f"{QUESTIONS} questions on each of {DOCUMENTS} documents, shuffled")
    with rl.RuntimeEndpoint(url) as backend:
        for name, program in {"plain": ask, "compiled": ask.compile()}.items():
            backend.flush_cache()
            began = time.perf_counter()
            states = program.run_batch(items, backend=backend)
            seconds = time.perf_counter() - began
            metas = [state.get_meta_info("answer") for state in states]
            tokens = sum(meta["prompt_tokens"] for meta in metas)
            cached = sum(meta["cached_tokens"] for meta in metas)
            print(f"  {name:12} {seconds:6.1f} s   {cached / tokens:.1%} of {tokens:,} cached")


MEASUREMENTS = {"form": measure_form, "early": measure_early, "batch": measure_batch}


def main():
    names = sys.argv[1:] or MEASUREMENTS
    if not set(names) <= MEASUREMENTS.keys():
        sys.exit(__doc__)
    from tiny import make_model

    random.seed(0)
    warnings.simplefilter("ignore", DeprecationWarning)  # OpenAI's, for its completions API
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder), num_hidden_layers=1)
        with local_server(model, "--device", "cpu", "--kv-tokens", POOL_TOKENS) as server:
            for name in names:
                MEASUREMENTS[name](server.url)


if __name__ == "__main__":
    main()
