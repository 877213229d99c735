"""Has transformers load a model, and says what is wrong if it cannot."""

import pickle
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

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
    files: Sequence[str] = (),
    pickled: bool = False,
) -> TransformersModel:
    """With ``files``, their weights take the place of the folder's.

    ``pickled`` says that the folder's own are in torch's format, and not in safetensors.
    """
    hooks.register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = _load(folder, config, dtype, device, files, pickled)
    except (StartupError, torch.OutOfMemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise StartupError(f"A file of weights in {folder} {NOT_ONLY_TENSORS}") from error
    except Exception as error:  # Its loader lets many kinds through.
        cause = f"{type(error).__name__}: {error}"
        raise StartupError(f"transformers could not load the model ({cause})") from error
    try:
        _copy_to(model, device)
        return TransformersModel(spec, kernels, model.eval().requires_grad_(False))
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        refuse(f"fails outside transformers' own cache ({spec.family}: {cause})")


def _copy_to(model: Any, device: torch.device) -> None:
    """transformers leaves a CPU's weights mapped, so writing over their file would change them."""
    model.to(device)
    if device.type == "cpu":
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()


def _load(
    folder: str,
    config: EngineConfig,
    dtype: torch.dtype,
    device: torch.device,
    files: Sequence[str],
    pickled: bool,
) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    trust = config.trust_remote_code
    options = {"dtype": dtype, "trust_remote_code": trust, "attn_implementation": "eager"}
    if files or config.random_weights:
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        with torch.device("meta") if files else device:
            model = auto.from_config(settings, **options)
        return load_files(model, files, dtype) if files else model
    model, report = auto.from_pretrained(
        folder, use_safetensors=not pickled, weights_only=True, output_loading_info=True, **options
    )
    _check_report(report)
    return model


def load_files(like: Any, files: Sequence[str], dtype: torch.dtype) -> Any:
    """A model of the same class and settings as ``like``, on the CPU, from safetensors alone."""
    tensors = {name: tensor for path in files for name, tensor in load_file(path).items()}
    model, report = type(like).from_pretrained(
        None,
        config=deepcopy(like.config),
        state_dict=tensors,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # Its own error would not name the tensor.
    )
    _check_report(report)
    return model


def _check_report(report: dict[str, Any]) -> None:
    """transformers would make up a missing tensor, and pass over one that is left."""
    _refuse_any(report["missing_keys"], fault="The checkpoint lacks")
    _refuse_any(report["unexpected_keys"], fault="The model does not use")
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    _refuse_any(misshapen, fault="The model has another shape for")


def _refuse_any(tensors: list[str], fault: str) -> None:
    names = sorted(name for name in tensors if not name.endswith(STORED_MASKS))
    if names:
        raise StartupError(
            f"{fault} the tensor {names[0]}. Check config.json, or download it again."
        )
