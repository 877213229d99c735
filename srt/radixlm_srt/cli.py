"""The `radixlm` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from .bench import offline
from .bench.workloads import WORKLOADS
from .config import DTYPES, EngineConfig
from .errors import EngineError, GenerationError, RequestError
from .runtime import Runtime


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
    parser = argparse.ArgumentParser(prog="radixlm", description="Serve, chat with or time a language model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, purpose: str) -> argparse.ArgumentParser:
        # An abbreviation would stop working when a later flag shares its start.
        subparser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        subparser.set_defaults(run=run)
        _add_engine_flags(subparser)
        return subparser

    bench = command("bench", _bench, "Time the reference workloads.")
    bench.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), help="default: all on a GPU, single on a CPU")
    bench.add_argument("--repeat", type=_positive, default=1, metavar="N", help="report the median of N runs")
    bench.add_argument(
        "--profile", type=Path, nargs="?", const=Path("trace.json"), metavar="FILE", help="write a torch.profiler trace"
    )
    return parser


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add = parser.add_argument_group("engine").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES)
    add("--kv-tokens", type=_positive, metavar="N", help="size of the KV pool (default: from free memory)")
    add("--context-length", type=_positive, metavar="N", help="most tokens in a request (default: the model's)")
    add("--memory-fraction", type=float, metavar="F", help="share of the spare memory for the pool (GPU 0.95, CPU 0.3)")
    add("--max-running", type=_positive, metavar="N", help="most requests in a batch (GPU 512, CPU 64)")
    add("--step-tokens", type=_positive, metavar="N", help="most tokens in a step (GPU 8192, CPU 1024)")
    add("--tokenizer", metavar="MODEL", help="take the tokenizer and chat template from another model")
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of the model's")
    add("--random-weights", action="store_true", help="for timing: only config.json and a tokenizer are read")
    add("--no-overlap", dest="overlap", action="store_false", help="wait for each step before planning the next")
    add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="share and keep no KV")
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="launch each decode kernel from Python")
    add("--quiet", action="store_true", help="print only warnings and errors")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _given(kind: Any, args: argparse.Namespace) -> Any:
    """A settings object from the flags of its fields' names."""
    return kind(**{f.name: value for f in fields(kind) if (value := getattr(args, f.name)) is not None})


def _bench(args: argparse.Namespace) -> None:
    offline.run(Runtime(_given(EngineConfig, args)), args.workloads, args.repeat, args.profile)
