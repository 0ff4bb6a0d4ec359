"""Two ordinary xDSL passes."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from mlgraph.dialects.tensor import Builder, ConstantOp, MapOp
from poly.dialect import EvaluateOp


@dataclass(frozen=True)
class LowerPoly(ModulePass):
    """Horner's rule, in `mlg_tensor`. mlgraph then differentiates it, and fuses it into one kernel."""

    name = "poly-lower"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for polynomial in [each for each in op.walk() if isinstance(each, EvaluateOp)]:
            builder, x = Builder.replacing(polynomial), polynomial.x  # new ops inherit its location
            total = builder.full(x.type, 0)
            for number in range(polynomial.coefficients.type.size):
                coefficient = builder.reshape(builder.slice_axis(polynomial.coefficients, 0, number, 1), [])
                scaled = builder.map("multiply", total, x) if number else total
                total = builder.map("add", scaled, builder.broadcast(coefficient, x.type.shape))
            Rewriter.replace_op(polynomial, [], [total])


@dataclass(frozen=True)
class MultiplyByReciprocal(ModulePass):
    """Turns `x / c` into `x * (1 / c)`. That can change the last bit, so mlgraph itself does not do it."""

    name = "poly-multiply-by-reciprocal"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for division in [each for each in op.walk() if isinstance(each, MapOp) and each.fn.data == "divide"]:
            x, divisor = division.operands
            if isinstance(divisor.owner, ConstantOp) and divisor.owner.elements.array.all():
                builder = Builder.replacing(division)
                reciprocal = builder.full(divisor.type, 1 / divisor.owner.elements.array)
                Rewriter.replace_op(division, [], [builder.map("multiply", x, reciprocal)])
