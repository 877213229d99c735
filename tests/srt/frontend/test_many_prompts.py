"""A call of many prompts: errors in their places, and the progress bar."""

import asyncio
import io
from dataclasses import replace

import pytest

from radixlm_srt import Output, RequestError, SamplingParams
from radixlm_srt.frontend import mailbox, progress

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
HELLO = [{"role": "user", "content": "the fox"}]
TOO_LONG = "the fox " * 5000


@pytest.mark.parametrize("bad", ["", [], [-1], None, float("nan"), "\ud800", TOO_LONG], ids=type)
def test_a_bad_prompt_s_error_takes_its_places(tiny_engine, bad):
    wanted = tiny_engine.generate("the", GREEDY).text
    prompts = [bad, "the", bad, "the"]
    results = tiny_engine.generate(prompts, replace(GREEDY, n=2), return_exceptions=True)
    assert [type(result) for result in results] == [RequestError, RequestError, Output, Output] * 2
    assert str(results[4]).startswith("Prompt 2: ")
    for place in (2, 3, 6, 7):
        assert (results[place].index, results[place].text) == (place, wanted)
    with pytest.raises(RequestError, match="Prompt 0: "):
        tiny_engine.generate(prompts, GREEDY)


def test_a_bad_conversation_costs_no_other(tiny_engine):
    conversations = [None, [{"role": "user", "content": TOO_LONG}], HELLO, [{"role": 1}], HELLO]
    params = [GREEDY] * 4 + [SamplingParams(regex="[")]
    awaited = tiny_engine.chat_async(conversations, params, return_exceptions=True)
    for results in (
        tiny_engine.chat(conversations, params, return_exceptions=True),
        asyncio.run(awaited),
    ):
        assert results.pop(2).content == tiny_engine.chat(HELLO, GREEDY).content
        assert [type(result) for result in results] == [RequestError] * 4
        assert results[1].code == "context_length_exceeded"
        assert results[3].param == "regex"


def test_nothing_but_errors(tiny_engine):
    assert type(tiny_engine.generate("", return_exceptions=True)) is RequestError
    results = asyncio.run(tiny_engine.generate_async(["", ""], return_exceptions=True))
    assert [type(result) for result in results] == [RequestError] * 2


def test_a_fault_of_the_whole_call_is_still_raised(tiny_engine):
    for options in ({"params": [GREEDY]}, {"tools": [{"type": "?"}]}, {"thinking": "no"}):
        with pytest.raises(RequestError):
            tiny_engine.chat([HELLO, HELLO], return_exceptions=True, **options)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "quiet", "count", "shown"),
    [
        (Terminal, False, 2, True),
        (io.StringIO, False, 2, False),
        (Terminal, True, 2, False),
        (Terminal, False, 1, False),
    ],
)
def test_the_bar_is_for_many_outputs_on_a_terminal(
    tiny_engine, monkeypatch, stream, quiet, count, shown
):
    frontend = tiny_engine._frontend
    stderr = stream()
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(frontend, "config", replace(frontend.config, quiet=quiet))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(mailbox, "TICK_SECONDS", 0.001)
    monkeypatch.setattr("tqdm.std.time", iter(range(10**9)).__next__)  # Every redraw is due.
    params = [replace(GREEDY, max_tokens=200), GREEDY][:count]
    tiny_engine.chat([HELLO] * count, params)
    if shown:
        assert "1/2" in stderr.getvalue()
        assert " tokens" in stderr.getvalue()
    else:
        assert not stderr.getvalue()
