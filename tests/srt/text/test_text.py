"""Tokenizers, chat templates, and the text that is held back from a stream."""

import random
from itertools import pairwise

import pytest
import tokenizers

from radixlm_srt import RequestError, SamplingParams, StartupError
from radixlm_srt.text.pipeline import TextPipeline
from radixlm_srt.text.reasoning import ReasoningSplitter
from radixlm_srt.text.scanners import StopScanner
from radixlm_srt.text.template_files import load_template
from radixlm_srt.text.tokenizer import Tokenizer, _short_batches
from tiny import BOS, byte_level_tokenizer, edit_json, sentencepiece_tokenizer, write_tokenizer

TEXT = "the fox B 海x🦉 ñ鬱 the  fox"


@pytest.fixture(params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path):
    return Tokenizer(write_tokenizer(tmp_path, request.param()))


def random_pieces(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def test_prompt_and_text_are_the_decoding_of_all_the_ids(tokenizer):
    (ids,) = tokenizer.encode([TEXT])
    assert tokenizer.decode(ids, skip_special_tokens=True) == tokenizer.backend.decode(ids) == TEXT
    for cut in range(1, len(ids)):
        pipeline = TextPipeline(tokenizer, ids[:cut], SamplingParams())
        text = "".join(pipeline.push(token, may_stop=True) for token in ids[cut:])
        text += pipeline.flush()
        prompt = tokenizer.decode(ids[:cut], skip_special_tokens=True)
        assert prompt.rstrip("�") + text == TEXT


def test_many_texts_are_encoded_in_order_and_no_batch_is_long(tokenizer, monkeypatch):
    monkeypatch.setattr("radixlm_srt.text.tokenizer.BATCH_CHARACTERS", 12)
    texts = ["the", "fox", TEXT, "", "B 海x", "<s>the fox", "ñ"]
    assert tokenizer.encode(texts) == [tokenizer.encode([text])[0] for text in texts]
    assert [len(batch) for batch in _short_batches(texts)] == [2, 1, 2, 2]
    assert tokenizer.encode([]) == []


def test_bos_is_added_once(tokenizer):
    plain, written = tokenizer.encode(["the fox", "<s>the fox"])
    assert plain[0] == BOS
    assert plain.count(BOS) == 1
    assert written.count(BOS) == 1


def test_ids_past_the_tokenizer_have_no_text(tokenizer):
    assert tokenizer.token_bytes(10_000) == b""


def test_saved_truncation_is_ignored_and_listed_tokens_are_added(tmp_path):
    backend = byte_level_tokenizer()
    backend.enable_truncation(4)
    size = backend.get_vocab_size()
    write_tokenizer(tmp_path, backend)
    listed = {size: {"content": "<new>", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(["<new>" * 9]) == [[BOS] + [size] * 9]
    assert size in tokenizer.special_ids


def test_an_unknown_decoder_is_refused(tmp_path):
    backend = byte_level_tokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(StartupError, match="WordPiece"):
        Tokenizer(write_tokenizer(tmp_path, backend))


def cut_at_first_stop(text, stops, include_stop):
    """The text as far as the stop that ends first, and that stop: the longest, if several do."""
    for end in range(len(text) + 1):
        head = text[:end]
        if head.endswith(tuple(stops)):
            stop = max(filter(head.endswith, stops), key=len)
            kept = head if include_stop else head.removesuffix(stop)
            return kept, stop
    return text, None


def test_stop_strings_do_not_depend_on_how_the_text_is_divided():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=14))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 3))]
        include_stop = rng.random() < 0.5
        scanner = StopScanner(stops, include_stop)
        sent = ""
        for piece in random_pieces(rng, text):
            if not scanner.matched:
                sent += scanner.push(piece)
        wanted, stop = cut_at_first_stop(text, stops, include_stop)
        assert scanner.matched == stop
        assert sent + scanner.held == wanted


def split(pieces, thinking):
    splitter = ReasoningSplitter(thinking)
    results = [splitter.push(piece, final=False) for piece in pieces]
    results.append(splitter.push("", final=True))
    reasoning, content = zip(*results, strict=True)
    return "".join(reasoning), "".join(content)


@pytest.mark.parametrize(
    ("text", "thinking", "wanted"),
    [
        ("<think>\nA\n\nB\n</think>\n\nC\n", False, ("A\n\nB", "C\n")),
        ("A </th\n</think>C</think>", True, ("A </th", "C</think>")),
        ("<think>never closed </", False, ("never closed </", "")),
        ("\n<this> is <think> plain", False, ("", "\n<this> is <think> plain")),
        ("<thi", False, ("", "<thi")),
    ],
)
def test_reasoning_is_parted_from_content(text, thinking, wanted):
    assert split([text], thinking) == split(text, thinking) == wanted


def test_reasoning_does_not_depend_on_how_the_text_is_divided():
    rng = random.Random(0)
    atoms = ["<think>", "</think>", "\n", " ", "a", "<", "</", "think>"]
    for _ in range(3000):
        text = "".join(rng.choices(atoms, k=7))
        thinking = rng.random() < 0.5
        assert split(random_pieces(rng, text), thinking) == split([text], thinking)


def template(folder, source, override=None):
    write_tokenizer(folder, byte_level_tokenizer(), source)
    return load_template(folder, Tokenizer(folder), override)


def test_a_template_gets_plain_messages_and_transformers_helpers(tmp_path):
    source = (
        "{% for m in messages %}{%- generation -%}{{ m | tojson }}{% endgeneration %}"
        "{% if m.tool_calls %}{% break %}{% endif %}{% endfor %}{{ x }}"
    )
    call = {"type": "function", "function": {"name": "f", "arguments": '{"z": "<é>", "a": 1}'}}
    message = {"role": "assistant", "content": None, "name": None, "tool_calls": [call]}
    wanted = '{"role": "assistant", "content": "", '
    wanted += '"tool_calls": [{"type": "function", '
    wanted += '"function": {"name": "f", "arguments": {"z": "<é>", "a": 1}}}]}7'
    assert template(tmp_path, source).render([message, message], variables={"x": 7}) == wanted


def test_where_the_template_comes_from(tmp_path):
    messages = [{"role": "user", "content": ""}]
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    assert template(tmp_path, named).render(messages) == "listed"
    with pytest.raises(RequestError, match="no chat template"):
        template(tmp_path, None).render(messages)
    with pytest.raises(RequestError, match="roles must alternate"):
        template(tmp_path, "{{ raise_exception('roles must alternate') }}").render(messages)
    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfmine\r\nline")
    assert template(tmp_path, named).render(messages) == "file"
    assert template(tmp_path, named, str(tmp_path / "mine.jinja")).render(messages) == "mine\nline"
    with pytest.raises(StartupError, match=r"absent\.jinja"):
        template(tmp_path, named, "absent.jinja")
