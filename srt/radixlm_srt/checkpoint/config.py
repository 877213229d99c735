"""Reads a model's config.json."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from ..common.errors import StartupError
from .hub import read_json

Config = dict[str, Any]

# The entries of `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"

# Early versions of these tools wrote `quantization_config` only to a file of their own.
OWN_FILES = {"gptq": "quantize_config.json", "modelopt": "hf_quant_config.json"}


def read_config(folder: Path) -> Config:
    """The file's object, with `quantization_config` found wherever older tools put it."""
    path = folder / "config.json"
    if not path.is_file():
        raise StartupError(f"{folder} has no config.json. Give a model in Hugging Face's format.")
    config = read_json(path)
    # compressed-tensors first wrote it under another name.
    config.setdefault("quantization_config", config.get("compression_config"))
    for method, file in OWN_FILES.items():
        if config["quantization_config"]:
            break
        if settings := read_json(folder / file):
            config["quantization_config"] = {"quant_method": method} | settings
    return config


@contextmanager
def blaming_config(folder: Path) -> Iterator[None]:
    """Report a missing or mistyped setting as a fault of the folder's config.json."""
    path = folder / "config.json"
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Repair it or download it again.") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        message = f"{path} holds a value of the wrong kind ({error}). Repair it."
        raise StartupError(message) from error


def refuse(what: str, remedy: str = "Use another model.") -> NoReturn:
    """Refuse a model that would be computed wrongly. ``what`` follows the words "The model"."""
    raise StartupError(f"The model {what}, which radixlm does not support. {remedy}")
