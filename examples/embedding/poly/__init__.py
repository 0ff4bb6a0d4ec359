"""A toolchain on top of mlgraph: a dialect, its lowering, and an optimisation. It uses public names only."""

from xdsl.universe import Universe

from poly.dialect import POLY, EvaluateOp
from poly.passes import LowerPoly, MultiplyByReciprocal

__all__ = ["POLY", "UNIVERSE", "EvaluateOp", "LowerPoly", "MultiplyByReciprocal"]

UNIVERSE = Universe(
    all_dialects={POLY.name: lambda: POLY},
    all_passes={LowerPoly.name: lambda: LowerPoly, MultiplyByReciprocal.name: lambda: MultiplyByReciprocal},
)
