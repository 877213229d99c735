"""A gen's `stop_regex` streams, takes all of Python's syntax, and leaves the loop free."""

import asyncio
import re

import pytest
from short_programs import run

import radixlm as rl
from radixlm import stop_regex
from radixlm.backends.base import Backend
from radixlm.ir import Result

EXPLOSIVE = r"(a|aa)+\1b"  # on a run of a's


class Reciter(Backend):
    """Streams the prompt back, a word at a time. At the word "wait" it waits to be cancelled."""

    _template = _score = flush_cache = None

    async def _generate(self, source, options, on_text):
        for word in re.findall(r"\s*\S+", source.text):
            if word.strip() == "wait":
                await asyncio.Event().wait()
            on_text(word, {})
        return Result(source.text, meta={"finish_reason": {"type": "length"}})

    def _release(self, lease):
        pass


@pytest.fixture
def reciter():
    with Reciter() as backend:
        yield backend


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (re.compile("FOX", re.IGNORECASE), "the "),
        (r"(?<=the )\w+(?= and)", "the "),
        (r"dog$", "the fox and and the "),
        (r"cat", "the fox and and the dog"),
        (r"\b(\w+) \1", "the fox "),
        (re.compile(r"\b(A\w+) \1", re.IGNORECASE), "the fox "),
        ([r"d(?>o)g", "cat"], "the fox and and the "),
        (r"(cat)\1", "the fox and and the dog"),
        (r"x.{3000}|and", "the fox "),
    ],
)
def test_the_text_ends_before_the_match_streamed_or_not(reciter, pattern, text):
    program = "the fox and and the dog" + rl.gen("x", stop_regex=pattern)
    assert run(reciter, program)["x"] == text
    assert "".join(run(reciter, program, stream=True).text_iter("x")) == text


def test_text_is_streamed_before_the_gen_ends(reciter):
    state = run(reciter, "the FIN wait" + rl.gen("x", stop_regex="FINAL"), stream=True)
    assert next(state.text_iter("x")).startswith("the")
    state.cancel()


def test_a_match_ends_the_request(reciter):
    state = run(reciter, "the 12 fox wait" + rl.gen("x", stop_regex=r"\d+"), timeout=30)
    assert state.get_meta_info("x")["finish_reason"] == {"type": "stop", "matched": "12"}


def test_a_pattern_that_would_backtrack_for_ever_is_matched(reciter):
    assert run(reciter, "a" * 5000 + rl.gen("x", stop_regex="(a|aa)+b"))["x"] == "a" * 5000


def test_a_slow_back_reference_stops_no_other_program_and_no_timeout(reciter):
    slow = "a" * 200 + rl.gen("x", stop_regex=EXPLOSIVE)
    state = run(reciter, slow, stream=True, timeout=0.2)
    assert run(reciter, "the fox" + rl.gen("x", stop_regex="f"))["x"] == "the "
    assert isinstance(state.error(), TimeoutError)


def test_a_slow_back_reference_fails_by_name(reciter, monkeypatch):
    monkeypatch.setattr(stop_regex, "BACKTRACKING_SECONDS", 0.02)
    with pytest.raises(rl.BackendError, match="stop_regex took over"):
        run(reciter, "a" * 200 + rl.gen("x", stop_regex=EXPLOSIVE))["x"]


def test_too_many_open_look_aheads_fail_by_name(reciter):
    pattern = "".join(f"(?:(?=.*{letter})|)" for letter in "abcdefghijklmno") + "z"
    with pytest.raises(rl.BackendError, match="too many look-aheads"):
        run(reciter, "123" + rl.gen("x", stop_regex=pattern))["x"]
