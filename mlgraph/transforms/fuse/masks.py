"""Takes a relu's mask from its result, where the backward pass reads that anyway, so no mask is stored.

    %off = %x <= 0;  %y = where(%off, 0, %x)             %off = %x <= 0;  %y = where(%off, 0, %x)
    ...                                           =>     ...
    %dw = %y.T @ %g;  %dx = where(%off, 0, %dy)          %dw = %y.T @ %g;  %dx = where(%y <= 0, 0, %dy)

The two tests agree everywhere, for a NaN too.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mlgraph.dialects.module import all_ops
from mlgraph.dialects.tensor import Builder, CastOp, ConstantOp, MapOp, PadOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.tensor.padding import is_padding_mask
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run

_LIGHT = MapOp | CastOp | View | PadOp | ConstantOp
LONGEST_WAIT = 4  # products and reductions, for which the result may be kept beyond its last reader


def take_masks_from_results(module: ModuleOp, run: Run) -> None:
    ops = list(all_ops(module))
    time: dict[object, int] = dict(zip(ops, accumulate(not isinstance(op, _LIGHT) for op in ops)))
    for relu in (op for op in ops if isinstance(op, MapOp) and _is_relu(op)):
        last_read = max((time.get(op, 0) for op in _readers_of(relu.value)), default=0)
        for use in list(relu.inputs[0].uses):
            late = use.operation
            is_kept = time[relu] < time.get(late, 0) <= last_read + LONGEST_WAIT
            if is_kept and isinstance(late, MapOp) and late.parent is relu.parent:
                late.operands[use.index] = Builder.replacing(late).map("less_equal", relu.value, 0)
                run.remark("rewrite", "mask-from-result", late)


def _readers_of(value: Value) -> Iterator[Operation]:
    for op in (use.operation for use in value.uses):
        yield from _readers_of(op.results[0]) if isinstance(op, View) or is_padding_mask(op) else [op]


def _is_relu(op: MapOp) -> bool:
    test = op.inputs[0].owner
    if op.fn.data != "where" or not isinstance(test, MapOp) or test.fn.data != "less_equal":
        return False
    return (
        test.inputs[0] is op.inputs[2] and uniform_value(test.inputs[1]) == uniform_value(op.inputs[1]) == 0
    )
