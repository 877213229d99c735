"""Finds a model's files, and reads those that the frontend needs."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..checkpoint.defaults import ModelDefaults, read_defaults
from ..checkpoint.hub import (
    SMALL_FILES,
    fetch_into,
    find_folder,
    find_weights,
    is_folder,
    read_json,
)
from ..checkpoint.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_model_of
from ..common.config import EngineConfig
from ..common.errors import StartupError
from ..models.bridge.programs import convert_tokenizer
from ..models.read import check_options, read_spec
from ..models.specs.model import ModelSpec
from ..text.chat_template import ChatTemplate
from ..text.template_files import load_template
from ..text.tokenizer import Tokenizer
from .adapters import FirstAdapters, read_first_adapters

# What a tokenizer may have in place of tokenizer.json: either set, with any added_tokens.json.
OLDER_TOKENIZERS = [["vocab.json", "merges.txt"], ["tokenizer.model"]]


class Source(NamedTuple):
    """A folder or a repository as it was named, and where its files are."""

    name: str
    folder: Path


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """Where a model's files are, and what the small ones say."""

    folder: Path
    tokenizer_folder: Path
    converted_tokenizer: str | None  # the text of tokenizer.json, if that folder has none
    weights: list[Path]  # empty for random weights
    model: ModelSpec
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: ModelDefaults
    adapters: FirstAdapters


def read_model_files(config: EngineConfig) -> ModelFiles:
    """Read the small files and then find the weights, downloading any that are missing.

    In that order, whatever can be refused is refused before the weights are downloaded.
    """
    small_files = list(SMALL_FILES)
    if config.trust_remote_code:
        small_files.append("*.py")
    given = _find(config.model, config.revision, [*small_files, ADAPTER_CONFIG], config.quiet)
    base = _find_base(given, config, small_files)
    source = base or given
    folder = source.folder
    _check_revision_holds(config, source)
    model = read_spec(folder, config.trust_remote_code)
    check_options(model, config)
    adapters = read_first_adapters(config, model, own_folder=given.folder if base else None)

    # An adapter may bring a tokenizer of its own, and a template with it.
    of_tokenizer = given if (given.folder / "tokenizer.json").is_file() else source
    if config.tokenizer and config.tokenizer != config.model:
        of_tokenizer = _find(config.tokenizer, config.revision, SMALL_FILES, config.quiet)
    tokenizer_folder = of_tokenizer.folder
    converted_tokenizer = _convert_older_tokenizer(of_tokenizer, config)
    tokenizer = Tokenizer(tokenizer_folder, converted_tokenizer)
    template = load_template(
        tokenizer_folder,
        tokenizer,
        config.chat_template,
        config.trust_messages,
        config.reply_format,
    )
    defaults = read_defaults(folder, model.vocab, tokenizer.named_id("eos_token"))
    stops = map(tokenizer.backend.token_to_id, template.format.stops)
    stop_ids = {token for token in stops if token is not None and token < model.vocab}
    defaults = replace(defaults, eos_ids=defaults.eos_ids | stop_ids)

    weights = [] if config.random_weights else _find_weights(source, config.quiet)
    return ModelFiles(
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        converted_tokenizer=converted_tokenizer,
        weights=weights,
        model=model,
        tokenizer=tokenizer,
        template=template,
        defaults=defaults,
        adapters=adapters,
    )


def _find(name: str, revision: str | None, files: list[str], quiet: bool) -> Source:
    return Source(name, find_folder(name, quiet, files, revision))


def _find_base(given: Source, config: EngineConfig, files: list[str]) -> Source | None:
    """If the model is only an adapter, fetch the rest of that, and find what it was trained on."""
    name = base_model_of(given.folder)
    if name is None:
        return None
    fetch_into(given.folder, given.name, [ADAPTER_WEIGHTS], config.quiet)
    recorded = read_json(given.folder / ADAPTER_CONFIG).get("revision")  # the base's
    # Where the adapter is a folder, the option can only be meant for the base.
    revisions = (
        [config.revision, recorded] if is_folder(given.name) else [recorded, config.revision]
    )
    try:
        return _find(name, next(filter(None, revisions), None), files, config.quiet)
    except StartupError as error:
        raise StartupError(
            f"{given.name} holds only an adapter, and its base was not found. {error} "
            f"Or name both: radixlm serve BASE --lora NAME={given.name}"
        ) from error


def _find_weights(source: Source, quiet: bool) -> list[Path]:
    try:
        return find_weights(source.name, source.folder, quiet, allow_pickle=True)
    except StartupError as error:
        if not (source.folder / ADAPTER_CONFIG).is_file():
            raise
        # Some trainers save the base's config.json beside an adapter.
        raise StartupError(
            f"{error} If it is an adapter, name its base too: "
            f"radixlm serve BASE --lora NAME={source.name}"
        ) from error


def _check_revision_holds(config: EngineConfig, source: Source) -> None:
    """Refuse a revision that would pin nothing, or less than all that is fetched."""
    if config.revision is None:
        return
    if all(map(is_folder, [config.model, source.name, config.tokenizer or config.model])):
        raise StartupError(
            f"revision chooses among a Hub repository's commits, and {config.model} is a folder. "
            "Leave it out."
        )
    if not config.trust_remote_code:
        return
    for file in ("config.json", "tokenizer_config.json"):
        # transformers would fetch "owner/name--module.Class" from that repository's main branch.
        if "--" in str(read_json(source.folder / file).get("auto_map")):
            raise StartupError(
                f"The auto_map in {file} takes code from another repository, which revision "
                "cannot pin. Leave out revision, or trust_remote_code."
            )


def _convert_older_tokenizer(source: Source, config: EngineConfig) -> str | None:
    """The text of a tokenizer.json, if the folder lacks one and has what it can be made from."""
    name, folder = source
    if (folder / "tokenizer.json").is_file():
        return None
    fetch_into(folder, name, ["added_tokens.json", *chain(*OLDER_TOKENIZERS)], config.quiet)
    for files in OLDER_TOKENIZERS:
        if all((folder / file).is_file() for file in files):
            return convert_tokenizer(folder, config.trust_remote_code)
    return None
