"""`@` and `einsum`, dense and sparse."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

from mlgraph.core.elements import is_complex, is_float, is_half, wider
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message, joined
from mlgraph.core.signature import ANY_COUNT
from mlgraph.core.sizes import bound_of, may_equal
from mlgraph.dialects.tensor import ComplexOp, ContractOp, GatherOp, SparseProductOp
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_dtype, as_value, can_spread, part_of, spread_size
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import common_dtype, is_weak, outranks, own_dtype
from mlgraph.frontend.tensors.sizes import cut_to, padded
from mlgraph.frontend.tensors.values import SparseMatrix, Tensor, describe_value

Labelled = tuple[Value, list[object]]


def matmul_as(function: Function, a: Any, b: Any, dtype: Any = None) -> Tensor:
    """As in NumPy, the operands are converted to `dtype`. So a product of halves can keep its f32 sums."""
    if dtype is None:
        return matmul(function, a, b)
    dtype = _asked_for(dtype, [a, b])
    a, b = (x if isinstance(x, SparseMatrix) else Tensor(as_value(function, x, dtype)) for x in (a, b))
    return Tensor(function.cast(matmul(function, a, b).value, dtype))


def matmul(function: Function, left: Any, right: Any) -> Tensor:
    if isinstance(left, SparseMatrix) or isinstance(right, SparseMatrix):
        return _sparse_matmul(function, left, right)
    dtype = common_dtype([left, right], function.default_float)
    a, b = (as_value(function, each, "i64" if dtype == "bool" else dtype) for each in (left, right))
    first, second = a.type.shape, b.type.shape
    _require_inner_sizes(Tensor(a), Tensor(b))
    if len(first) == len(second) > 1 and first[:-2] == second[:-2]:
        return Tensor(function.cast(function.add(ContractOp(a, b)), dtype))
    batch: list[object] = list(range(2 - max(len(first), len(second)), 0))
    rows: list[object] = ["row"] * (len(first) > 1)
    columns: list[object] = ["column"] * (len(second) > 1)
    operands = [
        (a, [*range(2 - len(first), 0), *rows, "inner"]),
        (b, [*range(2 - len(second), 0), "inner", *columns]),
    ]
    return Tensor(function.cast(_contract_all(function, operands, batch + rows + columns), dtype))


def _require_inner_sizes(left: Tensor | SparseMatrix, right: Tensor | SparseMatrix) -> None:
    operands = Message("{} by {}", describe_value(left), describe_value(right))
    if not left.shape or not right.shape:
        raise CompileError(
            Message("cannot multiply {} with '@'", operands), hint="use '*' to scale by a scalar"
        )
    inner = right.shape[-2:][0]
    if not may_equal(left.shape[-1], inner):
        raise CompileError(
            Message("cannot multiply {}: the inner sizes {} and {} differ", operands, left.shape[-1], inner)
        )


def transposed(matrix: SparseMatrix) -> SparseMatrix:
    values, rows, transposed_rows = matrix.parts
    return SparseMatrix(matrix.shape[::-1], (values, transposed_rows, rows))


def _sparse_matmul(function: Function, left: Any, right: Any) -> Tensor:
    if isinstance(left, SparseMatrix) and isinstance(right, SparseMatrix):
        raise CompileError("cannot multiply two sparse matrices: one side of '@' must be dense")
    on_left = isinstance(left, SparseMatrix)
    matrix: SparseMatrix = left if on_left else transposed(right)
    other = right if on_left else left
    if is_complex(matrix.dtype) or is_complex(own_dtype(other)):
        return _complex_sparse_matmul(function, left, right)
    is_strong = isinstance(other, Tensor) and not is_weak(other)
    dtype = wider(matrix.dtype, other.dtype) if is_strong else matrix.dtype
    dense = as_value(function, other, dtype)
    _require_inner_sizes(*((left, Tensor(dense)) if on_left else (Tensor(dense), right)))

    values, *sides = matrix.parts
    if dtype != matrix.dtype and values.shape[0] == ANY_COUNT:
        message = Message("cannot multiply {} by {}", describe_value(matrix), dense.type)
        raise CompileError(message, hint="give both sides one element type")
    parts: list[Value] = []
    for starts, columns, pick in sides:
        if pick is None or is_float(pick.dtype):
            picked = (pick or values).value
        else:
            picked = function.add(GatherOp(values.value, pick.value, 0))
        stored = function.cast(cut_to(function, picked, columns.shape), dtype)
        # No row reaches the padding of a run-time count.
        parts += starts.value, padded(function, columns.value), padded(function, stored)

    rank = len(dense.type.shape)
    inner = max(0, rank - 2) if on_left else rank - 1
    order = [inner, *(axis for axis in range(rank) if axis != inner)]
    dense = function.transpose(dense, order)
    rest = dense.type.shape[1:]
    dense = padded(function, function.broadcast(dense, (matrix.shape[1], *rest)))
    columns = dense.type.shape[1:]
    product = function.add(SparseProductOp(function.reshape(dense, (matrix.shape[1], prod(columns))), parts))
    product = cut_to(
        function, function.reshape(product, (matrix.shape[0], *columns)), (matrix.shape[0], *rest)
    )
    return Tensor(function.transpose(product, [order.index(axis) for axis in range(rank)]))


def _complex_sparse_matmul(function: Function, left: Any, right: Any) -> Tensor:
    """From the products of the real and imaginary parts. A real side has only the one."""

    def parts_of(x: Any) -> list[Any]:
        is_sparse = isinstance(x, SparseMatrix)
        if not is_complex(x.dtype if is_sparse else own_dtype(x)):
            return [x]
        parts = [part_of(function, x.parts[0] if is_sparse else x, which) for which in ("real", "imag")]
        return [SparseMatrix(x.shape, (each, *x.parts[1:])) for each in parts] if is_sparse else parts

    terms = [
        _sparse_matmul(function, *pair).value for pair in itertools.product(parts_of(left), parts_of(right))
    ]
    if len(terms) == 4:
        terms = [function.map("subtract", terms[0], terms[3]), function.map("add", terms[1], terms[2])]
    return function.tensor(ComplexOp(*terms))


def einsum(
    function: Function, subscripts: Any, *operands: Any, optimize: Any = True, dtype: Any = None
) -> Tensor:
    """`optimize` is taken for NumPy's sake, and changes nothing."""
    if not isinstance(subscripts, str):
        raise CompileError(
            Message('expected subscripts such as "ij,jk->ik", but found {}', describe_value(subscripts))
        )
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(operands):
        raise CompileError(f"'{subscripts}' names {len(inputs.split(','))} operands, not {len(operands)}")
    dtype = common_dtype(operands, function.default_float) if dtype is None else _asked_for(dtype, operands)
    # A single product of halves accumulates in f32 as it is. Here more may be summed before or after it.
    working = "i64" if dtype == "bool" else "f32" if is_half(dtype) else dtype
    values = [function.cast(as_value(function, each, dtype), working) for each in operands]
    labelled = [
        (value, _labels(text, len(value.type.shape))) for text, value in zip(inputs.split(","), values)
    ]
    counts = Counter(label for _, labels in labelled for label in labels)
    dotted: list[object] = [*sorted(label for label in counts if isinstance(label, int))]
    if arrow:
        kept = _labels(output, len(output.replace("...", "")) + len(dotted) * ("..." in output))
    else:
        kept = [*dotted, *sorted(label for label, n in counts.items() if isinstance(label, str) and n == 1)]
    if len(set(kept)) < len(kept) or not set(kept) <= set(counts):
        raise CompileError(
            f"each subscript after '->' in '{subscripts}' must stand there once, and before it"
        )
    labelled = [_with_diagonals_taken(function, each) for each in labelled]
    return Tensor(function.fresh(function.cast(_contract_all(function, labelled, kept), dtype)))


def _asked_for(dtype: Any, operands: Sequence[Any]) -> str:
    asked = as_dtype(dtype)
    owns = (each.dtype if isinstance(each, SparseMatrix) else own_dtype(each) for each in operands)
    if higher := [own for own in owns if outranks(own, asked)]:
        raise CompileError(f"a product of {higher[0]} cannot have the type {asked}")
    return asked


def _labels(text: str, rank: int) -> list[object]:
    """A label for each axis. Those under `...` are numbered from the end, so that they broadcast."""
    before, dots, after = text.partition("...")
    extra = rank - len(before + after)
    if not all(char.isalpha() for char in before + after) or extra < 0 or (extra and not dots):
        raise CompileError(f"the subscripts '{text}' do not fit a tensor of rank {rank}")
    return [*before, *range(-extra, 0), *after]


def _with_diagonals_taken(function: Function, operand: Labelled) -> Labelled:
    value, labels = operand
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, each in enumerate(labels) if each == label]
            others = [axis for axis in range(len(labels)) if axis not in same]
            size = value.type.shape[same[0]]
            if not all(may_equal(value.type.shape[axis], size) for axis in same):
                raise CompileError(
                    Message("the axes named '{}' in {} differ in size", str(label), value.type)
                )
            value = function.transpose(value, others + same)
            rest, room = value.type.shape[: len(others)], bound_of(size)
            value = padded(
                function,
                function.broadcast(value, (*rest, *[size] * count)),
                0,
                range(len(rest), len(labels)),
            )
            value = function.reshape(value, (*rest, room**count))
            value = function.slice_axis(value, len(rest), 0, size, sum(room**n for n in range(count)))
            labels = [*(labels[axis] for axis in others), label]
    return value, labels


def _contract_all(function: Function, operands: list[Labelled], kept: list[object]) -> Value:
    """Contract pair by pair, always the pair with the smallest result."""
    sizes: dict[object, int] = {}
    for value, labels in operands:
        for label, size in zip(labels, value.type.shape):
            if not (can_spread(known := sizes.get(label, 1), size) or can_spread(size, known)):
                listing = joined(" and ", (each.type for each, _ in operands))
                raise CompileError(
                    Message("the sizes {} and {} in {} must agree", sizes[label], size, listing)
                )
            sizes[label] = spread_size(known, size)

    def without_broadcast_axes(value: Value, labels: list[object]) -> Labelled:
        value = function.broadcast(
            value, [1 if n == 1 else sizes[x] for x, n in zip(labels, value.type.shape)]
        )
        real = [label for label, size in zip(labels, value.type.shape) if size == sizes[label]]
        return function.reshape(value, [sizes[label] for label in real]), real

    def summed_to(operand: Labelled, needed: list[object]) -> Labelled:
        value, labels = operand
        axes = [axis for axis, label in enumerate(labels) if label not in needed]
        return function.reduce(value, "sum", axes), [label for label in labels if label in needed]

    def result_of(pair: tuple[int, int]) -> list[object]:
        needed = kept + [label for n, (_, labels) in enumerate(operands) if n not in pair for label in labels]
        return [
            label for label in dict.fromkeys(operands[pair[0]][1] + operands[pair[1]][1]) if label in needed
        ]

    operands = [without_broadcast_axes(*each) for each in operands]
    while len(operands) > 1:
        pairs = [(i, j) for j in range(len(operands)) for i in range(j)]
        pair = min(pairs, key=lambda pair: prod(bound_of(sizes[label]) for label in result_of(pair)))
        labels, left, right = result_of(pair), operands[pair[0]], operands[pair[1]]
        product = function.einsum(
            *summed_to(left, labels + right[1]), *summed_to(right, labels + left[1]), labels
        )
        operands = [(product, labels), *(each for n, each in enumerate(operands) if n not in pair)]
    value, labels = summed_to(operands[0], kept)
    return function.transpose(value, [labels.index(label) for label in kept])
