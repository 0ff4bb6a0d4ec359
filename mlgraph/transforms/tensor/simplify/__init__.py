"""Rewrites that make the tensor program smaller. spec/numbers.md says which of them may round differently."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.module import all_ops
from mlgraph.dialects.tensor.complex import COMPLEX_BINDINGS
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.tensor.dead_code import remove_dead_code
from mlgraph.transforms.tensor.reads_first import put_reads_first
from mlgraph.transforms.tensor.rewriter import Rewriter
from mlgraph.transforms.tensor.simplify import algebra, contractions, control, pairs, ranges, views
from mlgraph.transforms.tensor.simplify.layouts import choose_layouts
from mlgraph.transforms.tensor.simplify.parts import narrow_to_parts
from mlgraph.transforms.tensor.write_through import WRITE_THROUGH


class Simplify(Pass):
    """Folds constants, composes views, finds contractions, tidies loops, and drops what is unused."""

    name = "mlg-simplify"
    accepts = ("tensor", "optimized")
    optional = True
    switches: ClassVar[dict[str, str]] = {
        "share-equal-ops": "compute equal operations once",
        "fold-constants": "compute operations on constants while compiling",
        "algebra": "drop operations that change no bit",
        "expand-powers": "turn small powers into products and roots",
        "compose-views": "merge reshapes, transposes, slices and broadcasts",
        "delay-broadcasts": "do elementwise work before a broadcast and not after it",
        "choose-layouts": "keep images in the layout of the convolutions between one layer and the next",
        "find-contractions": "turn a broadcast, multiply and sum into a matrix product",
        "prove-indices": "drop index checks that cannot fail",
        "simplify-control": "resolve known branches, and stop carrying values that a loop leaves alone",
        "hoist-invariants": "move work that does not depend on the iteration out of its loop",
        "narrow-to-parts": "ahead of a gradient, compute only the parts of a value that are read",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        has_gradients = any(isinstance(op, Derivative) for op in all_ops(module))
        rules = [*algebra.RULES, *views.RULES, *control.rules(has_gradients), *ranges.RULES]
        rules += pairs.RULES if COMPLEX_BINDINGS in module.attributes else ()
        # A contraction's gradient spreads NaN from a masked row, where that of a multiply and a sum does not.
        rules += [WRITE_THROUGH] if has_gradients else contractions.RULES
        Rewriter(rules, run).rewrite_module(module)
        remove_dead_code(module)
        if choose_layouts(module, run):
            Rewriter(rules, run).rewrite_module(module)
            remove_dead_code(module)
        if has_gradients:  # which cost what each op touches, and not what is left of it after fusion
            put_reads_first(module, run)
            narrow_to_parts(module, run)
