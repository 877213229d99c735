"""A state's token ids, and the mask of those that were sampled."""

import pytest
from short_programs import run

import radixlm as rl
from tiny import reference_logprobs, reference_model

KEPT = {"return_token_ids": True, "return_logprob": True, "temperature": 1}


def sampled_ids(tokens):
    return [token for token, sampled in zip(tokens.ids, tokens.sampled, strict=True) if sampled]


def drawn(state, name):
    return [token for _, token, _ in state.get_meta_info(name)["output_token_logprobs"]]


@rl.function
def rollout(s, start):
    s += start + rl.gen("a", regex="[a-z]{9}", **KEPT)
    s += "\n" + rl.select("pick", ["yes", "no"]) + "\n" + rl.gen("other", regex="[0-9]{3}")
    s += "\n" + rl.gen("b", regex="[0-9]the quick brown fox[0-9]", **KEPT)


@pytest.mark.parametrize("program", [rollout, rollout.compile()], ids=["plain", "compiled"])
def test_only_what_was_drawn_is_sampled(backend, tiny_engine, tiny_model, program):
    (state,) = program.run_batch([{"start": "fox:"}], backend=backend, seed=1)
    tokens = state.tokens()
    assert tiny_engine.detokenize(tokens.ids).removesuffix("</s>") == "<s>" + state.text()
    assert (
        tiny_engine.detokenize(sampled_ids(tokens)) == state["a"] + state["b"][0] + state["b"][-1]
    )
    assert state.get_meta_info("b")["weight_version"] == "0"

    wanted = [None, *reference_logprobs(reference_model(tiny_model), tokens.ids).tolist()]
    masked = [
        each if sampled else None for each, sampled in zip(wanted, tokens.sampled, strict=True)
    ]
    assert tokens.logprobs == pytest.approx(masked, abs=1e-3)
    assert tiny_engine.detokenize(sampled_ids(state.tokens("a"))) == state["a"]


def test_a_token_that_a_stop_string_cut_is_only_in_its_own_gen(backend, tiny_engine):
    fox = tiny_engine.tokenize(" fox")[-1]
    cut = rl.gen("cut", logit_bias={fox: 100}, stop="ox", heal=False, **KEPT)
    state = run(backend, "a:" + cut + "!" + rl.gen("next", max_tokens=2, heal=False, **KEPT))
    assert sampled_ids(state.tokens("cut")) == [fox]
    assert fox not in state.tokens().ids[:-2]
    assert sampled_ids(state.tokens()) == drawn(state, "next")


def test_a_token_that_healing_drew_again_was_given(backend, tiny_engine):
    *prompt, last = tiny_engine.tokenize("the ")
    healed = rl.gen("x", logit_bias={last: 100}, max_tokens=2, n=2, processed_logprobs=True, **KEPT)
    for tokens in run(backend, "the " + healed).tokens("x"):
        assert tokens.ids == [*prompt, last, last, last]
        assert tokens.logprobs == [None] * (len(prompt) + 1) + [0, 0]


def test_ids_are_kept_only_if_asked_for(backend):
    state = run(backend, "a:" + rl.gen("x", max_tokens=2))
    saved = rl.State.from_json(run(backend, "a:" + rl.gen("x", 2, **KEPT)).to_json())
    for read in (state.tokens, saved.tokens, lambda: state.tokens("x"), lambda: saved.tokens("x")):
        with pytest.raises(ValueError, match="return_token_ids=True"):
            read()
    with pytest.raises(rl.BackendError, match="stop_regex and return_token_ids"):
        run(backend, "a:" + rl.gen("x", stop_regex="a", return_token_ids=True))["x"]
