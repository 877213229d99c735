"""What differs between the families that take images: a class for each.

transformers' image processors and towers do the work. Its whole processors are not used, since most
need torchvision for their videos. So the text around an image is written here.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image
from torch import Tensor

from radixlm_kernels.arrays import Ints

from ...checkpoint.config import SLIDING
from ...common.images import Layout
from ..base import Pixels


class FamilySight(ABC):
    """``config`` is transformers' own, and ``model`` its model without the head."""

    processor_name: ClassVar[tuple[str, str]]  # its family in transformers, and its class
    parts: ClassVar[tuple[str, ...]]  # the model's modules that an image passes through
    masks_patches: ClassVar[bool] = False  # whether the tower's attention is given a mask

    def __init__(self, config: Any, folder: str) -> None:
        self.config = config
        self.processor = self.processor_type().from_pretrained(folder)
        self.token: int = config.image_token_id
        self.placeholder = self.token
        self.stand_in = 0  # the token that the decoder looks up at an image's positions
        self.most_tokens = 0  # that one pass of the tower gives
        self.most_patches = 0  # that it takes
        self.read_settings()

    @classmethod
    def processor_type(cls) -> Any:
        """From its own module: transformers 5.17 exports some only if torchvision is installed."""
        family, name = cls.processor_name
        module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
        return getattr(module, name)

    @abstractmethod
    def read_settings(self) -> None:
        """Set the attributes above that differ."""

    @abstractmethod
    def lay_out(self, width: int, height: int) -> Layout:
        """Raises ValueError for a size that the processor does not take."""

    @abstractmethod
    def pixels(self, picture: Image) -> tuple[Pixels, int]:
        """The arguments of `get_image_features`, and how many tokens they will give."""

    def passes(self, pixels: Pixels) -> Iterator[Pixels]:
        """Cut them up, so that the tower's memory is bounded."""
        yield pixels

    def looks_both_ways(self, layer: int) -> bool:
        """Whether an image's positions see its later ones, in one of the decoder's layers."""
        return False

    def pair_axes(self) -> Ints:
        """Where positions have three axes: which one turns each pair of a head's numbers."""
        raise NotImplementedError

    def process(self, picture: Image, **options: Any) -> dict[str, Tensor]:
        # Unless it is told, the processor takes a height of 1 or 3 for the channels.
        channels_first = np.asarray(picture).transpose(2, 0, 1)
        options |= {"input_data_format": "channels_first", "do_convert_rgb": False}
        return dict(self.processor([channels_first], return_tensors="pt", **options))


class Idefics3Sight(FamilySight):
    """Cuts an image into tiles, and adds a small copy of the whole."""

    processor_name = ("idefics3", "Idefics3ImageProcessorPil")
    parts = ("vision_model", "connector")
    masks_patches = True

    def read_settings(self) -> None:
        side = self.processor.max_image_size["longest_edge"] // self.config.vision_config.patch_size
        self.most_patches = side**2
        self.most_tokens = side**2 // self.config.scale_factor**2

    def lay_out(self, width: int, height: int) -> Layout:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        around = "<fake_token_around_image>"
        tile = [self.token] * self.most_tokens
        text: list[int | str] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += [around, f"<row_{row}_col_{column}>", *tile]
            text.append("\n\n" if row == rows else "\n")
        text += [around, "<global-img>", *tile, around]
        return Layout(text, tokens=(rows * columns + 1) * self.most_tokens)

    def pixels(self, picture: Image) -> tuple[Pixels, int]:
        tiles = self.process(picture)["pixel_values"]  # They are all of one size: none is padded.
        return {"pixel_values": tiles}, tiles.shape[1] * self.most_tokens

    def passes(self, pixels: Pixels) -> Iterator[Pixels]:
        for tile in pixels["pixel_values"].split(1, dim=1):
            yield {"pixel_values": tile}


class SmolVlmSight(Idefics3Sight):
    processor_name = ("smolvlm", "SmolVLMImageProcessorPil")


class Gemma3Sight(FamilySight):
    """Squeezes every image into one square."""

    processor_name = ("gemma3", "Gemma3ImageProcessorPil")
    parts = ("vision_tower", "multi_modal_projector")

    def read_settings(self) -> None:
        vision = self.config.vision_config
        self.placeholder = self.config.boi_token_id
        self.most_patches = (vision.image_size // vision.patch_size) ** 2
        self.most_tokens = self.config.mm_tokens_per_image

    def lay_out(self, width: int, height: int) -> Layout:
        own = [self.token] * self.most_tokens
        text = ["\n\n", self.config.boi_token_id, *own, self.config.eoi_token_id, "\n\n"]
        return Layout(text, self.most_tokens, both_ways=True)

    def pixels(self, picture: Image) -> tuple[Pixels, int]:
        square = self.process(picture, do_pan_and_scan=False)["pixel_values"]
        return {"pixel_values": square}, self.most_tokens

    def looks_both_ways(self, layer: int) -> bool:
        return True


class Gemma4Sight(FamilySight):
    """Scales an image to a budget of patches. Only the larger models' windows look both ways."""

    processor_name = ("gemma4", "Gemma4ImageProcessorPil")
    parts = ("vision_tower", "embed_vision")
    masks_patches = True

    def read_settings(self) -> None:
        self.stand_in = self.config.text_config.pad_token_id or 0
        self.most_tokens = self.processor.max_soft_tokens
        self.most_patches = self.most_tokens * self.processor.pooling_kernel_size**2
        self._both_ways: bool = self.config.text_config.use_bidirectional_attention == "vision"

    def lay_out(self, width: int, height: int) -> Layout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        patch = self.processor.patch_size
        pooled = self.processor.pooling_kernel_size
        size = get_aspect_ratio_preserving_size(height, width, patch, self.most_patches, pooled)
        tokens = size[0] * size[1] // (patch * pooled) ** 2
        text = [self.config.boi_token_id, *[self.token] * tokens, self.config.eoi_token_id]
        return Layout(text, tokens, both_ways=self._both_ways)

    def pixels(self, picture: Image) -> tuple[Pixels, int]:
        processed = self.process(picture)
        (tokens,) = processed.pop("num_soft_tokens_per_image")
        return processed, int(tokens)

    def looks_both_ways(self, layer: int) -> bool:
        return self._both_ways and self.config.text_config.layer_types[layer] == SLIDING


class Qwen35Sight(FamilySight):
    """Keeps an image's size and shape, and gives its positions a row and a column."""

    processor_name = ("qwen2_vl", "Qwen2VLImageProcessorPil")
    parts = ("visual",)
    MOST_TOKENS = 4096  # Checkpoints allow four times that, for which gigabytes would lie idle.
    DEFAULT_SECTIONS = (11, 11, 10)

    def read_settings(self) -> None:
        processor = self.processor
        self._side = processor.patch_size * processor.merge_size  # of one token, in pixels
        self._size = {
            "shortest_edge": processor.size["shortest_edge"],  # These two count pixels.
            "longest_edge": min(processor.size["longest_edge"], self.MOST_TOKENS * self._side**2),
        }
        self.most_tokens = self._size["longest_edge"] // self._side**2
        self.most_patches = self.most_tokens * processor.merge_size**2

    def lay_out(self, width: int, height: int) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size = smart_resize(height, width, self._side, *self._size.values())
        rows, columns = (length // self._side for length in size)
        return Layout([self.token] * (rows * columns), rows * columns, columns=columns)

    def pixels(self, picture: Image) -> tuple[Pixels, int]:
        processed = self.process(picture, size=self._size)
        return processed, len(processed["pixel_values"]) // self.processor.merge_size**2

    def pair_axes(self) -> Ints:
        """The axes take turns, until height and width have had their sections."""
        text = self.config.text_config
        sections = text.rope_parameters.get("mrope_section", self.DEFAULT_SECTIONS)
        axes = np.zeros(text.head_dim // 2, np.int32)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes


SIGHTS: dict[str, type[FamilySight]] = {
    "idefics3": Idefics3Sight,
    "smolvlm": SmolVlmSight,
    "gemma3": Gemma3Sight,
    "gemma4": Gemma4Sight,
    "qwen3_5": Qwen35Sight,
    "qwen3_5_moe": Qwen35Sight,
}
