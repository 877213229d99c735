"""The experts' launches compile for each kind of GPU, and fit it. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from radixlm_kernels.experts.stack import Layout
from radixlm_kernels.experts.tiles import FLOAT_TILES, QUANTIZED_TILES, fit, tile_bytes

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
EVERY_ROW = [1, 8, 64, 160, 2048]  # token counts that reach each row of the tables
LARGEST = [2048]

# Each takes seconds to compile, so the whole matrix runs only when asked for.
CASES = [(90, "mxfp4", [1]), (86, "float", LARGEST)]
if os.environ.get("RADIXLM_COMPILE_ALL"):
    KINDS = ["float", "mxfp4", "fp8", "int4", "int8"]
    CASES = [(capability, kind, EVERY_ROW) for capability in SHARED_MEMORY for kind in KINDS]


def compile_launches(capability, kind, token_counts):
    here = Path(__file__).parent
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = [capability, SHARED_MEMORY[capability], kind, *token_counts]
    command = [sys.executable, here / "cross_compile.py", *map(str, arguments)]
    output = subprocess.check_output(command, env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize(("capability", "kind", "token_counts"), CASES)
def test_launches_compile_and_fit(capability, kind, token_counts):
    launches = compile_launches(capability, kind, token_counts)
    assert max(launch["shared_memory"] for launch in launches) <= SHARED_MEMORY[capability]

    products = [launch for launch in launches if launch["name"] == "product"]
    assert len(products) == 2 * len(token_counts)
    assert all(launch["copies_ahead"] for launch in products)
    if capability == 90 and kind != "float":  # `product_kernel._finished` says why.
        assert all(set(launch["products_left_running"]) == {"0"} for launch in products)


@pytest.mark.parametrize(("kind", "bits"), [("float", 16), ("mxfp4", 4), ("fp8", 8)])
def test_every_tile_can_be_cut_to_fit(kind, bits):
    layout = Layout(kind, bits, outputs=4096, inputs=4096, group=32)
    rows = FLOAT_TILES if kind == "float" else QUANTIZED_TILES
    for tile in (tile for _, *tiles in rows for tile in tiles):
        if bits != 8:  # The quantised tiles are tuned in 4 bits.
            assert fit(tile, layout, 2, SHARED_MEMORY[90]) == tile
        for room in SHARED_MEMORY.values():
            fitted = fit(tile, layout, 2, room)
            assert tile_bytes(fitted, layout, 2) <= room
            assert fitted.lines >= 64
