"""The private names of Ray's that radixlm uses are there, and Ray uses them. Ray never starts."""

import asyncio
import inspect
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

from radixlm_srt.replicas import loopback, ray_internals

pytest.importorskip("ray.serve")

ROOT = Path(__file__).parents[3]


def test_the_installed_ray_is_the_one_that_is_pinned():
    major, minor = map(int, version("ray").split(".")[:2])
    pin = f'"ray[serve]>={major}.{minor},<{major}.{minor + 1}"'
    assert pin in (ROOT / "pyproject.toml").read_text()


def test_no_other_module_imports_a_private_one():
    sources = (ROOT / "srt/radixlm_srt/replicas").glob("*.py")
    users = [path.name for path in sources if "._private" in path.read_text()]
    assert users == ["ray_internals.py"]


def test_ray_reads_the_variables_that_are_set_for_it():
    from ray._common.usage.usage_constants import USAGE_STATS_ENABLED_ENV_VAR
    from ray._private.ray_constants import ENABLE_RAY_CLUSTERS_ENV_VAR

    assert set(loopback.ENVIRONMENT) == {USAGE_STATS_ENABLED_ENV_VAR, ENABLE_RAY_CLUSTERS_ENV_VAR}


def test_the_dashboards_process_is_started_by_the_function_that_is_replaced():
    from ray._private import node, services

    # It is looked up in its module at each call, so a replacement there takes effect.
    assert "ray._private.services.start_api_server(" in inspect.getsource(node.Node)
    original = services.start_api_server
    assert '"dashboard.py"' in inspect.getsource(original)
    with ray_internals.without_api_server():
        assert services.start_api_server is not original
        assert services.start_api_server() == (None, None)
    assert services.start_api_server is original


def test_ray_is_not_started_if_that_function_is_renamed(monkeypatch):
    monkeypatch.delattr("ray._private.services.start_api_server")
    with pytest.raises(AttributeError), ray_internals.without_api_server():
        pytest.fail("Ray would have been started here")


def test_a_replicas_port_is_opened_by_the_function_that_is_replaced(monkeypatch):
    from ray.serve._private import replica

    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    ray_internals.bind_replica_port_to("127.0.0.1")
    assert replica.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"


def test_a_broadcast_gives_each_replicas_result_apart():
    from ray.serve.handle import DeploymentBroadcastResponse
    from ray.serve.request_router import ReplicaResult

    assert inspect.iscoroutinefunction(ReplicaResult.get_async)

    async def send_to_all():
        silent = SimpleNamespace(get_async=asyncio.Event().wait)
        answering = SimpleNamespace(get_async=lambda: asyncio.sleep(0, "answer"))
        return [silent, answering]

    async def run():
        broadcast = DeploymentBroadcastResponse(send_to_all(), loop=None)
        silent, answering = await ray_internals.separate_results(broadcast)
        silent.close()
        return await answering

    assert asyncio.run(run()) == "answer"
