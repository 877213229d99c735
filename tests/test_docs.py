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
        ("docs/structured-output.md", "City(name='Paris', continent='Europe')"),
        ("examples/fork.py", "Saturdays"),
    ],
)
def test_sample(path, printed):
    code = (ROOT / path).read_text()
    if path.endswith(".md"):
        (code,) = re.findall(r"```python\n(.*?)```", code, re.S)
    command = [sys.executable, "-c", code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", REAL_MODEL)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert printed in result.stdout, result.stderr
