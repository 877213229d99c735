"""Typed variables, read while they grow."""

import asyncio

import pytest
from short_programs import Pet, run

import radixlm as rl
from radixlm.partial_values import NOTHING, _parse_beginning


def test_each_beginning_holds_only_what_will_stay():
    document = r'{"a": "e1\"\u00e9\\", "n": -12.5e3, "list": [true, 70, {}]}'
    seen = []
    for end in range(len(document) + 1):
        data = _parse_beginning(document[:end])
        if data is not NOTHING and data not in seen:
            seen.append(data)
    text = 'e1"é\\'
    whole = {"a": text, "n": -12500.0}
    assert seen == [
        {},
        *({"a": text[:end]} for end in range(len(text) + 1)),
        whole,
        *(whole | {"list": [True, 70, {}][:end]} for end in range(4)),
    ]


def test_the_last_item_is_the_typed_value(backend):
    state = run(backend, "A pet:" + rl.gen("pet", dtype=Pet), stream=True)
    *partial, last = state.value_iter("pet")
    assert last == state.value("pet")
    assert partial[-1] == vars(last)

    async def read():
        return [value async for value in state.value_async_iter("pet")]

    assert asyncio.run(read())[-1] == last


def test_a_value_that_is_not_streamed_json_comes_once(backend):
    state = run(backend, "a" + rl.gen("pet", dtype=Pet))
    assert list(state.value_iter("pet")) == [state.value("pet")]
    state = run(backend, "a" + rl.gen("flag", dtype=bool), stream=True)
    assert list(state.value_iter("flag")) == [state.value("flag")]


def test_one_that_is_cut_short_ends_in_the_error(backend):
    state = run(backend, "a" + rl.gen("pet", dtype=Pet, max_tokens=12), stream=True)
    with pytest.raises(ValueError, match="cut short"):
        list(state.value_iter("pet"))
