"""An image gives the same answer by every way in, and a bad one gets a 400 that names the cause."""

import base64
import json
import threading

import pytest

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.commands import batch
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.frontend import images
from seeing import data_url, file_of, picture

CAT = file_of(picture(0))
DOG = file_of(picture(1))
GREEDY = {"model": "m", "temperature": 0}
CHAT = "/v1/chat/completions"


def text(words):
    return {"type": "text", "text": words}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


QUESTION = user(text("Is "), image(data_url(CAT)), text(" like "), image(data_url(DOG)))


def chat(server, messages, **fields):
    return server.post(CHAT, **GREEDY, messages=messages, max_tokens=8, **fields)


@pytest.fixture(scope="module")
def wanted(seeing_server):
    reply = chat(seeing_server, QUESTION)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def test_a_repeated_image_is_cached_and_another_of_its_size_is_not(seeing_server, wanted):
    _, length = wanted

    def cached(messages, **fields):
        usage = chat(seeing_server, messages, **fields)["usage"]
        assert usage["prompt_tokens"] == length
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached(QUESTION) == length - 1
    assert cached(QUESTION, cache_salt="other") == 0
    swapped = user(text("Is "), image(data_url(DOG)), text(" like "), image(data_url(CAT)))
    assert cached(swapped) < 30


def test_responses_take_images_and_keep_them(seeing_server, wanted, image_host):
    parts = [
        {"type": "input_text", "text": "Is "},
        {"type": "input_image", "image_url": f"http://{image_host.name}/0.png"},
        {"type": "input_text", "text": " like "},
        {"type": "input_image", "image_url": data_url(DOG), "detail": "auto"},
    ]
    create = seeing_server.client.responses.create
    first = create(**GREEDY, input=user(*parts), max_output_tokens=8)
    assert (first.output_text, first.usage.input_tokens) == wanted
    second = create(**GREEDY, input="Why?", previous_response_id=first.id, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_messages_take_images_in_turns_and_in_results(seeing_server, wanted):
    def block(file):
        data = base64.b64encode(file).decode()
        return {"type": "image", "source": {"type": "base64", "media_type": "x", "data": data}}

    def count(messages):
        return seeing_server.post("/v1/messages/count_tokens", messages=messages)["input_tokens"]

    messages = user(text("Is "), block(CAT), text(" like "), block(DOG))
    reply = seeing_server.post("/v1/messages", **GREEDY, messages=messages, max_tokens=8)
    assert (reply["content"][0]["text"], count(messages)) == wanted

    result = {"type": "tool_result", "tool_use_id": "a"}
    with_image = count(user(result | {"content": [text("x"), block(CAT)]}))
    assert with_image > count(user(result | {"content": "x"})) + 20


def test_generate_takes_image_data(seeing_server, wanted):
    prompt = "user: Is <image> like <image><|end|>\nassistant:"
    sampling = {"temperature": 0, "max_new_tokens": 8}
    both = [data_url(CAT), base64.b64encode(DOG).decode()]
    reply = seeing_server.post("/generate", text=prompt, image_data=both, sampling_params=sampling)
    assert (reply["text"], reply["meta_info"]["prompt_tokens"]) == wanted
    replies = seeing_server.post(
        "/generate", text=["a", prompt], image_data=[None, both], sampling_params=sampling
    )
    assert replies[1]["text"] == wanted[0]


def test_a_constraint_holds_after_an_image_and_a_spelled_placeholder_is_text(seeing_server):
    messages = user(image(data_url(CAT)), text("<image>"))
    reply = chat(seeing_server, messages, regex="(yes|no)", n=2)
    assert {choice["message"]["content"] for choice in reply["choices"]} <= {"yes", "no"}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"messages": user(image(data_url(CAT[:200])))}, "Image 1: The image's file is dam"),
        (CHAT, {"messages": user(image("data:image/png;base64,*"))}, "not valid base64"),
        (CHAT, {"messages": user(image(__file__))}, "must begin with data:"),
        (CHAT, {"messages": user({"type": "image_url"})}, "must be given as a URL"),
        (CHAT, {"messages": user(*[image("x")] * 65)}, "65 images"),
        ("/v1/responses", {"input": user({"type": "input_image", "file_id": "a"})}, "no files"),
        ("/generate", {"text": "a", "image_data": data_url(CAT)}, "0 of <image>"),
        ("/generate", {"input_ids": [5], "image_data": data_url(CAT)}, "needs text"),
        ("/generate", {"text": ["a", "b"], "image_data": ["x"]}, "1 entries for 2"),
    ],
    ids=range(9),
)
def test_a_bad_image_is_a_400(seeing_server, path, body, cause):
    response = seeing_server.http.post(path, json=GREEDY | body if "v1" in path else body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_text_model_refuses_an_image_by_name(tiny_server):
    response = tiny_server.http.post(CHAT, json=GREEDY | {"messages": QUESTION})
    assert response.status_code == 400
    assert "takes no images: it is a llama" in response.json()["error"]["message"]


def test_an_engine_and_a_batch_decode_each_image_once(seeing_engine, wanted, tmp_path, monkeypatch):
    decoded = []
    read = images.read_picture
    monkeypatch.setattr(images, "read_picture", lambda file: decoded.append(file) or read(file))
    path = tmp_path / "cat.png"
    path.write_bytes(CAT)
    parts = [{"type": "image", "image": path}, text(" like "), {"type": "image", "image": DOG}]
    messages = user(text("Is "), *parts)
    source = tmp_path / "in.jsonl"
    body = GREEDY | {"messages": QUESTION, "max_tokens": 8, "cache_salt": "once"}
    source.write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": body}))

    params = SamplingParams(temperature=0, max_tokens=8, cache_salt="once")
    outputs = seeing_engine.chat([messages] * 3, params)
    assert {(output.text, output.prompt_tokens) for output in outputs} == {wanted}
    with pytest.raises(RequestError, match="cannot hold an image"):
        seeing_engine.chat_prompt(messages)

    monkeypatch.setattr(batch, "Frontend", lambda config: seeing_engine._frontend)
    batch.run_batch(EngineConfig(model="m", quiet=True), source, tmp_path / "out.jsonl", "m")
    reply = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]
    assert reply["choices"][0]["message"]["content"] == wanted[0]
    assert decoded == [CAT, DOG]


def test_a_batch_decodes_no_image_on_its_loop(seeing_engine, tmp_path, monkeypatch):
    threads = []
    read = images.read_picture

    def read_and_note(file):
        threads.append(threading.current_thread())
        return read(file)

    source = {"type": "url", "url": data_url(file_of(picture(7)))}
    result = {"type": "tool_result", "tool_use_id": "a"}
    result["content"] = [{"type": "image", "source": source}]
    part = {"type": "input_image", "image_url": data_url(file_of(picture(8)))}
    bodies = {
        "/v1/messages": {"messages": user(result), "max_tokens": 1},
        "/v1/responses": {"input": user(part), "max_output_tokens": 1},
    }
    lines = [{"custom_id": url, "url": url, "body": GREEDY | body} for url, body in bodies.items()]
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr(images, "read_picture", read_and_note)
    monkeypatch.setattr(batch, "Frontend", lambda config: seeing_engine._frontend)
    assert batch.run_batch(EngineConfig(model="m", quiet=True), path, tmp_path / "out", "m") == 0
    assert len(threads) == 2
    assert threading.main_thread() not in threads
