"""Lowers kernels to tasks of explicit loops, with the innermost marked for the C compiler to vectorise.

A kernel comes with a domain of independent points, and reductions whose order is free. A schedule cuts the
domain into tasks, and picks the dimension that vector lanes run along. For a sum of rows:

    do (%row) {                         do (%task) { for %row in its share {
      %s = reduction do (%j) {...}  =>    for %block { for %lane, as a vector { partial[%lane] += ... } }
      store %s                            fold the partials in halves; store
    }                                   } }

Tasks are cut by shape alone, and none shares a sum with another, so the thread count changes no bit.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.target import Target
from mlgraph.dialects.kernel import ConvolveOp, KernelOp, ProductOp, ReductionOp, is_hint
from mlgraph.dialects.module import members
from mlgraph.transforms.base import Pass, Run, take_block
from mlgraph.transforms.kernel.builder import remove_unused, writes_memory
from mlgraph.transforms.kernel.extents import assuming_hints
from mlgraph.transforms.lower.cpu.convolution import lower_convolution
from mlgraph.transforms.lower.cpu.dots import Dots
from mlgraph.transforms.lower.cpu.lanes import lower_across_lanes
from mlgraph.transforms.lower.cpu.loops import lower_loop
from mlgraph.transforms.lower.cpu.maps import lower_map
from mlgraph.transforms.lower.cpu.prefetching import is_narrow_product, prefetch_streams
from mlgraph.transforms.lower.cpu.product import lower_product
from mlgraph.transforms.lower.cpu.rows import lower_along_rows, suits_rows
from mlgraph.transforms.lower.cpu.tasks import LooseLoops
from mlgraph.transforms.lower.cpu.windows import lower_windows, row_of_windows
from mlgraph.transforms.lower.cpu.workarounds import work_around_gcc


class LowerToCpu(Pass):
    """Chooses a schedule for each CPU kernel, and writes out its loops."""

    name = "mlg-lower-to-cpu"
    accepts = ("buffered", "lowered")
    completes = "lowered"
    switches: ClassVar[dict[str, str]] = {"prefetch": "ask ahead for a matrix that a product reads only once"}

    def run(self, module: ModuleOp, run: Run) -> None:
        for kernel in members(module, KernelOp):
            if kernel.device.data != "cpu" or kernel.schedule:
                continue
            prefetches = run.allows("prefetch") and is_narrow_product(kernel)
            if not _lower_assuming_hints(kernel, run.options.target):
                _lower(kernel, run.options.target)
            if prefetches:
                prefetch_streams(kernel)
            work_around_gcc(kernel.block)


def _lower(kernel: KernelOp, target: Target) -> None:
    if kernel.holds:
        lower_loop(kernel)
    elif any(isinstance(op, ProductOp) for op in kernel.block.ops):
        if (dots := Dots(kernel, target)).is_quicker:
            dots.write()
        else:
            lower_product(kernel, target)
    elif any(isinstance(op, ConvolveOp) for op in kernel.block.ops):
        lower_convolution(kernel, target)
    elif row := row_of_windows(kernel):
        lower_windows(kernel, row, target)
    elif not any(isinstance(op, ReductionOp) for op in kernel.block.ops):
        lower_map(kernel)
    elif suits_rows(kernel):
        lower_along_rows(kernel)
    else:
        lower_across_lanes(kernel)


def _lower_assuming_hints(kernel: KernelOp, target: Target) -> bool:
    """Without the masks of its padding, if it has some and the loops never reach that."""
    if kernel.holds or (block := assuming_hints(kernel.block)) is None:
        return False
    remove_unused(block, keeps=lambda op: is_hint(op) or writes_memory(op))
    trial = KernelOp(block, **kernel.properties)
    if len(trial.domain) == 1 and row_of_windows(trial):  # which reads ahead
        return False
    try:
        _lower(trial, target)
    except LooseLoops:
        return False
    take_block(kernel).drop_all_references()
    kernel.regions[0].add_block(take_block(trial))
    kernel.properties.update(trial.properties)
    return True
