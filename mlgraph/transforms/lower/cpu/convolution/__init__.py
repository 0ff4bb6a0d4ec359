"""The schedule for convolutions, which unfolds nothing outside the cache.

A task owns a block of the result, which it keeps in a local. For each block of the channels and taps it
stages a patch of the input, with any fused work and the padding, and calls a register-tiled routine of the
prelude on it. The rest of the kernel then reads the block.

A layer and its input's gradient have many positions and few taps. The filter's gradient has the opposite,
since its "filter" is a whole image. So a patch is laid out for one or the other (`by_positions`, `by_taps`),
and `tiling` picks. Both follow the rows of the images as they lie, so every layer keeps the program's layout.
"""

from __future__ import annotations

from mlgraph.core.target import Target
from mlgraph.dialects.kernel import KernelOp
from mlgraph.transforms.lower.cpu.convolution.by_positions import ByPositions
from mlgraph.transforms.lower.cpu.convolution.by_taps import ByTaps
from mlgraph.transforms.lower.cpu.convolution.schedule import convolution_in
from mlgraph.transforms.lower.cpu.convolution.tiling import choose_tiling


def lower_convolution(kernel: KernelOp, target: Target) -> None:
    op = convolution_in(kernel)
    tiling = choose_tiling(op.geometry, target, op.value.type.dtype)
    schedule = (ByPositions if tiling.vectors == "positions" else ByTaps)(kernel, tiling)
    schedule.write()
    schedule.task.finish("convolution")
