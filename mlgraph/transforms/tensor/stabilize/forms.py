"""The expressions whose logarithm has a stable form. Each is recognised first, and built only if wanted.

The logarithm of a half is built in f32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from mlgraph.core.elements import ELEMENTS, is_integer
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import Builder, CastOp, IdentityOp, MapOp, ReduceOp
from mlgraph.dialects.types import TensorType, Value
from mlgraph.transforms.tensor.stabilize.matching import Moved, bare, number_in, operands_of

Recipe = Callable[[Builder], Value]


class Logarithm(NamedTuple):
    """`log(x)`, or with a sign, `log(1 + sign * x)`."""

    x: Value
    sign: int = 0
    is_log1p: bool = False

    @staticmethod
    def computed_by(op: Op) -> Logarithm | None:
        if not isinstance(op, MapOp) or op.fn.data not in ("log", "log1p"):
            return None
        x = op.inputs[0]
        return Logarithm(x) if op.fn.data == "log" else Logarithm.of_one_plus(x, is_log1p=True)

    @staticmethod
    def of_one_plus(term: Value, is_log1p: bool = False) -> Logarithm:
        negated = operands_of(term, "negative")
        return Logarithm(negated[0], -1, is_log1p) if negated else Logarithm(term, 1, is_log1p)

    @property
    def type(self) -> TensorType:
        return self.x.type.typed(ELEMENTS[self.x.type.dtype].compute)

    def beside_one(self) -> Logarithm | None:
        """The same logarithm with a sign, if `x` is 1 plus or minus something."""
        if self.sign:
            return None
        if (terms := operands_of(self.x, "subtract")) and number_in(terms[0]) == 1:
            return Logarithm(terms[1], -1)
        term = _added_to_one(self.x)
        return None if term is None else Logarithm.of_one_plus(term)

    def as_written(self, builder: Builder) -> Value:
        x = builder.widened(self.x)
        if not self.sign:
            return builder.map("log", x)
        term = x if self.sign > 0 else builder.map("negative", x)
        return (
            builder.map("log1p", term) if self.is_log1p else builder.map("log", builder.map("add", 1, term))
        )


def stable_form(logarithm: Logarithm) -> Recipe | None:
    x = logarithm.x
    if logarithm.sign > 0:
        exponent = operands_of(x, "exp")
        return (lambda b: _softplus(b, *exponent)) if exponent and not _is_negated_size(*exponent) else None
    if logit := _logit_of(x):
        if logarithm.sign:
            return lambda b: b.map("negative", _softplus(b, logit(b)))
        return lambda b: b.map("negative", _softplus(b, b.map("negative", logit(b))))
    return None if logarithm.sign else _log_softmax(x) or _log_sum(x)


def _added_to_one(value: Value) -> Value | None:
    terms = operands_of(value, "add")
    return next((other for one, other in zip(terms, reversed(terms)) if number_in(one) == 1), None)


def _exponent_of(value: Value) -> Recipe | None:
    moved = Moved.of(value)
    exponent = operands_of(moved.source, "exp")
    return (lambda b: moved.applied_to(b, b.widened(*exponent))) if exponent else None


def _logit_of(value: Value) -> Recipe | None:
    """Of `sigmoid(z)`, `1 / (1 + exp(-z))` or `exp(z) / (1 + exp(z))`."""
    if logit := operands_of(value, "sigmoid"):
        return lambda _: logit[0]
    if not (parts := operands_of(value, "divide")) or (term := _added_to_one(parts[1])) is None:
        return None
    if exponent := operands_of(term, "exp"):
        if number_in(parts[0]) == 1:
            return lambda b: b.map("negative", *exponent)
        if operands_of(parts[0], "exp") == exponent:
            return lambda _: exponent[0]
    return None


def _softplus(builder: Builder, x: Value) -> Value:
    """As in the library: both sides are exact at 0, so every derivative is too."""
    x = builder.widened(x)
    is_positive = builder.map("greater", x, 0)
    small = builder.map("exp", builder.map("where", is_positive, builder.map("negative", x), x))
    return builder.map("add", builder.map("where", is_positive, x, 0), builder.map("log1p", small))


def _is_negated_size(x: Value) -> bool:
    """Whether it is `-abs(z)` in one of the two spellings that a stable softplus has."""
    if choice := operands_of(x, "where"):
        test, negated = operands_of(choice[0], "greater"), operands_of(choice[1], "negative")
        return bool(test and negated) and test[0] is negated[0] is choice[2] and number_in(test[1]) == 0
    return any(operands_of(each, "abs") for each in operands_of(x, "negative"))


class _SumOfExponentials(NamedTuple):
    op: ReduceOp
    exponent: Recipe

    @staticmethod
    def of(value: Value) -> _SumOfExponentials | None:
        op = value.owner
        if isinstance(op, ReduceOp) and op.kind.data == "sum" and op.x.type.size:
            return _SumOfExponentials(op, exponent) if (exponent := _exponent_of(op.x)) else None
        return None

    @property
    def is_shifted(self) -> bool:
        """Whether the exponents have had their maximum taken off already."""
        exponents = operands_of(bare(self.op.x), "exp")
        if not (terms := exponents and operands_of(bare(*exponents), "subtract")):
            return False
        top = Moved.of(terms[1]).source
        if unless_infinite := operands_of(top, "where"):
            top = Moved.of(unless_infinite[1]).source
        op = top.owner
        if not isinstance(op, ReduceOp) or (op.kind.data, op.axes) != ("max", self.op.axes):
            return False
        return op.x.type == self.op.x.type and bare(op.x) is bare(terms[0])

    def logarithm(self, builder: Builder) -> tuple[Value, Value]:
        """In two parts: the shift, and the logarithm of the shifted sum."""
        if self.is_shifted:
            total = builder.widened(self.op.value)
            return builder.full(total.type, 0), builder.map("log", total)
        x, axes = self.exponent(builder), self.op.axes.data
        top = builder.add(IdentityOp(builder.reduce(x, "max", axes), "stop_gradient"))
        top = builder.map("where", builder.map("less", builder.map("abs", top), math.inf), top, 0)
        kept = [1 if axis in axes else size for axis, size in enumerate(x.type.shape)]
        shifted = builder.map("subtract", x, builder.broadcast(builder.reshape(top, kept), x.type.shape))
        return top, builder.map("log", builder.reduce(builder.map("exp", shifted), "sum", axes))


def _log_sum(value: Value) -> Recipe | None:
    """Of a sum of exponentials, or of their mean."""
    moved, count = Moved(value, ()), None
    if (parts := operands_of(value, "divide")) and (count := _log_count(parts[1])) is not None:
        moved = Moved.of(parts[0])
    total = _SumOfExponentials.of(moved.source)
    if total is None or total.is_shifted:
        return None
    return lambda b: b.map(
        "subtract", moved.applied_to(b, b.map("add", *total.logarithm(b))), count(b) if count else 0.0
    )


def _log_count(value: Value) -> Recipe | None:
    """Of a positive number, or of an integer such as a run-time size."""
    if 0 < (number := number_in(value) or 0) < math.inf:
        return lambda b: b.full(Logarithm(value).type, math.log(number))
    source = Moved.of(value).source
    while isinstance(source.owner, CastOp):
        source = Moved.of(source.owner.x).source
    return Logarithm(value).as_written if is_integer(source.type.dtype) else None


def _log_softmax(value: Value) -> Recipe | None:
    """Of exponentials that are divided by a sum of exponentials, or multiplied by its reciprocal."""
    for numerator, denominator in _quotients(value):
        if (exponent := _exponent_of(numerator)) and (total := _SumOfExponentials.of(denominator.source)):
            break
    else:
        return None

    def build(builder: Builder) -> Value:
        top, rest = (denominator.applied_to(builder, each) for each in total.logarithm(builder))
        return builder.map("subtract", builder.map("subtract", exponent(builder), top), rest)

    return build


def _quotients(value: Value) -> list[tuple[Value, Moved]]:
    found = [(parts[0], Moved.of(parts[1]))] if (parts := operands_of(value, "divide")) else []
    factors = operands_of(value, "multiply")
    for numerator, outer in zip(factors, map(Moved.of, reversed(factors))):
        if (parts := operands_of(outer.source, "divide")) and number_in(parts[0]) == 1:
            inner = Moved.of(parts[1])
            found.append((numerator, Moved(inner.source, inner.moves + outer.moves)))
    return found
