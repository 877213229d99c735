"""What an adapter is, and what room an engine keeps for adapters, as plain data."""

from collections.abc import Collection

import msgspec

from ...common.config import EngineConfig
from ...common.errors import StartupError
from ..specs.model import ModelSpec, count_own_inputs

DEFAULT_RANK = 16
RANK_STEP = 8  # Kernels read 16 bytes at a time.
# For each token and rank, the bytes of ``a @ x``: up to 6 parts, each in up to 8 float32 splits.
SHRUNK_BYTES = 6 * 8 * 4


class Pair(msgspec.Struct, frozen=True):
    """The two factors that an adapter has for one matrix."""

    stored_name: str  # in the adapter's file, before ".lora_A.weight" and ".lora_B.weight"
    rank: int
    scale: float


class AdapterSpec(msgspec.Struct, frozen=True):
    source: str  # as it was given
    file: str
    file_digest: str
    digest: str  # of all that decides what it computes
    pairs: dict[str, Pair]  # by the blocks' name for the matrix

    @property
    def rank(self) -> int:
        return max((pair.rank for pair in self.pairs.values()), default=1)


class AdapterRoom(msgspec.Struct, frozen=True):
    """It is fixed at the start, since CUDA graphs hold its addresses."""

    seats: int  # Each holds one adapter.
    rank: int
    matrices: frozenset[str]  # those that an adapter may change

    @property
    def padded_rank(self) -> int:
        return -(-self.rank // RANK_STEP) * RANK_STEP

    def check(self, adapter: AdapterSpec) -> None:
        if adapter.rank > self.rank:
            raise StartupError(
                f"Its rank is {adapter.rank}, and there is room for {self.rank}. "
                "Start with a higher max_lora_rank."
            )
        if outside := sorted(adapter.pairs.keys() - self.matrices):
            raise StartupError(
                f"It changes {outside[0]}, which none of the adapters at the start did. "
                "Start with max_loras, which keeps room in every matrix."
            )

    def weight_bytes(self, share: ModelSpec, itemsize: int) -> int:
        """The most that the seats take, in one rank's ``share`` of a model."""
        blocks = [block for layer in share.layers for block in layer.blocks]
        sides = sum(each.inputs + each.outputs for block in blocks for each in block.matrices)
        sides += sum(map(sum, _outside_layers(share).values()))
        return self.seats * self.padded_rank * sides * itemsize

    def working_bytes(self, step_tokens: int) -> int:
        return step_tokens * self.padded_rank * SHRUNK_BYTES


def plan_room(
    config: EngineConfig, model: ModelSpec, adapters: Collection[AdapterSpec]
) -> AdapterRoom | None:
    """Just the room that the first adapters need, unless `max_loras` asks for some for others."""
    if not adapters and not config.max_loras:
        return None
    ranks = [adapter.rank for adapter in adapters]
    if not config.max_loras:
        matrices = frozenset(name for adapter in adapters for name in adapter.pairs)
        return AdapterRoom(len(adapters), config.max_lora_rank or max(ranks), matrices)
    if config.max_loras < len(adapters):
        raise StartupError(f"max_loras is {config.max_loras}, but {len(adapters)} are given.")
    rank = config.max_lora_rank or max([DEFAULT_RANK, *ranks])
    return AdapterRoom(config.max_loras, rank, frozenset(adaptable_shapes(model)))


def adaptable_shapes(model: ModelSpec) -> dict[str, tuple[int, int]]:
    """The stored outputs and inputs of each matrix that an adapter may change, by its name."""
    shapes = _outside_layers(model)
    for index, layer in enumerate(model.layers):
        for block in layer.blocks:
            for matrix in block.matrices:
                outputs = matrix.within.stored if matrix.within else matrix.outputs
                shapes[f"model.layers.{index}.{matrix.name}"] = (outputs, matrix.inputs)
    return shapes


def _outside_layers(model: ModelSpec) -> dict[str, tuple[int, int]]:
    widths = count_own_inputs(model.layers)
    return {"model.per_layer_model_projection": (widths, model.hidden)} if widths else {}
