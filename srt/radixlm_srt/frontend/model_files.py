"""Finds a model's files, and reads those that the frontend needs."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from ..checkpoint.defaults import ModelDefaults, read_defaults
from ..checkpoint.hub import (
    SMALL_FILES,
    fetch_into,
    find_folder,
    find_weights,
    is_folder,
    read_json,
)
from ..common.config import EngineConfig
from ..common.errors import StartupError
from ..models.read import check_options, convert_tokenizer, read_spec
from ..models.specs.model import ModelSpec
from ..text.chat_template import ChatTemplate, load_template
from ..text.tokenizer import Tokenizer

# What a tokenizer may have in place of tokenizer.json: either set, with any added_tokens.json.
OLDER_TOKENIZERS = [["vocab.json", "merges.txt"], ["tokenizer.model"]]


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


def read_model_files(config: EngineConfig) -> ModelFiles:
    """Read the small files and then find the weights, downloading any that are missing.

    In that order, whatever can be refused is refused before the weights are downloaded.
    """
    small_files = list(SMALL_FILES)
    if config.trust_remote_code:
        small_files.append("*.py")
    folder = find_folder(config.model, config.quiet, small_files, config.revision)
    _check_revision_holds(config, folder)
    model = read_spec(folder, config.trust_remote_code)
    check_options(model, config)

    tokenizer_name = config.tokenizer or config.model
    tokenizer_folder = folder
    if tokenizer_name != config.model:
        tokenizer_folder = find_folder(tokenizer_name, config.quiet, revision=config.revision)
    converted_tokenizer = _convert_older_tokenizer(tokenizer_name, tokenizer_folder, config)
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

    weights = []
    if not config.random_weights:
        weights = find_weights(config.model, folder, config.quiet, allow_pickle=True)
    return ModelFiles(
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        converted_tokenizer=converted_tokenizer,
        weights=weights,
        model=model,
        tokenizer=tokenizer,
        template=template,
        defaults=defaults,
    )


def _check_revision_holds(config: EngineConfig, folder: Path) -> None:
    """Refuse a revision that would pin nothing, or less than all that is fetched."""
    if config.revision is None:
        return
    if is_folder(config.model) and is_folder(config.tokenizer or config.model):
        raise StartupError(
            f"revision chooses among a Hub repository's commits, and {config.model} is a folder. "
            "Leave it out."
        )
    if not config.trust_remote_code:
        return
    for file in ("config.json", "tokenizer_config.json"):
        # transformers would fetch "owner/name--module.Class" from that repository's main branch.
        if "--" in str(read_json(folder / file).get("auto_map")):
            raise StartupError(
                f"The auto_map in {file} takes code from another repository, which revision "
                "cannot pin. Leave out revision, or trust_remote_code."
            )


def _convert_older_tokenizer(name: str, folder: Path, config: EngineConfig) -> str | None:
    """The text of a tokenizer.json, if the folder lacks one and has what it can be made from."""
    if (folder / "tokenizer.json").is_file():
        return None
    fetch_into(folder, name, ["added_tokens.json", *chain(*OLDER_TOKENIZERS)], config.quiet)
    for files in OLDER_TOKENIZERS:
        if all((folder / file).is_file() for file in files):
            return convert_tokenizer(folder, config.trust_remote_code)
    return None
