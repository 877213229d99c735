"""Makes up adapters, so that their cost can be timed without training any."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from ...checkpoint.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ...common.config import EngineConfig
from ...frontend.model_files import read_model_files
from ...models.adapters.read import PREFIX
from ...models.adapters.spec import DEFAULT_RANK, adaptable_shapes
from ...models.specs.model import ModelSpec

SPREAD = 0.01  # of the weights: small, so that no activation overflows


@contextmanager
def with_random_adapters(config: EngineConfig, count: int) -> Iterator[EngineConfig]:
    """The config with so many more adapters, which change every matrix that one may.

    Their files last as long as the block.
    """
    if not count:
        yield config
        return
    model = read_model_files(replace(config, max_loras=None, lora=None, max_lora_rank=None)).model
    rank = config.max_lora_rank or DEFAULT_RANK
    with TemporaryDirectory(prefix="radixlm-") as root:
        sources = dict(config.lora or {})
        for seed in range(count):
            folder = Path(root, f"random-{seed}")
            _write_adapter(folder, model, rank, seed)
            sources[folder.name] = str(folder)
        yield replace(config, lora=sources)


def _write_adapter(folder: Path, model: ModelSpec, rank: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, (outputs, inputs) in adaptable_shapes(model).items():
        for factor, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
            values = SPREAD * rng.standard_normal(shape, np.float32)
            tensors[f"{PREFIX}{name}.{factor}.weight"] = values.astype(np.float16)
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank}))
