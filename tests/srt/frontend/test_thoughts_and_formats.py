"""Reply formats and thought budgets on a running engine."""

import pytest

from radixlm_srt import Engine, RequestError, SamplingParams, StartupError
from radixlm_srt.grammar import checker
from reply_formats import tool_entries
from tiny import TEMPLATE, byte_level_tokenizer, make_model, write_tokenizer

HELLO = [{"role": "user", "content": "the fox"}]
ANSWER = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
TAGS = ["<think>", "</think>"]
HARMONY_TAGS = ["<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"]


def model_with(folder, tags, template):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(tags)
    write_tokenizer(make_model(folder), tokenizer, template)
    return folder, {tag: tokenizer.token_to_id(tag) for tag in tags}


@pytest.fixture(scope="module", params=[{}, {"jump_forward": False, "speculate": 4}], ids=str)
def thinker(request, tmp_path_factory):
    """An engine whose template opens a thought, and the id of the tag that closes it."""
    template = TEMPLATE.replace("assistant:", "assistant:<think>\n")
    folder, ids = model_with(tmp_path_factory.mktemp("thinker"), TAGS, template)
    with Engine(folder, device="cpu", kv_tokens=4096, quiet=True, **request.param) as engine:
        yield engine, ids["</think>"]


def endless_thought(close, **fields):
    """The model never closes its thought unasked, and writes only whole characters."""
    bias = {close: -100} | dict.fromkeys(range(36, 60), 15)
    return SamplingParams(logit_bias=bias, seed=0, max_tokens=60, **fields)


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_thought_has_as_many_tokens_as_its_budget(thinker, budget):
    engine, close = thinker
    free = engine.chat(HELLO, endless_thought(close, logprobs=0))
    assert close not in free.token_ids

    cut = engine.chat(HELLO, endless_thought(close, thinking_budget=budget, logprobs=0))
    newline_and_tag = [*engine.tokenize("\n")[1:], close]
    assert cut.token_ids[: budget + 2] == free.token_ids[:budget] + newline_and_tag
    assert len(cut.logprobs) == len(cut.token_ids) > budget + 2


@pytest.mark.parametrize("in_a_sandbox", [False, True])
def test_a_constraint_follows_a_thought_that_ran_out(thinker, monkeypatch, in_a_sandbox):
    engine, close = thinker
    check = checker.Checker.check
    monkeypatch.setattr(
        checker.Checker, "check", lambda *given: check(*given)._replace(heavy=in_a_sandbox)
    )
    output = engine.chat(HELLO, endless_thought(close, thinking_budget=4, json_schema=ANSWER))
    assert output.token_ids.index(close) == 5
    assert output.parsed in ({"a": True}, {"a": False})


def test_a_budget_is_idle_where_no_thought_can_come(thinker):
    engine, _ = thinker
    params = {"max_tokens": 5, "min_tokens": 5, "seed": 0}
    with_budget = engine.generate("the fox", SamplingParams(thinking_budget=0, **params))
    assert with_budget.token_ids == engine.generate("the fox", SamplingParams(**params)).token_ids
    with pytest.raises(RequestError, match="min_tokens cannot be used with thinking_budget"):
        engine.chat(HELLO, SamplingParams(thinking_budget=0, **params))


def test_a_format_is_set_by_its_option_and_brings_its_stop_tokens(tmp_path, capfd):
    folder, ids = model_with(tmp_path, HARMONY_TAGS, TEMPLATE)
    with pytest.raises(StartupError, match="reply_format must be one of"):
        Engine(folder, reply_format="gpt-oss")

    with Engine(folder, device="cpu", kv_tokens=4096, reply_format="harmony") as engine:
        assert "replies  harmony format, with thoughts" in capfd.readouterr().err
        for stop in ("<|call|>", "<|return|>"):
            output = engine.chat(HELLO, SamplingParams(logit_bias={ids[stop]: 100}))
            assert (output.token_ids, output.finish_reason) == ([ids[stop]], "stop")

        params = SamplingParams(thinking_budget=3, logit_bias={ids["<|channel|>"]: 100}, seed=0)
        tools = tool_entries({"f": ANSWER})
        output = engine.chat(HELLO, params, tools=tools, tool_choice="required")
        (call,) = output.tool_calls
        assert call.name == "f"
        assert set(call.arguments) == {"a"}
        assert output.reasoning
