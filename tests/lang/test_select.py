"""`select`, against the logprobs that transformers gives."""

import math
from statistics import fmean

import pytest
import transformers

import radixlm as rl
from radixlm.scoring import LEAST_SHARE, decide
from serving import KEY
from tiny import REAL_MODEL, reference_logprobs, reference_model


@rl.function
def choose(s, text, choices, method=rl.total_probability):
    s += text + rl.select("x", choices, choices_method=method)


@pytest.fixture(scope="module")
def logprobs():
    """A function that gives the logprob of each of a choice's tokens after a text."""
    model = reference_model(REAL_MODEL)
    encode = transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode

    def of_choice(text, choice):
        after_first = reference_logprobs(model, encode(text + choice)).tolist()
        by_token = [0.0, *after_first]
        return by_token[len(encode(text)) :]

    return of_choice


def test_it_does_not_matter_which_side_has_the_space(real_backend, real_server):
    cases = [
        ("The capital of France is ", ["q#z@", "Paris"]),
        ("The capital of France is", [" q#z@", " Paris"]),
    ]
    states = []
    with rl.OpenAI("m", base_url=f"{real_server.url}/v1", api_key=KEY) as api:
        for text, choices in cases:
            states += [choose.run(text, choices, backend=each) for each in (real_backend, api)]
    first_scores = states[0].get_meta_info("x")["scores"]
    for state in states:
        assert state.text() == "The capital of France is Paris"
        assert state.get_meta_info("x")["scores"] == pytest.approx(first_scores, abs=1e-3)


def test_the_scores_follow_the_formulas(real_backend, logprobs):
    text = "The Statue of Liberty stands in"
    choices = [" New", " New York", " Old York Harbor"]
    given = [logprobs(text, choice) for choice in choices]
    alone = [logprobs("", choice) for choice in choices]
    totals = [sum(tokens) for tokens in given]
    means = [fmean(tokens) for tokens in given]
    gains = [mean - fmean(tokens) for mean, tokens in zip(means, alone, strict=True)]
    weights = [math.exp(total) for total in totals]
    probabilities = [weight / sum(weights) for weight in weights]

    for method, scores, winner in (
        (rl.total_probability, totals, " New"),
        (rl.token_length_normalized, means, " New York"),
        (rl.greedy_token_selection, None, " New York"),
        (rl.unconditional_likelihood_normalized, gains, choices[gains.index(max(gains))]),
    ):
        state = choose.run(text, choices, method, backend=real_backend)
        meta = state.get_meta_info("x")
        assert state["x"] == winner
        if scores is not None:
            assert meta["scores"] == pytest.approx(scores, abs=1e-3)
        assert meta["probabilities"] == pytest.approx(probabilities, abs=1e-3)


def test_select_is_one_request_and_computes_its_text_once(tiny_server):
    def count_responses():
        metrics = tiny_server.http.get("/metrics").text
        _, _, from_count = metrics.partition('responses_total{status="200"} ')
        return float(from_count.split()[0])

    # Compiled, it takes no lease, whose release would be another request.
    program = choose.compile(choices=[f" the fox {i}" for i in range(20)])
    with rl.RuntimeEndpoint(tiny_server.url, KEY) as backend:
        backend.flush_cache()
        before = tiny_server.stats()
        responses = count_responses()
        state = program.run("a quick dog " * 100, backend=backend)
        assert count_responses() == responses + 2  # the select, and the first read of /metrics
    after = tiny_server.stats()
    length = state.get_meta_info("x")["prompt_tokens"]
    assert after["cached_tokens"] - before["cached_tokens"] >= 19 * (length - 1)


@pytest.mark.parametrize("choices", [None, [], "ab", ["a", ""], [1]])
def test_bad_choices(choices):
    with pytest.raises(ValueError, match="choices"):
        rl.select("x", choices)


def test_a_distinct_prefix_does_not_pay_for_a_label_s_length(real_backend, real_server):
    text = "The new GPU doubles the memory bandwidth of chips.\nTopic: "
    choices = ["sports", "computer science and technology", "cooking"]
    assert choose.run(text, choices, backend=real_backend)["x"] == "cooking"
    with rl.OpenAI("m", base_url=f"{real_server.url}/v1", api_key=KEY) as api:
        for backend in (real_backend, api):
            state = choose.run(text, choices, rl.distinct_prefix_probability, backend=backend)
            assert state["x"] == "computer science and technology"


@pytest.mark.parametrize(
    ("choices", "shares"),
    [
        (["abc", "b"], [0.5, 0.25]),
        (["aab", "abb", "ba"], [0.25, 0.125, 0.25]),
        (["a", "aab", "ab"], [0.5 * (1 - 0.5 - 0.25), 0.25, 0.125]),  # "a" must not go on.
        (["ab", "ab", "b"], [0.5, 0.5, 0.25]),  # A repeat is no rival.
        (["ba"], [0.25]),
        (["a", "aa", "ab", "ac"], [0.5 * LEAST_SHARE, 0.25, 0.125, 0.125]),
    ],
)
def test_each_choice_is_scored_as_far_as_the_token_that_sets_it_apart(choices, shares):
    """Each letter is a token, with the same probability wherever it stands."""
    logprob = {"a": math.log(0.5), "b": math.log(0.25), "c": math.log(0.25)}
    entries = [[[logprob[letter], None, letter] for letter in choice] for choice in choices]
    meta = {"input_token_logprobs": entries}
    decide(rl.distinct_prefix_probability, temperature=0, seed=None, meta=meta)
    assert [math.exp(score) for score in meta["scores"]] == pytest.approx(shares)
