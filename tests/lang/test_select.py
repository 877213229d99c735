"""`select` and the tokenisation of a program's text, against transformers."""

import math
import random
from statistics import fmean

import pytest
import transformers

import radixlm as rl
from radixlm_srt.checkpoint.hub import find_folder
from radixlm_srt.text.continuation import Continuations
from radixlm_srt.text.tokenizer import Tokenizer
from serving import KEY
from tiny import (
    REAL_MODEL,
    byte_level_tokenizer,
    reference_logprobs,
    reference_model,
    sentencepiece_tokenizer,
    write_tokenizer,
)


@rl.function
def choose(s, text, choices, method=rl.total_probability):
    s += text + rl.select("x", choices, choices_method=method)


@pytest.fixture(scope="module")
def logprobs():
    model, encode = reference_model(REAL_MODEL), transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode
    return lambda text, choice: [0.0, *reference_logprobs(model, encode(text + choice)).tolist()][len(encode(text)) :]


def test_it_does_not_matter_which_side_has_the_space(real_backend, real_server):
    with rl.OpenAI("m", base_url=f"{real_server.url}/v1", api_key=KEY) as api:
        states = [
            choose.run(text, [space + "q#z@", space + "Paris"], backend=backend)
            for text, space in (("The capital of France is ", ""), ("The capital of France is", " "))
            for backend in (real_backend, api)
        ]
    for state in states:
        assert state.text() == "The capital of France is Paris"
        assert state.get_meta_info("x")["scores"] == pytest.approx(states[0].get_meta_info("x")["scores"], abs=1e-3)


def test_the_scores_follow_the_formulas(real_backend, logprobs):
    text, choices = "The Statue of Liberty stands in", [" New", " New York", " Old York Harbor"]
    given, alone = ([logprobs(before, choice) for choice in choices] for before in (text, ""))
    totals = [sum(tokens) for tokens in given]
    for method, scores, winner in (
        (rl.total_probability, totals, " New"),
        (rl.token_length_normalized, [fmean(tokens) for tokens in given], " New York"),
        (rl.greedy_token_selection, None, " New York"),
        (
            rl.unconditional_likelihood_normalized,
            [fmean(a) - fmean(b) for a, b in zip(given, alone, strict=True)],
            None,
        ),
    ):
        state = choose.run(text, choices, method, backend=real_backend)
        meta = state.get_meta_info("x")
        assert state["x"] == (winner or choices[scores.index(max(scores))])
        assert scores is None or meta["scores"] == pytest.approx(scores, abs=1e-3)
        assert meta["probabilities"] == pytest.approx(
            [math.exp(t) / sum(map(math.exp, totals)) for t in totals], abs=1e-3
        )


def test_select_is_one_request_and_computes_its_text_once(tiny_server):
    def responses():
        return float(tiny_server.http.get("/metrics").text.partition('responses_total{status="200"} ')[2].split()[0])

    with rl.RuntimeEndpoint(tiny_server.url, KEY) as backend:
        program = choose.compile(choices=[f" the fox {i}" for i in range(20)])  # It takes no lease to end.
        backend.flush_cache()
        before, count = tiny_server.stats(), responses()
        state = program.run("a quick dog " * 100, backend=backend)
        assert responses() == count + 2
    after, length = tiny_server.stats(), state.get_meta_info("x")["prompt_tokens"]
    assert after["cached_tokens"] - before["cached_tokens"] >= 19 * (length - 1)


@pytest.mark.parametrize("choices", [None, [], "ab", ["a", ""], [1]])
def test_bad_choices(choices):
    with pytest.raises(ValueError, match="choices"):
        rl.select("x", choices)


@pytest.mark.parametrize("kind", ["real", "bytes", "sentencepiece"])
def test_text_in_chunks_has_the_ids_of_the_whole(tmp_path, kind):
    made = {"bytes": byte_level_tokenizer, "sentencepiece": sentencepiece_tokenizer}
    tokenizer = Tokenizer(write_tokenizer(tmp_path, made[kind]()) if kind in made else find_folder(REAL_MODEL, True))
    rng, continuations, texts = random.Random(0), Continuations(tokenizer), [""]
    pieces = [
        "the",
        " the",
        " fox",
        " ",
        "  ",
        "\n",
        " 12",
        "3",
        "'s",
        ".",
        "海",
        " é",
        "🦉",
        "<|end|>",
        "<|im_end|>",
        "x" * 90,
    ]
    for _ in range(150):
        base = rng.choice(texts)
        text = base[: rng.randint(0, len(base))] + "".join(rng.choices(pieces, k=rng.choice([1, 5, 400])))
        texts.append(text)
        for start in ("plain", "chat"):
            assert list(continuations.encode(text, start, "")) == tokenizer.encode([text], start == "plain")[0]
        head, rest, start = continuations.split(text, "plain", "")
        assert list(head + continuations.encode_each([rest + "fox"], start)[0]) == tokenizer.encode([text + "fox"])[0]
    assert len(continuations._chunks) > 100
    for text in ("fox", " fox", "\n\nfox", "\x01"):
        assert b"".join(map(tokenizer.token_bytes, continuations.encode(text, "more", ""))) == text.encode()
