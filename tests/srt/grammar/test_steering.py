"""Steering keeps unique arrays unique, and leaves every valid document possible."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from radixlm_srt.grammar.compiled import CORE_LIMITS, Source, compile_grammar
from radixlm_srt.grammar.subgrammars import schema_subgrammar
from radixlm_srt.grammar.unique.marks import mark_documents
from radixlm_srt.grammar.unique.reader import Reader
from radixlm_srt.grammar.unique.steering import Steering
from radixlm_srt.grammar.vocabulary import Vocabulary
from radixlm_srt.text.tokenizer import Tokenizer
from tiny import EOS, byte_level_tokenizer, write_tokenizer

# Tokens that reach over the end of an item, or of a document.
WIDE_TOKENS = ['", "', '"]', ", 1", "1, 1", "], [", "}, {", '": [', "]}", "true, ", "]]", " {"]
COLOURS = {"enum": ["red", "rose", "green"]}
BOOLEAN = {"type": "boolean"}


def unique(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    backend = byte_level_tokenizer()
    backend.add_tokens(WIDE_TOKENS)
    folder = write_tokenizer(tmp_path_factory.mktemp("wide"), backend)
    return Vocabulary(Tokenizer(folder), backend.get_vocab_size(), [EOS])


def grammar_of(schema, outline=None):
    body = schema_subgrammar(schema, None, "json_schema")
    if outline is None:
        return json.dumps({"grammars": [body]})
    return json.dumps({"grammars": [{"lark_grammar": outline}, body | {"name": "body"}]})


def start_steering(grammar, vocabulary):
    marked = mark_documents(grammar)
    matcher = LLMatcher(vocabulary.letters, marked.grammar)
    assert not matcher.is_error(), matcher.get_error()
    return Steering(matcher, marked.roots, vocabulary)


def admitted_start(grammar, vocabulary, text):
    """As much of the text as steering admits, when it comes a byte at a time."""
    steering = start_steering(grammar, vocabulary)
    letters = text.encode()
    for at, letter in enumerate(letters):
        if not steering.admit([letter]):
            return letters[:at].decode(errors="ignore")
    assert steering.matcher.is_accepting()
    return text


def random_document(grammar, vocabulary, rng):
    """Write random tokens, of those that both the grammar and steering allow."""
    matcher = LLMatcher(vocabulary.tokens, grammar)
    steering = start_steering(grammar, vocabulary)
    tokens = []
    while not matcher.is_stopped():
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
        rng.shuffle(allowed)
        admitted = (token for token in allowed if steering.admit(vocabulary.spell(token)))
        token = next(admitted, None)
        assert token is not None, f"a dead end after {bytes(vocabulary.spell_all(tokens))}"
        assert matcher.consume_token(token)
        tokens.append(token)
    return json.loads(bytes(vocabulary.spell_all(tokens)))


SMALL_INTEGER = {"type": "integer", "minimum": -2, "maximum": 11}
TREE = record(
    tags=unique(COLOURS), children={"items": {"$ref": "#"}, "maxItems": 1, "type": "array"}
)


@pytest.mark.parametrize(
    "schema",
    [
        unique(COLOURS, minItems=3),
        unique(BOOLEAN),
        unique(SMALL_INTEGER, minItems=14),
        unique({"type": "string", "pattern": "^[ab]{0,2}$"}, minItems=5),
        unique({"enum": [1, "1", True, None, [1], {"a": 1}, 1.5, 15]}, minItems=6),
        unique(record(a=BOOLEAN, b=COLOURS), minItems=4),
        unique(unique(BOOLEAN), minItems=4),
        record(free={"type": "array", "items": BOOLEAN, "minItems": 3}, set=unique(BOOLEAN)),
        {"type": "array", "prefixItems": [BOOLEAN, unique(COLOURS, minItems=2)], "items": False},
        {"anyOf": [unique(COLOURS, minItems=2), record(a=unique(BOOLEAN))]},
        TREE,
    ],
)
def test_random_documents_are_valid_and_meet_no_dead_end(vocabulary, schema):
    grammar = grammar_of(schema)
    rng = random.Random(0)
    for _ in range(15):
        jsonschema.validate(random_document(grammar, vocabulary, rng), schema)


@pytest.mark.parametrize(
    ("items", "admitted", "refused"),
    [
        (COLOURS, '["red", "r', 'ed"]'),
        (COLOURS, '["red", "rose", "', 'red"]'),
        ({"type": "string"}, '["a", "a', '"]'),
        ({"type": "string"}, '["é\\n", "\\u00e9\\u000a', '"]'),
        ({"type": "string"}, '["🦉", "\\ud83e\\udd89', '"]'),
        ({"type": "string", "maxLength": 1}, '["a", "\\u006', '1"]'),
        ({"type": "number"}, "[10, 1.0e1", "]"),
        ({"type": "number"}, "[0, -0.0", ", 1]"),
        ({"type": "integer", "minimum": 0, "maximum": 15}, "[1, 2, ", "2]"),
        ({"type": "object"}, '[{"a": 1, "b": [2]}, {"b": [2.0], "a": 1', "}]"),
        (record(a=BOOLEAN), '[{"a": true}, {"a": false}', ', {"a": true}]'),
    ],
)
def test_a_repeat_is_turned_down_once_it_is_certain(vocabulary, items, admitted, refused):
    grammar = grammar_of(unique(items))
    assert admitted_start(grammar, vocabulary, admitted + refused) == admitted


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        '["a", "ab", "a,", "a\\"", "", "[", "]"]',
        '[1, true, "1", 10, 1.5, 0, false, null, "null"]',
        '[[1, 1], [1], [], {}, {"a": [1, 1]}, {"a": [1]}]',
    ],
)
def test_distinct_items_are_admitted(vocabulary, text):
    assert admitted_start(grammar_of(unique({})), vocabulary, text) == text


def test_only_the_grammars_own_documents_are_steered(vocabulary):
    outline = 'start: prose (@body ";")+\nprose[lazy]: /(?s:.*)/ "</think>"'
    grammar = grammar_of(unique({"type": "integer"}), outline)
    admitted = 'Is [1, 1] or {"a": [" right?</think>[1, 2];[2, 1, 2'
    assert admitted_start(grammar, vocabulary, admitted + "];") == admitted


def test_a_grammar_without_unique_arrays_is_not_steered():
    assert mark_documents(grammar_of({"type": "array", "uniqueItems": False})) is None


def test_a_number_is_admitted_without_a_search_through_the_items_after_it(vocabulary, monkeypatch):
    moves = []
    after = Reader.after
    monkeypatch.setattr(Reader, "after", lambda *given: moves.append(given) or after(*given))
    grammar = grammar_of(unique({"type": "integer"}, minItems=50))
    assert admitted_start(grammar, vocabulary, "[1, 2, 1,") == "[1, 2, 1"
    assert len(moves) < 50


def test_the_shortest_document_of_many_unique_numbers_is_found(vocabulary):
    source = Source(grammar_of(unique({"type": "integer"}, minItems=20)), closable=True)
    shortest = compile_grammar(source, vocabulary, CORE_LIMITS).shortest
    items = json.loads(bytes(vocabulary.spell_all(shortest)))
    assert len(set(items)) == len(items) == 20
