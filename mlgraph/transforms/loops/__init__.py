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
3. `layout` picks what runs a row, what to unroll and what to keep in registers, or declines if nothing pays.
4. `body` writes each launch, and `control` the loops and branches around them, in chunks if they are long.
5. `outline` puts the kernel in the loop's place.

The outermost loop is tried first. If it is declined, those inside it are tried.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.dialects.base import erase, nested_ops, ops_of
from mlgraph.dialects.buffer import InvokeOp, LaunchOp, ProcedureOp, RepeatOp, RepeatWhileOp
from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.locations import is_backward
from mlgraph.dialects.module import all_ops, members
from mlgraph.transforms.base import Pass, Run, move_before
from mlgraph.transforms.loops.layout import Layout, choose_layout
from mlgraph.transforms.loops.nest import Declined, Reader
from mlgraph.transforms.loops.outline import Outliner


class SinkLoops(Pass):
    """Turns a loop of small kernels into one kernel, in which each independent row runs all the iterations."""

    name = "mlg-sink-loops"
    accepts = ("buffered",)
    optional = True

    def run(self, module: ModuleOp, run: Run) -> None:
        kernels = {each.symbol.data: each for each in members(module, KernelOp)}
        procedures = {each.symbol.data: each for each in members(module, ProcedureOp)}
        first, *_ = procedures.values()
        used = {list(procedures)[-1]}

        def sink_in(block: Block) -> Iterator[KernelOp]:
            for op in ops_of(block):
                if isinstance(op, RepeatOp | RepeatWhileOp):
                    subject = "gradient" if is_backward(op) else "loop"
                    try:
                        layout = choose_layout(Reader(kernels, procedures).loop(op, {}), run.options.target)
                    except Declined as reason:
                        run.remark("not sunk", subject, op, str(reason))
                    else:
                        outliner = Outliner(op, layout)
                        run.remark("sunk", subject, op, _describe(layout, outliner.chunks))
                        yield outliner.replace_loop(f"loop_{len(kernels)}")
                        continue
                for inner in op.blocks:
                    yield from sink_in(inner)

        for name, procedure in reversed(procedures.items()):  # callers first, since they may take a callee in
            for kernel in sink_in(procedure.block) if name in used else ():
                kernels[kernel.symbol.data] = kernel
                move_before(kernel, first)
            if name in used:
                used.update(op.callee.data for op in nested_ops(procedure.block) if isinstance(op, InvokeOp))
        for name in procedures.keys() - used:
            erase(procedures[name])
        for name in kernels.keys() - {op.kernel.data for op in all_ops(module) if isinstance(op, LaunchOp)}:
            erase(kernels[name])


def _describe(layout: Layout, chunks: int | None) -> str:
    worker = {"core": "one core", "lane": "a vector lane", "thread": "a thread", "block": "a block"}[
        layout.worker
    ]
    rows = f" for each of {layout.rows.total:,} rows" * (layout.rows.total > 1)
    return f"on {worker}{rows}" + (f", in {f'{chunks:,} ' if chunks else ''}chunks" if chunks != 1 else "")
