"""Replays the routing policy over simulated replicas: python bench/routing.py [REPLICAS ...]

The policy and each replica's radix tree are the real ones. No model runs, and a request lasts a
random time, which is counted in the arrivals of other requests.
"""

import heapq
import random
import sys
import time
from array import array
from collections import Counter, namedtuple
from itertools import accumulate

import numpy as np

from radixlm_srt.replicas.policy import Policy
from radixlm_srt.replicas.routing_key import read_routing_key
from radixlm_srt.scheduler.radix_tree import RadixTree

# Each of these is for one replica.
POOL_TOKENS = 200_000
REQUESTS = 400
OPEN_REQUESTS = 32
DOCUMENTS = 24
CHATS = 32

LONGEST_CHAT = 16  # messages, after which it starts afresh
NO_SALT = ""
HEADING = "replicas  cache hits  round-robin  one pool  most requests  most open  microseconds"

# A prompt's tokens, and the body that the front would be sent for it.
Request = namedtuple("Request", ["tokens", "fields"])
# These sort by when they end.
OpenRequest = namedtuple("OpenRequest", ["ends_at", "number", "key", "replica"])


def workload(replicas, rng):
    """Yield requests: half questions on documents, 40% turns of chats, 10% that share nothing.

    Some documents are far more popular than others.
    """
    numbers = np.random.default_rng(rng.getrandbits(32))

    def text(least, most):
        tokens = numbers.integers(50_000, size=rng.randint(least, most), dtype=np.int32)
        return array("i", tokens.tobytes())

    systems = [text(200, 1000) for _ in range(4)]
    documents = [rng.choice(systems) + text(1000, 6000) for _ in range(DOCUMENTS * replicas)]
    popularity = list(accumulate(rank**-0.8 for rank in range(1, len(documents) + 1)))
    chats = [[] for _ in range(CHATS * replicas)]
    for _ in range(REQUESTS * replicas):
        kind = rng.random()
        if kind < 0.5:
            (document,) = rng.choices(documents, cum_weights=popularity)
            yield completion_request(document + text(20, 100))
        elif kind < 0.9:
            turns = rng.choice(chats)
            if 0 < len(turns) < LONGEST_CHAT:
                turns.append(text(100, 300))  # the last reply
            else:
                turns[:] = [rng.choice(systems)]
            turns.append(text(20, 200))
            yield chat_request(turns)
        else:
            yield completion_request(text(200, 2000))


def completion_request(tokens):
    return Request(tokens, {"prompt": tokens.tolist()})


def chat_request(turns):
    messages = []
    for turn in turns:
        letters = np.frombuffer(turn, np.uint8) % 26 + ord("a")  # four to a token
        messages.append({"role": "user", "content": letters.tobytes().decode()})
    return Request(sum(turns, array("i")), {"messages": messages})


class Pool:
    """One replica's cache, which counts its hits."""

    def __init__(self, size):
        self._tree = RadixTree()
        self._size = size
        self.cached = 0
        self.total = 0

    def run(self, tokens):
        node, known = self._tree.descend(self._tree.root, tokens, NO_SALT)
        rest = tokens[len(known) :]
        if rest:
            slots = rest[:]  # Any numbers will do.
            node = self._tree.append(node, rest, slots, NO_SALT)
        self._tree.unlock(node)
        self._tree.evict(max(self._tree.evictable - self._size, 0))
        self.cached += len(known)
        self.total += len(tokens)


def hit_rate(pools):
    return sum(pool.cached for pool in pools) / sum(pool.total for pool in pools)


class Router:
    """The policy, with the requests that it has open, and measures of how evenly it spread them."""

    def __init__(self, replicas, rng):
        self._replicas = replicas
        self._rng = rng
        self._policy = Policy()
        self._policy.set_replicas(range(replicas))
        self._open = []  # a heap
        self.seconds = 0.0  # of processor time, in the policy
        self.counts = Counter()  # of requests, by replica
        self.peaks = []  # samples of the highest load, over the mean

    def route(self, number, fields):
        """Return the index of a request's replica."""
        while self._open and self._open[0].ends_at <= number:
            ended = heapq.heappop(self._open)
            self._policy.finish(ended.key, ended.replica)

        start = time.process_time()
        key = read_routing_key(fields)
        replica = self._policy.route(key)
        self.seconds += time.process_time() - start

        lifetime = self._rng.expovariate(1) * OPEN_REQUESTS * self._replicas
        heapq.heappush(self._open, OpenRequest(number + lifetime, number, key, replica))
        self.counts[replica.name] += 1
        is_steady = number > 3 * OPEN_REQUESTS * self._replicas
        if is_steady and number % self._replicas == 0:
            highest = max(each.load for each in self._policy.replicas.values())
            self.peaks.append(highest * self._replicas / len(self._open))
        return replica.name


def replay(replicas):
    """Send one workload by the policy, in turn and to one large pool. Returns the table's line."""
    rng = random.Random(0)
    router = Router(replicas, rng)
    routed = [Pool(POOL_TOKENS) for _ in range(replicas)]
    in_turn = [Pool(POOL_TOKENS) for _ in range(replicas)]
    one_pool = Pool(POOL_TOKENS * replicas)
    for number, request in enumerate(workload(replicas, rng)):
        routed[router.route(number, request.fields)].run(request.tokens)
        in_turn[number % replicas].run(request.tokens)
        one_pool.run(request.tokens)

    most_requests = max(router.counts.values()) / REQUESTS
    most_open = sum(router.peaks) / len(router.peaks)
    microseconds = 1e6 * router.seconds / router.counts.total()
    return (
        f"{replicas:8}{hit_rate(routed):12.1%}{hit_rate(in_turn):13.1%}{hit_rate([one_pool]):10.1%}"
        f"{most_requests:15.2f}{most_open:11.2f}{microseconds:14.0f}"
    )


if __name__ == "__main__":
    print(HEADING)
    for count in map(int, sys.argv[1:] or (8, 32, 64, 128, 256)):
        print(replay(count), flush=True)
