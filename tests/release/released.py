"""What the tests of the released interface share.

The tables in this folder are what release 0.1.0 (commit afe8481) promises in docs/interface.md.
Add to them at each release. Changing or removing an entry breaks somebody's code.
"""

import inspect
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "radixlm_srt"]

# Each of the engine's options, with a value that works on a CPU.
ENGINE_OPTIONS = {
    "device": "cpu",
    "tp": 1,
    "dtype": "float32",
    "quantize": "fp8",
    "kv_dtype": "auto",
    "speculate": 2,
    "kv_tokens": 512,
    "memory_fraction": 0.2,
    "context_length": 64,
    "max_running": 4,
    "step_tokens": 32,
    "lease_seconds": 0,
    "lora": {},
    "max_loras": 1,
    "max_lora_rank": 8,
    "tokenizer": None,
    "chat_template": "{{ messages[0].content }}!",
    "trust_remote_code": False,
    "random_weights": True,
    "overlap": False,
    "prefix_cache": False,
    "tree_attention": False,
    "cuda_graphs": False,
    "fused_linear": False,
    "jump_forward": False,
    "quiet": True,
}


def run_command(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextmanager
def started_command(*arguments, **options):
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_takes(function, released):
    """Every call that fits the signature of ``released`` means the same to ``function``."""
    old = inspect.signature(released).parameters
    new = inspect.signature(function).parameters
    for place, (name, was) in enumerate(old.items()):
        assert name in new, f"{name} is gone"
        now = new[name]
        assert now.default == was.default, f"{name} has another default"
        assert now.kind in (was.kind, now.POSITIONAL_OR_KEYWORD), f"{name} is of another kind"
        if was.kind is not was.KEYWORD_ONLY:
            assert list(new).index(name) == place, f"{name} has moved"
    for name in new.keys() - old.keys():
        added = new[name]
        collects = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert collects or added.default is not added.empty, f"{name} is new and required"


def assert_holds(value, released, path="reply"):
    """``value`` has all that ``released`` has. A type there stands for any value of that type."""
    if isinstance(released, dict):
        for name, part in released.items():
            assert name in value, f"{path}.{name} is gone"
            assert_holds(value[name], part, f"{path}.{name}")
    elif isinstance(released, list):
        assert len(value) == len(released), f"{path} is {value!r}"
        for place, part in enumerate(released):
            assert_holds(value[place], part, f"{path}[{place}]")
    elif isinstance(released, type):
        assert isinstance(value, released), f"{path} is {value!r}"
    else:
        assert value == released, f"{path} is {value!r}"
