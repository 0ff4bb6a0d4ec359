"""The modified Bessel functions of orders 0 and 1, times exp(-|x|)."""

from __future__ import annotations

from mlgraph.dialects.formulas import fits
from mlgraph.dialects.formulas.arithmetic import Arithmetic, Fit, Real

ASYMPTOTIC = 8  # from here on, the series in 1 / x


def _near(f: Arithmetic, fit: Fit, size: Real) -> Real:
    z = size * size
    return f.fma(z, f.fitted(fit, z, 4), 1) * f.exp(-size)


def _far(f: Arithmetic, fit: Fit, size: Real) -> Real:
    return f.fitted(fit, 1 / size, 1) / f.sqrt(size)


def i0e(f: Arithmetic, x: Real) -> Real:
    size = f.abs(x)
    return f.choose(size < ASYMPTOTIC, lambda: _near(f, fits.I0, size), lambda: _far(f, fits.I0_FAR, size))


def i1e(f: Arithmetic, x: Real) -> Real:
    size = f.abs(x)
    return f.choose(
        size < ASYMPTOTIC,
        lambda: 0.5 * x * _near(f, fits.I1, size),
        lambda: f.copysign(_far(f, fits.I1_FAR, size), x),
    )
