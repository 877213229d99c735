"""Sends every kind of request at once, to a pool that is too small for them.

python bench/soak.py MODEL [serve's flags]

A third are cancelled, and some are bad. It exits with 1 if any promise is broken.
"""

import argparse
import asyncio
import random
import shutil
import subprocess
import sys
import time
from collections import Counter

import aiohttp
from local_server import local_server, mebibytes
from soak_requests import Requests

import radixlm as rl

PATIENCE_SECONDS = 300  # after which a request counts as lost
MOST_GROWTH = 0.05  # of a process's memory, over the second half


class Load:
    """Sends a mix of requests, cancels a third of them, and counts the outcomes."""

    def __init__(self, requests):
        self.kinds = requests.kinds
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
    cores = process.children()
    sizes = {"server": mebibytes(process), "core": sum(map(mebibytes, cores))}
    if shutil.which("nvidia-smi"):
        by_process = gpu_mebibytes()
        # In a container, the driver may know processes by other ids. Then all are counted.
        own = [by_process[core.pid] for core in cores if core.pid in by_process]
        sizes["GPU"] = sum(own or by_process.values())
    return sizes


def gpu_mebibytes():
    """What each process has on the GPUs, by its id."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(query, text=True).splitlines()
    return {int(pid): int(size) for pid, size in (line.split(",") for line in lines)}


def memory_is_flat(sizes):
    """Whether the second half of the run added little, given the sizes after each quarter."""
    _, halfway, _, end = sizes
    return all(end[name] <= halfway[name] * (1 + MOST_GROWTH) for name in end)


def holds_anything(stats):
    names = ("running", "waiting", "used_slots", "leased_slots", "used_second_slots")
    return any(stats[name] for name in names)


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
    await requests.find_models()
    load = Load(requests)
    sizes = []
    start = time.monotonic()
    first_answer = await requests.fill_the_pool()
    for quarter in range(4):
        await load.run(range(quarter, count, 4), concurrency)
        sizes.append(memory(process))
        print(f"{load.outcomes.total()} sent after {time.monotonic() - start:.0f} s", flush=True)
    outcomes = load.outcomes
    print(f"Outcomes: {dict(outcomes)}")
    info = await settled_info(requests)
    last_answer = await asyncio.wait_for(requests.fill_the_pool(), PATIENCE_SECONDS)
    await settled_info(requests)
    await requests.post("/flush_cache", {})
    await asyncio.sleep(1)  # for the counts to arrive
    flushed = (await requests.info())["stats"]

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
        "a flush empties both tiers": flushed["cached_slots"] == flushed["host_slots"] == 0,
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
