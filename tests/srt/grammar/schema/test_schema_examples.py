"""What Pydantic, Zod, OpenAPI and MCP servers emit, and what is refused or dropped."""

import ipaddress
import json
import random
import re

import pytest
from schema_judges import Grammar

from radixlm_srt import RequestError
from radixlm_srt.grammar.schema import UNIQUE_MARK
from radixlm_srt.grammar.schema.recent import RecentTexts
from radixlm_srt.grammar.subgrammars import schema_subgrammar

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NUMBER = {"type": "number"}
SET = {"type": "array", "uniqueItems": True}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%*?&])[A-Za-z\d@$!%*?&]{8,64}$"


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def text(**keywords):
    return STRING | keywords


def written(schema, strict=True):
    result = schema_subgrammar(schema, None, "tools", strict)["json_schema"]
    del result["x-guidance"]
    return result


# Each is a schema, values that must be accepted, and values that must not.
SERVED = {
    "nullable": (text(nullable=True), ["a", None], [1]),
    "nullable reference": (
        {"allOf": [{"$ref": "#/$defs/n"}], "nullable": True, "$defs": {"n": INTEGER}},
        [1, None],
        ["a"],
    ),
    "not nullable": (text(nullable=False), ["a"], [None]),
    "Zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [None, 1]),
    "Zod's never": (PAIR | {"properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]),
    "Zod's record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{}, {"k": 1}],
        [{"k": "v"}],
    ),
    "listed keys": (
        {"type": "object", "propertyNames": {"enum": ["r", "g"]}, "additionalProperties": NUMBER},
        [{"r": 0.5}, {"r": 1, "g": 2}],
        [{"b": 1}, {"r": "x"}],
    ),
    "keys by pattern": (
        {"type": "object", "propertyNames": {"pattern": "^[a-z]+$", "maxLength": 3}},
        [{"abc": 1}],
        [{"abcd": 1}, {"A": 1}],
    ),
    "keys by length": (
        {"type": "object", "propertyNames": {"minLength": 1, "maxLength": 4096}},
        [{"é" * 4096: 1}],
        [{"": 1}, {"a" * 4097: 1}],
    ),
    "look-ahead": (text(pattern=r"^(?!\.)[a-z.]+$"), ["a.b"], [".a", "", "A"]),
    "Zod's email": (
        text(format="email", pattern=ZOD_EMAIL),
        ["a.b@c.org"],
        [".a@c.org", "a..b@c.org"],
    ),
    "Pydantic's decimal": (text(pattern=PYDANTIC_DECIMAL), ["923.37", "-1"], ["", "+.", "--"]),
    "domain": (
        text(pattern=r"^((?!-)[a-z0-9-]{1,63}(?<!-)\.)+[a-z]{2,6}$"),
        ["a.org", "a-b.c.org", "a" * 63 + ".org"],
        ["-a.org", "a-.org", "a.-.org", "a" * 64 + ".org"],
    ),
    "password": (text(pattern=PASSWORD), ["aB3$efgh"], ["aB3$efg", "ab3$efgh", "aB3defgh"]),
    "path": (text(format="path"), ["/tmp/a b"], [1]),
    "binary": (text(format="binary"), ["any text"], [1]),
    "unknown format": (text(format="colour"), ["red"], [1]),
    "uri-reference": (text(format="uri-reference"), ["../a?b#c", "https://a.org/b"], ["a b"]),
    "byte": (text(format="byte"), ["aGk="], ["aGk", "a b="]),
    "int32": (INTEGER | {"format": "int32"}, [-(2**31), 2**31 - 1], [2**31, -(2**31) - 1]),
    "int64": (INTEGER | {"format": "int64"}, [0, -(2**62), 2**62], [2**63, -(2**63) - 1]),
    "uint64": (INTEGER | {"format": "uint64", "minimum": 0}, [2**62], [-1, 2**64]),
    "int64 as text": (
        text(format="int64"),
        ["0", str(2**63 - 1), str(-(2**63))],
        [str(2**63), "a", "01"],
    ),
    "a double's range": (NUMBER | {"minimum": -1e308, "maximum": 1e308}, [-0.5, 10**18], ["1"]),
    "above 0, below 1": (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0]),
    "below -1": (NUMBER | {"exclusiveMaximum": -1, "minimum": -1.5}, [-1.25], [-1]),
    "above 2**53": (INTEGER | {"exclusiveMinimum": 2**53}, [2**54], [2**53]),
    "not a value": (text(**{"not": {"enum": ["root", ""]}}), ["roo", "roots"], ["root", ""]),
    "not a type": ({"not": STRING}, [1, None, [], {}], ["a"]),
    "not both": (PAIR | {"not": {"required": ["a", "b"]}}, [{}, {"b": 1}], [{"a": 1, "b": 1}]),
    "if": (
        record(country=STRING, code=STRING)
        | {
            "if": {"properties": {"country": {"const": "US"}}},
            "then": {"properties": {"code": {"pattern": r"^\d{5}$"}}},
            "else": {"properties": {"code": {"maxLength": 3}}},
        },
        [{"country": "US", "code": "12345"}, {"country": "USA", "code": "x"}],
        [{"country": "US", "code": "x"}, {"country": "UK", "code": "12345"}],
    ),
    "dependentRequired": (PAIR | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}], [{"a": 1}]),
    "dependencies": (PAIR | {"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}], [{"a": 1}]),
    "dependentSchemas": (
        PAIR | {"dependentSchemas": {"a": {"properties": {"b": {"minimum": 5}}}}},
        [{"b": 1}, {"a": 1, "b": 5}],
        [{"a": 1, "b": 1}],
    ),
    "one of two keys": (
        PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "one of two records": (
        {"oneOf": [record(id=INTEGER), record(name=STRING)]},
        [{"id": 1}, {"name": "a"}],
        [{"id": 1, "name": "a"}],
    ),
    "one of two ranges": (INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
    "contains": (
        {"type": "array", "items": STRING, "contains": {"const": "a"}, "maxContains": 1},
        [["a"], ["b", "a", "c"]],
        [[], ["b"], ["a", "a"]],
    ),
    "uniqueItems": (SET | {"items": STRING}, [[], ["a", "b"]], [["a", "a"], [1]]),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", SERVED)
def test_ordinary_schemas_are_enforced(name, strict):
    schema, valid, invalid = SERVED[name]
    grammar = Grammar(schema, strict)
    assert [value for value in valid + invalid if grammar.accepts(value)] == valid


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("ipvanyaddress", ipaddress.ip_address),
        ("ipvanyinterface", ipaddress.ip_interface),
        ("ipvanynetwork", ipaddress.ip_network),
        ("regex", re.compile),
    ],
)
def test_what_is_written_in_a_format_parses(name, parse):
    grammar = Grammar(text(format=name))
    rng = random.Random(0)
    samples = list(filter(None, (grammar.sample(rng) for _ in range(100))))
    assert len([parse(json.loads(sample)) for sample in samples]) > 50


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "schema",
    [
        record(name=text(pattern="^[a-z]+$", maxLength=9, deprecated=True), n=NUMBER),
        {"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"})]},
        record(children={"type": "array", "items": {"$ref": "#"}}),
    ],
)
def test_a_schema_that_llguidance_takes_is_not_rewritten(schema, strict):
    schema = schema | {"title": "Kept", "additionalProperties": True}
    assert written(schema, strict) == schema


def test_unique_arrays_are_marked_behind_plain_pointers():
    tags = SET | {"$anchor": "tags", "items": STRING}
    result = written(
        record(a={"$ref": "#tags"}, b={"$ref": "#tags"}) | {"definitions": {"t": tags}}
    )
    for field in result["properties"].values():
        name = field["$ref"].removeprefix("#/$defs/")
        assert result["$defs"][name] == {"type": "array", "items": STRING, UNIQUE_MARK: True}


def test_only_unique_items_sets_the_mark():
    assert UNIQUE_MARK not in written({"type": "array", UNIQUE_MARK: True})
    assert UNIQUE_MARK not in written({"type": "array", "uniqueItems": False})


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({"enum": ["r", "g", "b"]}, 3),
        ({"type": ["boolean", "null"]}, 3),
        (INTEGER | {"minimum": 1, "maximum": 7}, 7),
        (record(on={"type": "boolean"}), 2),
        (STRING | {"pattern": "^[ab]{0,2}$"}, 7),
    ],
)
def test_a_unique_array_is_no_longer_than_its_items_are_many(items, count):
    assert written(SET | {"items": items, "maxItems": 9})["maxItems"] == count


UNENFORCEABLE = [
    (text(pattern=r"^(a)\1$"), "pattern"),
    (text(pattern="(?<=ab)c"), "pattern"),
    (text(minLength=-1), "minLength"),
    (text(minLength=3, maxLength=2), "maxLength"),
    (INTEGER | {"minimum": 2**64}, "minimum"),
    (INTEGER | {"not": {"multipleOf": 2}}, "not/multipleOf"),
    ({"type": "array", "not": {"uniqueItems": True}}, "not/uniqueItems"),
    (SET | {"items": {"type": "boolean"}, "minItems": 3}, "uniqueItems"),
    (SET | {"items": text(pattern="^[ab]$"), "minItems": 3}, "uniqueItems"),
    (PAIR | {"unevaluatedProperties": False}, "unevaluatedProperties"),
    ({"type": "object", "minProperties": 3}, "minProperties"),
    ({"$ref": "other.json"}, "$ref"),
    ({"type": "strng"}, "type"),
    ({"not": {}}, "not"),
]


@pytest.mark.parametrize(("field", "path"), UNENFORCEABLE)
def test_a_refusal_names_the_keyword_and_its_place(field, path):
    keyword = path.split("/")[-1]
    with pytest.raises(RequestError, match=re.escape(f'"{keyword}" at #/properties/a~1b/{path} ')):
        Grammar(record(**{"a/b": field}))


@pytest.mark.parametrize("field", [field for field, _ in UNENFORCEABLE])
def test_without_strict_the_rest_is_enforced(field):
    grammar = Grammar(record(n={"enum": [1, 2], "not": {"const": 1}}, x=field), strict=False)
    rng = random.Random(0)
    samples = filter(None, (grammar.sample(rng) for _ in range(5)))
    assert {json.loads(sample)["n"] for sample in samples} == {2}


def test_dropping_a_keyword_under_not_forbids_nothing_more():
    assert Grammar(text(**{"not": {"pattern": r"(a)\1"}}), strict=False).accepts("b")


def test_a_document_that_cannot_end_is_refused():
    with pytest.raises(RequestError, match=r"at #/properties/a/\$ref .* endless"):
        Grammar(record(a={"$ref": "#"}))
    assert Grammar(record(a={"$ref": "#"}), strict=False).accepts({"a": 1})


@pytest.mark.parametrize(
    ("field", "limit"),
    [
        ({"dependentRequired": {f"k{i}": [f"v{i}"] for i in range(30)}}, "256 alternatives"),
        (text(**{"not": {"pattern": "a.{30}$"}}), "2000 states|1 s to rewrite"),
        (text(pattern="(?!aa)b{999999}"), "10000 steps"),
    ],
)
def test_work_is_bounded(field, limit):
    schema = record(n=INTEGER, x=field)
    with pytest.raises(RequestError, match=f"at #/properties/x/.*({limit})"):
        Grammar(schema)
    loose = Grammar(schema, strict=False)
    assert loose.accepts({"n": 1, "x": "b"})
    assert not loose.accepts({"n": "1", "x": "b"})


def test_a_remembered_schema_is_a_copy_and_keeps_its_strictness():
    schema = record(a=text(pattern=r"(b)\1"))
    written(schema, strict=False)["properties"].clear()
    assert written(schema, strict=False)["properties"] == {"a": STRING}
    with pytest.raises(RequestError, match="back-reference"):
        written(schema)


def test_what_is_remembered_is_bounded():
    recent = RecentTexts(capacity=10)
    recent.put("a", "1234")
    recent.put("b", "1234")
    recent.get("a")
    recent.put("c", "1234")
    assert [recent.get(key) for key in "abc"] == ["1234", None, "1234"]
