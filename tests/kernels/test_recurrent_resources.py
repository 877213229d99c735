"""The recurrent kernels compile for each kind of GPU, and fit it. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("recurrent_resources.py")
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}  # for a block, by compute capability
# Each takes seconds to compile, so all run only when asked for.
CAPABILITIES = list(SHARED_KIB) if os.environ.get("RADIXLM_COMPILE_ALL") else [90]
MOST_SPILLED_BYTES = 128  # a few numbers that are put aside between spans


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_launches_compile_and_fit(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, PROGRAM, str(capability)]
    launches = json.loads(subprocess.check_output(command, env=environment))

    assert list(launches) == ["decode", "convolve", "solve", "scan", "normalize"]
    assert max(launch["shared"] for launch in launches.values()) <= SHARED_KIB[capability] * 1024
    assert launches["scan"]["copies_ahead"]
    assert launches["decode"]["spilled"] <= MOST_SPILLED_BYTES
    if capability == 90:
        assert max(launch["spilled"] for launch in launches.values()) <= MOST_SPILLED_BYTES
        for name in ("solve", "scan"):  # `product_kernel._finished` says why.
            assert launches[name]["products_left_running"] == ["0"]
