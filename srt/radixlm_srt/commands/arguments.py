"""Reads a command line: with its `--config` file, and with advice on flags that are not ours."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .flags import REPEATABLE, make_parser
from .peers_flags import ADVICE

Commands = dict[str, ArgumentParser]  # by name


def parse(arguments: Sequence[str] | None = None) -> Namespace:
    """The flags of one subcommand. A wrong one ends the process, with the usage and the cause."""
    commands: Commands = {}
    parser = make_parser(commands)
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or words[0] not in commands:
        return parser.parse_args(words)  # It prints the help, the version or the error.

    name, *words = words
    command = commands[name]
    _refuse_unknown_flags(command, words)
    settings = _read_config(command, words) if name == "serve" else {}
    model_in_file = settings.pop("model", None)
    args = command.parse_args(_as_flags(command, settings, given=words) + words)
    if name == "serve":
        _settle_names(args, model_in_file)
    return args


def _flags_in(words: Sequence[str]) -> list[str]:
    """The flags among some words. A negative number is a value, and so is all after ``--``."""
    options = words[: words.index("--")] if "--" in words else words
    flags = [word.partition("=")[0] for word in options if word.startswith("-")]
    return [flag for flag in flags if flag.lstrip("-")[:1].isalpha() and " " not in flag]


def _is_known(command: ArgumentParser, flag: str) -> bool:
    return flag in command._option_string_actions


def _refuse_unknown_flags(command: ArgumentParser, words: Sequence[str]) -> None:
    """Name them all at once, each with ours, since a peer's command line has several."""
    flags = [flag for flag in _flags_in(words) if flag.startswith("--") or flag in ADVICE]
    problems = [_advice(command, flag) for flag in flags if not _is_known(command, flag)]
    if problems:
        command.error("unrecognized arguments:\n  " + "\n  ".join(problems))


def _advice(command: ArgumentParser, flag: str) -> str:
    spelled, _, _ = flag.replace("_", "-").partition(".")  # vLLM takes --a-config.field
    if spelled in ADVICE:
        return f"{flag}: {ADVICE[spelled]}"
    similar = get_close_matches(spelled, command._option_string_actions, n=1, cutoff=0.8)
    return f"{flag}: did you mean {similar[0]}?" if similar else flag


def _read_config(command: ArgumentParser, words: list[str]) -> dict[str, Any]:
    """The settings in the file that ``--config`` names, if there is one."""
    finder = ArgumentParser(prog=command.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    path = finder.parse_known_args(words)[0].config
    if path is None:
        return {}

    import yaml

    try:
        data = path.read_bytes()
        # Every value stays text, as on a command line: YAML would make 1.1 of the name 1.10.
        settings = yaml.load(data, Loader=yaml.BaseLoader) or {}
    except OSError as error:
        command.error(f"--config {path} cannot be opened: {error.strerror}")
    except yaml.YAMLError as error:
        command.error(f"--config {path} cannot be read as YAML: {error}")
    if not isinstance(settings, dict):
        command.error(f"--config {path} must hold lines such as `port: 8000`")

    # Of a key that is repeated, as a flag would be, loading has kept only the last.
    root = yaml.compose(data, Loader=yaml.BaseLoader)
    names = [_name(key.value) for key, _ in root.value] if root and settings else []
    for name in names:
        if names.count(name) > 1:
            command.error(f"{name} is in --config twice. Give it once, with a list if need be")
    return {_name(key): value for key, value in settings.items()}


def _name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def _as_flags(command: ArgumentParser, settings: dict[str, Any], given: list[str]) -> list[str]:
    """A file's settings as flags, less those that the command line gives itself."""
    unknown = [name for name in settings if name == "config" or not _flag_for(command, name)]
    if unknown:
        problems = [_advice(command, f"--{name}") for name in unknown]
        command.error("unrecognized settings in --config:\n  " + "\n  ".join(problems))

    flags = []
    for name, value in settings.items():
        flag = _flag_for(command, name)
        if flag in _flags_in(given) or value in ("null", "~"):
            continue
        if command._option_string_actions[flag].nargs == 0:
            # Both `overlap: false` and `no-overlap: true` give --no-overlap.
            if _is_true(command, name, value) == (flag == f"--{name}"):
                flags.append(flag)
            continue
        flags += [f"{flag}={each}" for each in _values(command, name, value)]
    return flags


def _values(command: ArgumentParser, name: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each for each in values):
        command.error(f"{name} in --config needs a value, written as on the command line")
    if len(values) > 1 and name not in REPEATABLE:
        command.error(f"{name} in --config takes one value, written as on the command line")
    return values


def _flag_for(command: ArgumentParser, name: str) -> str:
    """The flag that a setting stands for, or an empty string."""
    return next((flag for flag in (f"--{name}", f"--no-{name}") if _is_known(command, flag)), "")


def _is_true(command: ArgumentParser, name: str, value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        command.error(f"{name} in --config must be true or false, not {value!r}")
    return word in ("true", "yes", "on")


def _settle_names(args: Namespace, model_in_file: object) -> None:
    """Find the model, and tell the first of its served names from the others."""
    groups = args.served_model_name or []
    if args.model is None and model_in_file is None:
        # In `--served-model-name NAME MODEL`, the flag has taken both words.
        args.model = next((group.pop() for group in groups if len(group) > 1), None)
    args.model = args.model or model_in_file
    if not isinstance(args.model, str):
        args.parser.error("the following arguments are required: MODEL")
    names = [name for group in groups for name in group]
    args.served_model_name = names[0] if names else None
    args.other_model_names = tuple(names[1:])
