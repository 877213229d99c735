"""The sampler's distribution, against transformers' logits processors."""

from array import array
from dataclasses import replace

import pytest
import torch
import transformers

from driver import job
from radixlm_kernels.choose import TORCH_KERNELS
from radixlm_srt.scheduler.step import Span
from radixlm_srt.worker.sampler import sample

VOCAB = 24
PROMPT = [0, 1, 2]
OUTPUT = [2, 3, 3, 3]
HISTORY = PROMPT + OUTPUT
LOGITS = torch.linspace(2, -2, VOCAB)


def decode_span(row, options):
    end = len(HISTORY)
    own_job = job(row, PROMPT, 9, **options)
    return Span(own_job, row, end - 1, end, slots=array("i"), samples=True, scored=None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draw(request):
    device = request.param
    kernels = TORCH_KERNELS
    if device == "cuda":
        # These need Triton.
        from radixlm_kernels.nucleus import nucleus_floors
        from radixlm_kernels.sampling import pick, pick_in_nucleus

        kernels = replace(
            kernels, pick=pick, pick_in_nucleus=pick_in_nucleus, nucleus_floors=nucleus_floors
        )

    def draw(options, logits=LOGITS):
        """One token for each entry of ``options``, all in one batch, and the logprobs asked for."""
        spans = [decode_span(row, own) for row, own in enumerate(options)]
        tokens = torch.tensor([[*HISTORY, 9, 9]] * len(spans), dtype=torch.int32, device=device)
        repeated = logits.repeat(len(spans), 1).to(device)
        picked, scores = sample(spans, repeated, tokens, None, kernels)
        assert picked.tolist() == tokens[:, len(HISTORY)].tolist()
        return picked.cpu(), [logprob for part in scores for _, logprob in part.read()]

    return draw


def wanted_shares(
    temperature,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    logit_bias=None,
    min_tokens=0,
    stop_ids=(),
):
    """Each token's probability."""
    history = torch.tensor([HISTORY])
    penalise = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)
    logits = penalise(history, LOGITS[None].clone())
    for token in set(OUTPUT):
        logits[0, token] -= frequency_penalty * OUTPUT.count(token) + presence_penalty
    for token, bias in (logit_bias or {}).items():
        logits[0, token] += bias
    if min_tokens > len(OUTPUT):
        logits[0, list(stop_ids)] = -torch.inf
    logits = logits / temperature
    logits = transformers.TopKLogitsWarper(top_k or VOCAB)(history, logits)
    logits = transformers.TopPLogitsWarper(top_p)(history, logits)
    logits = transformers.MinPLogitsWarper(min_p)(history, logits)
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
        {
            "temperature": 1.0,
            "frequency_penalty": 0.5,
            "presence_penalty": -0.7,
            "logit_bias": {20: 3.0, 1: -100.0},
        },
        {"temperature": 1.0, "min_tokens": 5, "stop_ids": frozenset({0}), "logit_bias": {0: 100.0}},
        {"temperature": 1.0, "min_tokens": 4, "stop_ids": frozenset({0})},
    ],
)
def test_the_distribution(draw, options):
    draws = 3000
    shares = wanted_shares(**options)
    picked, _ = draw([options | {"seed": seed} for seed in range(draws)])
    counts = torch.bincount(picked, minlength=VOCAB)
    possible = shares > 1e-9
    assert (counts > 0).tolist() == possible.tolist()
    expected = draws * shares
    chi_squared = ((counts - expected).square() / expected)[possible].sum()
    assert chi_squared < 50  # p = 0.001 at 23 degrees of freedom


def test_neighbours_do_not_change_a_draw(draw):
    kinds = [
        {},
        {"top_k": 3},
        {"top_k": 9, "top_p": 0.8},
        {"top_p": 0.9},
        {"min_p": 0.1},
        {"frequency_penalty": 2.0},
    ]
    options = [
        kinds[seed % 6] | {"temperature": 1.0, "seed": 2**64 - 1 - seed} for seed in range(60)
    ]
    together, _ = draw(options)
    for own, token in zip(options, together.tolist(), strict=True):
        alone, _ = draw([own])
        assert alone.item() == token


def test_top_p_after_top_k_takes_its_share_of_what_top_k_kept(draw):
    """The best two tokens hold 30% of the mass, and the best one 54% of theirs."""
    alone = [{"temperature": 1.0, "top_p": 0.5, "seed": seed} for seed in range(100)]
    picked, _ = draw(alone + [own | {"top_k": 2} for own in alone])
    assert set(picked[:100].tolist()) == {0, 1, 2, 3}
    assert set(picked[100:].tolist()) == {0}


def test_logprobs_are_the_models_own_and_finite(draw):
    logits = LOGITS.clone()
    logits[2:] = -torch.inf
    options = [{"logprobs": 3, "logit_bias": {1: 50.0}}, {}, {"logprobs": 0}]
    _, (first, second) = draw(options, logits)
    likeliest, other = logits.log_softmax(0)[:2].tolist()
    assert (first.token_id, first.logprob) == (1, pytest.approx(other))
    assert [value for _, value in first.top] == pytest.approx([likeliest, other, -9999])
    assert second == (0, pytest.approx(likeliest), [])


def test_processed_logprobs_are_those_of_the_draw(draw):
    settings = [
        {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.5},
        {"temperature": 1.5, "top_p": 0.7, "logit_bias": {9: 2.0}},
        {"temperature": 1.0, "min_p": 0.3},
    ]
    asked = {"logprobs": VOCAB, "processed_logprobs": True}
    raw = {"logprobs": 0, "temperature": 0.5}
    picked, scores = draw([*(own | asked for own in settings), asked, raw])
    *sampled, greedy, unprocessed = scores
    for own, score in zip(settings, sampled, strict=True):
        shares = torch.tensor([logprob for _, logprob in sorted(score.top)]).exp()
        torch.testing.assert_close(shares, wanted_shares(**own))
        assert score.logprob == dict(score.top)[score.token_id]
    assert (greedy.token_id, greedy.logprob) == (0, 0)
    assert unprocessed.logprob == pytest.approx(LOGITS.log_softmax(0)[picked[-1]].item())
