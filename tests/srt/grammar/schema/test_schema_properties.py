"""Random schemas against `jsonschema`: nothing invalid gets in, and what is ordinary does."""

import json
import random
import re

import pytest
from schema_judges import Grammar, is_valid
from schema_makers import NAMES, ordinary_schema, random_pattern, random_value, some, wild_schema

from radixlm_srt import RequestError

SEEDS = range(4)
LINES = ["", "a", "b", "1", ".", " ", "aa", "ab", "ba", "a1", "a.", "b b", "abc", "1ab", "aab1"]


def samples(grammar, rng, count):
    return list(filter(None, (grammar.sample(rng) for _ in range(count))))


def check_wild_schema(rng):
    """Returns how many documents were judged."""
    schema = wild_schema(rng)
    values = [random_value(rng) for _ in range(20)]
    try:
        grammar = Grammar(schema)
    except RequestError as error:
        assert re.search(r'"[\w$]+" at #/', str(error)), (schema, error)
        return 0
    texts = samples(grammar, rng, 10)
    texts += [json.dumps(value) for value in values if grammar.accepts(value)]
    for text in texts:
        assert is_valid(schema, text), (schema, text)
    return len(texts)


def check_loose_schema(rng):
    """Returns whether a keyword had to be dropped."""
    schema = wild_schema(rng)
    loose = Grammar(schema, strict=False)
    texts = samples(loose, rng, 3)
    try:
        Grammar(schema)
    except RequestError:
        return True
    for text in texts:
        assert is_valid(schema, text), (schema, text)
    return False


def check_ordinary_schema(rng):
    """Returns how many of its instances were valid."""
    schema = ordinary_schema(rng)
    values = [{key: random_value(rng, 1) for key in some(rng, NAMES, 0, 3)} for _ in range(60)]
    valid = [is_valid(schema, json.dumps(value)) for value in values]
    try:
        grammar = Grammar(schema)
    except RequestError:
        assert not any(valid), schema
        return 0
    for value, wanted in zip(values, valid, strict=True):
        assert grammar.accepts(value) == wanted, (schema, value)
    for text in samples(grammar, rng, 5):
        assert is_valid(schema, text), (schema, text)
    return sum(valid)


def check_pattern(rng):
    """Returns how many lines were accepted."""
    pattern = random_pattern(rng)
    holds = rng.random() < 0.7
    schema = {"pattern": pattern} if holds else {"not": {"pattern": pattern}}
    grammar = Grammar({"anyOf": [{"type": "string", **schema}, {"type": "null"}]})
    drawn = [json.loads(text) for text in samples(grammar, rng, 5)]
    lines = [*LINES, *(line for line in drawn if line is not None and line.isprintable())]
    accepted = [line for line in lines if grammar.accepts(line)]
    wanted = [line for line in lines if bool(re.search(pattern, line, re.ASCII)) == holds]
    assert accepted == wanted, schema
    return len(accepted)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_schema_admits_only_valid_documents_or_is_refused_by_place(seed):
    rng = random.Random(seed)
    assert sum(check_wild_schema(rng) for _ in range(150)) > 1000


@pytest.mark.parametrize("seed", SEEDS)
def test_a_schema_that_is_not_strict_compiles_and_drops_only_what_it_must(seed):
    rng = random.Random(f"loose {seed}")
    assert 0 < sum(check_loose_schema(rng) for _ in range(60)) < 30


@pytest.mark.parametrize("seed", SEEDS)
def test_an_ordinary_schema_admits_just_the_valid_documents(seed):
    rng = random.Random(seed)
    assert sum(check_ordinary_schema(rng) for _ in range(25)) > 50


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pattern_with_look_arounds_matches_what_re_does(seed):
    rng = random.Random(seed)
    assert sum(check_pattern(rng) for _ in range(50)) > 200
