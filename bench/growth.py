"""The host's time and memory for a token, at a usual size and at ten times that: python bench/growth.py MODEL

Requests go through the routes' code, the scheduler, each step's plan and the writers. No model runs.
"""

import random
import sys
import time
import tracemalloc
from array import array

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
from radixlm_srt.scheduler.step import StepResult
from radixlm_srt.worker.inputs import step_inputs

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog,", "and", "then", "other", "sleeps"]


class NoModel:
    def __init__(self, tokens):
        self._tokens, self._rng = tokens, random.Random(0)

    def forward(self, step):
        step_inputs(step)

    def sample(self, step, forward, masks):
        return StepResult({span.job.id: self._rng.choice(self._tokens) for span in step.spans if span.samples}, {}, {})

    def is_idle(self):
        return False

    def wait(self, sampled):
        return sampled


def prepare(service, requests=32, prompt=50, output=50, rows=32, nodes=0):
    """Returns the work, which returns the scheduler's counts. ``prompt`` is in words."""
    rng, frontend, size = random.Random(0), service.frontend, max(40 * nodes, 2**22 * (not nodes))
    runner = NoModel(frontend.tokenizer.encode([" ".join(WORDS)], False)[0])
    frontend.limits = Limits(size, 2**17, rows, 8192, frontend.model.vocab)
    core = StepLoop(runner, frontend.limits, frontend.config, Compiler("unused"))
    cache = core.scheduler.cache
    for _ in range(nodes):  # They fill the pool, so every request evicts.
        node, known = cache.tree.descend(cache.tree.root, tokens := array("i", rng.choices(range(99), k=40)), "")
        slots, cache.free[len(known) - 40 :] = cache.free[len(known) - 40 :], array("i")
        cache.tree.unlock(cache.tree.append(node, tokens[len(known) :], slots, ""))
    salt, sampling = str(random.random()), {"ignore_eos": True, "stop": ["never said"]}
    texts = [f"{i} " + " ".join(rng.choices(WORDS, k=prompt)) for i in range(requests)]

    def work():
        boxes = {}
        for i, text in enumerate(texts):
            if i % 2:
                fields = {"messages": [{"role": "user", "content": text}], "max_tokens": output, **sampling}
            else:
                fields = {"text": text, "sampling_params": sampling | {"max_new_tokens": output}}
            call = (chat_call if i % 2 else gen_call)(service, fields | {"stream": True, "cache_salt": salt})
            boxes[call.choices[0].job.id] = call, Mailbox(call.choices, None)
            core.add(call.choices[0].job)
        while core.busy:
            for update in core.step():
                call, mailbox = boxes.pop(update.id) if update.finish else boxes[update.id]
                mailbox.put(call.choices[0], update)
                orjson.dumps([call.writer.events(part) for part in mailbox.get(whole=False)])
        return core.scheduler.stats()

    return work


def measure(service, counted, **shape):
    seconds = []
    for _ in range(3):
        work, start = prepare(service, **shape), time.process_time()
        tokens = getattr(work(), counted)
        seconds.append(time.process_time() - start)
    work = prepare(service, **shape)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return 1e6 * min(seconds) / tokens, peak / tokens


if __name__ == "__main__":
    service = Service(Frontend(EngineConfig(model=sys.argv[1], device="cpu", kv_tokens=256, quiet=True)), None)
    print(f"{'':16}{'size':>8}{'microseconds':>14}{'bytes':>8}")
    for title, counted, name, usual, rest in (
        ("prompt words", "prompt_tokens", "prompt", 2000, {"output": 1}),
        ("output tokens", "output_tokens", "output", 500, {"requests": 8}),
        ("queued requests", "output_tokens", "requests", 1000, {"output": 4, "prompt": 10, "rows": 3}),
        ("tree nodes", "output_tokens", "nodes", 10_000, {"requests": 256}),
    ):
        for size in (usual, 10 * usual):
            micros, peak = measure(service, counted, **rest | {name: size})
            print(f"{title:16}{size:8}{micros:14.2f}{peak:8.0f}", flush=True)
