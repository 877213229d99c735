"""Reads one expert from a checkpoint, whether it stores them one by one or in stacks."""

from typing import TYPE_CHECKING

from torch import Tensor

from radixlm_kernels.experts.interface import MXFP4_GROUP, Expert, Matrix, Mxfp4
from radixlm_kernels.linear.quantized import Quantized

from ...common.errors import StartupError
from ..specs.experts import ExpertsSpec
from .base import ALL, Cut, pick_rows
from .formats import BYTES, Dtypes, StoredMatrix

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

MXFP4_GROUP_BYTES = MXFP4_GROUP // 2


def read_single(checkpoint: "Checkpoint", name: str, spec: ExpertsSpec, units: slice) -> Expert:
    """Some units of an expert that is stored as an MLP of its own, in any format."""
    down_shape = (spec.hidden, spec.units)
    down = checkpoint.matrix(f"{name}.down_proj", down_shape, Cut(columns=units), in_layer=True)
    # Act-order has reordered the units. The other two matrices then make them in that order.
    order = None
    if isinstance(down, Quantized):
        order = down.order
        down = down._replace(order=None)
    rows = units if order is None else ALL

    def half(half_name: str) -> tuple[Tensor | Quantized, Tensor | None]:
        shape = (spec.units, spec.hidden)
        matrix = checkpoint.matrix(half_name, shape, Cut(rows=rows), in_layer=True)
        bias = checkpoint.tensor(f"{half_name}.bias", shape[:1], (rows,)) if spec.bias else None
        if order is None:
            return matrix, bias
        return pick_rows(matrix, order), None if bias is None else bias[order]

    gate, gate_bias = half(f"{name}.gate_proj")
    up, up_bias = half(f"{name}.up_proj")
    down_bias = checkpoint.tensor(f"{name}.down_proj.bias", (spec.hidden,)) if spec.bias else None
    return Expert(gate, up, down, gate_bias, up_bias, down_bias)


class StackedExpert:
    """One expert's part of the stacks `gate_up_proj` and `down_proj`.

    As `Tensors`, it shows `X` as `X.weight` and `X_scale` as `X.weight_scale`, less their first
    dimension, so that a matrix in FP8 is read like any other.
    """

    def __init__(self, checkpoint: "Checkpoint", spec: ExpertsSpec, index: int) -> None:
        self._checkpoint = checkpoint
        self._spec = spec
        self._index = index

    def load(self, name: str, units: slice) -> Expert:
        spec = self._spec
        if spec.interleaved:
            gate_rows = slice(2 * units.start, 2 * units.stop, 2)
            up_rows = slice(2 * units.start + 1, 2 * units.stop, 2)
        else:
            gate_rows = units
            up_rows = slice(spec.units + units.start, spec.units + units.stop)
        gate_up = f"{name}.gate_up_proj"
        down = f"{name}.down_proj"
        outputs = 2 * spec.units
        return Expert(
            gate=self._matrix(gate_up, (outputs, spec.hidden), Cut(rows=gate_rows)),
            up=self._matrix(gate_up, (outputs, spec.hidden), Cut(rows=up_rows)),
            down=self._matrix(down, (spec.hidden, spec.units), Cut(columns=units)),
            gate_bias=self._bias(gate_up, outputs, gate_rows),
            up_bias=self._bias(gate_up, outputs, up_rows),
            down_bias=self._bias(down, spec.hidden, ALL),
        )

    def shape(self, name: str) -> tuple[int, ...] | None:
        shape = self._checkpoint.shape(name.replace(".weight", ""))
        return None if shape is None else shape[1:]

    def read(
        self, name: str, dtypes: Dtypes, shape: tuple[int, ...], cut: tuple[slice, ...] = ()
    ) -> Tensor:
        stack = name.replace(".weight", "")
        own = slice(self._index, self._index + 1)
        return self._checkpoint.read(stack, dtypes, (self._spec.count, *shape), (own, *cut))[0]

    def _matrix(self, name: str, shape: tuple[int, int], cut: Cut) -> Matrix:
        checkpoint = self._checkpoint
        if checkpoint.shape(f"{name}_blocks"):
            return self._mxfp4(name, shape, cut)
        if checkpoint.scheme:
            stored = StoredMatrix(self, name, checkpoint.scheme)
            if stored.is_quantized:
                return stored.load(shape, cut)
        if self._spec.interleaved:  # In 16 bits, such a stack is also transposed.
            weight = self._floats(name, shape[::-1], cut[::-1]).T.contiguous()
        else:
            weight = self._floats(name, shape, cut)
        return checkpoint.as_asked(name, weight)

    def _mxfp4(self, name: str, shape: tuple[int, int], cut: Cut) -> Mxfp4:
        outputs, inputs = shape
        first, last, _ = cut.columns.indices(inputs)
        if first % MXFP4_GROUP or last % MXFP4_GROUP:
            raise StartupError(f"{name} has too few groups of inputs for so many ranks. Lower tp.")
        groups = (outputs, inputs // MXFP4_GROUP)
        own = (cut.rows, slice(first // MXFP4_GROUP, last // MXFP4_GROUP))
        blocks = self.read(f"{name}_blocks", BYTES, (*groups, MXFP4_GROUP_BYTES), own)
        return Mxfp4(blocks, self.read(f"{name}_scales", BYTES, groups, own))

    def _bias(self, name: str, outputs: int, rows: slice) -> Tensor | None:
        return self._floats(f"{name}_bias", (outputs,), (rows,)) if self._spec.bias else None

    def _floats(self, name: str, shape: tuple[int, ...], cut: tuple[slice, ...]) -> Tensor:
        own = slice(self._index, self._index + 1)
        return self._checkpoint.tensor(name, (self._spec.count, *shape), (own, *cut))[0]


def check_alike(name: str, expert: Expert, first: Expert) -> None:
    """Refuse an expert that the kernels could not keep in one stack with the layer's first."""
    matrices = (first.gate, expert.gate, expert.up, expert.down)
    kinds = {each.kind if isinstance(each, Quantized) else type(each) for each in matrices}
    if len(kinds) > 1:
        raise StartupError(f"The experts in {name} are not all quantised alike. Use another model.")
    if _order(expert.gate) != _order(expert.up):
        raise StartupError(
            f"An expert in {name} has its gate_proj and its up_proj in different act-orders. "
            "Use another model."
        )


def _order(matrix: Matrix) -> list[int] | None:
    if not isinstance(matrix, Quantized) or matrix.order is None:
        return None
    return matrix.order.tolist()
