import os
import signal

import pytest
import torch

from radixlm_srt import Engine
from serving import serving
from tiny import REAL_MODEL, make_model

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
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
