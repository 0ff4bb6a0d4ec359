"""Hands factorisations and triangular solves to LAPACK on the CPU, and to cuSOLVER and cuBLAS on a GPU.

Both keep columns contiguous, and have the same routines, so a call has the same buffers on either device.
Each works on a copy of its operand. Transposing, masking and reading the status are tensor ops, which fuse
with their neighbours. Here a tensor is `[batch, rows, columns, parts]`, with two parts if it is complex.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import nan, prod

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import FusedOp
from mlgraph.dialects.tensor import CompositeOp, IotaOp
from mlgraph.dialects.tensor.ops import is_batched
from mlgraph.dialects.types import BufferType, IndexType, TensorType, Value
from mlgraph.transforms.implement.implementation import Implementation
from mlgraph.transforms.implement.layouts import Layout, repeated_axes, where_it_lies
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.kernel.scheduled import library_call
from mlgraph.transforms.tensor.rewriter import Rewriter

LARGEST_LEFT_ALONE = 16  # elements. So small a decomposition is quicker than a call, and a loop can hold it
MOST_ELEMENTS = 2**28  # so that the 32-bit size of any workspace fits
BLOCK = 64  # columns of workspace with which LAPACK's blocked routines run at full speed
MOST_SHARES = 64  # of a batch, each with a workspace of its own
LEAST_SHARE = 1 << 15  # operations


class _Call:
    """The sizes of one composite, and the ops round its library call."""

    def __init__(self, rewriter: Rewriter, op: CompositeOp) -> None:
        self.rewriter, self.op = rewriter, op
        self.type: TensorType = op.inputs[0].type
        self.parts = 1 + op.symbol.data.startswith("complex_")
        self.on_gpu = self.type.device == "gpu"
        self.batch, self.m, self.n, _ = self.shape_of(op.inputs[0])

    def shape_of(self, matrices: Value) -> tuple[int, int, int, int]:
        *batch, rows, columns = matrices.type.shape[: -1 if self.parts == 2 else None]
        return prod(batch), rows, columns, self.parts

    def rows(self, matrices: Value) -> Value:
        return self.rewriter.reshape(matrices, self.shape_of(matrices))

    def swapped(self, x: Value) -> Value:
        return self.rewriter.transpose(x, (0, 2, 1, 3))

    def floats(self, *shape: int) -> TensorType:
        return self.type.shaped((self.batch, *shape))

    def integers(self, *shape: int) -> TensorType:
        return self.floats(*shape).typed("i32")

    def positions(self, shape: Sequence[int], axis: int) -> Value:
        along = self.rewriter.add(IotaOp(shape[axis], self.type.device))
        trailing = [1] * (len(shape) - axis - 1)
        return self.rewriter.broadcast(self.rewriter.reshape(along, [shape[axis], *trailing]), shape)

    def triangle(self, x: Value, comparison: str) -> Value:
        """Zero unless the row compares so with the column."""
        kept = self.rewriter.map(comparison, *(self.positions(x.type.shape, axis) for axis in (1, 2)))
        return self.rewriter.map("where", kept, x, 0)

    def unless_failed(self, x: Value, status: Value) -> Value:
        status = self.rewriter.reshape(status, [self.batch, *[1] * (len(x.type.shape) - 1)])
        is_good = self.rewriter.broadcast(self.rewriter.map("equal", status, 0), x.type.shape)
        return self.rewriter.map("where", is_good, x, nan)

    def run(
        self, function: str, operands: Sequence[Value], results: Sequence[TensorType], operations: int,
        work: tuple[int, int, int] = (0, 0, 0), **settings: int,
    ) -> Sequence[Value]:  # fmt: skip
        """`operations` is for one real matrix. `work` counts LAPACK's spare elements, reals and integers."""
        operations *= self.batch * self.parts**2
        arguments = {"batch": self.batch, "m": self.m, "n": self.n, "parts": self.parts, **settings}
        size = item_size(self.type.dtype)
        if self.on_gpu:
            library = "cublas" if function == "trsm" else "cusolver"
            # cuSOLVER tells its need only at run time. If this guess is short, the runtime allocates.
            workspace = (max(work[0], self.m * self.n) + 4 * BLOCK * (self.m + self.n)) * self.parts * size
            workspace = (4 << 20) + workspace * (library == "cusolver")
        else:
            shares = min(self.batch, MOST_SHARES, 1 + operations // LEAST_SHARE)
            each = -(-((work[0] * self.parts + work[1]) * size + 4 * work[2]) // 64) * 64
            arguments |= {"part_bytes": size, "work": work[0], "real_work": work[1]}
            arguments |= {"shares": shares, "share_bytes": each}
            library, workspace = "lapack", shares * each
        call = library_call(
            library, function, operands, results, arguments, operations=operations, workspace_bytes=workspace
        )
        return self.rewriter.insert(call)[: len(results)]


def _cholesky(call: _Call) -> list[Value]:
    """The upper factor of the transpose has the bytes of the lower one."""
    a = call.rows(call.op.inputs[0])
    factor, status = call.run("potrf", [a], [a.type, call.integers()], call.n**3 // 3)
    return [call.unless_failed(call.triangle(factor, "greater_equal"), status)]


def _lu(call: _Call) -> list[Value]:
    rewriter, a = call.rewriter, call.swapped(call.rows(call.op.inputs[0]))
    factors, pivots, _ = call.run(
        "getrf", [a], [a.type, call.integers(call.n), call.integers()], 2 * call.n**3 // 3
    )
    unmoved = rewriter.cast(rewriter.map("add", call.positions(pivots.type.shape, 1), 1), "i32")
    signs = rewriter.map(
        "where", rewriter.map("equal", pivots, unmoved), rewriter.full(call.floats(call.n), 1), -1
    )
    return [call.swapped(factors), _order_of(rewriter, pivots), rewriter.reduce(signs, "prod", [1])]


def _order_of(rewriter: Rewriter, pivots: Value) -> Value:
    """LAPACK says which row each was exchanged with in turn, counting from 1."""
    type_, (batch, size) = pivots.type.typed("i64"), pivots.type.shape
    kernel = KernelBuilder(
        Block(arg_types=[*map(BufferType.holding, (pivots.type, type_)), IndexType(batch)])
    )
    exchanges, order, number = arguments_of(kernel.block)
    start = Index.of(number) * size
    with kernel.loop(size) as row:
        kernel.store(kernel.evaluate(row), order, start + row)
    with kernel.loop(size) as row:
        pivot = kernel.apply("subtract", kernel.load(exchanges, start + row), kernel.literal(1, "i32"))
        # A library may name no row at all for a column of NaN.
        pivot = kernel.apply("minimum", kernel.convert(pivot, "u32"), kernel.literal(size - 1, "u32"))
        places = start + row, start + kernel.as_index(pivot, size)
        for value, place in zip([kernel.load(order, each) for each in places], reversed(places)):
            kernel.store(value, order, place)
    return rewriter.add(FusedOp([pivots], [type_], [-1], kernel.block))


def _qr(call: _Call) -> list[Value]:
    a, m, n = call.swapped(call.rows(call.op.inputs[0])), call.m, call.n
    results = [a.type, a.type, call.floats(n, call.parts), call.integers()]
    factors, q, _, _ = call.run("geqrf", [a], results, 4 * m * n * n - 4 * n**3 // 3, work=(BLOCK * n, 0, 0))
    r = call.rewriter.slice_axis(call.swapped(factors), 1, 0, n)
    return [call.swapped(q), call.triangle(r, "less_equal")]


def _eigh(call: _Call) -> list[Value]:
    a, n = call.swapped(call.rows(call.op.inputs[0])), call.n
    vectors = bool(call.op.results[1].uses)
    squares = 2 * n * n * vectors
    work = squares + (BLOCK + 6) * n + 1, (squares + 5 * n + 1) * (call.parts - 1), 5 * n + 3
    results = [a.type, call.floats(n), call.integers()]
    v, w, status = call.run("syevd", [a], results, (9 if vectors else 2) * n**3, work, vectors=vectors)
    return [call.unless_failed(w, status), call.swapped(call.unless_failed(v, status))]


def _svd(call: _Call) -> list[Value]:
    a, m, n = call.swapped(call.rows(call.op.inputs[0])), call.m, call.n
    vectors = bool(call.op.results[0].uses or call.op.results[2].uses)
    real_work = max(5 * n * n + 7 * n, 2 * m * n + 2 * n * n + n) if vectors else 7 * n
    work = 4 * n * n * vectors + 7 * n + m + 3 * BLOCK * n, real_work * (call.parts - 1), 8 * n
    results = [a.type, a.type, call.floats(n), call.floats(n, n, call.parts), call.integers()]
    function, operations = "gesvd" if call.on_gpu else "gesdd", (6 * m + 8 * n) * n * n // (4 - 3 * vectors)
    _, *factors, status = call.run(function, [a], results, operations, work, vectors=vectors)
    u, s, vh = (call.unless_failed(each, status) for each in factors)
    return [call.swapped(u), s, call.swapped(vh)]


def _shared_axes(call: _Call) -> list[int]:
    """The axes of the batch along which the matrix is the same."""
    a = call.op.inputs[0]
    return [axis for axis in repeated_axes(a) if axis < len(a.type.shape) - 1 - call.parts]


def _solve_triangular(call: _Call) -> list[Value]:
    """The library sees every matrix transposed, so it divides from the right.

    The right-hand sides that share a triangle become the columns of one.
    """
    rewriter, settings, (a, b), n = call.rewriter, call.op.settings, call.op.inputs, call.n
    shared, columns_axis = _shared_axes(call), len(b.type.shape) - call.parts
    for axis in shared:
        a = rewriter.slice_axis(a, axis, 0, 1)
    own = [axis for axis in range(columns_axis) if axis not in shared]
    order = [*own, *shared, *range(columns_axis, len(b.type.shape))]
    b = rewriter.transpose(b, order)
    call.batch = call.shape_of(a)[0]
    call.m = b.type.size // (call.batch * n * call.parts)
    columns = rewriter.reshape(b, (call.batch, n, call.m, call.parts))
    a, layout = where_it_lies(a, call.batch, n, n) if call.parts == 1 else (a, Layout(0, 0, n, n * n))
    arguments: Mapping[str, int] = layout._asdict() | {
        "upper": settings["lower"] ^ layout.transposed,
        "transposed": settings["transposed"] ^ layout.transposed,
        "unit": settings["unit"],
    }
    (x,) = call.run("trsm", [a, columns], [columns.type], call.m * n * n, (0, 0, 0), **arguments)
    restored = [order.index(axis) for axis in range(len(order))]
    return [rewriter.transpose(rewriter.reshape(x, b.type.shape), restored)]


def _by_library(
    device: str, build: Callable[[_Call], list[Value]], rewriter: Rewriter, op: CompositeOp
) -> list[Value] | None:
    if op.value.type.device != device or not is_batched(op):
        return None
    call = _Call(rewriter, op)
    is_bounded = call.on_gpu or build in (_qr, _eigh, _svd)
    if call.m * call.n <= LARGEST_LEFT_ALONE or (is_bounded and call.m * call.n > MOST_ELEMENTS):
        return None
    if call.on_gpu:
        shared = _shared_axes(call) if build is _solve_triangular else []
        # The library takes a call for each matrix, and the decomposition a step for each column.
        if call.batch // prod(call.type.shape[axis] for axis in shared) > call.n:
            return None
    elif not rewriter.run.options.target.has_lapack:
        rewriter.run.remark("library", "LAPACK would be faster: pip install 'mlgraph[linalg]'", op)
        return None
    return [rewriter.reshape(new, old.type.shape) for new, old in zip(build(call), op.outputs, strict=True)]


IMPLEMENTATIONS = tuple(
    Implementation(switch, purpose, prefix + name, partial(_by_library, device, build))
    for device, switch, purpose in (
        ("cpu", "use-lapack", "hand factorisations and triangular solves to LAPACK"),
        ("gpu", "use-cusolver", "hand factorisations to cuSOLVER, and triangular solves to cuBLAS"),
    )
    for name, build in (
        ("cholesky", _cholesky),
        ("lu", _lu),
        ("qr", _qr),
        ("eigh", _eigh),
        ("svd", _svd),
        ("solve_triangular", _solve_triangular),
    )
    for prefix in ("", "complex_")
)
