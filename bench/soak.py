"""Sends every kind of request at once, to a pool that is too small for them.

python bench/soak.py MODEL [serve's flags]

A third are cancelled, and some are bad. It exits with 1 if any promise is broken.
"""

import argparse
import asyncio
import json
import math
import random
import shutil
import subprocess
import sys
import time
from collections import Counter

import aiohttp
import jsonschema
from local_server import local_server, mebibytes

import radixlm as rl

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
WORDS = ["the", "fox", "harbour", "lamp", "seven", "winter"]
WORDS += ["über", "灯台", "ships,", "keeper.", "and", "then\n"]
PATIENCE_SECONDS = 300  # after which a request counts as lost
MOST_GROWTH = 0.05  # of a process's memory, over the second half
FORK_TOKENS = 24
SAMPLINGS = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 20, "frequency_penalty": 0.5}, {"n": 3}]
BAD = [
    (CHAT, {"messages": []}),
    (CHAT, {"messages": [{"role": "nobody", "content": "a"}]}),
    (COMPLETIONS, {"prompt": [2**30]}),
    (COMPLETIONS, {"prompt": "a", "temperature": -1}),
    (COMPLETIONS, {"prompt": "a", "max_tokens": 10**8}),
    (COMPLETIONS, {"prompt": "a", "regex": "(unclosed"}),
    (COMPLETIONS, {"prompt": "a", "json_schema": {"unevaluatedProperties": False}}),
    ("/generate", {"text": "a", "input_ids": [5]}),
    ("/generate", "{"),
]


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def random_schema(rng):
    """One of more schemas than the compiler's cache holds."""
    fields = {
        "name": {"type": "string", "maxLength": 8},
        "count": {"type": "integer", "minimum": 0, "maximum": rng.randrange(1, 300)},
    }
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


@rl.function
def forked(s, document, width):
    s += document + rl.select("word", ["yes", "no", "perhaps not"])
    forks = s.fork(width)
    for i, fork in enumerate(forks):
        fork += f" {i}:" + rl.gen("rest", max_tokens=FORK_TOKENS, ignore_eos=True)
    forks.join()


def read_events(stream):
    *events, done, _ = stream.split("\n\n")
    assert done == "data: [DONE]", "a stream was cut"
    return [json.loads(event.removeprefix("data: ")) for event in events]


class Requests:
    """Makes each kind of request, and checks its reply."""

    def __init__(self, session, backend):
        self.session = session
        self.backend = backend
        self.documents = [words(random.Random(i), 20 + 2 * i) for i in range(40)]
        self.reply_ids = set()

    async def post(self, path, body, status=200):
        data = body if isinstance(body, str) else json.dumps(body)
        async with self.session.post(path, data=data) as response:
            text = await response.text()
        assert response.status == status, f"{path} answered {response.status}: {text[:300]}"
        return text

    async def choices(self, path, body):
        """Each choice's list of parts. Checks that it ended once, and that nothing followed."""
        text = await self.post(path, body)
        events = read_events(text) if body.get("stream") else [json.loads(text)]
        assert not any("error" in event for event in events), events[-1]
        (reply_id,) = {event["id"] for event in events}
        assert reply_id not in self.reply_ids, "a reply came twice"
        self.reply_ids.add(reply_id)

        all_parts = [part for event in events for part in event["choices"]]
        choices = []
        for index in range(body.get("n", 1)):
            parts = [part for part in all_parts if part["index"] == index]
            endings = [i for i, part in enumerate(parts) if part["finish_reason"]]
            assert endings == [len(parts) - 1], "it ended twice"
            choices.append(parts)
        return choices

    def messages(self, rng):
        question = {"role": "user", "content": words(rng, rng.randrange(1, 20))}
        system = {"role": "system", "content": rng.choice(self.documents)}
        return [system, question]

    async def chat(self, rng):
        count = rng.randrange(1, 100)
        sampling = rng.choice(SAMPLINGS)
        body = {
            "messages": self.messages(rng),
            "max_tokens": count,
            "ignore_eos": True,
            "logprobs": True,
            "stream": rng.random() < 0.5,
        }
        for parts in await self.choices(CHAT, body | sampling):
            scores = [part["logprobs"]["content"] for part in parts if part["logprobs"]]
            assert sum(map(len, scores)) == count

    async def json(self, rng):
        messages = self.messages(rng)
        schema = random_schema(rng)
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        body = {
            "messages": messages,
            "max_tokens": 60,
            "close_within_budget": True,
            "stream": True,
            "response_format": wanted,
        }
        (parts,) = await self.choices(CHAT, body)
        text = "".join(part["delta"].get("content", "") for part in parts)
        jsonschema.validate(json.loads(text), schema)

    async def tools(self, rng):
        schema = random_schema(rng)
        body = {
            "messages": self.messages(rng),
            "tools": [{"type": "function", "function": {"name": "note", "parameters": schema}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "max_tokens": 200,
        }
        ((choice,),) = await self.choices(CHAT, body)
        (call,) = choice["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)

    async def forks(self, rng):
        document = rng.choice(self.documents)
        width = rng.randrange(2, 6)
        state = await forked.run_async(document, width, backend=self.backend)
        lengths = [info["completion_tokens"] for info in state.get_meta_info("rest")]
        assert lengths == [FORK_TOKENS] * width

    async def scoring(self, rng):
        prompt = rng.choice(self.documents) + words(rng, 5)
        body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0}
        ((choice,),) = await self.choices(COMPLETIONS, body)
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert choice["text"] == prompt
        assert first is None
        assert max(scores) <= 0

    async def bad(self, rng):
        path, body = rng.choice(BAD)
        reply = json.loads(await self.post(path, body, status=400))
        assert reply["error"]["message"]

    async def info(self):
        async with self.session.get("/server_info") as response:
            return await response.json()

    async def fill_the_pool(self):
        """Use every slot, greedily and from an empty cache. Returns the outputs and cached slots.

        It cannot end unless every slot is free, nor give the right answer if two are one.
        """
        await self.post("/flush_cache", {})
        info = await self.info()
        slots = info["max_total_num_tokens"]
        count = math.ceil(slots / info["context_length"])
        sampling = {"max_new_tokens": 8, "ignore_eos": True, "temperature": 0}
        length = slots // count - sampling["max_new_tokens"]
        outputs = []
        for i in range(count):
            # Each begins with a token of its own, so they share no slot.
            ids = [5 + i, *random.Random(i).choices(range(5, 250), k=length - 1)]
            reply = await self.post("/generate", {"input_ids": ids, "sampling_params": sampling})
            outputs.append(json.loads(reply)["output_ids"])
        info = await self.info()
        return outputs, info["stats"]["cached_slots"]


class Load:
    """Sends a mix of requests, cancels a third of them, and counts the outcomes."""

    def __init__(self, requests):
        self.kinds = [requests.chat] * 3
        self.kinds += [requests.json, requests.tools, requests.forks, requests.scoring] * 2
        self.kinds += [requests.bad]
        self.outcomes = Counter()

    async def run(self, numbers, concurrency):
        """Send one request for each number, which is its seed."""
        unsent = iter(numbers)
        usual_seconds = dict.fromkeys(self.kinds, 0.1)  # that each kind has lately taken

        async def client():
            for number in unsent:
                outcome = await self.send(number, usual_seconds)
                self.outcomes[outcome] += 1

        await asyncio.gather(*(client() for _ in range(concurrency)))

    async def send(self, number, usual_seconds):
        """Send one request, and return the name of its outcome."""
        rng = random.Random(number)
        kind = rng.choice(self.kinds)
        # Some end before they can be cancelled, so the share is kept by count.
        too_few_cancelled = 3 * self.outcomes["cancelled"] < self.outcomes.total()
        cancels = too_few_cancelled and rng.random() < 0.7
        timeout = rng.random() * usual_seconds[kind] if cancels else PATIENCE_SECONDS
        start = time.monotonic()
        try:
            await asyncio.wait_for(kind(rng), timeout)
        except TimeoutError:
            return "cancelled" if cancels else "lost"
        except Exception as error:
            print(f"Request {number} ({kind.__name__}): {error!r:.500}")
            return "failed"
        usual_seconds[kind] = 0.9 * usual_seconds[kind] + 0.1 * (time.monotonic() - start)
        return kind.__name__


def memory(process):
    """The mebibytes in use by a server, its core and any GPU."""
    sizes = {"server": mebibytes(process), "core": sum(map(mebibytes, process.children()))}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        sizes["GPU"] = sum(map(int, subprocess.check_output(query).split()))
    return sizes


def memory_is_flat(sizes):
    """Whether the second half of the run added little, given the sizes after each quarter."""
    _, halfway, _, end = sizes
    return all(end[name] <= halfway[name] * (1 + MOST_GROWTH) for name in end)


def holds_anything(stats):
    return any(stats[name] for name in ("running", "waiting", "used_slots", "leased_slots"))


async def settled_info(requests):
    """The server's info once the last aborts and releases have arrived, or after ten seconds."""
    for _ in range(100):
        info = await requests.info()
        if not holds_anything(info["stats"]):
            break
        await asyncio.sleep(0.1)
    return info


async def soak(requests, process, count, concurrency):
    """Run the load in four quarters, and return the promises that were broken."""
    load = Load(requests)
    sizes = []
    start = time.monotonic()
    first_answer = await requests.fill_the_pool()
    for quarter in range(4):
        await load.run(range(quarter, count, 4), concurrency)
        sizes.append(memory(process))
    outcomes = load.outcomes
    print(f"{outcomes.total()} requests in {time.monotonic() - start:.0f} s: {dict(outcomes)}")
    info = await settled_info(requests)
    last_answer = await asyncio.wait_for(requests.fill_the_pool(), PATIENCE_SECONDS)

    stats = info["stats"]
    turnover = (stats["prompt_tokens"] - stats["cached_tokens"]) / info["max_total_num_tokens"]
    print(f"The pool was filled {turnover:.0f} times over. At the end: {stats}")
    for name in sizes[0]:
        by_quarter = ", ".join(f"{size[name]:.0f}" for size in sizes)
        print(f"{name} MiB after each quarter: {by_quarter}")
    promises = {
        "no request is lost, and no valid one fails": outcomes["lost"] + outcomes["failed"] == 0,
        "the pool evicts and preempts": turnover > 1 and stats["preemptions"] > 0,
        "nothing is held at the end": not holds_anything(stats),
        "the whole pool gives the answer that it gave at first": last_answer == first_answer,
        "memory is flat": memory_is_flat(sizes),
    }
    return [promise for promise, kept in promises.items() if not kept]


async def connect_and_soak(server, count, concurrency):
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(server.url, **unlimited) as session:
        with rl.RuntimeEndpoint(server.url) as backend:
            return await soak(Requests(session, backend), server.process, count, concurrency)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=48)
    parser.add_argument("--kv-tokens", type=int, default=4096)
    given, flags = parser.parse_known_args()
    with local_server(given.model, "--kv-tokens", given.kv_tokens, *flags) as server:
        broken = asyncio.run(connect_and_soak(server, given.requests, given.concurrency))
        log = server.read_log()
    if "Traceback" in log or "Restarting" in log:
        broken.append(f"the log has no fault:\n{log[-3000:]}")
    if broken:
        sys.exit("\n".join(f"Broken: {promise}" for promise in broken))


if __name__ == "__main__":
    main()
