import os
import signal
from importlib.util import find_spec

import msgspec
import pytest
import torch

import radixlm as rl
from radixlm_srt import Engine
from serving import KEY, serving
from tiny import REAL_MODEL, edit_json, make_model, make_scripted_model

if find_spec("triton") is None:  # It installs only on Linux.
    collect_ignore = ["kernels"]
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_engine(tiny_model):
    with Engine(tiny_model, device="cpu", kv_tokens=4096, quiet=True) as engine:
        yield engine


@pytest.fixture(scope="session")
def real_engine():
    with Engine(REAL_MODEL, device="cpu", dtype="float32", kv_tokens=4096, quiet=True) as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with serving(tiny_model, "--kv-tokens", 8192) as server:
        yield server


@pytest.fixture(scope="session")
def real_server():
    with serving(REAL_MODEL, "--dtype", "float32", "--kv-tokens", 4096) as server:
        yield server


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """Its model thinks, and then answers or, if it must, calls a tool. See agent_apis.py."""
    from agent_apis import SCRIPT, TEMPLATE  # The SDKs' types take seconds to import.

    folder = make_scripted_model(tmp_path_factory.mktemp("agent"), SCRIPT, TEMPLATE)
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1)
    with serving(folder, "--kv-tokens", 8192, "--context-length", 4096) as server:
        yield server


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    from seeing import make_seeing

    return make_seeing(tmp_path_factory.mktemp("seeing"), "idefics3")


@pytest.fixture(scope="session")
def seeing_engine(seeing_model):
    with Engine(seeing_model, device="cpu", kv_tokens=1024, quiet=True) as engine:
        yield engine


@pytest.fixture(scope="session")
def image_host():
    from seeing import hosting_images

    with hosting_images() as host:
        yield host


@pytest.fixture(scope="session")
def seeing_server(seeing_model, image_host):
    with serving(seeing_model, "--kv-tokens", 4096, "--image-hosts", image_host.name) as server:
        yield server


def program_backend(request, size):
    """A backend over the "tiny" or the "real" model, of the kind that ``request.param`` names."""
    if request.param == "server":
        server = request.getfixturevalue(f"{size}_server")
        return rl.RuntimeEndpoint(server.url, api_key=KEY)
    engine = request.getfixturevalue(f"{size}_engine")
    return rl.Engine(engine)


@pytest.fixture(scope="module", params=["engine", "server"])
def backend(request):
    with program_backend(request, "tiny") as backend:
        yield backend


@pytest.fixture(scope="module", params=["engine", "server"])
def real_backend(request):
    with program_backend(request, "real") as backend:
        yield backend


@pytest.fixture
def runtime_stats(request, backend):
    """A function that gives the counts of the runtime behind ``backend``."""
    if isinstance(backend, rl.RuntimeEndpoint):
        return request.getfixturevalue("tiny_server").stats
    core = request.getfixturevalue("tiny_engine")._frontend.core
    return lambda: msgspec.structs.asdict(core.stats)


@pytest.fixture
def keen(monkeypatch):
    """Speculation that guesses at every step, from a match of one token."""
    for name in ("FIRST_MATCH", "SHORTEST_MATCH", "LONGEST_MATCH"):
        monkeypatch.setattr(f"radixlm_srt.scheduler.speculation.{name}", 1)
    monkeypatch.setattr("radixlm_srt.scheduler.drafts.SEARCH_EVERY", 1)
