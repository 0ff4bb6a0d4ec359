"""Finds the lines where "a zero gradient stays zero" hid a derivative that is not finite.

That does no harm to an element that a selection leaves out, and the selection may come on either side:

    where(x > 0, sqrt(x), 0)        the gradient is zero because the element was not chosen
    exp(log(maximum(x, 0)))         the zero that hid the derivative is itself dropped

So each element is labelled as left out, as counting, or with the line at which it hid a derivative.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlgraph.core.elements import Array, has_floats
from mlgraph.core.errors import Place
from mlgraph.dialects.base import Op
from mlgraph.dialects.locations import is_backward, place_of
from mlgraph.dialects.tensor import CastOp, CollectiveOp, ContractOp, ConvolutionOp, MapOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.types import Value
from mlgraph.exec.reference.interpreter import ReferenceExecutable, is_leaf
from mlgraph.exec.reference.labels import exchanged, inherited, labels_of, with_labels

_LEFT_OUT, _COUNTS, _FIRST_LINE = range(3)


def swallowed(op: Op, operands: Sequence[Array]) -> Array:
    """The elements at which the op multiplies a zero gradient by a derivative that is not finite."""
    if not (isinstance(op, MapOp) and op.fn.data == "chain"):
        return np.zeros((), bool)
    return np.asarray((operands[0] == 0) & ~np.isfinite(operands[1]))


class HiddenDerivativeFinder(ReferenceExecutable):
    def __init__(self, *program: Any) -> None:
        super().__init__(*program)
        self._warned: set[tuple[str, int]] = set()

    def warn(self, arguments: Sequence[Any], received: Sequence[Sequence[Array]]) -> None:
        """Once for each line. One label can cover another, so the program runs again after each.

        The other ranks take no part: `received` has what each collective gave when the call ran.
        """
        given = [each if each is None else _counting(each) for each in arguments]
        while True:
            self._received = iter(received)
            self._suspects: list[tuple[Place, float]] = []
            label = max((int(labels_of(each).max(initial=0)) for each in self.outcome(given)), default=0)
            if label < _FIRST_LINE:
                return
            place, derivative = self._suspects[label - _FIRST_LINE]
            self._warned.add((place.file, place.line))
            warnings.warn(
                f"{place}: the slope here is {derivative:g}, and a zero gradient hid it, so the gradient may"
                " be wrong; simplify the formula, or leave the element out with where(...)",
                stacklevel=1,
            )

    def evaluate(self, op: Op, operands: list[Array], values: dict[Value, Array]) -> Sequence[Array]:
        if not is_leaf(op):
            return super().evaluate(op, operands, values)
        results = super().evaluate(op, [np.asarray(each) for each in operands], values)
        return [self._labelled(op, operands, each) if has_floats(each) else each for each in results]

    def collective(self, op: CollectiveOp, operands: Sequence[Array]) -> Sequence[Array]:
        def labelled(operand: Array, result: Array) -> Array:
            labels = exchanged(op, [labels_of(operand)] * op.ranks.data, self._group.rank)
            return with_labels(result, np.asarray(np.maximum(labels, result != 0), np.float32))

        return [labelled(x, y) if has_floats(y) else y for x, y in zip(operands, next(self._received))]

    def _labelled(self, op: Op, operands: Sequence[Array], result: Array) -> Array:
        labels = np.where(_is_left_out(op, operands), _LEFT_OUT, inherited(op, operands))
        is_mask = isinstance(op, CastOp) and op.x.type.dtype == "bool"
        counts = (result != 0) | (not (is_backward(op) or is_mask or isinstance(op, View)))
        labels = np.maximum(labels, counts).astype(np.float32)
        hidden, place = swallowed(op, operands) & (labels != _LEFT_OUT), place_of(op)
        if hidden.any() and place and (place.file, place.line) not in self._warned:
            labels = np.where(hidden, np.float32(_FIRST_LINE + len(self._suspects)), labels)
            self._suspects.append((place, float(np.asarray(operands[1])[hidden].flat[0])))
        return with_labels(result, np.asarray(labels))


def _is_left_out(op: Op, operands: Sequence[Array]) -> Any:
    """Where a product has a factor that is left out."""
    if isinstance(op, ContractOp | ConvolutionOp):
        return op.evaluate(*(np.minimum(labels_of(each), 1) for each in operands)) == 0
    if not isinstance(op, MapOp) or op.fn.data not in ("multiply", "divide", "chain", "strong_multiply"):
        return False
    first, second = (labels_of(each) == _LEFT_OUT for each in operands)
    return first | (np.asarray(operands[1]) == 0 if op.fn.data == "strong_multiply" else second)


def _counting(array: Array) -> Array:
    if not has_floats(array):
        return array
    return with_labels(array, np.broadcast_to(np.float32(_COUNTS), array.shape))
