"""The Ray Serve application. A Serve config file names `build`."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import ray
from fastapi import FastAPI
from ray import serve

from ..common.config import EngineConfig
from ..common.errors import StartupError
from ..server.config import ServerConfig
from .front import Front
from .loopback import keep_replica_on_loopback
from .replica import EngineReplica
from .router import PrefixRouter

# So high that Ray holds no request back. An engine has its own queue, and answers 429 past it.
MOST_OPEN = 2**16
QUIET = {"enable_access_log": False, "log_level": "WARNING"}
# Those of the server's settings that are not Ray's to set.
SERVER_ARGUMENTS = (
    "api_key",
    "served_model_name",
    "allow_origin",
    "max_queue",
    "drain_seconds",
    "profile_dir",
)

Config = TypeVar("Config", EngineConfig, ServerConfig)

logger = logging.getLogger("radixlm")


def build(arguments: dict[str, Any]) -> serve.Application:
    """Make the application: a deployment named Front, before one named Engine.

    The arguments are ``replicas``, the engine's options, and `SERVER_ARGUMENTS`.
    """
    _refuse_unknown(arguments)
    given = {"api_key": os.environ.get("RADIXLM_API_KEY")} | arguments
    engine_config = _read_config(given, EngineConfig)
    config = _read_config(given, ServerConfig)
    if config.api_key is None:
        logger.warning("There is no api_key, and no RADIXLM_API_KEY on the cluster.")

    front: Any = serve.deployment(
        serve.ingress()(Ingress),
        name="Front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=MOST_OPEN,
        graceful_shutdown_timeout_s=config.drain_seconds,
        logging_config=QUIET,
    )
    application: serve.Application = front.bind(build_engines(engine_config, config), config)
    return application


def build_engines(
    engine_config: EngineConfig, config: ServerConfig, cpus: int | None = None
) -> serve.Application:
    """Make the Engine deployment. Each replica reserves ``cpus``, or else one for each rank."""
    ranks = engine_config.tp
    resources = {
        "num_cpus": ranks if cpus is None else cpus,
        "num_gpus": ranks if _runs_on_gpus(engine_config.device) else 0,
    }
    deployment: Any = serve.deployment(
        EngineReplica,
        name="Engine",
        num_replicas=config.replicas or 1,
        ray_actor_options=resources,
        request_router_config={"request_router_class": PrefixRouter},
        max_ongoing_requests=MOST_OPEN,
        health_check_period_s=1,
        health_check_timeout_s=5,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=config.drain_seconds,
        # This counts at the first start, where a failure's cause is nearly always the settings.
        max_constructor_retry_count=1,
        logging_config=QUIET,
    )
    application: serve.Application = deployment.bind(engine_config, config)
    return application


class Ingress:
    """The front as a deployment, behind Ray's HTTP proxy."""

    def __init__(self, handle: Any, config: ServerConfig) -> None:
        keep_replica_on_loopback()
        self._front = Front(handle, config)

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Give Serve the app. This is the hook that ``serve.ingress()`` documents."""
        return self._front.app


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    engine_options = [field.name for field in fields(EngineConfig)]
    known = ["replicas", *engine_options, *SERVER_ARGUMENTS]
    for name in arguments:
        if name not in known:
            listing = ", ".join(known)
            raise StartupError(f"There is no argument {name!r}. The arguments are {listing}.")


def _read_config(arguments: dict[str, Any], kind: type[Config]) -> Config:
    """Fill a config from those of the arguments that are its fields."""
    try:
        # A path is the only type of field that msgspec cannot read by itself.
        return msgspec.convert(arguments, kind, strict=False, dec_hook=lambda _, text: Path(text))
    except msgspec.ValidationError as error:
        raise StartupError(f"In the application's arguments: {error}") from None


def _runs_on_gpus(device: str) -> bool:
    if ":" in device:
        raise StartupError(
            f"Ray gives each replica its GPUs, so the device cannot be {device}. Use cuda."
        )
    if device == "auto":
        return "GPU" in ray.cluster_resources()
    return device == "cuda"
