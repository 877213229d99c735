"""Each attention against a float64 one that shares nothing, on steps that the real scheduler plans."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from driver import job
from radixlm_kernels.attention import tree_plan
from radixlm_kernels.attention.interface import PLAIN, Heads, Spans, Variant
from radixlm_kernels.attention.plain import TorchAttention
from radixlm_kernels.attention.tree_plan import Tiling, TreePlanner
from radixlm_srt.common.messages import Limits
from radixlm_srt.scheduler.scheduler import Scheduler
from radixlm_srt.scheduler.step import StepResult
from tensors import DEVICE, DTYPES, assert_close, ints, randn, seeded  # noqa: F401

H100 = Tiling(4, 16, 64, 33)  # for 32 query heads on 8 KV heads


def random_steps(seed, longest, rows, step_tokens, count):
    """Requests that branch off one another arrive and end. Yields each step, with the rows' table of slots."""
    rng, table = random.Random(seed), np.zeros((rows + 1, longest + 8), np.int32)
    scheduler = Scheduler(
        Limits(rows * longest, longest + 8, rows, step_tokens, 2**16), prefix_cache=True, lease_seconds=0
    )
    prompts = [[]]
    while count:
        for _ in range(rng.choice([0, 0, 1, rows // 2]) if scheduler.requests else 3):
            base = rng.choice(prompts[-6:])
            base = base[: rng.choice([len(base), len(base), rng.randint(0, len(base))])][: longest - 1]
            own = rng.choice([int(not base), 1, 3, 20, longest // 3])
            prompts.append((base + [rng.randrange(1000) for _ in range(own)])[:longest])
            scheduler.add(job(len(prompts), prompts[-1], rng.randint(1, 8)))
        step, count = scheduler.plan(), count - 1
        for new in step.new_rows:
            table[new.row] = 0
            table[new.row, : len(new.cached_slots)] = new.cached_slots
        for span in step.spans:
            table[span.row, span.start : span.end] = span.slots
        yield (
            step,
            Spans(*np.array([(span.row, span.start, span.end) for span in step.spans], np.int32).T.copy()),
            table,
        )
        scheduler.commit(step, StepResult({span.job.id: 7 for span in step.spans if span.samples}, {}, {}))


def random_pool(step, table, heads, dtype, slots):
    """Equal prefixes have equal KV, as in a model. The slots that the step does not read hold NaN."""
    source = np.arange(slots)
    present = {span.row for span in step.spans}
    for end, _, rows in step.groups:
        if rows := [row for row in rows if row in present]:
            source[table[rows, :end]] = source[table[rows[0], :end]]
    read = np.concatenate([table[span.row, : span.end] for span in step.spans])
    pool = torch.full((2, slots, heads.kv, heads.size), torch.nan, dtype=dtype, device=DEVICE)
    pool[:, read] = randn(2, slots, heads.kv, heads.size, dtype=dtype)[:, source[read]]
    return pool


def plain_attention(batch, table, q, pool, variant=PLAIN):
    outputs, pool = [], pool.float()
    for queries, row, start, end in zip(q.double().split((batch.ends - batch.starts).tolist()), *batch, strict=True):
        keys, values = pool[:, table[row, :end]].double().repeat_interleave(q.shape[1] // pool.shape[2], 2)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / q.shape[2] ** 0.5
        scores = variant.softcap * torch.tanh(scores / variant.softcap) if variant.softcap else scores
        back = torch.arange(start, end, device=DEVICE)[:, None] - torch.arange(end, device=DEVICE)
        hidden = (back < 0) | (back >= (variant.window or end))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values))
    return torch.cat(outputs)


def check(make, heads, dtype, longest, rows, step_tokens, count, graph=False, variant=PLAIN, kv_dtype=None):
    """With ``graph``, one capture serves every step."""
    table, slots = ints([[0] * (longest + 8)] * (rows + 1)), rows * longest + 1
    attention, pool = make(table), randn(2, slots, heads.kv, heads.size, dtype=kv_dtype or dtype)
    q, out = randn(2, step_tokens, heads.query, heads.size, dtype=dtype)
    if graph:
        attention(q, *pool, out)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            attention(q, *pool, out)
    for step, batch, host_table in random_steps(heads.size + heads.query, longest, rows, step_tokens, count):
        tokens = int((batch.ends - batch.starts).sum())
        table.copy_(torch.from_numpy(host_table))
        pool.copy_(random_pool(step, host_table, heads, dtype, slots))
        out.fill_(torch.nan)
        attention.plan(batch, step.groups, len(q) if graph else tokens)
        captured.replay() if graph else attention(q[:tokens], *pool, out[:tokens], variant)
        assert_close(out[:tokens], plain_attention(batch, table, q[:tokens], pool, variant))
        assert not graph or not out[tokens:].any()


@pytest.fixture
def eager_to_share(monkeypatch):
    for name in ("PART_COST", "TILE_COST", "WIDE_START_COST"):
        monkeypatch.setattr(tree_plan, name, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [Heads(6, 2, 32), Heads(5, 1, 64), Heads(7, 1, 96), Heads(16, 1, 128)])
def test_torch_attention(heads, dtype):
    check(lambda table: TorchAttention(dtype, table, share=True), heads, dtype, 400, 10, 400, 10)


@pytest.mark.parametrize("share", [True, False])
def test_torch_attention_gathers_a_shared_prefix_once_and_keeps_a_nan_to_its_row(share):
    table = ints([[*range(1000), *range(1000 + 10 * row, 1010 + 10 * row)] for row in range(16)])
    batch = Spans(*np.array([range(16), [1009] * 16, [1010] * 16], np.int32))
    (q, out), pool = randn(2, 16, 4, 16), randn(2, 1160, 2, 16)
    attention = TorchAttention(torch.float32, table, share)
    attention.plan(batch, (), 16)
    assert [len(work.slots) for work in attention.work] == ([1160] if share else [1010] * 16)
    pool[1, 1005] = torch.nan
    attention(q, *pool, out)
    assert out[0].isnan().all()
    assert_close(out[1:], plain_attention(batch, table, q, pool)[1:])


def small_tree_attention(heads, table, kv_dtype=None):
    group = heads.query // heads.kv
    planner = TreePlanner(Tiling(max(8 // group, 1), 32 // group, 32 if kv_dtype else 16, 5), 64)
    return pytest.importorskip("radixlm_kernels.attention.tree").TreeAttention(heads, planner, table)


@pytest.mark.parametrize("heads", [Heads(4, 2, 16), Heads(3, 1, 24)])
def test_tree_attention_in_small_tiles(heads, eager_to_share):
    check(lambda table: small_tree_attention(heads, table), heads, torch.float32, 60, 8, 24, 9)


def test_tree_attention_keeps_a_nan_to_its_row(eager_to_share):
    table = ints([[*range(100), *range(100 + 3 * row, 103 + 3 * row)] for row in range(6)])
    batch = Spans(*np.array([range(6), [102] * 6, [103] * 6], np.int32))
    (q, out), pool = randn(2, 6, 2, 16), randn(2, 118, 1, 16)
    pool[0, 101], pool[1, 104], q[2] = torch.nan, torch.nan, torch.nan
    attention = small_tree_attention(Heads(2, 1, 16), table)
    attention.plan(batch, [(100, -1, tuple(range(6)))], 6)
    attention(q, *pool, out)
    assert out[:3].isnan().all()
    assert_close(out[3:], plain_attention(batch, table, q, pool)[3:])


SHAPES = [(Heads(32, 8, 128), torch.bfloat16), (Heads(9, 3, 64), torch.bfloat16), (Heads(14, 2, 128), torch.float16)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dtype"),
    [*SHAPES, *((Heads(*shape), torch.bfloat16) for shape in ((4, 4, 96), (8, 4, 256), (32, 1, 64)))],
)
def test_one_graph_serves_groups_that_form_shrink_and_dissolve(heads, dtype):
    from radixlm_kernels.attention.gpu import GpuAttention

    check(lambda table: GpuAttention(heads, dtype, table, 512).for_graph(512), heads, dtype, 2000, 48, 512, 40, True)


@pytest.mark.gpu
@pytest.mark.parametrize("plain", [False, True], ids=["tree", "plain"])
@pytest.mark.parametrize(("heads", "dtype"), SHAPES[:2])
def test_eager_steps_beside_flashinfer(heads, dtype, plain):
    from radixlm_kernels.attention.gpu import GpuAttention

    def make(table):
        attention = GpuAttention(heads, dtype, table, 3000)
        attention.use_flashinfer(decode=plain)
        return attention.eager

    check(make, heads, dtype, 7000, 12, 3000, 20)


def read_plan(planner, plan, tokens):
    """The lanes' narrow items, then their wide ones, as (row, start, end, queries); and each token's parts."""
    lanes = plan[: planner.parts_at].reshape(-1, 5)
    lanes = [*lanes[:, :2], *lanes[:, 2:4]]
    items = [[plan[at : at + 5].tolist() for at in range(*lane, 5)] for lane in lanes]
    items = [[(*item[:3], plan[item[3] :][: 3 * item[4]].reshape(-1, 3).tolist()) for item in lane] for lane in items]
    return items, list(pairwise(plan[planner.parts_at :][: tokens + 1].tolist()))


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_shows_each_token_each_of_its_keys_once(seed):
    planner, shared = TreePlanner(H100, 600), 0
    for step, batch, table in random_steps(seed, 3000, 40, 600, 40):
        tokens = [(span.row, at) for span in step.spans for at in range(span.start, span.end)]
        plan = planner.plan(batch, step.groups, 600)
        lanes, bounds = read_plan(planner, plan, 600)
        assert len(plan) <= planner.most_ints and bounds[-1][1] <= planner.most_parts
        seen, parts = [[] for _ in tokens], Counter()
        for lane, items in enumerate(lanes):
            for row, start, end, queries in items:
                assert (
                    0 < len(queries) <= (H100.wide if lane >= H100.lanes else H100.narrow)
                    and table[row, start:end].all()
                )
                for token, position, part in queries:
                    own_row, parts[part] = tokens[token][0], parts[part] + 1
                    assert position == tokens[token][1] and bounds[token][0] <= part < bounds[token][1]
                    assert row == own_row or any({row, own_row} <= {*g.rows} and end <= g.end for g in step.groups)
                    seen[token] += [(start, min(end, position + 1))] * (start <= position)
                    shared += row != own_row
        assert parts == Counter(range(bounds[-1][1]))
        for (_, position), pieces in zip(tokens, seen, strict=True):
            starts, ends = zip(*sorted(pieces), strict=True)
            assert (0, *ends) == (*starts, position + 1)
    assert shared


def decode_pieces(ends, groups, tokens_each=1):
    ends = np.array(ends, np.int32)
    pieces, _ = TreePlanner(H100, 8192).pieces(
        Spans(np.arange(len(ends), dtype=np.int32), ends - tokens_each, ends), groups
    )
    return Counter(zip(*pieces[[tree_plan.START, tree_plan.END, tree_plan.COUNT]].tolist(), strict=True))


def test_nested_groups_are_each_read_once():
    groups = [(2000, -1, (*range(40),)), (6000, 0, (*range(20),)), (7000, 0, (*range(20, 38),)), (9000, 1, (0, 1, 2))]
    own = {(9000, 9100, 1): 3, (6000, 9100, 1): 17, (7000, 9100, 1): 18, (2000, 9100, 1): 2, (0, 9100, 1): 1}
    shared = {(0, 2000, 40): 1, (2000, 6000, 20): 1, (2000, 7000, 18): 1, (6000, 9000, 3): 1}
    assert decode_pieces([9100] * 41, groups) == own | shared


def test_sharing_that_would_not_pay_is_left_out():
    everyone = (*range(64),)
    assert decode_pieces([500] * 64, [(10, -1, everyone)]) == {(0, 500, 1): 64}
    assert decode_pieces([500] * 8, [(200, -1, everyone)]) == {(0, 500, 1): 8}
    # Its keys fall to the group below.
    wanted = {(0, 900, 32): 1, (900, 950, 1): 32, (0, 950, 1): 32}
    assert decode_pieces([950] * 64, [(10, -1, everyone), (900, 0, everyone[:32])]) == wanted


def test_short_extensions_share_and_long_ones_fill_tiles_alone():
    groups = [(5000, -1, (*range(10),))]
    assert decode_pieces([5100] * 10, groups, tokens_each=5) == {(0, 5000, 50): 1, (5000, 5100, 5): 10}
    assert decode_pieces([5100] * 10, groups, tokens_each=64) == {(0, 5100, 64): 10}


def test_lanes_get_equal_work():
    planner, ends = TreePlanner(H100, 64), np.array([100_000, *range(300, 6000, 150)], np.int32)
    lanes, _ = read_plan(planner, planner.plan(Spans(np.arange(len(ends), dtype=np.int32), ends - 1, ends), (), 64), 64)
    assert max(sum(end - start for _, start, end, _ in lane) for lane in lanes) < 1.06 * ends.sum() / H100.lanes


def test_a_groups_tiles_read_the_same_keys_at_the_same_time():
    planner, ends = TreePlanner(H100, 96), np.full(96, 8100, np.int32)
    plan = planner.plan(Spans(np.arange(96, dtype=np.int32), ends - 1, ends), [(8000, -1, (*range(96),))], 96)
    turns, wide = plan[4 : planner.parts_at : 5], read_plan(planner, plan, 96)[0][H100.lanes :]
    together = Counter((turn, start, end) for turn, lane in zip(turns, wide, strict=True) for _, start, end, _ in lane)
    assert list(together.values()) == [6] * 5


def test_a_steady_plan_is_advanced_and_now_and_then_made_anew(monkeypatch):
    planner, rows = TreePlanner(H100, 64), np.arange(40, dtype=np.int32)
    groups, made, lay_out = [(3000, -1, (*range(30),))], [], planner._lay_out
    monkeypatch.setattr(planner, "_lay_out", lambda *given: (made.append(step), lay_out(*given))[1])
    for step in range(70):
        ends = 3000 + step + 7 * rows  # At first, one row ends where its group does.
        lanes, _ = read_plan(planner, planner.plan(Spans(rows, ends - 1, ends), groups, 48), 48)
        seen = Counter()
        for _, start, end, queries in (item for lane in lanes for item in lane):
            assert all(position == ends[token] - 1 for token, position, _ in queries)
            seen.update({token: end - start for token, _, _ in queries})
        assert [seen[row] for row in rows] == ends.tolist()
    assert made == [0, 1, 34, 67]


@pytest.mark.parametrize("change", ["groups", "request", "padding"])
def test_a_steady_plan_is_dropped_when_its_step_changes(change):
    planner, rows = TreePlanner(H100, 64), np.arange(40, dtype=np.int32)
    ends, groups = 3100 + rows, [(3000, -1, (*range(30),))]
    planner.plan(Spans(rows, ends - 1, ends), groups, 48)
    ends = ends + 1 + 500 * (rows == 35) * (change == "request")
    step = Spans(rows, ends - 1, ends), [] if change == "groups" else groups, 64 if change == "padding" else 48
    assert planner.plan(*step).tolist() == TreePlanner(H100, 64).plan(*step).tolist()


def test_deeply_nested_groups_stay_inside_the_buffers():
    planner, rows, ends = TreePlanner(H100, 512), np.arange(512, dtype=np.int32), np.full(512, 200_000, np.int32)
    groups = [(300 * (depth + 1), depth - 1, (*range(512 - depth),)) for depth in range(511)]
    plan = planner.plan(Spans(rows, ends - 1, ends), groups, 512)
    assert 4096 < plan[planner.parts_at + 512] <= planner.most_parts and len(plan) <= planner.most_ints


def test_spans_are_split_between_two_kernels(eager_to_share):
    from radixlm_kernels.attention.gpu import SplitAttention

    def make(table):
        short, long = (TorchAttention(torch.float32, table, share) for share in (True, False))
        return SplitAttention(short, long, 10, most_keys=300)

    check(make, Heads(4, 2, 16), torch.float32, 200, 8, 150, 20)


VARIANTS = [Variant(window=9), Variant(softcap=1.5), Variant(20, 0.7)]


@pytest.mark.parametrize(("variant", "kv_dtype"), [*((each, None) for each in VARIANTS), (PLAIN, torch.float8_e4m3fn)])
def test_windows_soft_caps_and_fp8_keys(variant, kv_dtype, eager_to_share):
    heads, kind = Heads(2, 1, 16), {"variant": variant, "kv_dtype": kv_dtype}
    check(lambda table: TorchAttention(torch.float32, table, True), heads, torch.float32, 400, 8, 300, 8, **kind)
    check(lambda table: small_tree_attention(heads, table, kv_dtype), heads, torch.float32, 60, 8, 24, 8, **kind)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "fp8"), [(Variant(300, 2.0), False), (PLAIN, True)])
def test_windows_soft_caps_and_fp8_keys_on_a_gpu(variant, fp8):
    from radixlm_kernels.attention.gpu import GpuAttention

    def make(table):
        attention = GpuAttention(*SHAPES[0], table, 600, fp8)
        if fp8:
            attention.use_flashinfer(decode=False)
        return attention.eager

    check(make, *SHAPES[0], 2000, 48, 600, 30, variant=variant, kv_dtype=torch.float8_e4m3fn if fp8 else None)
