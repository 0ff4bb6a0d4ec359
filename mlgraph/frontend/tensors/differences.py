"""Proves that two run-time integers differ by a constant, which gives `x[i:i + n]` its length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from graphlib import TopologicalSorter
from types import MappingProxyType

from mlgraph.core.elements import is_integer
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import CastOp, MapOp, ReshapeOp
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value

_SIGNS = MappingProxyType({"add": (1, 1), "subtract": (1, -1), "negative": (-1,)})


def constant_difference(first: Value, second: Value) -> int | None:
    """`first - second`, if the ops that compute the two show it to be constant."""
    order = computed_from(first, second)
    classes: dict[object, int] = {}
    numbers: dict[Value, int] = {}  # the same for two values that the same ops compute
    for value in order:
        op, inputs = value.owner, tuple(numbers[each] for each in _inputs_of(value))
        key: object = value
        if isinstance(op, Op) and len(inputs) == len(op.inputs) and len(op.results) == 1:
            key = op.name, value.type, tuple(op.properties.items()), inputs
        numbers[value] = classes.setdefault(key, len(classes))

    # Each value hands its factor on to its operands once, when all its users have added to it.
    factors: Counter[Value] = Counter({first: 1})
    factors[second] -= 1
    terms: Counter[int] = Counter()
    constant = 0
    for value in reversed(order):
        if not (factor := factors[value]):
            continue
        if (known := uniform_value(value)) is not None:
            constant += factor * known
        elif parts := _linear_parts(value):
            for operand, scale in parts:
                factors[operand] += factor * scale
        else:
            terms[numbers[value]] += factor
    return None if any(terms.values()) else constant


def _inputs_of(value: Value) -> Sequence[Value]:
    """Those that alone decide a value, if there are such."""
    op = value.owner
    return op.inputs if isinstance(op, Op) and len(op.results) == 1 and not op.regions else ()


def computed_from(*values: Value) -> list[Value]:
    """These values and all that they are computed from, each after its inputs."""
    inputs: dict[Value, Sequence[Value]] = {}
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in inputs:
            inputs[value] = _inputs_of(value)
            pending += inputs[value]
    return list(TopologicalSorter(inputs).static_order())


def _linear_parts(value: Value) -> Sequence[tuple[Value, int]]:
    """The operands that a value is a sum of, each with its factor."""
    op = value.owner
    if isinstance(op, ReshapeOp) or (isinstance(op, CastOp) and is_integer(op.x.type.dtype)):
        return [(op.inputs[0], 1)]
    if not isinstance(op, MapOp):
        return ()
    if op.fn.data == "multiply":
        scales = [uniform_value(each) for each in reversed(op.inputs)]
        return [(each, scale) for each, scale in zip(op.inputs, scales) if scale is not None][:1]
    return list(zip(op.inputs, _SIGNS.get(op.fn.data, ())))
