"""The quantised products compile for each kind of card, and fit it. No GPU is needed.

A compile takes about a second, so each card gets a launch that needs much shared memory.
With RADIXLM_COMPILE_ALL set, it gets every kind of matrix at every size of step.
"""

import json
import os
import subprocess
import sys
from itertools import product

import pytest
import quantized_resources
from cross_compile import CARDS, TURING, WITH_TURING

from radixlm_kernels.linear.quantized import WHOLE_ROW, WIDEN_FROM

ADA = 89
H100 = 90
MATRICES = [
    ("int4", 128),
    ("int4", 32),
    ("int8", 16),
    ("fp8", WHOLE_ROW),
    ("fp8", 128),
    ("fp4", 16),
    ("fp4", 32),
]
STEP_SIZES = [1, 16, 32, 64, 96, 128, WIDEN_FROM]  # tokens
OLD_PTXAS = (12, 8)

LARGEST = [(capability, "int4", 32, 32) for capability in CARDS]
WIDEST = [(H100, "int8", 16, tokens) for tokens in (96, 128)]
BEFORE_AMPERE = [(TURING, "int4", 128, 1), (TURING, "int4", 128, 96)]
OTHER_KERNELS = [(86, "fp4", 16, 1), (86, "fp4", 16, WIDEN_FROM)]
ROUNDED = [(ADA, "rounded", group, 129) for group in (128, WHOLE_ROW)]
HAZARDOUS = (H100, "int4", 32, 16, OLD_PTXAS)


def every_case():
    for capability, tokens in product(CARDS, STEP_SIZES):
        rounded = [("rounded", 128), ("rounded", WHOLE_ROW)] if capability >= ADA else []
        for kind, group in MATRICES + rounded:
            yield capability, kind, group, tokens


@pytest.fixture(scope="module")
def compiled():
    cases = [*LARGEST, *WIDEST, *BEFORE_AMPERE, *OTHER_KERNELS, *ROUNDED, HAZARDOUS]
    if os.environ.get("RADIXLM_COMPILE_ALL"):
        cases += every_case()
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, quantized_resources.__file__, json.dumps(cases)]
    results = json.loads(subprocess.check_output(command, env=environment))
    return dict(zip(cases, results, strict=True))


def test_every_launch_fits_its_card(compiled):
    for case, kernels in compiled.items():
        assert kernels, case
        for name, kernel in kernels.items():
            assert kernel["shared"] <= WITH_TURING[case[0]].shared_memory, (case, name)


def test_no_product_outlasts_its_turn_of_the_loop_under_an_old_ptxas(compiled):
    """The last wait follows the loop, and the one before it ends each turn."""
    assert compiled[HAZARDOUS]["tile_product"]["last_waits"] == [0, 0]
