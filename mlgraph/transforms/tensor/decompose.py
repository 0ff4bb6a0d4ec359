"""Rewrites what no single kernel can do well into what one can, by the shapes and the target alone.

    %s = reduce(%x: f32[1048576])   =>      %parts = reduce(reshape(%x): f32[128, 8192]) {axes = [1]}
                                            %s = reduce(%parts)

A kernel is parallel over the elements of its result. So an op with a long axis and a small result is cut
into chunks, which are worked on in parallel and combined by a second op. The rewriter visits that one in
turn. The cuts never depend on the number of threads, and so neither do the bits.

Afterwards no op works on an empty tensor, every reduction is over one run of axes and of a length that
suits its device, and every contraction is of `f32` or `f64` and worth tiling. A composite's decomposition
is something else: see `transforms/implement`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.elements import is_float, item_size
from mlgraph.core.target import Target
from mlgraph.dialects.attributes import Int
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.tensor import (
    TENSOR,
    ArgReduceOp,
    AssertOp,
    CastOp,
    CheckIndexOp,
    ConcatenateOp,
    ContractOp,
    ConvolutionOp,
    CumsumOp,
    EmptyOp,
    GatherOp,
    IotaOp,
    MapOp,
    PadOp,
    ReduceOp,
    Scan,
    ScanOp,
    ScatterOp,
    SparseProductOp,
    TransposeOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import DISTINCT, without_reshapes
from mlgraph.dialects.tensor.ops import Primitive, half_behind, uniform_value
from mlgraph.dialects.tensor.padding import Axes, Extent, Extents, cleared_outside, masked
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.kernel.combiners import LONGEST_DOT
from mlgraph.transforms.tensor import halves
from mlgraph.transforms.tensor.affine import are_distinct
from mlgraph.transforms.tensor.convolutions import merge_axes, split_convolution, unfold
from mlgraph.transforms.tensor.dead_code import remove_dead_code
from mlgraph.transforms.tensor.repeats import last_repeats
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule
from mlgraph.transforms.tensor.simplify.views import COMPOSING_RULES
from mlgraph.transforms.tensor.write_through import WRITE_THROUGH

AGREED = "mlg.agreed"  # on a scatter whose repeats of an index all store the same
GPU_SCAN_LENGTH = 32  # elements that one thread scans in a row
SHORTEST_ROW = 256  # of a stage of a reduction that is worth ending at a run-time size
MOST_F32_REPEATS = 256  # additions to the average element of a scatter's result


class Decompose(Pass):
    """Splits long reductions, scans and products into stages, and removes work on empty tensors."""

    name = "mlg-decompose"
    accepts = ("placed",)
    switches: ClassVar[dict[str, str]] = {
        "direct-convolutions": "convolve without storing the input's windows as a matrix",
        "split-products": "cut the inner dimension of a product whose result is too small to share out",
        "split-scans": "do a long scan, such as cumsum, in blocks on a GPU",
        "write-through-views": "write a part of a slice or a transpose straight to the whole tensor",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        primitives = tuple(op for op in TENSOR.operations if issubclass(op, Primitive) and op is not EmptyOp)
        rules = (
            Rule(None, primitives, _remove_empty),
            Rule(None, (CheckIndexOp, AssertOp), _remove_empty_check),
            *COMPOSING_RULES,
            *halves.RULES,
            WRITE_THROUGH,
            Rule(None, (ConvolutionOp,), unfold),
            Rule(None, (ConvolutionOp,), merge_axes),
            Rule("split-products", (ConvolutionOp,), split_convolution),
            Rule(None, (ContractOp,), _expand_narrow_product),
            Rule("split-products", (ContractOp,), _split_product),
            Rule(None, (ReduceOp,), _split_reduction),
            Rule("split-scans", (ScanOp, CumsumOp), _split_scan),
            Rule(None, (ArgReduceOp,), _split_arg_reduction),
            Rule(None, (ScatterOp,), _widen_crowded_scatter),
            Rule(None, (ScatterOp,), _agree_on_repeats),
        )
        Rewriter(rules, run).rewrite_module(module)
        remove_dead_code(module)


def frame_of(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, int, int]:
    """The sizes before, of and after one run of axes."""
    axes = [axis for axis in axes if shape[axis] != 1] or [len(shape)]
    return prod(shape[: axes[0]]), prod(shape[axes[0] : axes[-1] + 1]), prod(shape[axes[-1] + 1 :])


def _remove_empty(rewriter: Rewriter, op: Primitive) -> Value | None:
    if op.type.size == 0:
        return rewriter.add(EmptyOp(op.type))
    if all(each.type.size for each in op.inputs):
        return None
    if isinstance(op, ConcatenateOp):
        return rewriter.add(ConcatenateOp([each for each in op.inputs if each.type.size], op.axis.data))
    if isinstance(op, UpdateOp | ScatterOp):
        return op.x
    if isinstance(op, ReduceOp):
        return rewriter.full(op.type, REDUCTIONS[op.kind.data].identity(op.type.dtype))
    assert isinstance(op, PadOp | ContractOp | ConvolutionOp | SparseProductOp | GatherOp)
    return rewriter.full(op.type, op.fill.array if isinstance(op, PadOp) else 0)


def _remove_empty_check(rewriter: Rewriter, op: CheckIndexOp | AssertOp) -> Sequence[Value] | None:
    return None if op.inputs[0].type.size else op.inputs[: len(op.results)]


def _expand_narrow_product(rewriter: Rewriter, op: ContractOp) -> Value | None:
    """A multiply and a sum fuse with their neighbours, and reuse nothing that a tile would."""
    batch, rows, columns, depth = op.sizes
    if is_float(op.type.dtype) and min(rows, columns, depth) > 1 and rows * columns > 16:
        return None
    if columns == 1 and _suits_f16_dots(op.left, rewriter.run.options.target):
        return None
    if rows == 1 < min(depth, columns) and _is_transposed(op.right):  # sum along the rows of `w` in `x @ w.T`
        matrix, vector = rewriter.swap_last(op.right), rewriter.swap_last(op.left)
        return rewriter.reshape(rewriter.add(ContractOp(matrix, vector)), op.type.shape)
    shape = (batch, rows, depth, columns)
    left = rewriter.broadcast(rewriter.reshape(op.left, (batch, rows, depth, 1)), shape)
    right = rewriter.broadcast(rewriter.reshape(op.right, (batch, 1, depth, columns)), shape)
    return rewriter.reshape(rewriter.reduce(rewriter.map("multiply", left, right), "sum", [2]), op.type.shape)


def _is_transposed(matrices: Value) -> bool:
    """Whether its columns are what lies contiguous in memory."""
    op = (half_behind(matrices) or matrices).owner
    return isinstance(op, TransposeOp) and op.order.data[-2] == len(op.order.data) - 1


def _suits_f16_dots(matrices: Value, target: Target) -> bool:
    """Only the CPU's `dots` schedule widens f16 with one instruction. That outweighs fusing.

    What that schedule would refuse is quicker as a sum than in register tiles.
    """
    half = half_behind(matrices)
    if half is None or (half.type.dtype, half.type.device) != ("f16", "cpu") or _is_transposed(half):
        return False
    (rows, depth), lanes = half.type.shape[-2:], target.vector_bytes // item_size("f32")
    is_computed = isinstance(without_reshapes(half).owner, MapOp | CastOp)
    return not is_computed and rows >= 64 and 256 <= depth <= LONGEST_DOT * lanes and depth % lanes == 0


def _split_product(rewriter: Rewriter, op: ContractOp) -> Value | None:
    batch, rows, columns, depth = op.sizes
    on_gpu = op.type.device == "gpu"
    tiles = batch * -(-rows // 64) * -(-columns // 64)
    wanted, shortest = (2 * rewriter.run.options.target.busy_blocks, 128) if on_gpu else (16, 2048)
    most = min(wanted // tiles, depth // shortest)
    if most < (4 if on_gpu else 2) or 2 * tiles >= wanted:  # on a GPU, the sum costs a launch
        return None
    parts = max(n for n in range(1, most + 1) if depth % n == 0)
    if 4 * parts < most:  # no divisor is near enough, so a little is left over
        parts = most
    if parts < 2:
        return None
    length, rest = divmod(depth, parts)
    left = rewriter.reshape(op.left, (batch, rows, depth))
    right = rewriter.reshape(op.right, (batch, depth, columns))

    def product(start: int, count: int, length: int) -> Value:
        a = rewriter.reshape(
            rewriter.slice_axis(left, 2, start, count * length), (batch, rows, count, length)
        )
        b = rewriter.reshape(
            rewriter.slice_axis(right, 1, start, count * length), (batch, count, length, columns)
        )
        partial = rewriter.add(ContractOp(rewriter.transpose(a, (0, 2, 1, 3)), b))
        return rewriter.reshape(rewriter.reduce(partial, "sum", [1]), op.type.shape)

    total = product(0, parts, length)
    return rewriter.map("add", total, product(depth - rest, 1, rest)) if rest else total


def _split_reduction(rewriter: Rewriter, op: ReduceOp) -> Value | None:
    """The cuts depend on the shape alone, so the bits never depend on the number of threads."""
    shape, kind = op.x.type.shape, op.kind.data
    identity = REDUCTIONS[kind].identity(op.type.dtype)
    extents = cleared_outside(op.x, identity)

    def in_two_stages(x: Value, last: Sequence[int], axes: Sequence[int], counts: Extents = ()) -> Value:
        """Partial results that hold only padding are padding too."""
        parts = rewriter.reduce(x, kind, last)
        kept = [axis for axis in range(len(x.type.shape)) if axis not in last]
        moved = Axes(x.type.shape, parts.type.shape, {axis: n for n, axis in enumerate(kept)}).moved
        for extent in counts or moved(cleared_outside(x, identity)):
            parts = masked(rewriter, parts, extent, fill=identity)
        return rewriter.reshape(rewriter.reduce(parts, kind, axes), op.type.shape)

    axes = [axis for axis in op.axes.data if shape[axis] > 1]
    gaps = [n for n in range(1, len(axes)) if prod(shape[axes[n - 1] + 1 : axes[n]]) > 1]
    if gaps:
        return in_two_stages(op.x, axes[gaps[-1] :], axes[: gaps[-1]])
    before, length, after = frame_of(shape, axes)
    if (chunk := _chunk_length(rewriter, op, before, length, after)) is None:
        return None
    periods = {each.stride * each.bound // after: each for each in extents if each.stride >= after}
    if row := max(
        (each for each in periods if SHORTEST_ROW <= each < length and length % each == 0), default=0
    ):
        return in_two_stages(rewriter.reshape(op.x, (before, length // row, row, after)), [2], [1])
    x, outermost = rewriter.reshape(op.x, (before, length, after)), periods.get(length)
    if op.type.device == "gpu":  # where a guard costs less than another launch
        length = -(-length // chunk) * chunk
        x = rewriter.pad_axis(x, 1, 0, length, fill=identity)
    count, rest = divmod(length, chunk)
    chunks = rewriter.reshape(rewriter.slice_axis(x, 1, 0, count * chunk), (before, count, chunk, after))
    counts: Extents = ()
    if outermost and count >= SHORTEST_ROW:
        filled = rewriter.map("multiply", outermost.size, outermost.stride // after)
        needed = rewriter.map("floor_divide", rewriter.map("add", filled, chunk - 1), chunk)
        counts = (Extent(rewriter.map("minimum", needed, count), after, count),)
    total = in_two_stages(chunks, [2], [1], counts)
    if not rest:
        return total
    last = rewriter.reshape(
        rewriter.reduce(rewriter.slice_axis(x, 1, length - rest, rest), kind, [1]), op.type.shape
    )
    return rewriter.map(REDUCTIONS[kind].function, total, last)


def _split_arg_reduction(rewriter: Rewriter, op: ArgReduceOp) -> Value | None:
    """Find the best position in each chunk, and then the best of the elements at those positions."""
    before, length, after = frame = frame_of(op.x.type.shape, [op.axis.data])
    if (chunk := _chunk_length(rewriter, op, *frame)) is None:
        return None
    x, kind = rewriter.reshape(op.x, frame), op.kind.data

    def best_of_chunks(start: int, count: int, size: int) -> Value:
        chunks = rewriter.reshape(
            rewriter.slice_axis(x, 1, start, count * size), (before, count, size, after)
        )
        within = rewriter.add(ArgReduceOp(chunks, kind, 2))
        starts = rewriter.map("add", rewriter.map("multiply", _positions(rewriter, within, 1), size), start)
        return rewriter.map("add", starts, within)

    count, rest = divmod(length, chunk)
    candidates = best_of_chunks(0, count, chunk)
    if rest:
        candidates = rewriter.add(ConcatenateOp([candidates, best_of_chunks(length - rest, 1, rest)], 1))
    best = rewriter.add(ArgReduceOp(_take_along_middle(rewriter, x, candidates), kind, 1))
    found = _take_along_middle(rewriter, candidates, rewriter.reshape(best, (before, 1, after)))
    return rewriter.reshape(found, op.type.shape)


def _positions(rewriter: Rewriter, like: Value, axis: int) -> Value:
    """Each element's position along an axis."""
    shape = like.type.shape
    along = rewriter.add(IotaOp(shape[axis], like.type.device))
    return rewriter.broadcast(rewriter.reshape(along, [shape[axis], *[1] * len(shape[axis + 1 :])]), shape)


def _take_along_middle(rewriter: Rewriter, x: Value, indices: Value) -> Value:
    """`x[i, indices[i, j, k], k]`."""
    _, length, after = x.type.shape
    rows = rewriter.map("add", rewriter.map("multiply", _positions(rewriter, indices, 0), length), indices)
    flat = rewriter.map("add", rewriter.map("multiply", rows, after), _positions(rewriter, indices, 2))
    return rewriter.add(GatherOp(rewriter.reshape(x, [x.type.size]), flat, 0))


def _chunk_length(rewriter: Rewriter, op: Primitive, before: int, length: int, after: int) -> int | None:
    """Of the parts that a reduction is cut into, if it is long enough to be."""
    if op.type.device == "gpu":  # also bounds each thread's run of additions, which keeps an f32 sum accurate
        has_enough_rows = 2 * before >= rewriter.run.options.target.busy_blocks
        chunk = 512 if after > 1 else 16384 if has_enough_rows else 4096
    else:
        chunk = length if before * -(-after // 256) >= 16 else max(256, 8192 // after)
    if length <= 2 * chunk:
        return None
    return next((size for size in range(chunk, chunk // 2, -1) if length % size == 0), chunk)


def _split_scan(rewriter: Rewriter, op: Scan) -> Value | None:
    """Scan each block, scan the blocks' totals, and combine each block with the total before it."""
    before, length, after = frame_of(op.type.shape, [op.axis.data])
    has_enough_rows = 2 * before * after >= rewriter.run.options.target.busy_threads
    if op.type.device != "gpu" or length <= 2 * GPU_SCAN_LENGTH or has_enough_rows:
        return None
    if op.reduction == "prod" and is_float(op.type.dtype):
        return None  # a block's own product may overflow where no result does
    kind, count = op.reduction, -(-length // GPU_SCAN_LENGTH)
    identity = REDUCTIONS[kind].identity(op.type.dtype)
    x = rewriter.pad_axis(rewriter.reshape(op.x, (before, length, after)), 1, 0, count * GPU_SCAN_LENGTH)
    blocks = rewriter.scan(rewriter.reshape(x, (before, count, GPU_SCAN_LENGTH, after)), kind, 2)
    totals = rewriter.slice_axis(rewriter.slice_axis(blocks, 2, GPU_SCAN_LENGTH - 1, 1), 1, 0, count - 1)
    earlier = rewriter.pad_axis(rewriter.scan(totals, kind, 1), 1, 1, count, fill=identity)
    whole = rewriter.map(REDUCTIONS[kind].function, rewriter.broadcast(earlier, blocks.type.shape), blocks)
    return rewriter.reshape(
        rewriter.slice_axis(rewriter.reshape(whole, x.type.shape), 1, 0, length), op.type.shape
    )


def _widen_crowded_scatter(rewriter: Rewriter, op: ScatterOp) -> Value | None:
    """Many updates of few elements are long sums, which are accurate in f64. Few are cheap to cast."""
    is_crowded = op.updates.type.size > MOST_F32_REPEATS * op.type.size
    if op.kind.data != "sum" or op.type.dtype != "f32" or not is_crowded:
        return None
    x, updates = (rewriter.cast(each, "f64") for each in (op.x, op.updates))
    return rewriter.cast(rewriter.add(ScatterOp(x, op.indices, updates, op.axis.data, "sum")), "f32")


def _agree_on_repeats(rewriter: Rewriter, op: ScatterOp) -> Value | None:
    """GPU threads store in any order, so every repeat of an index is given the last one's value."""
    indices, axis = op.indices, op.axis.data
    if op.type.device != "gpu" or op.kind.data != "set" or AGREED in op.attributes:
        return None
    shape = op.type.shape
    if (
        uniform_value(op.updates) is not None
        or DISTINCT in op.attributes
        or are_distinct(indices, shape[axis])
    ):
        return None
    _, last = last_repeats(rewriter, indices, shape[axis])
    updates = rewriter.reshape(op.updates, (*shape[:axis], indices.type.size, *shape[axis + 1 :]))
    agreed = ScatterOp(op.x, indices, rewriter.add(GatherOp(updates, last, axis)), axis, "set")
    agreed.attributes[AGREED] = Int(1)
    return rewriter.add(agreed)
