"""Starts the replicas of `radixlm serve --replicas`. Ray runs them, and this process is the front.

Ray, and each module that needs it, is imported inside the functions. It may not be installed, and
`start_ray` must set its environment first.
"""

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
    from ray.serve import Application

    from .front import Front

# A command's application is named by this, and then Ray's id for the command.
APPLICATION_PREFIX = "radixlm-job-"
OWNERS_NAMESPACE = "radixlm"
POLL_SECONDS = 0.2


@contextmanager
def running_replicas(engine_config: EngineConfig, config: ServerConfig) -> "Iterator[Front]":
    """Start the replicas, give their front once all of them serve, and end them afterwards."""
    _connect(config.ray_address, quiet=engine_config.quiet)

    import ray
    from ray import serve

    from .front import Front

    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        application = _build_application(engine_config, config)
        context = ray.get_runtime_context()
        name = APPLICATION_PREFIX + context.get_job_id()
        _start_serve()
        if config.ray_address:
            stack.enter_context(_owning(name))
        if not engine_config.quiet:
            count = config.replicas or 1
            message = f"Starting {count} replicas as {name}, on Ray at {context.gcs_address}"
            print(message, file=sys.stderr)
        target = serve.RunTarget(application, name=name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        _await_replicas(name)
        yield Front(handle, config)


def _connect(address: str | None, *, quiet: bool) -> None:
    """Join the cluster at an address or, without one, start a Ray on this machine."""
    if find_spec("ray") is None:
        raise StartupError("Replicas need Ray Serve. Install radixlm's `ray` extra.")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    options = {"logging_level": "WARNING", "log_to_driver": not quiet}
    if address:
        _join_cluster(address, options)
    else:
        start_ray(**options)
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray has set its own, which reports a crash.


def _join_cluster(address: str, options: dict[str, Any]) -> None:
    import ray

    if "://" in address or address == "local":
        raise StartupError(
            "--ray-address takes auto or the head's HOST:PORT, on one of the cluster's machines."
        )
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"There is no Ray cluster at {address}: {error}") from None


def _build_application(engine_config: EngineConfig, config: ServerConfig) -> "Application":
    """Make the Engine deployment from the command's settings."""
    import ray

    from .app import build_engines

    cpus = None
    if not config.ray_address:
        count = config.replicas or 1
        resources = ray.cluster_resources()
        engine_config = _share_devices(engine_config, count, gpus=int(resources.get("GPU", 0)))
        # Ray gives a replica a thread for each CPU that it reserves, and at least one. Where the
        # replicas outnumber the CPUs they reserve none, so that all of them have room.
        cpus = int(resources.get("CPU", 0)) // count
    engine_config, config = _with_whole_paths(engine_config, config)
    return build_engines(engine_config, config, cpus)


def _share_devices(config: EngineConfig, count: int, *, gpus: int) -> EngineConfig:
    """Divide this machine's memory among replicas on the CPU, or check that it has enough GPUs."""
    on_cpu = config.device == "cpu" or (config.device == "auto" and not gpus)
    if on_cpu:
        if config.memory_fraction:
            return config
        return replace(config, memory_fraction=CPU_MEMORY_FRACTION / count)
    needed = count * config.tp
    if gpus < needed:  # Ray would wait for more to join.
        raise StartupError(f"{count} replicas need {needed} GPUs, and this machine has {gpus}.")
    return config


def _with_whole_paths(
    engine_config: EngineConfig, config: ServerConfig
) -> tuple[EngineConfig, ServerConfig]:
    """Make the settings' paths absolute, since a replica has the cluster's working directory."""
    if not config.served_model_name:  # Clients still name the model as it was given.
        config = replace(config, served_model_name=engine_config.model)
    if config.profile_dir:
        config = replace(config, profile_dir=config.profile_dir.absolute())
    paths: dict[str, Any] = {}
    for name in ("model", "tokenizer", "chat_template"):
        value = getattr(engine_config, name)
        if value and os.path.exists(value):
            paths[name] = os.path.abspath(value)
    if engine_config.lora:
        paths["lora"] = {
            name: os.path.abspath(source) if os.path.exists(source) else source
            for name, source in engine_config.lora.items()
        }
    return replace(engine_config, **paths), config


def _start_serve() -> None:
    """Start Serve without its HTTP proxy, and have it log only warnings and errors."""
    from ray import serve

    from .app import QUIET

    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    serve.start(proxy_location="Disabled", logging_config=QUIET)


def _await_replicas(name: str) -> None:
    """Wait until every replica of an application serves, or raise at the first that cannot start.

    Ray's own wait would try such a replica again and again, once any other has started.
    """
    from ray import serve

    last_printed = ""
    while (status := serve.status().applications[name]).status != "RUNNING":
        report = "\n".join(deployment.message for deployment in status.deployments.values())
        causes = re.findall(r"StartupError: (.*)", report)
        if causes:
            raise StartupError(causes[-1])
        if status.status == "DEPLOY_FAILED" or "Traceback" in report:
            raise StartupError(f"A replica could not start: {report or status.message}")
        if report and report != last_printed:  # such as that there is no room
            print(report, file=sys.stderr)
            last_printed = report
        time.sleep(POLL_SECONDS)


@contextmanager
def _owning(name: str) -> Iterator[None]:
    """Mark an application on a cluster as this command's, and delete it afterwards.

    An application outlives a command that is killed. An actor does not, so an actor with the
    application's name shows that its command lives.
    """
    import ray

    class Owner:
        pass

    actor_class: Any = ray.remote(Owner)
    owner = actor_class.options(name=name, namespace=OWNERS_NAMESPACE, num_cpus=0).remote()
    _delete_orphans()
    try:
        yield
    finally:
        _delete_own_application(name)
        del owner  # The actor lives as long as this handle.


def _delete_orphans() -> None:
    """Delete the applications that killed commands have left."""
    import ray
    from ray import serve

    for name in serve.status().applications:
        if not name.startswith(APPLICATION_PREFIX):
            continue
        try:
            ray.get_actor(name, namespace=OWNERS_NAMESPACE)
        except ValueError:  # It has no owner.
            serve.delete(name)


def _delete_own_application(name: str) -> None:
    """Delete an application, and shut Serve down if nothing else uses it.

    Serve was started without an HTTP proxy. If it stayed, the next application would have none.
    """
    from ray import serve

    from .relay import RAY_ERRORS

    with suppress(*RAY_ERRORS):
        serve.delete(name)
        status = serve.status()
        if not status.applications and not status.proxies:
            serve.shutdown()
