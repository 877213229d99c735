"""The openai package against a server process."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from radixlm_srt import SamplingParams
from serving import serving
from tiny import (
    REAL_MODEL,
    TEMPLATE,
    VOCAB,
    make_scripted_model,
    reference_logprobs,
    reference_model,
)

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "the fox"}]


def message_of(reply):
    return reply["choices"][0]["message"]


def text_of(reply):
    return reply["choices"][0]["text"]


def test_models(tiny_server):
    assert [model.id for model in tiny_server.client.models.list()] == ["m"]
    assert tiny_server.client.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError) as caught:
        tiny_server.client.completions.create(model="gpt-4o", prompt="a")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_seeded_choices_alone_and_among_others(real_server):
    def ask(**options):
        reply = real_server.client.completions.create(
            model="m", prompt="Once", max_tokens=10, temperature=1, **options
        )
        return [choice.text for choice in reply.choices]

    alone = ask(seed=11, n=4)
    with ThreadPoolExecutor(8) as threads:
        others = [threads.submit(ask) for _ in range(8)]
        assert ask(seed=11, n=4) == alone
    assert len(set(alone)) > 1
    assert len({other.result()[0] for other in others}) > 1


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"frequency_penalty": -2},
        {"presence_penalty": 2},
        {"repetition_penalty": 5},
        {"logit_bias": {70: 8}},
        {"stop_token_ids": list(range(100))},
        {"stop": ["e", "o"]},
        {"logit_bias": {1: 100}, "min_tokens": 5},
        {"logit_bias": {1: 100}, "ignore_eos": True, "skip_special_tokens": False},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_field_has_its_effect_on_every_route(tiny_server, tiny_engine, options):
    ids = tiny_engine.chat_prompt(HELLO)
    base = {"seed": 1, "max_tokens": 60}
    wanted = tiny_engine.generate(ids, SamplingParams(**base, **options)).text
    assert wanted != tiny_engine.generate(ids, SamplingParams(**base)).text

    chat = tiny_server.post(CHAT, messages=HELLO, **base, **options)
    assert message_of(chat)["content"] == wanted
    completion = tiny_server.post(COMPLETIONS, prompt=ids, **base, **options)
    assert text_of(completion) == wanted

    native = {"sampling_seed": 1, "max_new_tokens": 60, **options}
    if "min_tokens" in native:
        native["min_new_tokens"] = native.pop("min_tokens")
    assert tiny_server.post("/generate", input_ids=ids, sampling_params=native)["text"] == wanted


def test_nulls_parts_and_the_developer_role(tiny_server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "c"},
    ]
    nulls = {"stop": None, "seed": None, "tools": None, "n": None}
    reply = tiny_server.post(CHAT, messages=messages, max_completion_tokens=2, **nulls)
    ids = tiny_server.post("/tokenize", messages=messages)["tokens"]
    assert tiny_server.post("/detokenize", tokens=ids)["prompt"] == (
        "<s>system: a\nb<|end|>\n"
        'assistant: <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|end|>\n'
        "user: <tool_response>\nc\n</tool_response><|end|>\n"
        "assistant:"
    )
    assert ChatCompletion.model_validate(reply).usage.prompt_tokens == len(ids)
    assert tiny_server.post(COMPLETIONS, prompt="<s>the")["usage"]["prompt_tokens"] == 2


def test_continue_final_message(tiny_server):
    messages = [*HELLO, {"role": "assistant", "content": "the "}]
    rendered = "user: the fox<|end|>\nassistant: the "
    options = {"max_tokens": 9, "temperature": 0}
    reply = tiny_server.post(CHAT, messages=messages, continue_final_message=True, **options)
    wanted = tiny_server.post(COMPLETIONS, prompt=rendered, **options)
    assert message_of(reply)["content"] == text_of(wanted)


@pytest.mark.parametrize(
    "stream_options",
    [None, {"include_usage": True}, {"include_usage": True, "continuous_usage_stats": True}],
)
def test_three_streamed_choices(tiny_server, stream_options):
    salt = f"three {stream_options}"
    request = {"messages": HELLO, "n": 3, "seed": 2, "max_tokens": 20, "cache_salt": salt}
    chunks = tiny_server.events(CHAT, **request, stream_options=stream_options)
    whole = tiny_server.post(CHAT, **request)

    entries = []
    for chunk in chunks:
        entries += ChatCompletionChunk.model_validate(chunk).choices
    for choice in whole["choices"]:
        own = [entry for entry in entries if entry.index == choice["index"]]
        assert own[0].delta.role == "assistant"
        assert "".join(entry.delta.content or "" for entry in own) == choice["message"]["content"]
        *earlier, last = own
        assert all(entry.finish_reason is None for entry in earlier)
        assert last.finish_reason == choice["finish_reason"]

    assert whole["usage"]["prompt_tokens"] == tiny_server.post("/tokenize", messages=HELLO)["count"]
    if stream_options:
        closing = chunks.pop()
        assert closing["choices"] == []
        assert closing["usage"] == whole["usage"] | {"prompt_tokens_details": {"cached_tokens": 0}}
    assert all(chunk["choices"] for chunk in chunks)
    continuous = "continuous_usage_stats" in (stream_options or {})
    assert {bool(chunk.get("usage")) for chunk in chunks} == {continuous}


def test_batched_prompts_with_echo(tiny_server):
    request = {"model": "m", "prompt": ["the fox", "a dog"], "n": 2, "seed": 0, "max_tokens": 5}
    plain = [choice.text for choice in tiny_server.client.completions.create(**request).choices]
    texts = [""] * 4
    for chunk in tiny_server.client.completions.create(**request, echo=True, stream=True):
        choice = chunk.choices[0]
        texts[choice.index] += choice.text
    prompts = ["the fox", "the fox", "a dog", "a dog"]
    assert texts == [prompt + text for prompt, text in zip(prompts, plain, strict=True)]


def test_scoring_cold_and_cached(real_server):
    prompts = [[504, 3575, 282, 4649, 314, 7042], [504, 3575, 282, 2700, 314]]
    reference = reference_model(REAL_MODEL)
    for _ in range(2):
        reply = real_server.client.completions.create(
            model="m", prompt=prompts, echo=True, logprobs=1, max_tokens=0
        )
        assert reply.usage.completion_tokens == 0
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            first, *rest = choice.logprobs.token_logprobs
            assert first is None
            assert choice.logprobs.top_logprobs[0] is None
            wanted = reference_logprobs(reference, prompt)
            torch.testing.assert_close(torch.tensor(rest), wanted, atol=1e-3, rtol=0)
            assert "".join(choice.logprobs.tokens) == choice.text
    assert reply.choices[0].text == "The capital of France is Paris"


def test_no_part_of_a_stop_is_sent(real_server):
    chunks = real_server.client.completions.create(
        model="m", prompt="1, 2, 3, 4,", stop=[", 7"], temperature=0, stream=True
    )
    entries = [chunk.choices[0] for chunk in chunks]
    assert "".join(entry.text for entry in entries) == " 5, 6"
    assert entries[-1].finish_reason == "stop"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = make_scripted_model(tmp_path_factory.mktemp("thinker"), "<think>AB</think>\nC海🦉")
    (folder / "mine.jinja").write_text(TEMPLATE + "{{ opening }}")
    with serving(folder, "--kv-tokens", 512, "--chat-template", folder / "mine.jinja") as server:
        yield server


@pytest.mark.parametrize("variables", [{}, {"opening": "<think>"}])
def test_a_thought_goes_to_reasoning_content(thinker, variables):
    request = {"messages": HELLO, "temperature": 0, "chat_template_kwargs": variables}
    reply = thinker.post(CHAT, **request)
    assert message_of(reply)["reasoning_content"] == "AB"
    assert message_of(reply)["content"] == "C海🦉"
    assert reply["usage"]["completion_tokens"] == (13 if variables else 14)

    deltas = [chunk["choices"][0]["delta"] for chunk in thinker.events(CHAT, **request)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "AB"
    assert "".join(delta.get("content", "") for delta in deltas) == "C海🦉"


@pytest.mark.parametrize("content", ["<think>A", [{"type": "text", "text": "<think>A"}]])
def test_a_continued_reply_may_be_inside_its_thought(thinker, content):
    messages = [*HELLO, {"role": "assistant", "content": content}]
    reply = thinker.post(CHAT, messages=messages, temperature=0, continue_final_message=True)
    assert message_of(reply)["reasoning_content"] == "B"
    assert message_of(reply)["content"] == "C海🦉"


def test_logprobs_carry_real_bytes_and_offsets(thinker):
    chat = thinker.client.chat.completions
    request = {"messages": HELLO, "temperature": 0, "logprobs": True, "top_logprobs": 20}
    (choice,) = chat.create(model="m", **request, extra_body={"separate_reasoning": False}).choices
    entries = choice.logprobs.content
    assert choice.message.content == "<think>AB</think>\nC海🦉"
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert entries[6].token == "bytes:\\xe6"
    for entry in entries:
        assert len(entry.top_logprobs) == 20
        assert entry.top_logprobs[0].logprob == entry.logprob

    streamed = []
    for chunk in chat.create(model="m", **request, stream=True):
        logprobs = chunk.choices[0].logprobs
        if logprobs:
            streamed += logprobs.content
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in entries]

    (choice,) = thinker.client.completions.create(
        model="m", prompt="the\n", temperature=0, echo=True, logprobs=0
    ).choices
    assert choice.text == "the\nC海🦉"
    assert choice.logprobs.text_offset == [0, 0, 3, 4, 5, 5, 5, 6, 6, 6, 6, 7]


def user_says(content):
    return {"messages": [{"role": "user", "content": content}]}


BAD_PROMPTS = ("", [], [[]], [VOCAB], [-1], [1, "a"], None, 5)
IMPOSSIBLE_FUNCTION = {"name": "f", "parameters": {"not": {}}, "strict": True}
BROKEN_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/x"}}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *((COMPLETIONS, {"prompt": prompt}, "prompt") for prompt in BAD_PROMPTS),
        (COMPLETIONS, {"prompt": [None]}, "prompt[0]"),
        (COMPLETIONS, {"prompt": "word " * 20_000, "stream": True}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "prompt"),
        (COMPLETIONS, {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20}, "prompt"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        *((CHAT, {"logit_bias": {token: 1}}, "logit_bias") for token in (VOCAB, -1, "null")),
        (CHAT, {"logit_bias": {5: None}}, "logit_bias"),
        *((CHAT, {"stop_token_ids": [token]}, "stop_token_ids") for token in (VOCAB, -1)),
        (CHAT, {"stop_token_ids": [None]}, "stop_token_ids[0]"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, user_says("word " * 20_000) | {"stream": True}, "messages"),
        (CHAT, {"messages": [{"role": "boss", "content": "a"}]}, "messages[0].role"),
        (CHAT, user_says([{"type": "input_audio"}]), "messages[0].content"),
        (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"n": 1025}, "n"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
        (CHAT, {"tools": [{"function": IMPOSSIBLE_FUNCTION}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": BROKEN_FORMAT}, "response_format"),
        (CHAT, {"guided_regex": "[q-", "stream": True}, "guided_regex"),
        (CHAT, {"regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (CHAT, {"regex": "[0-9]{9}", "max_tokens": 8, "close_within_budget": True}, "max_tokens"),
        (
            CHAT,
            {"structured_outputs": {"structural_tag": "x"}},
            "structured_outputs.structural_tag",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_a_400_that_names_the_parameter(tiny_server, path, fields, param):
    valid = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
    response = tiny_server.http.post(path, json=valid | fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert error["param"] == param


def test_an_unknown_field_is_logged_once(tiny_server):
    for _ in range(3):
        tiny_server.post(COMPLETIONS, prompt="a", max_tokens=1, temprature=0)
    assert tiny_server.log().count("'temprature'") == 1


def test_a_prompt_that_ends_inside_a_character(thinker):
    ids = thinker.post("/tokenize", prompt="C海")["tokens"][:-1]
    request = {"prompt": ids, "echo": True, "temperature": 0}
    assert text_of(thinker.post(COMPLETIONS, **request, max_tokens=0)) == "<s>C"
    assert text_of(thinker.post(COMPLETIONS, **request, max_tokens=1)) == "<s>C海"
