"""Conversations: roles, the chat template, and thoughts that are separated from answers."""

import pytest
from short_programs import ECHO, WORDS, echoed_ids, run

import radixlm as rl
from radixlm.bridge import split_thought
from radixlm_srt import Engine, SamplingParams
from tiny import make_scripted_model

SMALL_ENGINE = {"device": "cpu", "kv_tokens": 512, "quiet": True}


def test_three_ways_to_write_roles_give_the_models_own_prompt(backend, tiny_engine):
    reply = rl.gen("reply", regex=WORDS, temperature=0)

    @rl.function
    def blocks(s):
        s.system("Be brief.")
        with s.user():
            s += "the "
            s += "fox"
        with s.assistant():
            s += reply

    whole_messages = [rl.system("Be brief."), rl.user("the fox"), rl.assistant(reply)]
    begins_and_ends = [
        *(rl.system_begin(), "Be brief.", rl.system_end()),
        rl.user_begin() + "the fox" + rl.user_end(),
        *(rl.assistant_begin(), reply, rl.assistant_end()),
    ]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the fox"}]
    wanted = tiny_engine.chat(messages, SamplingParams(regex=WORDS, temperature=0))
    wanted_text = (
        "<s>system: Be brief.<|end|>\n"
        "user: the fox<|end|>\n"
        f"assistant: {wanted.text.removeprefix(' ')}<|end|>\n"
    )
    for state in (
        blocks.run(backend=backend),
        run(backend, *whole_messages),
        run(backend, *begins_and_ends),
    ):
        assert state.messages() == [*messages, {"role": "assistant", "content": wanted.text}]
        assert state.get_meta_info("reply")["prompt_tokens"] == wanted.prompt_tokens
        assert state.text() == wanted_text


def test_roles_cannot_nest_or_end_unopened(backend):
    for bad in (rl.user(rl.assistant("x")), rl.user_end(), rl.user_begin() + rl.system_end()):
        with pytest.raises(ValueError, match="role cannot"):
            run(backend, bad)


def test_the_space_that_a_template_writes_before_a_reply_is_there_once(backend, tiny_engine):
    for reply in ("the", rl.gen(regex=" the"), rl.select("x", ["the"])):
        state = run(backend, rl.user("a"), rl.assistant(reply + ECHO))
        assert state.text() == "<s>user: a<|end|>\nassistant: the<|end|>\n"
        assert tiny_engine.detokenize(echoed_ids(state)) + "<|end|>\n" == state.text()
    (choice_entries,) = state.get_meta_info("x")["input_token_logprobs"]
    _logprob, _token_id, first_token = choice_entries[0]
    assert first_token == " the"


def test_text_between_turns_where_the_template_marks_the_last(tmp_path):
    template = "{% for m in messages %}[{{ '*' if loop.last }}{{ m.content }}]{% endfor %}"
    with rl.Engine(make_scripted_model(tmp_path, "A", template), **SMALL_ENGINE) as backend:
        state = run(backend, rl.user("1"), "a", rl.assistant("2"), "b", rl.user("3"))
        assert state.text() == "[1]a[2]b[*3]"


def test_a_template_that_drops_earlier_thoughts_is_followed(tmp_path):
    template = (
        "{% for m in messages %}"
        "{{ m.role }}: {{ m.content.split('</think>')[-1] }}<|end|>"
        "{% endfor %}"
        "{% if add_generation_prompt %}assistant: {{ mood }}:{% endif %}"
    )
    model = make_scripted_model(tmp_path, "<think>A</think>B", template)
    turns = (
        rl.user("1"),
        rl.assistant(rl.gen("a")),
        rl.user("2"),
        rl.assistant(rl.separate_reasoning(rl.gen("b"))),
    )
    variables = {"mood": "glad"}
    with Engine(model, **SMALL_ENGINE) as engine, rl.Engine(engine) as backend:
        state = run(backend, *turns, temperature=0, chat_template_kwargs=variables)
        prompt = engine.chat_prompt(state.messages()[:-1], chat_template_kwargs=variables)
    assert state["a"] == "<think>A</think>B"
    assert state["b"] == "B"
    assert state["b_reasoning_content"] == "A"
    assert state.get_meta_info("b")["prompt_tokens"] == len(prompt)
    assert state.text() == "user: 1<|end|>assistant: B<|end|>user: 2<|end|>assistant: B<|end|>"


def test_a_thought_is_separated_in_the_engine_s_reply_format(tmp_path):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<|end|>[THINK]{% endif %}"
    model = make_scripted_model(tmp_path, "A[/THINK]B", template, tags=["[THINK]", "[/THINK]"])
    with rl.Engine(model, reply_format="mistral", **SMALL_ENGINE) as backend:
        reply = rl.assistant(rl.separate_reasoning(rl.gen("x")))
        state = run(backend, rl.user("1"), reply, temperature=0)
    assert (state["x_reasoning_content"], state["x"]) == ("A", "B")


ANALYSIS = "<|channel|>analysis<|message|>"
TO_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("form", "begun", "text", "parts"),
    [
        ("gemma4", "", "<|channel>thought\nA\n<channel|>B", ("A", "", "B")),
        ("harmony", "", f"{ANALYSIS}A{TO_FINAL}B", ("A", "", "B")),
        ("harmony", "", "<|channel|>final<|message|>B", ("", "", "B")),
        ("harmony", ANALYSIS, f"A{TO_FINAL}B", ("A", TO_FINAL, "B")),
        ("harmony", "So:", "B", ("", "", "B")),
    ],
)
def test_a_thought_in_a_channel_is_separated(form, begun, text, parts):
    assert split_thought(f"assistant{begun}", begun, text, form) == parts


def test_a_thought_that_the_program_began_is_separated(tmp_path):
    template = (
        "{{ messages[0].content }}<|end|>"
        "{% if add_generation_prompt %}assistant: {{ opening }}{% endif %}"
    )
    model = make_scripted_model(tmp_path, "A</think>B", template)
    call = rl.separate_reasoning(rl.gen("x"))
    # What the template opens a reply with, the program, and the thought that should be found.
    cases = [
        ("", rl.user("1") + rl.assistant("<think>So:" + call), "A"),
        ("<think>", rl.user("1") + rl.assistant("So:" + call), "A"),
        ("", "<think>So:" + call, "A"),
        ("", rl.user("<think>") + rl.assistant("So:" + call), ""),
        ("<think>", rl.user("1") + rl.assistant("</think>So:" + call), ""),
        ("", "What is <think> for?\nAnswer:" + call, ""),
        ("", rl.user("1") + rl.assistant("The <think> tag is:" + call), ""),
        ("", "Question\n<think>The <think> tag is:" + call, "A"),
    ]
    with rl.Engine(model, **SMALL_ENGINE) as backend:
        for opening, text, thought in cases:
            state = run(backend, text, temperature=0, chat_template_kwargs={"opening": opening})
            assert state["x_reasoning_content"] == thought
            assert state["x"] == ("B" if thought else "A</think>B")

        # What follows the answer is outside the thought, whoever opened that.
        second = " Also:" + rl.separate_reasoning(rl.gen("y", max_tokens=1))
        options = {"temperature": 0, "chat_template_kwargs": {"opening": "<think>"}}
        state = run(backend, "<think>So:" + call + second, **options)
        assert state.text() == "<think>So:</think>B Also:A"
        assert state["y"] == "A"
        assert "".join(state.text_iter()) == state.text()

        state = run(backend, rl.user("1") + rl.assistant_begin() + call + second, **options)
        assert state.text() == "1<|end|>assistant: <think></think>B Also:A"
        assert state["y"] == "A"

        state = run(backend, rl.user("1") + rl.assistant(call + second), **options)
        assert state.messages()[-1]["content"] == "B Also:A"
