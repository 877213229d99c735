"""The tuned path: tree attention, FlashInfer, CUDA graphs and the fused kernels together."""

import json
import random
import sys

import pytest
import torch
import transformers

from driver import job
from harness import load, record_logits
from radixlm_kernels.attention.tree_plan import TreePlanner
from tiny import (
    REAL_MODEL,
    make_model,
    random_ids,
    reference_logits,
    reference_logprobs,
    reference_model,
)

pytestmark = pytest.mark.gpu
CUDA = {"device": "cuda", "dtype": "bfloat16", "max_running": 16}
EVERYTHING = {
    "temperature": 0.8,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "logit_bias": {5: 1.0},
    "min_tokens": 50,
    "stop_ids": frozenset({1}),
    "logprobs": 3,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("gpu"), "qwen3", head_dim=128, hidden_size=64)


def record_sharing(monkeypatch):
    """Returns a list that gains, for each step, how many groups tree attention reads once."""
    counts, pieces = [], TreePlanner.pieces

    def counting(planner, batch, groups):
        result = pieces(planner, batch, groups)
        counts.append(result.fields.shape[1] - len(batch.rows))
        return result

    monkeypatch.setattr(TreePlanner, "pieces", counting)
    return counts


def assert_as_close_as_bfloat16(ours, exact, theirs):
    assert (ours - exact).abs().mean() < 2 * (theirs - exact).abs().mean()
    assert (ours - exact).abs().max() < 2 * (theirs - exact).abs().max()


@pytest.mark.parametrize(
    "options",
    [{}, {"step_tokens": 48, "kv_tokens": 2000}, {"tree_attention": False, "fused_linear": False}],
    ids=["default", "chunked-preempted", "plain"],
)
def test_real_logprobs_are_as_close_as_transformers_own_bfloat16(options, monkeypatch):
    encode = transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode
    document = (
        "The lighthouse on Skerry Point was built in 1871, after three ships were lost in one winter. "
        * 30
    )
    starts = ["It", "The keeper", "In 1902,", "Today", "Sailors say"]
    prompts = [
        encode(document + start) for start in [*starts, *(document + start for start in starts[:3])]
    ]
    driver, shared = (
        load(REAL_MODEL, **CUDA | {"kv_tokens": 4096} | options),
        record_sharing(monkeypatch),
    )
    assert "FlashInfer" in driver.ready.kernels["attention"] and driver.runner.graphs
    jobs = [
        job(i, p, 200 - 12 * i, temperature=1, seed=i, logprobs=0, prompt_logprobs=None if i else 0)
        for i, p in enumerate(prompts)
    ]
    results = driver.run(*jobs)
    assert (driver.scheduler.stats().preemptions > 0) == ("kv_tokens" in options)
    assert max(shared, default=0) == (2 if options.get("tree_attention", True) else 0)
    scores = [
        [score.logprob for score in result.prompt_logprobs + result.logprobs] for result in results
    ]
    references = []
    for dtype in (torch.float32, torch.bfloat16):
        reference = reference_model(REAL_MODEL, dtype, "cuda")
        forced = [
            reference_logprobs(reference, p + r.tokens)
            for p, r in zip(prompts, results, strict=True)
        ]
        references.append(
            torch.cat([values[-len(own) :] for values, own in zip(forced, scores, strict=True)])
        )
    ours = torch.tensor([score for own in scores for score in own])
    print(
        "mean error: ours",
        (ours - references[0]).abs().mean(),
        "theirs",
        (references[1] - references[0]).abs().mean(),
    )
    assert_as_close_as_bfloat16(ours, *references)


@pytest.mark.parametrize(
    ("family", "group", "size", "dtype", "fast"),
    [
        ("llama", 3, 64, "bfloat16", True),
        ("qwen2", 7, 128, "bfloat16", True),
        ("qwen3", 5, 128, "float16", True),
        ("mistral", 16, 64, "bfloat16", True),
        ("llama", 3, 32, "bfloat16", False),
        ("qwen3", 5, 96, "bfloat16", False),
        ("llama", 2, 64, "float32", False),
    ],
)
def test_a_shape_is_right_on_the_fast_path_or_on_a_stated_fallback(
    tmp_path, family, group, size, dtype, fast
):
    shape = {
        "num_attention_heads": group,
        "num_key_value_heads": 1,
        "head_dim": size,
        "hidden_size": 16 * group,
    }
    folder = make_model(tmp_path, family, **shape)
    driver = load(folder, **CUDA | {"dtype": dtype, "step_tokens": 128})
    assert (driver.ready.warning is None, bool(driver.runner.graphs)) == (fast, dtype != "float32")
    logits, prompt = record_logits(driver), random_ids(random.Random(0), 300)
    ids = prompt + driver.run(job(0, prompt, 32))[0].tokens[:-1]
    exact, theirs = (
        reference_logits(reference_model(folder, kind, "cuda"), ids)[-32:]
        for kind in (torch.float32, torch.bfloat16)
    )
    assert_as_close_as_bfloat16(torch.cat(logits), exact, theirs)
    assert dtype != "float32" or (torch.cat(logits) - exact).abs().max() < 1e-3


def test_without_flashinfer_there_is_a_warning_and_triton_takes_all(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    driver = load(model, **CUDA)
    assert "FlashInfer is not installed" in driver.ready.warning
    assert len(driver.run(job(0, [4, 5, 6] * 300, 5))[0].tokens) == 5


@pytest.mark.parametrize("tree", [True, False])
def test_graphs_equal_eager_and_write_only_their_slots(model, tree):
    runs = []
    for graphs in (True, False):
        driver = load(model, **CUDA, cuda_graphs=graphs, overlap=False, tree_attention=tree)
        runner, rng, logits = driver.runner, random.Random(0), record_logits(driver)
        forward = runner.forward

        def checked(step, runner=runner, forward=forward):
            before = runner.kv.view(torch.int16).clone()
            result = forward(step)
            changed = (
                (runner.kv.view(torch.int16) != before)
                .any(0)
                .any(0)
                .flatten(1)
                .any(1)
                .nonzero()[:, 0]
                .tolist()
            )
            assert set(changed) - {0} == {slot for span in step.spans for slot in span.slots}
            return result

        runner.forward = checked
        for rows in (8, 3, 5):
            driver.run(*(job(i, random_ids(rng, 5 + 9 * i), 4) for i in range(rows)))
        runs.append(torch.cat(logits))
    torch.testing.assert_close(*runs, atol=0, rtol=0)


def test_overlap_on_equals_overlap_off(model):
    jobs = [job(i, [10 + i] * (3 + i), 40, seed=i, **EVERYTHING) for i in range(12)]
    on, off = (load(model, **CUDA, overlap=overlap).run(*jobs) for overlap in (True, False))
    assert on == off


def test_a_decode_step_never_waits_for_the_stream(model):
    driver = load(model, **CUDA)
    driver.add(
        job(0, [4, 5], 60),
        job(1, [6, 7], 60, **EVERYTHING),
        job(2, [8], 60, temperature=1, top_k=5),
    )
    driver.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            driver.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(driver.results[1].tokens) == 20


def test_nan_logits_fail_only_their_request(model):
    driver, good = load(model, **CUDA), job(1, [4, 5, 6], 8)
    wanted = driver.run(good)[0].tokens
    driver.runner.model.embedding[299] = torch.nan
    late = job(2, [9], 8, logit_bias={299: 100.0})
    results = driver.run(job(0, [7, 299, 8], 8, **EVERYTHING), good, late)
    assert [(r.finish, r.tokens) for r in results] == [
        ("error", []),
        ("length", wanted),
        ("error", [299]),
    ]


def test_eight_long_prompts_are_scored_inside_the_planned_memory():
    from radixlm_srt import Engine, SamplingParams

    rng = random.Random(0)
    with Engine(REAL_MODEL, device="cuda", memory_fraction=1, quiet=True) as engine:
        outputs = engine.generate(
            [random_ids(rng, 8000) for _ in range(8)],
            SamplingParams(max_tokens=0, prompt_logprobs=5),
        )
    assert [sum(score is not None for score in output.prompt_logprobs) for output in outputs] == [
        7999
    ] * 8


@pytest.mark.parametrize("count", [3, 120], ids=["narrow", "wide"])
def test_forced_runs_stay_in_the_graph_and_score_like_transformers(model, count):
    driver = load(model, **CUDA | {"max_running": 256, "kv_tokens": 16384})
    prompts = [[5 + i] * (2, 12, 7)[i % 3] for i in range(count)]
    grammar = json.dumps(
        {"grammars": [{"lark_grammar": "start: /([0-9]the quick brown fox, ){4}/"}]}
    )
    driver.runner.attention = None  # An eager step would fail.
    sizes, forward = [], driver.runner.forward
    driver.runner.forward = lambda step: (
        sizes.append(sum(len(s.slots) for s in step.spans)),
        forward(step),
    )[1]
    results = driver.run(
        *(
            job(i, p, 99, temperature=1, seed=i, logprobs=2, grammar=grammar)
            for i, p in enumerate(prompts)
        )
    )
    assert (max(sizes) > 256) == (count > 3)
    references = [
        reference_model(model, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16)
    ]
    assert all(
        result.finish == "stop" and result.forced == len(result.tokens) - 4 for result in results
    )
    exact, theirs = (
        torch.cat(
            [
                reference_logprobs(each, p + r.tokens)[len(p) - 1 :]
                for p, r in zip(prompts, results, strict=True)
            ]
        )
        for each in references
    )
    assert_as_close_as_bfloat16(
        torch.tensor([s.logprob for r in results for s in r.logprobs]), exact, theirs
    )


@pytest.mark.parametrize("temperature", [0, 1])
def test_guesses_are_checked_in_the_graph_and_score_like_transformers(model, temperature, keen):
    driver, rng = load(model, **CUDA, speculate=4), random.Random(0)
    driver.runner.attention = None  # An eager step would fail.
    few, prompts = [5, 6, 7], [random_ids(rng, 5 + i) for i in range(6)]
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /([ab]{2,9}, the )+/"}]})
    kinds = [
        {"logit_bias": dict.fromkeys(few, 100.0)},
        {"logit_bias": {67: 6.0, 68: 6.0}, "grammar": grammar},
    ]
    jobs = [
        job(i, p, 60, temperature=temperature, seed=i, logprobs=0, **kinds[i % 2])
        for i, p in enumerate(prompts)
    ]
    results, stats = driver.run(*jobs), driver.scheduler.stats()
    assert 5 < stats.accepted_tokens < stats.drafted_tokens and all(
        result.forced for result in results[1::2]
    )
    references = [
        reference_model(model, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16)
    ]
    exact, theirs = (
        torch.cat(
            [
                reference_logprobs(each, p + r.tokens)[len(p) - 1 :]
                for p, r in zip(prompts, results, strict=True)
            ]
        )
        for each in references
    )
    assert_as_close_as_bfloat16(
        torch.tensor([s.logprob for r in results for s in r.logprobs]), exact, theirs
    )
    if not temperature:  # Each token is the likeliest, but for rounding.
        for prompt, result in zip(prompts[::2], results[::2], strict=True):
            logits = reference_logits(references[0], prompt + result.tokens)[len(prompt) - 1 : -1]
            shortfall = logits[:, few].amax(1) - logits[range(len(logits)), result.tokens]
            assert shortfall.max() < 2 * (theirs - exact).abs().max()


@pytest.mark.parametrize(
    "options", [{"quantize": "fp8"}, {"kv_dtype": "fp8"}], ids=["weights", "kv"]
)
def test_fp8_at_load_is_as_near_as_on_the_cpu(model, options):
    driver, prompt = load(model, **CUDA, **options), random_ids(random.Random(0), 900)
    (result,) = driver.run(job(0, prompt, 60, temperature=1, seed=0, logprobs=0, prompt_logprobs=0))
    ids = prompt + result.tokens
    (plain,) = load(model, dtype="bfloat16", **options).run(job(0, ids, 0, prompt_logprobs=0))
    exact = reference_logprobs(reference_model(model, torch.float32, "cuda"), ids)
    ours, theirs = (
        torch.tensor([s.logprob for s in r.prompt_logprobs + r.logprobs]) for r in (result, plain)
    )
    for part in (slice(None, -60), slice(-60, None)):
        assert_as_close_as_bfloat16(ours[part], exact[part], theirs[part])
