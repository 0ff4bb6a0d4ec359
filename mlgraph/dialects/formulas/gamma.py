"""The logarithm of the gamma function, and its derivatives."""

from __future__ import annotations

import math

from mlgraph.dialects.formulas import fits
from mlgraph.dialects.formulas.arithmetic import Arithmetic, Real
from mlgraph.dialects.formulas.trigonometry import sin_and_cos_of_half_turns

ASYMPTOTIC = 8  # from here on, the series in 1 / x
DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17
_BERNOULLI = (
    1 / 6,
    -1 / 30,
    1 / 42,
    -1 / 30,
    5 / 66,
    -691 / 2730,
    7 / 6,
    -3617 / 510,
    43867 / 798,
    -174611 / 330,
)


def _gammaln_from_minus_a_quarter(f: Arithmetic, x: Real) -> Real:
    """A small x moves to [1.25, 2.25] by whole steps, whose product takes the place of x in the logarithm."""

    def small() -> tuple[Real, Real, Real]:
        t = x - f.floor(x + 0.75)
        product = f.where(x < 0.25, f.abs(f.fma(x, x, x)), f.where(x < 1.25, x, 1))
        for step in range(1, ASYMPTOTIC - 1):
            product = product * f.where(x < step + 1.25, 1, x - step)
        return product, f.where(x < 1.25, -1, 1), t * f.fitted(fits.GAMMALN, t, 2)

    def large() -> tuple[Real, Real, Real]:
        inverse = 1 / x
        series = f.fitted(fits.STIRLING, inverse * inverse)
        return x, x - 0.5, f.fma(inverse, series, math.log(2 * math.pi) / 2 - 0.5)

    argument, factor, rest = f.choose(x < ASYMPTOTIC, small, large)
    return f.fma(factor, f.log(argument) - f.where(x < ASYMPTOTIC, 0, 1), rest)


def gammaln(f: Arithmetic, x: Real) -> Real:
    is_reflected = x < -0.25
    direct = _gammaln_from_minus_a_quarter(f, f.where(is_reflected, -x, x))

    def reflected() -> Real:
        sine, _ = sin_and_cos_of_half_turns(f, x)
        value = -f.log(f.abs(x * sine) * (1 / math.pi)) - direct
        return f.where(sine == 0, math.inf, f.where(x == -math.inf, x, value))

    return f.choose(is_reflected, reflected, lambda: direct)


def digamma(f: Arithmetic, x: Real) -> Real:
    """A small argument moves to [1, 2], where the root is a factor."""
    y = f.where(x < 0, 1 - x, x)

    def small() -> Real:
        t, (root, root_lost) = y - f.floor(y), f.split(*DIGAMMA_ROOT)
        near = ((t - (root - 1)) - root_lost) * f.fitted(fits.DIGAMMA, t, 2) / (1 + t)
        above, below = f.where(y < 1, -1, f.where(y < 2, 0, 1)), f.where(y < 1, y, 1 + t)
        for step in range(2, ASYMPTOTIC - 1):  # the sum of 1 / (t + step), as one fraction
            is_taken, term = y >= step + 1, t + step
            above = f.where(is_taken, f.fma(above, term, below), above)
            below = f.where(is_taken, below * term, below)
        return near + above / below

    def large() -> Real:
        inverse = 1 / y
        return f.log(y) - inverse * f.fma(inverse, f.fitted(fits.DIGAMMA_FAR, inverse * inverse), 0.5)

    def reflected() -> Real:
        sine, cosine = sin_and_cos_of_half_turns(f, x)
        return f.where(sine == 0, math.nan, direct - math.pi * cosine / sine)

    direct = f.choose(y < ASYMPTOTIC, small, large)
    return f.choose(x < 0, reflected, lambda: direct)


def polygamma(order: int, f: Arithmetic, x: Real) -> Real:
    """A derivative of digamma. It is Hurwitz's zeta: some terms, and the rest by Euler and Maclaurin."""
    y = f.where(x < 0, 1 - x, x)
    steps, terms = (6, 5) if f.dtype == "f32" else (10 + order // 2, len(_BERNOULLI))
    series = [
        each * math.perm(2 * number + order - 1, order - 1) / math.factorial(order)
        for number, each in enumerate(_BERNOULLI[:terms], 1)
    ]
    inverse = 1 / (y + steps)
    total = f.fma(inverse, f.fma(inverse, f.polynomial(series, inverse * inverse), 0.5), 1 / order)
    total = total * _power(inverse, order)
    for step in reversed(range(steps)):
        total = total + _power(1 / (y + step), order + 1)
    size = total * math.factorial(order)

    def reflected() -> Real:
        sine, cosine = sin_and_cos_of_half_turns(f, x)
        cotangent = cosine / sine
        first, *others = _derivative_of_cotangent(order)[::-2]
        pole: Real = first
        for coefficient in others:
            pole = f.fma(pole, cotangent * cotangent, coefficient)
        return -(math.pi ** (order + 1)) * (pole if order % 2 else pole * cotangent) - size

    return f.choose(x < 0, reflected, lambda: size if order % 2 else -size)


def _power(x: Real, exponent: int) -> Real:
    return x if exponent == 1 else x * _power(x, exponent - 1)


def _derivative_of_cotangent(order: int) -> list[int]:
    """As a polynomial in the cotangent c, whose own derivative is -1 - c^2."""
    polynomial = [0, 1]
    for _ in range(order):
        slope = [power * each for power, each in enumerate(polynomial)][1:]
        polynomial = [-low - high for low, high in zip([*slope, 0, 0], [0, 0, *slope])]
    return polynomial
