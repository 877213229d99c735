"""The tuned path: tree attention, FlashInfer, CUDA graphs and the fused kernels together."""

import random
import sys
import threading
import time

import pytest
import torch
import transformers

from driver import job, lark
from harness import load, record_logits
from radixlm_kernels.attention.tree_plan import TreePlanner
from radixlm_srt import Engine, SamplingParams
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
NAN_TOKEN = 299
SENTENCE = (
    "The lighthouse on Skerry Point was built in 1871, after three ships were lost in one winter. "
)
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
    counts = []
    divide = TreePlanner.pieces

    def counting(planner, spans, groups):
        pieces = divide(planner, spans, groups)
        piece_count = pieces.fields.shape[1]  # one for each span, then one for each group
        counts.append(piece_count - len(spans.rows))
        return pieces

    monkeypatch.setattr(TreePlanner, "pieces", counting)
    return counts


def record_step_sizes(runner):
    """Returns a list that gains each step's number of tokens."""
    sizes = []
    forward = runner.forward

    def recording(step):
        sizes.append(sum(len(span.slots) for span in step.spans))
        return forward(step)

    runner.forward = recording
    return sizes


def check_writes(runner):
    """Make each forward pass assert that it changes its own slots in the pool, and no others."""
    forward = runner.forward

    def checking(step):
        before = torch.stack(runner.kv).view(torch.int16)  # as bits, since NaN differs from itself
        result = forward(step)
        differs = torch.stack(runner.kv).view(torch.int16) != before
        slot_differs = differs.any(0).any(0).flatten(1).any(1)
        changed = set(slot_differs.nonzero()[:, 0].tolist())
        changed.discard(0)  # the padding's slot
        assert changed == {slot for span in step.spans for slot in span.slots}
        return result

    runner.forward = checking


def reference_models(folder):
    """transformers' model in float32, which counts as exact, and in bfloat16."""
    return [reference_model(folder, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16)]


def logprobs_of(result):
    """Every logprob that a result reports: the prompt's, then the output's."""
    return torch.tensor([score.logprob for score in result.prompt_logprobs + result.logprobs])


def output_logprobs(results):
    return torch.tensor([score.logprob for result in results for score in result.logprobs])


def rescore_outputs(reference, prompts, results):
    """The reference's logprobs of the results' tokens, end to end."""
    parts = []
    for prompt, result in zip(prompts, results, strict=True):
        logprobs = reference_logprobs(reference, prompt + result.tokens)
        parts.append(logprobs[len(prompt) - 1 :])
    return torch.cat(parts)


def rescore_reported(reference, prompts, results):
    """The reference's logprobs of the tokens that `logprobs_of` covers, end to end."""
    parts = []
    for prompt, result in zip(prompts, results, strict=True):
        logprobs = reference_logprobs(reference, prompt + result.tokens)
        parts.append(logprobs[-len(logprobs_of(result)) :])
    return torch.cat(parts)


def assert_as_close_as_bfloat16(ours, exact, theirs):
    our_error = (ours - exact).abs()
    their_error = (theirs - exact).abs()
    assert our_error.mean() < 2 * their_error.mean()
    assert our_error.max() < 2 * their_error.max()


@pytest.mark.parametrize(
    "options",
    [{}, {"step_tokens": 48, "kv_tokens": 2000}, {"tree_attention": False, "fused_linear": False}],
    ids=["default", "chunked-preempted", "plain"],
)
def test_real_logprobs_are_as_close_as_transformers_own_bfloat16(options, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    document = SENTENCE * 30
    starts = ["It", "The keeper", "In 1902,", "Today", "Sailors say"]
    texts = [document + start for start in starts]
    texts += [document + document + start for start in starts[:3]]
    prompts = [tokenizer.encode(text) for text in texts]

    driver = load(REAL_MODEL, **CUDA | {"kv_tokens": 4096} | options)
    shared = record_sharing(monkeypatch)
    assert "FlashInfer" in driver.ready.kernels["attention"]
    assert driver.runner.graphs

    jobs = []
    for i, prompt in enumerate(prompts):
        scoring = {"logprobs": 0, "prompt_logprobs": 0 if i == 0 else None}
        jobs.append(job(i, prompt, 200 - 12 * i, temperature=1, seed=i, **scoring))
    results = driver.run(*jobs)
    preempted = driver.scheduler.stats().preemptions > 0
    assert preempted == ("kv_tokens" in options)
    most_groups = 2 if options.get("tree_attention", True) else 0
    assert max(shared, default=0) == most_groups

    exact_model, rounded_model = reference_models(REAL_MODEL)
    ours = torch.cat([logprobs_of(result) for result in results])
    exact = rescore_reported(exact_model, prompts, results)
    theirs = rescore_reported(rounded_model, prompts, results)
    print("mean error: ours", (ours - exact).abs().mean(), "theirs", (theirs - exact).abs().mean())
    assert_as_close_as_bfloat16(ours, exact, theirs)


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
    assert (driver.ready.warning is None) == fast
    assert bool(driver.runner.graphs) == (dtype != "float32")

    logits = record_logits(driver)
    prompt = random_ids(random.Random(0), 300)
    (result,) = driver.run(job(0, prompt, 32))
    ids = prompt + result.tokens[:-1]
    exact_model, rounded_model = reference_models(folder)
    ours = torch.cat(logits)
    exact = reference_logits(exact_model, ids)[-32:]
    theirs = reference_logits(rounded_model, ids)[-32:]
    assert_as_close_as_bfloat16(ours, exact, theirs)
    if dtype == "float32":
        assert (ours - exact).abs().max() < 1e-3


def test_flashinfer_takes_over_when_its_build_ends_and_the_scores_stay_right(model, monkeypatch):
    from radixlm_kernels.attention import paged

    may_end = threading.Event()
    compile_prefill = paged.compile_prefill

    def slow_build(*arguments):
        compile_prefill(*arguments)
        may_end.wait(300)

    monkeypatch.setattr(paged, "compile_prefill", slow_build)
    driver = load(model, **CUDA | {"background_compile": True, "cuda_graphs": False})
    calls = []
    attend = paged.Prefill.__call__
    monkeypatch.setattr(paged.Prefill, "__call__", lambda *given: calls.append(attend(*given)))
    prompts = [[4, 5, 6] * 100, [7, 8, 9] * 100]
    results = driver.run(job(0, prompts[0], 20, logprobs=1))
    assert not calls

    may_end.set()
    while driver.runner.before_eager_step:
        time.sleep(0.01)
        driver.run(job(1, [4], 1))
    results += driver.run(job(2, prompts[1], 20, logprobs=1))
    assert calls

    exact_model, rounded_model = reference_models(model)
    exact = rescore_outputs(exact_model, prompts, results)
    theirs = rescore_outputs(rounded_model, prompts, results)
    assert_as_close_as_bfloat16(output_logprobs(results), exact, theirs)


def test_without_flashinfer_there_is_a_warning_and_triton_takes_all(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    driver = load(model, **CUDA)
    assert "FlashInfer is not installed" in driver.ready.warning
    (result,) = driver.run(job(0, [4, 5, 6] * 300, 5))
    assert len(result.tokens) == 5


@pytest.mark.parametrize("tree", [True, False])
def test_graphs_equal_eager_and_write_only_their_slots(model, tree):
    def run(graphs):
        driver = load(model, **CUDA, cuda_graphs=graphs, overlap=False, tree_attention=tree)
        logits = record_logits(driver)
        check_writes(driver.runner)
        rng = random.Random(0)
        for rows in (8, 3, 5):
            jobs = [job(i, random_ids(rng, 5 + 9 * i), 4) for i in range(rows)]
            driver.run(*jobs)
        return torch.cat(logits)

    torch.testing.assert_close(run(graphs=True), run(graphs=False), atol=0, rtol=0)


def test_overlap_on_equals_overlap_off(model):
    jobs = [job(i, [10 + i] * (3 + i), 40, seed=i, **EVERYTHING) for i in range(12)]
    on = load(model, **CUDA, overlap=True).run(*jobs)
    off = load(model, **CUDA, overlap=False).run(*jobs)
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
    driver = load(model, **CUDA)
    good = job(1, [4, 5, 6], 8)
    (alone,) = driver.run(good)

    driver.runner.model.embedding[NAN_TOKEN] = torch.nan
    reads_nan = job(0, [7, NAN_TOKEN, 8], 8, **EVERYTHING)
    writes_nan = job(2, [9], 8, logit_bias={NAN_TOKEN: 100.0})
    results = driver.run(reads_nan, good, writes_nan)
    assert [result.finish for result in results] == ["error", "length", "error"]
    assert [result.tokens for result in results] == [[], alone.tokens, [NAN_TOKEN]]


def test_eight_long_prompts_are_scored_inside_the_planned_memory():
    rng = random.Random(0)
    prompts = [random_ids(rng, 8000) for _ in range(8)]
    with Engine(REAL_MODEL, device="cuda", memory_fraction=1, quiet=True) as engine:
        outputs = engine.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=5))
    assert len(outputs) == 8
    for output in outputs:
        scores = [score for score in output.prompt_logprobs if score is not None]
        assert len(scores) == 7999


@pytest.mark.parametrize("count", [3, 120], ids=["narrow", "wide"])
def test_forced_runs_stay_in_the_graph_and_score_like_transformers(model, count):
    driver = load(model, **CUDA | {"max_running": 256, "kv_tokens": 16384})
    driver.runner.attention = None  # An eager step would fail.
    sizes = record_step_sizes(driver.runner)
    lengths = (2, 12, 7)
    prompts = [[5 + i] * lengths[i % 3] for i in range(count)]
    grammar = lark("start: /([0-9]the quick brown fox, ){4}/")
    options = {"temperature": 1, "logprobs": 2, "grammar": grammar}
    jobs = [job(i, prompt, 99, seed=i, **options) for i, prompt in enumerate(prompts)]
    results = driver.run(*jobs)
    assert (max(sizes) > 256) == (count > 3)
    for result in results:
        assert result.finish == "stop"
        assert result.forced == len(result.tokens) - 4

    exact_model, rounded_model = reference_models(model)
    exact = rescore_outputs(exact_model, prompts, results)
    theirs = rescore_outputs(rounded_model, prompts, results)
    assert_as_close_as_bfloat16(output_logprobs(results), exact, theirs)


@pytest.mark.parametrize("temperature", [0, 1])
def test_guesses_are_checked_in_the_graph_and_score_like_transformers(model, temperature, keen):
    driver = load(model, **CUDA, speculate=4)
    driver.runner.attention = None  # An eager step would fail.
    rng = random.Random(0)
    prompts = [random_ids(rng, 5 + i) for i in range(6)]
    favoured = [5, 6, 7]
    biased = {"logit_bias": dict.fromkeys(favoured, 100.0)}
    grammar = lark("start: /([ab]{2,9}, the )+/")
    constrained = {"logit_bias": {67: 6.0, 68: 6.0}, "grammar": grammar}
    jobs = []
    for i, prompt in enumerate(prompts):
        options = biased if i % 2 == 0 else constrained
        jobs.append(job(i, prompt, 60, temperature=temperature, seed=i, logprobs=0, **options))
    results = driver.run(*jobs)
    stats = driver.scheduler.stats()
    assert 5 < stats.accepted_tokens < stats.drafted_tokens
    assert all(result.forced for result in results[1::2])

    exact_model, rounded_model = reference_models(model)
    exact = rescore_outputs(exact_model, prompts, results)
    theirs = rescore_outputs(rounded_model, prompts, results)
    assert_as_close_as_bfloat16(output_logprobs(results), exact, theirs)

    if temperature == 0:  # Each token is the likeliest, but for rounding.
        for prompt, result in zip(prompts[::2], results[::2], strict=True):
            logits = reference_logits(exact_model, prompt + result.tokens)[len(prompt) - 1 : -1]
            best = logits[:, favoured].amax(1)
            chosen = logits[range(len(logits)), result.tokens]
            assert (best - chosen).max() < 2 * (theirs - exact).abs().max()


@pytest.mark.parametrize(
    "options", [{"quantize": "fp8"}, {"kv_dtype": "fp8"}], ids=["weights", "kv"]
)
def test_fp8_at_load_is_as_near_as_on_the_cpu(model, options):
    prompt = random_ids(random.Random(0), 900)
    gpu = load(model, **CUDA, **options)
    (on_gpu,) = gpu.run(job(0, prompt, 60, temperature=1, seed=0, logprobs=0, prompt_logprobs=0))
    ids = prompt + on_gpu.tokens
    cpu = load(model, dtype="bfloat16", **options)
    (on_cpu,) = cpu.run(job(0, ids, 0, prompt_logprobs=0))

    ours = logprobs_of(on_gpu)
    exact = reference_logprobs(reference_model(model, torch.float32, "cuda"), ids)
    theirs = logprobs_of(on_cpu)
    prefilled = slice(None, -60)
    decoded = slice(-60, None)
    for part in (prefilled, decoded):
        assert_as_close_as_bfloat16(ours[part], exact[part], theirs[part])
