"""Whole models on Triton's kernels in its interpreter: their logits, and what starts early."""

from dataclasses import replace

import pytest
import torch
from early_starts import following_launches
from small_attention import small_tree_attention

from driver import job
from families import assert_matches, make_kind
from harness import load
from lora import make_adapter
from quantizers import quantize_layers
from radixlm_kernels import choose
from radixlm_kernels.linear.fused import FusedLinear
from radixlm_kernels.norm import rms_norm
from radixlm_srt.worker.attentions import Attentions, heads_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


def triton_kernels(heads, dtype, device, fuse_linear, may_round):
    kernels = choose._triton_kernels(heads, dtype, device, fuse_linear)
    return replace(kernels, linear=FusedLinear, gpu_attention=False)


@pytest.fixture(autouse=True)
def on_tritons_kernels(monkeypatch):
    monkeypatch.setattr(choose, "_attention_obstacle", lambda *_: None)
    monkeypatch.setattr("radixlm_srt.worker.startup.choose_kernels", triton_kernels)


def load_with_tree_attention(folder, **options):
    driver = load(folder, **options)
    runner = driver.runner

    def tree_attention(kind):
        window = kind.cache.window
        table = runner.tables.slots_for(window)
        return small_tree_attention(heads_of(kind), table, window=window)

    runner.attention = Attentions(runner.kinds, tree_attention)
    return driver


@pytest.mark.parametrize(
    ("kind", "format_name", "own_kernel"),
    [
        ("gemma4_experts", "fp8-block", "_add_normed"),
        ("gpt_oss", "mxfp4", "combine"),
        ("qwen3_5", "gptq", "tile_product"),
    ],
)
def test_a_family(tmp_path, kind, format_name, own_kernel):
    folder = make_kind(tmp_path / "model", kind)
    wanted = quantize_layers(folder, format_name)
    driver = load_with_tree_attention(folder)
    with following_launches() as stream:
        assert_matches(driver, wanted, length=4)
    assert not stream.faults
    assert {"attend", own_kernel} <= stream.early_kernels


@pytest.mark.parametrize(
    ("quantize", "own_kernel"), [(None, "vector_product"), ("fp8-w8a8", "round_inputs")]
)
def test_an_adapter_reads_nothing_too_early(tmp_path, tiny_model, quantize, own_kernel):
    adapters = {"a": make_adapter(tmp_path, tiny_model)}
    driver = load_with_tree_attention(tiny_model, lora=adapters, quantize=quantize)
    with following_launches() as stream:
        driver.run(job(0, [5, 6, 7], 2, lora="a"))
        driver.run(job(1, [5, 6, 7], 2))
    assert not stream.faults
    assert {"shrink", own_kernel} <= stream.early_kernels


def test_gains_from_the_launch_just_before_are_found_out():
    x = torch.ones(3, 48)
    with following_launches() as stream:
        rms_norm(x, torch.ones(48), 1e-5)
    (fault,) = stream.faults
    assert "reads what aten.ones.default writes, before its wait" in fault
