"""The sampler's distribution, against transformers' logits processors."""

from array import array
from types import SimpleNamespace

import pytest
import torch
import transformers

from driver import job
from radixlm_kernels import reference
from radixlm_srt.scheduler.step import Span
from radixlm_srt.worker.sampler import sample

VOCAB = 24
PROMPT, OUTPUT = [0, 1, 2], [2, 3, 3, 3]
LOGITS = torch.linspace(2, -2, VOCAB)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draw(request):
    device, pick = request.param, reference.pick
    if device == "cuda":
        from radixlm_kernels.sampling import pick

    def draw(options, logits=LOGITS):
        """One token for each entry of ``options``, all in one batch."""
        history = PROMPT + OUTPUT
        tokens = torch.tensor([[*history, 9, 9]] * len(options), dtype=torch.int32, device=device)
        spans = [
            Span(job(i, PROMPT, 9, **own), i, len(history) - 1, len(history), array("i"), True, None)
            for i, own in enumerate(options)
        ]
        picked, scores = sample(
            spans, logits.repeat(len(spans), 1).to(device), tokens, None, SimpleNamespace(pick=pick)
        )
        assert picked.tolist() == tokens[:, len(history)].tolist()
        return picked.cpu(), [logprob for part in scores for _, logprob in part.read()]

    return draw


def wanted_shares(temperature, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0, **edits):
    history = torch.tensor([PROMPT + OUTPUT])
    logits = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)(history, LOGITS[None].clone())
    for token in set(OUTPUT):
        logits[0, token] -= edits.get("frequency_penalty", 0) * OUTPUT.count(token) + edits.get("presence_penalty", 0)
    for token, bias in edits.get("logit_bias", {}).items():
        logits[0, token] += bias
    if edits.get("min_tokens", 0) > len(OUTPUT):
        logits[0, list(edits["stop_ids"])] = -torch.inf
    logits = transformers.TopKLogitsWarper(top_k or VOCAB)(history, logits / temperature)
    logits = transformers.MinPLogitsWarper(min_p)(history, transformers.TopPLogitsWarper(top_p)(history, logits))
    return logits[0].softmax(0)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 2.0, "top_k": 10, "top_p": 0.6},
        {"temperature": 0.8, "min_p": 0.2},
        {"temperature": 1.0, "repetition_penalty": 3.0, "top_k": 6},
        {"temperature": 1.0, "frequency_penalty": 0.5, "presence_penalty": -0.7, "logit_bias": {20: 3.0, 1: -100.0}},
        {"temperature": 1.0, "min_tokens": 5, "stop_ids": frozenset({0}), "logit_bias": {0: 100.0}},
        {"temperature": 1.0, "min_tokens": 4, "stop_ids": frozenset({0})},
    ],
)
def test_the_distribution(draw, options):
    draws, shares = 3000, wanted_shares(**options)
    counts = torch.bincount(draw([options | {"seed": seed} for seed in range(draws)])[0], minlength=VOCAB)
    possible = shares > 1e-9
    assert (counts > 0).tolist() == possible.tolist()
    chi_squared = ((counts - draws * shares).square() / (draws * shares))[possible].sum()
    assert chi_squared < 50  # p = 0.001 at 23 degrees of freedom


def test_neighbours_do_not_change_a_draw(draw):
    kinds = [{}, {"top_k": 3}, {"top_k": 9, "top_p": 0.8}, {"top_p": 0.9}, {"min_p": 0.1}, {"frequency_penalty": 2.0}]
    options = [kinds[seed % 6] | {"temperature": 1.0, "seed": 2**64 - 1 - seed} for seed in range(60)]
    assert draw(options)[0].tolist() == [draw([own])[0].item() for own in options]


def test_only_top_p_without_top_k_sorts_the_vocabulary(draw, monkeypatch):
    sorted_rows, sort = [], torch.Tensor.sort
    monkeypatch.setattr(torch.Tensor, "sort", lambda x, **options: sorted_rows.append(len(x)) or sort(x, **options))
    warm = {"temperature": 1.0}
    draw([{}, warm, warm | {"top_k": 4, "top_p": 0.5}, warm | {"min_p": 0.1}, warm | {"top_p": 0.5}])
    assert sorted_rows == [1]


def test_logprobs_are_the_models_own_and_finite(draw):
    logits = LOGITS.clone()
    logits[2:] = -torch.inf
    _, (first, second) = draw([{"logprobs": 3, "logit_bias": {1: 50.0}}, {}, {"logprobs": 0}], logits)
    likeliest, other = logits.log_softmax(0)[:2].tolist()
    assert (first.token_id, first.logprob) == (1, pytest.approx(other))
    assert [value for _, value in first.top] == pytest.approx([likeliest, other, -9999])
    assert second == (0, pytest.approx(likeliest), [])
