"""Two judges of a document: the grammar that a schema becomes, and `jsonschema`."""

import json
from decimal import Decimal, localcontext
from itertools import islice, permutations, product

import jsonschema
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from radixlm_srt.grammar.compiled import MAX_PARSER_ITEMS
from radixlm_srt.grammar.ending import completes
from radixlm_srt.grammar.schema import UNIQUE_MARK
from radixlm_srt.grammar.subgrammars import schema_subgrammar

BYTES = LLTokenizer("byte")
MAX_ORDERS = 200  # of an instance's keys
LONGEST_SAMPLE = 400  # bytes

# A sample mostly uses the letters that the schemas speak of, and soon closes what it opens.
WEIGHTS = np.full(256, 0.002)
WEIGHTS[list(b"abcx0123-.[{tfn ")] = 1
WEIGHTS[list(b'",]}')] = 3

Plain = jsonschema.Draft202012Validator
Marked = jsonschema.validators.extend(Plain, {UNIQUE_MARK: Plain.VALIDATORS["uniqueItems"]})
Oracle = jsonschema.validators.extend(
    Plain,
    {"dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"]},
    type_checker=Plain.TYPE_CHECKER.redefine(
        "integer", lambda _, value: type(value) in (int, Decimal) and value == int(value)
    ),
)


def read_exactly(text):
    return json.loads(text, parse_float=Decimal)


def is_valid(schema, text):
    with localcontext(prec=LONGEST_SAMPLE):
        return Oracle(read_exactly(json.dumps(schema))).is_valid(read_exactly(text))


class Grammar:
    """A schema's grammar over single bytes. `jsonschema` stands in for the steering of marks."""

    def __init__(self, schema, strict=True):
        subgrammar = schema_subgrammar(schema, None, "json_schema", strict)
        self.schema = subgrammar["json_schema"]
        limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS)
        grammar = json.dumps({"grammars": [subgrammar]})
        self._matcher = LLMatcher(BYTES, grammar, log_level=0, limits=limits)
        assert not self._matcher.is_error(), self._matcher.get_error()
        assert not self._matcher.get_grammar_warnings()
        self._has_marks = UNIQUE_MARK in grammar

    def accepts(self, value):
        """Whether a value can be written, with its keys in some order."""
        texts = (json.dumps(one, ensure_ascii=False) for one in islice(orders(value), MAX_ORDERS))
        return any(map(self.accepts_text, texts))

    def accepts_text(self, text):
        return completes(self._matcher, list(text.encode())) and self._keeps_marks(text)

    def sample(self, rng):
        """The text of a random walk through the grammar, or None if it came to no end."""
        matcher = self._matcher.deep_copy()
        text = bytearray()
        while len(text) < LONGEST_SAMPLE:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256] > 0
            assert not matcher.is_error(), (bytes(text), matcher.get_error())
            if matcher.is_accepting() and (not allowed.any() or rng.random() < 0.4):
                return text.decode() if self._keeps_marks(text) else None
            assert allowed.any(), f"a dead end after {bytes(text)}"
            bounds = np.cumsum(WEIGHTS * allowed)
            text.append(np.searchsorted(bounds, rng.random() * bounds[-1], side="right"))
            matcher.consume_token(text[-1])
        return None

    def _keeps_marks(self, text):
        if not self._has_marks:
            return True
        errors = list(Marked(self.schema).iter_errors(json.loads(text)))
        for error in errors:  # The list grows by the errors within anyOf.
            errors += error.context
        return all(error.validator != UNIQUE_MARK for error in errors)


def orders(value):
    """The value with the keys of its objects in each order."""
    if isinstance(value, list):
        yield from map(list, product(*map(orders, value)))
    elif isinstance(value, dict):
        for keys in permutations(value):
            for members in product(*(orders(value[key]) for key in keys)):
                yield dict(zip(keys, members, strict=True))
    else:
        yield value
