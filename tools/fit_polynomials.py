"""Fits the polynomials of `mlgraph/dialects/formulas/` with mpmath, and writes them to `fits.py` there.

Each is a Chebyshev series, cut off as soon as the rest is a small part of an ulp. Run it with no arguments.
"""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parents[1] / "mlgraph/dialects/formulas/fits.py"
NODES = 48
TOLERANCE = 0.15  # times the type's epsilon
DIGITS = 60


class Target(NamedTuple):
    name: str
    meaning: str
    function: Callable
    low: float
    high: float
    origin: float = 0.0
    scale: float | None = None  # of an error that would cost one epsilon. By default, the least value.


def of_root(function):
    return lambda z: function(mp.sqrt(z))


def of_inverse(function):
    return lambda x: function(1 / x)


def beyond_linear(function):
    return of_root(lambda x: (function(x) - x) / x**3)


def stirling_error(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def digamma_without_root(t):
    return mp.digamma(1 + t) * (1 + t) / (1 + t - mp.findroot(mp.digamma, 1.46))


def normal_excess(v):
    t = 8 / v - 4
    return (mp.npdf(t) / mp.ncdf(-t) - t) * (t + 4)


def erfinv_over_argument(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def erfinv_far(v):
    """In logarithms, since 1 - x is too small to subtract."""
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) + v**-4, v**-2) * v**2


def scaled_bessel(order):
    return of_inverse(lambda x: mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x))


# fmt: off
TARGETS = (
    Target("EXPM1", "(exp(x) - 1 - x) / x^2", lambda x: (mp.expm1(x) - x) / x**2, -0.347, 0.347, scale=2),
    Target("EXP2", "(2^x - 1 - x log 2) / x^2", lambda x: (2**x - 1 - x * mp.ln2) / x**2, -0.501, 0.501,
           scale=1),
    Target("SINH", "(sinh(x) - x) / x^3, in x^2", beyond_linear(mp.sinh), 0, 1, scale=1),
    Target("LOG1P", "(log(1 + x) - x) / x^2", lambda x: (mp.log1p(x) - x) / x**2, -0.293, 0.4143, scale=2),
    Target("LOG2_BEYOND_CUBE", "2 (atanh(x) - x - x^3 / 3) / (x^5 log 2), in x^2",
           of_root(lambda x: 2 * (mp.atanh(x) - x - x**3 / 3) / (x**5 * mp.log(2))), 0, 0.0295, scale=4),
    Target("SINE", "(sin(x) - x) / x^3, in x^2", beyond_linear(mp.sin), 0, 0.618, scale=1.5),
    Target("COSINE", "(cos(x) - 1) / x^2, in x^2",
           of_root(lambda x: (mp.cos(x) - 1) / x**2), 0, 0.618, scale=1),
    Target("TANGENT", "(tan(x) - x) / x^3, in x^2", beyond_linear(mp.tan), 0, 0.618, scale=1.5),
    Target("ARCSIN", "(asin(x) - x) / x^3, in x^2", beyond_linear(mp.asin), 0, 0.25, scale=2),
    Target("ARCTAN", "(atan(x) - x) / x^3, in x^2", beyond_linear(mp.atan), 0, 1, 0.5, scale=1),
    Target("GAMMALN", "gammaln(2 + x) / x", lambda x: mp.loggamma(2 + x) / x, -0.75, 0.25, -0.25),
    Target("STIRLING", "x times the error of Stirling's formula, in 1 / x^2",
           of_root(of_inverse(lambda x: x * stirling_error(x))), 0, 1 / 64, scale=50),
    Target("DIGAMMA", "digamma(1 + x) (1 + x) / (1 + x - root)", digamma_without_root, 0, 1, 0.5),
    Target("DIGAMMA_FAR", "(log(x) - 1 / 2x - digamma(x)) x^2, in 1 / x^2",
           of_root(of_inverse(lambda x: (mp.log(x) - 0.5 / x - mp.digamma(x)) * x**2)), 0, 1 / 64, scale=100),
    Target("ERF", "erf(x) / x - 1, in x^2", of_root(lambda x: mp.erf(x) / x - 1), 0, 1.5625, scale=0.7),
    Target("ERF_FAR", "erfc(x) exp(x^2), in 1 / x",
           of_inverse(lambda x: mp.erfc(x) * mp.exp(x * x)), 1 / 6, 0.8, 0.5, scale=4),
    Target("NORMAL_EXCESS", "(density(t) / ndtr(-t) - t) (t + 4), in 8 / (t + 4)", normal_excess, 0, 2, 1.0),
    Target("ERFINV", "erfinv(x) / x, in w = -log(1 - x^2)", erfinv_over_argument, 0, 6.25, 3.0),
    Target("ERFINV_FAR", "erfinv(x) v^2, in v = (-log(1 - x))^(-1/4)", erfinv_far, 0.19, 0.617, 0.40625),
    Target("I0", "(I0(x) - 1) / x^2, in x^2", of_root(lambda x: (mp.besseli(0, x) - 1) / x**2), 0, 64),
    Target("I1", "(2 I1(x) / x - 1) / x^2, in x^2",
           of_root(lambda x: (2 * mp.besseli(1, x) / x - 1) / x**2), 0, 64),
    Target("I0_FAR", "i0e(x) sqrt(x), in 1 / x", scaled_bessel(0), 0, 1 / 8, 1 / 16),
    Target("I1_FAR", "i1e(x) sqrt(x), in 1 / x", scaled_bessel(1), 0, 1 / 8, 1 / 16),
)
# fmt: on


def fit(target):
    """The coefficients of the powers of x - origin, for f32 and for f64."""
    middle, radius = (mp.mpf(target.high) + target.low) / 2, (mp.mpf(target.high) - target.low) / 2
    angles = [mp.pi * (number + 0.5) / NODES for number in range(NODES)]
    values = [target.function(middle + radius * mp.cos(angle)) for angle in angles]
    series = [mp.fdot(values, [mp.cos(n * angle) for angle in angles]) * 2 / NODES for n in range(NODES)]
    series[0] /= 2
    variable = np.polynomial.Polynomial([(target.origin - middle) / radius, 1 / radius])
    chebyshev = [variable**0, variable]
    while len(chebyshev) < NODES:
        chebyshev.append(2 * variable * chebyshev[-1] - chebyshev[-2])
    for dtype in (np.float32, np.float64):
        allowed = TOLERANCE * float(np.finfo(dtype).eps) * (target.scale or min(map(abs, values)))
        length = next(n for n in range(2, NODES - 4) if sum(map(abs, series[n:])) < allowed)
        total = sum(polynomial * weight for polynomial, weight in zip(chebyshev, series[:length]))
        yield [str(dtype(float(each))) for each in total.coef]


def two_over_pi():
    with mp.workprec(1300):
        bits = int(mp.ldexp(2 / mp.pi, 19 * 64 - 14))
    return [f"0x{bits >> 64 * number & 2**64 - 1:016X}" for number in reversed(range(19))]


def listed(items):
    return textwrap.fill(f"({', '.join(items)})", 109, initial_indent="    ", subsequent_indent="     ")


def main():
    mp.mp.dps = DIGITS
    lines = [
        '"""Written by tools/fit_polynomials.py. Change that, and run it again."""\n',
        "from mlgraph.dialects.formulas.arithmetic import Fit\n",
        "# fmt: off",
    ]
    for target in TARGETS:
        single, double = map(listed, fit(target))
        lines.append(f"{target.name} = Fit({target.origin},  # {target.meaning}\n{single},\n{double})")
    lines.append(f"TWO_OVER_PI = (  # its bits, from the one worth 2^13\n{listed(two_over_pi())})")
    OUTPUT.write_text("\n".join([*lines, "# fmt: on\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
