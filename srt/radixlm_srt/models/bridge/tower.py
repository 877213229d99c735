"""A model's vision tower, as transformers builds it, without the rest of its model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import safe_open
from torch import Tensor

from ...common.errors import StartupError
from ...common.image_files import read_picture
from ...common.images import PlacedImage, Sight, name_in_tower
from ..base import Pixels
from ..weights.checkpoint import check_finite
from ..weights.in_place import Visit
from .sights import SIGHTS

# The tensors that a patch has at once, at most: as wide as the hidden state, and as the MLP.
LIVE_STATES = 12
LIVE_UNITS = 3
TRIAL_SIDE = 2048  # pixels, which is enough for every family's largest pass
COMPUTED = ("position_ids", "inv_freq")  # buffers, which old checkpoints store


class Tower:
    """Has no weights until `load`."""

    def __init__(self, folder: str, dtype: torch.dtype) -> None:
        transformers.logging.set_verbosity_error()
        config = transformers.AutoConfig.from_pretrained(folder)
        self.sight = SIGHTS[config.model_type](config, folder)
        self._dtype = dtype
        self._device = torch.device("meta")
        auto: Any = transformers.AutoModel
        with self._device:
            self._model = auto.from_config(config, dtype=dtype)
        for name in dict(self._model.named_children()).keys() - self.sight.parts:
            delattr(self._model, name)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._model.state_dict().values())

    @property
    def working_bytes(self) -> int:
        """A bound on what one pass needs. Some of its temporaries are in float32."""
        vision = self.sight.config.vision_config
        patches = self.sight.most_patches
        per_patch = LIVE_STATES * vision.hidden_size + LIVE_UNITS * vision.intermediate_size
        if self.sight.masks_patches:
            per_patch += patches * vision.num_attention_heads  # A mask may cost it all its scores.
        return int(patches * per_patch * torch.float32.itemsize)

    def describe(self) -> Sight:
        sight = self.sight
        return Sight(sight.placeholder, sight.token, sight.processor.to_json_string(), sight.parts)

    @torch.no_grad()
    def load(self, files: Sequence[str], device: torch.device) -> None:
        """Read the weights from ``files``, or make them up if there are none."""
        self._device = device
        model = self._model.to_empty(device=device).eval().requires_grad_(False)
        if files:
            for parameter in model.parameters():
                parameter._is_hf_initialized = True  # so that no time goes on random values
        model.initialize_weights()  # This also computes the buffers that no checkpoint holds.
        if files:
            self._read(files)
        if device.type == "cuda":  # No request is then the first to load a kernel or lack memory.
            pixels, _ = self.sight.pixels(Image.new("RGB", (TRIAL_SIDE, TRIAL_SIDE)))
            self.encode(pixels)

    def load_again(self, files: Sequence[str], visit: Visit) -> None:
        """Visit each tensor that has a new twin in the files. A frozen tower may have none."""
        for name, own, stored in self._twins(files):
            new = stored.to(own.device, own.dtype)
            if isinstance(own, torch.nn.Parameter):  # A buffer may be a bound, and infinite.
                check_finite(name, new)
            visit(name, own, new)

    def pixels(self, image: PlacedImage) -> Pixels:
        """Decode and process an image, on the host. Any thread may call this."""
        pixels, tokens = self.sight.pixels(read_picture(image.file))
        if tokens != image.tokens:
            raise ValueError(f"its processor gave {tokens} tokens, and had said {image.tokens}")
        return {name: self._in_dtype(tensor) for name, tensor in pixels.items()}

    @torch.inference_mode()
    def encode(self, pixels: Pixels) -> Tensor:
        """An embedding for each of the image's positions."""
        embeddings = []
        for part in self.sight.passes(pixels):
            inputs = {name: self._in_dtype(each).to(self._device) for name, each in part.items()}
            embeddings += list(self._model.get_image_features(**inputs).pooler_output)
        width = self.sight.config.text_config.hidden_size
        return torch.cat([each.reshape(-1, width) for each in embeddings]).to(self._dtype)

    def _in_dtype(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    def _read(self, files: Sequence[str]) -> None:
        unread = set(self._tensors())
        for name, own, stored in self._twins(files):
            own.copy_(stored)
            unread.discard(name)
        if unread:
            raise StartupError(f"its checkpoint lacks the tensor {min(unread)}")

    def _twins(self, files: Sequence[str]) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each of the files' tensors that is the tower's: its name, our own, and the stored one."""
        own = self._tensors()
        for path in files:
            file: Any = safe_open(path, "pt")
            for stored_name in file.keys():  # noqa: SIM118
                name = name_in_tower(stored_name, self.sight.parts)
                if name is None or (name not in own and name.endswith(COMPUTED)):
                    continue
                if name not in own:
                    raise StartupError(f"its vision tower does not use the tensor {stored_name}")
                stored = file.get_tensor(stored_name)
                if stored.shape != own[name].shape or stored.itemsize == 1:
                    raise StartupError(f"its tensor {stored_name} is quantised or of another shape")
                yield name, own[name], stored

    def _tensors(self) -> dict[str, Tensor]:
        tensors = self._model.state_dict(keep_vars=True).items()
        return {name_in_tower(name, self.sight.parts) or name: tensor for name, tensor in tensors}
