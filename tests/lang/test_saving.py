"""Finished states, as JSON and as pickles."""

import copy
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import pickle
import uuid
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

import pydantic
import pytest
from short_programs import WORDS, Pet, Scripted, calling, run

import radixlm as rl
from radixlm.stored_values import decode, encode

ROUND_TRIPS = {
    "json": lambda state: rl.State.from_json(state.to_json()),
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
}


@pytest.fixture(params=ROUND_TRIPS)
def reopen(request):
    """Saves and opens a state twice, since one that was opened can be saved too."""
    once = ROUND_TRIPS[request.param]
    return lambda state: once(once(state))


def test_every_read_gives_what_it_did(backend, reopen):
    @rl.function
    def program(s):
        s += "Before" + rl.user("Hello")
        with s.var_scope("turn"):
            s += rl.assistant(rl.gen("pet", dtype=Pet) + rl.gen("two", n=2, regex=WORDS))
        s += "Between" + rl.user_begin() + rl.select("word", ["a", "b"])
        s["own"] = {1: (2, 3)}
        return s.value("pet")

    state = program.run(backend=backend)
    opened = reopen(state)
    for name in ("turn", "pet", "two", "word", "own"):
        assert opened[name] == state[name]
        assert opened.value(name) == state.value(name)
        assert opened.get_meta_info(name) == state.get_meta_info(name)
    assert opened.text() == "".join(opened.text_iter()) == state.text()
    assert opened.messages() == state.messages()
    assert opened.ret_value == state.ret_value
    assert opened.error() is None
    assert "Between" in opened.html()
    assert "nothing" not in opened

    ends_role = rl.function(lambda s: s.__iadd__(rl.user_end()) and None)
    assert ends_role.run_from(opened, backend=backend).text() == ends_role.run_from(state).text()


def test_errors_are_kept_with_what_did_finish(backend, reopen):
    cut_short = rl.gen("pet", dtype=Pet, max_tokens=2)
    state = reopen(run(backend, "a" + cut_short + rl.gen("bad", regex="(")))
    assert state["pet"].startswith("{")
    with pytest.raises(ValueError, match="cut short"):
        state.value("pet")
    for read in (state.text, state.messages, lambda: state["bad"]):
        with pytest.raises(rl.BackendError, match="regex"):
            read()
    assert isinstance(state.error(), rl.BackendError)


def test_an_error_of_the_body_is_kept_as_its_nearest_known_class(reopen):
    with Scripted([]) as backend:
        (state,) = rl.function(lambda s: json.loads("")).run_batch([[]], backend=backend)
    error = reopen(state).error()
    assert type(error) is ValueError
    assert str(error).startswith("JSONDecodeError: Expecting value")


def add(a: int):
    return a + 1


def test_tools_and_their_calls_are_kept(reopen):
    with Scripted([calling(("add", {"a": 1})), "Two"]) as backend:
        state = reopen(run(backend, rl.user("?") + rl.gen("reply", tools=[add])))
        (call,) = state.tool_calls("reply")
        assert (call.name, call.arguments) == ("add", {"a": 1})
        with pytest.raises(LookupError, match="no tool named 'add'"):
            call()

        @rl.function
        def answer(s):
            s += rl.tool_result(call, add(**call.arguments)) + rl.assistant(rl.gen())

        answer.run_from(state, backend=backend)
    (first, _), (second, _) = backend.requests
    assert list(second.transcript.tools) == list(first.transcript.tools)
    assert second.text == 'user: ?\nassistant: [add {"a": 1}]\ntool: 2\nassistant: '


class Colour(enum.Enum):
    RED = (1, 0)


class Point(NamedTuple):
    x: int


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    colour: Colour


class Doubled(pydantic.BaseModel, extra="allow"):
    number: int = pydantic.Field(alias="n")
    unset: str = ""

    @pydantic.field_validator("number")
    @classmethod
    def double(cls, number):
        return 2 * number


def local_model():
    class Local(pydantic.BaseModel):
        pets: list[Pet]

    return Local(pets=[Pet("dog", True)])


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, 0.1, float("inf"), "\ud800", b"\xff"],
        {"$": "float", "value": {(1, 2): {frozenset({3})}}},
        [Colour.RED, Point(1), Frozen(Colour.RED), Doubled(n=2, more=1), local_model()],
        pydantic.RootModel[list[int]]([1]),
        [datetime.date(2030, 1, 2), datetime.timedelta(1), decimal.Decimal("1.10")],
        [uuid.UUID(int=5), pathlib.Path("a/b"), pydantic.HttpUrl("https://example.com/")],
    ],
)
def test_a_value_keeps_its_type(value):
    decoded = decode(json.loads(json.dumps(encode(value), allow_nan=False)))
    assert decoded == value
    assert repr(decoded) == repr(value)


def test_a_value_that_json_cannot_hold_is_named():
    with Scripted([]) as backend:
        state = rl.function(lambda s: s.set_var("span", range(3))).run(backend=backend)
    with pytest.raises(TypeError, match="The variable 'span' cannot be saved: a range"):
        state.to_json()
    assert copy.deepcopy(state)["span"] == range(3)


@pytest.mark.parametrize("name", ["this:Pet", "subprocess:Popen", "os:system"])
def test_a_file_neither_imports_nor_calls_what_it_names(name, capsys):
    with Scripted(['{"kind": "fox", "legs": true}']) as backend:
        text = run(backend, "a" + rl.gen("pet", dtype=Pet)).to_json()
    state = rl.State.from_json(text.replace("short_programs:Pet", name))
    assert "fox" in state["pet"]
    with pytest.raises(LookupError, match=name.partition(":")[2]):
        state.value("pet")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "not a saved state"),
        ('{"format": "radixlm.state", "version": 3}', "format version 3"),
        ('{"format": "radixlm.state", "version": 1}', "damaged"),
    ],
)
def test_other_text_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        rl.State.from_json(text)


@pytest.mark.parametrize("value", [Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1])])
def test_a_kind_of_dict_keeps_its_type(value):
    assert repr(decode(json.loads(json.dumps(encode(value))))) == repr(value)


def test_a_local_class_is_searched_for_once_in_a_value(monkeypatch):
    @dataclasses.dataclass
    class Row:
        number: int

    searches = []
    monkeypatch.setattr("radixlm.stored_values._all_classes", lambda: searches.append(1) or [Row])
    assert decode(encode([Row(1), Row(2)])) == [Row(1), Row(2)]
    assert len(searches) == 1
