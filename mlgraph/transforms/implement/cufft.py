"""Hands Fourier transforms to cuFFT, which takes up to three axes at the end of a tensor."""

from __future__ import annotations

from math import log2, prod

from mlgraph.core.elements import item_size
from mlgraph.dialects.tensor import CompositeOp, ConcatenateOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.implement.fourier import KINDS, LONGEST_FUSED, signal_shape
from mlgraph.transforms.implement.implementation import Implementation
from mlgraph.transforms.kernel.scheduled import library_call
from mlgraph.transforms.tensor.rewriter import Rewriter

MOST_AXES = 3
# A plan tells its need only on a card. NVIDIA's manual bounds it by this many complex numbers for each point.
WORK_PER_POINT = 8
SLACK_BYTES = 1 << 20  # for what a small plan rounds up
MOST_WORK_BYTES = 256 << 20  # a batch that may need more goes through in shares


def transform_with_cufft(rewriter: Rewriter, op: CompositeOp) -> Value | None:
    (x,), kind, settings, shape = op.inputs, op.symbol.data, op.settings, signal_shape(op)
    axes = [len(shape) + axis for axis in settings["axes"]]
    axes = sorted(axes) if kind == "fft" else [*sorted(axes[:-1]), axes[-1]]
    lengths = [shape[axis] for axis in axes]
    if x.type.device != "gpu" or len(axes) > MOST_AXES or max(lengths) <= LONGEST_FUSED or min(lengths) < 2:
        return None
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes, len(shape)]
    x = rewriter.transpose(x, order[: len(x.type.shape)])
    order = order[: len(op.value.type.shape)]
    result = op.value.type.shaped([op.value.type.shape[axis] for axis in order])

    batch, work = prod(shape) // prod(lengths), WORK_PER_POINT * prod(lengths) * 2 * item_size(result.dtype)
    share = min(batch, max(2, MOST_WORK_BYTES // work // 2 * 2))  # even, so that reals start where a pair may
    workspace = share * work + SLACK_BYTES
    if kind == "irfft":
        x = _hermitian(rewriter, x, lengths)
        workspace += share * x.type.bytes // batch  # for a copy, since cuFFT overwrites this operand
    arguments = {"batch": batch, "share": share, "rank": len(lengths)}
    arguments |= {f"n{number}": n for number, n in enumerate([*lengths, 1, 1][:MOST_AXES])}
    arguments |= {"sign": settings["sign"]} if kind == "fft" else {}
    operations = round((5 if kind == "fft" else 2.5) * prod(shape) * log2(prod(lengths)))
    y = rewriter.add(
        library_call(
            "cufft", kind, [x], [result], arguments, operations=operations, workspace_bytes=workspace
        )
    )
    y = rewriter.transpose(y, [order.index(axis) for axis in range(len(order))])
    return y if settings["scale"] == 1 else rewriter.map("multiply", y, settings["scale"])


def _hermitian(rewriter: Rewriter, x: Value, lengths: list[int]) -> Value:
    """NumPy ignores the part of a half spectrum that no real signal has. cuFFT leaves that undefined."""
    last, n = len(x.type.shape) - 2, lengths[-1]

    def mended(k: int) -> Value:
        plane = mirror = rewriter.slice_axis(x, last, k, 1)
        if len(lengths) == 1:
            return rewriter.pad_axis(rewriter.slice_axis(plane, last + 1, 0, 1), last + 1, 0, 2)
        for axis, size in enumerate(lengths[:-1], last + 1 - len(lengths)):
            ends = (
                rewriter.slice_axis(mirror, axis, 0, 1),
                rewriter.slice_axis(mirror, axis, size - 1, size - 1, -1),
            )
            mirror = rewriter.add(ConcatenateOp(ends, axis))
        signs = rewriter.broadcast(rewriter.full(x.type.shaped((2,)), [1, -1]), plane.type.shape)
        return rewriter.map(
            "multiply", rewriter.map("add", plane, rewriter.map("multiply", mirror, signs)), 0.5
        )

    between = [rewriter.slice_axis(x, last, 1, (n - 1) // 2)] if n > 2 else []
    return rewriter.add(ConcatenateOp([mended(0), *between, *([] if n % 2 else [mended(n // 2)])], last))


IMPLEMENTATIONS = tuple(
    Implementation("use-cufft", "hand Fourier transforms to cuFFT", kind, transform_with_cufft)
    for kind in KINDS
)
