"""Reads a pytorch_model.bin through the methods of a safetensors file."""

import pickle
import zipfile

import torch
from torch import Tensor

from ...common.errors import StartupError

NOT_ONLY_TENSORS = (
    "is damaged, or holds objects other than tensors, which could run code and are never read. "
    "Download it again, or use weights in safetensors."
)


class PickledFile:
    """The tensors that `torch.save` wrote. Only tensors are built, so no code in the file runs."""

    def __init__(self, path: str) -> None:
        can_map = zipfile.is_zipfile(path)  # The format from before torch 1.6 is read whole.
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
        except pickle.UnpicklingError as error:  # Its message advises running the file's code.
            raise StartupError(f"{path} {NOT_ONLY_TENSORS}") from error
        except Exception as error:  # A file that is cut short raises many kinds.
            raise StartupError(f"{path} is damaged ({error}). Download it again.") from error
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise StartupError(f"{path} must hold only a model's tensors, by their names.")
        self._tensors: dict[str, Tensor] = tensors

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_tensor(self, name: str) -> Tensor:
        return self._tensors[name].detach()
