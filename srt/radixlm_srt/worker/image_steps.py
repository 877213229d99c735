"""The device's side of images: decodes them in threads, and puts their embeddings into steps."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from radixlm_kernels.arrays import ranges, upload
from radixlm_kernels.attention.both_ways import BothWays, Run

from ..common.images import PlacedImage
from ..models.base import ImageTokens, Pixels, Places
from ..scheduler.step import Piece, StepImages
from .tables import Tables

if TYPE_CHECKING:
    from ..models.bridge.tower import Tower  # It takes seconds to import.

DECODING_THREADS = 2  # Pillow and numpy release the GIL for all but moments.


class ImageSteps:
    """Keeps the embeddings that the scheduler's `ImagePool` says to, and no others."""

    def __init__(self, tower: "Tower", tables: Tables) -> None:
        self.tower = tower
        self.embeddings: dict[bytes, Tensor] = {}  # by digest
        self._tables = tables
        self._threads = ThreadPoolExecutor(DECODING_THREADS, thread_name_prefix="radixlm-decode")

    def decode(self, image: PlacedImage) -> Future[Pixels]:
        return self._threads.submit(self.tower.pixels, image)

    def update(self, images: StepImages) -> None:
        for digest in images.dropped:
            del self.embeddings[digest]
        for digest, pixels in images.encoded.items():
            self.embeddings[digest] = self.tower.encode(pixels)

    def fill(self, places: list[Places], images: StepImages) -> list[Places]:
        """Each layer's places, in a step that has some of an image's positions."""
        positions = self._positions(images, first_axis=places[0].positions)
        tokens = self._tokens(images, positions.device)
        sight = self.tower.sight
        runs = [Run(piece.token, piece.row, piece.start, piece.end) for piece in images.pieces]
        filled = []
        for index, layer in enumerate(places):
            attention = layer.attention
            if sight.looks_both_ways(index):
                attention = BothWays(attention, runs, self._tables.slots_for)
            filled.append(layer._replace(positions=positions, attention=attention, images=tokens))
        return filled

    def _positions(self, images: StepImages, first_axis: Tensor) -> Tensor:
        """With three axes, those of each token's pairs.

        They are made before the embedding, since RoPE's kernel reads them before it waits.
        """
        if images.shifts is None:
            return first_axis
        device = first_axis.device
        by_axis = first_axis + upload(images.shifts - images.shifts[0], device)
        return by_axis[upload(self.tower.sight.pair_axes(), device)].T.contiguous()

    def _tokens(self, images: StepImages, device: torch.device) -> ImageTokens:
        firsts = np.array([piece.token for piece in images.pieces], np.int32)
        counts = np.array([piece.end - piece.start for piece in images.pieces], np.int32)
        return ImageTokens(
            indices=upload(ranges(firsts, counts), device).long(),
            embeddings=torch.cat([self._embeddings_of(piece) for piece in images.pieces]),
            stand_in=self.tower.sight.stand_in,
        )

    def _embeddings_of(self, piece: Piece) -> Tensor:
        return self.embeddings[piece.digest].narrow(0, piece.offset, piece.end - piece.start)
