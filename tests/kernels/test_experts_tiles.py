"""The experts' tiles are cut down to each card's shared memory, and left alone on an H100."""

import pytest
from cross_compile import CARDS

from radixlm_kernels.experts.tiles import FLOAT_TILES, QUANTIZED_TILES, fit, tile_bytes
from radixlm_kernels.linear.strips import Layout


@pytest.mark.parametrize(("kind", "bits"), [("float", 16), ("mxfp4", 4), ("fp8", 8)])
def test_every_tile_can_be_cut_to_fit(kind, bits):
    layout = Layout(kind, bits, outputs=4096, inputs=4096, group=32)
    rows = FLOAT_TILES if kind == "float" else QUANTIZED_TILES
    for tile in (tile for _, *tiles in rows for tile in tiles):
        if bits != 8:  # The quantised tiles are tuned in 4 bits.
            assert fit(tile, layout, 2, CARDS[90].shared_memory) == tile
        for room in {card.shared_memory for card in CARDS.values()}:
            fitted = fit(tile, layout, 2, room)
            assert tile_bytes(fitted, layout, 2) <= room
            assert fitted.lines >= 64
