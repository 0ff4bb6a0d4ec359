"""Picks a way to compute each composite: a schedule of its own, a library call, or its decomposition.

    %order = mlg_tensor.composite(%x) {symbol = "argsort", callee = "argsort.decomposition"}

becomes, if an implementation below takes it,

    %order, %scratch = mlg_kernel.scheduled(%x) {symbol = "argsort", schedule = "sort"} do (...) { ... }

and otherwise a call of its `callee`, which is inlined and fused like any other. That decomposition is
the composite's meaning, so `--disable` with an implementation's name gives the oracle to test it against.
A primitive may have implementations too. If none takes it, fusion writes its kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.base import nested_ops
from mlgraph.dialects.module import all_ops, entry_of, functions_of
from mlgraph.dialects.tensor import CallOp, CompositeOp, ContractOp, FuncOp
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.implement import attention, cufft, fourier, large_matrices, small_matrices, sorting
from mlgraph.transforms.implement.cublas import multiply_with_cublas
from mlgraph.transforms.implement.implementation import Implementation
from mlgraph.transforms.implement.join import join_kernels
from mlgraph.transforms.tensor.dead_code import remove_dead_code
from mlgraph.transforms.tensor.decompose import Decompose
from mlgraph.transforms.tensor.inline import Inline
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule

# The first that does not decline is taken.
IMPLEMENTATIONS = (
    *attention.IMPLEMENTATIONS,
    *sorting.IMPLEMENTATIONS,
    *small_matrices.IMPLEMENTATIONS,
    *large_matrices.IMPLEMENTATIONS,
    *fourier.IMPLEMENTATIONS,
    *cufft.IMPLEMENTATIONS,
    Implementation("use-cublas", "hand large matrix products to cuBLAS", ContractOp, multiply_with_cublas),
)


def needs_implementing(module: ModuleOp) -> bool:
    """Whether the module holds an op that fusion cannot write a kernel for."""
    kinds = {CompositeOp, *(each.of for each in IMPLEMENTATIONS if each.name is None)}
    return any(type(op) in kinds for op in all_ops(module))


class Implement(Pass):
    """Replaces each composite by a schedule, a library call or its decomposition."""

    name = "mlg-implement"
    accepts = ("placed",)
    switches: ClassVar[dict[str, str]] = {each.name: each.purpose for each in IMPLEMENTATIONS if each.name}

    def run(self, module: ModuleOp, run: Run) -> None:
        functions = functions_of(module)
        decomposed: list[CompositeOp] = []

        def decompose(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value]:
            decomposed.append(op)
            return rewriter.insert(CallOp(functions[op.callee.data], op.inputs))

        rules = (*(each.rule for each in IMPLEMENTATIONS), Rule(None, (CompositeOp,), decompose))
        before = set(all_ops(module))
        rewriter = Rewriter(rules, run, shares=False)
        rounds = 0
        # The composites in a decomposition wait until it is used and inlined, and their operands are known.
        while not rounds or decomposed:
            rounds += 1
            decomposed.clear()
            for function in _called_from(entry_of(module), functions):
                rewriter.rewrite_function(function)
            if decomposed:
                Inline().run(module, run)
        built = [op for op in all_ops(module) if op not in before]
        if rounds > 1 or any(isinstance(op, Primitive) for op in built):
            Decompose().run(module, run)  # an implementation may be made of any primitives
        elif built or rewriter.has_fired:
            remove_dead_code(module)
        if built and run.allows("fuse-consumers"):
            join_kernels(list(all_ops(module)))


def _called_from(entry: FuncOp, functions: Mapping[str, FuncOp]) -> list[FuncOp]:
    found = [entry]
    for function in found:
        callees = (functions[op.callee.data] for op in nested_ops(function.block) if isinstance(op, CallOp))
        found += [each for each in dict.fromkeys(callees) if each not in found]
    return found
