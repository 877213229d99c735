"""Writes each kind of constraint as a subgrammar: one entry in an llguidance grammar's list."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from ..common.errors import RequestError
from .ending import completes
from .schema import UnenforceableError, enforceable

Subgrammar = dict[str, Any]  # {"json_schema": ...} or {"lark_grammar": ...}

MAX_GRAMMAR_LENGTH = 100_000  # GBNF is converted in Python, outside the compiler's time limit.
MAX_RULES = 2000  # Compiling takes stack for each link of a chain of rules.
ANY_RULE = re.compile(r'^[^\n:"/]*:', re.MULTILINE)
GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
VERBOSE_FLAG = re.compile(r"\(\?[imsuUR]*x")

MAX_WHITESPACE_PATTERN = 100  # characters
CACHED_WHITESPACE_PATTERNS = 64
MAX_INDENT = 8
# All that a whitespace pattern can choose from. Unbounded, it would let a model write only spaces.
WHITESPACE_RUNS = (
    "",
    " ",
    "  ",
    "\t",
    "\n",
    *("\n" + " " * width for width in range(1, MAX_INDENT + 1)),
    *("\n" + "\t" * width for width in range(1, MAX_INDENT + 1)),
)


def make_subgrammar(field: str, value: Any, whitespace_pattern: str | None) -> Subgrammar:
    """The subgrammar for the value of json_schema, regex, choices or grammar."""
    if field == "json_schema":
        return schema_subgrammar(value, whitespace_pattern, field)
    if field == "regex":
        lark = _lark_for_regex(value, field)
    elif field == "choices":
        lark = _lark_for_choices(value)
    else:
        lark = _lark_for_grammar(value, field)
    return {"lark_grammar": lark}


def lark_literal(text: str) -> str:
    """Quote a text as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _lark_for_choices(choices: list[str]) -> str:
    # One terminal: with several, the lexer could not back out of a longer choice's start.
    return "start: CHOICE\nCHOICE: " + " | ".join(map(lark_literal, choices))


def _lark_for_regex(pattern: str, field: str) -> str:
    """Convert a regex, but refuse one that llguidance's converter would get wrong.

    It would drop a last backslash, and let a comment run on past its line.
    """
    last_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if last_backslashes % 2 == 1:
        raise RequestError(f"{field} ends in a lone backslash", field)
    if "\n" in pattern and VERBOSE_FLAG.search(pattern):
        raise RequestError(
            f"{field} cannot have both the flag x and line breaks: write it on one line", field
        )
    return f"start: /{regex_to_lark(pattern)}/" if pattern else 'start: ""'


def _lark_for_grammar(source: str, field: str) -> str:
    """Check the size of a Lark or GBNF grammar, and convert it if it is GBNF."""
    if len(source) > MAX_GRAMMAR_LENGTH or len(ANY_RULE.findall(source)) > MAX_RULES:
        raise RequestError(
            f"grammar has more than {MAX_GRAMMAR_LENGTH} characters or {MAX_RULES} rules", field
        )
    if not GBNF_RULE.search(source):
        return source
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # The converter raises plain exceptions.
        raise RequestError(f"grammar is not valid GBNF: {error}", field) from error


def schema_subgrammar(
    value: Any,
    whitespace_pattern: str | None,
    field: str,
    strict: bool = True,
    simple: bool = False,
) -> Subgrammar:
    """The subgrammar for a JSON Schema, given as a mapping or as text. Errors name ``field``.

    A keyword that cannot be enforced is refused if ``strict``, and else dropped.
    ``simple`` asks for a schema that simple_schema.py can take apart.
    """
    try:
        schema, has_free_keys = enforceable(_schema_text(value, field), strict, simple)
    except (UnenforceableError, RecursionError) as error:
        raise RequestError(f"{field} cannot be enforced: {error}", field) from error

    space = " " if whitespace_pattern is None else _bounded_whitespace(whitespace_pattern)
    options = {
        "item_separator": f",{space}",
        "key_separator": f":{space}",
        "whitespace_flexible": False,
        "json_allow_general_unicode_escapes": True,
    }
    if has_free_keys:  # Written "\u0061", such a key would escape the schema of the property "a".
        options["json_allow_general_unicode_escapes"] = False
        options["json_allowed_escapes"] = 'nrbtf\\"'
    # Ours replace any options in the schema, some of which would loosen it.
    schema["x-guidance"] = options
    return {"json_schema": schema}


def _schema_text(value: Any, field: str) -> str:
    """The schema as the text of a JSON object."""
    try:
        if isinstance(value, str):
            value = json.loads(value)
        elif isinstance(value, Mapping):
            value = dict(value)
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field) from error
    if value is True:  # Both of these allow any document.
        return "{}"
    if not isinstance(value, dict):
        raise RequestError(f"{field} must be a JSON Schema object", field)
    return text


@lru_cache(CACHED_WHITESPACE_PATTERNS)
def _bounded_whitespace(pattern: str) -> str:
    """A regex for those of WHITESPACE_RUNS that the pattern matches.

    llguidance does the matching, since `re` can backtrack for minutes while it holds the GIL.
    """
    field = "whitespace_pattern"
    if len(pattern) > MAX_WHITESPACE_PATTERN:
        raise RequestError(f"{field} is over {MAX_WHITESPACE_PATTERN} characters", field)
    matcher = LLMatcher(LLTokenizer("byte"), _lark_for_regex(pattern, field), log_level=0)
    if matcher.is_error():
        raise RequestError(f"{field} is not a valid regex: {matcher.get_error()}", field)

    allowed = [run for run in WHITESPACE_RUNS if completes(matcher, list(run.encode()))]
    if not allowed:
        raise RequestError(f"{field} matches no short run of whitespace", field)
    escaped = [json.dumps(run).strip('"') for run in allowed]
    return "(" + "|".join(escaped) + ")"
