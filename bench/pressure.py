"""Times a server beside readers that never read, and under overload.

python bench/pressure.py MODEL [serve's flags]
"""

import asyncio
import json
import random
import socket
import statistics
import sys
import time
from collections import Counter, namedtuple
from urllib.parse import urlsplit

import aiohttp
from local_server import local_server, mebibytes

ROWS = 16
QUEUE = 32
READERS = 8
LONG = 4000  # tokens in each reader's stream
CAPACITY_SECONDS = 3  # spent finding how many requests a second the server can take
LOADS = (0.5, 2, 4)  # as multiples of that
LOAD_SECONDS = 15  # for each

Result = namedtuple("Result", ["status", "seconds"])


async def short_request(session, rng):
    prompt = [rng.randrange(5, 250) for _ in range(32)]
    body = {"prompt": prompt, "max_tokens": 32, "ignore_eos": True}
    start = time.perf_counter()
    async with session.post("/v1/completions", json=body) as response:
        await response.read()
    return Result(response.status, time.perf_counter() - start)


def open_long_stream(url):
    """Ask for a stream, and return its socket unread.

    It repeats its whole text in each event, so it is some hundreds of megabytes if all are sent.
    """
    sampling = {"max_new_tokens": LONG, "ignore_eos": True}
    fields = {"text": "a", "sampling_params": sampling, "return_logprob": True, "stream": True}
    body = json.dumps(fields)
    head = f"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port))
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    connection.setblocking(False)
    return connection


async def drain(connection):
    loop = asyncio.get_running_loop()
    while await loop.sock_recv(connection, 2**20):
        pass


async def count_running(session):
    async with session.get("/server_info") as response:
        info = await response.json()
    return info["stats"]["running"]


async def beside_long_streams(session, server, reads):
    """Time short requests, and watch the server's memory, until some long streams have ended."""
    connections = [open_long_stream(server.url) for _ in range(READERS)]
    drains = []
    if reads:
        drains = [asyncio.create_task(drain(connection)) for connection in connections]

    rng = random.Random(0)
    before = mebibytes(server.process)
    growth = 0
    seconds = []
    while not seconds or await count_running(session):
        result = await short_request(session, rng)
        seconds.append(result.seconds)
        growth = max(growth, mebibytes(server.process) - before)

    for task in drains:
        task.cancel()
    await asyncio.gather(*drains, return_exceptions=True)
    for connection in connections:
        connection.close()
    print(
        f"Beside {READERS} streams that are {'read' if reads else 'not read'}: "
        f"a request takes {1000 * statistics.median(seconds):.0f} ms, "
        f"and the server grows by {growth:.0f} MiB"
    )


async def measure_capacity(session, rng):
    """How many requests a second the server answers with all its rows busy."""
    start = time.perf_counter()
    served = 0
    while time.perf_counter() < start + CAPACITY_SECONDS:
        await asyncio.gather(*(short_request(session, rng) for _ in range(ROWS)))
        served += ROWS
    return served / (time.perf_counter() - start)


async def send_at_rate(session, rng, rate):
    """Send so many requests a second, however slow the replies, and return the results."""
    start = time.perf_counter()
    tasks = []
    for i in range(int(rate * LOAD_SECONDS)):
        await asyncio.sleep(start + i / rate - time.perf_counter())
        tasks.append(asyncio.create_task(short_request(session, rng)))
    return await asyncio.gather(*tasks)


def percentile_95(results):
    """The seconds within which 95% of the requests that were served had their reply."""
    seconds = [result.seconds for result in results if result.status == 200]
    return statistics.quantiles(seconds, n=20)[-1]


async def overload(session):
    """Show whether the wait stays level, through a run's three thirds, at each load."""
    rng = random.Random(1)
    capacity = await measure_capacity(session, rng)
    for load in LOADS:
        results = await send_at_rate(session, rng, load * capacity)
        count = len(results)
        thirds = [results[i * count // 3 : (i + 1) * count // 3] for i in range(3)]
        waits = ", ".join(f"{percentile_95(third):.2f}" for third in thirds)
        statuses = dict(Counter(result.status for result in results))
        print(
            f"At {load} times {capacity:.0f} requests a second: {statuses}; "
            f"95% of those served within {waits} s in each third"
        )


async def main(server):
    connector = aiohttp.TCPConnector(limit=512)
    async with aiohttp.ClientSession(server.url, connector=connector) as session:
        await short_request(session, random.Random(2))  # to warm up
        await beside_long_streams(session, server, reads=False)
        await beside_long_streams(session, server, reads=True)
        await overload(session)


if __name__ == "__main__":
    flags = ["--max-running", ROWS, "--max-queue", QUEUE, "--kv-tokens", 2 * READERS * LONG]
    with local_server(*sys.argv[1:], *flags) as server:
        asyncio.run(main(server))
