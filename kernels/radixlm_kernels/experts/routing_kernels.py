"""The Triton kernels that choose each token's experts, and that sum what those give.

A pair is a token and one of its experts, numbered ``token * TOP + place``.

    logits   [token, expert], in float32
    chosen   each pair's expert
    counts   how many pairs each expert has, COUNT_STRIDE apart
    lists    [expert, as many as there are tokens]: its pairs, in any order

No sum runs across a list, so its order cannot change a result.
"""

import triton
import triton.language as tl

from ..launch import await_inputs, release_next

COUNT_STRIDE = tl.constexpr(32)  # A cache line each, since atomics on one line take turns.


@triton.jit
def norm_and_score(
    x: tl.tensor,
    norm: tl.tensor,
    router_gains: tl.tensor,
    router: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    logits: tl.tensor,
    counts: tl.tensor,
    eps: float,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED_HIDDEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Compute one logit of one token, and clear a count. One more block normalises the token."""
    release_next(EARLY)
    token = tl.program_id(1)
    is_extra = tl.program_id(0) == EXPERTS
    expert = tl.program_id(0) % EXPERTS
    columns = tl.arange(0, PADDED_HIDDEN)
    inside = columns < HIDDEN
    if is_extra:
        factors = tl.load(norm + columns, inside, 0).to(tl.float32)
    else:
        factors = tl.load(router + expert * HIDDEN + columns, inside, 0).to(tl.float32)
        factors *= tl.load(router_gains + columns, inside, 0).to(tl.float32)
    logit = 0.0 if bias is None else tl.load(bias + expert).to(tl.float32)

    await_inputs(EARLY)
    vector = tl.load(x + token * HIDDEN + columns, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(vector * vector) / HIDDEN + eps)
    if is_extra:
        tl.store(normed + token * HIDDEN + columns, vector * scale * factors, inside)
    else:
        tl.store(logits + token * EXPERTS + expert, logit + tl.sum(vector * factors) * scale)
        tl.store(counts + expert * COUNT_STRIDE, 0)


@triton.jit(do_not_specialize=["tokens"])
def score(
    normed: tl.tensor,
    router: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Compute a tile of logits on the tensor cores, and clear those experts' counts."""
    release_next(EARLY)
    experts = tl.program_id(0) * TILE_EXPERTS + tl.arange(0, TILE_EXPERTS)
    token = tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    lines = router + tl.minimum(experts, EXPERTS - 1)[:, None] * HIDDEN
    rows = normed + tl.minimum(token, tokens - 1).to(tl.int64)[:, None] * HIDDEN
    total = tl.zeros((TILE_TOKENS, TILE_EXPERTS), tl.float32)

    await_inputs(EARLY)
    for first in range(0, HIDDEN, TILE_INPUTS):
        columns = first + tl.arange(0, TILE_INPUTS)[None, :]
        vectors = tl.load(rows + columns, columns < HIDDEN, 0)
        weights = tl.load(lines + columns, columns < HIDDEN, 0)
        total = tl.dot(vectors, weights.T, total, input_precision="ieee")
    is_expert = experts < EXPERTS
    if bias is not None:
        total += tl.load(bias + experts, is_expert).to(tl.float32)[None, :]
    cells = logits + token[:, None] * EXPERTS + experts[None, :]
    tl.store(cells, total, (token < tokens)[:, None] & is_expert[None, :])
    if tl.program_id(1) == 0:
        tl.store(counts + experts * COUNT_STRIDE, 0, is_expert)


@triton.jit
def choose(
    logits: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Put one token in the lists of its experts."""
    release_next(EARLY)
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)

    await_inputs(EARLY)
    places = rank(logits + token * EXPERTS, EXPERTS, PADDED_EXPERTS)
    taken = places < TOP
    pairs = token * TOP + places
    tl.store(chosen + pairs, experts, taken)
    slots = tl.atomic_add(counts + experts * COUNT_STRIDE, 1, taken, sem="relaxed")
    tl.store(lists + experts * tl.num_programs(0) + slots, pairs, taken)


@triton.jit
def rank(logits: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr) -> tl.tensor:
    """Each expert's place, from the largest logit down. Even with NaNs, no two have the same."""
    own = _keys(logits, tl.arange(0, PADDED_EXPERTS), EXPERTS, PADDED_EXPERTS)
    places = tl.zeros((PADDED_EXPERTS,), tl.int32)
    at_once: tl.constexpr = min(PADDED_EXPERTS, 128)
    for first in range(0, PADDED_EXPERTS, at_once):
        rivals = _keys(logits, first + tl.arange(0, at_once), EXPERTS, PADDED_EXPERTS)
        # Keys are under 2**30 in size, so a difference's sign bit says which is larger.
        differences = own[None, :] - rivals[:, None]
        places += tl.sum(differences.to(tl.uint32) >> 31, 0).to(tl.int32)
    return places


@triton.jit
def _keys(
    logits: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr
) -> tl.tensor:
    """Integers in the logits' order. The expert's number takes the lowest bits, and breaks ties."""
    bits = load_fresh(logits + experts, experts < EXPERTS, 0).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 1
    ordered = tl.where(experts < EXPERTS, ordered, -(2**30))
    return (ordered | (PADDED_EXPERTS - 1)) - experts


@triton.jit
def load_fresh(cells: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Load past the L1 cache, which may hold an older value until the wait for the kernel ahead."""
    return tl.load(cells, mask, other, cache_modifier=".cg")


@triton.jit
def combine(
    products: tl.tensor,
    logits: tl.tensor,
    chosen: tl.tensor,
    expert_scales: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    usage: tl.tensor,
    by_chance: float,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    PADDED_TOP: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Sum some columns of one token's products by their shares. The first block adds to `Usage`.

    The choices were final before this kernel could start, so it reads them before it waits.
    """
    release_next(EARLY)
    token = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, PADDED_TOP)
    taken = places < TOP
    pairs = token * TOP + places
    own_experts = load_fresh(chosen + pairs, taken, 0)
    own_logits = load_fresh(logits + token * EXPERTS + own_experts, taken, -float("inf"))
    experts = tl.arange(0, PADDED_EXPERTS)
    rivals = own_logits
    if not RENORMALIZE:
        rivals = load_fresh(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    largest = tl.max(own_logits)
    shares = tl.exp(own_logits - largest) / tl.sum(tl.exp(rivals - largest))
    if expert_scales is not None:
        shares *= tl.load(expert_scales + own_experts).to(tl.float32)
    is_first = token + tl.program_id(1) == 0
    touched = 0.0
    if is_first:
        pair_counts = load_fresh(counts + experts * COUNT_STRIDE, experts < EXPERTS, 0)
        touched = tl.sum(tl.minimum(pair_counts, 1)).to(tl.float32)

    await_inputs(EARLY)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    cells = products + pairs[:, None] * HIDDEN + columns[None, :]
    parts = tl.load(cells, taken[:, None] & inside[None, :], 0)
    total = tl.zeros((BLOCK,), tl.float32)
    if ADD:
        total += tl.load(out + token * HIDDEN + columns, inside).to(tl.float32)
    total += tl.sum(parts.to(tl.float32) * shares[:, None], 0)
    tl.store(out + token * HIDDEN + columns, total, inside)
    if is_first:
        # Nothing else writes these. Atomics only spare the wait for a load.
        field = tl.arange(0, 4)
        news = tl.where(field == 0, 1.0, tl.where(field == 1, touched, by_chance))
        tl.atomic_add(usage + field, news.to(tl.float64), field < 3, sem="relaxed")
