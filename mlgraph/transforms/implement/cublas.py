"""Hands large products to cuBLAS, which reads slices and transposes of an operand where they lie."""

from __future__ import annotations

from math import prod

from mlgraph.core.target import Target
from mlgraph.dialects.tensor import ContractOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.implement.layouts import Layout, where_it_lies
from mlgraph.transforms.kernel.scheduled import library_call
from mlgraph.transforms.tensor.rewriter import Rewriter

# For each multiprocessor: about ten microseconds, to hide one more launch.
LEAST_OPERATIONS = {"f32": 1 << 21, "f64": 1 << 19}
SHORTEST_SIDE = 128  # narrower products wait for memory, so fusion gains more than a better tile


def multiply_with_cublas(rewriter: Rewriter, op: ContractOp) -> Value | None:
    target, (batch, rows, columns, depth) = rewriter.run.options.target, op.sizes
    operations = 2 * prod(op.sizes)
    if op.type.device != "gpu" or op.type.dtype not in LEAST_OPERATIONS or max(op.sizes) >= 2**31:
        return None
    if operations < LEAST_OPERATIONS[op.type.dtype] * target.busy_blocks or min(op.sizes[1:]) < SHORTEST_SIDE:
        return None
    # Our rows are cuBLAS's columns, so it computes the transpose: the right operand times the left.
    a, a_layout = where_it_lies(op.right, batch, depth, columns)
    b, b_layout = where_it_lies(op.left, batch, rows, depth)
    arguments = {"batch": batch, "m": columns, "n": rows, "k": depth}
    for name, layout in zip("abc", (a_layout, b_layout, Layout(0, 0, columns, rows * columns))):
        arguments |= {f"{name}_{key}": number for key, number in layout._asdict().items()}
    return rewriter.add(
        library_call(
            "cublas",
            "gemm",
            [a, b],
            [op.type],
            arguments,
            operations=operations,
            workspace_bytes=_workspace(target),
        )
    )


def _workspace(target: Target) -> int:
    """What NVIDIA advises. With none, each call would allocate its own."""
    return 32 << 20 if target.gpu_architecture >= 90 else 4 << 20
