"""Drives a `StepLoop` in the test's own process, and checks its accounts after every step."""

import json
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from radixlm_srt.common.messages import Job
from radixlm_srt.scheduler.host_cache import Fill

MOST_STEPS = 20_000  # of one run


def job(job_id, prompt, max_tokens, **options):
    return Job(job_id, array("i", prompt).tobytes(), max_tokens, **options)


def lark(rules):
    """A job's grammar, from rules in Lark's syntax."""
    return json.dumps({"grammars": [{"lark_grammar": rules}]})


@dataclass
class Result:
    """The sum of one job's updates."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached: int = 0
    forced: int = 0
    finish: str | None = None

    def add(self, update):
        assert self.finish is None, "an update came after the terminal one"
        if update.token is not None:
            self.tokens.append(update.token)
        if update.logprob is not None:
            self.logprobs.append(update.logprob)
        if update.prompt_logprobs:
            self.prompt_logprobs += update.prompt_logprobs
        if update.forced:
            self.forced += 1
        self.cached = update.cached_tokens
        self.finish = update.finish


class Driver:
    """Steps the loop and gathers its results. Each freed slot is handed to ``poison``."""

    def __init__(self, core, poison):
        self.core = core
        self.scheduler = core.scheduler
        self.results = defaultdict(Result)
        cache = self.scheduler.cache
        give_back = cache.give_back

        def poison_and_give_back(slots):
            poison(list(slots))
            give_back(slots)

        cache.give_back = poison_and_give_back
        poison(list(cache.free))
        if cache.windows:
            poison_windows(cache.windows, poison)
        if cache.states:
            poison_states(cache.states, poison)

    def add(self, *jobs):
        for each in jobs:
            self.core.add(each, each.grammar)

    def step(self):
        for update in self.core.step():
            self.results[update.id].add(update)
        check_requests(self.scheduler)
        check_slots(self.scheduler)
        check_windows(self.scheduler)
        check_states(self.scheduler)
        check_locks(self.scheduler)
        check_groups(self.scheduler)
        check_host(self.scheduler)
        check_images(self.scheduler)

    def run(self, *jobs):
        """Add the jobs, step until every request has ended, and return these jobs' results."""
        for each in jobs:
            self.results.pop(each.id, None)
        self.add(*jobs)
        self.step()
        for _ in range(MOST_STEPS):
            if not self.core.busy:
                cache = self.scheduler.cache
                assert cache.available + self.scheduler.leases.tokens == cache.size
                return [self.results[each.id] for each in jobs]
            self.step()
        raise AssertionError("the scheduler is stuck")


def poison_windows(windows, poison):
    give_back = windows.give_back

    def poison_and_give_back(slots):
        poison(slots.tolist(), pool="windows")
        give_back(slots)

    windows.give_back = poison_and_give_back
    poison(list(windows.free), pool="windows")


def poison_states(states, poison):
    give_back = states.give_back

    def poison_and_give_back(slot):
        poison([slot], pool="states")
        give_back(slot)

    states.give_back = poison_and_give_back
    poison(list(states.free), pool="states")


def row_holders(scheduler):
    return [*scheduler.roster.running, *scheduler.roster.leaving]


def loads(scheduler):
    return scheduler.host.loads.under_way if scheduler.host else ()


def all_nodes(tree):
    """Every node but the root."""
    nodes = list(tree.root.children.values())
    for node in nodes:
        nodes += node.children.values()
    return nodes


def check_requests(scheduler):
    """Each request is in one place, each row has one owner, and a request's path spells it."""
    roster = scheduler.roster
    holders = row_holders(scheduler)
    assert len(holders) + len(roster.waiting) + len(roster.parked) == len(scheduler.requests)
    rows = [request.row.index for request in holders] + roster.free_rows
    assert sorted(rows) == list(range(scheduler.limits.max_running))
    for request in holders:
        spelled = array("i")
        for node in request.kv.node.path():
            spelled = node.tokens + spelled
        assert spelled == request.tokens.known[: request.kv.shared]


def check_slots(scheduler):
    """Each slot has one owner: the free list, a request, a load or a node."""
    cache = scheduler.cache
    slots = list(cache.free)
    for request in row_holders(scheduler):
        kv = request.kv
        slots += kv.duplicates + kv.slots[kv.shared :]
    for load in loads(scheduler):
        slots += load.copy.main.device.tolist()
    for node in all_nodes(cache.tree):
        assert len(node.tokens) == len(node.slots) > 0
        slots += node.slots
    assert sorted(slots) == list(range(1, cache.size + 1))


def check_windows(scheduler):
    """Each window slot is free, or else held by requests or tied to one of the tree's slots."""
    windows = scheduler.cache.windows
    if not windows:
        return
    holders = Counter()
    for request in row_holders(scheduler):
        kv = request.kv
        holders.update(kv.window_slots)
        assert kv.window_start + len(kv.window_slots) == len(kv.slots)
    for load in loads(scheduler):
        holders.update(load.copy.extras.device.tolist())
    tied = {}
    for node in all_nodes(scheduler.cache.tree):
        tied |= {windows.window_of[slot]: slot for slot in node.slots if windows.window_of[slot]}

    assert len(tied) == sum(windows.window_of != 0) == sum(windows.main_of != 0)
    assert all(windows.main_of[slot] == main for slot, main in tied.items())
    in_use = holders.keys() | tied.keys()
    assert all(windows.holders[slot] == holders[slot] for slot in in_use)
    assert sorted([*windows.free, *in_use]) == list(range(1, windows.size + 1))
    assert windows.available == windows.size - len(holders)


def check_states(scheduler):
    """Each state is free, or else held by requests or the step, or tied to a slot of the tree."""
    states = scheduler.cache.states
    if not states:
        return
    holders = Counter(states.in_step)
    for request in row_holders(scheduler):
        holders.update({request.kv.state, request.kv.own_state} - {0})
    for load in loads(scheduler):
        holders.update(load.copy.extras.device.tolist())
    tied = {}
    for node in all_nodes(scheduler.cache.tree):
        tied |= {states.state_of[slot]: slot for slot in node.slots if states.state_of[slot]}

    assert tied == states.main_of
    assert len(tied) == sum(states.state_of != 0)
    assert states.holders == [holders[slot] for slot in range(states.size + 1)]
    assert sorted([*states.free, *holders.keys() | tied.keys()]) == list(range(1, states.size + 1))
    assert states.available == states.size - len(holders)


def check_locks(scheduler):
    """The nodes' locks, and the totals that follow from them, are those of a fresh count."""
    request_locks = Counter()
    for request in row_holders(scheduler):
        request_locks.update(request.kv.node.path())
    for load in loads(scheduler):
        request_locks.update(load.node.path())
    check_tree(scheduler.cache, request_locks, scheduler.leases)


def check_tree(cache, request_locks, leases):
    lease_locks = Counter()
    for lease in leases.deadlines:
        for end in lease.nodes:
            lease_locks.update(end.path())

    nodes = all_nodes(cache.tree)
    for node in nodes:
        assert node.leases == lease_locks[node]
        assert node.locks == request_locks[node] + lease_locks[node]
    evictable = sum(len(node.slots) for node in nodes if not node.locks)
    assert evictable == cache.tree.evictable
    leased = sum(len(node.slots) for node in nodes if node.leases)
    assert leased == leases.tokens <= cache.size / 2


def check_host(scheduler):
    """Each of the host's slots and extras is free or in its tree, and only copies have locks."""
    host = scheduler.host
    if not host:
        return
    cache = host.cache
    in_tree = [slot for node in all_nodes(cache.tree) for slot in node.slots]
    assert sorted([*cache.free, *in_tree]) == list(range(1, cache.size + 1))
    assert not cache.fill[list(cache.free)].any()

    locks = Counter()
    arriving = []
    copied_extras = Counter()
    for store in (*host.stores.under_way, host.stores.gathering):
        for node in store.locked:
            locks.update(node.path())
        arriving += [slot for reads in store.main for slot in reads.moves.host]
        copied_extras.update(slot for reads in store.extras for slot in reads.moves.host)
    for load in loads(scheduler):
        locks.update(load.host_node.path())
        copied_extras.update(load.copy.extras.host)
    check_tree(cache, locks, host.leases)
    assert sorted(arriving) == (cache.fill == Fill.ARRIVING).nonzero()[0].tolist()

    extras = cache.extras
    tied = {extras.extra_of[slot]: slot for slot in in_tree if extras.extra_of[slot]}
    assert len(tied) == (extras.extra_of != 0).sum() == (extras.main_of != 0).sum()
    assert all(extras.main_of[slot] == main for slot, main in tied.items())
    assert sorted([*extras.free, *tied]) == list(range(1, extras.size + 1))
    assert extras.copies.tolist() == [copied_extras[slot] for slot in range(extras.size + 1)]


def check_images(scheduler):
    """The pool's images fit it, and each is held by the requests that have been given it."""
    pool = scheduler.images
    if not pool:
        return
    holders = Counter()
    for request, needed in pool.needs.items():
        if request not in pool.queued:
            holders.update(needed.keys())
    assert holders == Counter({digest: entry.holders for digest, entry in pool.entries.items()})
    assert 0 <= pool.free == pool.size - sum(entry.tokens for entry in pool.entries.values())


def check_groups(scheduler):
    """The groups, which are kept up to date row by row, are those of a fresh look at the tree."""
    readers = defaultdict(set)
    for request in scheduler.roster.running:
        for node in request.kv.node.path():
            readers[node].add(request.row.index)

    shared_lengths = defaultdict(int)  # by set of rows
    for node, rows in readers.items():
        assert node.readers == rows
        assert node.end == sum(len(each.tokens) for each in node.path())
        if len(rows) > 1:
            key = frozenset(rows)
            shared_lengths[key] = max(shared_lengths[key], node.end)

    groups = scheduler.sharing.groups()
    assert len(groups) == len(shared_lengths)
    assert {frozenset(group.rows): group.end for group in groups} == shared_lengths
    for index, group in enumerate(groups):
        larger = [at for at, other in enumerate(groups) if set(other.rows) > set(group.rows)]
        assert group.parent == max(larger, default=-1) < index
