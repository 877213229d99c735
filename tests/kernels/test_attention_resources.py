"""Attention's tiles fit the GPUs that they are chosen for. It takes no GPU to compile for one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("attention_resources.py")
SHARED_BYTES = {90: 227 * 1024, 89: 99 * 1024}  # for a block, by compute capability
# Those that are two to a multiprocessor also leave room for what the driver keeps.
HOPPER_HALF_BYTES = 113 * 1024
MOST_SPILLED_BYTES = 64  # a few numbers that are put aside between items
WAITS = 2  # one for the scores, and one for the sums

# Query heads, KV heads, their size, and the window.
GEMMA = ["16 8 256 1024", "16 2 512 0"]
KINDS = {90: [*GEMMA, "64 8 64 128"], 89: [*GEMMA, "16 2 512 0 fp8"]}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_tiles_fit_shared_memory_and_registers(capability):
    kinds = KINDS[capability]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, PROGRAM, str(capability), *kinds]
    launches = json.loads(subprocess.check_output(command, env=environment))

    assert len(launches) == 3 * len(kinds)
    for launch in launches:
        is_halved = capability == 90 and launch["blocks"] == 2
        most_shared = HOPPER_HALF_BYTES if is_halved else SHARED_BYTES[capability]
        assert launch["shared"] <= most_shared, launch
        assert launch["spilled"] <= MOST_SPILLED_BYTES, launch
        assert launch["waits"] <= WAITS, launch
        if capability == 90 and launch["name"] != "merge":
            assert launch["wgmmas"], launch
