"""Roots of unity, for the tables of Fourier transforms."""

from __future__ import annotations

import numpy as np

from mlgraph.core.elements import Array


def roots_of_unity(k: Array, n: int) -> Array:
    """exp(2j * pi * k / n) in long double. Whole quarter turns are exact."""
    quarters = (8 * k + n) // (2 * n)
    angle = (4 * k - quarters * n) * (2 * np.arctan(np.longdouble(1)) / n)
    return np.asarray(np.exp(1j * angle) * np.array([1, 1j, -1, -1j])[quarters % 4])
