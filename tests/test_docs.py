"""The samples in the docs run, and the docs name what there is.

A page's Python blocks run in order, in one namespace. A block must print the `text` block that
follows it, and the comment on each of its `print` lines.
"""

import ast
import re
import runpy
import shlex
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

import radixlm
import radixlm_srt
from radixlm_srt.commands import cli
from radixlm_srt.commands.flags import make_parser
from radixlm_srt.common.config import EngineConfig
from seeing import picture
from serving import KEY
from tiny import make_scripted_model, reference_model

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
TEXT = "\n".join(PAGES.values())
SAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.S)
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCS_URL = "http://127.0.0.1:8000"
FRAMEWORKS = ["agents", "pydantic_ai", "langchain", "litellm"]  # too large to be dev dependencies
PAGES_APART = ["clients.md", "images.md", "training.md"]  # Each has a test of its own.


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """Undoes what a sample leaves behind: its files, and its default backend."""
    monkeypatch.chdir(tmp_path)
    yield
    radixlm.set_default_backend(None)


@pytest.fixture
def on_real_engine(real_engine, sandbox, monkeypatch):
    """Each engine that a sample starts is the suite's own. Its options are still checked."""
    frontend = real_engine._frontend
    monkeypatch.setattr("radixlm_srt.frontend.engine.Frontend", lambda config: frontend)
    monkeypatch.setattr(radixlm_srt.Engine, "close", lambda engine: None)


@pytest.fixture
def on_scripted_server(agent_server, sandbox, monkeypatch):
    """A sample's programs go to a scripted model. Gives the URL for its other clients."""
    endpoint = radixlm.RuntimeEndpoint
    monkeypatch.setattr(radixlm, "Engine", lambda model: endpoint(agent_server.url, KEY))
    return agent_server.url


def run_samples(samples, capsys, **given):
    """``given`` has the names that a page leaves to its reader."""
    namespace = {"__name__": "sample", **given}
    for code, output in samples:
        file = Path("sample.py").absolute()
        file.write_text(code)  # A compiled program quotes its source.
        exec(compile(code, file, "exec"), namespace)
        printed = capsys.readouterr().out
        if output:
            assert printed == output
        for comment in re.findall(r"^ *print\(.*\)  # (.*)", code, re.M):
            assert comment in printed


@pytest.mark.parametrize(
    "page",
    sorted(path for path in PAGES if SAMPLE.search(PAGES[path]) and path.name not in PAGES_APART),
    ids=lambda path: path.name,
)
def test_a_pages_samples(page, request, capsys):
    text = PAGES[page]
    if f'Engine("{SMALL_MODEL}"' in text:
        request.getfixturevalue("on_real_engine")
    else:
        url = request.getfixturevalue("on_scripted_server")
        text = text.replace(DOCS_URL, url).replace('"unused"', repr(KEY))
    run_samples(SAMPLE.findall(text), capsys)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_recipe(framework, request, monkeypatch, capsys):
    shared, *recipes = SAMPLE.findall(PAGES[ROOT / "docs/clients.md"])
    assert len(recipes) == len(FRAMEWORKS)
    if find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    url = request.getfixturevalue("on_scripted_server")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    run_samples([shared, recipes[FRAMEWORKS.index(framework)]], capsys)


def test_the_training_samples(on_scripted_server, tmp_path, capsys):
    """The loop has an engine of its own, since it changes the weights."""
    folder = make_scripted_model(tmp_path, "A")
    trained_on = []
    with radixlm.RuntimeEndpoint(on_scripted_server, KEY) as backend:
        radixlm.set_default_backend(backend)
        run_samples(
            SAMPLE.findall(PAGES[ROOT / "docs/training.md"]),
            capsys,
            rl=radixlm,
            Engine=partial(radixlm_srt.Engine, device="cpu", kv_tokens=1024, quiet=True),
            SamplingParams=radixlm_srt.SamplingParams,
            folder=folder,
            model=reference_model(folder),
            prompts=["Hi"],
            steps=2,
            train=lambda model, outputs: trained_on.append(outputs[0].weight_version),
        )
    assert trained_on == ["0", "1"]


def test_the_images_sample(seeing_engine, sandbox, monkeypatch, capsys):
    backend = radixlm.Engine(seeing_engine)
    monkeypatch.setattr(radixlm, "Engine", lambda model: backend)
    picture(seed=0).save("photo.jpg")
    run_samples(SAMPLE.findall(PAGES[ROOT / "docs/images.md"]), capsys)


def test_every_block_names_its_language():
    """Otherwise a Python block could go without being run."""
    for page, text in PAGES.items():
        openings = re.findall(r"^ *```(.*)", text, re.M)[::2]
        assert all(openings), page.name


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("agent.py", "It returned 31"),
        ("branch_solve_merge.py", "out of 5."),
        ("chat.py", "The capital of Japan is Tokyo."),
        ("classify.py", "boring. negative"),
        ("extract.py", "Order(customer_name='Ada', product='kettle', quantity=3)"),
        ("extract_csv.py", "Ada,kettle,3,"),
        ("saved_chat.py", "Turn 1: The capital of France is Paris."),
        ("tool_agent.py", "tool: It is 19 degrees in Rome."),
        ("tree_of_thought.py", "Step 2 ("),
    ],
)
def test_an_example(name, printed, on_real_engine, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert printed in capsys.readouterr().out


def strings_in(tree):
    """The strings of a module, with an ellipsis for each field of an f-string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None  # A docstring is no message.
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_the_messages_in_troubleshooting_are_in_the_source():
    errors = PAGES[ROOT / "docs/troubleshooting.md"].partition("## No error")[0]
    first_cells = re.findall(r"^\| (`.*?`) \|", errors, re.M)
    quoted = re.findall(r"`(.*?)`", "".join(first_cells))
    assert len(quoted) > 30

    files = [*ROOT.glob("lang/**/*.py"), *ROOT.glob("srt/**/*.py")]
    source = "\n".join(text for file in files for text in strings_in(ast.parse(file.read_text())))
    assert [message for message in quoted if message not in source] == []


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


def test_the_servers_samples(agent_server):
    page = PAGES[ROOT / "docs/server.md"]
    (chat_path, chat), (path, body) = re.findall(r"curl 127.0.0.1:8000(\S+) -d '(.*)'", page)
    reply = agent_server.http.post(chat_path, content=chat).json()
    assert reply["choices"][0]["message"]["content"]
    assert agent_server.http.post(path, content=body).json()["text"]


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
