"""SGLang's routes."""

import pytest


def test_one_or_many_with_their_own_parameters(tiny_server):
    params = [{"max_new_tokens": count, "temperature": 0, "ignore_eos": True} for count in (3, 5)]
    many = tiny_server.post("/generate", text=["the fox", "a dog"], sampling_params=params)
    reasons = [result["meta_info"]["finish_reason"] for result in many]
    assert reasons == [{"type": "length", "length": 3}, {"type": "length", "length": 5}]

    ids = tiny_server.post("/tokenize", prompt="a dog")["tokens"]
    one = tiny_server.post("/generate", input_ids=ids, sampling_params=params[1])
    assert one["text"] == many[1]["text"]
    assert one["output_ids"] == many[1]["output_ids"]


def test_streamed_text_is_cumulative(tiny_server):
    params = {"max_new_tokens": 200, "sampling_seed": 0, "ignore_eos": True}
    events = tiny_server.events("/generate", text="the", sampling_params=params)
    whole = tiny_server.post("/generate", text="the", sampling_params=params)
    assert all(whole["text"].startswith(event["text"]) for event in events)

    *earlier, last = events
    assert last["text"] == whole["text"]
    assert all(event["meta_info"]["finish_reason"] is None for event in earlier)
    assert last["meta_info"]["finish_reason"] is not None


def test_the_first_logprob_is_a_number_unless_it_is_position_0(real_server):
    def scores(start):
        result = real_server.post(
            "/generate",
            text="The capital of France",
            sampling_params={"max_new_tokens": 0, "regex": None, "stop": None},
            return_logprob=True,
            logprob_start_len=start,
            return_text_in_logprobs=True,
        )
        return result["meta_info"]["input_token_logprobs"]

    everything = scores(0)
    assert everything[0] == [None, 504, "The"]
    assert scores(None)[0] == everything[0]
    assert scores(2) == [[pytest.approx(value, abs=1e-3), *rest] for value, *rest in everything[2:]]
    assert scores(-1) == scores(9) == []


def test_output_logprobs_and_alternatives(tiny_server):
    params = {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}
    result = tiny_server.post(
        "/generate", text="the", sampling_params=params, return_logprob=True, top_logprobs_num=3
    )
    entries = result["meta_info"]["output_token_logprobs"]
    ids_and_texts = [(token, text) for _, token, text in entries]
    assert ids_and_texts == [(token, None) for token in result["output_ids"]]
    likeliest = [top[0] for top in result["meta_info"]["output_top_logprobs"]]
    assert likeliest == entries


def test_flush_cache(tiny_server):
    def cached():
        params = {"max_new_tokens": 0}
        result = tiny_server.post("/generate", input_ids=[9] * 20, sampling_params=params)
        return result["meta_info"]["cached_tokens"]

    cached()
    assert cached() == 19
    assert tiny_server.post("/flush_cache")["flushed_tokens"] >= 20
    assert cached() == 0


def test_model_and_server_info(tiny_server, tiny_model):
    assert tiny_server.http.get("/get_model_info").json()["model_path"] == str(tiny_model)
    assert tiny_server.http.get("/server_info").json()["max_total_num_tokens"] == 8192


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "input_ids"),
        ({"input_ids": [-1]}, "input_ids"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"text": "a", "sampling_params": {"stop_regex": "a("}}, "stop_regex"),
        ({"text": "a", "image_data": "cat.png"}, "image_data"),
    ],
)
def test_a_bad_request_names_its_own_field(tiny_server, body, param):
    response = tiny_server.http.post("/generate", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_null_max_new_tokens_means_no_limit(tiny_server):
    params = {"max_new_tokens": None, "ignore_eos": True}
    result = tiny_server.post("/generate", input_ids=[5] * 8000, sampling_params=params)
    assert len(result["output_ids"]) == 192


@pytest.mark.parametrize(
    ("fields", "name", "remedy"),
    [
        ({"sampling_params": {"cache_salt": "a"}}, ".cache_salt", "put it beside sampling_params"),
        ({"sampling_params": {"max_tokens": 2}}, ".max_tokens", "use max_new_tokens"),
        ({"sampling_params": {"include_stop": True}}, ".include_stop", "use no_stop_trim"),
        ({"sampling_params": {"seed": 1}}, ".seed", "use sampling_seed"),
        ({"close_within_budget": True}, "close_within_budget", "put it in sampling_params"),
        ({"temperature": 0}, "temperature", "put it in sampling_params"),
        ({"max_new_tokens": 2}, "max_new_tokens", "put it in sampling_params"),
    ],
)
def test_a_field_in_the_wrong_place_is_refused(tiny_server, fields, name, remedy):
    error = tiny_server.http.post("/generate", json={"text": "a"} | fields).json()["error"]
    assert error["code"] == "unsupported_parameter"
    assert error["message"].endswith(f"{name} is not supported by this server: {remedy}")
