"""The `radixlm` command: turns the flags into settings, and runs a subcommand.

Each subcommand imports what it needs, so that the others start sooner.
"""

import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any, NoReturn, TypeVar, cast

from ..common.config import EngineConfig
from ..common.errors import EngineError, GenerationError, RequestError, StartupError
from ..common.params import SamplingParams
from ..frontend.engine import Engine
from ..frontend.frontend import Frontend
from .arguments import parse
from .bench.workloads import WORKLOADS, Workload, synthetic

# The exit codes. For a wrong flag, argparse exits with 2.
SUCCESS = 0
FAILURE = 1
INTERRUPTED = 130

Settings = TypeVar("Settings")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = parse(arguments)
    _set_up_logging(args)
    subcommands = {"serve": _serve, "chat": _chat, "batch": _batch, "bench": _bench}
    try:
        return subcommands[args.command](args)
    except (EngineError, GenerationError, RequestError, OSError) as error:
        print(f"radixlm: {error}", file=sys.stderr)
        return FAILURE
    except KeyboardInterrupt:
        return INTERRUPTED


def _set_up_logging(args: Namespace) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    level = args.log_level or ("warning" if args.quiet else "info")
    logging.getLogger("radixlm").setLevel(level.upper())
    logging.getLogger("radixlm.access").setLevel(logging.INFO)  # Its own flag turns it on.


def _serve(args: Namespace) -> int:
    from ..server.config import ServerConfig
    from .serve import serve

    serve(_settings(EngineConfig, args), _settings(ServerConfig, args))
    return SUCCESS


def _chat(args: Namespace) -> int:
    from .chat import chat

    config = _settings(EngineConfig, args)
    if len(args.lora or ()) > 1:
        _refuse(args, "A chat is with one adapter, so --lora may be given only once")
    args.lora = next(iter(args.lora or ()), None)  # As a sampling parameter, it is the name.
    params = _settings(SamplingParams, args)
    with Engine(**asdict(config)) as engine:
        chat(engine, params, args.system)
    return SUCCESS


def _batch(args: Namespace) -> int:
    from .batch import run_batch

    config = _settings(EngineConfig, args)
    failed_lines = run_batch(config, args.input, args.output, args.served_model_name)
    return FAILURE if failed_lines else SUCCESS


def _bench(args: Namespace) -> int:
    config = _settings(EngineConfig, args)
    if _sizes_are_given(args) and args.workloads:
        _refuse(args, "--workloads sets the number and the lengths of the requests itself")
    succeeded = _bench_server(args, config) if args.url else _bench_engine(args, config)
    return SUCCESS if succeeded else FAILURE


def _bench_engine(args: Namespace, config: EngineConfig) -> bool:
    from .bench import offline
    from .bench.adapters import with_random_adapters

    if args.rate:
        _refuse(args, "--rate needs --url")
    if args.concurrency:
        _refuse(args, "--concurrency needs --url")
    if args.profile and not args.profile.parent.is_dir():
        _refuse(args, f"--profile: there is no folder {args.profile.parent}")

    own_workload = _random_workload(args) if _sizes_are_given(args) else None
    config = replace(config, background_compile=False)  # Time the kernels that will stay.
    with with_random_adapters(config, args.random_loras or 0) as config:
        frontend = Frontend(config)
    return offline.run(frontend, args.workloads, args.repeat, args.profile, own_workload)


def _bench_server(args: Namespace, config: EngineConfig) -> bool:
    from .bench import load

    if not args.url.startswith(("http://", "https://")):
        _refuse(args, "--url must begin with http:// or https://")
    if (
        args.profile
        or args.random_loras
        or config != EngineConfig(model=args.model, quiet=args.quiet)
    ):
        _refuse(args, "--url starts no engine, so --profile and the engine's flags cannot apply")

    if not args.workloads:
        workloads = {"random": _random_workload(args)}
    elif "json" in args.workloads:
        _refuse(args, "the json workload runs only without --url")
    else:
        workloads = {name: WORKLOADS[name] for name in args.workloads}
    return load.run(_settings(load.LoadConfig, args), workloads, seeds=range(args.repeat))


def _sizes_are_given(args: Namespace) -> bool:
    return any((args.requests, args.prompt_tokens, args.output_tokens))


def _random_workload(args: Namespace) -> Workload:
    return synthetic(**_given(args, ["requests", "prompt_tokens", "output_tokens"]))


def _settings(kind: type[Settings], args: Namespace) -> Settings:
    """Fill a dataclass from the flags named after its fields. What it refuses is a wrong flag."""
    names = [field.name for field in fields(cast(Any, kind))]
    try:
        return kind(**_given(args, names))
    except (RequestError, StartupError) as error:
        _refuse(args, str(error))


def _given(args: Namespace, names: list[str]) -> dict[str, Any]:
    """The flags among ``names`` that the subcommand has, and that have a value."""
    values = vars(args)
    return {name: values[name] for name in names if values.get(name) is not None}


def _refuse(args: Namespace, message: str) -> NoReturn:
    """Print the subcommand's usage and the message, and exit as for any wrong flag."""
    parser: ArgumentParser = args.parser
    parser.error(message)
