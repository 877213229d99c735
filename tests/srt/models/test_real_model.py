"""SmolLM2's greedy text in float32, against transformers'."""

import pytest
import torch
import transformers

from driver import job
from harness import load
from radixlm_srt import SamplingParams
from tiny import REAL_MODEL, reference_model

DOCUMENT = "Mara keeps bees on a hill above the town of Orrin. She sells the honey on Saturdays. "
PROMPTS = [DOCUMENT + "Mara lives", DOCUMENT + "On Saturdays", "The capital of France is"]
COUNT = 20


@pytest.fixture(scope="module")
def tokenizer():
    # AutoTokenizer rebuilds the pipeline from its class, and so loses the splitting of digits
    # in tokenizer.json.
    return transformers.PreTrainedTokenizerFast.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def wanted(tokenizer):
    """For each prompt, its ids and the ids that transformers writes after it."""
    model = reference_model(REAL_MODEL)
    pairs = []
    for prompt in map(tokenizer.encode, PROMPTS):
        output = model.generate(torch.tensor([prompt]), max_new_tokens=COUNT, do_sample=False)
        pairs.append((prompt, output[0, len(prompt) :].tolist()))
    return pairs


@pytest.mark.parametrize(
    "options",
    [{"overlap": False}, {"step_tokens": 7}, {"kv_tokens": 64}],
    ids=["plain", "chunked", "preempted"],
)
def test_greedy_tokens_cold_and_cached(wanted, options):
    driver = load(REAL_MODEL, dtype="float32", **options)
    jobs = [job(i, prompt, len(output)) for i, (prompt, output) in enumerate(wanted)]
    cold = driver.run(*jobs)
    cached = driver.run(*jobs)
    outputs = [output for _, output in wanted]
    assert [result.tokens for result in cold] == outputs
    assert [result.tokens for result in cached] == outputs
    assert sum(result.cached for result in cached) > sum(result.cached for result in cold)
    preempted = driver.scheduler.stats().preemptions > 0
    assert preempted == ("kv_tokens" in options)


def test_greedy_text(real_engine, tokenizer, wanted):
    outputs = real_engine.generate(PROMPTS, SamplingParams(max_tokens=COUNT, temperature=0))
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for _, ids in wanted]
    assert [output.text for output in outputs] == texts


def test_the_tokenizer_and_the_template_agree_with_transformers(real_engine, tokenizer):
    text = "B 海x🦉 ñ鬱  1234 <|im_end|>\n\n\tend "
    assert real_engine.tokenize(text) == tokenizer.encode(text)

    every_token = list(range(len(tokenizer)))
    every_text = tokenizer.backend_tokenizer.decode(every_token, skip_special_tokens=False)
    assert real_engine.detokenize(every_token) == every_text

    plain = text.replace("<|im_end|>", "")  # transformers would take it for the token.
    messages = [{"role": "user", "content": plain}, {"role": "assistant", "content": "Well,"}]
    for final in (False, True):
        theirs = tokenizer.apply_chat_template(
            messages,
            continue_final_message=final,
            add_generation_prompt=not final,
            return_dict=False,
        )
        assert real_engine.chat_prompt(messages, continue_final_message=final) == theirs


def test_no_part_of_a_stop_string_is_streamed(real_engine):
    params = SamplingParams(max_tokens=20, temperature=0, stop=", 7")
    parts = list(real_engine.stream("1, 2, 3, 4,", params))
    assert "".join(part.text for part in parts) == " 5, 6"
    assert parts[-1].finish_reason == "stop"
    assert parts[-1].matched_stop == ", 7"


def test_held_text_arrives_when_the_stop_never_completes(real_engine):
    params = SamplingParams(max_tokens=5, temperature=0, stop=" 6 apples")
    parts = real_engine.stream("1, 2, 3, 4,", params)
    assert "".join(part.text for part in parts) == " 5, 6"
