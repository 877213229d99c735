"""How far a tool's arguments are held to its schema, with `strict` and without."""

import json

import pytest
from llguidance import LLMatcher

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.frontend.tools import MAX_TOOLS, ToolChoice, read_tools
from radixlm_srt.grammar import tool_schemas

HELLO = [{"role": "user", "content": "the fox"}]
DOUBLED = {"type": "string", "pattern": r"^(.)\1$"}
TOO_LARGE = {"type": "string", "const": "x" * 2**20}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def taking(value):
    properties = {"value": value, "count": {"type": "integer", "maximum": 5}}
    return {"type": "object", "properties": properties, "required": ["value", "count"]}


def checker(engine, *entries, **constraint):
    """A function that says whether the grammar for these tools lets the model make a call."""
    tools = read_tools(entries, ToolChoice())
    constraints = engine._frontend.constraints
    built = constraints.build(SamplingParams(**constraint), tools, "none")
    matcher = LLMatcher(constraints._compiler.vocabulary.tokens, built.grammar, log_level=0)

    def allows(name, **arguments):
        call = json.dumps({"name": name, "arguments": arguments})
        _bos, *ids = engine.tokenize(f"<tool_call>\n{call}\n</tool_call>")
        trial = matcher.deep_copy()
        return trial.consume_tokens(ids) and trial.is_accepting()

    return allows


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], ["a"]),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, []),
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}, "a.b", ".a"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "string", "format": "path"}, "/a b", 1),
        ({"type": "string", "format": "binary"}, "a", 1),
        ({"type": "string", "format": "uri-reference"}, "../a", "a b"),
        ({"type": "integer", "format": "int64"}, 7, 2**64),
        ({"type": "string", "nullable": True}, None, 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_ordinary_schemas_are_enforced(tiny_engine, schema, valid, invalid, strict):
    allows = checker(tiny_engine, tool("find", taking(schema), strict=strict))
    assert allows("find", value=valid, count=1)
    assert not allows("find", value=invalid, count=1)


@pytest.mark.parametrize("strict", [False, None])
@pytest.mark.parametrize(
    "schema", [DOUBLED, {"type": "strng"}, {"$ref": "#/nowhere"}, {"minLength": "two"}], ids=str
)
def test_without_strict_the_rest_is_enforced(tiny_engine, schema, strict):
    allows = checker(tiny_engine, tool("find", taking(schema), strict=strict))
    assert allows("find", value="ab", count=5)
    assert not allows("find", value="ab", count=6)


@pytest.mark.parametrize(
    ("schema", "cause"), [(DOUBLED, "#/properties/value/pattern"), (TOO_LARGE, "MiB|characters")]
)
@pytest.mark.parametrize("constraint", [{}, {"regex": "a"}])
def test_a_strict_tool_is_refused_by_name(tiny_engine, schema, cause, constraint):
    entries = tool("other", taking(DOUBLED)), tool("find", taking(schema), strict=True)
    with pytest.raises(RequestError, match=f"tool 'find'.*({cause})") as refusal:
        checker(tiny_engine, *entries, **constraint)
    assert refusal.value.param == "tools"


def test_a_tool_that_does_not_compile_is_loosened_alone(tiny_engine):
    allows = checker(tiny_engine, tool("large", taking(TOO_LARGE)), tool("other", taking({})))
    assert allows("large", value="a", count=1)
    assert not allows("large", value="a", count="1")
    assert not allows("other", value="a", count=6)


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["a", "\ud800"]},
        {"type": "string", "title": "\ud800"},
        {"maximum": 10**400},
        {"default": 10**400},
        json.loads('{"items": ' * 200 + "{}" + "}" * 200),
    ],
    ids=["surrogate", "surrogate in a title", "huge bound", "huge default", "deep"],
)
def test_a_tool_that_llguidance_cannot_even_read_is_served(tiny_engine, schema):
    assert checker(tiny_engine, tool("find", taking(schema)))("find", value="a", count=1)


def test_tools_that_are_too_large_together_are_loosened_but_for_the_strict(tiny_engine):
    # They differ, since a schema that two tools share is in the grammar once.
    one, other = (taking({"type": "string", "const": "x", "title": c * 2**19}) for c in "xy")
    allows = checker(tiny_engine, tool("loose", one), tool("exact", other, strict=True))
    assert allows("loose", value="a", count=1)
    assert allows("exact", value="x", count=1)
    assert not allows("exact", value="a", count=1)


def test_the_time_for_rewriting_is_shared(tiny_engine, monkeypatch):
    monkeypatch.setattr(tool_schemas, "REWRITE_SECONDS", -1)
    assert checker(tiny_engine, tool("find", taking({})))("find", value=1, count=6)
    with pytest.raises(RequestError, match="up to 'find'"):
        checker(tiny_engine, tool("find", taking({}), strict=True))


def test_a_fault_in_the_constraint_is_not_blamed_on_a_tool(tiny_engine):
    with pytest.raises(RequestError, match="unclosed") as refusal:
        checker(tiny_engine, tool("find", strict=True), regex="[q-")
    assert refusal.value.param == "regex"


@pytest.mark.parametrize(
    ("parameters", "takes_others"),
    [
        (None, False),
        ({}, False),
        ({"type": "object", "properties": {}}, False),
        ({"type": ["object", "null"], "properties": {}, "required": [], "title": "None"}, False),
        ({"type": "object", "properties": {}, "additionalProperties": {}}, True),
        ({"type": "object"}, True),
    ],
    ids=str,
)
def test_a_tool_that_lists_no_parameters_takes_none(tiny_engine, parameters, takes_others):
    allows = checker(tiny_engine, tool("time", parameters))
    assert allows("time")
    assert allows("time", junk=1) == takes_others


@pytest.mark.parametrize("count", [129, 400, MAX_TOOLS])
def test_many_tools_are_each_held_to_their_own_schema(tiny_engine, count):
    def schema(number):
        return taking({"enum": [f"v{number}"], "description": "What it is for. " * 200})

    allows = checker(tiny_engine, *(tool(f"tool_{i}", schema(i)) for i in range(count)))
    for number in (0, count - 1):
        assert allows(f"tool_{number}", value=f"v{number}", count=5)
        assert not allows(f"tool_{number}", value=f"v{number}", count=6)
        assert not allows(f"tool_{number}", value="v1", count=5)


@pytest.mark.parametrize(
    ("entries", "param"),
    [
        ([tool("a"), tool("b", strict="yes")], "tools[1].function.strict"),
        ([tool("a", {"type": "string"})], "tools[0].function.parameters"),
        ([tool(f"tool_{i}") for i in range(MAX_TOOLS + 1)], "tools"),
    ],
    ids=["strict", "parameters", "too many"],
)
def test_malformed_tools_are_refused(tiny_engine, entries, param):
    with pytest.raises(RequestError) as refusal:
        checker(tiny_engine, *entries)
    assert refusal.value.param == param
