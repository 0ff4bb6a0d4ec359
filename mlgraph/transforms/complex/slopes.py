"""Gives a function with a long formula its complex derivative as a rule: the gradient is `g * conj(f'(z))`.

Differentiating the formula gives the same numbers, but from several times the code, and it must keep a mask
for each `where`. Higher derivatives pass through the rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import Block

from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.tensor import Builder, CompositeOp, FuncOp, YieldOp
from mlgraph.dialects.tensor.control import OWN_GRADIENT
from mlgraph.transforms.complex.functions import FORMULAS, SLOPES
from mlgraph.transforms.complex.numbers import Complex, multiply


def with_rule(
    builder: Builder, fn: str, operands: Sequence[Complex], declare: Callable[[Block], FuncOp]
) -> Complex:
    """`declare` adds a function to the module. It is inlined once the derivatives are done."""
    parts = [part for each in operands for part in each]

    def function(extra: int, body: Callable[..., Sequence[Complex]]) -> FuncOp:
        inner = builder.inside(Block(arg_types=[parts[0].value.type] * (len(parts) + 2 * extra)))
        values = list(arguments_of(inner.block))
        known = {x: inner.full(x.type, y.number) for x, y in zip(values, parts) if y.number is not None}
        pairs = zip(values[::2], values[1::2])
        results = body(*(Complex.of(inner, *(known.get(x, x) for x in pair)) for pair in pairs))
        inner.insert(YieldOp(*(part.value for each in results for part in each)))
        return declare(inner.block)

    def gradients(*numbers: Complex) -> Sequence[Complex]:
        *given, gradient = numbers
        return [multiply(gradient, Complex(x, -y), lambda g, x: g.chain(x)) for x, y in SLOPES[fn](*given)]

    forward, rule = function(0, lambda *given: [FORMULAS[fn](*given)]), function(2, gradients)
    op = CompositeOp(OWN_GRADIENT, forward, [part.value for part in parts], backward=rule.symbol.data)
    return Complex.of(builder, *builder.insert(op))
