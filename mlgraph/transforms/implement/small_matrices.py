"""Writes out the factorisation of a small matrix, or a solve with one, as straight scalar code.

The kernel has a point for each matrix of the batch, or for each right-hand side, and no loop or branch. So
the points become vector lanes or GPU threads, and a loop that holds one can still become a single kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.index import Index, unflatten
from mlgraph.dialects.kernel import FusedOp
from mlgraph.dialects.tensor import BroadcastOp, CompositeOp, ReshapeOp, TransposeOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import is_batched
from mlgraph.dialects.types import BufferType, IndexType, Scalar, Value
from mlgraph.transforms.implement.implementation import Implementation
from mlgraph.transforms.kernel import views
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.tensor.rewriter import Rewriter

LONGEST_SIDE = 8  # which makes about a thousand operations of an LU factorisation
LARGEST_QR = 216  # rows times columns squared, for as many


class _Number:
    """A scalar of the kernel, with Python's arithmetic."""

    def __init__(self, builder: KernelBuilder, value: Scalar) -> None:
        self._builder, self.value = builder, value

    def literal(self, number: float) -> _Number:
        return _Number(self._builder, self._builder.literal(number, self.value.type.dtype))

    def apply(self, fn: str, *others: _Number) -> _Number:
        return _Number(self._builder, self._builder.apply(fn, self.value, *(each.value for each in others)))

    def choose(self, if_true: _Number, if_false: _Number) -> _Number:
        return self.apply("where", if_true, if_false)

    def equals(self, number: float) -> _Number:
        return self.apply("equal", self.literal(number))

    def __add__(self, other: _Number) -> _Number:
        return self.apply("add", other)

    def __sub__(self, other: _Number) -> _Number:
        return self.apply("subtract", other)

    def __mul__(self, other: _Number) -> _Number:
        return self.apply("multiply", other)

    def __truediv__(self, other: _Number) -> _Number:
        return self.apply("divide", other)

    def __neg__(self) -> _Number:
        return self.apply("negative")

    def __abs__(self) -> _Number:
        return self.apply("abs")


Vector = list[_Number]
Matrix = list[Vector]


class _Kernel(KernelBuilder):
    """Reads its operands through their views. A point takes one matrix of the batch, and one column."""

    def __init__(self, op: CompositeOp, operands: Sequence[Value], columns: int = 1) -> None:
        self._views = {each: _views_behind(each) for each in operands}
        self._sources = [chain[-1].source if chain else each for each, chain in self._views.items()]
        self._results, self._batch = op.outputs, prod(op.inputs[0].type.shape[:-2])
        buffers = [BufferType.holding(each.type) for each in (*self._sources, *op.outputs)]
        super().__init__(Block(arg_types=[*buffers, IndexType(self._batch * columns)]))
        *arguments, point = arguments_of(self.block)
        self._buffers = dict(zip((*self._views, *op.outputs), arguments))
        self._number, self.column = unflatten(Index.of(point), (self._batch, columns))

    def number(self, number: float, dtype: str) -> _Number:
        return _Number(self, self.literal(number, dtype))

    def read(self, operand: Value, within: Index) -> _Number:
        position = self._number * (operand.type.size // self._batch) + within
        for view in self._views[operand]:
            position = views.in_source(view, position, lambda _, index, __: index)
        return _Number(self, self.load(self._buffers[operand], position))

    def matrix(self, operand: Value) -> Matrix:
        rows, columns = operand.type.shape[-2:]
        return [[self.read(operand, Index(i * columns + j)) for j in range(columns)] for i in range(rows)]

    def own_column(self, operand: Value) -> Vector:
        rows, columns = operand.type.shape[-2:]
        return [self.read(operand, self.column + i * columns) for i in range(rows)]

    def finish(self, rewriter: Rewriter, *results: Vector) -> Sequence[Value]:
        """Each result is given as this point's elements, in order."""
        for result, elements in zip(self._results, results, strict=True):
            size = result.type.size // self._batch
            for number, element in enumerate(elements):
                position = self._number * size + self.column + number * (size // len(elements))
                self.store(element.value, self._buffers[result], position)
        types = [each.type for each in self._results]
        return rewriter.insert(FusedOp(self._sources, types, [-1] * len(types), self.block))


def _views_behind(value: Value) -> list[View]:
    chain: list[View] = []
    while isinstance(view := value.owner, ReshapeOp | TransposeOp | BroadcastOp):
        chain.append(view)
        value = view.source
    return chain


def _is_small(op: CompositeOp) -> bool:
    return is_batched(op) and op.inputs[0].type.shape[-1] <= LONGEST_SIDE


def _flat(matrix: Matrix) -> Vector:
    return [each for row in matrix for each in row]


def _transposed(matrix: Matrix) -> Matrix:
    return [list(each) for each in zip(*matrix)]


def _dot(left: Vector, right: Vector) -> _Number:
    return reduce(_Number.__add__, map(_Number.__mul__, left, right))


def _less_products(start: _Number, left: Vector, right: Vector) -> _Number:
    return reduce(_Number.__sub__, map(_Number.__mul__, left, right), start)


def unroll_cholesky(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    if not _is_small(op):
        return None
    kernel = _Kernel(op, op.inputs)
    factor: Matrix = []
    for i, given in enumerate(kernel.matrix(op.inputs[0])):
        row: Vector = []
        for j, above in enumerate(factor):
            row.append(_less_products(given[j], row, above) / above[j])
        row.append(_less_products(given[i], row, row).apply("sqrt"))
        factor.append(row + [given[i].literal(0)] * (len(given) - len(row)))
    return kernel.finish(rewriter, _flat(factor))


def _substituted(a: Matrix, b: Vector, lower: bool, transposed: bool, unit: bool = False) -> Vector:
    if transposed:
        return _substituted(_transposed(a), b, not lower, False, unit)
    if not lower:
        return _substituted([row[::-1] for row in a[::-1]], b[::-1], True, False, unit)[::-1]
    x: Vector = []
    for k, row in enumerate(a):
        rest = _less_products(b[k], row, x)
        x.append(rest if unit else rest / row[k])
    return x


def unroll_substitution(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    if not _is_small(op):
        return None
    (a, b), flags = op.inputs, [op.settings[each] for each in ("lower", "transposed", "unit")]
    kernel = _Kernel(op, op.inputs, columns=b.type.shape[-1])
    return kernel.finish(rewriter, _substituted(kernel.matrix(a), kernel.own_column(b), *flags))


def unroll_lu(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    """Each lower row with a larger entry changes places with the pivot's, so no index depends on the data."""
    if not _is_small(op):
        return None
    kernel = _Kernel(op, op.inputs)
    rows = [[*row, kernel.number(n, "i64")] for n, row in enumerate(kernel.matrix(op.inputs[0]))]
    size, parity = len(rows), rows[0][0].literal(1)
    for k in range(size):
        for i in range(k + 1, size):
            is_larger, pairs = abs(rows[i][k]).apply("greater", abs(rows[k][k])), list(zip(rows[k], rows[i]))
            rows[k] = [is_larger.choose(lower, upper) for upper, lower in pairs]
            rows[i] = [is_larger.choose(upper, lower) for upper, lower in pairs]
            parity = is_larger.choose(-parity, parity)
        top = rows[k]
        pivot = top[k].equals(0).choose(top[k].literal(1), top[k])
        for row in rows[k + 1 :]:
            row[k] /= pivot
            row[k + 1 : size] = [row[j] - row[k] * top[j] for j in range(k + 1, size)]
    return kernel.finish(rewriter, _flat([row[:size] for row in rows]), [row[size] for row in rows], [parity])


def unroll_singularity_test(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    if not _is_small(op):
        return None
    kernel = _Kernel(op, op.inputs)
    sizes = [[abs(each) for each in row] for row in kernel.matrix(op.inputs[0])]
    is_singular, tolerance = sizes[0][0].equals(0), sizes[0][0].literal(op.settings["tolerance"])
    for k, (row, column) in list(enumerate(zip(sizes, _transposed(sizes))))[1:]:
        margin = row[k] - tolerance * _dot(row[:k], column)
        is_singular = is_singular.apply("or", margin.apply("less_equal", margin.literal(0)))
    return kernel.finish(rewriter, [is_singular])


def unroll_lu_solve(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    if not _is_small(op):
        return None
    _, factors, order, b = op.inputs
    kernel = _Kernel(op, [factors, order, b], columns=b.type.shape[-1])
    lu, x = kernel.matrix(factors), kernel.own_column(b)
    places = [kernel.read(order, Index(i)) for i in range(len(x))]
    matches = [[place.equals(j) for j in range(len(x))] for place in places]
    if op.settings["adjoint"]:
        x = _substituted(lu, _substituted(lu, x, False, True), True, True, unit=True)
        return kernel.finish(rewriter, _permuted(_transposed(matches), x))
    x = _substituted(lu, _permuted(matches, x), True, False, unit=True)
    return kernel.finish(rewriter, _substituted(lu, x, False, False))


def _permuted(matches: Matrix, x: Vector) -> Vector:
    """Each row of flags picks one element."""
    return [
        reduce(lambda other, pair: pair[0].choose(pair[1], other), zip(row[1:], x[1:]), x[0])
        for row in matches
    ]


def unroll_qr(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    """Householder's method, with LAPACK's signs."""
    if not _is_small(op) or prod(op.value.type.shape[-2:]) * op.value.type.shape[-1] > LARGEST_QR:
        return None
    kernel = _Kernel(op, op.inputs)
    columns = _transposed(kernel.matrix(op.inputs[0]))
    zero, one = (columns[0][0].literal(each) for each in (0, 1))
    q = [[one if i == j else zero for i in range(len(column))] for j, column in enumerate(columns)]
    reflections = []
    for k, column in enumerate(columns):
        head, *tail = column[k:]
        if tail:
            column[k], normal, scale = _reflection(head, tail)
            column[k + 1 :] = [zero] * len(tail)
            reflections.append((k, normal, scale))
            _reflect(columns[k + 1 :], k, normal, scale)
    for k, normal, scale in reversed(reflections):
        _reflect(q[k:], k, normal, scale)
    return kernel.finish(rewriter, _flat(_transposed(q)), _flat(_transposed(columns)[: len(columns)]))


def _reflection(head: _Number, tail: Vector) -> tuple[_Number, Vector, _Number]:
    """What a column's head becomes when its tail is made zero, and the normal and the scale that do so."""
    zero, one = head.literal(0), head.literal(1)
    largest = reduce(lambda a, b: a.apply("maximum", b), map(abs, tail))
    unit, is_done = largest.apply("maximum", abs(head)), largest.equals(0)
    scaled = [each / unit for each in (head, *tail)]
    pivot = -(unit * _dot(scaled, scaled).apply("sqrt")).apply("copysign", head)
    divisor = is_done.choose(one, head - pivot)
    normal = [one, *(each / divisor for each in tail)]
    return is_done.choose(head, pivot), normal, is_done.choose(zero, -divisor / pivot)


def _reflect(columns: Matrix, start: int, normal: Vector, scale: _Number) -> None:
    for column in columns:
        along = scale * _dot(normal, column[start:])
        column[start:] = [each - along * part for each, part in zip(column[start:], normal)]


IMPLEMENTATIONS = tuple(
    Implementation("unroll-matrices", "write out the linear algebra of small matrices", name, build)
    for name, build in (
        ("cholesky", unroll_cholesky),
        ("solve_triangular", unroll_substitution),
        ("lu", unroll_lu),
        ("lu_is_singular", unroll_singularity_test),
        ("lu_solve", unroll_lu_solve),
        ("qr", unroll_qr),
    )
)
