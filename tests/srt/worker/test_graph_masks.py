"""Grammar masks and forced runs in the runner's CUDA graphs, which are faked on a CPU."""

import pytest

from driver import job, lark
from harness import fake_graphs, load

GRAMMAR = lark("start: /([0-9]the quick brown fox, ){2}/")
MAX_RUNNING = 96


def test_forced_runs_in_graphs_equal_eager_steps(tiny_model, monkeypatch):
    driver = load(tiny_model, kv_tokens=8192, max_running=MAX_RUNNING)
    options = {"temperature": 1, "logprobs": 0, "grammar": GRAMMAR}
    jobs = [job(i, [5 + i] * (2 + i % 5), 99, seed=i, **options) for i in range(40)]
    wanted = driver.run(*jobs)

    sizes = fake_graphs(driver.runner, monkeypatch)
    for ours, theirs in zip(driver.run(*jobs), wanted, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.forced == len(ours.tokens) - 2
        eager_scores = [score.logprob for score in theirs.logprobs]
        assert [score.logprob for score in ours.logprobs] == pytest.approx(eager_scores, abs=1e-4)
    assert min(sizes) <= MAX_RUNNING < max(sizes)
