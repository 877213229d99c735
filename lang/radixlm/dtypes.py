"""What `gen`'s ``dtype`` stands for: a constraint on the text, and a way to parse it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from . import bridge
from .ir import Gen, Json, Select

# Amid prose a model does not end a number with EOS. So the constraint lets it begin what follows,
# and a stop string cuts that off.
AFTER_NUMBER = r"([.,]?[ \n](?s:.*))?"
NUMBER_STOPS = [" ", "\n", ". ", ".\n", ", ", ",\n"]
OWN_STOP = "own_stop"  # the option that holds those stop strings, apart from the caller's
# The option that lets the model write a space first, as after "The answer is". That space belongs
# to the state's text, and not to the variable.
LEADING_SPACE = "leading_space"


class Dtype(NamedTuple):
    options: Json  # to add to the gen's
    parse: Callable[[str], Any]


SCALARS = {
    "int": Dtype({"regex": "-?[0-9]+" + AFTER_NUMBER, OWN_STOP: NUMBER_STOPS}, int),
    "float": Dtype({"regex": r"-?[0-9]+(\.[0-9]+)?" + AFTER_NUMBER, OWN_STOP: NUMBER_STOPS}, float),
    "bool": Dtype({"choices": ["True", "False"]}, lambda text: text == "True"),
    "str": Dtype({"json_schema": {"type": "string"}}, json.loads),
}


def read_dtype(dtype: Any) -> Dtype:
    """A type's constraint and parser. A space may come first, unless a value may begin with one."""
    options, parse = _look_up(dtype)
    is_scalar = dtype in (int, float, bool, str) or isinstance(dtype, str)
    words = options.get("choices")
    has_plain_words = words and not any(word.startswith(" ") for word in words)
    if is_scalar or has_plain_words or "json_schema" in options:
        options = options | {LEADING_SPACE: True}
    return Dtype(options, parse)


def may_lead_with_space(op: Gen | Select) -> bool:
    return isinstance(op, Gen) and LEADING_SPACE in op.options


def without_leading_space(op: Gen | Select, text: str) -> str:
    """The part of a call's text, or of its first piece, that is its variable."""
    return text.removeprefix(" ") if may_lead_with_space(op) else text


def _look_up(dtype: Any) -> Dtype:
    """Look up a scalar type, or its name. The runtime turns any other type into a constraint."""
    if dtype in (int, float, bool, str):
        return SCALARS[dtype.__name__]
    if not isinstance(dtype, str):
        constraint = bridge.from_type(dtype)
        return Dtype({constraint.field: constraint.value}, constraint.parse)
    if dtype not in SCALARS:
        names = ", ".join(map(repr, SCALARS))
        raise TypeError(f"dtype must be a type, or one of {names}, not {dtype!r}")
    return SCALARS[dtype]
