"""Puts ops into the forms and the order in which they fuse best."""

from __future__ import annotations

from functools import partial, reduce

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.tensor import ReduceOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.fuse.masks import take_masks_from_results
from mlgraph.transforms.fuse.windows import unrolled_taps
from mlgraph.transforms.tensor.dead_code import remove_dead_code
from mlgraph.transforms.tensor.decompose import frame_of
from mlgraph.transforms.tensor.reads_first import put_reads_first
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule

LONGEST_UNROLLED = 4
SMALLEST_WORTHWHILE = 8192  # elements. Below this the kernels that a rewrite may add cost more than it saves.


def prepare(module: ModuleOp, run: Run) -> None:
    if run.allows("mask-from-result"):
        take_masks_from_results(module, run)
    rewriter = Rewriter([Rule("unroll-reductions", (ReduceOp,), _unroll)], run, shares=False)
    rewriter.rewrite_module(module)
    if rewriter.has_fired:
        remove_dead_code(module)
    put_reads_first(module, run)


def _unroll(rewriter: Rewriter, op: ReduceOp) -> Value | None:
    frame = frame_of(op.x.type.shape, op.axes.data)
    if frame[1] > LONGEST_UNROLLED or op.x.type.size < SMALLEST_WORTHWHILE or unrolled_taps(op):
        return None
    x = rewriter.reshape(op.x, frame)
    terms = [rewriter.slice_axis(x, 1, step, 1) for step in range(frame[1])]
    return rewriter.reshape(
        reduce(partial(rewriter.map, REDUCTIONS[op.kind.data].function), terms), op.type.shape
    )
