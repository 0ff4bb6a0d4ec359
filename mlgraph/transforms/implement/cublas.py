"""Hands large products to cuBLAS, which reads slices and transposes of an operand where they lie.

It reads halves as they are, behind the casts that widen them, and writes halves if nothing reads more.
A product with run-time sizes stays ours, since the sizes of a call are fixed once it is in a graph.
"""

from __future__ import annotations

from math import prod

from mlgraph.core.elements import is_half, item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.gpu import VECTOR_BYTES
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.tensor import BroadcastOp, ContractOp, FuncOp, ReshapeOp, TransposeOp
from mlgraph.dialects.tensor.ops import half_behind
from mlgraph.dialects.tensor.padding import is_padding_mask
from mlgraph.dialects.types import Value
from mlgraph.transforms.implement.layouts import Layout, where_it_lies
from mlgraph.transforms.kernel.hints import idle_terms
from mlgraph.transforms.kernel.scheduled import library_call
from mlgraph.transforms.tensor.extents import Reach
from mlgraph.transforms.tensor.precision import is_only_narrowed, rounding_of
from mlgraph.transforms.tensor.rewriter import Rewriter

# For each multiprocessor: about ten microseconds, to hide one more launch.
LEAST_OPERATIONS = {"f32": 1 << 21, "f64": 1 << 19}
SHORTEST_SIDE = 128  # narrower products wait for memory, so fusion gains more than a better tile
# Of a product that repays a padded copy. These two are estimates, from an H100's published rates.
SHORTEST_PADDED_SIDE, LEAST_PADDED_OPERATIONS = 512, 1 << 32


def multiply_with_cublas(rewriter: Rewriter, op: ContractOp) -> Value | None:
    options, operations = rewriter.run.options, 2 * prod(op.sizes)
    if op.type.device != "gpu" or op.type.dtype not in LEAST_OPERATIONS or max(op.sizes) >= 2**31:
        return None
    least = LEAST_OPERATIONS[op.type.dtype] * options.target.busy_blocks
    if operations < least or min(op.sizes[1:]) < SHORTEST_SIDE:
        return None
    if _has_run_time_sizes(op, rewriter.analyses[multiply_with_cublas]):
        why = "it has run-time sizes, and cuBLAS would take the time of their bounds"
        rewriter.run.remark("unfused", "a large product, kept from cuBLAS", op, why)
        return None
    left, right = (_unwidened(rewriter, each) for each in op.inputs)
    dtype = left.type.dtype
    if dtype != right.type.dtype or (dtype == "bf16" and not options.target.has_tensor_cores):
        left, right, dtype = op.left, op.right, op.type.dtype
    if not is_half(dtype) and rounding_of(op, options) != "tf32":
        return _gemm(rewriter, "gemm", left, right, dtype)
    batch, *sides = op.sizes
    if batch == 1 and min(sides) >= SHORTEST_PADDED_SIDE and operations >= LEAST_PADDED_OPERATIONS:
        left, right = _aligned(rewriter, left, right)
    product = _gemm(rewriter, "gemm_ex", left, right, dtype if is_only_narrowed(op.value, dtype) else "f32")
    for axis in range(len(op.type.shape))[-2:]:
        product = rewriter.slice_axis(product, axis, 0, op.type.shape[axis])
    return rewriter.cast(product, "f32")


def _has_run_time_sizes(op: ContractOp, known: dict[Op, bool]) -> bool:
    """One analysis answers for all the products of a function."""
    if op not in known:
        function = op.parent_op()
        while not isinstance(function, FuncOp):
            assert function is not None
            function = function.parent_op()
        products = _products_in(function)
        known.update(dict.fromkeys(products, False))
        if any(map(is_padding_mask, nested_ops(function.block))):
            copy = function.clone()  # since the analysis takes masks away
            copies, reach = _products_in(copy), Reach(copy)
            known.update((x, _skips_padding(each, reach)) for x, each in zip(products, copies))
    return known[op]


def _products_in(function: FuncOp) -> list[ContractOp]:
    return [op for op in nested_ops(function.block) if isinstance(op, ContractOp)]


def _skips_padding(op: ContractOp, reach: Reach) -> bool:
    """Whether its own kernel would leave out some results, or some terms of their sums."""
    if op.parent is None:  # made anew, with the masks of its rows behind it
        return True
    return bool(reach.of(op.value) or idle_terms(op, 0, Index.of(Symbol(op.left.type.size))))


def _unwidened(rewriter: Rewriter, x: Value) -> Value:
    """`mlg-decompose` leaves a widening cast behind a view only if there is a broadcast between."""
    view = x.owner
    if isinstance(view, BroadcastOp | ReshapeOp | TransposeOp):
        source = _unwidened(rewriter, view.x)
        return x if source is view.x else rewriter.retyped(view, [source], source.type.dtype)
    return half_behind(x) or x


def _aligned(rewriter: Rewriter, left: Value, right: Value) -> tuple[Value, Value]:
    """Pad with zeros until each matrix has lines of whole vectors, as cuBLAS's fast kernels need.

    A vocabulary of 50,257 words is the usual reason. The padding goes beneath a transpose, so that the
    gradient's products share it.
    """
    width = VECTOR_BYTES // item_size(left.type.dtype)
    (rows, depth), columns = left.type.shape[-2:], right.type.shape[-1]
    flips = [where_it_lies(x, 1, *x.type.shape[-2:])[1].transposed for x in (left, right)]
    rows += -rows % width if flips[0] else 0
    depth += -depth % width if flips[1] or not flips[0] else 0
    columns += -columns % width

    def padded(x: Value, is_flipped: int, *sizes: int) -> Value:
        if x.type.shape[-2:] == sizes:
            return x
        if is_flipped:
            return rewriter.swap_last(padded(rewriter.swap_last(x), False, *sizes[::-1]))
        for axis, size in enumerate(sizes, len(x.type.shape) - 2):
            x = rewriter.pad_axis(x, axis, 0, size)
        return x

    return padded(left, flips[0], rows, depth), padded(right, flips[1], depth, columns)


def _gemm(rewriter: Rewriter, function: str, left: Value, right: Value, dtype: str) -> Value:
    *leading, rows, depth = left.type.shape
    batch, columns = prod(leading), right.type.shape[-1]
    # Our rows are cuBLAS's columns, so it computes the transpose: the right operand times the left.
    a, a_layout = where_it_lies(right, batch, depth, columns)
    b, b_layout = where_it_lies(left, batch, rows, depth)
    arguments = {"batch": batch, "m": columns, "n": rows, "k": depth}
    for name, layout in zip("abc", (a_layout, b_layout, Layout(0, 0, columns, rows * columns))):
        arguments |= {f"{name}_{key}": number for key, number in layout._asdict().items()}
    return rewriter.add(
        library_call(
            "cublas",
            function,
            [a, b],
            [left.type.shaped((*leading, rows, columns)).typed(dtype)],
            arguments,
            operations=2 * batch * rows * columns * depth,
            workspace_bytes=_workspace(rewriter.run.options.target),
        )
    )


def _workspace(target: Target) -> int:
    """What NVIDIA advises. With none, each call would allocate its own."""
    return 32 << 20 if target.gpu_architecture >= 90 else 4 << 20
