"""The `radixlm` command. Each subcommand imports what it needs, so that the others start sooner."""

import argparse
import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from ..common.config import DTYPES, EngineConfig
from ..common.errors import EngineError, GenerationError, RequestError, StartupError
from ..common.params import SamplingParams
from ..frontend.engine import Engine
from ..frontend.frontend import Frontend
from .bench.workloads import WORKLOADS

LOAD_FLAGS = ("rate", "concurrency")
Settings = TypeVar("Settings")


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("radixlm").setLevel(logging.WARNING if args.quiet else logging.INFO)
    try:
        return int(args.run(args) or 0)
    except (EngineError, GenerationError, RequestError, OSError) as error:
        print(f"radixlm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="radixlm", description="Serve, run or time a language model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    name = {"metavar": "NAME", "help": "the model's name in requests and replies (default: MODEL)"}

    def command(name: str, run: Callable[[argparse.Namespace], object], purpose: str) -> Callable[..., object]:
        # An abbreviation would stop working when a later flag shares its start.
        subparser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        subparser.set_defaults(run=run, refuse=subparser.error)
        _add_engine_flags(subparser)
        return subparser.add_argument

    add = command("serve", _serve, "Serve OpenAI's and SGLang's HTTP APIs.")
    add("--host", help="default: 127.0.0.1")
    add("--port", type=int, help="default: 8000; 0 takes any free one")
    add("--api-key", default=os.environ.get("RADIXLM_API_KEY"), metavar="KEY", help="default: $RADIXLM_API_KEY")
    add("--served-model-name", **name)
    add("--allow-origin", action="append", metavar="ORIGIN", help="let pages from this origin call the server (CORS)")
    add("--max-queue", type=_count, metavar="N", help="requests beyond --max-running before 429s (default: 4096)")
    add("--max-restarts", type=_natural, metavar="N", help="of a failed core, within ten minutes (default: 3)")
    add("--drain-seconds", type=_count, metavar="N", help="how long SIGTERM waits for requests (default: 60)")
    add("--profile-dir", type=Path, metavar="FOLDER", help="enable /start_profile and /stop_profile")
    add("--replicas", type=_count, metavar="N", help="run N engines on Ray Serve, behind this one URL")
    add("--ray-address", metavar="ADDRESS", help="place them on this Ray cluster: auto, or HOST:PORT")

    add = command("chat", _chat, "Talk to a model in the terminal.")
    add("--system", metavar="TEXT", help="a system message")
    add("--temperature", type=float, metavar="T", help="default: the model's")
    add("--max-tokens", type=_count, metavar="N", help="most tokens in a reply")

    add = command("batch", _batch, "Run a file in OpenAI's batch format. Run it again to resume.")
    add("input", type=Path, metavar="INPUT")
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("--served-model-name", **name)

    add = command("bench", _bench, "Time the reference workloads, or load a server.")
    add("--workloads", nargs="+", choices=[*WORKLOADS, "json"], help="default: all but json on a GPU, single on a CPU")
    add("--repeat", type=_count, default=1, metavar="N", help="run each N times, on different ids")
    add("--profile", type=Path, metavar="FILE", help="write a torch.profiler trace")
    add("--url", help="load the OpenAI-compatible server there, which serves MODEL, and start no engine")
    add("--api-key", metavar="KEY", help="with --url: that server's key")
    add("--rate", type=_rate, metavar="R", help="with --url: requests a second (default: all at once)")
    add("--concurrency", type=_count, metavar="N", help="with --url: most requests open at once")
    add("--requests", type=_count, metavar="N", help="in place of --workloads: so many random prompts (default: 64)")
    add("--prompt-tokens", type=_count, metavar="N", help="their prompts' length (default: 256)")
    add("--output-tokens", type=_count, metavar="N", help="their outputs' length (default: 64)")
    return parser


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add = parser.add_argument_group("engine").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--tp", type=_count, metavar="N", help="split the model over N GPUs, or N processes on a CPU")
    add("--dtype", choices=DTYPES)
    add("--quantize", choices=["fp8"], help="round the layers' weights to 8 bits as they load")
    add("--kv-dtype", choices=["auto", "fp8"], help="fp8 keeps keys and values in 8 bits")
    add("--kv-tokens", type=_count, metavar="N", help="size of the KV pool (default: from free memory)")
    add("--context-length", type=_count, metavar="N", help="most tokens in a request (default: the model's)")
    add("--memory-fraction", type=float, metavar="F", help="share of the spare memory for the pool (GPU 0.95, CPU 0.3)")
    add("--max-running", type=_count, metavar="N", help="most requests in a batch (GPU in 16 bits 512, else 64)")
    add("--step-tokens", type=_count, metavar="N", help="most tokens in a step (GPU about 8192, CPU 1024)")
    add("--lease-seconds", type=float, metavar="S", help="how long an idle program keeps its cache (default: 300)")
    add("--speculate", type=int, metavar="K", help="guess up to K tokens a step from the request's own text; try 8")
    add("--tokenizer", metavar="MODEL", help="take the tokenizer and chat template from another model")
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of the model's")
    add("--trust-remote-code", action="store_true", help="run Python code from the model's repository")
    add("--random-weights", action="store_true", help="for timing: only config.json and a tokenizer are read")
    add("--no-overlap", dest="overlap", action="store_false", help="wait for each step before planning the next")
    add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="share and keep no KV")
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="launch each kernel from Python")
    add("--no-tree-attention", dest="tree_attention", action="store_false", help="read shared text for each request")
    add("--no-fused-linear", dest="fused_linear", action="store_false", help="leave every product to cuBLAS")
    add("--no-jump-forward", dest="jump_forward", action="store_false", help="spend a step on each dictated token")
    add("--quiet", action="store_true", help="print no progress and no status")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 up")
    return int(text)


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _settings(kind: type[Settings], args: argparse.Namespace) -> Settings:
    """From the flags that are named after the fields of a dataclass. A value that it refuses is a wrong flag."""
    given = {field.name: getattr(args, field.name, None) for field in fields(cast(Any, kind))}
    try:
        return kind(**{name: value for name, value in given.items() if value is not None})
    except (RequestError, StartupError) as error:
        refuse: Callable[[str], NoReturn] = args.refuse
        refuse(str(error))


def _serve(args: argparse.Namespace) -> None:
    from ..server.config import ServerConfig
    from .serve import serve

    serve(_settings(EngineConfig, args), _settings(ServerConfig, args))


def _chat(args: argparse.Namespace) -> None:
    from .chat import chat

    params = _settings(SamplingParams, args)
    with Engine(**asdict(_settings(EngineConfig, args))) as engine:
        chat(engine, params, args.system)


def _batch(args: argparse.Namespace) -> bool:
    from .batch import run_batch

    return run_batch(_settings(EngineConfig, args), args.input, args.output, args.served_model_name)


def _bench(args: argparse.Namespace) -> bool:
    from .bench import load, offline

    config = _settings(EngineConfig, args)
    synthetic = load.synthetic(args.requests or 64, args.prompt_tokens or 256, args.output_tokens or 64)
    if (sized := args.requests or args.prompt_tokens or args.output_tokens) and args.workloads:
        args.refuse("--workloads sets the number and the lengths of the requests itself")
    if not args.url:
        if flags := [name for name in LOAD_FLAGS if getattr(args, name)]:
            args.refuse(f"--{flags[0].replace('_', '-')} needs --url")
        if args.profile and not args.profile.parent.is_dir():
            args.refuse(f"--profile: there is no folder {args.profile.parent}")
        return not offline.run(Frontend(config), args.workloads, args.repeat, args.profile, synthetic if sized else None)
    if not args.url.startswith(("http://", "https://")):
        args.refuse("--url must begin with http:// or https://")
    if args.profile or config != EngineConfig(model=args.model, quiet=args.quiet):
        args.refuse("--url starts no engine, so --profile and the engine's flags cannot apply")
    if "json" in (args.workloads or ()):
        args.refuse("the json workload runs only without --url")
    named = {name: WORKLOADS[name] for name in args.workloads or ()} or {"random": synthetic}
    return not load.run(_settings(load.LoadConfig, args), named, range(args.repeat))
