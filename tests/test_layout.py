"""Imports point one way: from the language to the runtime to the kernels, and down the floors."""

import ast
import subprocess
import sys
from importlib.util import find_spec, resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RUNTIME = ROOT / "srt/radixlm_srt"

# The runtime's folders, from the top. Each imports only from those after it.
FLOORS = [
    "commands",
    "replicas",
    "server",
    "api",
    "frontend",
    "worker",
    "scheduler",
    "models",
    "grammar",
    "text",
    "checkpoint",
    "common",
]
WITH_TORCH = ["worker", "models"]
HEAVY = ["torch", "triton", "transformers", "radixlm_kernels"]


def module_name(path):
    _, *parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts)


def imports(path):
    """The full name of everything that a file imports, in its functions too."""
    package, _, _ = module_name(path).rpartition(".")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def importers(root, *packages):
    """The folders and files, at the top of a root's package, that import any of the packages."""
    prefixes = tuple(f"{package}." for package in packages)
    found = set()
    for path in (ROOT / root).rglob("*.py"):
        if any(f"{name}.".startswith(prefixes) for name in imports(path)):
            found.add(path.relative_to(ROOT / root).parts[1])
    return found


def assert_loads_none_of(modules, unwanted):
    code = f"import sys, {', '.join(modules)}; print(*set({unwanted}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_the_arrows_between_the_roots():
    assert importers("kernels", "radixlm", "radixlm_srt") == set()
    assert importers("srt", "radixlm") == set()
    assert importers("lang", "radixlm_srt") == {"bridge.py"}


def test_every_module_of_the_runtime_is_on_a_floor():
    folders = {path.parent.name for path in RUNTIME.glob("*/*.py")}
    assert folders == set(FLOORS)
    assert {path.name for path in RUNTIME.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("floor", FLOORS)
def test_no_floor_imports_from_one_above_it(floor):
    below = FLOORS[FLOORS.index(floor) + 1 :]
    assert importers("srt", f"radixlm_srt.{floor}") & set(below) == set()


def test_only_the_worker_and_the_models_import_torch():
    assert importers("srt", *HEAVY) == set(WITH_TORCH)
    assert importers("srt", "transformers") == {"models"}
    assert importers("lang", *HEAVY) == set()


def test_no_other_floor_loads_torch_by_way_of_them():
    floors = [floor for floor in FLOORS if floor not in WITH_TORCH]
    if not find_spec("ray"):
        floors.remove("replicas")
    paths = [path for floor in floors for path in (RUNTIME / floor).rglob("*.py")]
    modules = [module_name(path).removesuffix(".__init__") for path in paths]
    assert_loads_none_of(modules, HEAVY)


def test_the_wire_formats_know_nothing_of_http():
    assert "api" not in importers("srt", "fastapi", "starlette", "uvicorn")


def test_no_source_root_is_a_package():
    # A package named `kernels` would shadow the one that transformers imports.
    assert not list(ROOT.glob("*/__init__.py"))


def test_importing_the_language_loads_no_runtime():
    assert_loads_none_of(["radixlm"], [*HEAVY, "radixlm_srt"])


def test_a_backend_loads_the_runtime_before_threads_can_deadlock_over_it():
    names = [name for name in imports(ROOT / "lang/radixlm/bridge.py") if "radixlm_srt" in name]
    code = (
        "import pkgutil, sys, radixlm; radixlm.OpenAI('none', api_key='none');"
        f"loaded = set(sys.modules); list(map(pkgutil.resolve_name, {names}));"
        "print(*set(sys.modules) - loaded)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
