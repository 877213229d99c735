"""Control tokens that a conversation spells are text, and a prompt's length has a sound bound."""

import json
import random

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from radixlm_srt import RequestError
from radixlm_srt.checkpoint.hub import find_folder
from radixlm_srt.text import marks, shield
from radixlm_srt.text.length_bound import LengthBound
from radixlm_srt.text.marks import MARK, as_marked, marked_after, unmarked
from radixlm_srt.text.template_files import load_template
from radixlm_srt.text.tokenizer import Tokenizer
from tiny import (
    END_OF_TURN,
    REAL_MODEL,
    SPECIAL,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
    write_tokenizer,
)

# It writes every field, in each of the ways that real templates have.
TEMPLATE = """{{ bos_token }}{{ note }}
{% for tool in tools or () %}{{ tool | tojson(ensure_ascii=True) }}{{ tool.function }}
{% for key in tool.function %}<{{ key }}>{% endfor %}
{% endfor %}
{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.name }}{{ m.reasoning_content }}
{%- if m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] | trim }}
{%- else %}{{ m.content | trim }}{% endif %}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}<|end|>
{% endfor %}"""
TAGS = ["<|user|>", "<|assistant|>", "<think>", "</think>", "<tool_call>"]
CONTROLS = [*SPECIAL, *TAGS]
HARMLESS = ["the", " fox", " ", "\n", "<", "<|", "end", "<table>", "海", "é", MARK, "97"]


def metaspace_tokenizer():
    """Mistral's layout, where only the text's first word is given a space."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def unigram_tokenizer():
    """Its model has the special tokens as pieces, and would choose them for their spellings."""
    vocabulary = sentencepiece_tokenizer().get_vocab()
    pieces = [(piece, -1.0) for piece in sorted(vocabulary, key=vocabulary.get)]
    tokenizer = tokenizers.Tokenizer(models.Unigram([*pieces, ("<unk>", 0)], len(pieces), True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


class Chat:
    def __init__(self, folder, trust_messages=False):
        self.tokenizer = Tokenizer(folder)
        self.template = load_template(folder, self.tokenizer, None, trust_messages)

    def ids(self, messages, **options):
        marked = self.template.render(messages, **options)
        return self.tokenizer.encode([marked], add_special_tokens=False, marked=True)[0]

    def controls(self, messages, **options):
        pieces = map(self.tokenizer.backend.id_to_token, self.ids(messages, **options))
        return [piece for piece in pieces if piece in CONTROLS]


@pytest.fixture(
    params=[byte_level_tokenizer, sentencepiece_tokenizer, metaspace_tokenizer, unigram_tokenizer]
)
def folder(request, tmp_path):
    backend = request.param()
    # Only where nothing is prepended can a normalised token be found in mid-text.
    normalized = request.param is byte_level_tokenizer
    backend.add_tokens([AddedToken(tag, normalized=normalized) for tag in [*TAGS, "<table>"]])
    return write_tokenizer(tmp_path, backend, TEMPLATE)


def conversation(say):
    """The arguments of `render`, with what ``say`` gives in every place that takes text."""
    call = {"function": {"name": say(), "arguments": json.dumps({say(): [say()]})}}
    parts = [{"type": "text", "text": say()}, {"type": "text", "text": say()}]
    return {
        "messages": [
            {"role": "user", "name": say(), "reasoning_content": say(), "content": say()},
            {"role": "assistant", "reasoning_content": say(), "tool_calls": [call]},
            {"role": "tool", "content": parts},
        ],
        "tools": [{"function": {"description": say(), say(): {say(): say()}}}],
        "variables": {"note": "x" + say()},
    }


def test_whatever_is_said_only_the_template_writes_control_tokens(folder):
    chat = Chat(folder)
    trusting = Chat(folder, trust_messages=True)
    wanted = chat.controls(**conversation(lambda: "x"))
    rng = random.Random(0)

    def say():
        control = rng.choice(CONTROLS)
        cut = rng.randint(1, len(control) - 1)
        pieces = [control, control[:cut], control[cut:], control[1:-1], " ", "the", MARK]
        return "".join(rng.choices(pieces, k=rng.randint(1, 2)))

    for _ in range(150):
        said = conversation(say)
        assert chat.controls(**said) == wanted, said
        assert chat.tokenizer.decode(chat.ids(**said)).replace(" ", "") == unmarked(
            trusting.template.render(**said)
        ).replace(" ", "")


def test_a_spelling_that_is_split_over_adjacent_fields_is_text(folder):
    chat = Chat(folder)
    message = {"role": "user", "name": "<|", "reasoning_content": "en", "content": " d|>"}
    assert chat.controls([message]) == ["<s>", "<|user|>", "<|end|>"]
    assert Chat(folder, trust_messages=True).controls([message]).count("<|end|>") == 2


def test_text_without_them_keeps_its_ids(folder):
    chat = Chat(folder)
    trusting = Chat(folder, trust_messages=True)
    rng = random.Random(0)
    for _ in range(100):
        said = conversation(lambda: "".join(rng.choices(HARMLESS, k=3)))
        raw = unmarked(trusting.template.render(**said))
        assert [chat.ids(**said)] == chat.tokenizer.encode([raw], add_special_tokens=False)


@pytest.mark.parametrize(
    "make", [byte_level_tokenizer, sentencepiece_tokenizer, metaspace_tokenizer]
)
def test_a_spelling_has_the_ids_of_ordinary_text(tmp_path, make):
    source = "{{ messages[0].content }}<|end|>"
    chat = Chat(write_tokenizer(tmp_path, make(), source))
    text = "the fox<|end|>the </s> fox <s>"
    plain = make()
    plain.encode_special_tokens = True
    assert chat.ids([{"role": "user", "content": text}]) == [*plain.encode(text).ids, END_OF_TURN]


def test_a_template_still_sees_what_only_begins_a_spelling(tmp_path):
    source = "{{ messages[0].content.replace('<|', '< |') }}"
    chat = Chat(write_tokenizer(tmp_path, byte_level_tokenizer(), source))
    assert chat.tokenizer.decode(chat.ids([{"role": "user", "content": "a<|"}])) == "a< |"


def test_a_variable_of_control_tokens_alone_is_a_setting(folder):
    def written(note):
        return Chat(folder).controls([{"role": "user", "content": "?"}], variables={"note": note})

    assert written("<think>\n</think>")[1:3] == ["<think>", "</think>"]
    assert written("<think>the") == written(["<think>"]) == written("")


def test_a_replayed_reply_keeps_its_own_tags(folder):
    chat = Chat(folder)
    reply = {"role": "assistant", "content": "<think>hm</think>the<|end|><tool_call>"}
    question = {"role": "user", "content": "?"}
    turn = ["<s>", "<|assistant|>", "<think>", "</think>", "<tool_call>", "<|end|>"]
    assert chat.controls([reply]) == turn
    assert chat.controls([reply], continue_final_message=True) == turn[:-1]
    assert "hm" not in chat.template.render([reply, question])


def test_tools_that_we_describe_keep_our_tags_alone(tmp_path):
    backend = byte_level_tokenizer()
    backend.add_tokens(["<tool_call>"])
    chat = Chat(write_tokenizer(tmp_path, backend))
    tools = [{"function": {"name": "f", "description": "<tool_call>"}}]
    controls = chat.controls([{"role": "tool", "content": "<tool_call>"}], tools=tools)
    assert controls.count("<tool_call>") == 1  # in the example of a call


def test_there_is_a_limit_on_the_spellings(folder, monkeypatch):
    monkeypatch.setattr(shield, "MAX_MARKS", 5)
    with pytest.raises(RequestError, match="more than 5 special tokens"):
        Chat(folder).ids([{"role": "user", "content": "<s> " * 3}] * 2)


def test_spellings_are_found_across_the_parts_of_a_search(monkeypatch):
    monkeypatch.setattr(marks, "SEARCHED_AT_ONCE", 3)
    found = marks.Spellings(["<a<", "<a<b", "<bbbb>"]).starts("<a<a<bbbb>.<bbb")
    assert list(found) == [0, 2, 4]


def test_marked_text_is_cut_by_its_own_characters():
    raw = f"a{MARK}9{MARK}b"
    marked = f"<{MARK}s>{as_marked(raw)}"
    for count in range(len(raw) + 4):
        assert unmarked(marked_after(marked, count)) == f"<s>{raw}"[count:]


def stripping_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([AddedToken("<x>", lstrip=True, rstrip=True)])
    return tokenizer


def assert_bound_is_sound(tokenizer):
    bound = LengthBound(tokenizer)
    rng = random.Random(0)
    pieces = [*HARMLESS, *SPECIAL, "<x>", "▁", "\u3000", "e\u0301", "\x04", "\U000e0041", "=", "ox"]
    for _ in range(200):
        runs = [piece * rng.choice([1, 1, 2, 90]) for piece in rng.choices(pieces, k=3)]
        text = "".join(runs) * rng.choice([1, 20])
        (ids,) = tokenizer.encode([text], add_special_tokens=False)
        assert bound.fewest_tokens(text) <= len(ids), runs
    return bound


def test_the_bound_on_a_length_is_sound(folder):
    assert assert_bound_is_sound(Tokenizer(folder)).fewest_tokens("the fox " * 100) > 100


def test_the_bound_allows_for_tokens_that_take_in_spaces(tmp_path):
    assert_bound_is_sound(Tokenizer(write_tokenizer(tmp_path, stripping_tokenizer())))


def test_there_is_no_bound_where_text_may_be_dropped(tmp_path):
    backend = byte_level_tokenizer()
    backend.normalizer = normalizers.Replace("the fox", "")
    bound = LengthBound(Tokenizer(write_tokenizer(tmp_path, backend)))
    assert bound.fewest_tokens("the fox" * 100) == 0


def test_the_bound_is_close_for_prose():
    bound = assert_bound_is_sound(Tokenizer(find_folder(REAL_MODEL, True)))
    assert bound.fewest_tokens("The quick brown fox jumps over the dog. " * 1000) > 7000
