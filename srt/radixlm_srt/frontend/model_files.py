"""Finds a model's files, and reads those that the frontend needs."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoint.defaults import ModelDefaults, read_defaults
from ..checkpoint.hub import SMALL_FILES, find_folder, find_weights
from ..checkpoint.peft import ADAPTER_CONFIG, base_model_of
from ..common.config import EngineConfig
from ..models.read import check_options, read_spec
from ..models.specs.model import ModelSpec
from ..text.chat_template import ChatTemplate, load_template
from ..text.tokenizer import Tokenizer
from .adapters import FirstAdapters, read_first_adapters


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """Where a model's files are, and what the small ones say."""

    folder: Path
    tokenizer_folder: Path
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
    given_folder = find_folder(config.model, config.quiet, [*small_files, ADAPTER_CONFIG])
    base = base_model_of(given_folder)  # if that holds only an adapter
    folder = find_folder(base, config.quiet, small_files) if base else given_folder
    model = read_spec(folder, config.trust_remote_code)
    check_options(model, config)
    adapters = read_first_adapters(config, model, model_is_adapter=base is not None)

    tokenizer_folder = given_folder if (given_folder / "tokenizer.json").is_file() else folder
    if config.tokenizer:
        tokenizer_folder = find_folder(config.tokenizer, config.quiet)
    tokenizer = Tokenizer(tokenizer_folder)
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

    name = base or config.model
    weights = [] if config.random_weights else find_weights(name, folder, config.quiet)
    return ModelFiles(
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        weights=weights,
        model=model,
        tokenizer=tokenizer,
        template=template,
        defaults=defaults,
        adapters=adapters,
    )
