"""Constrained generation through the engine: whatever the model does, the result is valid."""

import dataclasses
import datetime
import enum
import json
import random
import re
import shutil
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

from driver import job
from harness import load
from radixlm_srt import Engine, GenerationError, RequestError, SamplingParams
from random_schemas import random_schema
from tiny import (
    EOS,
    make_scripted_model,
    reference_logprobs,
    reference_model,
    sentencepiece_tokenizer,
    write_tokenizer,
)

QUIET = {"device": "cpu", "quiet": True}
FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def cramped(tiny_model):
    """An engine whose pool is so small that it preempts."""
    with Engine(tiny_model, kv_tokens=230, step_tokens=24, **QUIET) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(tiny_model):
    """A roomy engine with its optimisations off."""
    switches = {"overlap": False, "prefix_cache": False, "jump_forward": False}
    with Engine(tiny_model, kv_tokens=8192, **switches, **QUIET) as engine:
        yield engine


def shortest_length(engine, **constraint):
    """The tokens that the shortest document takes, read from the refusal of a budget of none."""
    try:
        engine.generate("a", SamplingParams(max_tokens=0, close_within_budget=True, **constraint))
    except RequestError as error:
        return int(re.search(r"needs (\d+) tokens", str(error))[1])
    return 0


def random_params(rng, engine, seed):
    """A random schema that can fit the cramped pool, with a random budget and scoring."""
    while True:
        schema = random_schema(rng)
        shortest = shortest_length(engine, json_schema=schema)
        if shortest <= 160:
            break
    close = rng.random() < 0.6
    budget = shortest + rng.choice([0, 1, 5, 30]) if close else rng.choice([3, 100])
    return SamplingParams(
        json_schema=schema,
        max_tokens=budget,
        close_within_budget=close,
        temperature=2,
        seed=seed,
        logprobs=rng.choice([None, 1]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )


def assert_scores_match(reference, prompt, output):
    assert [score.token_id for score in output.logprobs] == output.token_ids
    prompt_scores = output.prompt_logprobs[1:] if output.prompt_logprobs else []
    scores = torch.tensor([score.logprob for score in prompt_scores + output.logprobs])
    wanted = reference_logprobs(reference, prompt + output.token_ids)[-len(scores) :]
    torch.testing.assert_close(scores, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(2))
def test_random_schemas_in_a_pool_that_preempts(cramped, plain, tiny_model, seed):
    rng = random.Random(seed)
    prompts = []
    params = []
    for i in range(40):
        params.append(random_params(rng, plain, seed=i))
        prompts.append([5 + i % 3] * rng.randint(1, 30))
    outputs = cramped.generate(prompts, params)
    unhurried = plain.generate(prompts, params)
    reference = reference_model(tiny_model)

    for prompt, own, output, wanted in zip(prompts, params, outputs, unhurried, strict=True):
        assert output.token_ids == wanted.token_ids
        assert output.finish_reason == wanted.finish_reason
        assert len(output.token_ids) <= own.max_tokens
        if output.finish_reason == "stop" or own.close_within_budget:
            formats = jsonschema.FormatChecker()
            jsonschema.validate(output.parsed, own.json_schema, format_checker=formats)
        if own.logprobs:
            assert_scores_match(reference, prompt, output)
    assert cramped._frontend.core.stats.preemptions
    assert sum(output.forced_tokens for output in outputs) > 100
    assert {output.finish_reason for output in outputs} == {"stop", "length"}


@pytest.mark.parametrize(
    ("schema", "document"),
    [
        (
            {"type": "object", "properties": {"maybe": {}, "must": {}}, "required": ["must"]},
            '{"must": 0}',
        ),
        ({"type": "array", "items": {"enum": ["a long one", "b"]}, "minItems": 2}, '["b", "b"]'),
        ({"type": "string", "minLength": 3}, '"aaa"'),
        (
            {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "minItems": 1}, {"type": "null"}]},
            "null",
        ),
    ],
)
def test_the_tightest_budget_gives_the_shortest_document(tiny_engine, schema, document):
    budget = len(tiny_engine.tokenize(document)) - 1  # less BOS
    assert shortest_length(tiny_engine, json_schema=schema) == budget
    params = SamplingParams(json_schema=schema, max_tokens=budget, close_within_budget=True)
    jsonschema.validate(tiny_engine.generate("a", params).parsed, schema)


def test_closing_changes_nothing_while_there_is_room(plain):
    rng = random.Random(9)
    schemas = [random_schema(rng) for _ in range(30)]
    params = [
        SamplingParams(json_schema=schema, max_tokens=200, seed=i)
        for i, schema in enumerate(schemas)
    ]
    closing = [dataclasses.replace(own, close_within_budget=True) for own in params]
    prompts = ["a"] * len(params)
    pairs = zip(plain.generate(prompts, params), plain.generate(prompts, closing), strict=True)
    finished = [(free, closed) for free, closed in pairs if free.finish_reason == "stop"]
    assert len(finished) > 15
    assert all(free.text == closed.text for free, closed in finished)


def test_a_forced_run_takes_one_step_and_counts_like_any_tokens(tiny_engine, monkeypatch):
    run = "the quick brown fox jumps over the lazy dog " * 3
    core = tiny_engine._frontend.core
    deliver = core._deliver
    steps = []

    def record_and_deliver(progress):
        steps.append(progress)
        deliver(progress)

    with monkeypatch.context() as patch:
        patch.setattr(core, "_deliver", record_and_deliver)
        output = tiny_engine.generate("a", SamplingParams(regex=f"[0-9]{run}[0-9]", logprobs=0))
    assert output.token_ids[1:-1] == tiny_engine.tokenize(run)[1:]
    assert output.forced_tokens == len(output.token_ids) - 2 > 20
    assert len(steps) < 8

    stopped = tiny_engine.generate("a", SamplingParams(regex=run, stop=" fox"))
    assert stopped.text == "the quick brown"

    cut = tiny_engine.generate("a", SamplingParams(regex=run, max_tokens=4))
    assert len(cut.token_ids) == cut.forced_tokens == 4
    assert cut.finish_reason == "length"
    assert cut.prompt_tokens == 2
    with pytest.raises(ValueError, match="cut short"):
        assert cut.parsed


def test_a_stop_string_leaves_nothing_to_parse(tiny_engine):
    with pytest.raises(ValueError, match="cut short"):
        _ = tiny_engine.generate("a", SamplingParams(regex="abc,def", stop=",")).parsed


@pytest.mark.parametrize("engine", ["real_engine", "tiny_engine", "plain"])
def test_split_characters_stream_whole(request, engine):
    stream = request.getfixturevalue(engine).stream
    text = "B 海x🦉 ñ鬱"
    parts = list(stream("Say:", SamplingParams(regex=text)))
    assert "".join(part.text for part in parts) == text
    assert parts[-1].parsed == text

    parts = stream("Say:", SamplingParams(regex="城市:(北京|北亭)"))
    assert "".join(part.text for part in parts) in ("城市:北京", "城市:北亭")


def test_whitespace_is_fixed_or_bounded(real_engine):
    flag = {"type": "object", "properties": FLAG["properties"], "required": ["ok"]}
    eager_for_blanks = {198: 100, 216: 100}
    params = SamplingParams(json_schema=flag, logit_bias=eager_for_blanks, temperature=0)
    assert real_engine.generate("Is it ok?", params).text in ('{"ok": true}', '{"ok": false}')

    loose = FLAG | {"x-guidance": {"whitespace_flexible": True, "lenient": True}}
    params = dataclasses.replace(params, json_schema=loose, whitespace_pattern=r"\s*")
    output = real_engine.generate("Is it ok?", params)
    assert output.finish_reason == "stop"
    assert re.fullmatch(r'\{"ok":\s{0,9}(true|false)\}', output.text)


def test_special_tokens_never_appear_inside_a_value(tiny_engine):
    eager_for_specials = dict.fromkeys(range(3), 100)
    schema = {"type": "string", "minLength": 9, "maxLength": 9}
    params = SamplingParams(json_schema=schema, logit_bias=eager_for_specials)
    string = tiny_engine.generate("a", params)
    assert min(string.token_ids) > 2
    assert len(string.parsed) == 9

    spelled = tiny_engine.generate("a", SamplingParams(choices=["a</s>b<|end|>"]))
    assert min(spelled.token_ids) > 2
    assert spelled.text == "a</s>b<|end|>"

    params = SamplingParams(regex="[0-9]+", logit_bias=eager_for_specials)
    assert tiny_engine.generate("a", params).token_ids[1:] == [EOS]


def test_a_byte_that_the_vocabulary_lacks_is_an_error_not_a_gap(real_engine):
    with pytest.raises(GenerationError, match="grammar could not go on"):
        real_engine.generate("a", SamplingParams(regex="a\x04b"))


def test_a_sentencepiece_tokenizer(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    write_tokenizer(folder, sentencepiece_tokenizer())
    text = "the fox海 the"
    schema = {"type": "array", "items": FLAG, "minItems": 2}
    params = SamplingParams(json_schema=schema, n=8, max_tokens=40, close_within_budget=True)
    with Engine(folder, kv_tokens=512, **QUIET) as engine:
        assert engine.generate("the", SamplingParams(regex=text)).text == text
        for output in engine.generate("the", params):
            jsonschema.validate(output.parsed, schema)


class Colour(enum.Enum):
    RED = "red"
    DARK_RED = "red, but dark"


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    colour: Colour
    friend: "Pet | None" = None


@dataclasses.dataclass
class Point:
    x: int
    on: datetime.date


@pytest.mark.parametrize(
    "kind", [Pet, Point, Colour, int, float, bool, str, list[int], Literal["a", "b"], Literal[1, 2]]
)
def test_python_types(tiny_engine, kind):
    params = SamplingParams(output_type=kind, max_tokens=80, close_within_budget=True, n=4, seed=0)
    adapter = pydantic.TypeAdapter(kind)
    for output in tiny_engine.generate("a", params):
        assert adapter.validate_python(output.parsed, strict=True) == output.parsed


def test_outlines_terms_choices_and_grammars(tiny_engine):
    from outlines import types

    def parsed(**constraint):
        params = SamplingParams(max_tokens=30, close_within_budget=True, n=16, seed=0, **constraint)
        return [output.parsed for output in tiny_engine.generate("a", params)]

    names = parsed(output_type="id-" + types.digit.exactly(2))
    assert all(re.fullmatch(r"id-\d\d", name) for name in names)

    flags = parsed(output_type=types.JsonSchema(json.dumps(FLAG)))
    assert {type(flag["ok"]) for flag in flags} == {bool}

    choices = ['a"\\.', 'a"\\.é\n']
    assert set(parsed(choices=choices, temperature=50, logit_bias={EOS: 1})) == set(choices)

    lark = 'start: "(" start ")" | "1" | start "+" start'
    gbnf = 'root ::= "(" root ")" | [1-3] ("+" root)?'
    for constraint in ({"grammar": lark}, {"grammar": gbnf}, {"output_type": types.CFG(lark)}):
        assert all(eval(text) >= 1 for text in parsed(**constraint))


@pytest.mark.parametrize("variables", [{}, {"opening": "<think>"}])
def test_the_grammar_starts_after_the_thought(tmp_path, variables):
    template = (
        "{{ messages[0].content }}{% if add_generation_prompt %} reply:{{ opening }}{% endif %}"
    )
    model = make_scripted_model(tmp_path, "<think>AB</think>\nC", template)
    messages = [{"role": "user", "content": "the"}]
    params = SamplingParams(json_schema=FLAG, temperature=0)
    tight = dataclasses.replace(params, max_tokens=16, close_within_budget=True)
    with Engine(model, kv_tokens=256, **QUIET) as engine:
        output = engine.chat(messages, params, chat_template_kwargs=variables)
        assert output.text.removeprefix("<think>").startswith("AB</think>\n\n{")
        assert "ok" in output.parsed
        assert engine.generate("the", params).text.startswith("{")
        assert engine.generate("the reply:<think>A", params).text.startswith("B</think>\n\n{")
        assert "ok" in engine.chat(messages, tight, chat_template_kwargs=variables).parsed


def test_lanes_and_an_early_commit_change_nothing(tiny_model, monkeypatch):
    lark = "start: /([0-9a-z]{1,3}the quick brown fox, ){3}/"
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
    jobs = [job(i, [5 + i], 80, temperature=1, seed=i, grammar=grammar) for i in range(40)]
    wanted = load(tiny_model, kv_tokens=4096).run(*jobs)

    monkeypatch.setattr("os.cpu_count", lambda: 8)
    driver = load(tiny_model, kv_tokens=4096)
    rng = random.Random(0)
    driver.runner.is_idle = lambda: rng.random() < 0.5
    assert [result.tokens for result in driver.run(*jobs)] == [result.tokens for result in wanted]
    lanes = driver.core._compiler._cache[grammar, False].lanes
    assert len(lanes) == 6
