"""What one request may cost: the size of its reply, of its prompts, and of what it compiles."""

import orjson
import pytest

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.api import request_size, tokenizing
from radixlm_srt.api.json_pieces import CHUNK_BYTES, encode, in_chunks, json_list
from radixlm_srt.api.openai.chat import chat_call
from radixlm_srt.api.openai.completions import completion_call
from radixlm_srt.api.service import Service
from radixlm_srt.api.sglang.generate import generate_call

CHAT = {"messages": [{"role": "user", "content": "the"}]}
TOP_20 = {"logprobs": True, "top_logprobs": 20}
SCORED = {"return_logprob": True, "top_logprobs_num": 20}


@pytest.fixture
def service(tiny_engine):
    return Service(tiny_engine._frontend, model_name=None)


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (chat_call, CHAT | TOP_20 | {"n": 1024, "max_tokens": 100}, "reply could take"),
        (chat_call, CHAT | TOP_20 | {"n": 1024, "min_tokens": 100}, "reply could take"),
        (completion_call, {"prompt": ["a"] * 99, "max_tokens": 2000, "logprobs": 20}, "reply"),
        (generate_call, {"text": ["a"] * 1000} | SCORED, "reply could take"),
        (generate_call, {"text": ["a"] * 1000, "rid": "x" * 200_000}, "reply could take"),
        (chat_call, CHAT | {"n": 1024, "stop": ["x" * 1024]}, "stop has a length"),
        (chat_call, CHAT | {"n": 1024, "stop_token_ids": [5] * 1024}, "stop_token_ids has"),
        (chat_call, {"messages": CHAT["messages"] * 20_000}, "messages has more"),
        (completion_call, {"prompt": "a", "n": 1024, "max_tokens": 10**6}, "holds 4096 tokens"),
    ],
)
def test_a_request_past_a_limit_is_refused_before_it_runs(service, route, fields, cause):
    with pytest.raises(RequestError, match=cause):
        route(service, fields)


def test_an_echo_counts_by_its_bytes(service, monkeypatch):
    monkeypatch.setattr(request_size, "MAX_REPLY_BYTES", 10_000)
    fields = {"prompt": [2] * 200, "n": 10, "max_tokens": 0}
    assert len(completion_call(service, fields).choices) == 10
    with pytest.raises(RequestError, match="reply could take"):
        completion_call(service, fields | {"echo": True})


def test_without_max_tokens_the_choices_share_the_size_of_the_reply(service):
    (choice,) = chat_call(service, CHAT | TOP_20).choices
    assert choice.job.max_tokens == 4096 - choice.job.prompt_length
    choices = chat_call(service, CHAT | TOP_20 | {"n": 1024}).choices
    assert {choice.job.max_tokens for choice in choices} == {64}


def test_a_reply_is_no_larger_than_it_is_counted(tiny_server):
    fields = CHAT | TOP_20 | {"max_tokens": 50, "ignore_eos": True, "seed": 0}
    reply = tiny_server.http.post("/v1/chat/completions", json=fields)
    assert reply.json()["usage"]["completion_tokens"] == 50
    assert len(reply.content) <= 50 * (request_size.TOKEN_BYTES + 21 * request_size.LOGPROB_BYTES)


def test_what_users_send_is_under_the_limit():
    prompt = [5] * 1000
    for params in (
        SamplingParams(max_tokens=65_536, logprobs=20),
        SamplingParams(max_tokens=16_384, n=64, logprobs=0),
        SamplingParams(max_tokens=32_768, n=256),
    ):
        assert request_size.fit_request([prompt], [params], 2**17, 0) == [params]


def test_prompts_that_cannot_fit_are_never_tokenised(service, monkeypatch):
    monkeypatch.setattr(service.frontend.tokenizer, "encode", None)
    monkeypatch.setattr(service.frontend.tokenizer, "longest_token", 1000)
    text = "the quick brown fox " * 125_000
    chat = {"messages": [{"role": "user", "content": text}]}
    for route, fields in ((completion_call, {"prompt": text}), (chat_call, chat)):
        with pytest.raises(RequestError) as refusal:
            route(service, fields)
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(RequestError, match="split it"):
        generate_call(service, {"text": ["0123" * 500] * 2000})


def test_detokenize_has_a_limit_on_its_text(service, monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_TEXT_BYTES", 70)
    assert tokenizing.detokenize(service, {"tokens": [2] * 10})["text"] == "<|end|>" * 10
    with pytest.raises(RequestError, match="MiB of text"):
        tokenizing.detokenize(service, {"tokens": [[2] * 10, [2]]})


@pytest.mark.parametrize("as_list", [False, True])
def test_many_prompts_build_one_constraint(service, as_list):
    sampling = {"json_schema": {"type": "boolean"}}
    fields = {
        "text": ["a", "b", "c"],
        "cache_salt": ["1", "2", "3"],
        "sampling_params": [dict(sampling) for _ in range(3)] if as_list else sampling,
    }
    choices = generate_call(service, fields).choices
    assert len({id(choice.constraint) for choice in choices}) == 1
    assert [choice.job.cache_salt for choice in choices] == ["1", "2", "3"]


def test_a_reply_in_pieces_is_the_same_json():
    def reply(make_list):
        def row(length):
            return {"items": make_list(lambda item: [item, "\0[]"], range(length), 64)}

        return {"rows": make_list(row, [0, 64, 65, 50_000], 1), "last": 1}

    pieces = encode(reply(json_list))
    chunks = list(in_chunks(pieces))
    assert b"".join(chunks) == orjson.dumps(reply(lambda write, items, _: list(map(write, items))))
    assert max(map(len, chunks)) < CHUNK_BYTES + 2000 < sum(map(len, chunks))


def test_a_large_reply_arrives_whole(tiny_server):
    fields = {"prompt": [5] * 400, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 3}
    whole = tiny_server.post("/v1/completions", **fields)["choices"]
    events = tiny_server.events("/v1/completions", **fields)
    for choices in (whole, [event["choices"][0] for event in events]):
        assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [400] * 3


@pytest.mark.parametrize(
    ("stop_regex", "text", "matched"),
    [(r"f\w+", "the ", "fox"), (["x{2}", r"\w+$"], "the fox ", "sleeps")],
)
def test_generate_takes_stop_regex(tiny_server, stop_regex, text, matched):
    fields = {"text": "a", "sampling_params": {"regex": "the fox sleeps", "stop_regex": stop_regex}}
    events = tiny_server.events("/generate", **fields)
    for result in (tiny_server.post("/generate", **fields), events[-1]):
        assert result["text"] == text
        assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}


def test_a_stop_pattern_that_is_too_costly_is_the_requests_fault(tiny_server):
    pattern = "".join(f"(?:(?=.*{letter})|)" for letter in "abcdefghijklmno") + "z"
    fields = {"prompt": "a", "regex": "123", "stop_regex": pattern}
    reply = tiny_server.http.post("/v1/completions", json=fields)
    assert reply.status_code == 400
    assert "stop_regex" in reply.json()["error"]["message"]
