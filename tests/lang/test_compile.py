"""Compiled programs."""

import asyncio
import json
import re
import textwrap
import threading

import pytest

import radixlm as rl
from serving import KEY

WORDS = "[a-z]{6}"


@rl.function
def tips(s, topic, count=2):
    s += "Here are "
    s += f"{count} tips on {topic}: "
    forks = s.fork(count)
    forks += lambda i: f"Tip {i}: " + rl.gen("tip", regex=WORDS)
    forks.join()
    for tip in s["tip"]:
        s += "- " + tip + "\n"
    with s.var_scope("verdict"):
        s += "So: " + rl.select("good", ["yes", "no"])
    s["topic"] = topic
    return {"first": s["tip"][0], "line": f"{topic}? {s['verdict']}"}


def test_the_graph_merges_constants_and_shares_the_trunk():
    compiled = tips.compile()
    assert compiled.prefix == "Here are 2 tips on "
    assert str(compiled).splitlines() == [
        "tips(topic): 3 requests, sharing a prefix of 19 characters",
        '  t1 = "Here are 2 tips on " + {topic} + ": "',
        '  r1 = t1 + "Tip 0: " + gen(tip)',
        '  r2 = t1 + "Tip 1: " + gen(tip)',
        '  r3 = t1 + "- " + {r1} + "\\n- " + {r2} + "\\nSo: " + select(good)',
    ]
    edges = re.findall(r"(\w+) (-->|-\.->) (\w+)", compiled.mermaid())
    continued = {("t1", "r1"), ("t1", "r2"), ("t1", "r3")}
    quoted = {("r1", "r3"), ("r2", "r3")}
    assert {(source, target) for source, _arrow, target in edges} == continued | quoted
    assert tips.compile(topic="tea", count=3).prefix == "Here are 3 tips on tea: "


@rl.function
async def chat(s, question, system="Be brief."):
    s += rl.system(system) + rl.user(question) + rl.assistant(rl.gen("tip", n=2, regex=WORDS))
    _, second_tip = await s["tip"]
    s += rl.user(f"Why {second_tip}?") + rl.assistant(rl.gen("verdict", dtype=bool))


@pytest.mark.parametrize("program", [tips, chat], ids=["forks", "async chat"])
def test_a_compiled_program_gives_what_the_plain_one_does(backend, program):
    def results(each):
        single = each.run("tea", backend=backend, seed=1)
        batch = each.run_batch([["a"], ["b"]], backend=backend, seed=2)
        streamed = each.run("c", backend=backend, seed=3, stream=True)
        assert "".join(streamed.text_iter("verdict")) == streamed["verdict"]
        return [
            (state.text(), state["tip"], state.value("verdict"), state.messages(), state.ret_value)
            for state in (single, *batch, streamed)
        ]

    assert results(program.compile()) == results(program)


def test_positional_texts_pass_over_a_default_that_is_not_text(backend):
    compiled = rl.function(lambda s, topic, count=2, style="a": (topic, count, style)).compile()
    assert compiled.run("tea", "b", backend=backend).ret_value == ("tea", 2, "b")
    assert compiled.run("tea", 3, backend=backend).ret_value == ("tea", 3, "a")


def test_only_what_compile_was_given_is_fixed(backend):
    with pytest.raises(TypeError, match="count has been fixed"):
        tips.compile(count=2).run("tea", count=3, backend=backend)
    plain, compiled = (
        each.run(7, count=3, backend=backend, seed=1) for each in (tips, tips.compile())
    )
    assert compiled.text() == plain.text()
    assert compiled["topic"] == 7


def swallow(s):
    try:
        return bool(s["x"])
    except BaseException:
        return False


def line_of_end(compiled):
    return int(re.search(r"The trace ends at .*test_compile\.py, line (\d+)", str(compiled))[1])


def using(use):
    @rl.function
    def program(s):
        s += "the:" + rl.gen("x", regex="7")
        s += f"{s['x']} is {use(s)}" + rl.gen("y", regex=WORDS)

    return program


def assert_runs_alike(program, compiled, backend):
    plain_state, state = (each.run(backend=backend, seed=1) for each in (program, compiled))
    assert state.text() == plain_state.text()


@pytest.mark.parametrize(
    "use",
    [
        lambda s: s["x"] == "7",
        lambda s: "7" in s["x"],
        lambda s: s["x"] in "789",
        lambda s: s["x"].strip(),
        lambda s: int(s["x"]) + 1,
        lambda s: {"7": "a"}.get(s["x"]),
        lambda s: re.match("7", s["x"]) is None,
        lambda s: json.loads(s["x"]),
        lambda s: f"{s['x']}".strip(),
        lambda s: f"{s['x']:>4}",
        lambda s: f"{[s['x']]}",
        lambda s: f"is {s['x']}".replace("7", "8"),
        lambda s: re.sub("7", "8", f"is {s['x']}"),
        lambda s: textwrap.dedent(f"  is {s['x']}"),
        lambda s: s.user(f"is {s['x']}"[:2000]),
        lambda s: s.text(),
        lambda s: s.value("x"),
        lambda s: s.get_meta_info("x")["completion_tokens"],
        lambda s: s.user(rl.select("z", [f"{s['x']}", "b"])),
        lambda s: s.user(rl.select("z", [s["x"], "b"])),
        lambda s: tips.run(s["x"]).text(),
        swallow,
    ],
)
def test_a_run_goes_on_from_the_line_where_the_trace_ends(backend, use):
    program = using(use)
    compiled = program.compile()
    lines_into_function = 2 if use is swallow else 0
    assert line_of_end(compiled) == use.__code__.co_firstlineno + lines_into_function
    assert compiled.prefix == "the:"
    assert_runs_alike(program, compiled, backend)


@pytest.mark.parametrize(
    "use",
    [
        lambda s: type(s["x"]) is str,
        lambda s: f"is {s['x']}" == "is 7",
        lambda s: len(f"{s['x']}"),
        lambda s: re.compile("^7$").match(f"{s['x']}") is None,
    ],
)
def test_a_use_that_misleads_the_trace_changes_no_result(backend, use):
    program = using(use)
    compiled = program.compile()
    assert "The trace ends" not in str(compiled)
    assert_runs_alike(program, compiled, backend)


class Tally:
    count = 0


def test_compiling_has_none_of_the_bodys_side_effects(backend, tmp_path, capsys):
    log = []
    counts = {"runs": 0}
    tally = Tally()
    total = 0
    lock = threading.Lock()

    def set_item():
        counts["runs"] += 1

    def set_attribute():
        tally.count += 1

    def set_outer():
        nonlocal total
        total += 1

    def clean_up():
        try:
            with lock:
                print("in")
        finally:
            try:
                log.append("cleaned")
            finally:
                log.append("twice")

    effects = [set_item, set_attribute, set_outer, clean_up, (tmp_path / "file").touch]

    @rl.function
    def program(s, effect):
        s += "the" + rl.gen("x", 1)
        effect()

    def seen():
        files = len(list(tmp_path.iterdir()))
        return counts["runs"], tally.count, total, capsys.readouterr().out, log, files

    programs = [program.compile(effect=effect) for effect in effects]
    assert all("may have a side effect" in str(compiled) for compiled in programs)
    assert seen() == (0, 0, 0, "", [], 0)
    assert not lock.locked()
    for compiled in programs:
        compiled.run(backend=backend)
    assert seen() == (1, 1, 1, "in\n", ["cleaned", "twice"], 1)


def test_a_loop_that_only_a_value_ends_is_traced_to_a_limit():
    @rl.function
    def program(s):
        s += "the" + rl.gen("x", 1)
        while f"{s['x']}" != "end":
            s += "."

    assert "at most 1,000 appends" in str(program.compile())


def test_an_error_in_the_body_is_the_runs_to_raise(backend):
    compiled = rl.function(lambda s: s["never set"]).compile()
    assert "raises KeyError" in str(compiled)
    with pytest.raises(KeyError, match="never set"):
        compiled.run(backend=backend)


@rl.function
def react(s, question):
    s += f"Question: {question}\n"
    for _ in range(4):
        s += "Thought:" + rl.gen("thought", 4) + "\nAction: "
        s += rl.select("action", ["search", "finish"]) + "[" + rl.gen("input", regex=WORDS) + "]"
        if s["action"] == "finish" and s["input"] > "t":
            break
        s += f"\nObservation: {s['input'].upper()}\n"
    s += "Answer: " + rl.gen("answer", 4, dtype=int)


@rl.function
def tree_of_thought(s, question):
    s += question
    for _ in range(2):
        forks = s.fork(3)
        forks += " Step:" + rl.gen("step", 4) + " Score: " + rl.gen("score", regex="[0-9]")
        s += max(forks, key=lambda fork: int(fork["score"]))["step"].strip()
    s += rl.gen("answer", 4)


@pytest.mark.parametrize("program", [react, tree_of_thought])
def test_agents_compile(backend, program):
    for seed in range(2):
        plain, compiled = (
            each.run("the fox", backend=backend, seed=seed) for each in (program, program.compile())
        )
        assert compiled.text() == plain.text()


def test_a_compiled_program_composes(backend):
    def outcomes(inner):
        @rl.function
        def outer(s):
            s += "the" + rl.gen("x", 2) + inner.inline("a")
            return s.call(inner, "b")

        @rl.function
        async def outer_async(s):
            return await s.call(inner, "c")

        first = outer.run(backend=backend, seed=1)
        states = [
            first,
            outer.compile().run(backend=backend, seed=1),
            inner.run_from(first, "d", seed=1),
            asyncio.run(outer_async.compile().run_async(backend=backend, seed=1)),
        ]
        return [(state.text(), state.ret_value) for state in states]

    plain = outcomes(tips)
    assert plain[0] == plain[1]
    assert outcomes(tips.compile()) == plain


def test_a_batch_starts_in_the_order_of_its_prompts(backend, monkeypatch):
    started = []

    @rl.function
    def ask(s, question, document):
        s += f"{document} Q: {question}" + rl.gen("x", 3)
        started.append(document + question)

    def texts(program):
        started.clear()
        items = [[question, document] for question in "12" for document in "bac"]
        states = program.run_batch(items, backend=backend, seed=1, num_threads=1)
        return [state.text() for state in states]

    plain = texts(ask)
    assert started == ["b1", "a1", "c1", "b2", "a2", "c2"]
    assert texts(ask.compile()) == plain
    assert started == ["a1", "a2", "b1", "b2", "c1", "c2"]
    monkeypatch.setattr("radixlm.bulk.batch.BATCH_WINDOW", 4)
    assert texts(ask.compile()) == plain
    assert started == ["a1", "b1", "b2", "c1", "a2", "c2"]


@pytest.mark.parametrize("api", ["own", "openai"])
def test_tools_run_once_in_a_compiled_program(agent_server, api):
    calls = []

    def weather():
        """Looks outside."""
        calls.append("weather")
        return "rain"

    @rl.function
    def agent(s, question):
        s += rl.user(question) + rl.assistant(rl.gen("first", 2))
        s += rl.user("Look.") + rl.use_tools("answer", [weather], tool_choice="required")
        s += rl.user(f"Why {s['answer']}?") + rl.gen("last", tools=[])

    if api == "own":
        backend = rl.RuntimeEndpoint(agent_server.url, KEY)
    else:
        backend = rl.OpenAI("m", base_url=f"{agent_server.url}/v1", api_key=KEY)
    compiled = agent.compile()
    assert "use_tools(answer)" in str(compiled)
    with backend:
        states = [each.run("Weather?", backend=backend, seed=1) for each in (agent, compiled)]
    plain, same = ([message["content"] for message in state.messages()] for state in states)
    assert same == plain
    assert "rain" in same
    assert calls == ["weather"] * 2
