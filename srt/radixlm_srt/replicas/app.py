"""The Ray Serve application. A Serve config file names `build`."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray import serve

from ..common.config import EngineConfig
from ..common.errors import StartupError
from ..server.config import ServerConfig
from .front import Front
from .loopback import keep_replica_on_loopback
from .replica import EngineReplica
from .router import PrefixRouter

MOST_OPEN = 2**16  # Ray holds nothing back: an engine has its own queue, and answers 429 past it.
QUIET = {"enable_access_log": False, "log_level": "WARNING"}
SERVER_ARGUMENTS = ("api_key", "served_model_name", "allow_origin", "max_queue", "drain_seconds", "profile_dir")


def build(arguments: dict[str, Any]) -> serve.Application:
    """The arguments are ``replicas``, the engine's options, and those of the server's that are not Ray's to set."""
    known = ["replicas", *(field.name for field in fields(EngineConfig)), *SERVER_ARGUMENTS]
    if unknown := set(arguments) - set(known):
        raise StartupError(f"There is no argument {unknown.pop()!r}. The arguments are {', '.join(known)}.")
    given = {"api_key": os.environ.get("RADIXLM_API_KEY")} | arguments
    try:
        engine_config, config = (
            msgspec.convert(given, kind, strict=False, dec_hook=lambda _, value: Path(value))
            for kind in (EngineConfig, ServerConfig)
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"In the application's arguments: {error}") from None
    assert isinstance(engine_config, EngineConfig) and isinstance(config, ServerConfig)
    if config.api_key is None:
        logging.getLogger("radixlm").warning("There is no api_key, and no RADIXLM_API_KEY on the cluster.")
    front: Any = serve.deployment(
        serve.ingress()(Ingress),
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=MOST_OPEN,
        graceful_shutdown_timeout_s=config.drain_seconds,
        logging_config=QUIET,
    )
    application: serve.Application = front.bind(engines(engine_config, config), config)
    return application


def engines(engine_config: EngineConfig, config: ServerConfig, cpus: int | None = None) -> serve.Application:
    device, ranks = engine_config.device, engine_config.tp
    if ":" in device:
        raise StartupError(f"Ray gives each replica its GPUs, so the device cannot be {device}. Use cuda.")
    on_gpu = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
    deployment: Any = serve.deployment(
        EngineReplica,
        name="Engine",
        num_replicas=config.replicas or 1,
        ray_actor_options={"num_cpus": cpus or ranks, "num_gpus": ranks * on_gpu},
        request_router_config={"request_router_class": PrefixRouter},
        max_ongoing_requests=MOST_OPEN,
        health_check_period_s=1,
        health_check_timeout_s=5,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=config.drain_seconds,
        max_constructor_retry_count=1,  # at the first start, where the cause is nearly always the settings
        logging_config=QUIET,
    )
    application: serve.Application = deployment.bind(engine_config, config)
    return application


class Ingress:
    def __init__(self, handle: Any, config: ServerConfig) -> None:
        keep_replica_on_loopback()
        self._front = Front(handle, config)

    def __serve_build_asgi_app__(self) -> Any:
        return self._front.app
