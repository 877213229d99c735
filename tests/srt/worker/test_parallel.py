"""Tensor parallelism gives one process's results."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch

from families import HYBRIDS, KINDS, make_kind, reference
from harness import read_spec_here
from lora import make_adapter
from quantizers import LARGE_PROJECTIONS, quantize_layers
from radixlm_kernels.attention.interface import Heads, Spans
from radixlm_kernels.attention.plain import TorchAttention
from radixlm_kernels.choose import choose_kernels
from radixlm_kernels.linear.quantized import QuantizedLinear
from radixlm_kernels.recurrent.interface import Runs, States
from radixlm_srt import Engine, EngineError, SamplingParams, StartupError
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.models.adapters.read import read_adapter
from radixlm_srt.models.adapters.seats import AdapterSeats, read_adapter_weights
from radixlm_srt.models.adapters.spec import AdapterRoom
from radixlm_srt.models.base import Places
from radixlm_srt.models.decoder import Decoder
from radixlm_srt.models.loader import Loader
from radixlm_srt.models.read import check_options
from radixlm_srt.models.sharding import ShardedDecoder, ShardLoader
from radixlm_srt.models.weights.open import open_weights
from radixlm_srt.worker.attentions import delta_heads_of
from real_heads import make_with_real_heads
from serving import all_ended, eventually
from tiny import REAL_MODEL, make_model, random_ids, reference_logprobs

CPU = torch.device("cpu")
QUANTIZED = Path(__file__).parents[2] / "quantized"
QUANTIZED_NAMES = sorted(path.parent.name for path in QUANTIZED.glob("*/config.json"))
SENTENCE = (
    "The lighthouse on Skerry Point was built in 1871, after three ships were lost in one winter. "
)
SCHEMA = {
    "type": "object",
    "properties": {
        "answer": {"enum": ["yes", "no"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["answer", "count"],
    "additionalProperties": False,
}
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
SHARE_ONE_GPU = """
import os, sys
if "radixlm_srt.worker" in sys.orig_argv:
    from radixlm_srt.worker import device
    os.environ["NCCL_HOSTID"] = str(os.getpid())
    choose = device.choose_device
    device.choose_device = lambda name, rank, ranks: choose(name, 0, 1)
"""


class ThreadRanks:
    """The collectives among threads, which start far sooner than processes."""

    backend = "threads"

    def __init__(self, rank, board, barrier):
        self.rank = rank
        self.size = len(board)
        self._board = board
        self._barrier = barrier

    def _all(self, x):
        self._board[self.rank] = x.clone()
        self._barrier.wait()
        parts = list(self._board)
        self._barrier.wait()
        return parts

    def sum(self, x):
        x.copy_(sum(self._all(x)))

    def join(self, x):
        return torch.cat(self._all(x), 1)


class Run(NamedTuple):
    model: Decoder
    logits: torch.Tensor


def run_model(folder, ranks=None, quantize=None, files=True, fp8_kv=False, adapter=None):
    """Load a model and run one prompt, whose tokens are spread over the whole vocabulary."""
    spec = read_spec_here(folder)
    own = spec.shard(ranks.size if ranks else 1)
    heads = Heads(own.attention.heads, own.attention.kv_heads, own.attention.head_size)
    kernels = choose_kernels(heads, torch.float32, CPU, False)
    kernels = replace(kernels, quantized_linear=QuantizedLinear)  # It keeps its matrix unpadded.
    paths = [str(folder / "model.safetensors")] if files else []  # With none, weights are random.
    seats = None
    if adapter:
        adapter = read_adapter("", adapter, spec)
        room = AdapterRoom(seats=1, rank=adapter.rank, matrices=frozenset(adapter.pairs))
        seats = AdapterSeats(room, kernels.adapters(1, 64, CPU), 1, torch.float32, CPU)
    with open_weights(spec, paths, torch.float32, CPU, quantize, True, fp8_kv) as weights:
        if ranks:
            model = ShardedDecoder(ShardLoader(spec, weights, kernels, 64, ranks, seats))
        else:
            model = Decoder(Loader(spec, weights, kernels, 64, seats))

    length = 12
    positions = torch.arange(length, dtype=torch.int32)
    slots = positions
    attention = TorchAttention(torch.float32, slots[None], share=False)
    rows, starts, ends = torch.tensor([[0], [0], [length]], dtype=torch.int32).numpy()
    attention.plan(Spans(rows, starts, ends), (), length)
    if seats:
        seats.write(0, read_adapter_weights(adapter, torch.float32), lambda tensor: tensor)
        seats.seat_of_row[0] = 0
        seats.plan(Spans(rows, starts, ends), length)
    recurrence = None
    if own.states:
        delta_heads = delta_heads_of(own.states[0])
        recurrence = kernels.recurrence(delta_heads, CPU, length)
        recurrence.plan(Runs(starts, ends, sources=rows, targets=rows + 1), length)
    kv = []
    for layer in own.layers:
        mixer = layer.mixer
        if mixer.cache in own.states:
            kv.append(States.allocate(delta_heads, 2, torch.float32, CPU))
            continue
        own_cache = torch.zeros(2, length, mixer.kv_heads, mixer.head_size)
        kv.append(own_cache if mixer.shares_with is None else kv[mixer.shares_with])
    tokens = positions * (spec.vocab - 1) // (length - 1)
    hidden = model.forward(tokens, [Places(positions, slots, attention, recurrence)] * len(kv), kv)
    return Run(model, model.logits(hidden))


def run_ranks(folder, size, **options):
    """`run_model` on each of ``size`` ranks."""
    board = [None] * size
    barrier = threading.Barrier(size, timeout=30)

    def run_rank(rank):
        return run_model(folder, ThreadRanks(rank, board, barrier), **options)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run_rank, range(size)))


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("llama", 2, {"attention_bias": True, "mlp_bias": True, "vocab_size": 321}),
        ("qwen2", 4, {"tie_word_embeddings": True, "vocab_size": 322}),
        ("qwen3", 2, {"num_key_value_heads": 1}),
        ("mistral", 4, {"sliding_window": 5, "num_attention_heads": 8, "num_key_value_heads": 8}),
    ],
)
def test_shards_add_up_to_the_model(tmp_path, family, size, settings):
    folder = make_model(tmp_path, family, **settings)
    whole, wanted = run_model(folder)
    for model, logits in run_ranks(folder, size):
        torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)
        assert model.spec.attention.kv_heads == max(whole.spec.attention.kv_heads // size, 1)
        assert model.embedding.untyped_storage().nbytes() < 1.02 * whole.embedding.nbytes / size


@pytest.mark.parametrize(
    ("kind", "format_name", "size"),
    [
        *((kind, None, 2) for kind in KINDS | HYBRIDS),
        ("qwen3_moe", None, 4),
        ("qwen3_moe", "awq", 2),
        ("mixtral", "gptq-act-order", 2),
        ("gpt_oss", "mxfp4", 2),
        ("gemma4_experts", "fp8-block", 2),
        ("qwen3_5", "gptq-act-order", 2),
        ("qwen3_5_moe", "fp8-block", 2),
        ("qwen3_next", "awq", 2),
    ],
)
def test_shards_of_experts_of_gemma_and_of_hybrids_add_up(tmp_path, kind, format_name, size):
    # Two ranks take 96 and 64 of an expert's 160 units, which parts a group of 64.
    units = {"intermediate_size": 160, "moe_intermediate_size": 160}
    folder = make_kind(tmp_path / "model", kind, **units)
    if format_name:
        quantize_layers(folder, format_name, LARGE_PROJECTIONS)
    wanted = run_model(folder).logits
    for _, logits in run_ranks(folder, size):
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "format_name"), [("gemma3", None), ("qwen3_5", None), ("qwen3_5", "gptq-act-order")]
)
def test_shards_of_an_adapter_add_up(tmp_path, kind, format_name):
    """With act-order, the matrices that are split by inputs are split by outputs instead."""
    folder = make_kind(tmp_path / "model", kind, num_key_value_heads=1)
    adapter = make_adapter(tmp_path / "adapter", folder, target_modules="all-linear")
    if format_name:
        quantize_layers(folder, format_name, LARGE_PROJECTIONS)
    wanted = run_model(folder, adapter=adapter).logits
    assert not torch.allclose(wanted, run_model(folder).logits, atol=0.1)
    for _, logits in run_ranks(folder, 2, adapter=adapter):
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


def assert_holds_its_share(own, whole, size):
    if hasattr(whole, "matrix"):  # One checkpoint leaves a matrix in 16 bits.
        held = own.matrix.words.untyped_storage().nbytes()
        assert held * size == whole.matrix.words.nbytes


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", QUANTIZED_NAMES)
def test_quantised_shards_add_up_and_hold_their_share(name, size):
    # Half of the MLP's 160 inputs is no whole group.
    splits_per_layer = {"awq": 1, "gptq-act-order": 2}
    whole, wanted = run_model(QUANTIZED / name)
    whole_layer = whole.layers[0]
    for model, logits in run_ranks(QUANTIZED / name, size):
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)
        layer = model.layers[0]
        assert_holds_its_share(layer.mixer.out._linear, whole_layer.mixer.out, size)
        assert_holds_its_share(layer.mlp.down._linear, whole_layer.mlp.down, size)
        assert_holds_its_share(layer.mlp.gate_up, whole_layer.mlp.gate_up, size)
        if size == 2 and name in splits_per_layer:
            splits = len(model.layers) * splits_per_layer[name]
            assert f"{splits} matrices split" in model.kernel_names["ranks"]


def test_each_rank_takes_the_kv_scales_of_its_heads():
    folder = QUANTIZED / "ct-nvfp4"
    whole = run_model(folder, fp8_kv=True).model.layers[0].mixer.kv_scales
    wanted = run_model(folder).logits  # The pool here is in float32, so scales change nothing.
    for rank, (model, logits) in enumerate(run_ranks(folder, 4, fp8_kv=True)):
        assert torch.equal(model.layers[0].mixer.kv_scales[:, 0], whole[:, rank // 2])
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


def test_ranks_round_inputs_by_a_fixed_scale_as_one_process_does():
    folder = QUANTIZED / "ct-fp8-tensor"
    wanted = run_model(folder, quantize="fp8-w8a8").logits
    for _, logits in run_ranks(folder, 2, quantize="fp8-w8a8"):
        assert (logits - wanted).abs().amax(1).median() < 1e-4


def test_weights_rounded_at_load_and_random_weights_are_sharded_too(tiny_model):
    exact = run_model(tiny_model).logits
    rounded = run_model(tiny_model, quantize="fp8").logits
    sharded = run_ranks(tiny_model, 2, quantize="fp8")[0].logits
    assert (sharded - exact).abs().mean() < 1.5 * (rounded - exact).abs().mean()

    made_up = run_ranks(QUANTIZED / "awq", 2, files=False)[0].logits
    assert made_up.shape == exact.shape
    assert made_up.isfinite().all()


def test_what_cannot_be_split_is_refused_at_start(tiny_model, tmp_path):
    message = r"4 query heads do not divide among 3 ranks. tp may be one of 1, 2, 4\."
    with pytest.raises(StartupError, match=message):
        Engine(tiny_model, tp=3)

    odd_heads = make_model(tmp_path / "a", num_attention_heads=6, num_key_value_heads=3)
    with pytest.raises(StartupError, match="3 KV heads do not divide among 2"):
        Engine(odd_heads, tp=2)

    bridged = read_spec_here(make_model(tmp_path / "b", "olmo2"))
    with pytest.raises(StartupError, match="this one is a olmo2"):
        check_options(bridged, EngineConfig(model="", tp=2))


def logprobs_of(output):
    scores = (output.prompt_logprobs or []) + output.logprobs
    return [score.logprob for score in scores if score]


def assert_same(outputs, wanted):
    for ours, theirs in zip(outputs, wanted, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.finish_reason == theirs.finish_reason
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-3)


def leader_of(engine):
    """The process of rank 0, whose children are the other ranks."""
    return psutil.Process(engine._frontend.core.process.child.pid)


def run_with_an_abort(engine, prompts, params):
    """Generate, while another request on the first prompt is aborted."""
    with engine.stream(prompts[0], SamplingParams(max_tokens=150, ignore_eos=True)) as doomed:
        parts = iter(doomed)
        next(parts)
        with ThreadPoolExecutor(1) as thread:
            outputs = thread.submit(engine.generate, prompts, params)
            next(parts)
            doomed.abort()
    return outputs.result()


def test_two_ranks_give_one_processs_results_and_fail_when_one_dies(tiny_model, tiny_engine):
    rng = random.Random(0)
    document = random_ids(rng, 60)
    prompts = [document + random_ids(rng, i + 1) for i in range(7)] + [[5, 6, 7] * 9]
    base = SamplingParams(max_tokens=60, temperature=0, logprobs=2, ignore_eos=True)
    sampled = replace(base, temperature=1, top_p=0.9, repetition_penalty=1.2)
    params = [
        *(replace(sampled, seed=seed) for seed in range(3)),
        replace(base, json_schema=SCHEMA, temperature=1, seed=1, ignore_eos=False),
        replace(base, regex="([0-9]the quick fox, ){3}", ignore_eos=False),
        replace(base, prompt_logprobs=1),
        replace(base, n=2, temperature=1, seed=2),
        replace(base, logit_bias={5: 100}),
    ]
    options = {"device": "cpu", "kv_tokens": 320, "step_tokens": 32, "speculate": 4, "quiet": True}
    with Engine(tiny_model, tp=2, **options) as engine:
        outputs = run_with_an_abort(engine, prompts, params)
        assert_same(outputs, tiny_engine.generate(prompts, params))
        alone = engine.generate(prompts[-1], params[-1])
        assert_same([alone], [tiny_engine.generate(prompts[-1], params[-1])])
        core = engine._frontend.core
        assert core.stats.preemptions
        assert core.stats.cached_tokens
        assert core.stats.accepted_tokens

        leader = leader_of(engine)
        (follower,) = leader.children()
        sockets = leader.net_connections() + follower.net_connections()
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}

        stream = engine.stream(document, replace(base, max_tokens=250, n=8))
        follower.kill()
        with pytest.raises(EngineError, match=r"Rank 1: .* killed"):
            list(stream)
        eventually(lambda: all_ended([leader]))


def test_three_ranks_of_the_real_model(real_engine):
    document = SENTENCE * 3
    prompts = [document + question for question in ("It was built in", "The ships", "As JSON: ")]
    base = SamplingParams(max_tokens=6, temperature=0, logprobs=0)
    params = [
        base,
        replace(base, temperature=0.8, seed=0),
        replace(base, json_schema=SCHEMA, max_tokens=30),
    ]
    options = {"device": "cpu", "dtype": "float32", "kv_tokens": 512, "quiet": True}
    with Engine(REAL_MODEL, tp=3, **options) as engine:
        outputs = run_with_an_abort(engine, prompts, params)
        assert_same(outputs, real_engine.generate(prompts, params))


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """Where there is only one, two ranks share it."""
    if torch.cuda.device_count() < 2:
        (tmp_path / "sitecustomize.py").write_text(SHARE_ONE_GPU)
        monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense", "gptq-act-order"])
def test_nccl_in_cuda_graphs(tmp_path, two_gpus, name):
    folder = make_model(tmp_path / "model", "qwen3", head_dim=128, hidden_size=64)
    if name != "dense":
        shutil.copytree(QUANTIZED / name, folder, dirs_exist_ok=True)
    rng = random.Random(0)
    document = random_ids(rng, 600)
    prompts = [document + random_ids(rng, i + 1) for i in range(4)]
    base = SamplingParams(max_tokens=12, temperature=1, seed=0, logprobs=0, ignore_eos=True)
    params = [
        base,
        replace(base, n=2),
        base,
        replace(base, regex="([0-9]the fox, ){2}", ignore_eos=False),
    ]
    options = {"kv_tokens": 2048, "max_running": 4, "step_tokens": 160, "quiet": True}
    with Engine(folder, device="cuda", tp=2, **options) as engine:
        kernels = engine._frontend.core.ready.kernels
        assert "nccl" in kernels["ranks"]
        assert "CUDA graphs" in kernels["steps"]
        outputs = run_with_an_abort(engine, prompts, params)
        follower = leader_of(engine).children()[0]
        follower.suspend()
        with pytest.raises(EngineError, match="stalled"):
            engine.generate(document, base)

    answered = [prompts[i] for i in (0, 1, 1, 2, 3)]  # The second prompt has two outputs.
    texts = [prompt + output.token_ids for prompt, output in zip(answered, outputs, strict=True)]
    with Engine(folder, device="cpu", dtype="float32", **options) as engine:
        exact = engine.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    errors = []
    for output, scored in zip(outputs, exact, strict=True):
        wanted = scored.prompt_logprobs[-len(output.logprobs) :]
        for ours, theirs in zip(output.logprobs, wanted, strict=True):
            errors.append(abs(ours.logprob - theirs.logprob))
    assert sum(errors) / len(errors) < 0.05
    assert max(errors) < 0.3


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "format_name"), [("gpt_oss", "mxfp4"), ("qwen3_5_moe", None)])
def test_gpus_share_experts_windows_states_and_the_tier(tmp_path, two_gpus, kind, format_name):
    folder = tmp_path / "model"
    rounded = make_with_real_heads(folder, kind, format_name)
    rng = random.Random(0)
    prompts = [random_ids(rng, 400) for _ in range(2)]  # The pool holds one.
    params = SamplingParams(max_tokens=24, temperature=1, seed=0, logprobs=0, ignore_eos=True)
    sizes = {"kv_tokens": 512, "host_kv_tokens": 4096, "max_running": 2, "step_tokens": 160}
    with Engine(folder, device="cuda", dtype="bfloat16", tp=2, quiet=True, **sizes) as engine:
        core = engine._frontend.core
        assert "CUDA graphs" in core.ready.kernels["steps"]
        outputs = [engine.generate(prompt, params) for prompt in prompts * 2]
        assert [output.cached_tokens for output in outputs] == [0, 0, 399, 399]
        assert core.stats.host_cached_tokens > 400

    exact_model = reference(rounded)
    their_model = reference(rounded, torch.bfloat16)
    for prompt, output in zip(prompts * 2, outputs, strict=True):
        ids = prompt + output.token_ids
        exact = reference_logprobs(exact_model, ids)
        # Medians, since rounding may send a token to another expert.
        our_error = (torch.tensor(logprobs_of(output)) - exact[-24:]).abs().median()
        assert our_error < 3 * (reference_logprobs(their_model, ids) - exact).abs().median()


def test_two_ranks_keep_their_states_in_step(tmp_path):
    folder = make_kind(tmp_path, "qwen3_next")
    with pytest.raises(StartupError, match="2 recurrent key heads do not divide among 4"):
        Engine(folder, tp=4)

    rng = random.Random(0)
    document = random_ids(rng, 40)
    prompts = [document + random_ids(rng, count) for count in (2, 3, 30)]
    params = SamplingParams(max_tokens=8, temperature=1, seed=0, logprobs=0, ignore_eos=True)
    with Engine(folder, tp=2, device="cpu", kv_tokens=256, step_tokens=32, quiet=True) as engine:
        outputs = engine.generate(prompts, params)
    assert [output.cached_tokens for output in outputs] == [0, 40, 40]
    model = reference(folder)
    for prompt, output in zip(prompts, outputs, strict=True):
        wanted = reference_logprobs(model, prompt + output.token_ids)[-8:]
        assert logprobs_of(output) == pytest.approx(wanted.tolist(), abs=1e-3)
