"""Constrained generation through the engine: whatever the model does, the result is valid."""

import dataclasses
import datetime
import enum
import json
import random
import re
import shutil
from types import SimpleNamespace
from typing import Literal
from unittest import mock

import interegular
import jsonschema
import pydantic
import pytest
import torch

from driver import job
from harness import load
from radixlm_srt import Engine, GenerationError, RequestError, SamplingParams
from tiny import (
    EOS,
    make_scripted_model,
    reference_logprobs,
    reference_model,
    sentencepiece_tokenizer,
    write_tokenizer,
)

QUIET = {"device": "cpu", "quiet": True}
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}


def random_schema(rng, depth=0):
    leaves = [
        {"type": "boolean"},
        {"type": ["null", "number"]},
        {"type": "integer", "minimum": rng.randint(-50, 120), "maximum": 500},
        {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 10},
        {"type": "string"},
        {"type": "string", "minLength": rng.randint(0, 4), "maxLength": 6},
        {"type": "string", "pattern": rng.choice(["^[a-z]+@[a-z]+\\.(com|org)$", "^\\d{2}-x$", "fox"])},
        {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])},
        {"enum": rng.sample(["the lazy dog", "the fox", 'q"海', 12, None, [1]], 3)},
        {},
    ]
    kind = rng.random() if depth < 3 else 1
    if kind < (0.8, 0.25, 0.1, 0)[depth]:
        names = rng.sample(["the quick", "fox", "é", "over", "a"], rng.randint(1, 4))
        properties = {name: random_schema(rng, depth + 1) for name in names}
        required = [name for name in names if rng.random() < 0.7]
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": rng.random() < 0.3,
        }
    if kind < (0.9, 0.4, 0.2, 0)[depth]:
        return {"type": "array", "items": random_schema(rng, depth + 1), "minItems": rng.randint(0, 2), "maxItems": 4}
    if kind < (0.95, 0.5, 0.3, 0)[depth]:
        return {"anyOf": [random_schema(rng, depth + 1) for _ in range(2)]}
    return rng.choice(leaves)


def chain(links):
    """Each link is one subschema."""
    definitions = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}", "minLength": 0} for i in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links}": {"const": "end"}}}


def shortest_length(engine, **constraint):
    try:
        engine.generate("a", SamplingParams(max_tokens=0, close_within_budget=True, **constraint))
    except RequestError as error:
        return int(re.search(r"needs (\d+) tokens", str(error))[1])
    return 0


@pytest.fixture(scope="module")
def cramped(tiny_model):
    with Engine(tiny_model, kv_tokens=230, step_tokens=24, **QUIET) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(tiny_model):
    with Engine(tiny_model, kv_tokens=8192, overlap=False, prefix_cache=False, jump_forward=False, **QUIET) as engine:
        yield engine


@pytest.mark.parametrize("seed", range(2))
def test_random_schemas_in_a_pool_that_preempts(cramped, plain, tiny_model, seed):
    rng, prompts, params = random.Random(seed), [], []
    for i in range(40):
        while (shortest := shortest_length(plain, json_schema=(schema := random_schema(rng)))) > 160:
            pass  # It could never fit the pool.
        close = rng.random() < 0.6
        budget = shortest + rng.choice([0, 1, 5, 30]) if close else rng.choice([3, 100])
        scoring = {"logprobs": rng.choice([None, 1]), "prompt_logprobs": rng.choice([None, None, 0])}
        prompts.append([5 + i % 3] * rng.randint(1, 30))
        params.append(
            SamplingParams(
                json_schema=schema, max_tokens=budget, close_within_budget=close, temperature=2, seed=i, **scoring
            )
        )
    outputs, reference = cramped.generate(prompts, params), reference_model(tiny_model)
    for prompt, own, output, unhurried in zip(prompts, params, outputs, plain.generate(prompts, params), strict=True):
        assert (output.token_ids, output.finish_reason) == (unhurried.token_ids, unhurried.finish_reason)
        assert len(output.token_ids) <= own.max_tokens
        if output.finish_reason == "stop" or own.close_within_budget:
            jsonschema.validate(output.parsed, own.json_schema, format_checker=jsonschema.FormatChecker())
        if own.logprobs:
            assert [score.token_id for score in output.logprobs] == output.token_ids
            scores = torch.tensor([score.logprob for score in (output.prompt_logprobs or [None])[1:] + output.logprobs])
            wanted = reference_logprobs(reference, prompt + output.token_ids)[-len(scores) :]
            torch.testing.assert_close(scores, wanted, atol=1e-3, rtol=0)
    assert cramped._frontend.core.stats.preemptions and sum(output.forced_tokens for output in outputs) > 100
    assert {output.finish_reason for output in outputs} == {"stop", "length"}


REGEXES = [
    r"the (quick|lazy) (fox|dog) [0-9]{2}-[a-c]+ over",
    r"[a-z]+@[a-z]+\.(com|io)",
    r"(the other|the fox sleeps|there)(, and then (a|bb)){1,3}!",
    r"(x|y)*x(x|y){3}z",
    r"城市:(北京|北亭)[0-9]",
]


@pytest.mark.parametrize("regex", REGEXES)
def test_forced_text_and_endings_agree_with_interegular(tiny_engine, regex):
    from radixlm_srt.grammar.ending import EndingSearch
    from radixlm_srt.grammar.state import GrammarState

    frontend, automaton = tiny_engine._frontend, interegular.parse_pattern(regex).to_fsm().reduce()
    compiler = frontend.constraints._compiler
    compiled = compiler.compile(
        frontend.constraints.build(SamplingParams(regex=regex), None, "none").grammar, True
    ).result()
    alphabet, checked = automaton.alphabet, 0

    def ways(text):
        state = automaton.initial
        for char in text:
            state = automaton.map[state][alphabet[char]]
        moves = [key for key, target in automaton.map.get(state, {}).items() if automaton.islive(target)]
        return sum(len(alphabet.by_transition[key]) for key in moves) + (state in automaton.finals)

    for output in tiny_engine.generate("a", SamplingParams(regex=regex, n=8, seed=0, max_tokens=60)):
        guide, ids = GrammarState(compiled._replace(letters=None), compiler.vocabulary, jump_forward=True), []
        for drawn in [None, *range(len(output.token_ids))]:
            if drawn in (None, len(ids)):
                token = [] if drawn is None else [output.token_ids[drawn]]
                start = len(tiny_engine.detokenize(ids + token))
                ids += guide.follow(token[0] if token else None, 60 - len(ids))
                text = tiny_engine.detokenize(ids).rstrip("\ufffd")
                assert all(ways(text[:at]) == 1 for at in range(start, len(text)))
                checked += len(text[start:])
        assert ids == output.token_ids
        assert output.finish_reason == "length" or re.fullmatch(regex, output.text)
    assert checked or "[a-z]+" in regex or "*" in regex
    states, shortest = {automaton.initial}, 0
    while not states & automaton.finals:
        states, shortest = (
            {target for state in states for target in automaton.map.get(state, {}).values()},
            shortest + 1,
        )
    search = EndingSearch(compiled.letters, compiler.vocabulary.eos_letter, compiled.hints, 20_000)
    assert len(bytes(search.shorten(search.any(999))).decode()) == shortest


@pytest.mark.parametrize(
    ("schema", "document"),
    [
        ({"type": "object", "properties": {"maybe": {}, "must": {}}, "required": ["must"]}, '{"must": 0}'),
        ({"type": "array", "items": {"enum": ["a long one", "b"]}, "minItems": 2}, '["b", "b"]'),
        ({"type": "string", "minLength": 3}, '"aaa"'),
        ({"anyOf": [{"type": "array", "items": {"$ref": "#"}, "minItems": 1}, {"type": "null"}]}, "null"),
    ],
)
def test_the_tightest_budget_gives_the_shortest_document(tiny_engine, schema, document):
    budget = len(tiny_engine.tokenize(document)) - 1
    assert shortest_length(tiny_engine, json_schema=schema) == budget
    output = tiny_engine.generate("a", SamplingParams(json_schema=schema, max_tokens=budget, close_within_budget=True))
    jsonschema.validate(output.parsed, schema)


def test_a_forced_run_takes_one_step_and_counts_like_any_tokens(tiny_engine):
    run, steps, core = "the quick brown fox jumps over the lazy dog " * 3, [], tiny_engine._frontend.core
    deliver = core._deliver
    with mock.patch.object(core, "_deliver", lambda progress: (steps.append(progress), deliver(progress))):
        output = tiny_engine.generate("a", SamplingParams(regex=f"[0-9]{run}[0-9]", logprobs=0))
    assert output.token_ids[1:-1] == tiny_engine.tokenize(run)[1:]
    assert output.forced_tokens == len(output.token_ids) - 2 > 20 and len(steps) < 8
    cut = tiny_engine.generate("a", SamplingParams(regex=run, max_tokens=4))
    assert (len(cut.token_ids), cut.forced_tokens, cut.finish_reason, cut.prompt_tokens) == (4, 4, "length", 2)
    assert tiny_engine.generate("a", SamplingParams(regex=run, stop=" fox")).text == "the quick brown"
    with pytest.raises(ValueError, match="cut short"):
        assert cut.parsed


@pytest.mark.parametrize("engine", ["real_engine", "tiny_engine", "plain"])
def test_split_characters_stream_whole(request, engine):
    stream = request.getfixturevalue(engine).stream
    parts = list(stream("Say:", SamplingParams(regex="B 海x🦉 ñ鬱")))
    assert ("".join(part.text for part in parts), parts[-1].parsed) == ("B 海x🦉 ñ鬱",) * 2
    assert "".join(part.text for part in stream("Say:", SamplingParams(regex="城市:(北京|北亭)"))) in (
        "城市:北京",
        "城市:北亭",
    )


def test_whitespace_is_fixed_or_bounded(real_engine):
    flag = {"type": "object", "properties": FLAG["properties"], "required": ["ok"]}
    params = SamplingParams(json_schema=flag, logit_bias={198: 100, 216: 100}, temperature=0)
    assert real_engine.generate("Is it ok?", params).text in ('{"ok": true}', '{"ok": false}')
    loose = FLAG | {"x-guidance": {"whitespace_flexible": True, "lenient": True}}
    output = real_engine.generate(
        "Is it ok?", dataclasses.replace(params, json_schema=loose, whitespace_pattern=r"\s*")
    )
    assert output.finish_reason == "stop" and re.fullmatch(r'\{"ok":\s{0,9}(true|false)\}', output.text)


def test_special_tokens_never_appear_inside_a_value(tiny_engine):
    eager = dict.fromkeys(range(3), 100)
    output = tiny_engine.generate(
        "a", SamplingParams(json_schema={"type": "string", "minLength": 9, "maxLength": 9}, logit_bias=eager)
    )
    assert min(output.token_ids) > 2 and len(output.parsed) == 9
    spelled = tiny_engine.generate("a", SamplingParams(choices=["a</s>b<|end|>"]))
    assert min(spelled.token_ids) > 2 and spelled.text == "a</s>b<|end|>"
    assert tiny_engine.generate("a", SamplingParams(regex="[0-9]+", logit_bias=eager)).token_ids[1:] == [EOS]


def test_a_byte_that_the_vocabulary_lacks_is_an_error_not_a_gap(real_engine):
    with pytest.raises(GenerationError, match="grammar could not go on"):
        real_engine.generate("a", SamplingParams(regex="a\x04b"))


def test_a_sentencepiece_tokenizer(tiny_model, tmp_path):
    folder = write_tokenizer(shutil.copytree(tiny_model, tmp_path / "model"), sentencepiece_tokenizer())
    with Engine(folder, kv_tokens=512, **QUIET) as engine:
        assert engine.generate("the", SamplingParams(regex="the fox海 the")).text == "the fox海 the"
        schema = {"type": "array", "items": FLAG, "minItems": 2}
        for output in engine.generate(
            "the", SamplingParams(json_schema=schema, n=8, max_tokens=40, close_within_budget=True)
        ):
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
    for output in tiny_engine.generate("a", params):
        assert pydantic.TypeAdapter(kind).validate_python(output.parsed, strict=True) == output.parsed


def test_outlines_terms_choices_and_grammars(tiny_engine):
    from outlines import types

    def parsed(**constraint):
        outputs = tiny_engine.generate(
            "a", SamplingParams(max_tokens=30, close_within_budget=True, n=16, seed=0, **constraint)
        )
        return [output.parsed for output in outputs]

    assert all(re.fullmatch(r"id-\d\d", text) for text in parsed(output_type="id-" + types.digit.exactly(2)))
    assert {type(value["ok"]) for value in parsed(output_type=types.JsonSchema(json.dumps(FLAG)))} == {bool}
    assert set(parsed(choices=['a"\\.', 'a"\\.é\n'], temperature=50, logit_bias={EOS: 1})) == {'a"\\.', 'a"\\.é\n'}
    lark, gbnf = 'start: "(" start ")" | "1" | start "+" start', 'root ::= "(" root ")" | [1-3] ("+" root)?'
    for constraint in ({"grammar": lark}, {"grammar": gbnf}, {"output_type": types.CFG(lark)}):
        assert all(eval(text) >= 1 for text in parsed(**constraint))


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "[q-"}, "unclosed character class"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"json_schema": {"type": "strng"}}, "strng"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "string"}}}, '"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": "{oops"}, "not valid JSON"),
        ({"json_schema": {"const": "x" * 2**20}}, "1 MiB"),
        ({"grammar": "start: missing"}, "missing"),
        ({"json_schema": {"type": "object", "minProperties": 3}}, "minProperties"),
        ({"json_schema": {"enum": [1234567890123456789]}}, "enum holds"),
        ({"json_schema": {"properties": {"a": {"$ref": "#"}}, "required": ["a"], "type": "object"}}, "enforced"),
        ({"json_schema": chain(5000)}, "subschemas"),
        ({"json_schema": {"properties": {str(i): True for i in range(1001)}}}, "1000 properties"),
        ({"grammar": "".join(f"t{i}: t{i + 1}\n" for i in range(2001))}, "2000 rules"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "(?x) a #c\n b"}, "one line"),
        ({"json_schema": FLAG, "whitespace_pattern": r"(\s*){60}x"}, "whitespace"),
        ({"choices": "ab"}, "list"),
        ({"output_type": type("Opaque", (), {})}, "no JSON schema"),
        ({"regex": "a", "choices": ["a"]}, "both"),
        ({"regex": "a", "min_tokens": 3}, "min_tokens"),
        ({"json_schema": FLAG, "whitespace_pattern": "x"}, "whitespace"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_by_name(tiny_engine, constraint, cause):
    with pytest.raises(RequestError, match=cause):
        tiny_engine.generate("a", SamplingParams(**constraint))


def test_large_grammars_start(real_engine):
    names = [f"field {i}" for i in range(40)]
    strings = {
        "type": "object",
        "properties": {name: {"type": "string", "maxLength": 300} for name in names},
        "required": names,
    }
    params = [SamplingParams(json_schema=strings, max_tokens=8), SamplingParams(regex="(x|y)*x(x|y){24}", max_tokens=8)]
    first, second = real_engine.generate(["a", "a"], params)
    assert first.text.startswith('{"field 0": "') and set(second.text) <= set("xy")


def test_a_slow_grammar_is_refused_and_the_cache_is_bounded(tiny_engine, monkeypatch):
    from radixlm_srt.grammar import compiler, constraints

    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 3)
    own = compiler.Compiler(tiny_engine._frontend.constraints._compiler.vocabulary)
    monkeypatch.setattr(tiny_engine._frontend.constraints, "_compiler", own)
    assert [tiny_engine.generate("a", SamplingParams(regex=str(i))).text for i in range(5)] == list("01234")
    assert len(own._cache) == 3
    monkeypatch.setattr(constraints, "COMPILE_SECONDS", 0)
    with pytest.raises(RequestError, match="did not compile"):
        tiny_engine.generate("a", SamplingParams(choices=[f"choice {i}" for i in range(20_000)]))


@pytest.mark.parametrize("variables", [{}, {"opening": "<think>"}])
def test_the_grammar_starts_after_the_thought(tmp_path, variables):
    template = "{{ messages[0].content }}{% if add_generation_prompt %} reply:{{ opening }}{% endif %}"
    with Engine(make_scripted_model(tmp_path, "<think>AB</think>\nC", template), kv_tokens=256, **QUIET) as engine:
        params = SamplingParams(json_schema=FLAG, temperature=0)
        output = engine.chat([{"role": "user", "content": "the"}], params, chat_template_kwargs=variables)
        assert output.text.removeprefix("<think>").startswith("AB</think>\n\n{") and "ok" in output.parsed
        assert engine.generate("the", params).text.startswith("{")
        assert engine.generate("the reply:<think>A", params).text.startswith("B</think>\n\n{")
        tight = dataclasses.replace(params, max_tokens=16, close_within_budget=True)
        assert "ok" in engine.chat([{"role": "user", "content": "the"}], tight, chat_template_kwargs=variables).parsed


def test_dates_are_real(tiny_engine):
    constraints = tiny_engine._frontend.constraints
    grammar = constraints.build(SamplingParams(output_type=datetime.date), None, "none").grammar
    matcher = constraints._compiler.compile(grammar, False).result().matcher
    dates = ["0000-01-01", "1900-02-29", "2023-02-29", "2024-04-31", "2000-02-29", "2024-02-29", "0001-12-31"]
    accepted = [matcher.deep_copy().consume_tokens(tiny_engine.tokenize(f'"{date}"')[1:]) for date in dates]
    assert accepted == [False] * 4 + [True] * 3


def test_closing_changes_nothing_while_there_is_room(plain):
    rng = random.Random(9)
    params = [SamplingParams(json_schema=random_schema(rng), max_tokens=200, seed=i) for i in range(30)]
    closing = [dataclasses.replace(own, close_within_budget=True) for own in params]
    pairs = zip(plain.generate(["a"] * 30, params), plain.generate(["a"] * 30, closing), strict=True)
    finished = [(free.text, closed.text) for free, closed in pairs if free.finish_reason == "stop"]
    assert len(finished) > 15 and all(free == closed for free, closed in finished)


def accepts(engine, text, **constraint):
    from radixlm_srt.grammar.ending import completes

    constraints = engine._frontend.constraints
    grammar = constraints.build(SamplingParams(**constraint), None, "none").grammar
    return completes(constraints._compiler.compile(grammar, False).result().matcher, engine.tokenize(text)[1:])


NAMED = {"properties": {"a": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (NAMED, '{"a": 1}', '{"a": 1, "b": 2}'),
        (NAMED | {"additionalProperties": True}, '{"a": 1, "b": 2}', r'{"a": 1, "\u0061": "x"}'),
        (
            {"allOf": [NAMED, {"properties": {"b": {}}, "required": ["b"]}]},
            '{"a": 1, "b": 2}',
            r'{"b": 2, "\u0061": ""}',
        ),
        ({"type": "integer", "minimum": 2**53 + 1}, str(2**53 + 2), str(2**53)),
        ({"type": "string", "format": "date", "pattern": "^20"}, '"2024-02-29"', '"2023-02-29"'),
        (
            {"properties": {"enum": {"type": "string", "format": "date"}}},
            '{"enum": "2024-02-29"}',
            '{"enum": "2023-02-29"}',
        ),
        ({"type": "string", "format": "email"}, '"a@b.org"', f'"{"a" * 65}@b.org"'),
    ],
)
def test_where_llguidance_alone_is_too_loose(tiny_engine, schema, valid, invalid):
    assert accepts(tiny_engine, valid, json_schema=schema) and not accepts(tiny_engine, invalid, json_schema=schema)


def test_the_largest_grammars_allowed_do_not_overflow_a_stack(tiny_engine, monkeypatch):
    monkeypatch.setattr("radixlm_srt.grammar.constraints.COMPILE_SECONDS", 60)
    arrays = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2490)} | {"d2490": {}}
    rules = "".join(f"t{i}: t{i + 1}\n" for i in range(1990)) + 't1990: "a"'
    for constraint, start in (
        ({"json_schema": {"$ref": "#/$defs/d0", "$defs": arrays}}, "["),
        ({"json_schema": {"type": "object", "properties": {str(i): True for i in range(1000)}}}, "{"),
        ({"grammar": f"?start: t0\n{rules}"}, "a"),
        ({"grammar": "start: T0\n" + rules.replace("t", "T")}, "a"),
    ):
        assert tiny_engine.generate("a", SamplingParams(max_tokens=4, **constraint)).text.startswith(start)


def test_a_stop_string_leaves_nothing_to_parse(tiny_engine):
    with pytest.raises(ValueError, match="cut short"):
        _ = tiny_engine.generate("a", SamplingParams(regex="abc,def", stop=",")).parsed


def test_lanes_and_an_early_commit_change_nothing(tiny_model, monkeypatch):
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /([0-9a-z]{1,3}the quick brown fox, ){3}/"}]})
    jobs = [job(i, [5 + i], 80, temperature=1, seed=i, grammar=grammar) for i in range(40)]
    wanted = load(tiny_model, kv_tokens=4096).run(*jobs)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    driver, rng = load(tiny_model, kv_tokens=4096), random.Random(0)
    driver.runner.is_idle = lambda: rng.random() < 0.5
    assert [result.tokens for result in driver.run(*jobs)] == [result.tokens for result in wanted]
    assert len(driver.core._compiler._cache[grammar, False]) == 6


def test_forced_runs_in_graphs_equal_eager_steps(tiny_model):
    """On a CPU a "graph" is a function, so this checks how the runner lays out and reads its rows."""
    from radixlm_srt.worker.graphs import Graph

    driver, replayed = load(tiny_model, kv_tokens=8192, max_running=96), []
    runner, attention = driver.runner, driver.runner.attention

    def capture(outputs, attention_for, padding, run, quiet):
        for output in outputs:
            inputs = padding(len(output), attention)
            replay = lambda i=inputs, o=output: (replayed.append(len(o)), run(i, attention, o))  # noqa: E731
            runner.graphs._graphs.append(Graph(len(output), inputs, attention, SimpleNamespace(replay=replay), output))

    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /([0-9]the quick brown fox, ){2}/"}]})
    jobs = [job(i, [5 + i] * (2 + i % 5), 99, temperature=1, seed=i, logprobs=0, grammar=grammar) for i in range(40)]
    wanted = driver.run(*jobs)
    runner.graphs.capture, runner.attention = capture, None
    runner.capture_graphs(None, mixed=True, quiet=True)
    for ours, theirs in zip(driver.run(*jobs), wanted, strict=True):
        assert (ours.tokens, ours.forced) == (theirs.tokens, len(ours.tokens) - 2)
        assert [s.logprob for s in ours.logprobs] == pytest.approx([s.logprob for s in theirs.logprobs], abs=1e-4)
    assert min(replayed) <= 96 < max(replayed)


def test_a_grammar_in_which_a_request_failed_is_compiled_again(tiny_engine):
    from radixlm_srt.grammar.state import GrammarState

    compiler = tiny_engine._frontend.constraints._compiler
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /[0-9]{7}/"}]})
    first = compiler.compile(grammar, False).result()
    assert compiler.compile(grammar, False).result() is first
    (guide := GrammarState(first, compiler.vocabulary, jump_forward=True)).follow(tiny_engine.tokenize("x")[-1], 9)
    assert guide.ended == "error" and compiler.compile(grammar, False).result() is not first
