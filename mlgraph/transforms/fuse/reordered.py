"""A filter's gradient is a convolution with its first two axes swapped. Its kernel writes it that way round.

The transpose is then the fusion root, so the optimiser's update can follow in the same kernel.
"""

from __future__ import annotations

from mlgraph.dialects.base import Op
from mlgraph.dialects.index import Index, Symbol, flatten, unflatten
from mlgraph.dialects.tensor import ConvolutionOp, ReshapeOp, TransposeOp


def convolution_of(op: object) -> ConvolutionOp | None:
    """The op itself, or the convolution whose images and channels it alone reads, in another order."""
    if not isinstance(op, TransposeOp):
        return op if isinstance(op, ConvolutionOp) else None
    value = op.x
    while value.has_one_use() and isinstance(value.owner, ReshapeOp):
        value = value.owner.x
    if not (
        value.has_one_use()
        and isinstance(source := value.owner, ConvolutionOp)
        and source.parent is op.parent
    ):
        return None
    images, groups, _, outputs, _ = geometry = source.geometry
    point = list(map(Symbol, sizes := (images, groups, outputs, geometry.positions)))
    index = position_in(op, flatten(list(map(Index.of, point)), sizes))
    return source if not any(index.quotients()) and index.stride(point[-1]) in (0, 1) else None


def position_in(op: Op, position: Index) -> Index:
    """From a position in the op's convolution."""
    if not isinstance(op, TransposeOp):
        return position
    point = unflatten(position, op.x.type.shape)
    return flatten([point[axis] for axis in op.order.data], op.type.shape)
