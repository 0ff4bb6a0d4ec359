"""The error function and the normal distribution.

Every tail comes from one function: by how much a normal variable that exceeds t does so, on average. The
probability of the tail is the density at t, divided by t plus that excess.
"""

from __future__ import annotations

import math

from mlgraph.dialects.formulas import fits
from mlgraph.dialects.formulas.arithmetic import Arithmetic, Real

PEAK = 0.3989422804014327  # of the density


def _excess(f: Arithmetic, t: Real) -> Real:
    """For t >= 0."""
    inverse = 1 / (t + 4)
    return f.fitted(fits.NORMAL_EXCESS, 8 * inverse, 2) * inverse


def _gaussian(f: Arithmetic, x: Real, rate: float) -> Real:
    """exp(-rate x^2), for a rate that is a power of two. Rounding the square would cost up to 700 ulp."""
    size = f.where(f.abs(x) > 40, 40, x)
    square = size * size
    rough = f.exp(square * -rate)
    return f.fma(rough, f.exact_fma(size, size, -square) * -rate, rough)


def _erf_near_zero(f: Arithmetic, x: Real) -> Real:
    return x * (1 + f.fitted(fits.ERF, x * x))


def erf(f: Arithmetic, x: Real) -> Real:
    def far() -> Real:
        size = f.where(f.abs(x) > 6, 6, f.abs(x))
        tail = f.exp2(size * size * -math.log2(math.e))
        return f.copysign(f.fma(tail, -f.fitted(fits.ERF_FAR, 1 / size), 1), x)

    return f.choose(f.abs(x) < 1.25, lambda: _erf_near_zero(f, x), far)


def erfc(f: Arithmetic, x: Real) -> Real:
    def far() -> Real:
        t = f.abs(x) * math.sqrt(2)
        tail = _gaussian(f, x, 1) * (2 * PEAK / (t + _excess(f, t)))
        return f.where(x < 0, 2 - tail, tail)

    return f.choose(f.abs(x) < 0.5, lambda: 1 - _erf_near_zero(f, x), far)


def ndtr(f: Arithmetic, x: Real) -> Real:
    def far() -> Real:
        tail = _gaussian(f, x, 0.5) * (PEAK / (f.abs(x) + _excess(f, f.abs(x))))
        return f.where(x < 0, tail, 1 - tail)

    return f.choose(f.abs(x) < 0.7, lambda: f.fma(_erf_near_zero(f, x * math.sqrt(0.5)), 0.5, 0.5), far)


def log_ndtr(f: Arithmetic, x: Real) -> Real:
    ratio = PEAK / (f.abs(x) + _excess(f, f.abs(x)))  # of the tail to exp(-x^2 / 2)
    return f.choose(
        x < 0, lambda: f.fma(x * -0.5, x, f.log(ratio)), lambda: f.log1p(-ratio * _gaussian(f, x, 0.5))
    )


def log_ndtr_slope(f: Arithmetic, x: Real) -> Real:
    """The density over ndtr."""
    hazard = f.abs(x) + _excess(f, f.abs(x))

    def above_zero() -> Real:
        density = PEAK * _gaussian(f, x, 0.5)
        return density / (1 - density / hazard)

    return f.choose(x < 0, lambda: hazard, above_zero)


def normal_shortfall(f: Arithmetic, x: Real) -> Real:
    """x + log_ndtr_slope(x), whose terms cancel far below zero."""
    return f.choose(x < 0, lambda: _excess(f, -x), lambda: x + log_ndtr_slope(f, x))


def _erfinv(f: Arithmetic, x: Real, gap: Real) -> Real:
    """Given 1 - |x| too, which a caller may know better than x shows."""
    is_central = gap > 1e-3
    w = -f.log(f.where(is_central, gap * (2 - gap), gap))

    def far() -> Real:
        root = f.sqrt(w)
        return f.copysign(root * f.fitted(fits.ERFINV_FAR, 1 / f.sqrt(root), 2), x)

    return f.choose(is_central, lambda: x * f.fitted(fits.ERFINV, w, 2), far)


def erfinv(f: Arithmetic, x: Real) -> Real:
    return _erfinv(f, x, 1 - f.abs(x))


def ndtri(f: Arithmetic, p: Real) -> Real:
    return math.sqrt(2) * _erfinv(f, f.fma(p, 2, -1), 2 * f.where(p < 0.5, p, 1 - p))
