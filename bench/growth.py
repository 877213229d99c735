"""Measures the host's time and memory for a token, at a usual size and at ten times that.

    python bench/growth.py MODEL

Requests go through the routes' code, the scheduler, each step's inputs and the writers. No model
runs.
"""

import random
import sys
import time
import tracemalloc
from array import array
from typing import NamedTuple

import orjson

from radixlm_srt.api.openai.chat import chat_call
from radixlm_srt.api.program import gen_call
from radixlm_srt.api.service import Service
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.common.messages import Limits
from radixlm_srt.frontend.frontend import Frontend
from radixlm_srt.frontend.mailbox import Mailbox
from radixlm_srt.grammar.compiler import Compiler
from radixlm_srt.scheduler.loop import StepLoop
from radixlm_srt.scheduler.step import Ended, StepResult
from radixlm_srt.worker.inputs import step_inputs

SENTENCE = "the quick brown fox jumps over lazy dog, and then other sleeps"
WORDS = SENTENCE.split()
ROOMY_POOL = 2**22  # slots, so that nothing is evicted
NODE_TOKENS = 40
DOCUMENT_SLOTS = 160  # more than a document of 60 words takes
REPEATS = 3  # The fastest counts.


class Load(NamedTuple):
    requests: int = 32
    prompt: int = 50  # words
    output: int = 50  # tokens
    rows: int = 32
    nodes: int = 0  # in the tree at the start. They fill the pool, so every request evicts.
    # Texts that are each asked about twice. The pools hold a quarter of them, and a host tier all.
    documents: int = 0
    cache: str = ""  # what is kept beside the KV pool


class Sweep(NamedTuple):
    title: str
    usual: Load
    grown: str  # the field of the load that grows tenfold
    counted: str = "output_tokens"  # the field of the scheduler's stats to divide by


SWEEPS = (
    Sweep("prompt words", Load(prompt=2000, output=1), grown="prompt", counted="prompt_tokens"),
    Sweep("output tokens", Load(output=500, requests=8), grown="output"),
    Sweep("queued requests", Load(requests=1000, output=4, prompt=10, rows=3), grown="requests"),
    Sweep("tree nodes", Load(nodes=10_000, requests=256), grown="nodes"),
    *(
        Sweep(cache, Load(documents=200, prompt=60, output=4, cache=cache), grown="documents")
        for cache in ("windows", "states", "host tier")
    ),
)


class NoModel:
    """A runner that lays out each step's inputs, and draws at random from ``tokens``."""

    def __init__(self, tokens):
        self._tokens = tokens
        self._rng = random.Random(0)
        self._copies = []

    def forward(self, step):
        step_inputs(step)

    def sample(self, step, forward, masks):
        drawn = {span.job.id: self._rng.choice(self._tokens) for span in step.spans if span.samples}
        return StepResult(drawn, logprobs={}, scores={})

    def is_idle(self):
        return False

    def wait(self, sampled):
        return sampled

    def start_copy(self, copy):
        self._copies.append(copy)

    def take_ended_copies(self):
        stores = sum(copy.to_host for copy in self._copies)
        ended = Ended(stores, len(self._copies) - stores)
        self._copies = []
        return ended


def pool_sizes(load):
    """The fields of `Limits` that size a load's pools."""
    if not load.documents:
        return {"kv_tokens": NODE_TOKENS * load.nodes or ROOMY_POOL}
    slots = DOCUMENT_SLOTS * load.documents // 4
    beside = {
        "windows": {"window": 8, "window_tokens": slots // 2},
        "states": {"state_slots": load.documents // 2},
        "host tier": {"host_tokens": 4 * slots},
    }
    return {"kv_tokens": slots} | beside[load.cache]


def make_loop(frontend, load):
    """A loop without a model. The frontend is given the same limits."""
    (tokens,) = frontend.tokenizer.encode([SENTENCE], False)
    frontend.limits = Limits(
        context_length=2**17,
        max_running=load.rows,
        step_tokens=8192,
        vocab=frontend.model.vocab,
        **pool_sizes(load),
    )
    return StepLoop(NoModel(tokens), frontend.limits, frontend.config, Compiler("unused"))


def cache_random_text(cache, rng):
    """Leave one more evictable leaf in the tree."""
    tree = cache.tree
    tokens = array("i", rng.choices(range(99), k=NODE_TOKENS))
    node, cached_slots = tree.descend(tree.root, tokens, salt="")
    new_tokens = tokens[len(cached_slots) :]
    slots = cache.free[-len(new_tokens) :]
    del cache.free[-len(new_tokens) :]
    tree.unlock(tree.append(node, new_tokens, slots, salt=""))


def make_call(service, text, max_tokens, salt, chat):
    """A streamed call, through the chat route's code or the programs'."""
    sampling = {"ignore_eos": True, "stop": ["never said"]}
    common = {"stream": True, "cache_salt": salt}
    if chat:
        messages = [{"role": "user", "content": text}]
        fields = {"messages": messages, "max_tokens": max_tokens, **sampling}
        return chat_call(service, fields | common)
    fields = {"text": text, "sampling_params": sampling | {"max_new_tokens": max_tokens}}
    return gen_call(service, fields | common)


def prepare(service, load):
    """Set up a load, and return the function that serves it and gives the scheduler's stats."""
    rng = random.Random(0)
    loop = make_loop(service.frontend, load)
    for _ in range(load.nodes):
        cache_random_text(loop.scheduler.cache, rng)
    salt = str(random.random())
    count = load.documents or load.requests
    texts = [f"{i} " + " ".join(rng.choices(WORDS, k=load.prompt)) for i in range(count)]

    def serve():
        serve_all()
        if load.documents:
            serve_all()
        return loop.scheduler.stats()

    def serve_all():
        open_calls = {}  # by job id
        for i, text in enumerate(texts):
            call = make_call(service, text, load.output, salt, chat=i % 2 == 1)
            job = call.choices[0].job
            open_calls[job.id] = (call, Mailbox(call.choices, None))
            loop.add(job)
        while loop.busy:
            for update in loop.step():
                call, mailbox = open_calls[update.id]
                if update.finish:
                    del open_calls[update.id]
                mailbox.put(call.choices[0], update)
                orjson.dumps([call.writer.events(part) for part in mailbox.get(whole=False)])

    return serve


def measure(service, load, counted):
    """The microseconds and the peak bytes for each counted token."""
    seconds = []
    for _ in range(REPEATS):
        serve = prepare(service, load)
        start = time.process_time()
        tokens = getattr(serve(), counted)
        seconds.append(time.process_time() - start)

    serve = prepare(service, load)
    tracemalloc.start()
    serve()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return 1e6 * min(seconds) / tokens, peak_bytes / tokens


def main(model):
    config = EngineConfig(model=model, device="cpu", kv_tokens=256, quiet=True)
    service = Service(Frontend(config), None)
    print(f"{'':16}{'size':>8}{'microseconds':>14}{'bytes':>8}")
    for sweep in SWEEPS:
        usual_size = getattr(sweep.usual, sweep.grown)
        for size in (usual_size, 10 * usual_size):
            load = sweep.usual._replace(**{sweep.grown: size})
            micros, peak_bytes = measure(service, load, sweep.counted)
            print(f"{sweep.title:16}{size:8}{micros:14.2f}{peak_bytes:8.0f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
