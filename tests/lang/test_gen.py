"""What `gen` writes: its token ids, where it stops, its typed values and its healing."""

import json
import re
from typing import Literal

import pytest
from short_programs import ECHO, Pet, echoed_ids, run

import radixlm as rl


def test_a_program_goes_on_from_the_ids_that_were_drawn(backend):
    """At this temperature they are never the ids that their text would be tokenised into."""
    lines = [rl.gen(name, regex="[the ]{40}") + "\n" for name in "abc"]
    state = run(backend, "fox:", *lines, temperature=50, seed=1)
    a, b, c = map(state.get_meta_info, "abc")
    for earlier, later in ((a, b), (b, c)):
        total = earlier["prompt_tokens"] + earlier["completion_tokens"]
        assert later["prompt_tokens"] == total + 1
        assert later["cached_tokens"] >= total - 1


def test_a_stop_inside_a_token_leaves_only_the_text_before_it(backend, tiny_engine):
    for cut in ({"stop": "ox"}, {"stop_regex": "o[a-z]"}):
        state = run(backend, "a:" + rl.gen("x", regex="the fox sleeps", **cut) + "!" + ECHO)
        assert state["x"] == "the f"
        assert tiny_engine.detokenize(echoed_ids(state)) == "<s>a:the f!"


def test_a_stop_regex_sees_the_next_character(backend):
    state = run(backend, "a:" + rl.gen("x", regex="the foxes, fox", stop_regex=r"fox\b"))
    assert state["x"] == "the foxes, "


def test_typed_values(backend):
    gens = {
        "pet": rl.gen("pet", dtype=Pet),
        "flag": rl.gen("flag", dtype=bool),
        "number": rl.gen_int("number", 500),
        "share": rl.gen("share", 500, dtype=float),
        "word": rl.gen("word", dtype=Literal["the fox", "a dog"]),
        "flags": rl.gen("flags", 12, dtype=list[bool], close_within_budget=True),
        "text": rl.gen_string("text", 9, close_within_budget=True),
        "document": rl.gen("document", json_schema='{"enum": [[1]]}'),
    }
    state = run(backend, *("the " + gen for gen in gens.values()), seed=0)
    types = [type(state.value(name)) for name in gens]
    assert types == [Pet, bool, int, float, str, list, str, list]
    assert state["number"] == str(state["number"]).strip()
    assert json.loads(state["text"]) == state.value("text")
    with pytest.raises(ValueError, match="cut short"):
        run(backend, "the:" + rl.gen("pet", 3, dtype=Pet)).value("pet")


@pytest.mark.parametrize(
    ("text", "dtype", "written", "value"),
    [
        ("Q: What is 2 + 2?\nThe answer is", int, " 4", 4),
        ("Q: What is 2 + 2?\nThe answer is ", int, "4", 4),
        ("One, two, three. In digits: 1,2,", int, "3", 3),
        ("Ada is 1.75 metres tall. Her height in metres is", float, " 1.75", 1.75),
        ("The capital of France is", Literal["Paris", "Rome"], " Paris", "Paris"),
        ("a = True\nb = True\nc = True\nd =", bool, " True", True),
    ],
)
def test_the_space_before_a_typed_value_is_in_the_text_alone(
    real_backend, text, dtype, written, value
):
    for stream in (False, True):
        typed = rl.gen("x", dtype=dtype, temperature=0, stop=" ")
        state = run(real_backend, text + typed, stream=stream)
        assert "".join(state.text_iter("x")) == state["x"] == written.strip()
        assert "".join(state.text_iter()) == state.text() == text + written
        assert state.value("x") == value


@pytest.mark.parametrize("dtype", [int, str, Pet, Literal["a", "b"]])
def test_a_typed_value_gets_one_space_and_only_after_a_word(backend, tiny_engine, dtype):
    space = tiny_engine.tokenize(" ")[-1]
    typed = rl.gen("x", 60, dtype=dtype, logit_bias={space: 100}, close_within_budget=True)
    for text, gap in (("the fox:", " "), ("the fox: ", ""), ("the fox:\n", "")):
        state = run(backend, text + typed + "!" + ECHO, seed=0)
        assert not state["x"].startswith(" ")
        assert state.text() == f"{text}{gap}{state['x']}!"
        assert tiny_engine.detokenize(echoed_ids(state)).startswith(f"<s>{text}{gap}")
        state.value("x")


def test_a_value_keeps_a_space_of_its_own(backend):
    state = run(backend, "the:" + rl.gen("x", dtype=Literal[" fox", " dog"]))
    assert state.text() == "the:" + state.value("x")


def test_a_compiled_program_quotes_a_typed_value_without_its_space(backend, tiny_engine):
    space = tiny_engine.tokenize(" ")[-1]

    @rl.function
    def program(s):
        s += "the:" + rl.gen("x", dtype=Literal["a"], logit_bias={space: 100})
        s += f"({s['x']})" + rl.gen("y", regex="!")
        return s["x"]

    for each in (program, program.compile()):
        state = each.run(backend=backend)
        assert (state.text(), state.ret_value) == ("the: a(a)!", "a")
        assert "(a)!" in re.sub("<.*?>", "", state.html())
    assert '"(" + {r1} + ")"' in str(each)
    assert "r1 -.-> r2" in each.mermaid()


def test_a_value_that_a_stop_string_cut_is_not_parsed(backend):
    state = run(backend, "a" + rl.gen("x", json_schema={"const": 123}, stop="3"))
    with pytest.raises(ValueError, match="by the stop string '3'"):
        state.value("x")


@pytest.mark.parametrize("ending", ["the ", "the f", "the fox"])
@pytest.mark.parametrize(
    "constraint", [{"ignore_eos": True}, {"regex": "[0-9]{9}"}], ids=["free", "regex"]
)
def test_healing_neither_loses_text_nor_spends_the_budget(backend, tiny_engine, ending, constraint):
    healed = rl.gen("x", 2, return_logprob=True, **constraint)
    for seed in range(4):
        state = run(backend, ending + healed + ECHO, seed=seed)
        seen_by_model = tiny_engine.detokenize(echoed_ids(state))
        for special in ("</s>", "<s>", "<|end|>"):
            seen_by_model = seen_by_model.replace(special, "")
        assert seen_by_model == state.text() == ending + state["x"]
        meta = state.get_meta_info("x")
        assert meta["completion_tokens"] == len(meta["output_token_logprobs"]) == 2


def test_a_real_model_heals_a_space_and_half_a_word(real_backend):
    def rest(text, **options):
        return run(real_backend, text + rl.gen("x", 1, temperature=0, **options))["x"]

    assert rest("The capital of France is ") == "Paris"
    assert rest("The capital of France is ", heal=False) != "Paris"
    assert rest("The capital of France is Par") == "is"
    assert rest("The capital of France is") == " Paris"
    assert rest("The capital of France is ", regex="[A-Z][a-z]+") == "Paris"
    assert rest("1, 2, 3, 4, ") == "5"
    assert rest("The capital of France" + rl.gen(regex=" is ")) == "Paris"
    assert not rest("Continue? (y/n): " + rl.select("a", ["y"])).startswith("es")
    legs = rl.gen_int("legs", temperature=0)
    assert run(real_backend, "A spider has 8 legs. A dog has " + legs).value("legs") == 4
