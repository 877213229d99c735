"""Every format's grammar and parser agree, whether its tags are tokens or are spelled out."""

import json
import random
from functools import cache

import jsonschema
import pytest

from radixlm_srt import RequestError
from radixlm_srt.text.formats import FORMATS, Tools
from radixlm_srt.text.marks import unmarked
from random_schemas import random_object
from random_text import divided, mixture
from reply_formats import PLAIN, QUESTION, Family, as_objects

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", 'a"}b']}}, "required": ["city"]}
ANSWER = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
TAGGED = ["qwen-xml", "glm", "glm-4.5", "deepseek-v4.1"]
NOT_JSON = [*TAGGED, "gemma4"]
THINKERS = ["hermes", "glm-4.5", "mistral", "harmony", "gemma4", "deepseek-v4"]
LOOKALIKES = ["null", "None", "true", "False", "12", "-0.5", "{}", "[]", "\n"]


@cache
def family(name, tags_are_tokens=True, thinks=False):
    thought = f"{{# {FORMATS[name].thought.close} #}}" if thinks else ""
    return Family(PLAIN + thought, name, tags_are_tokens)


def strict(required=True, **schemas):
    return Tools(schemas, required=required, parallel=True, strict=frozenset(schemas))


def written(one, name, arguments):
    return one.form.write_calls([{"name": name, "arguments": arguments}])


def check_walks(one, tools, rng, count):
    """Every random reply that ends is valid. Returns how many calls there were."""
    prompt = one.prompt(tools=tools)
    compiled = one.compile(prompt, tools)
    calls = 0
    for _ in range(count):
        ids, ended = one.walk(compiled, rng, phrases=LOOKALIKES)
        text = one.decode(ids)
        parsed = one.parse(prompt, [text], tools)
        assert one.parse(prompt, divided(rng, text), tools) == parsed
        if ended != "stop":
            continue
        assert parsed.has_whole_calls == bool(parsed.calls), text
        assert parsed.calls or not tools.required, text
        for name, arguments in as_objects(parsed.calls):
            checker = jsonschema.FormatChecker()
            validator = jsonschema.Draft202012Validator(tools.schemas[name], format_checker=checker)
            assert validator.is_valid(arguments), text
            calls += 1
    return calls


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_ends_is_valid(name, tags_are_tokens):
    calls = 0
    for seed in range(8 if name in NOT_JSON else 3):
        rng = random.Random(seed)
        one = family(name, tags_are_tokens, thinks=seed % 3 == 2)
        tools = strict(seed % 2 == 0, f=random_object(rng, 0), fg=random_object(rng, 0))
        calls += check_walks(one, tools, rng, count=4)
    assert calls


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
AWKWARD = [
    TREE,
    {"type": "object"},
    {"type": "object", "const": {"a": [1, {"b": None}], "c": "12"}},
    {"type": "object", "patternProperties": {"^x": {"type": "null"}}, "minProperties": 1},
    {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "maxProperties": 1},
    {"type": "object", "required": ["a"], "additionalProperties": {"type": "integer"}},
    CITY | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {
        "type": "object",
        "properties": {
            "a": {"$ref": "#/definitions/word"},
            "b": {"type": "array", "prefixItems": [{"$ref": "#/definitions/word"}], "maxItems": 2},
            "c": {"type": ["number", "string"], "minimum": 0, "maximum": 0.99, "maxLength": 2},
            "d": {"type": "string", "nullable": False, "pattern": "^(?!a)\\w{1,2}$"},
        },
        "required": ["a", "b", "c", "d"],
        "definitions": {"word": {"enum": ["12", "null", "{", ""]}},
    },
]


@pytest.mark.parametrize("name", NOT_JSON)
def test_awkward_schemas_are_held_to(name):
    for seed, schema in enumerate(AWKWARD):
        assert check_walks(family(name), strict(f=schema), random.Random(seed), count=8)


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_cut_at_every_offset(name):
    one = family(name, thinks=True)
    form = one.form
    marks = form.start + form.between + form.end + '}"\\{ é\n<'
    calls = [("f", {"a": marks, "b": [{"c": 1.5}]})]
    calls += [("g.h", {})] if form.between else []
    text = "So <to [T" if name not in ("llama3", "harmony") else ""
    gap = form.style.thought_to_text + text + form.style.text_to_call
    reply = form.thought.open + "I <see" + form.thought.close + gap
    reply += form.write_calls([{"name": tool, "arguments": values} for tool, values in calls])

    tools = Tools({"f": {}, "g.h": {}}, required=False, parallel=True)
    prompt = one.prompt(tools=tools)
    whole = one.parse(prompt, [reply], tools)
    assert (whole.thought, whole.text, as_objects(whole.calls)) == ("I <see", text, calls)
    for cut in range(len(reply)):
        assert one.parse(prompt, [reply[:cut], reply[cut:]], tools) == whole
        # Where the reply ends there, the calls are given as far as they were written.
        short = one.parse(prompt, [reply[:cut]], tools)
        for (tool, begun), (same_tool, arguments) in zip(short.calls, whole.calls, strict=False):
            assert tool == same_tool or name.startswith("glm")
            assert arguments.startswith(begun)
        if short.has_whole_calls:
            assert short.calls == whole.calls[: len(short.calls)]


# Harmony always thinks, and the plain template drops thoughts. It is tested with its own.
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "harmony"])
def test_a_call_that_is_sent_back_is_rendered_as_the_grammar_wrote_it(name):
    one = family(name)
    tools = strict(f=CITY | {"additionalProperties": False})
    prompt = one.prompt(tools=tools)
    ids, _ = one.walk(one.compile(prompt, tools), random.Random(0))
    reply = one.decode(ids)
    message = one.parse(prompt, [reply], tools).message()
    assert message["tool_calls"]
    assert unmarked(one.prompt([QUESTION, message], tools)).startswith(unmarked(prompt) + reply)


@pytest.mark.parametrize("name", FORMATS)
def test_text_outside_the_grammar_parses_alike_however_divided(name):
    one = family(name, thinks=True)
    form = one.form
    marks = [form.start, form.before_name, form.after_name, form.between, form.end]
    marks += [*form.parsed_tags, *vars(form.arguments).values(), form.start[:3]]
    opening = form.start + form.before_name + "f" + form.after_name
    tools = Tools({"f": {}}, required=False, parallel=True)
    for seed in range(200):
        rng = random.Random(seed)
        text = mixture(rng, [*marks, opening, opening, "{}", "12", *'{}[],:"\\ \na'], 12)
        options = {"tools": tools, "constrained": seed % 2}
        assert one.parse("", divided(rng, text), **options) == one.parse("", [text], **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [("hermes", 'So\n<tool_call>\n{"name": "wea'), ("llama3", '{"name": "Ann", "age": 3}')],
)
def test_a_call_that_names_no_tool_is_content(name, text):
    for pieces in ([text], list(text)):
        assert family(name).parse("", pieces, strict(f=CITY)) == ("", text, [], False)


def test_whitespace_beyond_the_templates_own_stays_in_the_text():
    one = family("hermes")
    tools = strict(False, f=CITY)
    reply = "So.\n\n" + written(one, "f", {"city": "Oslo"})
    parsed = one.parse("", [reply], tools)
    assert parsed.text == "So.\n"
    assert reply in one.prompt([QUESTION, parsed.message()], tools)


@pytest.mark.parametrize("name", FORMATS)
def test_under_auto_a_call_is_held_to_its_schema(name):
    one = family(name, tags_are_tokens=False)
    tools = strict(False, f=CITY)
    compiled = one.compile(one.prompt(tools=tools), tools)
    before = "<|channel|>final<|message|>" if name == "harmony" else ""
    assert one.accepts(compiled, written(one, "f", {"city": "Oslo"}))
    assert one.accepts(compiled, before + '{"a": <tool [T')
    assert not one.accepts(compiled, written(one, "f", {"city": "Rome"}))
    assert not one.accepts(compiled, written(one, "f", {}))
    assert not one.accepts(compiled, written(one, "g", {"city": "Oslo"}))


@pytest.mark.parametrize("name", ["hermes", "mistral", "qwen-xml", "deepseek-v4"])
def test_a_call_is_held_to_its_schema_though_the_model_spells_its_first_tag(name):
    one = family(name)
    tools = strict(False, f=CITY)
    matcher = one.compile(one.prompt(tools=tools), tools).matcher
    spelled = [token for char in one.form.start for token in one.encode(char)]
    assert matcher.try_consume_tokens(spelled) == len(spelled)
    assert not matcher.is_accepting()


@pytest.mark.parametrize("name", TAGGED[:3])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "\n a \n", "\n a \n"),
        ({"type": "integer"}, "12", 12),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "1.5", 1.5),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "1.5 kg", "1.5 kg"),
        ({"type": "array"}, '["</arg_value>"]', ["</arg_value>"]),
        ({}, "[1, true]", [1, True]),
        ({}, "word", "word"),
    ],
)
def test_a_value_without_quotes_is_typed_by_its_schema(name, schema, text, value):
    one = family(name, tags_are_tokens=False)
    tools = strict(f={"type": "object", "properties": {"a": schema}})
    reply = written(one, "f", {"a": text})
    assert one.accepts(one.compile("", tools), reply)
    assert as_objects(one.parse("", list(reply), tools).calls) == [("f", {"a": value})]


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_string_is_streamed_before_it_ends(name):
    one = family(name)
    tools = strict(f={"type": "object", "properties": {"a": {"type": "string"}}})
    begun, _, _ = written(one, "f", {"a": "line\nMORE"}).partition("MORE")
    events = one.template.reply_parser("", tools).push(begun + "and", final=False)
    assert events[-1].text == '{"a": "line\\nand'


UNIQUE = {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True, "minItems": 2}


@pytest.mark.parametrize("name", ["harmony", *TAGGED])
def test_unique_items_are_held_to(name):
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "tags": UNIQUE}}
    tools = strict(f=schema | {"required": ["a", "tags"]})
    assert check_walks(family(name), tools, random.Random(0), count=10)


@pytest.mark.parametrize(
    ("name", "schema", "named"),
    [
        ("gemma4", {"properties": {"tags": UNIQUE}}, "\"uniqueItems\" on 'tags'"),
        ("gemma4", {"required": ["a:b"]}, "\"required\" name 'a:b'"),
        ("qwen-xml", {"required": ["a>b"]}, "\"required\" name 'a>b'"),
    ],
)
def test_what_a_syntax_cannot_hold_is_refused_by_name_only_if_strict(name, schema, named):
    tools = strict(find=schema | {"type": "object"})
    with pytest.raises(RequestError, match=f"tool 'find' .*{named}"):
        family(name).compile("", tools)
    family(name).compile("", tools._replace(strict=frozenset()))


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "f", "parameters": {"city": "Oslo"}}',
        '{"name":"f","parameters":{"city":"Oslo"}}',
        '{"type": "function", "name": "f", "parameters": {"city": "Oslo"}}',
        '{"type":"function","name":"f","parameters":{"city":"Oslo"}}',
    ],
)
def test_llama_writes_one_call_in_several_ways(reply):
    one = Family(PLAIN, "llama3", more_tokens=["<|python_tag|>"])
    tools = strict(False, f=CITY)
    compiled = one.compile("", tools)
    for text in (reply, f"<|python_tag|>{reply}"):
        assert one.accepts(compiled, text)
        assert as_objects(one.parse("", list(text), tools).calls) == [("f", {"city": "Oslo"})]
        assert not one.accepts(compiled, text.replace("Oslo", "Rome"))
        assert not one.accepts(compiled, f"{text}; {reply}")


def test_harmony_as_the_models_write_it():
    one = family("harmony")
    tools = strict(False, f=CITY)
    prompt = one.prompt(tools=tools)
    thought = "<|channel|>analysis<|message|>Hm.\n<|end|><|start|>assistant"
    plan = "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"city": "Oslo"}'
    final = "<|channel|>final<|message|>Snow."
    calls = [("f", '{"city": "Oslo"}')]
    for reply, wanted in [
        (thought + call, ("Hm.\n", "", calls, True)),
        (thought + plan + call, ("Hm.\n", "I will look.", calls, True)),
        (thought + final, ("Hm.\n", "Snow.", [], False)),
        (final, ("", "Snow.", [], False)),
    ]:
        assert one.accepts(one.compile(prompt, tools), reply)
        assert one.parse(prompt, list(reply), tools) == wanted
    assert one.parse(prompt, [thought + thought + final]) == ("Hm.\nHm.\n", "Snow.", [], False)
    assert one.parse(prompt, [thought + "<|channel|>fin"]) == ("Hm.\n", "", [], False)
    assert one.parse(prompt, [final + "<|end|>"]).text == "Snow."
    assert one.parse(prompt + final, [" Lots."], begun_reply="Snow.").text == " Lots."


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_the_thought_and_the_constraint_follows(name, tags_are_tokens, budget):
    one = family(name, tags_are_tokens, thinks=True)
    form = one.form
    opening = form.style.before_thought + form.thought.open + form.style.thought_start
    rng = random.Random(0)
    lengths = set()
    for prompt in (one.prompt(), one.prompt() + opening):
        compiled = one.compile(prompt, schema=ANSWER, budget=budget)
        for _ in range(10):
            ids, ended = one.walk(compiled, rng, phrases=[opening, "a b c d e f"])
            parsed = one.parse(prompt, [one.decode(ids)], constrained=True)
            assert ended == "stop"
            assert json.loads(parsed.text) in ({"a": True}, {"a": False})
            lengths.add(len(one.encode(parsed.thought)))
    assert budget <= max(lengths) <= budget + 3 * bool(budget)  # A character is let end.


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_call_is_closed_within_max_tokens(name):
    one = family(name)
    properties = {"a": {"type": "string", "minLength": 2}, "b": {"type": "array"}, "c": {}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    schema["additionalProperties"] = True
    compiled = one.compile("", strict(f=schema), closable=True)
    for seed in range(5):
        ids, _ = one.walk(compiled, random.Random(seed), room=len(compiled.shortest) + 6)
        ((_, arguments),) = as_objects(one.parse("", [one.decode(ids)], strict(f=schema)).calls)
        jsonschema.validate(arguments, schema)


def test_added_tokens_that_are_markup_may_be_written_under_a_constraint():
    one = Family(PLAIN, more_tokens=["<table>", "</b>", "<h1>", "<fim_pad>"])
    compiled = one.compile("", schema={"type": "string"})
    assert len(one.encode("<table></b><h1>")) == 3
    assert one.accepts(compiled, '"<table></b><h1>"')
    assert not one.accepts(compiled, '"<fim_pad>"')
    forced = one.compile("", schema={"const": "a<table>"})
    assert one.decode(forced.opening) == '"a<table>"'
