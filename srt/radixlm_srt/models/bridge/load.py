"""Has transformers load a model, and says what is wrong if it cannot."""

import pickle
from typing import Any

import torch
import transformers

from radixlm_kernels.choose import Kernels

from ...checkpoint.config import refuse
from ...common.config import EngineConfig
from ...common.errors import StartupError
from ..specs.model import ModelSpec
from ..weights.pickled import NOT_ONLY_TENSORS
from . import hooks
from .model import TransformersModel

STORED_MASKS = (".attn.bias", ".masked_bias")  # Old GPT checkpoints store their causal mask.


def load_with_transformers(
    spec: ModelSpec,
    folder: str,
    config: EngineConfig,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    pickled: bool = False,
) -> TransformersModel:
    """``pickled`` reads the weights in torch's format, in place of safetensors."""
    hooks.register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = _load(folder, config, dtype, device, pickled)
    except (StartupError, torch.OutOfMemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise StartupError(f"A file of weights in {folder} {NOT_ONLY_TENSORS}") from error
    except Exception as error:  # Its loader lets many kinds through.
        cause = f"{type(error).__name__}: {error}"
        raise StartupError(f"transformers could not load the model ({cause})") from error
    try:
        return TransformersModel(spec, kernels, model.to(device).eval().requires_grad_(False))
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        refuse(f"fails outside transformers' own cache ({spec.family}: {cause})")


def _load(
    folder: str, config: EngineConfig, dtype: torch.dtype, device: torch.device, pickled: bool
) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    trust = config.trust_remote_code
    options = {"dtype": dtype, "trust_remote_code": trust, "attn_implementation": "eager"}
    if config.random_weights:
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        with device:
            return auto.from_config(settings, **options)
    model, report = auto.from_pretrained(
        folder, use_safetensors=not pickled, weights_only=True, output_loading_info=True, **options
    )
    # transformers would make up a missing tensor, and pass over one that is left.
    _refuse_any(report["missing_keys"], fault="The checkpoint lacks")
    _refuse_any(report["unexpected_keys"], fault="The model does not use")
    return model


def _refuse_any(tensors: list[str], fault: str) -> None:
    names = sorted(name for name in tensors if not name.endswith(STORED_MASKS))
    if names:
        raise StartupError(
            f"{fault} the tensor {names[0]}. Check config.json, or download it again."
        )
