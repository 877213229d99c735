"""What a trainer reads over HTTP: token ids, and logprobs as they were sampled."""

import math

import pytest

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
SAMPLED = {"max_tokens": 12, "temperature": 1, "seed": 3, "return_token_ids": True}
MESSAGES = [{"role": "user", "content": "the fox"}]


def streamed_ids(chunks, index):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    own = [choice for choice in choices if choice["index"] == index]
    return [token for choice in own for token in choice.get("token_ids", [])]


def test_a_completions_ids(tiny_server):
    body = SAMPLED | {"prompt": ["the fox", "a dog"], "n": 2}
    reply = tiny_server.post(COMPLETIONS, **body)
    prompts = tiny_server.post("/tokenize", prompt=body["prompt"])["tokens"]
    chunks = tiny_server.events(COMPLETIONS, **body)
    assert {each["weight_version"] for each in (reply, *chunks)} == {"0"}
    for index, choice in enumerate(reply["choices"]):
        assert choice["prompt_token_ids"] == prompts[index // 2]
        assert streamed_ids(chunks, index) == choice["token_ids"]
        text = tiny_server.post("/detokenize", tokens=choice["token_ids"], skip_special_tokens=True)
        assert text["text"] == choice["text"]
    assert sum("prompt_token_ids" in chunk["choices"][0] for chunk in chunks) == 4


def test_a_chats_ids(tiny_server):
    body = SAMPLED | {"messages": MESSAGES, "n": 2}
    reply = tiny_server.post(CHAT, **body)
    first, *later = chunks = tiny_server.events(CHAT, **body)
    prompt = tiny_server.post("/tokenize", messages=MESSAGES)["tokens"]
    assert reply["prompt_token_ids"] == first["prompt_token_ids"] == prompt
    assert not any("prompt_token_ids" in chunk for chunk in later)
    ids = [choice["token_ids"] for choice in reply["choices"]]
    assert ids == [streamed_ids(chunks, index) for index in range(2)]
    assert sum(map(len, ids)) == reply["usage"]["completion_tokens"]

    plain = tiny_server.post(CHAT, messages=MESSAGES, max_tokens=1)
    assert not {"token_ids", "prompt_token_ids", "weight_version"} & {*plain, *plain["choices"][0]}


def test_processed_logprobs_follow_a_grammars_mask(tiny_server):
    body = SAMPLED | {"prompt": "a:", "regex": "[012]the quick fox[012]", "logprobs": 5}
    reply = tiny_server.post(COMPLETIONS, **body, processed_logprobs=True)
    scores = reply["choices"][0]["logprobs"]
    for token, top in zip(scores["tokens"], scores["top_logprobs"], strict=True):
        possible = {name: math.exp(value) for name, value in top.items() if value > -9999}
        assert set(possible) == (set("012") if token in "012" else {token})
        assert sum(possible.values()) == pytest.approx(1)
