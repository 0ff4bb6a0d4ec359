"""Whether a `backward` rule can be transposed, which forward mode needs.

The transpose is taken where the gradients are zero. That is right only if every op on them is linear. An
iterative solve is not, though its result is: it would see that zero is solved already, and stop.
"""

from __future__ import annotations

from collections.abc import Iterable

from mlgraph.core.collectives import ALL_MAX
from mlgraph.core.elements import is_float
from mlgraph.dialects.base import Op, arguments_of, nested_ops, ops_of
from mlgraph.dialects.tensor import (
    CallLike,
    CollectiveOp,
    ContractOp,
    ConvolutionOp,
    MapOp,
    ReduceOp,
    Scan,
    SparseProductOp,
)
from mlgraph.dialects.tensor.control import backward_of
from mlgraph.dialects.types import Value
from mlgraph.transforms.derive.functions import Functions

_PRODUCTS = ("multiply", "chain", "strong_multiply", "weigh")


class Linearity:
    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._known: dict[tuple[str, tuple[int, ...]], bool] = {}
        self._passable: dict[str, bool] = {}

    def has_linear_rule(self, op: Op) -> bool:
        rule = backward_of(op) or ""
        count = len(self._functions.expanded(rule).block.args)
        return self._is_linear(rule, tuple(range(count - len(op.results), count)))

    def allows_forward_mode(self, ops: Iterable[Op]) -> bool:
        """Whether every rule is linear among these ops, inside them, and in what they call.

        Nor may there be a collective: a Jacobian is of the ranks' total, and forward mode gives a rank's own.
        """
        exchanges = self._functions.exchanges
        for op in ops:
            if exchanges.first_in(op):
                return False
            if rule := backward_of(op):
                if not self.has_linear_rule(op) or exchanges.first_of(rule):
                    return False
            elif isinstance(op, CallLike):
                if (name := op.callee.data) not in self._passable:
                    self._passable[name] = self.allows_forward_mode([self._functions.by_name[name]])
                if not self._passable[name]:
                    return False
            elif not all(self.allows_forward_mode(ops_of(block)) for block in op.blocks):
                return False
        return True

    def _is_linear(self, name: str, parameters: tuple[int, ...]) -> bool:
        if (name, parameters) not in self._known:
            block = self._functions.by_name[name].block
            active = self._functions.dependence.reached_from(arguments_of(block)[n] for n in parameters)
            self._known[name, parameters] = all(self._is_linear_op(op, active) for op in nested_ops(block))
        return self._known[name, parameters]

    def _is_linear_op(self, op: Op, active: set[Value]) -> bool:
        """One with a rule of its own is taken at its word, since that rule gives its derivative."""
        operands = tuple(number for number, each in enumerate(op.inputs) if each in active)
        if not operands or backward_of(op):
            return True
        if isinstance(op, CallLike):
            return self._is_linear(op.callee.data, operands)
        if isinstance(op, MapOp):
            fn = op.fn.data
            is_scaled = (fn in _PRODUCTS and len(operands) == 1) or (fn, operands) == ("divide", (0,))
            return is_scaled or fn in ("add", "subtract", "negative", "where")
        if isinstance(op, ContractOp | ConvolutionOp | SparseProductOp):
            return 0 not in operands or len(operands) == 1
        if isinstance(op, CollectiveOp):
            return op.kind.data != ALL_MAX
        if isinstance(op, ReduceOp | Scan):
            return (op.kind.data if isinstance(op, ReduceOp) else op.reduction) == "sum"
        return all(is_float(each.type.dtype) for each in op.outputs) or bool(op.regions)
