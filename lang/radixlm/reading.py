"""What each kind of variable gives when it is read: its text, value, meta info or calls."""

from collections.abc import Callable
from typing import Any

from .dtypes import OWN_STOP, without_leading_space
from .executor import Run
from .ir import Call, Gen, Plain, Raised, Result, Scope, Stored, Thought, Variable
from .text.cursor import text_after
from .tools import ToolCall
from .waiting import Waits

QUOTED_CHARACTERS = 80  # of the end of a text that was cut short

Reader = Callable[[Run, Variable], Waits[Any]]


def text_of(run: Run, variable: Variable) -> Waits[Any]:
    """A variable's text. One that the body set itself is given as it is."""
    match variable:
        case Call():
            result = yield from variable.outcome()
            return without_leading_space(variable.op, result.text)
        case Thought(call):
            result = yield from call.outcome()
            return result.thought
        case Scope(history, start):
            template = yield from run.ready(history)
            return text_after(history, start, template)
        case Stored():
            return stored(variable.text)
        case Plain(value):
            return value
    return (yield from _read_each(text_of, run, variable))


def value_of(run: Run, variable: Variable) -> Waits[Any]:
    """A variable's text, parsed if its gen had a ``dtype`` or a ``json_schema``."""
    if isinstance(variable, list):
        return (yield from _read_each(value_of, run, variable))
    if isinstance(variable, Stored):
        return stored(variable.value)
    text = yield from text_of(run, variable)
    if isinstance(variable, Call) and isinstance(variable.op, Gen) and variable.op.parse:
        _check_complete(variable.op, variable.result)
        return variable.op.parse(text)
    return text


def _check_complete(op: Gen, result: Result) -> None:
    """Raise if the text was cut short. Parsing alone would not tell: "12" may begin 123."""
    if result.fields and "tool_calls" in result.fields:
        raise ValueError(f"{op.name!r} has no value, since the model called tools instead")
    finish_reason = result.meta["finish_reason"]
    matched = finish_reason.get("matched")
    # A number has no end of its own, so any stop string ends it rightly.
    if isinstance(matched, str) and OWN_STOP not in op.options:
        ending = f", by the stop string {matched!r}."
    elif finish_reason["type"] != "stop" and not op.options.get("close_within_budget"):
        ending = ". Raise max_tokens, or set close_within_budget."
    else:
        return
    raise ValueError(f"{op.name!r} was cut short at {result.text[-QUOTED_CHARACTERS:]!r}{ending}")


def meta_of(run: Run, variable: Variable) -> Waits[Any]:
    """The meta info of a variable's call, or None if no one call made it."""
    if isinstance(variable, list):
        return (yield from _read_each(meta_of, run, variable))
    if isinstance(variable, Stored):
        return stored(variable.meta)
    if not isinstance(variable, Call):
        return None
    result = yield from variable.outcome()
    return result.meta


def tool_calls_of(run: Run, variable: Variable) -> Waits[Any]:
    """The calls that a variable's reply made. Those of a saved state have no functions to run."""
    if isinstance(variable, list):
        return (yield from _read_each(tool_calls_of, run, variable))
    if isinstance(variable, Stored):
        listed = stored(variable.tool_calls)
        return [ToolCall(fields, tools=(), on_start=lambda call: None) for fields in listed]
    if not isinstance(variable, Call):
        return []
    yield from variable.outcome()
    return run.tool_calls(variable)


def stored(outcome: Any) -> Any:
    """Repeat a read that was saved: give what it gave, or raise what it raised."""
    if isinstance(outcome, Raised):
        raise outcome.error
    return outcome


def _read_each(reader: Reader, run: Run, variables: list[Variable]) -> Waits[list[Any]]:
    values = []
    for variable in variables:  # A comprehension cannot yield.
        value = yield from reader(run, variable)
        values.append(value)
    return values
