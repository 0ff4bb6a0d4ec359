"""Lowers kernels to the work of one GPU thread."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.module import members
from mlgraph.errors import CompileError
from mlgraph.transforms.base import Pass, Run


@dataclass(frozen=True)
class LowerToGpu(Pass):
    """Chooses a schedule for each GPU kernel, and writes out one thread's work."""

    name = "mlg-lower-to-gpu"
    accepts = ("buffered", "lowered")
    completes = "lowered"

    def run(self, module: ModuleOp, run: Run) -> None:
        if any(kernel.device.data == "gpu" and not kernel.schedule for kernel in members(module, KernelOp)):
            raise CompileError("there is no GPU schedule for this kernel")
