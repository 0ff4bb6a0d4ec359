"""Sinks a loop of small kernels into one kernel, and puts its independent rows outside it.

    repeat 500 {                            kernel do (%row) {
      launch(%y, %k, %slope)                  %u, %v = y[%row, 0], y[%row, 1]
      launch(%y, %slope)             =>       %u, %v = for 500, carrying %u, %v { ... }
    }                                         y[%row, 0], y[%row, 1] = %u, %v
                                            }

It comes after bufferization, where a loop is already a plain imperative program: running each launch's points
in turn is that program, with every update in place that was. It takes these steps, each with a file:

1. `nest` reads the loop, and declines it if it holds something that no kernel can.
2. `rows` looks for rows that never meet.
3. `layout` says what to unroll and to keep in registers, and `costs` picks a layout if any pays.
4. `body` writes each launch, and `control` the loops and branches around them, in chunks if they are long.
5. `outline` puts the kernel in the loop's place.

The outermost loop is tried first. If it is declined, those inside it are tried.
"""

from __future__ import annotations

from itertools import count

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.dialects.base import erase, nested_ops, ops_of
from mlgraph.dialects.buffer import CopyOp, InvokeOp, LaunchOp, ProcedureOp, RepeatOp, RepeatWhileOp, SaveOp
from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.locations import is_backward
from mlgraph.dialects.module import all_ops, members
from mlgraph.transforms.base import Pass, Run, insert_like, move_before
from mlgraph.transforms.loops.costs import choose_layout
from mlgraph.transforms.loops.layout import Layout
from mlgraph.transforms.loops.nest import Declined, Reader, line_of
from mlgraph.transforms.loops.outline import Outliner
from mlgraph.transforms.loops.split import SPANS


class SinkLoops(Pass):
    """Turns a loop of small kernels into one kernel, in which each independent row runs every iteration."""

    name = "mlg-sink-loops"
    accepts = ("buffered",)
    optional = True

    def run(self, module: ModuleOp, run: Run) -> None:
        sinker = _Sinker(module, run)
        used = {list(sinker.procedures)[-1]}
        for name, procedure in reversed(
            sinker.procedures.items()
        ):  # callers first: they may take a callee in
            if name in used:
                sinker.sink_in(procedure.block)
                used.update(op.callee.data for op in nested_ops(procedure.block) if isinstance(op, InvokeOp))
        if sinker.has_sunk:
            for name in sinker.procedures.keys() - used:
                erase(sinker.procedures[name])
            launched = {op.kernel.data for op in all_ops(module) if isinstance(op, LaunchOp)}
            for name in sinker.kernels.keys() - launched:
                erase(sinker.kernels[name])


class _Sinker:
    def __init__(self, module: ModuleOp, run: Run) -> None:
        self.kernels = {each.symbol.data: each for each in members(module, KernelOp)}
        self.procedures = {each.symbol.data: each for each in members(module, ProcedureOp)}
        self.has_sunk = False
        self._run = run

    def sink_in(self, block: Block) -> None:
        for op in ops_of(block):
            if not (
                isinstance(op, RepeatOp | RepeatWhileOp) and SPANS not in op.attributes and self._sink(op)
            ):
                for inner in op.blocks:
                    self.sink_in(inner)

    def _sink(self, op: RepeatOp | RepeatWhileOp) -> bool:
        subject = "gradient" if is_backward(op) else "loop"
        reader = Reader(self.kernels, self.procedures)
        try:
            layout = choose_layout(reader.loop(op, {}), self._run.options.target)
        except Declined as reason:
            self._run.remark("not sunk", subject, op, str(reason))
            return False
        for state in reader.copied_states:
            if isinstance(state.owner, Block):  # a callee may have been given a temporary
                insert_like(SaveOp(state, Block()), op)
        outliner = Outliner(op, layout)
        self._run.remark("sunk", subject, op, _describe(layout, outliner.chunks))
        symbol = next(name for n in count(len(self.kernels)) if (name := f"loop_{n}") not in self.kernels)
        self.kernels[symbol] = outliner.replace_loop(symbol)
        move_before(self.kernels[symbol], next(iter(self.procedures.values())))
        self.has_sunk = True
        return True


def _describe(layout: Layout, chunks: int | None) -> str:
    worker = "a vector lane" if layout.worker == "lane" else f"one {layout.worker}"
    rows = f" for each of {layout.rows.total:,} rows" if layout.rows.total > 1 else ""
    launches = "" if chunks == 1 else f", in {chunks:,} chunks" if chunks else ", in chunks"
    copies = [each for each in layout.launches if isinstance(each.op, CopyOp) and each not in layout.unrolled]
    largest = max(copies, key=layout.rows.points_of, default=None)
    copying = f"; {line_of(largest.op)} copies {largest.points:,} elements in it" if largest else ""
    return f"on {worker}{rows}{launches}{copying}"
