"""Programs, on the in-process engine and on a server."""

import asyncio
import dataclasses
import json
import os
import re
import signal
import threading
import time
from html.parser import HTMLParser
from typing import Literal

import pytest

import radixlm as rl
from radixlm_srt import Engine, SamplingParams
from serving import eventually
from tiny import make_scripted_model

GREEDY = {"temperature": 0, "ignore_eos": True}
WORDS = "[a-z ]{12}"  # The tiny model would otherwise write bytes that are not text.
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def run(backend, *expressions, **options):
    @rl.function
    def program(s):
        for expression in expressions:
            s += expression

    return program.run(backend=backend, **options)


def test_forks_continue_the_trunk_and_join(backend, tiny_engine):
    @rl.function
    def program(s, words):
        s += "the lazy dog " * 100 + "\n" + rl.gen("trunk", regex=WORDS, temperature=0) + "\n"
        s["branch"] = "the parent's"
        forks = s.fork(len(words))
        forks += [f"{word}:" for word in words]
        forks += rl.gen("branch", regex=WORDS, temperature=0)
        forks.join()
        s += s["branch"][1]
        return len(forks)

    def complete(ids):
        return tiny_engine.generate(ids, SamplingParams(regex=WORDS, temperature=0))

    state, head = program.run(words=["fox", "dog", "the"], backend=backend), "the lazy dog " * 100 + "\n"
    trunk = complete(ids := tiny_engine.tokenize(head))
    ids += trunk.token_ids
    branches = [complete(ids + tiny_engine.tokenize(f"\n{word}:")[1:]).text for word in ("fox", "dog", "the")]
    assert (state["branch"], state.ret_value, state.error()) == (branches, 3, None)
    assert state.text() == f"{head}{trunk.text}\n{branches[1]}"
    with pytest.raises(RuntimeError, match="has ended"):
        state += rl.gen()


def test_a_program_goes_on_from_the_ids_that_were_drawn(backend):
    """At this temperature they are never the ids that their text would be tokenised into."""
    state = run(backend, "fox:", *(rl.gen(name, regex="[the ]{40}") + "\n" for name in "abc"), temperature=50, seed=1)
    a, b, c = map(state.get_meta_info, "abc")
    for earlier, later in ((a, b), (b, c)):
        total = earlier["prompt_tokens"] + earlier["completion_tokens"]
        assert later["prompt_tokens"] == total + 1 and later["cached_tokens"] >= total - 1


def test_a_stop_inside_a_token_leaves_only_the_text_before_it(backend, tiny_engine):
    scored = rl.gen("next", 0, return_logprob=True, logprob_start_len=0)
    for cut in ({"stop": "ox"}, {"stop_regex": "o[a-z]"}):
        state = run(backend, "a:" + rl.gen("x", regex="the fox sleeps", **cut) + "!" + scored)
        ids = [token for _, token, _ in state.get_meta_info("next")["input_token_logprobs"]]
        assert (state["x"], tiny_engine.detokenize(ids)) == ("the f", "<s>a:the f!")


def test_a_fork_before_any_text_and_a_parameter_named_temperature(backend):
    @rl.function
    def program(s, temperature):
        forks = s.fork(2)
        forks += lambda i: "the" + rl.gen("x", 6, temperature=temperature, seed=5) + rl.gen("y", 6, ignore_eos=True)
        forks.join()

    state = program.run(temperature=0, backend=backend)
    assert state["x"][0] == state["x"][1] and state["y"][0] != state["y"][1]


def test_a_seed_repeats_forks_choices_and_batches(backend):
    @rl.function
    def program(s):
        s += "the:"
        forks = s.fork(3)
        forks += rl.gen("x", n=2, regex=WORDS) + rl.select("y", list("abcdefgh"), temperature=100)
        forks.join()

    def texts(seed):
        states = program.run_batch([{}, {}], backend=backend, seed=seed)
        return [text for state in states for pair in state["x"] for text in pair], [state["y"] for state in states]

    first = texts(3)
    assert first == texts(3) != texts(4) and len(set(first[0])) == 12 and first[1][0] != first[1][1]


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

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the fox"}]
    wanted = tiny_engine.chat(messages, SamplingParams(regex=WORDS, temperature=0))
    pairs = (rl.system_begin(), "Be brief.", rl.system_end(), rl.user_begin() + "the fox" + rl.user_end())
    for state in (
        blocks.run(backend=backend),
        run(backend, rl.system("Be brief."), rl.user("the fox"), rl.assistant(reply)),
        run(backend, *pairs, rl.assistant_begin(), reply, rl.assistant_end()),
    ):
        assert state.messages() == [*messages, {"role": "assistant", "content": wanted.text}]
        assert state.get_meta_info("reply")["prompt_tokens"] == wanted.prompt_tokens
        assert (
            state.text()
            == f"<s>system: Be brief.<|end|>\nuser: the fox<|end|>\nassistant: {wanted.text.removeprefix(' ')}<|end|>\n"
        )
    for bad in (rl.user(rl.assistant("x")), rl.user_end(), rl.user_begin() + rl.system_end()):
        with pytest.raises(ValueError, match="role cannot"):
            run(backend, bad)


def test_the_space_that_a_template_writes_before_a_reply_is_there_once(backend, tiny_engine):
    scored = rl.gen("next", 0, return_logprob=True, logprob_start_len=0)
    for reply in ("the", rl.gen(regex=" the"), rl.select("x", ["the"])):
        state = run(backend, rl.user("a"), rl.assistant(reply + scored))
        ids = [token for _, token, _ in state.get_meta_info("next")["input_token_logprobs"]]
        assert tiny_engine.detokenize(ids) + "<|end|>\n" == state.text() == "<s>user: a<|end|>\nassistant: the<|end|>\n"
    assert state.get_meta_info("x")["input_token_logprobs"][0][0][2] == " the"


def test_text_between_turns_where_the_template_marks_the_last(tmp_path):
    template = "{% for m in messages %}[{{ '*' if loop.last }}{{ m.content }}]{% endfor %}"
    with rl.Engine(make_scripted_model(tmp_path, "A", template), device="cpu", kv_tokens=512, quiet=True) as backend:
        assert run(backend, rl.user("1"), "a", rl.assistant("2"), "b", rl.user("3")).text() == "[1]a[2]b[*3]"


def test_a_nested_program_inherits_the_seed_and_the_salt(backend):
    @rl.function
    def outer(s):
        return [run(None, "nested:" + rl.gen("x", regex=WORDS)) for _ in range(2)]

    ours, theirs = (outer.run(backend=backend, seed=1, cache_salt=salt).ret_value for salt in ("ours", "theirs"))
    assert ours[0]["x"] == theirs[0]["x"] != theirs[1]["x"]
    assert theirs[0].get_meta_info("x")["cached_tokens"] == 0


def test_exit_in_an_async_body_spares_the_backend(backend):
    @rl.function
    async def program(s):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        program.run(backend=backend)
    assert run(backend, "a" + rl.gen("x", regex="b"))["x"] == "b"


def test_a_stop_regex_sees_the_next_character(backend):
    assert run(backend, "a:" + rl.gen("x", regex="the foxes, fox", stop_regex=r"fox\b"))["x"] == "the foxes, "


def test_a_template_that_drops_earlier_thoughts_is_followed(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {{ mood }}:{% endif %}"
    )
    model = make_scripted_model(tmp_path, "<think>A</think>B", template)
    with Engine(model, device="cpu", kv_tokens=512, quiet=True) as engine, rl.Engine(engine) as backend:
        turns = (
            rl.user("1"),
            rl.assistant(rl.gen("a")),
            rl.user("2"),
            rl.assistant(rl.separate_reasoning(rl.gen("b"))),
        )
        variables = {"mood": "glad"}
        state = run(backend, *turns, temperature=0, chat_template_kwargs=variables)
        prompt = engine.chat_prompt(state.messages()[:-1], chat_template_kwargs=variables)
    assert (state["a"], state["b"], state["b_reasoning_content"]) == ("<think>A</think>B", "B", "A")
    assert state.get_meta_info("b")["prompt_tokens"] == len(prompt)
    assert state.text() == "user: 1<|end|>assistant: B<|end|>user: 2<|end|>assistant: B<|end|>"


def test_a_thought_that_the_program_began_is_separated(tmp_path):
    template = "{{ messages[0].content }}<|end|>{% if add_generation_prompt %}assistant: {{ opening }}{% endif %}"
    model, call = make_scripted_model(tmp_path, "A</think>B", template), rl.separate_reasoning(rl.gen("x"))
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
    second = " Also:" + rl.separate_reasoning(rl.gen("y", max_tokens=1))
    with rl.Engine(model, device="cpu", kv_tokens=512, quiet=True) as backend:
        for opening, text, thought in cases:
            state = run(backend, text, temperature=0, chat_template_kwargs={"opening": opening})
            assert (state["x_reasoning_content"], state["x"]) == (thought, "B" if thought else "A</think>B")

        # What follows the answer is outside the thought, whoever opened that.
        options = {"temperature": 0, "chat_template_kwargs": {"opening": "<think>"}}
        state = run(backend, "<think>So:" + call + second, **options)
        assert (state.text(), state["y"]) == ("<think>So:</think>B Also:A", "A")
        assert "".join(state.text_iter()) == state.text()
        state = run(backend, rl.user("1") + rl.assistant_begin() + call + second, **options)
        assert (state.text(), state["y"]) == ("1<|end|>assistant: <think></think>B Also:A", "A")
        state = run(backend, rl.user("1") + rl.assistant(call + second), **options)
        assert state.messages()[-1]["content"] == "B Also:A"


def test_scopes_copies_bind_and_the_default_backend(backend):
    @rl.function
    def inner(s, text):
        s += text + rl.gen("x", regex="[0-9]")

    @rl.function()
    def program(s, first, second, third="!"):
        s += first
        with s.var_scope("scope"):
            s += second + rl.gen(regex="fox") + third
        with s.copy() as aside:
            aside += "?" + rl.gen("aside", regex="dog")
        forks = s.fork(2)
        forks += ["1" + rl.gen(regex="a"), "2"]
        forks.join("concate_and_append")
        return inner(s["scope"])["x"]

    rl.set_default_backend(backend)
    try:
        state = program.bind(first="the")(":")
    finally:
        rl.set_default_backend(None)
    assert (state["scope"], state["aside"], state.text()) == (":fox!", ["dog"], "the:fox!1a2")
    assert state.ret_value.isdigit() and program.run("a", "b", backend=backend).ret_value.isdigit()
    with pytest.raises(rl.BackendError, match="no backend"):
        program.run("a", "b")
    with pytest.raises(TypeError, match="second"):
        program.run("a", backend=backend)


@dataclasses.dataclass
class Pet:
    kind: Literal["fox", "dog"]
    legs: bool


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
    state = run(backend, *("the " + each for each in gens.values()), seed=0)
    assert [type(state.value(name)) for name in gens] == [Pet, bool, int, float, str, list, str, list]
    assert state["number"] == str(state["number"]).strip() and json.loads(state["text"]) == state.value("text")
    with pytest.raises(ValueError, match="cut short"):
        run(backend, "the:" + rl.gen("pet", 3, dtype=Pet)).value("pet")


@pytest.mark.parametrize("ending", ["the ", "the f", "the fox"])
@pytest.mark.parametrize("constraint", [{"ignore_eos": True}, {"regex": "[0-9]{9}"}], ids=["free", "regex"])
def test_healing_neither_loses_text_nor_spends_the_budget(backend, tiny_engine, ending, constraint):
    scored = rl.gen("next", 0, return_logprob=True, logprob_start_len=0)
    for seed in range(4):
        state = run(backend, ending + rl.gen("x", 2, return_logprob=True, **constraint) + scored, seed=seed)
        ids, meta = (
            [token for _, token, _ in state.get_meta_info("next")["input_token_logprobs"]],
            state.get_meta_info("x"),
        )
        assert tiny_engine.detokenize(ids).replace("</s>", "").replace("<s>", "").replace("<|end|>", "") == state.text()
        assert (
            state.text() == ending + state["x"] and meta["completion_tokens"] == len(meta["output_token_logprobs"]) == 2
        )


def test_a_real_model_heals_a_space_and_half_a_word(real_backend):
    def rest(text, **options):
        return run(real_backend, text + rl.gen("x", 1, temperature=0, **options))["x"]

    assert rest("The capital of France is ") == "Paris" != rest("The capital of France is ", heal=False)
    assert rest("The capital of France is Par") == "is" and rest("The capital of France is") == " Paris"
    assert rest("The capital of France is ", regex="[A-Z][a-z]+") == "Paris"
    assert rest("1, 2, 3, 4, ") == "5"
    assert rest("The capital of France" + rl.gen(regex=" is ")) == "Paris"
    assert not rest("Continue? (y/n): " + rl.select("a", ["y"])).startswith("es")
    state = run(real_backend, "A spider has 8 legs. A dog has " + rl.gen_int("legs", temperature=0))
    assert state.value("legs") == 4


def test_streams_equal_the_whole_text_and_can_be_read_again(backend):
    @rl.function
    def program(s, go_on):
        s += rl.user("the") + rl.assistant(rl.gen("x", regex="[a-z🦉]{30}") + rl.select("y", ["a", "b"]))
        go_on.wait()
        s += "done" + rl.gen("z", 30, ignore_eos=True) + "."

    async def collect(state):
        return [pair async for pair in state.text_async_iter("z", return_meta_data=True)]

    state = program.run(go_on := threading.Event(), backend=backend, stream=True)
    early = "".join(state.text_iter("x"))  # The body has not ended.
    go_on.set()
    pairs = asyncio.run(collect(state))
    assert "".join(text for text, _ in pairs) == state["z"] and pairs[-1][1]["completion_tokens"] > 0
    assert early == state["x"] == "".join(state.text_iter("x")) and list(state.text_iter("y")) == [state["y"]]
    assert "".join(state.text_iter()).replace("assistant:", "assistant: ") == state.text()
    assert "".join(run(backend, "the" + rl.gen(regex="fox") + "!").text_iter()) == "thefox!"


def test_async_bodies(backend):
    @rl.function
    async def program(s, word):
        s += word + rl.gen("x", regex="[0-9]{3}")
        forks = s.fork(2)
        forks += await s["x"] + rl.gen("y", regex="fox")
        await forks.join()
        with pytest.raises(TypeError, match="await"):
            f"{s['x']}"
        await asyncio.sleep(0)
        return await s["y"], await s.text(), asyncio.get_running_loop()

    @rl.function
    def plain(s):
        s += "the" + rl.gen("x", regex="fox")
        return s["x"]

    async def main():
        states = await asyncio.gather(program.run_async("a", backend=backend), plain.run_async(backend=backend))
        assert states[0].ret_value[2] is asyncio.get_running_loop() and states[1].ret_value == "fox"
        return states[0]

    for state in (asyncio.run(main()), program.run("a", backend=backend), *program.run_batch([["a"]], backend=backend)):
        assert state.ret_value[:2] == (["fox", "fox"], "a" + state["x"])


def test_an_error_is_raised_wherever_its_value_is_read(backend):
    state = run(backend, "the" + rl.gen("good", 2, **GREEDY) + rl.gen("bad", temperature=-1) + rl.gen("after"))
    assert state.get_meta_info("good")["completion_tokens"] == 2
    for read in (lambda: state["bad"], lambda: state["after"], state.text, lambda: list(state.text_iter())):
        with pytest.raises(rl.BackendError, match="temperature") as caught:
            read()
        assert caught.value is state.error()
    with pytest.raises(KeyError, match="good"):
        state["missing"]


def test_a_batch_is_ordered_and_a_failure_costs_no_other_item(backend, capsys, caplog):
    @rl.function
    def program(s, number):
        time.sleep(0.05 * (number == 0))
        s += f"{1 / (number - 2)}" + rl.gen("x", regex="[" if number == 3 else str(number))
        return s["x"]

    states = program.run_batch([{"number": i} for i in range(5)], backend=backend, progress_bar=True)
    assert [type(state.error()) for state in states[2:4]] == [ZeroDivisionError, rl.BackendError]
    assert [states[i].ret_value for i in (0, 1, 4)] == ["0", "1", "4"]
    for read in (lambda: states[2]["x"], lambda: states[2].ret_value, states[2].text):
        with pytest.raises(ZeroDivisionError):
            read()
    assert "5/5" in capsys.readouterr().err and "2 of 5 programs failed" in caplog.text
    assert [state["x"] for state in program.run_batch([[0], [1]], backend=backend, generator_style=True)] == ["0", "1"]


def interrupt(program, backend, running):
    threading.Thread(target=lambda: (running(), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        program.run(backend=backend)


def interrupt_batch(program, backend, running):
    threading.Thread(target=lambda: (running(), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        program.run_batch([{}] * 3, backend=backend, num_threads=1)


def time_out(program, backend, running):
    with pytest.raises(TimeoutError, match=r"0\.3 s"):
        program.run(backend=backend, timeout=0.3)


def cancel(program, backend, running):
    state = program.run(backend=backend, stream=True)
    running()
    state.cancel()
    with pytest.raises(rl.Cancelled):
        state["x"]


def cancel_task(program, backend, running):
    async def main():
        task = asyncio.create_task(program.run_async(backend=backend))
        await asyncio.to_thread(running)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


@pytest.mark.parametrize("stop", [interrupt, interrupt_batch, time_out, cancel, cancel_task])
def test_stopping_a_program_stops_its_requests_and_ends_its_lease(backend, runtime_stats, stop):
    @rl.function
    def program(s):
        s += "the" + rl.gen("first", 2)
        s["first"]
        forks = s.fork(2)
        forks += rl.gen("x", **ENDLESS)
        forks.join()

    eventually(lambda: not runtime_stats()["used_slots"])
    before = runtime_stats()["output_tokens"]
    stop(
        program,
        backend,
        lambda: eventually(lambda: runtime_stats()["running"] == 2 and runtime_stats()["leased_slots"]),
    )
    eventually(lambda: not runtime_stats()["used_slots"])
    assert runtime_stats()["output_tokens"] - before < 3000


def test_a_live_program_keeps_its_prefix_through_a_slow_tool(backend):
    @rl.function
    def other(s, i):
        s += f"{i}" + "#" * 1000 + rl.gen(max_tokens=1)

    @rl.function
    def agent(s):
        s += "a lazy agent's fox, " * 50 + rl.gen("plan", 5, **GREEDY)
        s.sync()
        other.run_batch([[i] for i in range(12)], num_threads=1)  # More than the pool holds.
        s += "result:" + rl.gen("answer", 1)

    state = agent.run(backend=backend)
    assert state.get_meta_info("answer")["cached_tokens"] >= state.get_meta_info("plan")["prompt_tokens"]


def test_an_error_in_the_body_stops_its_requests(backend, runtime_stats):
    @rl.function
    def program(s):
        s += "the" + rl.gen("x", **ENDLESS)
        eventually(lambda: runtime_stats()["running"])
        s += f"{rl.gen()}"

    before = runtime_stats()["output_tokens"]
    with pytest.raises(TypeError, match="f-string"):
        program.run(backend=backend)
    eventually(lambda: not runtime_stats()["used_slots"])
    assert runtime_stats()["output_tokens"] - before < 3000


def test_closing_a_backend_ends_its_programs_their_leases_and_its_thread(tiny_engine):
    @rl.function
    def program(s):
        s += "the" + rl.gen("x", **ENDLESS)
        closed.wait()

    before, closed = set(threading.enumerate()), threading.Event()
    with rl.Engine(tiny_engine) as backend:
        state = program.run(backend=backend, stream=True)
        next(state.text_iter("x"))
    eventually(lambda: not tiny_engine._frontend.core.stats.used_slots)
    closed.set()
    with pytest.raises(rl.BackendError, match="closed"):
        state["x"]
    with pytest.raises(rl.BackendError, match="closed"):
        run(backend, "the" + rl.gen())
    eventually(lambda: set(threading.enumerate()) <= before)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.colours, self._colour = set(), {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._colour = dict(attributes).get("class") if tag == "span" else None

    def handle_endtag(self, tag):
        self._colour = None

    def handle_data(self, data):
        self.colours.setdefault(self._colour, []).append(data)


def test_the_page_colours_the_text_and_keeps_it_text(backend):
    markup = "<script>alert(1)</script><img src=x>"

    @rl.function
    def program(s):
        s += "A:" + rl.gen(markup, regex=f"{re.escape(markup)};[0-9]")
        s.sync()
        forks = s.fork(2)
        forks += ["B:" + rl.select("choice", [markup, markup + "!"]), rl.gen("bad", regex="<img>(")]

    rl.flush_cache(backend)
    state = program.run(backend=backend)
    page, again = Page(state.html()), Page(program.run(backend=backend).html())
    assert not page.tags & {"script", "img", "link"} and Page(state._repr_html_()).tags == {"iframe"}
    assert page.colours["forced"][1:] == [f"{markup};"] and page.colours["sampled"][1:] == [state[markup][-1], markup]
    assert page.colours["computed"][1:] == ["A:", "B:"] and again.colours["cached"][1] == "A:"
    assert "└ fork 1" in page.colours[None]


def test_a_value_that_a_stop_string_cut_is_not_parsed(backend):
    @rl.function
    def number(s):
        s += "a" + rl.gen("x", json_schema={"const": 123}, stop="3")

    with pytest.raises(ValueError, match="by the stop string '3'"):
        number.run(backend=backend).value("x")


def test_flushing_from_the_backends_own_loop_is_an_error_and_no_deadlock(backend):
    @rl.function
    async def flushing(s):
        rl.flush_cache(backend)

    with pytest.raises(RuntimeError, match="would block"):
        flushing.run(backend=backend)
