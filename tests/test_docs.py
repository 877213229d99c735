"""The samples in the docs run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tiny import REAL_MODEL

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("path", "printed"),
    [
        ("README.md", "[' Paris', ' Tokyo']"),
        ("docs/engine.md", " Paris"),
        ("docs/language.md", "Paris Europe"),
        ("docs/structured-output.md", "City(name='Paris', continent='Europe')"),
        ("examples/agent.py", "It returned 31"),
        ("examples/branch_solve_merge.py", "out of 5."),
        ("examples/chat.py", "The capital of Japan is Tokyo."),
        ("examples/classify.py", "boring. negative"),
        ("examples/extract.py", "Order(customer_name='Ada', product='kettle', quantity=3)"),
        ("examples/tree_of_thought.py", "Step 2 ("),
    ],
)
def test_sample(path, printed, tmp_path):
    code = (ROOT / path).read_text()
    if path.endswith(".md"):
        (code,) = re.findall(r"```python\n(.*?)```", code, re.S)
    command = [sys.executable, "-c", code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_MODEL)]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert printed in result.stdout, result.stderr
