"""Makes sparse matrices. `sparse(...)` itself is in sparse.mlg."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlgraph.core.signature import ANY_COUNT, Sparse
from mlgraph.core.sizes import static_shape
from mlgraph.dialects.tensor import CheckIndexOp
from mlgraph.frontend.tensors.conversion import as_index, as_shape
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Builtin, SparseMatrix, Tensor


def from_parts(type_: Sparse, parts: Mapping[str, Any]) -> SparseMatrix:
    # With a known count the transpose gathers the same values, so that a gradient reaches them.
    pick = parts["t_values" if type_.stored == ANY_COUNT else "t_order"]
    rows = parts["starts"], parts["columns"], None
    return SparseMatrix(type_.shape, (parts["values"], rows, (parts["t_starts"], parts["t_columns"], pick)))


def assemble(function: Function, shape: Any, values: Any, rows: Any, transposed_rows: Any) -> SparseMatrix:
    return SparseMatrix(
        static_shape(as_shape(function, shape), "the shape of a sparse matrix"),
        (values, rows, transposed_rows),
    )


def check_positions(function: Function, indices: Any, size: Any) -> Tensor:
    message = f"index {{}} is out of range for a sparse matrix's axis of size {size}"
    return function.tensor(CheckIndexOp(as_index(function, indices), -size, size, message))


BUILTINS = (Builtin("_sparse_matrix", assemble), Builtin("_checked_positions", check_positions))
