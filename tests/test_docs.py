"""The samples in the docs run, and the docs name what there is."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import radixlm
import radixlm_srt
from radixlm_srt.commands import cli
from radixlm_srt.commands.flags import make_parser
from radixlm_srt.common.config import EngineConfig
from serving import KEY
from tiny import REAL_MODEL

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
TEXT = "\n".join(PAGES.values())


@pytest.mark.parametrize(
    ("path", "printed"),
    [
        ("README.md", "[' Paris', ' Tokyo']"),
        ("docs/bulk.md", "[' Paris', ' Tokyo']"),
        ("docs/engine.md", " Paris"),
        ("docs/language.md", "Paris Europe"),
        ("docs/structured-output.md", "City(name='Paris', continent='Europe')"),
        ("docs/tool-calls.md", "{'city': 'Oslo'}"),
        ("examples/agent.py", "It returned 31"),
        ("examples/branch_solve_merge.py", "out of 5."),
        ("examples/chat.py", "The capital of Japan is Tokyo."),
        ("examples/classify.py", "boring. negative"),
        ("examples/extract.py", "Order(customer_name='Ada', product='kettle', quantity=3)"),
        ("examples/extract_csv.py", "Ada,kettle,3,"),
        ("examples/saved_chat.py", "Turn 1: The capital of France is Paris."),
        ("examples/tool_agent.py", "tool: It is 19 degrees in Rome."),
        ("examples/tree_of_thought.py", "Step 2 ("),
    ],
)
def test_sample(path, printed, tmp_path):
    code = (ROOT / path).read_text()
    if path.endswith(".md"):
        code = "\n".join(re.findall(r"```python\n(.*?)```", code, re.S))
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_MODEL)
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert printed in result.stdout, result.stderr


def test_the_training_examples_reward_rises(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    runpy.run_path(str(ROOT / "examples/train.py"))
    printed = capsys.readouterr().out
    first, last = map(float, re.search(r"from (\S+) to (\S+)\.\n", printed).groups())
    assert first < 0.2
    assert last > 0.5


def test_the_commands_parse_and_every_flag_is_described(capsys):
    lines = "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.S)).replace("\\\n", " ")
    commands = re.findall(r"radixlm ((?:serve|chat|batch|bench) .*)", lines)
    assert len(commands) > 8
    for command in commands:
        make_parser().parse_args(shlex.split(command, comments=True))

    for command in ("serve", "chat", "batch", "bench"):
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
    flags = set(re.findall(r"--[a-z-]+[a-z]", capsys.readouterr().out))
    for flag in flags - {"--help"}:
        option = flag[2:].removeprefix("no-").replace("-", "_")
        assert flag in TEXT or (hasattr(EngineConfig, option) and f"`{option}`" in TEXT)


def test_the_servers_sample(real_server):
    path, body = re.search(r"curl 127.0.0.1:8000(\S+) -d '(.*)'", TEXT).groups()
    reply = real_server.http.post(path, content=body).json()
    assert reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("page", ["responses", "messages"])
def test_an_apis_sample(real_server, page, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[ROOT / f"docs/{page}.md"], re.S)
    code = code.replace("http://127.0.0.1:8000", real_server.url).replace("unused", KEY)
    # Greedy, so that the answer is always the same.
    exec(code.replace('model="default"', 'model="default", extra_body={"temperature": 0}'))
    assert "Tokyo" in capsys.readouterr().out


def test_the_public_names_are_those_listed():
    for module in (radixlm, radixlm_srt):
        rows = re.findall(rf"^\| `{module.__name__}`:(.*)", TEXT, re.M)
        assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(module.__all__)


def anchors(text):
    """The names by which a link can point at each of a page's headings."""
    titles = re.findall(r"^#+ (.*)", text, re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                assert anchor in anchors(PAGES.get(target, "")), (page.name, name, anchor)
