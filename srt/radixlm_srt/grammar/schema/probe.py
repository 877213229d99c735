"""Asks llguidance what it makes of a schema, over single bytes and so for any model."""

import json
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .keywords import WITH_SUBSCHEMAS
from .limits import MAX_PARSER_ITEMS, Schema

CACHED_ANSWERS = 1024
LONGEST_CACHED = 2000  # characters
MAX_REASON = 200  # characters
UNSATISFIABLE = "Unsatisfiable schema"
# llguidance takes up to 8 KiB of stack for each level of a schema, and here has only the caller's.
MAX_BRANCHES = 400  # subschemas that lead to others


def can_probe(nodes: list[Schema]) -> bool:
    """Whether a schema with these subschemas is sure not to overflow the stack."""
    branches = [node for node in nodes if "$ref" in node or node.keys() & WITH_SUBSCHEMAS]
    return len(branches) <= MAX_BRANCHES


def grammar_for(schema: Schema) -> str:
    return json.dumps({"grammars": [{"json_schema": schema}]})


def byte_matcher(grammar: str) -> LLMatcher:
    limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
    return LLMatcher(_bytes_tokenizer(), grammar, log_level=0, limits=limits)


@cache
def _bytes_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def objection(schema: Schema) -> str:
    """Why llguidance refuses a schema, or nothing if it does not."""
    grammar = grammar_for(schema)
    ask = _remembered_objection if len(grammar) <= LONGEST_CACHED else _objection
    return ask(grammar)


def _objection(grammar: str) -> str:
    matcher = byte_matcher(grammar)
    if not matcher.is_error():
        matcher.compute_bitmask()  # Some errors show only in use.
    problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
    return " ".join(" ".join(problems).split())[:MAX_REASON]


_remembered_objection = lru_cache(CACHED_ANSWERS)(_objection)
