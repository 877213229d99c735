"""Each attention against a float64 one that shares nothing, on the real scheduler's steps."""

from functools import partial

import numpy as np
import pytest
import torch
from small_attention import small_prompt_attention, small_tree_attention

from radixlm_kernels.attention import tree_pieces
from radixlm_kernels.attention.gpu import FlashInferBuild, GpuAttention, SplitAttention
from radixlm_kernels.attention.interface import PLAIN, Heads, Variant
from radixlm_kernels.attention.plain import TorchAttention
from radixlm_kernels.attention.prompt import PromptAttention
from radixlm_kernels.attention.tiles import prompt_tiles
from random_steps import Traffic, last_tokens, random_steps
from tensors import DEVICE, DTYPES, assert_close, ints, randn, seeded  # noqa: F401

FP8 = torch.float8_e4m3fn

# Kinds of layers: their heads and their window.
GPT_OSS_LOCAL = (Heads(64, 8, 64), 128)
GPT_OSS_GLOBAL = (Heads(64, 8, 64), 0)
GEMMA_LOCAL = (Heads(16, 8, 256), 1024)
GEMMA_GLOBAL = (Heads(16, 2, 512), 0)


def random_pool(step, table, heads, dtype, slots):
    """Keys and values in which equal prefixes are equal, as in a model. Unread slots hold NaN."""
    source = np.arange(slots)
    running = {span.row for span in step.spans}
    for group in step.groups:
        rows = [row for row in group.rows if row in running]
        if rows:
            source[table[rows, : group.end]] = source[table[rows[0], : group.end]]
    read = np.concatenate([table[span.row, : span.end] for span in step.spans])
    pool = torch.full((2, slots, heads.kv, heads.size), torch.nan, dtype=dtype, device=DEVICE)
    pool[:, read] = randn(*pool.shape, dtype=dtype)[:, source[read]]
    return pool


def exact_attention(spans, table, q, pool, variant=PLAIN):
    _, query_heads, size = q.shape
    _, _, kv_heads, _ = pool.shape
    pool = pool.float()  # torch cannot index float8 everywhere.
    queries_by_span = q.double().split((spans.ends - spans.starts).tolist())
    outputs = []
    for queries, row, start, end in zip(queries_by_span, *spans, strict=True):
        own = pool[:, table[row, :end]].double()
        keys, values = own.repeat_interleave(query_heads // kv_heads, 2)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * (variant.scale or size**-0.5)
        if variant.softcap:
            scores = variant.softcap * torch.tanh(scores / variant.softcap)
        positions = torch.arange(end, device=DEVICE)
        distance = positions[start:, None] - positions
        hidden = (distance < 0) | (distance >= (variant.window or end))
        scores = scores.masked_fill(hidden, -torch.inf)
        log_weights = scores.logsumexp(2, keepdim=True)
        if variant.sinks is not None:
            log_weights = log_weights.logaddexp(variant.sinks.double()[:, None, None])
        shares = (scores - log_weights).exp()
        outputs.append(torch.einsum("hqk,khd->qhd", shares, values))
    return torch.cat(outputs)


def hold_only_windows(spans, table, pool, window):
    """The table and the pool that a windowed kind has. Every other cell points at a NaN.

    Odd rows hold copies of their slots, in the pool's second half.
    """
    slots = pool.shape[1] // 2
    held_table = torch.zeros_like(table)
    held_pool = torch.full_like(pool, torch.nan)
    for row, start, end in zip(*spans, strict=True):
        valid = slice(max(start - window + 1, 0), end)
        held_table[row, valid] = table[row, valid] + slots * int(row % 2)
        held_pool[:, held_table[row, valid]] = pool[:, table[row, valid]]
    return held_table, held_pool


def check(make, heads, dtype, traffic, graph=False, variant=PLAIN, kv_dtype=None, window=0):
    """Run ``make(table)`` over random steps. With ``graph``, one capture serves every step.

    With ``window``, the table that it is given holds only each row's window.
    """
    table = ints(np.zeros(traffic.table_shape, np.int32))
    slots = (traffic.rows * traffic.longest + 1) * (2 if window else 1)
    attention = make(table)
    pool = randn(2, slots, heads.kv, heads.size, dtype=kv_dtype or dtype)
    q, out = randn(2, traffic.step_tokens, heads.query, heads.size, dtype=dtype)
    if graph:
        attention(q, *pool, out, variant)
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            attention(q, *pool, out, variant)

    for step, spans, host_table in random_steps(traffic, seed=heads.size + heads.query):
        tokens = int((spans.ends - spans.starts).sum())
        step_table = ints(host_table)
        step_pool = random_pool(step, host_table, heads, dtype, slots)
        wanted = exact_attention(spans, step_table, q[:tokens], step_pool.to(pool.dtype), variant)
        if window:
            step_table, step_pool = hold_only_windows(spans, step_table, step_pool, window)
        table.copy_(step_table)
        pool.copy_(step_pool)
        out.fill_(torch.nan)
        if graph:
            attention.plan(spans, step.groups, len(q))
            captured.replay()
            assert not out[tokens:].any()
        else:
            attention.plan(spans, step.groups, tokens)
            attention(q[:tokens], *pool, out[:tokens], variant)
        assert_close(out[:tokens], wanted)


def with_sinks(heads, window=0):
    """A variant whose sinks take from next to none of the weight to nearly all."""
    sinks = torch.linspace(-3, 9, heads.query, device=DEVICE)
    return Variant(window, scale=1.3 * heads.size**-0.5, sinks=sinks)


def table_with_prefix(rows, shared, own):
    """Rows that have their first ``shared`` slots in common, and then ``own`` slots each."""
    firsts = [shared + own * row for row in range(rows)]
    return ints([[*range(shared), *range(first, first + own)] for first in firsts])


@pytest.fixture
def eager_to_share(monkeypatch):
    for name in ("PARTIAL_COST", "TILE_COST", "WIDE_START_COST"):
        monkeypatch.setattr(tree_pieces, name, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "heads", [Heads(6, 2, 32), Heads(5, 1, 64), Heads(7, 1, 96), Heads(16, 1, 128)]
)
def test_torch_attention(heads, dtype):
    traffic = Traffic(longest=400, rows=10, step_tokens=400, steps=10)
    check(lambda table: TorchAttention(dtype, table, share=True), heads, dtype, traffic)


@pytest.mark.parametrize("share", [True, False])
def test_torch_attention_gathers_a_shared_prefix_once_and_keeps_a_nan_to_its_row(share):
    table = table_with_prefix(rows=16, shared=1000, own=10)
    spans = last_tokens([1010] * 16)
    q, out = randn(2, 16, 4, 16)
    pool = randn(2, 1160, 2, 16)
    keys, values = pool
    attention = TorchAttention(torch.float32, table, share)
    attention.plan(spans, (), 16)
    assert [len(work.slots) for work in attention.work] == ([1160] if share else [1010] * 16)

    values[1005] = torch.nan  # in row 0
    attention(q, keys, values, out)
    assert out[0].isnan().all()
    assert_close(out[1:], exact_attention(spans, table, q, pool)[1:])


@pytest.mark.parametrize("heads", [Heads(4, 2, 16), Heads(3, 1, 24)])
def test_tree_attention_in_small_tiles(heads, eager_to_share):
    traffic = Traffic(longest=60, rows=8, step_tokens=24, steps=9)
    check(lambda table: small_tree_attention(heads, table), heads, torch.float32, traffic)


def test_tree_attention_with_partials_of_16_bits(eager_to_share):
    heads = Heads(4, 2, 16)
    traffic = Traffic(longest=60, rows=8, step_tokens=24, steps=4)
    check(partial(small_tree_attention, heads, dtype=torch.float16), heads, torch.float16, traffic)


def test_tree_attention_keeps_a_nan_to_its_row(eager_to_share):
    table = table_with_prefix(rows=6, shared=100, own=3)
    spans = last_tokens([103] * 6)
    q, out = randn(2, 6, 2, 16)
    pool = randn(2, 118, 1, 16)
    keys, values = pool
    keys[101] = torch.nan  # in row 0
    values[104] = torch.nan  # in row 1
    q[2] = torch.nan
    attention = small_tree_attention(Heads(2, 1, 16), table)
    attention.plan(spans, [(100, -1, tuple(range(6)))], 6)
    attention(q, keys, values, out)
    assert out[:3].isnan().all()
    assert_close(out[3:], exact_attention(spans, table, q, pool)[3:])


def test_spans_are_split_between_two_kernels(eager_to_share):
    def make(table):
        short = TorchAttention(torch.float32, table, share=True)
        long = TorchAttention(torch.float32, table, share=False)
        return SplitAttention(short, long, long_from=10, most_keys=300)

    traffic = Traffic(longest=200, rows=8, step_tokens=150, steps=20)
    check(make, Heads(4, 2, 16), torch.float32, traffic)


@pytest.mark.parametrize(
    ("variant", "kv_dtype"),
    [
        (Variant(window=9), None),
        (Variant(softcap=1.5), None),
        (Variant(window=20, softcap=0.7), None),
        (PLAIN, FP8),
    ],
)
def test_windows_soft_caps_and_fp8_keys(variant, kv_dtype, eager_to_share):
    heads = Heads(2, 1, 16)

    def make_torch(table):
        return TorchAttention(torch.float32, table, share=True)

    def make_tree(table):
        return small_tree_attention(heads, table, kv_dtype)

    traffic = Traffic(longest=400, rows=8, step_tokens=300, steps=8)
    check(make_torch, heads, torch.float32, traffic, variant=variant, kv_dtype=kv_dtype)
    traffic = Traffic(longest=60, rows=8, step_tokens=24, steps=8)
    check(make_tree, heads, torch.float32, traffic, variant=variant, kv_dtype=kv_dtype)
    traffic = Traffic(longest=100, rows=2, step_tokens=40, steps=1)
    make_prompt = partial(small_prompt_attention, heads)
    check(make_prompt, heads, torch.float32, traffic, variant=variant, kv_dtype=kv_dtype)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("window", [0, 1, 7, 100])
def test_torch_attention_with_sinks_reads_only_its_window(window, share):
    heads = Heads(6, 2, 16)
    traffic = Traffic(longest=900, rows=8, step_tokens=600, steps=10)

    def make(table):
        return TorchAttention(torch.float32, table, share, window)

    check(make, heads, torch.float32, traffic, variant=with_sinks(heads, window), window=window)


def test_torch_attention_gathers_overlapping_windows_once():
    table = table_with_prefix(rows=16, shared=1000, own=20)
    attention = TorchAttention(torch.float32, table, share=True, window=100)
    attention.plan(last_tokens(range(1001, 1017)), (), 16)
    assert [len(work.slots) for work in attention.work] == [99 + sum(range(1, 17))]


@pytest.mark.parametrize("window", [0, 21])
def test_triton_with_sinks_reads_only_its_window(window, eager_to_share):
    heads = Heads(3, 1, 24)
    traffic = Traffic(longest=90, rows=8, step_tokens=40, steps=6)

    def make(table):
        tree = small_tree_attention(heads, table, window=window)
        return SplitAttention(tree, small_prompt_attention(heads, table), 12, fewest_tokens=25)

    check(make, heads, torch.float32, traffic, variant=with_sinks(heads, window), window=window)


def test_a_window_slides_out_of_its_group_under_one_plan(eager_to_share):
    heads = Heads(4, 1, 16)
    variant = with_sinks(heads, window=20)
    whole_table = table_with_prefix(rows=3, shared=40, own=40)
    whole_pool = randn(2, 2 * 160, heads.kv, heads.size)
    whole_pool[:, 0] = torch.nan
    table = torch.zeros_like(whole_table)
    attention = small_tree_attention(heads, table, window=20)
    groups = [(40, -1, (0, 1, 2))]
    q, out = randn(2, 3, heads.query, heads.size)
    for step in range(8):
        spans = last_tokens(np.array([58, 54, 56]) + step)
        held_table, pool = hold_only_windows(spans, whole_table, whole_pool, window=20)
        table.copy_(held_table)
        attention.plan(spans, groups, 3)
        attention(q, *pool, out, variant)
        assert_close(out, exact_attention(spans, whole_table, q, whole_pool.nan_to_num(), variant))


def test_a_split_gives_a_step_of_padding_to_the_short_kernel():
    heads = Heads(2, 1, 16)
    table = table_with_prefix(rows=1, shared=0, own=4)
    tree = small_tree_attention(heads, table)
    attention = SplitAttention(tree, small_prompt_attention(heads, table), long_from=2)
    q, out, keys, values = randn(4, 4, 2, 16)
    attention.plan(last_tokens([]), (), 4)
    attention(q, keys, values, out)
    assert not out.any()


@pytest.mark.parametrize(("heads", "window"), [GPT_OSS_LOCAL, GEMMA_LOCAL, GEMMA_GLOBAL])
def test_a_kind_that_stays_on_triton_builds_nothing_and_warns_of_nothing(heads, window):
    build = FlashInferBuild(
        heads, torch.bfloat16, DEVICE, plain=not window, decode=False, threads=None, window=window
    )
    assert build.obstacle() is None


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("graph", [True, False], ids=["graph", "prompts"])
@pytest.mark.parametrize(
    ("heads", "window"), [GPT_OSS_LOCAL, GPT_OSS_GLOBAL, GEMMA_LOCAL, GEMMA_GLOBAL]
)
def test_real_kinds_in_triton(heads, window, graph, fp8):
    traffic = Traffic(longest=2400, rows=16, step_tokens=900, steps=12)

    def make(table):
        if graph:
            attention = GpuAttention(heads, torch.bfloat16, table, traffic.step_tokens, fp8, window)
            return attention.for_graph(traffic.step_tokens)
        major, _ = torch.cuda.get_device_capability()
        return PromptAttention(heads, prompt_tiles(heads.size, fp8, major), table)

    variant = with_sinks(heads, window)
    check(make, heads, torch.bfloat16, traffic, graph, variant, FP8 if fp8 else None, window)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 1, 150])
@pytest.mark.parametrize("heads", [Heads(40, 8, 128), Heads(3, 3, 128), Heads(64, 1, 128)])
def test_heads_of_128_with_sinks_read_only_their_windows(heads, window, eager_to_share):
    """Hopper has a kernel of its own for these."""
    traffic = Traffic(longest=900, rows=24, step_tokens=300, steps=12)

    def make(table):
        attention = GpuAttention(heads, torch.bfloat16, table, traffic.step_tokens, window=window)
        return attention.for_graph(traffic.step_tokens)

    check(make, heads, torch.bfloat16, traffic, variant=with_sinks(heads, window), window=window)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 150])
def test_heads_of_128_where_some_rows_have_one_partial_and_some_many(window):
    """Hopper's kernel writes the former's results itself, and leaves the rest to the merge."""
    heads = Heads(32, 8, 128)
    lengths = [3, 3000, *[70] * 60]
    table = table_with_prefix(len(lengths), shared=0, own=max(lengths)) % 5000
    spans = last_tokens(lengths)
    q = randn(64, heads.query, heads.size, dtype=torch.bfloat16)
    out = torch.full_like(q, torch.nan)
    pool = randn(2, 5000, heads.kv, heads.size, dtype=q.dtype)
    attention = GpuAttention(heads, q.dtype, table, len(q), window=window).for_graph(len(q))
    attention.plan(spans, [], len(q))
    attention(q, *pool, out, Variant(window))
    assert_close(out[:62], exact_attention(spans, table, q[:62], pool, Variant(window)))
    assert not out[62:].any()


@pytest.mark.gpu
def test_heads_of_128_keep_a_nan_to_its_row(eager_to_share):
    table = table_with_prefix(rows=40, shared=1000, own=3)
    spans = last_tokens([1003] * 40)
    q, out = randn(2, 40, 4, 128, dtype=torch.bfloat16)
    pool = randn(2, 1120, 1, 128, dtype=torch.bfloat16)
    keys, values = pool
    keys[1001] = torch.nan  # in row 0
    values[1004] = torch.nan  # in row 1
    q[2] = torch.nan
    attention = GpuAttention(Heads(4, 1, 128), torch.bfloat16, table, 40).for_graph(40)
    attention.plan(spans, [(1000, -1, tuple(range(40)))], 40)
    attention(q, keys, values, out)
    assert out[:3].isnan().all()
    assert_close(out[3:], exact_attention(spans, table, q, pool)[3:])


@pytest.mark.gpu
@pytest.mark.parametrize("decode", [False, True], ids=["tree", "plain"])
def test_sinks_and_a_scale_beside_flashinfer(decode):
    heads, _ = GPT_OSS_GLOBAL
    traffic = Traffic(longest=4000, rows=6, step_tokens=2000, steps=10)

    def make(table):
        attention = GpuAttention(heads, torch.bfloat16, table, traffic.step_tokens)
        attention.use_flashinfer(decode)
        return attention.eager

    check(make, heads, torch.bfloat16, traffic, variant=with_sinks(heads))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (Heads(32, 8, 128), torch.bfloat16),
        (Heads(9, 3, 64), torch.bfloat16),
        (Heads(14, 2, 128), torch.float16),
        (Heads(4, 4, 96), torch.bfloat16),
        (Heads(8, 4, 256), torch.bfloat16),
        (Heads(32, 1, 64), torch.bfloat16),
    ],
)
def test_one_graph_serves_groups_that_form_shrink_and_dissolve(heads, dtype):
    traffic = Traffic(longest=2000, rows=48, step_tokens=512, steps=40)

    def make(table):
        attention = GpuAttention(heads, dtype, table, traffic.step_tokens)
        return attention.for_graph(traffic.step_tokens)

    check(make, heads, dtype, traffic, graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("plain", [False, True], ids=["tree", "plain"])
@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(9, 3, 64)])
def test_eager_steps_beside_flashinfer(heads, plain):
    traffic = Traffic(longest=7000, rows=12, step_tokens=3000, steps=20)

    def make(table):
        attention = GpuAttention(heads, torch.bfloat16, table, traffic.step_tokens)
        attention.use_flashinfer(decode=plain)
        return attention.eager

    check(make, heads, torch.bfloat16, traffic)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "fp8"), [(Variant(window=300, softcap=2.0), False), (PLAIN, True)]
)
def test_windows_soft_caps_and_fp8_keys_on_a_gpu(variant, fp8):
    heads = Heads(32, 8, 128)
    traffic = Traffic(longest=2000, rows=48, step_tokens=600, steps=30)

    def make(table):
        attention = GpuAttention(heads, torch.bfloat16, table, traffic.step_tokens, fp8)
        if fp8:
            attention.use_flashinfer(decode=False)
        return attention.eager

    check(make, heads, torch.bfloat16, traffic, variant=variant, kv_dtype=FP8 if fp8 else None)
