"""Keeps a network's images in the layout of its convolutions, from one layer to the next.

A program with its channels last, as Keras writes them, transposes before and after each layer:

    %a = transpose(%layer1)                     %b = relu(%layer1 + transpose(%bias))
    %b = relu(%a + %bias)               =>      %layer2 = convolution(%b)
    %layer2 = convolution(transpose(%b))

From each transpose this walks back through the ops that work in any layout. If what they start from is mostly
the inverse transpose, they move into the other layout, and both transposes go. Any other reader of a moved
value gets a transpose of its own, but for a reduction, which needs none.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.base import Op, replace
from mlgraph.dialects.module import all_ops
from mlgraph.dialects.tensor import (
    BroadcastOp,
    Builder,
    CastOp,
    ConcatenateOp,
    ConvolutionOp,
    MapOp,
    PadOp,
    ReduceOp,
    TransposeOp,
)
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run

MOST_MOVED = 256  # ops for one transpose, which keeps the pass linear

_Movable = MapOp | CastOp | PadOp | ConcatenateOp


def choose_layouts(module: ModuleOp, run: Run) -> bool:
    """Whether anything has moved."""
    ops, has_moved = list(all_ops(module)), False
    if not run.allows("choose-layouts") or not any(isinstance(op, ConvolutionOp) for op in ops):
        return False
    for op in ops:
        if isinstance(op, TransposeOp) and len(op.order.data) > 2 and (region := _region_behind(op)):
            run.remark("rewrite", "choose-layouts", op)
            for each in region:
                _move(each, op.order.data)
            replace(op, [_transposed(Builder.replacing(op), op.x, op.order.data)])
            has_moved = True
    return has_moved


def _region_behind(transpose: TransposeOp) -> list[_Movable]:
    """In an order in which they can be computed. It is empty if moving them would not pay."""
    region: list[_Movable] = []
    starts: dict[Value, bool] = {}  # and whether each is the inverse transpose
    seen: set[Value] = set()

    def visit(value: Value) -> None:
        if value in seen or isinstance(op := value.owner, BroadcastOp) or uniform_value(value) is not None:
            return
        seen.add(value)
        if isinstance(op, _Movable) and op.parent is transpose.parent and len(seen) < MOST_MOVED:
            for operand in op.inputs:
                visit(operand)
            region.append(op)
        else:
            starts[value] = _is_inverse(op, transpose.order.data)

    visit(transpose.x)
    return region if any(starts.values()) and 2 * sum(starts.values()) >= len(starts) else []


def _is_inverse(op: object, order: Sequence[int]) -> bool:
    return isinstance(op, TransposeOp) and list(op.order.data) == _inverse(order)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _transposed(builder: Builder, x: Value, order: Sequence[int]) -> Value:
    if not (isinstance(op := x.owner, TransposeOp) and _is_inverse(op, order)):
        return builder.transpose(x, order)
    for user in [use.operation for use in x.uses]:
        if isinstance(user, ReduceOp):
            _reduce_source(user, op)
    return op.x


def _move(op: _Movable, order: Sequence[int]) -> None:
    builder = Builder.replacing(op)
    operands = [_transposed(builder, each, order) for each in op.inputs]
    moved: Op
    if isinstance(op, MapOp):
        moved = MapOp(op.fn.data, *operands)
    elif isinstance(op, CastOp):
        moved = CastOp(operands[0], op.type.dtype)
    elif isinstance(op, ConcatenateOp):
        moved = ConcatenateOp(operands, order.index(op.axis.data))
    else:
        starts, steps, shape = (
            [each[axis] for axis in order] for each in (op.starts.data, op.steps.data, op.type.shape)
        )
        moved = PadOp(operands[0], starts, steps, shape, op.fill.array[0])
    replace(op, [builder.transpose(builder.add(moved), _inverse(order))])


def _reduce_source(op: ReduceOp, transpose: TransposeOp) -> None:
    order, builder = transpose.order.data, Builder.replacing(op)
    kept = [source for axis, source in enumerate(order) if axis not in op.axes.data]
    reduced = builder.reduce(transpose.x, op.kind.data, sorted(order[axis] for axis in op.axes.data))
    replace(op, [builder.transpose(reduced, [sorted(kept).index(each) for each in kept])])
