"""Replays the routing policy over simulated replicas: python bench/routing.py [REPLICAS ...]

The policy and each replica's radix tree are the real ones. No model runs, and a request lasts a random time.
"""

import heapq
import random
import sys
import time
from array import array
from collections import Counter
from itertools import accumulate

import numpy as np

from radixlm_srt.replicas.policy import Policy
from radixlm_srt.replicas.prompts import read_prompt
from radixlm_srt.scheduler.radix_tree import RadixTree

# For each replica.
POOL_TOKENS, REQUESTS, OPEN_REQUESTS, DOCUMENTS, CHATS = 200_000, 400, 32, 24, 32


def workload(replicas, rng):
    """Half questions on documents, some far more popular than others; 40% chat turns; 10% that share nothing."""
    numbers = np.random.default_rng(rng.getrandbits(32))

    def text(least, most):
        return array("i", numbers.integers(50_000, size=rng.randint(least, most), dtype=np.int32).tobytes())

    systems = [text(200, 1000) for _ in range(4)]
    documents = [rng.choice(systems) + text(1000, 6000) for _ in range(DOCUMENTS * replicas)]
    popularity = list(accumulate(rank**-0.8 for rank in range(1, len(documents) + 1)))
    chats = [[] for _ in range(CHATS * replicas)]
    for _ in range(REQUESTS * replicas):
        if (kind := rng.random()) < 0.5:
            yield {"prompt": rng.choices(documents, cum_weights=popularity)[0] + text(20, 100)}
        elif kind < 0.9:
            turns = rng.choice(chats)
            turns[:] = [*turns, text(100, 300)] if 0 < len(turns) < 16 else [rng.choice(systems)]
            turns.append(text(20, 200))
            yield {"prompt": sum(turns, array("i")), "turns": turns}
        else:
            yield {"prompt": text(200, 2000)}


def as_sent(request):
    if "turns" not in request:
        return {"prompt": request["prompt"].tolist()}
    # Four characters to a token.
    contents = [(np.frombuffer(turn, np.uint8) % 26 + 97).tobytes().decode() for turn in request["turns"]]
    return {"messages": [{"role": "user", "content": content} for content in contents]}


class Pool:
    def __init__(self, size):
        self._tree, self._size, self.cached, self.total = RadixTree(), size, 0, 0

    def run(self, tokens):
        node, known = self._tree.descend(self._tree.root, tokens, "")
        if rest := tokens[len(known) :]:
            node = self._tree.append(node, rest, rest[:], "")
        self._tree.unlock(node)
        self._tree.evict(max(self._tree.evictable - self._size, 0))
        self.cached, self.total = self.cached + len(known), self.total + len(tokens)


def replay(replicas):
    rng, policy, ending, seconds, peaks = random.Random(0), Policy(), [], 0.0, []
    policy.set_replicas(range(replicas))
    routed, in_turn = ([Pool(POOL_TOKENS) for _ in range(replicas)] for _ in range(2))
    one, counts = Pool(POOL_TOKENS * replicas), Counter()
    for i, request in enumerate(workload(replicas, rng)):
        while ending and ending[0][0] <= i:
            policy.finish(*heapq.heappop(ending)[2:])
        fields, start = as_sent(request), time.process_time()
        replica = policy.route(prompt := read_prompt(fields))
        seconds += time.process_time() - start
        heapq.heappush(ending, (i + rng.expovariate(1) * OPEN_REQUESTS * replicas, i, prompt, replica))
        counts[replica.name] += 1
        if i % replicas == 0 and i > 3 * OPEN_REQUESTS * replicas:
            peaks.append(max(each.load for each in policy.replicas.values()) * replicas / len(ending))
        for pool in (routed[replica.name], in_turn[i % replicas], one):
            pool.run(request["prompt"])
    hits = [sum(p.cached for p in pools) / sum(p.total for p in pools) for pools in (routed, in_turn, [one])]
    return *hits, max(counts.values()) / REQUESTS, sum(peaks) / len(peaks), 1e6 * seconds / counts.total()


if __name__ == "__main__":
    print("replicas  cache hits  round-robin  one pool  most requests  most open  microseconds")
    for count in map(int, sys.argv[1:] or (8, 32, 64, 128, 256)):
        print("{:8}{:12.1%}{:13.1%}{:10.1%}{:15.2f}{:11.2f}{:14.0f}".format(count, *replay(count)), flush=True)
