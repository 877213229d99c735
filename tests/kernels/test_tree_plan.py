"""Tree attention's work lists: what they cover, what they share, and how even they are."""

from collections import Counter
from itertools import chain, pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import pytest

from radixlm_kernels.attention import work_list
from radixlm_kernels.attention.tree_plan import TreePlanner
from radixlm_kernels.attention.work_list import CREW_FIELDS, ITEM_FIELDS, QUERY_FIELDS, Tiling
from random_steps import Traffic, last_tokens, random_steps

H100 = Tiling(narrow=4, wide=16, keys=64, crews=33, wide_cost=0.8)  # for 32 heads on 8 KV heads


class Query(NamedTuple):
    token: int
    position: int
    partial: int


class Item(NamedTuple):
    row: int
    start: int
    end: int
    queries: list[Query]


class Crew(NamedTuple):
    narrow: list[Item]
    wide: list[Item]
    wide_turn: int


def read_crews(planner, plan):
    records = plan[: planner.partials_at].reshape(-1, CREW_FIELDS).tolist()
    crews = []
    for narrow_start, narrow_end, wide_start, wide_end, wide_turn in records:
        narrow = read_items(plan, narrow_start, narrow_end)
        wide = read_items(plan, wide_start, wide_end)
        crews.append(Crew(narrow, wide, wide_turn))
    return crews


def read_items(plan, section_start, section_end):
    records = plan[section_start:section_end].reshape(-1, ITEM_FIELDS).tolist()
    items = []
    for row, start, end, first, count in records:
        queries = plan[first : first + count * QUERY_FIELDS].reshape(-1, QUERY_FIELDS).tolist()
        items.append(Item(row, start, end, [Query(*query) for query in queries]))
    return items


def all_items(crews):
    return list(chain.from_iterable(crew.narrow + crew.wide for crew in crews))


def read_partials(planner, plan, tokens):
    """Each token's range of partials."""
    bounds = plan[planner.partials_at :][: tokens + 1].tolist()
    return [range(start, end) for start, end in pairwise(bounds)]


def share_keys(groups, rows, end):
    """Whether some group says that those rows have the same first ``end`` tokens."""
    return any(rows <= set(group.rows) and end <= group.end for group in groups)


def oldest(position, window):
    return max(position - window + 1, 0) if window else 0


def assert_tiles_fit(crews):
    for crew in crews:
        assert all(0 < len(item.queries) <= H100.narrow for item in crew.narrow)
        assert all(0 < len(item.queries) <= H100.wide for item in crew.wide)


def assert_laid_end_to_end(key_ranges, start, end):
    starts, ends = zip(*sorted(key_ranges), strict=True)
    assert (start, *ends) == (*starts, end)


@pytest.mark.parametrize(
    ("seed", "window"),
    [*((seed, 0) for seed in range(12)), (0, 400), (1, 700), (2, 1024), (3, 1500)],
)
@pytest.mark.parametrize("wide_cost", [None, 0.8, 1.5])
def test_a_plan_shows_each_token_each_of_its_keys_once(seed, window, wide_cost):
    traffic = Traffic(longest=3000, rows=40, step_tokens=600, steps=40)
    planner = TreePlanner(H100._replace(wide_cost=wide_cost), traffic.step_tokens, window)
    any_shared = False
    for step, spans, table in random_steps(traffic, seed):
        tokens = [(span.row, at) for span in step.spans for at in range(span.start, span.end)]
        plan = planner.plan(spans, step.groups, traffic.step_tokens)
        crews = read_crews(planner, plan)
        partials = read_partials(planner, plan, traffic.step_tokens)
        partial_count = partials[-1].stop
        assert len(plan) <= planner.most_ints
        assert partial_count <= planner.most_partials
        assert_tiles_fit(crews)

        seen = [[] for _ in tokens]  # for each token, ranges of keys
        written = Counter()
        valid_from = {span.row: oldest(span.start, window) for span in step.spans}
        for item in all_items(crews):
            first_read = max(item.start, min(oldest(q.position, window) for q in item.queries))
            assert first_read >= valid_from[item.row]
            assert table[item.row, item.start : item.end].all()
            for query in item.queries:
                own_row, position = tokens[query.token]
                assert query.position == position
                assert query.partial in partials[query.token]
                written[query.partial] += 1
                if item.row != own_row:
                    assert share_keys(step.groups, {item.row, own_row}, item.end)
                    any_shared = True
                start = max(item.start, oldest(position, window))
                end = min(item.end, position + 1)
                if start < end:
                    seen[query.token].append((start, end))

        assert written == Counter(range(partial_count))
        for (_, position), key_ranges in zip(tokens, seen, strict=True):
            assert_laid_end_to_end(key_ranges, oldest(position, window), position + 1)
    assert any_shared


def count_pieces(ends, groups, tokens_each=1, window=0):
    """How many pieces a step has of each (first key, end of keys, number of queries)."""
    pieces = TreePlanner(H100, 8192, window).pieces(last_tokens(ends, tokens_each), groups)
    fields = pieces.fields[[work_list.ITEM_START, work_list.ITEM_END, work_list.ITEM_COUNT]]
    return Counter(zip(*fields.tolist(), strict=True))


def test_nested_groups_are_each_read_once():
    groups = [
        (2000, -1, tuple(range(40))),
        (6000, 0, tuple(range(20))),
        (7000, 0, tuple(range(20, 38))),
        (9000, 1, (0, 1, 2)),
    ]
    own = {
        (9000, 9100, 1): 3,
        (6000, 9100, 1): 17,
        (7000, 9100, 1): 18,
        (2000, 9100, 1): 2,
        (0, 9100, 1): 1,
    }
    shared = {(0, 2000, 40): 1, (2000, 6000, 20): 1, (2000, 7000, 18): 1, (6000, 9000, 3): 1}
    assert count_pieces([9100] * 41, groups) == own | shared


def test_sharing_that_would_not_pay_is_left_out():
    everyone = tuple(range(64))
    assert count_pieces([500] * 64, [(10, -1, everyone)]) == {(0, 500, 1): 64}
    assert count_pieces([500] * 8, [(200, -1, everyone)]) == {(0, 500, 1): 8}
    # Its keys fall to the group below.
    wanted = {(0, 900, 32): 1, (900, 950, 1): 32, (0, 950, 1): 32}
    assert count_pieces([950] * 64, [(10, -1, everyone), (900, 0, everyone[:32])]) == wanted


def test_short_extensions_share_and_long_ones_fill_tiles_alone():
    ends = [5100] * 10
    groups = [(5000, -1, tuple(range(10)))]
    assert count_pieces(ends, groups, tokens_each=5) == {(0, 5000, 50): 1, (5000, 5100, 5): 10}
    assert count_pieces(ends, groups, tokens_each=64) == {(0, 5100, 64): 10}


def test_a_group_shares_what_its_members_windows_still_hold():
    ends = [8300] * 10 + [8100] * 20 + [9500] * 2
    groups = [(2000, -1, tuple(range(32))), (8000, 0, tuple(range(32)))]
    own = {(8000, 8300, 1): 10, (8000, 8100, 1): 20, (8500, 9500, 1): 2}
    assert count_pieces(ends, groups, window=1000) == own | {(7100, 8000, 30): 1}


@pytest.mark.parametrize("tokens_each", [1, 200])
def test_crews_get_equal_work_within_a_window(tokens_each):
    planner = TreePlanner(H100, 8192, window=1024)
    spans = last_tokens([100_000, *range(2000, 8000, 150)][:40], tokens_each)
    crews = read_crews(planner, planner.plan(spans, (), 40 * tokens_each))
    loads = [sum(item.end - item.start for item in crew.narrow + crew.wide) for crew in crews]
    tiles = 40 * ceil(tokens_each / H100.wide)
    assert max(loads) < 1.1 * tiles * (1024 + H100.wide) / H100.crews


def test_a_steady_plan_advances_within_a_window(monkeypatch):
    planner = TreePlanner(H100, 64, window=1024)
    ends = 8100 + np.arange(40)
    groups = [(8000, -1, tuple(range(40)))]
    first = all_items(read_crews(planner, planner.plan(last_tokens(ends), groups, 40)))
    monkeypatch.delattr(TreePlanner, "_lay_out")
    second = all_items(read_crews(planner, planner.plan(last_tokens(ends + 1), groups, 40)))
    assert sum(item.end for item in second) == sum(item.end for item in first) + 40


def test_crews_get_equal_work():
    planner = TreePlanner(H100, 64)
    ends = [100_000, *range(300, 6000, 150)]
    crews = read_crews(planner, planner.plan(last_tokens(ends), (), 64))
    loads = [sum(item.end - item.start for item in crew.narrow + crew.wide) for crew in crews]
    assert max(loads) < 1.06 * sum(ends) / H100.crews


@pytest.mark.parametrize("wide_cost", [0.8, 1.5])
@pytest.mark.parametrize(("rows", "shared", "own"), [(128, 2000, 350), (90, 8000, 160)])
def test_crews_with_less_shared_work_get_more_of_the_rest(wide_cost, rows, shared, own):
    planner = TreePlanner(H100._replace(wide_cost=wide_cost), rows)
    groups = [(shared, -1, tuple(range(rows)))]
    crews = read_crews(planner, planner.plan(last_tokens([shared + own] * rows), groups, rows))

    def cost(items):
        return sum(ceil((item.end - item.start) / H100.keys) + 2 for item in items)

    loads = [cost(crew.narrow) + wide_cost * cost(crew.wide) for crew in crews]
    assert max(loads) < 1.15 * np.mean(loads)
    assert any(not crew.wide for crew in crews)


def test_a_groups_tiles_read_the_same_keys_at_the_same_time():
    planner = TreePlanner(H100, 96)
    plan = planner.plan(last_tokens([8100] * 96), [(8000, -1, tuple(range(96)))], 96)
    together = Counter(
        (crew.wide_turn, item.start, item.end)
        for crew in read_crews(planner, plan)
        for item in crew.wide
    )
    assert list(together.values()) == [6] * 4


def test_a_steady_plan_is_advanced_and_now_and_then_made_anew(monkeypatch):
    planner = TreePlanner(H100, 64)
    rows = np.arange(40)
    groups = [(3000, -1, tuple(range(30)))]
    made_at = []
    lay_out = planner._lay_out

    def recording(*arguments):
        made_at.append(step)
        return lay_out(*arguments)

    monkeypatch.setattr(planner, "_lay_out", recording)
    for step in range(30):
        ends = 3000 + step + 7 * rows  # At first, one row ends where its group does.
        plan = planner.plan(last_tokens(ends), groups, 48)
        keys_seen = Counter()
        for item in all_items(read_crews(planner, plan)):
            for query in item.queries:
                assert query.position == ends[query.token] - 1
                keys_seen[query.token] += item.end - item.start
        assert [keys_seen[row] for row in rows] == ends.tolist()
    assert made_at == [0, 1, 10, 19, 28]


@pytest.mark.parametrize("change", ["groups", "request", "padding"])
def test_a_steady_plan_is_dropped_when_its_step_changes(change):
    planner = TreePlanner(H100, 64)
    ends = 3100 + np.arange(40)
    groups = [(3000, -1, tuple(range(30)))]
    padded_tokens = 48
    planner.plan(last_tokens(ends), groups, padded_tokens)

    ends += 1
    if change == "groups":
        groups = []
    elif change == "request":
        ends[35] += 500
    else:
        padded_tokens = 64
    step = (last_tokens(ends), groups, padded_tokens)
    assert planner.plan(*step).tolist() == TreePlanner(H100, 64).plan(*step).tolist()


def test_deeply_nested_groups_stay_inside_the_buffers():
    planner = TreePlanner(H100, 512)
    groups = [(300 * (depth + 1), depth - 1, tuple(range(512 - depth))) for depth in range(511)]
    plan = planner.plan(last_tokens([200_000] * 512), groups, 512)
    partial_count = read_partials(planner, plan, 512)[-1].stop
    assert 4096 < partial_count <= planner.most_partials
    assert len(plan) <= planner.most_ints
