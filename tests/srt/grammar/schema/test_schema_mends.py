"""Where llguidance by itself would let an invalid value through, or bar a valid one."""

import json
import random
from itertools import product

import pytest
from schema_judges import Grammar, is_valid

DIGITS = ["".join(digits) for count in (1, 2, 3) for digits in product("0159", repeat=count)]
FRACTIONS = ["", *(f".{digits}" for digits in DIGITS if not digits.endswith("0"))]
MAGNITUDES = [whole + fraction for whole in ("0", "1", "19") for fraction in FRACTIONS]
NUMBERS = MAGNITUDES + [f"-{text}" for text in MAGNITUDES if text != "0"]


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r'^[^"]*$', "\\a\n"),
        (r"^[^\\]*$", '"a\n'),
        (r'^[^"\\\n]+$', "a"),
        (r'^[^-"]$', "\\a\n"),
        (r'^[^]"]$', "\\a\n"),
        (r'^[^\["]$', "\\a\n"),
        (r'^([^"\r\n]|\r|\n)*$', "\\a\n"),
        (r'^([^"\x0e]|\u000E)*$', "\\a\n"),
        (r"^[\x00-\x20]*$", "\n"),
        (r"^\P{P}*$", "a\n"),
        (r"^[[:cntrl:]a]*$", "a\n"),
        (r'(?i)^[^"A]*$', "\\\n"),
        (r'^(?!a)[^"]*$', "\\\n"),
        (r"^\[?[\s\S]\]?$", '"\\a\n'),
    ],
)
def test_a_class_takes_a_quote_or_a_backslash_only_if_it_holds_one(pattern, allowed):
    texts = list('"\\a\n')
    string = Grammar({"type": "string", "pattern": pattern})
    listed = Grammar({"enum": texts, "pattern": pattern, "not": {"const": 1}})
    keys = Grammar({"patternProperties": {pattern: {}}, "additionalProperties": False})
    for text in texts:
        verdicts = [string.accepts(text), listed.accepts(text), keys.accepts({text: 1})]
        assert verdicts == [text in allowed] * 3, text


def test_a_negated_pattern_keeps_a_quote_out():
    grammar = Grammar({"type": "string", "not": {"pattern": '"'}})
    assert grammar.accepts("a\\b")
    assert not grammar.accepts('a"b')


@pytest.mark.parametrize("seed", range(40))
def test_bounds_admit_exactly_the_numbers_within_them(seed):
    rng = random.Random(seed)
    start = rng.randrange(len(NUMBERS) - 40)
    ordered = sorted(map(json.loads, NUMBERS))
    low, high = ordered[start], rng.choice([ordered[start + rng.randrange(2, 40)], 19.999])
    lower = {rng.choice(["minimum", "exclusiveMinimum"]): low}
    upper = {rng.choice(["maximum", "exclusiveMaximum"]): high}
    stepped = upper | {"multipleOf": 0.05}
    bounds = rng.choice([lower, upper, lower | upper, lower | upper, stepped])
    schema = {"type": rng.choice(["number", ["number", "null"]]), **bounds}
    grammar = Grammar(schema)
    wrong = [text for text in NUMBERS if grammar.accepts_text(text) != is_valid(schema, text)]
    assert wrong == [], schema


@pytest.mark.parametrize("bounds", [{"exclusiveMinimum": 0}, {"minimum": 0.25, "maximum": 1.5}])
@pytest.mark.parametrize("value", ["0.5", "1.5"])
def test_each_multiple_has_a_spelling(bounds, value):
    grammar = Grammar({"type": "number", "multipleOf": 0.25, **bounds})
    assert grammar.accepts_text(value) or grammar.accepts_text(value + "0")


@pytest.mark.parametrize(
    "noise",
    [{"nullable": "no"}, {"maxLength": None}, {"additionalItems": None}, {"minimum": "2020-01-01"}],
)
def test_a_malformed_keyword_that_says_nothing_is_ignored(noise):
    grammar = Grammar({"type": "string", **noise})
    assert [grammar.accepts(value) for value in ("a", None)] == [True, False]
