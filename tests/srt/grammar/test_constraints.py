"""Which constraints compile, what they then accept, and how the compiler keeps them."""

import datetime
import json

import pytest

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.grammar.ending import completes
from radixlm_srt.grammar.state import GrammarState

FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
NAMED = {"properties": {"a": {"type": "integer"}}}
LENIENT = {"type": "string", "pattern": r"(a)\1", "x-guidance": {"lenient": True}}
ENDLESS = {"properties": {"a": {"$ref": "#"}}, "required": ["a"], "type": "object"}


def reference_chain(links):
    """A schema in which each link is one subschema."""
    definitions = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}", "minLength": 0} for i in range(links)}
    definitions[f"d{links}"] = {"const": "end"}
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def rule_chain(links):
    """Lark rules from t0 on, each of which is only the next."""
    return "".join(f"t{i}: t{i + 1}\n" for i in range(links))


def matcher_for(engine, **constraint):
    constraints = engine._frontend.constraints
    grammar = constraints.build(SamplingParams(**constraint), tools=None, thought="none").grammar
    return constraints._compiler.compile(grammar, closable=False).result().matcher


def tokens_without_bos(engine, text):
    return engine.tokenize(text)[1:]


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "[q-"}, "unclosed character class"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"json_schema": {"type": "strng"}}, "strng"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": LENIENT}, '"pattern" at #/pattern'),
        ({"json_schema": {"not": {}}}, '"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "#/oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": "{oops"}, "not valid JSON"),
        ({"json_schema": {"const": "x" * 2**20}}, "1 MiB"),
        ({"grammar": "start: missing"}, "missing"),
        ({"json_schema": {"type": "object", "minProperties": 3}}, "minProperties"),
        ({"json_schema": {"enum": [1234567890123456789]}}, "enum holds"),
        ({"json_schema": ENDLESS}, "enforced"),
        ({"json_schema": reference_chain(5000)}, "subschemas"),
        ({"json_schema": {"properties": {str(i): True for i in range(1001)}}}, "1000 properties"),
        ({"grammar": rule_chain(2001)}, "2000 rules"),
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


def test_dates_are_real(tiny_engine):
    matcher = matcher_for(tiny_engine, output_type=datetime.date)

    def accepts(date):
        return matcher.deep_copy().consume_tokens(tokens_without_bos(tiny_engine, f'"{date}"'))

    for date in ("0000-01-01", "1900-02-29", "2023-02-29", "2024-04-31"):
        assert not accepts(date)
    for date in ("2000-02-29", "2024-02-29", "0001-12-31"):
        assert accepts(date)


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
    matcher = matcher_for(tiny_engine, json_schema=schema)
    assert completes(matcher, tokens_without_bos(tiny_engine, valid))
    assert not completes(matcher, tokens_without_bos(tiny_engine, invalid))


def test_large_grammars_start(real_engine):
    names = [f"field {i}" for i in range(40)]
    strings = {
        "type": "object",
        "properties": {name: {"type": "string", "maxLength": 300} for name in names},
        "required": names,
    }
    params = [
        SamplingParams(json_schema=strings, max_tokens=8),
        SamplingParams(regex="(x|y)*x(x|y){24}", max_tokens=8),
    ]
    first, second = real_engine.generate(["a", "a"], params)
    assert first.text.startswith('{"field 0": "')
    assert set(second.text) <= set("xy")


def test_the_largest_grammars_allowed_do_not_overflow_a_stack(tiny_engine, monkeypatch):
    monkeypatch.setattr("radixlm_srt.grammar.checker.COMPILE_SECONDS", 60)
    arrays = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2490)
    }
    arrays["d2490"] = {}
    properties = {str(i): True for i in range(1000)}
    rules = rule_chain(1990) + 't1990: "a"'
    for constraint, start in (
        ({"json_schema": {"$ref": "#/$defs/d0", "$defs": arrays}}, "["),
        ({"json_schema": {"type": "object", "properties": properties}}, "{"),
        ({"grammar": f"?start: t0\n{rules}"}, "a"),
        ({"grammar": "start: T0\n" + rules.replace("t", "T")}, "a"),
    ):
        output = tiny_engine.generate("a", SamplingParams(max_tokens=4, **constraint))
        assert output.text.startswith(start)


def test_a_grammar_in_which_a_request_failed_is_compiled_again(tiny_engine):
    compiler = tiny_engine._frontend.constraints._compiler
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /[0-9]{7}/"}]})
    first = compiler.compile(grammar, closable=False).result()
    assert compiler.compile(grammar, closable=False).result() is first

    state = GrammarState(first, compiler.vocabulary, jump_forward=True)
    state.follow(tiny_engine.tokenize("x")[-1], room=9)
    assert state.ended == "error"
    assert compiler.compile(grammar, closable=False).result() is not first
