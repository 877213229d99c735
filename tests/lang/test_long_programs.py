"""A long program costs no more a call than a short one, and its text is still the template's."""

import gc
import itertools
import random
import sys
import threading

import pytest
from short_programs import ECHO, Scripted, calling, echoed_ids

import radixlm as rl
from radixlm import bridge
from radixlm.backends import native
from radixlm.carry import Carry
from radixlm.ir import Offer, terms_of
from radixlm.roles import from_messages
from radixlm.text.rendering import marked_text
from radixlm.text.splicing import render
from radixlm.text.transcript import Transcript
from radixlm_srt import Engine, SamplingParams
from radixlm_srt.text.formats import find_format
from reply_formats import real_template, tool_entries
from tiny import (
    END_OF_TURN,
    EOS,
    TEMPLATE,
    byte_level_tokenizer,
    edit_json,
    make_model,
    sentencepiece_tokenizer,
    write_tokenizer,
)

REAL = ("qwen3", "qwen3_5_think", "gptoss", "gemma4", "llama3_1", "mistral_nemo", "deepseekv3")
LOOP = "{% for m in messages %}"
MADE_UP = {
    "numbers its turns": LOOP + "[{{ loop.index }}] {{ m.content }}\n{% endfor %}",
    "counts them first": "{{ messages | length }}" + LOOP + "{{ m.content }}\n{% endfor %}",
    "shortens old turns": LOOP + "{{ m.content[: 2 if loop.revindex > 12 else 99] }}{% endfor %}",
}
TOOLS = tool_entries({"f": {"type": "object", "properties": {}}})


def template_of(name):
    source = MADE_UP.get(name) or real_template(name)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    form = find_format(source)
    return bridge.ModelTemplate(source, "", tokens, [], form.name, form.thinks).with_variables(None)


def conversation(rng):
    """Messages without end: questions, each answered after no round of calls, or after many."""
    yield {"role": "system", "content": "Be brief."}
    for number in itertools.count():
        yield {"role": "user", "content": f"Question {number}"}
        thought = {"reasoning_content": f"Thought {number}"}
        for _ in range(rng.choice([0, 0, 0, 1, 7])):
            (call,) = calling(("f", {}))
            call["id"] = f"{rng.randrange(10**9):09}"
            yield {"role": "assistant", "tool_calls": [call], **thought}
            yield {"role": "tool", "tool_call_id": call["id"], "content": f"Result {number}"}
        yield {"role": "assistant", "content": f"Answer {number}", **thought}


@pytest.mark.parametrize("name", [*REAL, *MADE_UP])
def test_a_spliced_rendering_is_the_whole_one(name):
    template = template_of(name)
    transcript = Transcript().extended([Offer(tuple(TOOLS))])
    rendering = None
    for message in itertools.islice(conversation(random.Random(5)), 70):
        if message["role"] == "assistant":
            prompt = transcript.extended([rl.assistant_begin()])
            rendering = render(prompt, template, rendering)
            assert rendering.marked == marked_text(prompt, template)
        transcript = transcript.extended(terms_of(from_messages([message])))
    if name in REAL:
        assert rendering.next_check > 40  # It has been splicing.


def gens(count, backend):
    @rl.function
    def program(s):
        for number in range(count):
            s += "a" + rl.gen(f"x{number}")
            s.sync()

    return program.run(backend=backend, stream=True)


@rl.function
def turn(s):
    s += rl.user("a") + rl.assistant(rl.gen("x", list_append=True))


def turns(count, backend):
    @rl.function
    def program(s):
        for _ in range(count):
            s += turn.inline()
            with s.copy() as aside:
                aside += rl.user("b") + rl.assistant(rl.gen("y"))

    return program.run(backend=backend, stream=True)


def continued_runs(count, backend):
    state = turn.run(backend=backend)
    for _ in range(count):
        state = turn.run_from(state)
    return state


def function_calls(work, count):
    """How many Python functions a run calls in all its threads, with its text and its trace."""
    counter = itertools.count()

    def profile(frame, event, argument):
        next(counter)

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        with Scripted(itertools.repeat("b")) as backend:
            state = work(count, backend)
            assert "".join(state.text_iter()) == state.text()
            state.html()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("work", [gens, turns, continued_runs])
def test_ten_times_the_calls_are_ten_times_the_work(work):
    assert function_calls(work, 400) < 12 * function_calls(work, 40)


def test_only_the_latest_prompt_is_kept():
    def carries():
        gc.collect()
        return sum(type(each) is Carry for each in gc.get_objects())

    before = carries()
    with Scripted(itertools.repeat("b")) as backend:
        state = turns(50, backend)
        state.sync()
    assert carries() - before <= 2


@pytest.mark.parametrize(
    ("make_tokenizer", "turns_read"),
    [
        (byte_level_tokenizer, [1] * 7),
        # It puts a space after a control token, so its ids do not show where the turn ends.
        (sentencepiece_tokenizer, [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_a_template_that_rewrites_replies_has_only_the_last_turns_tokenised(
    tmp_path, monkeypatch, make_tokenizer, turns_read
):
    @rl.function
    def chat(s):
        for number in range(6):
            s += rl.user(f"über <|end|> {number}") + rl.assistant(rl.gen(regex="[a-z]{3}"))
        s += rl.user("the end") + rl.assistant(ECHO)

    def noting(source):
        new_texts.append(marked_new_text(source))
        return new_texts[-1]

    new_texts = []
    marked_new_text = native._marked_new_text
    monkeypatch.setattr(native, "_marked_new_text", noting)
    template = TEMPLATE.replace("assistant:", "assistant:<think>")
    folder = write_tokenizer(make_model(tmp_path), make_tokenizer(), template)
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, END_OF_TURN])
    with Engine(folder, device="cpu", kv_tokens=512, quiet=True) as engine:
        with rl.Engine(engine) as backend:
            state = chat.run(backend=backend)
        whole = engine.chat(state.messages()[:-1], SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert echoed_ids(state)[1:] == [entry.token_id for entry in whole.prompt_logprobs[1:]]
    assert [text.count("user:") for text in new_texts] == turns_read
