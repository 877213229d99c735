"""The quantised products compile for each kind of card, and fit it. No GPU is needed.

A compile takes about a second, so each card gets the launch that needs the most shared memory.
With RADIXLM_COMPILE_ALL set, it gets every kind of matrix at every size of step.
"""

import json
import os
import subprocess
import sys
from itertools import product

import pytest
import quantized_resources
from cross_compile import CARDS

from radixlm_kernels.linear.fused_quantized import _stages
from radixlm_kernels.linear.quantized import WHOLE_ROW

ADA = 89
H100 = 90
MATRICES = [
    ("int4", 128),
    ("int4", 32),
    ("int8", 32),
    ("fp8", WHOLE_ROW),
    ("fp8", 128),
    ("fp4", 16),
    ("fp4", 32),
]
STEP_SIZES = [1, 16, 32, 64, 128, 129]  # tokens
OLD_PTXAS = (12, 8)

LARGEST = [(capability, "int4", 128, 128) for capability in CARDS]
OTHER_KERNELS = [(86, "fp4", 16, 1), (86, "fp4", 16, 129), (ADA, "rounded", 128, 129)]
HAZARDOUS = (H100, "int4", 32, 16, OLD_PTXAS)


def every_case():
    for capability, tokens in product(CARDS, STEP_SIZES):
        rounded = [("rounded", 128), ("rounded", WHOLE_ROW)] if capability >= ADA else []
        for kind, group in MATRICES + rounded:
            yield capability, kind, group, tokens


@pytest.fixture(scope="module")
def compiled():
    cases = [*LARGEST, *OTHER_KERNELS, HAZARDOUS]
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
            assert kernel["shared"] <= CARDS[case[0]].shared_memory, (case, name)


def test_an_h100_keeps_the_settings_that_were_tuned_on_it(compiled):
    kernel = compiled[H100, "int4", 128, 128]["partial_products"]
    assert (kernel["stages"], kernel["warps"]) == (3, 8)
    assert kernel["most_left_running"] > 0
    for tokens, bits in product([16, 32, 64, 128], [4, 8]):
        assert _stages(tokens, bits, itemsize=2, room=CARDS[H100].shared_memory) == 3


def test_small_groups_wait_for_their_products_under_an_old_ptxas(compiled):
    assert compiled[HAZARDOUS]["partial_products"]["most_left_running"] == 0
