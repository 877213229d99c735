"""`radixlm serve --replicas`: Ray runs the engines, and this process is their front."""

import logging
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..common.config import CPU_MEMORY_FRACTION, EngineConfig
from ..common.errors import StartupError
from ..server.config import ServerConfig
from .loopback import start_ray

if TYPE_CHECKING:
    from .front import Front

PREFIX = "radixlm-job-"  # of the applications that commands own, before Ray's id for the command


@contextmanager
def running_replicas(engine_config: EngineConfig, config: ServerConfig) -> "Iterator[Front]":
    if find_spec("ray") is None:
        raise StartupError("Replicas need Ray Serve. Install radixlm's `ray` extra.")
    count, cpus, on_sigterm = config.replicas or 1, None, signal.getsignal(signal.SIGTERM)
    logs = {"logging_level": "WARNING", "log_to_driver": not engine_config.quiet}
    if config.ray_address:
        _join_cluster(config.ray_address, logs)
    else:
        start_ray(count, **logs)
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own reports a crash.

    import ray
    from ray import serve

    from .app import QUIET, engines
    from .front import Front

    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if not config.ray_address:
            engine_config, cpus = _share_this_machine(engine_config, count, ray.cluster_resources())
        application, context = engines(*_with_whole_paths(engine_config, config), cpus), ray.get_runtime_context()
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
        serve.start(proxy_location="Disabled", logging_config=QUIET)
        name = PREFIX + context.get_job_id()
        if config.ray_address:
            stack.enter_context(_owning(name))
        if not engine_config.quiet:
            print(f"Starting {count} replicas as {name}, on Ray at {context.gcs_address}", file=sys.stderr)
        (handle,) = serve.run_many([serve.RunTarget(application, name, None)], wait_for_applications_running=False)
        _await_replicas(name)
        yield Front(handle, config)


def _await_replicas(name: str) -> None:
    """Ray would try a replica that cannot start again and again, once any other has started."""
    from ray import serve

    said = ""
    while (status := serve.status().applications[name]).status != "RUNNING":
        report = "\n".join(each.message for each in status.deployments.values())
        if causes := re.findall(r"StartupError: (.*)", report):
            raise StartupError(causes[-1])
        if status.status == "DEPLOY_FAILED" or "Traceback" in report:
            raise StartupError(f"A replica could not start: {report or status.message}")
        if report not in ("", said):  # Such as that there is no room.
            print(said := report, file=sys.stderr)
        time.sleep(0.2)


@contextmanager
def _owning(name: str) -> Iterator[None]:
    """An application outlives a command that is killed. An actor does not, so one of the same name shows who lives."""
    import ray
    from ray import serve

    from .relay import RAY_ERRORS

    kind: Any = ray.remote(type("Owner", (), {}))
    owner = kind.options(name=name, namespace="radixlm", num_cpus=0).remote()
    for other in serve.status().applications:
        try:
            if other.startswith(PREFIX):
                ray.get_actor(other, namespace="radixlm")
        except ValueError:
            serve.delete(other)
    try:
        yield
    finally:
        with suppress(*RAY_ERRORS):
            serve.delete(name)
            if not (status := serve.status()).applications and not status.proxies:
                serve.shutdown()  # Or the next application there would have no HTTP proxy.
        del owner


def _with_whole_paths(engine_config: EngineConfig, config: ServerConfig) -> tuple[EngineConfig, ServerConfig]:
    """A replica has the cluster's working directory."""
    given = {name: getattr(engine_config, name) for name in ("model", "tokenizer", "chat_template")}
    paths: Any = {name: os.path.abspath(path) for name, path in given.items() if path and os.path.exists(path)}
    model_name, folder = config.served_model_name or engine_config.model, config.profile_dir
    config = replace(config, served_model_name=model_name, profile_dir=folder and folder.absolute())
    return replace(engine_config, **paths), config


def _share_this_machine(config: EngineConfig, count: int, resources: dict[str, float]) -> tuple[EngineConfig, int]:
    """Each replica's settings and CPUs."""
    gpus, cpus = int(resources.get("GPU", 0)), max(int(resources["CPU"]) // count, 1)
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return replace(config, memory_fraction=config.memory_fraction or CPU_MEMORY_FRACTION / count), cpus
    if gpus < count * config.tp:  # Ray would wait for more to join.
        raise StartupError(f"{count} replicas need {count * config.tp} GPUs, and this machine has {gpus}.")
    return config, cpus


def _join_cluster(address: str, options: dict[str, Any]) -> None:
    import ray

    if "://" in address or address == "local":
        raise StartupError("--ray-address takes auto or the head's HOST:PORT, on one of the cluster's machines.")
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"There is no Ray cluster at {address}: {error}") from None
