"""Grammar masks and forced runs in the runner's CUDA graphs, which are faked on a CPU."""

import json
from types import SimpleNamespace

import pytest

from driver import job
from harness import load


def test_forced_runs_in_graphs_equal_eager_steps(tiny_model):
    """On a CPU a "graph" is a function, so this checks how the runner lays out and reads its rows."""
    from radixlm_srt.worker.graphs import Graph

    driver, replayed = load(tiny_model, kv_tokens=8192, max_running=96), []
    runner, attention = driver.runner, driver.runner.attention

    def capture(outputs, attention_for, padding, run, quiet):
        for output in outputs:
            inputs = padding(len(output), attention)
            replay = lambda i=inputs, o=output: (replayed.append(len(o)), run(i, attention, o))  # noqa: E731
            runner.graphs._graphs.append(Graph(len(output), inputs, attention, SimpleNamespace(replay=replay), output))

    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /([0-9]the quick brown fox, ){2}/"}]})
    jobs = [job(i, [5 + i] * (2 + i % 5), 99, temperature=1, seed=i, logprobs=0, grammar=grammar) for i in range(40)]
    wanted = driver.run(*jobs)
    runner.graphs.capture, runner.attention = capture, None
    runner.capture_graphs(None, mixed=True, quiet=True)
    for ours, theirs in zip(driver.run(*jobs), wanted, strict=True):
        assert (ours.tokens, ours.forced) == (theirs.tokens, len(ours.tokens) - 2)
        assert [s.logprob for s in ours.logprobs] == pytest.approx([s.logprob for s in theirs.logprobs], abs=1e-4)
    assert min(replayed) <= 96 < max(replayed)
