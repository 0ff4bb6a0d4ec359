"""A SciPy sparse matrix, checked and turned into the arrays that kernels read."""

from __future__ import annotations

import copy
import sys
from functools import cached_property
from typing import Any

import numpy as np

from mlgraph.core.elements import Array, is_complex, rounded_to
from mlgraph.core.errors import InputError
from mlgraph.core.signature import Sparse


def is_scipy_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # whoever made such a value has imported it
    return sparse is not None and bool(sparse.issparse(value))


class CompressedMatrix:
    """Has an attribute for each of `SPARSE_PARTS`. The transposed ones are made when first asked for."""

    def __init__(self, matrix: Any, what: str, dtype: str | None = None) -> None:
        kinds = "biuf" if dtype and not is_complex(dtype) else "biufc"
        if matrix.ndim != 2 or matrix.dtype.kind not in kinds:
            wanted = "a matrix" if matrix.ndim != 2 else "a real matrix"
            raise InputError(f"{what} must be {wanted}, not {matrix.ndim}-dimensional {matrix.dtype}")
        if max(matrix.shape) >= 2**31:
            raise InputError(f"{what} has 2**31 or more rows or columns")
        _check_indices(matrix, what)
        rows = matrix.tocsr()
        stored = int(rows.indptr[-1])
        dtype = dtype or {"d": "f64", "F": "c64", "D": "c128", "G": "c128"}.get(matrix.dtype.char, "f32")
        self.type = Sparse(dtype, tuple(map(int, matrix.shape)), stored)
        self.starts: Array = rows.indptr.astype(np.int64)
        self.columns: Array = rows.indices[:stored].astype(np.int32)
        self.values: Array = rounded_to(rows.data[:stored], dtype)

    def converted(self, dtype: str) -> CompressedMatrix:
        other = copy.copy(self)
        other.type, other.values = self.type._replace(dtype=dtype), rounded_to(self.values, dtype)
        vars(other).pop("t_values", None)
        return other

    @cached_property
    def _transposed(self) -> Any:
        """The transpose, with each value's position in place of the value."""
        import scipy.sparse

        positions = np.arange(self.type.stored)
        return scipy.sparse.csr_array((positions, self.columns, self.starts), self.type.shape).tocsc()

    @cached_property
    def t_starts(self) -> Array:
        return np.asarray(self._transposed.indptr, np.int64)

    @cached_property
    def t_columns(self) -> Array:
        return np.asarray(self._transposed.indices, np.int32)

    @cached_property
    def t_order(self) -> Array:
        return np.asarray(self._transposed.data, np.int64)

    @cached_property
    def t_values(self) -> Array:
        return self.values[self.t_order]


def _check_indices(matrix: Any, what: str) -> None:
    """SciPy's own conversions trust the indices, and would write out of bounds."""
    rows, columns = matrix.shape
    if matrix.format == "coo":
        indices = [(matrix.row, rows), (matrix.col, columns)]
    elif matrix.format in ("csr", "csc", "bsr"):
        if matrix.format == "bsr":
            rows, columns = rows // matrix.blocksize[0], columns // matrix.blocksize[1]
        lines, width = (columns, rows) if matrix.format == "csc" else (rows, columns)
        starts = matrix.indptr
        ordered = len(starts) == lines + 1 and starts[0] == 0 and (np.diff(starts) >= 0).all()
        if not ordered or starts[-1] > min(len(matrix.indices), len(matrix.data)):
            raise InputError(f"{what} is damaged: its indptr does not describe its stored values")
        indices = [(matrix.indices[: starts[-1]], width)]
    else:
        indices = [(matrix.tocsr().indices, columns)]
    for array, size in indices:
        if array.size and not 0 <= array.min() <= array.max() < size:
            culprit = array.min() if array.min() < 0 else array.max()
            raise InputError(f"{what} has index {culprit}, which is out of range for size {size}")
