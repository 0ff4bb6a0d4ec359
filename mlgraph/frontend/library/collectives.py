"""What the ranks of a job do together. With one rank, the same functions need no op of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, ALL_SUM, MOST_ELEMENTS
from mlgraph.core.elements import ELEMENTS, is_complex, is_inexact, total_dtype
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.dialects.base import nested_ops, position_of
from mlgraph.dialects.tensor import CastOp, CollectiveOp, ComplexOp, GradOp, MapOp, PartOp, ReshapeOp
from mlgraph.dialects.types import TensorType, Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.conversion import as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Builtin, Tensor, describe_value, is_number, map_present

_FARTHEST_GRADIENT = 4  # elementwise ops back from an operand


def rank(function: Function) -> Tensor:
    ranks = function.environment.ranks
    own = function.read(ranks.own)
    return Tensor(own if ranks.count > 1 else function.full(own.type, 0))


def ranks(function: Function) -> Tensor:
    return Tensor(function.full(TensorType.of("i64"), function.environment.ranks.count))


def all_sum(function: Function, x: Any) -> Any:
    def summed(values: Sequence[Value]) -> Sequence[Value]:
        return _exchanged(function, ALL_SUM, [function.cast(x, total_dtype(x.type.dtype)) for x in values])

    return _on_leaves(function, "all_sum", x, summed)


def all_mean(function: Function, x: Any) -> Any:
    count = function.environment.ranks.count

    def averaged(values: Sequence[Value]) -> Sequence[Value]:
        dtypes = [x.type.dtype if is_inexact(x.type.dtype) else function.default_float for x in values]
        if count == 1:
            return _exchanged(function, ALL_SUM, list(map(function.cast, values, dtypes)))
        terms = [function.cast(value, ELEMENTS[dtype].compute) for value, dtype in zip(values, dtypes)]
        means = (function.map("divide", each, count) for each in _exchanged(function, ALL_SUM, terms))
        return list(map(function.cast, means, dtypes))

    return _on_leaves(function, "all_mean", x, averaged)


def all_max(function: Function, x: Any) -> Any:
    return _on_leaves(function, "all_max", x, lambda values: _exchanged(function, ALL_MAX, values))


def all_gather(function: Function, x: Any) -> Any:
    return _on_leaves(function, "all_gather", x, lambda values: _exchanged(function, ALL_GATHER, values))


def _on_leaves(
    function: Function, name: str, x: Any, combine: Callable[[Sequence[Value]], Sequence[Value]]
) -> Any:
    """`combine` is given all the tensors at once, with each complex one as pairs."""

    def tensors_in(x: Any) -> list[Value]:
        if isinstance(x, tuple | None):
            return [value for item in x or () for value in tensors_in(item)]
        if not (isinstance(x, Tensor) or is_number(x)):
            raise CompileError(Message("{} takes tensors and lists of them, not {}", name, describe_value(x)))
        return [as_value(function, x)]

    function.budget.walk(x)
    values = tensors_in(x)
    if name == "all_max" and any(is_complex(each.type.dtype) for each in values):
        raise CompileError("complex numbers have no largest", hint="apply all_max to abs(z)")
    reals = [function.add(PartOp(x, "both")) if is_complex(x.type.dtype) else x for x in values]
    results = (
        function.add(ComplexOp(new)) if is_complex(old.type.dtype) else new
        for old, new in zip(values, combine(reals))
    )
    return map_present(lambda _: Tensor(next(results)), x)


def _exchanged(function: Function, kind: str, values: Sequence[Value]) -> Sequence[Value]:
    count = function.environment.ranks.count
    function.read(function.environment.ranks.own)  # by which a starting value is seen to need the others
    for each in values:
        limits.within(each.type.size, MOST_ELEMENTS, f"the size of a tensor for {kind}")
    if count > 1 and values:
        return function.insert(CollectiveOp(kind, values, count, readiness=_readiness(function, values)))
    if kind == ALL_GATHER:
        return [function.add(ReshapeOp(each, (1, *each.type.shape))) for each in values]
    return [function.fresh(each) for each in values]


def _readiness(function: Function, values: Sequence[Value]) -> list[int]:
    """A gradient is complete when the backward pass reaches the first use of its variable.

    That is found here, and not after simplifying, so that ranks with batches of different sizes agree on it.
    """

    @cache
    def order_in(grad: GradOp) -> list[int]:
        ops = (op for scope in function.scopes for op in nested_ops(scope.block))
        used = dict.fromkeys(x for op in ops for x in op.inputs)
        places = {value: place for place, value in enumerate(used)}
        latest_first = sorted(set(grad.variables), key=lambda each: -places.get(each, 0))
        numbers = {value: number for number, value in enumerate(latest_first, 1)}
        return [numbers[each] for each in grad.variables]

    def of(value: Value, depth: int) -> int:
        op = value.owner
        if isinstance(op, GradOp):
            return order_in(op)[position_of(value)]
        if depth and isinstance(op, MapOp | CastOp | ReshapeOp | PartOp):
            return max(of(each, depth - 1) for each in op.inputs)
        return 0

    return [of(each, _FARTHEST_GRADIENT) for each in values]


BUILTINS = tuple(
    Builtin(each.__name__, each) for each in (rank, ranks, all_sum, all_mean, all_max, all_gather)
)
