"""Lowers kernels to the work of one GPU thread. Every choice depends on the shapes and the target alone.

A schedule maps the kernel's points to blocks and threads, so that neighbouring threads touch neighbouring
memory, and then copies the body with each index in terms of the thread's number. For a sum of rows:

    do (%row) {                         do () { %row, %member = this thread's group, and its place in it
      %s = reduction do (%j) {...}  =>    %mine = for %j in %member, %member + size, ... carrying a total
      store %s                            combine by shuffles, then through shared memory; one member stores
    }                                   }
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.target import TENSOR_CORES
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import ops_of
from mlgraph.dialects.kernel import KernelOp, ProductOp, ReductionOp
from mlgraph.dialects.module import members
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.lower.gpu.loops import lower_loop
from mlgraph.transforms.lower.gpu.maps import lower_map, lower_scatter
from mlgraph.transforms.lower.gpu.product import lower_product
from mlgraph.transforms.lower.gpu.reductions import lower_reductions
from mlgraph.transforms.lower.gpu.tensor_product import format_of, lower_tensor_product


class LowerToGpu(Pass):
    """Chooses a schedule for each GPU kernel, and writes out one thread's work."""

    name = "mlg-lower-to-gpu"
    accepts = ("buffered", "lowered")
    completes = "lowered"
    switches: ClassVar[dict[str, str]] = {
        "keep-rows": "keep a row in a GPU's registers, and not read it once for each reduction",
        TENSOR_CORES: "multiply on a GPU's tensor cores in products, convolutions and attention",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        for kernel in members(module, KernelOp):
            if kernel.device.data == "gpu" and not kernel.schedule:
                _lower(kernel, run)


def _lower(kernel: KernelOp, run: Run) -> None:
    ops, target = ops_of(kernel.block), run.options.target
    reductions = [op for op in ops if isinstance(op, ReductionOp)]
    if kernel.holds:
        lower_loop(kernel, target)
    elif product := next((op for op in ops if isinstance(op, ProductOp)), None):
        if format_ := format_of(kernel, product, run.options):
            run.remark("rewrite", TENSOR_CORES, kernel)
            lower_tensor_product(kernel, product, format_, run.options)
        else:
            lower_product(kernel, product, target)
    elif not reductions:
        lower_map(kernel, target)
    elif len(reductions) == 1 and reductions[0].order == Text("scatter") and not reductions[0].inputs:
        lower_scatter(kernel, reductions[0], target)
    else:
        lower_reductions(kernel, reductions, run)
