"""The parsers of model output: seeded properties, awkward inputs, and the cost of a push."""

import json
import random
import re
import sys
import tracemalloc
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.text.pipeline import TextPipeline
from radixlm_srt.text.reasoning import ReasoningSplitter
from radixlm_srt.text.scanners import StopScanner
from radixlm_srt.text.tool_calls import (
    HERMES,
    LLAMA,
    LLAMA_TAG,
    MISTRAL,
    MISTRAL_SPACED,
    MISTRAL_TAGGED,
    ToolCallParser,
)
from radixlm_srt.text.tool_prompts import as_plain_text
from random_text import BYTE_ATOMS, divided, mixture

FORMS = [HERMES, LLAMA, MISTRAL, MISTRAL_SPACED, MISTRAL_TAGGED]


class Parsed(NamedTuple):
    content: str
    calls: list[tuple[str, str]]  # the name and the arguments of each
    has_whole_calls: bool


class WrittenCall(NamedTuple):
    name: str
    start: int  # of its arguments in the reply
    end: int


def pushed(parser, pieces):
    """What the parser returns for each piece, of which the last is final."""
    last = len(pieces) - 1
    return [parser.push(piece, final=i == last) for i, piece in enumerate(pieces)]


def pipeline_of(vocabulary, prompt, healed=False, **params):
    """A pipeline for tokens with the listed bytes. Token 0 is special."""
    tokenizer = SimpleNamespace(
        token_bytes=vocabulary.__getitem__, skipped_ids=lambda _: {0}, drops_first_space=False
    )
    return TextPipeline(tokenizer, prompt, SamplingParams(**params), healed)


def longest_ending(text, candidates):
    return max(filter(text.endswith, candidates), key=len)


def stops_hold_back_no_more_than_they_must(rng):
    stops = [rng.choice("ab") + mixture(rng, "aab", 7) for _ in range(rng.randint(1, 4))]
    beginnings = [stop[:length] for stop in stops for length in range(len(stop))]
    include_stop = rng.randint(0, 1)
    early_pieces = rng.randint(0, 6)  # in which no stop may end
    near_misses = [stop[:-1] for stop in stops]
    pieces = divided(rng, mixture(rng, ["a", "b", "c", *near_misses], 12))

    scanner = StopScanner(stops, include_stop)
    text = ""
    sent = ""
    for i, piece in enumerate(pieces):
        may_stop = i >= early_pieces
        new_ends = range(len(text) + 1, len(text + piece) + 1)
        text += piece
        sent += scanner.push(piece, may_stop)

        stop_ends = [end for end in new_ends if text[:end].endswith(tuple(stops))]
        if may_stop and stop_ends:
            through_stop = text[: min(stop_ends)]
            stop = longest_ending(through_stop, stops)
            wanted = through_stop if include_stop else through_stop.removesuffix(stop)
            assert scanner.matched == stop
            assert sent + scanner.held == wanted
            return
        assert scanner.matched is None
        assert scanner.held == longest_ending(text, beginnings)
        assert sent + scanner.held == text


def any_bytes_decode_as_they_do_whole(rng):
    data = mixture(rng, BYTE_ATOMS, 12)
    healed_token = rng.choice([b"", b" a", "海".encode()])
    stop = rng.choice(["a", "é", "\ufffd"]) + mixture(rng, "ab海\ufffd", 2) + rng.choice("ab🦉")
    vocabulary = [b"<s>", healed_token, *divided(rng, healed_token + data)]
    wanted, found, _ = data.decode(errors="replace").partition(stop)

    pipeline = pipeline_of(vocabulary, prompt=[0, 1], healed=True, stop=stop)
    sent = ""
    for token in range(2, len(vocabulary)):
        sent += pipeline.push(0, may_stop=True)
        sent += pipeline.push(token, may_stop=True)
        assert wanted.startswith(sent)
        if pipeline.stops.matched:
            break
    if not found:
        sent += pipeline.flush()
    assert sent == wanted
    assert (pipeline.stops.matched or "") == found


def reasoning_matches_a_regular_expression(rng):
    blanks = ["\n", "\n\n", " ", "\r", "\u3000"]
    fragments = ["<", "</", "think>", "<thi", "</thi", "nk>"]
    text = mixture(rng, ["<think>", "</think>", *blanks, "a", *fragments], 10)
    thinking = rng.randint(0, 1)
    continued = rng.randint(0, 1)

    if not thinking:
        opening = r"\s*<think>\n*"
    elif continued:
        opening = ""
    else:
        opening = r"\n*"
    match = re.fullmatch(opening + r"(.*?)(?:\n*</think>\n*(.*))?", text, re.S)
    wanted = match.groups("") if match else ("", text)

    results = pushed(ReasoningSplitter(thinking, continued), divided(rng, text))
    reasoning, content = zip(*results, strict=True)
    assert ("".join(reasoning), "".join(content)) == wanted


def parse_calls(form, after_text, pieces):
    parser = ToolCallParser(form, after_text)
    content = ""
    parts = []
    for new_content, new_parts in pushed(parser, pieces):
        content += new_content
        parts += new_parts
    names = [part.name for part in parts if part.name is not None]
    assert len(names) == parser.calls
    calls = [
        (name, "".join(part.arguments for part in parts if part.call == number))
        for number, name in enumerate(names)
    ]
    return Parsed(content, calls, parser.has_whole_calls)


def random_object(rng, form, depth=2):
    """A JSON object whose strings are full of braces, escapes and the format's own markers."""
    atoms = ["\\", '"', "{", "}", "é", "\n", form.start, form.between, form.after_name]

    def text():
        return mixture(rng, atoms, 3)

    def array():
        return [1, text()]

    def inner_object():
        return random_object(rng, form, depth - 1) if depth else None

    return {text(): rng.choice([text, array, inner_object])() for _ in range(rng.randint(0, 2))}


def random_reply(rng, form, prose):
    """A whole reply with calls after the prose, and where each call is in it."""
    text = prose + form.start
    calls = []
    for _ in range(rng.randint(1, 3)):
        name = "f" + mixture(rng, "a.:-_", 20)
        text += form.between if calls else form.before_name
        text += name + form.after_name
        start = len(text)
        arguments = random_object(rng, form)
        text += json.dumps(arguments, ensure_ascii=False, indent=rng.choice([None, 1]))
        calls.append(WrittenCall(name, start, end=len(text)))
    return text + form.end, calls


def calls_come_back_as_far_as_they_were_written(rng):
    form = rng.choice(FORMS)
    after_text = rng.randint(0, 1) and not form.only_at_start
    prose = ""
    if after_text:
        prose = mixture(rng, ["a", " ", "\n", form.start[0], form.start[:-1]], 5)
    reply, calls = random_reply(rng, form, prose)
    cut = rng.choice([len(reply), rng.randint(0, len(reply))])
    text = reply[:cut]
    named = [call for call in calls if call.start <= cut]

    parsed = parse_calls(form, after_text, divided(rng, text))
    assert parsed.content == (prose.rstrip() if named else text)
    assert parsed.calls == [(call.name, text[call.start : call.end]) for call in named]
    if cut >= calls[-1].end:
        assert parsed.has_whole_calls
    elif not named or cut < named[-1].end:
        assert not parsed.has_whole_calls


def text_outside_the_grammar_parses_alike_however_divided(rng):
    form = rng.choice(FORMS)
    after_text = rng.randint(0, 1)
    markers = [form.start, form.before_name, form.after_name, form.between, form.end]
    atoms = [*markers, form.start, form.start[:3], LLAMA_TAG, "{}", *'{}"\\ \na']
    text = mixture(rng, atoms, 12)

    parsed = parse_calls(form, after_text, [text])
    assert parse_calls(form, after_text, divided(rng, text)) == parsed
    if parsed.calls:
        assert text.startswith(parsed.content)
    else:
        assert parsed.content == text


@pytest.mark.parametrize(
    "check",
    [
        stops_hold_back_no_more_than_they_must,
        any_bytes_decode_as_they_do_whole,
        reasoning_matches_a_regular_expression,
        calls_come_back_as_far_as_they_were_written,
        text_outside_the_grammar_parses_alike_however_divided,
    ],
)
def test_text(check):
    for seed in range(1000):
        check(random.Random(seed))


@pytest.mark.parametrize(
    ("form", "text"),
    [(HERMES, 'So\n<tool_call>\n{"name": "wea'), (LLAMA, LLAMA_TAG + '{"name": "Ann", "age": 3}')],
)
def test_a_call_that_names_no_tool_is_content(form, text):
    wanted = Parsed(content=text, calls=[], has_whole_calls=False)
    assert parse_calls(form, after_text=True, pieces=[text]) == wanted
    assert parse_calls(form, after_text=True, pieces=list(text)) == wanted


@pytest.mark.parametrize(
    ("make", "opening", "piece"),
    [
        (lambda: ReasoningSplitter(thinking=False), "", " "),
        (lambda: ReasoningSplitter(thinking=True), "a", "\n"),
        (lambda: ToolCallParser(HERMES, after_text=True), "a", " "),
        (lambda: ToolCallParser(HERMES, after_text=True), "<tool_call>", "a"),
        (lambda: ToolCallParser(LLAMA, after_text=True), '{"name": "', "a"),
        (
            lambda: ToolCallParser(LLAMA, after_text=True),
            '{"name": "f", "parameters": {"a": "',
            "a",
        ),
        (lambda: ToolCallParser(LLAMA, after_text=True), '{"name": "f", "parameters": {}', " "),
    ],
)
def test_a_push_does_not_copy_what_came_before(make, opening, piece):
    parser = make()
    parser.push(opening + piece * 100_000, final=False)
    tracemalloc.start()
    try:
        parser.push(piece, final=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50_000


def test_a_stop_does_not_search_what_another_holds():
    scanner = StopScanner(["a" * 1023 + "b", "a" + "c" * 1023], include_stop=False)
    scanner.push("a" * 1023)
    events = []
    profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        sent = scanner.push("a")
    finally:
        sys.setprofile(profiler)
    assert sent == "a"
    assert events.count("c_call") < 100


def test_results_in_a_row_share_one_turn():
    roles = ["tool", "tool", "user", "tool"]
    turns = [{"role": role, "content": str(i)} for i, role in enumerate(roles)]
    wrapped = "<tool_response>\n{}\n</tool_response>".format
    contents = [f"{wrapped(0)}\n{wrapped(1)}", "2", wrapped(3)]
    wanted = [{"role": "user", "content": content} for content in contents]
    assert as_plain_text(turns, tools=None) == wanted


def test_arguments_too_deep_to_write_are_refused():
    arguments = []
    for _ in range(100_000):
        arguments = [arguments]
    call = {"function": {"name": "f", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    with pytest.raises(RequestError, match="nested too deeply"):
        as_plain_text([turn], tools=None)
