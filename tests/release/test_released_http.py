"""The routes, request fields, reply fields and metrics that the server was released with."""

import pytest
from released import assert_holds

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = [{"role": "user", "content": "the fox"}]
LEAST = {
    CHAT: {"messages": MESSAGES},
    COMPLETIONS: {"prompt": "the fox"},
    "/generate": {"text": "the fox"},
    "/tokenize": {"prompt": "the fox"},
    "/detokenize": {"tokens": [5]},
}

SAMPLING_FIELDS = """
    n temperature top_p top_k min_p logit_bias
    frequency_penalty presence_penalty repetition_penalty
    stop stop_token_ids ignore_eos skip_special_tokens no_stop_trim
    json_schema regex choices ebnf whitespace_pattern close_within_budget
"""
OPENAI_FIELDS = f"""
    {SAMPLING_FIELDS}
    model stream stream_options max_tokens min_tokens seed
    include_stop_str_in_output cache_salt priority
    response_format structured_outputs grammar
    guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern
"""
FIELDS = {
    CHAT: f"""
        {OPENAI_FIELDS}
        messages max_completion_tokens logprobs top_logprobs
        chat_template_kwargs continue_final_message add_generation_prompt
        separate_reasoning reasoning_effort
        tools tool_choice parallel_tool_calls
    """,
    COMPLETIONS: f"{OPENAI_FIELDS} prompt logprobs echo add_special_tokens",
    "/generate": """
        text input_ids stream priority sampling_params cache_salt rid
        return_logprob logprob_start_len top_logprobs_num return_text_in_logprobs
    """,
    "/tokenize": "prompt messages",
    "/detokenize": "tokens skip_special_tokens",
}
SAMPLING_PARAMS = f"{SAMPLING_FIELDS} max_new_tokens min_new_tokens sampling_seed"
DEFAULTS = {
    CHAT: {
        "stream": False,
        "n": 1,
        "max_tokens": None,
        "logprobs": False,
        "include_stop_str_in_output": False,
        "continue_final_message": False,
        "add_generation_prompt": True,
        "separate_reasoning": True,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    },
    COMPLETIONS: {"stream": False, "max_tokens": 16, "echo": False, "add_special_tokens": True},
    "/generate": {"stream": False, "return_logprob": False, "return_text_in_logprobs": False},
    "/detokenize": {"skip_special_tokens": False},
}

SEVEN = {"const": 7}
CONSTRAINTS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SEVEN}}},
    {"json_schema": SEVEN},
    {"guided_json": SEVEN},
    {"structured_outputs": {"json": SEVEN}},
    {"regex": "7"},
    {"guided_regex": "7"},
    {"structured_outputs": {"regex": "7"}},
    {"choices": ["7"]},
    {"guided_choice": ["7"]},
    {"structured_outputs": {"choice": ["7"]}},
    {"grammar": 'root ::= "7"'},
    {"ebnf": 'root ::= "7"'},
    {"guided_grammar": 'root ::= "7"'},
    {"structured_outputs": {"grammar": 'root ::= "7"'}},
    {"structured_outputs": {"json": SEVEN, "whitespace_pattern": " "}},
]

MODEL = {"id": "m", "object": "model", "created": int, "owned_by": str, "max_model_len": 8192}
MODEL_INFO = {
    "model_path": str,
    "tokenizer_path": str,
    "served_model_name": "m",
    "model_type": "llama",
}
SERVER_INFO = MODEL_INFO | {
    "version": str,
    "device": "cpu",
    "dtype": str,
    "context_length": 8192,
    "max_total_num_tokens": 8192,
    "max_running_requests": 64,
    "kernels": object,
    "stats": object,
}
PLAIN_ROUTES = {
    "GET /health": {},
    "GET /v1/models": {"object": "list", "data": [MODEL]},
    "GET /v1/models/m": MODEL,
    "GET /get_model_info": MODEL_INFO,
    "GET /model_info": MODEL_INFO,
    "GET /get_server_info": SERVER_INFO,
    "GET /server_info": SERVER_INFO,
    "GET /flush_cache": {"flushed_tokens": int},
    "POST /flush_cache": {"flushed_tokens": int},
}
HEAD = {"id": str, "created": int, "model": "m"}
USAGE = {
    "prompt_tokens": int,
    "completion_tokens": int,
    "total_tokens": int,
    "prompt_tokens_details": {"cached_tokens": int},
    "completion_tokens_details": {"forced_tokens": int},
}
ERROR = {"message": str, "type": "invalid_request_error", "param": object, "code": object}

METRICS = {
    "time_to_first_token_seconds": "histogram",
    "inter_token_latency_seconds": "histogram",
    "requests_running": "gauge",
    "requests_waiting": "gauge",
    "prompt_tokens_total": "counter",
    "cached_tokens_total": "counter",
    "output_tokens_total": "counter",
    "cache_hit_ratio": "gauge",
    "kv_pool_tokens": "gauge",
    "kv_pool_usage_ratio": "gauge",
    "kv_pool_leased_ratio": "gauge",
    "kv_pool_cached_ratio": "gauge",
    "preemptions_total": "counter",
    "drafted_tokens_total": "counter",
    "accepted_tokens_total": "counter",
    "core_restarts_total": "counter",
    "responses_total": "counter",
}


def refusal(server, path, body, status=400):
    response = server.http.post(path, json=LEAST[path] | body)
    assert response.status_code == status, body
    assert_holds(response.json(), {"error": ERROR})
    return response.json()["error"]


@pytest.mark.parametrize("route", PLAIN_ROUTES)
def test_a_plain_route(tiny_server, route):
    response = tiny_server.http.request(*route.split())
    assert response.status_code == 200
    assert_holds(response.json(), PLAIN_ROUTES[route])


@pytest.mark.parametrize("path", FIELDS)
def test_a_request_s_schema(tiny_server, path):
    route = tiny_server.http.get("/openapi.json").json()["paths"][path]["post"]
    schema = route["requestBody"]["content"]["application/json"]["schema"]
    assert set(FIELDS[path].split()) <= schema["properties"].keys()
    assert set(schema.get("required", [])) <= LEAST[path].keys()
    for name, default in DEFAULTS.get(path, {}).items():
        assert schema["properties"][name].get("default") == default, name


# An unknown field is ignored, so only a refusal shows that a field is read. No field takes this.
WRONG = -1000.5


@pytest.mark.parametrize("path", FIELDS)
def test_every_field_is_read(tiny_server, path):
    for name in FIELDS[path].split():
        error = refusal(tiny_server, path, {name: WRONG})
        assert error["param"] == name
        assert error["code"] != "unsupported_parameter", name


def test_every_sampling_param_is_read(tiny_server):
    for name in SAMPLING_PARAMS.split():
        error = refusal(tiny_server, "/generate", {"sampling_params": {name: WRONG}})
        assert error["param"].removeprefix("sampling_params.") == name
        assert error["code"] != "unsupported_parameter", name


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=str)
def test_a_constraint_s_name(tiny_server, constraint):
    reply = tiny_server.post(CHAT, messages=MESSAGES, max_tokens=4, **constraint)
    assert reply["choices"][0]["message"]["content"] == "7"


@pytest.mark.parametrize(
    "constraint",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
    ids=str,
)
def test_the_names_for_any_object(tiny_server, constraint):
    reply = tiny_server.post(CHAT, messages=MESSAGES, max_tokens=2, **constraint)
    assert reply["choices"][0]["message"]["content"].startswith("{")


def test_a_chat_reply(tiny_server):
    token = {"token": str, "logprob": float, "bytes": list}
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": str},
        "logprobs": {"content": [token | {"top_logprobs": [token]}]},
        "finish_reason": "length",
    }
    reply = tiny_server.post(
        CHAT,
        model="default",
        messages=MESSAGES,
        max_tokens=1,
        ignore_eos=True,
        logprobs=True,
        top_logprobs=1,
        user="someone",
        metadata={},
    )
    assert_holds(reply, HEAD | {"object": "chat.completion", "choices": [choice], "usage": USAGE})


def test_a_tool_call(tiny_server):
    tool = {"type": "function", "function": {"name": "ring"}}
    call = {"id": str, "type": "function", "function": {"name": "ring", "arguments": "{}"}}
    choice = {"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
    reply = tiny_server.post(CHAT, messages=MESSAGES, tools=[tool], tool_choice=tool)
    assert_holds(reply, {"choices": [choice]})


def test_a_completion(tiny_server):
    logprobs = {
        "tokens": [str] * 17,
        "token_logprobs": [None] + [float] * 16,
        "top_logprobs": [None] + [dict] * 16,
        "text_offset": [int] * 17,
    }
    choice = {"index": 0, "text": str, "logprobs": logprobs, "finish_reason": "length"}
    reply = tiny_server.post(COMPLETIONS, prompt=[5], ignore_eos=True, echo=True, logprobs=1)
    assert_holds(reply, HEAD | {"object": "text_completion", "choices": [choice], "usage": USAGE})


@pytest.mark.parametrize(
    ("path", "kind", "part"),
    [
        (CHAT, "chat.completion.chunk", {"delta": {"role": "assistant"}}),
        (COMPLETIONS, "text_completion", {"text": str}),
    ],
)
def test_a_stream(tiny_server, path, kind, part):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = tiny_server.events(path, **LEAST[path], max_tokens=2, stream_options=options)
    head = HEAD | {"object": kind, "usage": USAGE}
    assert_holds(events[0], head | {"choices": [part | {"index": 0, "finish_reason": object}]})
    assert_holds(events[-1], head | {"choices": []})


def test_a_generate_result(tiny_server):
    entry = [float, int, str]
    meta_info = {
        "id": "mine",
        "prompt_tokens": 2,
        "cached_tokens": int,
        "completion_tokens": 128,
        "forced_tokens": 0,
        "e2e_latency": float,
        "finish_reason": {"type": "length", "length": 128},
        "input_token_logprobs": [[None, 5, str], entry],
        "input_top_logprobs": [None, [entry]],
        "output_token_logprobs": [entry] * 128,
        "output_top_logprobs": [[entry]] * 128,
    }
    reply = tiny_server.post(
        "/generate",
        input_ids=[5, 6],
        rid="mine",
        sampling_params={"ignore_eos": True},
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=1,
        return_text_in_logprobs=True,
    )
    assert_holds(reply, {"text": str, "output_ids": [int] * 128, "meta_info": meta_info})


def test_a_streamed_generate_result_that_stops(tiny_server):
    params = {"regex": "ab!c", "stop": "!"}
    *_, last = tiny_server.events("/generate", text="the", sampling_params=params)
    reason = {"type": "stop", "matched": "!"}
    assert_holds(last, {"text": "ab", "meta_info": {"finish_reason": reason}})


def test_tokenize_and_detokenize(tiny_server):
    released = {"tokens": list, "count": int, "max_model_len": 8192}
    assert_holds(tiny_server.post("/tokenize", messages=MESSAGES), released)
    reply = tiny_server.post("/tokenize", prompt="the")
    assert_holds(reply, released)
    texts = tiny_server.post("/detokenize", tokens=reply["tokens"])
    assert_holds(texts, {"prompt": "<s>the", "text": "<s>the"})


def test_the_errors(tiny_server):
    refusal(tiny_server, CHAT, {"model": "another"}, status=404)
    too_long = {"messages": [{"role": "user", "content": "a b " * 9000}]}
    assert refusal(tiny_server, CHAT, too_long)["code"] == "context_length_exceeded"
    error = refusal(tiny_server, COMPLETIONS, {"max_tokens": 9000})
    assert error["code"] == "context_length_exceeded"


def test_the_metrics(tiny_server):
    tiny_server.post(COMPLETIONS, prompt="the", max_tokens=1)
    text = tiny_server.http.get("/metrics").text
    for name, kind in METRICS.items():
        assert f"# TYPE radixlm_{name} {kind}\n" in text
    assert 'radixlm_responses_total{status="200"}' in text
