"""Turns complex tensors into real ones, so that no later pass and no kernel knows of them."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.base import nested_ops
from mlgraph.dialects.module import functions_of
from mlgraph.dialects.tensor import FuncOp
from mlgraph.dialects.tensor.complex import holds_complex
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.derive import AnchorVariables


class LowerComplex(Pass):
    """Computes with real and imaginary parts. Between functions and in loops they lie in a last axis of 2."""

    name = "mlg-lower-complex"
    accepts = ("tensor",)

    def run(self, module: ModuleOp, run: Run) -> None:
        if any(map(_has_complex, functions_of(module).values())):
            from mlgraph.transforms.complex.lowering import lower_module  # few programs need it

            AnchorVariables().run(module, run)  # a variable must stay one value, with both its parts
            lower_module(module)


def _has_complex(function: FuncOp) -> bool:
    results = (value for op in nested_ops(function.block) for value in op.results)
    return any(map(holds_complex, function.block.args)) or any(map(holds_complex, results))
