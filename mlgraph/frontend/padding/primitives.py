"""The padded form of each primitive that computes, and of the checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from mlgraph.core.elements import is_float
from mlgraph.core.sizes import Size, better_known, bound_of
from mlgraph.dialects.base import Op
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    ArgsortOp,
    AssertOp,
    CastOp,
    CheckIndexOp,
    ConstantOp,
    ContractOp,
    CumsumOp,
    EmptyOp,
    IdentityOp,
    IotaOp,
    MapOp,
    ReduceOp,
    Scan,
    ScanOp,
)
from mlgraph.dialects.tensor.complex import ComplexOp, PartOp
from mlgraph.frontend.padding.layouts import Padded, plain, plain_layout
from mlgraph.frontend.padding.padder import Padder, replaced
from mlgraph.frontend.padding.ranges import is_in_range

Rule = Callable[[Padder, Any], Padded | None]


def _created(b: Padder, op: Op) -> Padded:
    return b.copy(op, [], plain_layout(op.value.type.shape))


def _elementwise(b: Padder, op: Op) -> Padded:
    """`complex` and `part` may also take away a last axis of 2, or add one."""
    shape = op.value.type.shape
    shared = b.shared_layout(op.inputs, shape[: len(op.inputs[0].type.shape)])
    operands = [b.laid(x, shared + plain_layout(x.type.shape[len(shared) :])).value for x in op.inputs]
    return b.copy(op, operands, shared + plain_layout(shape[len(shared) :]))


def _reduce(b: Padder, op: ReduceOp) -> Padded:
    x = b.cleared(b.padded[op.x], op.axes.data, REDUCTIONS[op.kind.data].identity(op.type.dtype))
    return b.copy(op, [x.value], tuple(each for n, each in enumerate(x.layout) if n not in op.axes.data))


def _arg_reduce(b: Padder, op: ArgReduceOp) -> Padded:
    """The padding comes last, so it loses every tie."""
    axis = op.axis.data
    x = b.cleared(b.plainly(op.x, [axis]), [axis], REDUCTIONS[op.kind.data].identity(op.x.type.dtype))
    return b.copy(op, [x.value], replaced(x.layout, axis))


def _scan(b: Padder, op: Scan) -> Padded:
    """The gradient of a running extremum is one scatter for all the rows, so it sums along every axis."""
    axis = op.axis.data
    x = b.cleared(b.plainly(op.x, [axis]), [axis], REDUCTIONS[op.reduction].identity(op.type.dtype))
    return b.spread(b.copy(op, [x.value], x.layout), None if op.reduction in ("max", "min") else [axis])


def sorting_last(dtype: str) -> Any:
    """A key for the padding. A stable sort leaves it behind every true element."""
    return math.nan if is_float(dtype) else REDUCTIONS["min"].identity(dtype)


def _argsort(b: Padder, op: ArgsortOp) -> Padded:
    last = [len(op.type.shape) - 1]
    x = b.cleared(b.plainly(op.x, last), last, sorting_last(op.x.type.dtype))
    return b.copy(op, [x.value], x.layout)


def _contract(b: Padder, op: ContractOp) -> Padded:
    """The gradient of each operand sums along the other's free axis."""
    rows, columns = len(op.type.shape) - 2, len(op.type.shape) - 1
    batch = b.shared_layout(op.inputs, op.type.shape[:rows])
    left, right = (b.padded[each].layout for each in op.inputs)
    size = better_known(op.left.type.shape[columns], op.right.type.shape[rows])
    depth = next((x for x in (left[columns], right[rows]) if math.prod(x) == size), plain(size))
    first = b.laid(op.left, (*batch, left[rows], depth))
    second = b.laid(op.right, (*batch, depth, right[columns]))
    operands = [
        b.cleared(x, [rows, columns] if b.has_gradient(x) else [axis]).value
        for x, axis in ((first, columns), (second, rows))
    ]
    product = b.copy(op, operands, (*batch, left[rows], right[columns]))
    return b.trimmed(b.spread(product, [rows, columns]), range(rows))


def _assert(b: Padder, op: AssertOp) -> None:
    b.insert(AssertOp(b.cleared(b.padded[op.condition], fill=True).value, op.message.data))


def _check_index(b: Padder, op: CheckIndexOp) -> Padded:
    indices, size = b.padded[op.indices], op.size.data
    if not isinstance(size, Size) and size:
        return b.trimmed(b.copy(op, [b.cleared(indices).value], indices.layout))
    if is_in_range(op.indices, size):
        return indices
    x = indices.value
    holds = b.map("and", b.combined("greater_equal", x, op.low.data), b.combined("less", x, size))
    message = op.message.data.replace("index {}", "an index").replace(" {}", "")
    b.insert(AssertOp(b.cleared(Padded(holds, indices.layout), fill=True).value, message))
    if op.low.data != 0:
        x = b.map("where", b.map("less", x, 0), b.combined("add", x, size), x)
    return Padded(b.map("minimum", b.map("maximum", x, 0), max(0, bound_of(size) - 1)), indices.layout)


RULES: Mapping[type[Op], Rule] = MappingProxyType(
    {
        **dict.fromkeys((ConstantOp, EmptyOp, IotaOp), _created),
        **dict.fromkeys((MapOp, CastOp, IdentityOp, ComplexOp, PartOp), _elementwise),
        **dict.fromkeys((ScanOp, CumsumOp), _scan),
        ReduceOp: _reduce,
        ArgReduceOp: _arg_reduce,
        ArgsortOp: _argsort,
        ContractOp: _contract,
        AssertOp: _assert,
        CheckIndexOp: _check_index,
    }
)
