"""Compiled programs."""

import dataclasses
import json
import re
import textwrap

import pytest

import radixlm as rl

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


def test_what_was_fixed_cannot_be_given_again(backend):
    with pytest.raises(TypeError, match="count has been fixed"):
        tips.compile().run("tea", count=3, backend=backend)
    with pytest.raises(TypeError, match="topic was compiled as text"):
        tips.compile().run(None, backend=backend)


@dataclasses.dataclass
class Box:
    value: str


def test_a_stand_in_is_never_returned():
    with pytest.raises(rl.CompileError, match="The result of"):
        rl.function(lambda s, text: Box(text)).compile()


def swallow(s):
    try:
        return bool(s["x"])
    except Exception:
        return False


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
        lambda s: "7" in f"is {s['x']}",
        lambda s: f"{s['x']}".strip(),
        lambda s: f"{s['x']:>4}",
        lambda s: f"{[s['x']]}",
        lambda s: Box(s["x"]),
        lambda s: s.user(f"is {s['x']}".replace("7", "8")),
        lambda s: s.user(re.sub("7", "8", f"is {s['x']}")),
        lambda s: s.user(textwrap.dedent(f"  is {s['x']}")),
        lambda s: s.user(f"is {s['x']}"[:2000]),
        lambda s: s.text(),
        lambda s: s.value("x"),
        lambda s: s.get_meta_info("x"),
        lambda s: s.user(rl.select("y", [f"{s['x']}", "b"])),
        lambda s: s.user(rl.select("y", [s["x"], "b"])),
        lambda s: tips.run(s["x"]),
        swallow,
    ],
)
def test_a_use_of_a_generated_value_is_refused_by_line_and_still_runs(backend, use):
    @rl.function
    def program(s):
        s += "the:" + rl.gen("x", regex="7")
        s += s["x"]
        return use(s)

    with pytest.raises(rl.CompileError, match=r"test_compile\.py, line \d+") as caught:
        program.compile()
    line = int(re.search(r"line (\d+)", str(caught.value))[1])
    lines_into_function = 2 if use is swallow else 0
    assert line == use.__code__.co_firstlineno + lines_into_function
    assert program.run(backend=backend).error() is None
