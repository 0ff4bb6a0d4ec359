"""Fusion: from ops on whole tensors to kernels that say what happens at one point.

    %e = map(%x) "exp"                  %y = fused(%x) do (%row) {
    %s = reduce(%e) "sum"         =>      %s = reduction do (%j) { kept[%j] = exp(x[%row, %j]); yield it }
    %y = map(%e, %s) "divide"             reduction do (%j) { y[%row, %j] = kept[%j] / %s }
                                        }

It takes four steps, each with a file of its own.

1. `prepare` rewrites ops into forms that fuse better.
2. `roots` picks the values that are computed in their own right. The rest are computed again wherever they
   are read, and views become index arithmetic. This fuses producers into their consumers.
   `overwrites` adds to them whatever would otherwise read a tensor after it is updated in place.
3. `groups` picks the roots that share a kernel. This fuses consumers into their producers, and siblings.
4. `kernels` writes each group's loops, and `body` the scalar ops inside them.

With run-time sizes, `tensor/extents` first finds the part of each value that matters, and `hints` tells each
kernel. The ops stay where they are until every kernel is written, so each step reads the same program.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.dialects.base import erase, ops_of
from mlgraph.dialects.kernel import Body
from mlgraph.dialects.module import entry_of, functions_of
from mlgraph.dialects.tensor import AssertOp, CheckIndexOp, ConstantOp, EmptyOp, FuncOp
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run, move_before
from mlgraph.transforms.fuse.groups import group_roots
from mlgraph.transforms.fuse.kernels import build_kernel
from mlgraph.transforms.fuse.overwrites import roots_around_overwrites
from mlgraph.transforms.fuse.prepare import prepare
from mlgraph.transforms.fuse.roots import Roots
from mlgraph.transforms.implement import Implement, needs_implementing
from mlgraph.transforms.tensor.extents import Reach


class Fuse(Pass):
    """Turns primitives into kernels with scalar bodies, storing as little between them as it can."""

    name = "mlg-fuse"
    accepts = ("placed",)
    completes = "fused"
    switches: ClassVar[dict[str, str]] = {
        "fuse-producers": "compute elementwise values inside the kernel that reads them",
        "fuse-consumers": "put what follows a reduction, a product or a stored value into its kernel",
        "fuse-siblings": "put independent work of one shape into one kernel",
        "reads-first": "move an update behind the work that still reads the old value",
        "blend-updates": "write a large update that reads its own tensor as one pass into a new one",
        "unroll-reductions": "write a reduction of a few elements as elementwise work",
        "mask-from-result": "find where a relu's gradient is zero from its result, if that is kept anyway",
        "split-sparse-rows": "share the work of a sparse matrix's long rows among threads",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        if needs_implementing(module):
            Implement().run(module, run)  # a list of passes need not name it
        prepare(module, run)
        entry = entry_of(module)
        for function in functions_of(module).values():
            roots = roots_around_overwrites(function, function is entry, Reach(function), run)
            computed: dict[Value, Value] = {}
            _fuse_block(function.block, roots, computed, run)
            for value, result in computed.items():
                value.replace_all_uses_with(result)
            _erase_fused(function.block)


def _fuse_block(block: Block, roots: Roots, computed: dict[Value, Value], run: Run) -> None:
    ops = ops_of(block)
    for op in ops:
        if (
            isinstance(op, ConstantOp | EmptyOp)
            and op is not block.first_op
            and op.value not in roots.by_value
        ):
            move_before(op, block.first_op)  # kernels may move ahead of where these stand
        for inner in () if isinstance(op, Body) else op.blocks:
            _fuse_block(inner, roots, computed, run)
    for group in group_roots(ops, roots, _overwritten_by(block), run):
        build_kernel(group, roots, computed, run)


def _overwritten_by(block: Block) -> dict[Value, Value]:
    """For each new value of a state or a carry, the old one whose memory it would like."""
    parent = block.parent_op()
    if isinstance(parent, FuncOp):
        reads = parent.read_states
        pairs = [(new, reads[name]) for name, new in parent.written_states.items()]
    else:
        pairs = list(zip(yielded(block), parent.carried)) if isinstance(parent, Loop) else []
    return {without_reshapes(new): old for new, old in pairs}


def _erase_fused(block: Block) -> None:
    for op in reversed(ops_of(block)):
        if isinstance(op, Primitive | CheckIndexOp | AssertOp):
            if not any(result.uses for result in op.results):
                erase(op)
        elif not isinstance(op, Body):
            for inner in op.blocks:
                _erase_fused(inner)
