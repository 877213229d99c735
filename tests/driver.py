"""Drives a `StepLoop` in the test's own process, and checks its accounts after every step."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from radixlm_srt.common.messages import Job


def job(job_id, prompt, max_tokens, **options):
    return Job(job_id, array("i", prompt).tobytes(), max_tokens, **options)


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached: int = 0
    forced: int = 0
    finish: str | None = None


class Driver:
    """After every step, checks that each slot has one owner. Each freed slot is handed to ``poison``."""

    def __init__(self, core, poison):
        self.core, self.scheduler = core, core.scheduler
        self.results = defaultdict(Result)
        give_back = self.scheduler.cache.give_back

        def poisoned(slots):
            poison(list(slots))
            give_back(slots)

        self.scheduler.cache.give_back = poisoned
        poison(list(self.scheduler.cache.free))

    def add(self, *jobs):
        for each in jobs:
            self.core.add(each, each.grammar)

    def step(self):
        for update in self.core.step():
            result = self.results[update.id]
            assert result.finish is None, "an update came after the terminal one"
            result.tokens += [update.token] * (update.token is not None)
            result.logprobs += [update.logprob] * (update.logprob is not None)
            result.prompt_logprobs += update.prompt_logprobs or []
            result.forced += update.forced
            result.cached, result.finish = update.cached_tokens, update.finish
        check_accounts(self.scheduler)
        check_groups(self.scheduler)

    def run(self, *jobs):
        for each in jobs:
            self.results.pop(each.id, None)
        self.add(*jobs)
        self.step()
        for _ in range(20_000):
            if not self.core.busy:
                assert self.scheduler.cache.available + self.scheduler.leases.tokens == self.scheduler.cache.size
                return [self.results[each.id] for each in jobs]
            self.step()
        raise AssertionError("the scheduler is stuck")


def check_accounts(scheduler):
    cache = scheduler.cache
    holders = [*scheduler.running, *scheduler.leaving]
    assert len(holders) + len(scheduler.waiting) == len(scheduler.requests)
    assert sorted([r.row for r in holders] + scheduler.free_rows) == list(range(scheduler.limits.max_running))
    slots, locks = list(cache.free), defaultdict(int)
    for request in holders:
        slots += request.duplicates + request.slots[request.shared :]
        node, path = request.node, array("i")
        while node.parent:
            locks[node] += 1
            node, path = node.parent, node.tokens + path
        assert path == request.tokens[: request.shared]
    leases, leased = defaultdict(int), 0
    for node in (node for lease in scheduler.leases.deadlines for end in lease.nodes for node in end.path()):
        leases[node] += 1
    nodes, evictable = list(cache.tree.root.children.values()), 0
    for node in nodes:
        assert len(node.tokens) == len(node.slots) > 0
        assert (node.locks, node.leases) == (locks[node] + leases[node], leases[node])
        leased += len(node.slots) if node.leases else 0
        slots += node.slots
        evictable += 0 if node.locks else len(node.slots)
        nodes += node.children.values()
    assert evictable == cache.tree.evictable
    assert leased == scheduler.leases.tokens <= cache.size / 2
    assert sorted(slots) == list(range(1, cache.size + 1))


def check_groups(scheduler):
    """The groups, which are kept up to date row by row, are those that a fresh look at the tree gives."""
    readers, wanted = defaultdict(set), defaultdict(int)
    for request in scheduler.running:
        for node in request.node.path():
            readers[node].add(request.row)
    for node, rows in readers.items():
        assert node.readers == rows and node.end == sum(len(each.tokens) for each in node.path())
        if len(rows) > 1:
            wanted[frozenset(rows)] = max(wanted[frozenset(rows)], node.end)
    groups = scheduler.sharing.groups()
    assert len(groups) == len(wanted) and {frozenset(group.rows): group.end for group in groups} == wanted
    for i, group in enumerate(groups):
        holders = [at for at, other in enumerate(groups) if set(other.rows) > set(group.rows)]
        assert group.parent == max(holders, default=-1) < i
