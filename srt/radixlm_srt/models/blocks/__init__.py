"""The blocks that layers are made of. Each runs one kind of spec."""

from typing import Any

from ..specs.attention import AttentionSpec
from ..specs.base import BlockSpec
from ..specs.delta_net import DeltaNetSpec
from ..specs.experts import ExpertsSpec, MlpAndExpertsSpec, SharedAndRoutedSpec
from ..specs.layer_input import LayerInputSpec
from ..specs.mlp import MlpSpec
from .attention import AttentionBlock
from .base import Block
from .delta_net import DeltaNetBlock
from .experts import ExpertsBlock, MlpAndExpertsBlock, SharedAndRoutedBlock
from .layer_input import LayerInputBlock
from .mlp import MlpBlock

BLOCKS: dict[type, type[Block[Any]]] = {
    AttentionSpec: AttentionBlock,
    DeltaNetSpec: DeltaNetBlock,
    MlpSpec: MlpBlock,
    ExpertsSpec: ExpertsBlock,
    MlpAndExpertsSpec: MlpAndExpertsBlock,
    SharedAndRoutedSpec: SharedAndRoutedBlock,
    LayerInputSpec: LayerInputBlock,
}


def block_type(spec: BlockSpec) -> type[Block[Any]]:
    return BLOCKS[type(spec)]
