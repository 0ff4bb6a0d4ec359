"""The constants that fourier.mlg multiplies by. Made of ops, they would be computed again in every call."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlgraph.core.elements import Array, as_pairs
from mlgraph.core.roots import roots_of_unity
from mlgraph.dialects.tensor import TensorType
from mlgraph.frontend.tensors.conversion import as_dtype
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Builtin, Tensor


def fourier_matrix(function: Function, n: int, sign: int, dtype: Any) -> Tensor:
    """The transform of n pairs as a real matrix: by point, its part, term and its part."""
    roots = roots_of_unity(sign * np.outer(range(n), range(n)), n)
    return _constant(function, as_pairs(np.stack([roots, 1j * roots], 1)) + 0, dtype)


def stored_chirp(function: Function, n: int, size: int, sign: int, dtype: Any) -> tuple[Tensor, ...]:
    """Bluestein's chirp, and the spectrum that convolves with its conjugate. Each is a column of pairs."""
    chirp = roots_of_unity(sign * np.arange(n) ** 2, 2 * n).astype(complex)
    around = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]])
    spectrum = np.fft.fft(around.conj(), norm="forward")
    return tuple(_constant(function, as_pairs(each)[:, None], dtype) for each in (chirp, spectrum))


def _constant(function: Function, values: Array, dtype: Any) -> Tensor:
    return Tensor(function.full(TensorType.of(as_dtype(dtype), values.shape), values))


BUILTINS = (Builtin("_fourier_matrix", fourier_matrix), Builtin("_stored_chirp", stored_chirp))
