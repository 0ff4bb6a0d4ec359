"""The constant that fourier.mlg multiplies by. Made of ops, it would be computed again in every call."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlgraph.dialects.tensor import TensorType
from mlgraph.frontend.tensors.conversion import as_dtype
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Builtin, Tensor


def fourier_matrix(function: Function, n: int, sign: int, dtype: Any) -> Tensor:
    """The transform of n pairs as a real matrix: by point, its part, term and its part."""
    turns = sign * np.outer(range(n), range(n)) % n
    angles = turns * (8 * np.arctan(np.longdouble(1)) / n)
    c, s = (np.where(4 * turns % n, each, np.rint(each)) for each in (np.cos(angles), np.sin(angles)))
    matrix = np.array([[c, s], [-s, c]]).transpose(2, 0, 3, 1) + 0
    return Tensor(function.full(TensorType.of(as_dtype(dtype), matrix.shape), matrix))


BUILTINS = (Builtin("_fourier_matrix", fourier_matrix),)
