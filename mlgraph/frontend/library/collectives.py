"""What the ranks of a job do together. With one rank, the same functions need no op of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, ALL_SUM
from mlgraph.core.elements import ELEMENTS, is_complex, is_inexact, total_dtype
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import static_shape
from mlgraph.dialects.tensor import CollectiveOp, ComplexOp, PartOp, ReshapeOp
from mlgraph.dialects.types import TensorType, Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.conversion import as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.run_time_hints import RANK_COUNT
from mlgraph.frontend.tensors.values import Builtin, Tensor, describe_value, is_number, map_present


def rank(function: Function) -> Tensor:
    ranks = function.environment.ranks
    own = function.read(ranks.own)
    return Tensor(own if ranks.count > 1 else function.full(own.type, 0))


def ranks(function: Function) -> Tensor:
    count = function.full(TensorType.of("i64"), function.environment.ranks.count)
    count.name_hint = RANK_COUNT
    return Tensor(count)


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
    function.exchanges = True
    for each in values:
        static_shape(each.type.shape, f"the sizes of a tensor for {kind}")
        limits.within(each.type.size, limits.EXCHANGED, f"the size of a tensor for {kind}")
    if count > 1 and values:
        return function.insert(CollectiveOp(kind, values, count))
    if kind == ALL_GATHER:
        return [function.add(ReshapeOp(each, (1, *each.type.shape))) for each in values]
    return [function.fresh(each) for each in values]


BUILTINS = tuple(
    Builtin(each.__name__, each) for each in (rank, ranks, all_sum, all_mean, all_max, all_gather)
)
