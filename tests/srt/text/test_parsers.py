"""Seeded properties of the parsers of model output and of batch files, and the inputs that once broke them."""

import json
import os
import random
import re
import sys
import tracemalloc
from types import SimpleNamespace

import orjson
import pytest

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.api.openai.tools import call_entries
from radixlm_srt.commands.batch_files import keep_finished, read_lines
from radixlm_srt.text.pipeline import StopScanner, TextPipeline
from radixlm_srt.text.reasoning import ReasoningSplitter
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

FORMS = [HERMES, LLAMA, MISTRAL, MISTRAL_SPACED, MISTRAL_TAGGED]
BOM = b"\xef\xbb\xbf"
BYTES = [b"a", b"b", b" ", "é海".encode(), "🦉".encode(), b"\xff", b"\x80", b"\xf0\x9f", b"\xed\xa0", b"\xc0", b"\0"]


def mixture(rng, atoms, most):
    return atoms[0][:0].join(rng.choice(atoms) for _ in range(rng.randint(0, most)))


def divided(rng, text):
    cuts = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(0, min(len(text), 30))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def pushed(parser, pieces):
    return [parser.push(piece, final=count == len(pieces)) for count, piece in enumerate(pieces, 1)]


def pipeline_of(vocabulary, prompt, healed=False, **params):
    tokenizer = SimpleNamespace(token_bytes=vocabulary.__getitem__, skipped_ids=lambda _: {0}, drops_first_space=False)
    return TextPipeline(tokenizer, prompt, SamplingParams(**params), healed)


def stops_hold_back_no_more_than_they_must(rng):
    stops = [rng.choice("ab") + mixture(rng, "aab", 7) for _ in range(rng.randint(1, 4))]
    include, too_early = rng.randint(0, 1), rng.randint(0, 6)
    scanner, text, sent = StopScanner(stops, include), "", ""
    for count, piece in enumerate(divided(rng, mixture(rng, ["a", "b", "c", *(stop[:-1] for stop in stops)], 12))):
        ends = range(len(text) + 1, len(text + piece) + 1) if count >= too_early else ()
        text += piece
        sent += scanner.push(piece, may_stop=count >= too_early)
        if end := next((end for end in ends if text[:end].endswith(tuple(stops))), None):
            stop = max(filter(text[:end].endswith, stops), key=len)
            assert (scanner.matched, sent + scanner.held) == (stop, text[: end if include else end - len(stop)])
            return
        held = max((stop[:i] for stop in stops for i in range(len(stop)) if text.endswith(stop[:i])), key=len)
        assert (scanner.matched, sent + held, scanner.held) == (None, text, held)


def any_bytes_decode_as_they_do_whole(rng):
    data, last = mixture(rng, BYTES, 12), rng.choice([b"", b" a", "海".encode()])
    stop = rng.choice(["a", "é", "\ufffd"]) + mixture(rng, "ab海\ufffd", 2) + rng.choice("ab🦉")
    vocabulary = [b"<s>", last, *divided(rng, last + data)]
    pipeline, sent = pipeline_of(vocabulary, [0, 1], healed=True, stop=stop), ""
    wanted, found, _ = data.decode(errors="replace").partition(stop)
    for token in range(2, len(vocabulary)):
        sent += pipeline.push(0, True) + pipeline.push(token, True)
        assert wanted.startswith(sent)
        if pipeline.stops.matched:
            break
    assert (sent if found else sent + pipeline.flush(), pipeline.stops.matched or "") == (wanted, found)


def reasoning_matches_a_regular_expression(rng):
    atoms = ["<think>", "</think>", "\n", "\n\n", " ", "\r", "\u3000", "a", "<", "</", "think>", "<thi", "</thi", "nk>"]
    text, thinking, continued = mixture(rng, atoms, 10), rng.randint(0, 1), rng.randint(0, 1)
    opening = r"\s*<think>\n*" if not thinking else "" if continued else r"\n*"
    match = re.fullmatch(opening + r"(.*?)(?:\n*</think>\n*(.*))?", text, re.S)
    parts = pushed(ReasoningSplitter(thinking, continued), divided(rng, text))
    assert tuple(map("".join, zip(*parts, strict=True))) == (match.groups("") if match else ("", text))


def parse_calls(form, after_text, pieces):
    parser = ToolCallParser(form, after_text)
    results = pushed(parser, pieces)
    entries = call_entries([part for _, parts in results for part in parts], form, streamed=True)
    assert [entry["index"] for entry in entries] == list(range(parser.calls))
    calls = [(entry["function"]["name"], entry["function"]["arguments"]) for entry in entries]
    return "".join(content for content, _ in results), calls, parser.has_whole_calls


def random_object(rng, form, depth=2):
    def text():
        return mixture(rng, ["\\", '"', "{", "}", "é", "\n", form.start, form.between, form.after_name], 3)

    values = [text, lambda: [1, text()], lambda: random_object(rng, form, depth - 1) if depth else None]
    return {text(): rng.choice(values)() for _ in range(rng.randint(0, 2))}


def calls_come_back_as_far_as_they_were_written(rng):
    form = rng.choice(FORMS)
    after_text = rng.randint(0, 1) and not form.only_at_start
    prose = mixture(rng, ["a", " ", "\n", form.start[0], form.start[:-1]], 5) if after_text else ""
    text, spans = prose + form.start, []
    for count in range(rng.randint(1, 3)):
        name = "f" + mixture(rng, "a.:-_", 20)
        text += (form.between if count else form.before_name) + name + form.after_name
        start = len(text)
        text += json.dumps(random_object(rng, form), ensure_ascii=False, indent=rng.choice([None, 1]))
        spans.append((name, start, len(text)))
    text += form.end
    text = text[: rng.choice([len(text), rng.randint(0, len(text))])]
    calls = [(name, text[start:end]) for name, start, end in spans if start <= len(text)]
    content, found, whole = parse_calls(form, after_text, divided(rng, text))
    assert (content, found) == (prose.rstrip() if calls else text, calls)
    if len(text) >= spans[-1][2]:
        assert whole
    elif not calls or len(text) < spans[len(calls) - 1][2]:
        assert not whole


def text_outside_the_grammar_parses_alike_however_divided(rng):
    form, after_text = rng.choice(FORMS), rng.randint(0, 1)
    text = mixture(rng, [*form[:5], form.start, form.start[:3], LLAMA_TAG, "{}", *'{}"\\ \na'], 12)
    content, calls, whole = parse_calls(form, after_text, [text])
    assert parse_calls(form, after_text, divided(rng, text)) == (content, calls, whole)
    assert text.startswith(content) if calls else content == text


def any_input_file_is_read_or_refused(rng, folder):
    atoms = [*BYTES, BOM, b"\xff\xfe", b"\xfe\xff", b"\0\0", b"\0\xd8", b"\n", b"\r", b"\r\n", b"{}", b"\n{}\n"]
    data, path = mixture(rng, atoms, 10), folder / "in"
    path.write_bytes(data)
    try:
        lines = read_lines(path)
    except RequestError as error:
        assert re.search("utf-(16|32)", str(error))
        return
    assert len({line.id for line in lines}) == len({line.number for line in lines}) == len(lines)
    assert all(line.data and line.data.splitlines() == [line.data.strip()] for line in lines)
    if b"\0" not in data and not data.startswith((b"\xff\xfe", b"\xfe\xff")):
        assert re.sub(rb"\s|" + BOM, b"", data) == re.sub(rb"\s|" + BOM, b"", b"".join(line.data for line in lines))


def result(line, model="m", text=""):
    response = {"status_code": 200, "body": {"model": model, "text": text}}
    return orjson.dumps({"id": line.id, "custom_id": text, "response": response, "error": None})


def failure(line):
    return orjson.dumps({"id": line.id, "custom_id": None, "response": None, "error": {"line": line.number}})


def batch_of_four(folder):
    (folder / "in").write_bytes(b"a\nb\na\nc")
    return read_lines(folder / "in"), folder / "out"


def an_output_cut_at_any_byte_keeps_its_whole_results(rng, folder):
    lines, path = batch_of_four(folder)
    data, newline, results = rng.choice([b"", b"", BOM]), rng.choice([b"\n", b"\n", b"\r\n", b"\r", b"\n\n"]), []
    start = len(data)
    for line in lines:
        row = failure(line)
        if rng.randint(0, 3):
            row = result(line, text=mixture(rng, '}"\\\r\n\u2028\x85🦉', 4))
            results.append((line.id, row, len(data + row)))
        data += row + newline
    cut = rng.choice([rng.randint(start, len(data)), len(data) - len(newline)])
    path.write_bytes(data[:cut])
    wanted = {key: row + b"\n" for key, row, end in results if end <= cut}
    for _ in range(2):
        assert keep_finished(path, lines, "m") == set(wanted)
        assert path.read_bytes() == b"".join(wanted.values())
    assert sorted(os.listdir(folder)) == ["in", "out"]


def an_output_with_a_foreign_row_is_left_as_it_was(rng, folder):
    lines, path = batch_of_four(folder)
    row = json.loads(rng.choice([result, failure])(lines[0]))
    row[rng.choice(["id", "response" if row["response"] else "error"])] = rng.choice(
        [0, True, "line", ["line"], [], {}, {"body": None}, {"body": {"model": "other"}}]
    )
    foreign = rng.choice([orjson.dumps(row), result(lines[0]) + b" a note", b"x" + mixture(rng, BYTES, 4)])
    rows = [rng.choice([result, failure])(line) for line in lines[1:]]
    rows.insert(at := rng.randint(0, len(rows)), foreign)
    newline = rng.choice([b"\n", b"\r\n", b"\r"])
    path.write_bytes(data := newline.join(rows) + rng.choice([b"", newline]))
    with pytest.raises(RequestError, match=f"Line {at + 1} of"):
        keep_finished(path, lines, "m")
    assert path.read_bytes() == data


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
    "check",
    [
        any_input_file_is_read_or_refused,
        an_output_cut_at_any_byte_keeps_its_whole_results,
        an_output_with_a_foreign_row_is_left_as_it_was,
    ],
)
def test_files(check, tmp_path):
    for seed in range(200):
        check(random.Random(seed), tmp_path)


@pytest.mark.parametrize(
    ("form", "text"), [(HERMES, 'So\n<tool_call>\n{"name": "wea'), (LLAMA, LLAMA_TAG + '{"name": "Ann", "age": 3}')]
)
def test_a_call_that_names_no_tool_is_content(form, text):
    assert parse_calls(form, True, [text]) == parse_calls(form, True, text) == (text, [], False)


@pytest.mark.parametrize(("start", "end"), [(b"", b""), (b"", b"\r"), (BOM, b"\n")])
def test_a_result_that_an_editor_saved_is_kept_or_refused_but_never_dropped(tmp_path, start, end):
    lines, path = batch_of_four(tmp_path)
    path.write_bytes(saved := start + result(lines[0]) + end)
    with pytest.raises(RequestError, match="cannot resume"):
        keep_finished(path, lines, "other")
    assert path.read_bytes() == saved
    assert keep_finished(path, lines, "m") == {lines[0].id}
    assert path.read_bytes() == result(lines[0]) + b"\n"


def test_an_error_row_of_another_program_is_not_dropped(tmp_path):
    lines, path = batch_of_four(tmp_path)
    path.write_text('{"id":"batch_req_1","response":null,"error":"past the deadline"}\n')
    with pytest.raises(RequestError, match="cannot resume"):
        keep_finished(path, lines, "m")


@pytest.mark.parametrize(
    ("make", "opening", "piece"),
    [
        (lambda: ReasoningSplitter(False), "", " "),
        (lambda: ReasoningSplitter(True), "a", "\n"),
        (lambda: ToolCallParser(HERMES, True), "a", " "),
        (lambda: ToolCallParser(HERMES, True), "<tool_call>", "a"),
        (lambda: ToolCallParser(LLAMA, True), '{"name": "', "a"),
        (lambda: ToolCallParser(LLAMA, True), '{"name": "f", "parameters": {"a": "', "a"),
        (lambda: ToolCallParser(LLAMA, True), '{"name": "f", "parameters": {}', " "),
    ],
)
def test_a_push_does_not_copy_what_came_before(make, opening, piece):
    parser = make()
    parser.push(opening + piece * 100_000, False)
    tracemalloc.start()
    try:
        parser.push(piece, False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50_000


def test_a_stop_does_not_search_what_another_holds():
    scanner, events = StopScanner(["a" * 1023 + "b", "a" + "c" * 1023], False), []
    scanner.push("a" * 1023)
    profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        sent = scanner.push("a")
    finally:
        sys.setprofile(profiler)
    assert sent == "a" and events.count("c_call") < 100


def test_results_in_a_row_share_one_turn():
    turns = [{"role": role, "content": str(i)} for i, role in enumerate(["tool", "tool", "user", "tool"])]
    wrapped = "<tool_response>\n{}\n</tool_response>".format
    contents = [f"{wrapped(0)}\n{wrapped(1)}", "2", wrapped(3)]
    assert as_plain_text(turns, None) == [{"role": "user", "content": content} for content in contents]


def test_arguments_too_deep_to_write_are_refused():
    arguments = []
    for _ in range(100_000):
        arguments = [arguments]
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    with pytest.raises(RequestError, match="nested too deeply"):
        as_plain_text([turn], None)
