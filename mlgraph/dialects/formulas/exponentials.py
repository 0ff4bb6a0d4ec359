"""Exponentials, logarithms, powers and the hyperbolic functions."""

from __future__ import annotations

import math

from mlgraph.dialects.formulas import fits
from mlgraph.dialects.formulas.arithmetic import Arithmetic, Real

# Each as the nearest f64, and what that lacks.
LN_2 = 0.6931471805599453, 2.3190468138462996e-17
LOG2_E = 1.4426950408889634, 2.0355273740931033e-17
LOG10_E = 0.4342944819032518, 1.098319650216765e-17
LOG10_2 = 0.3010299956639812, -2.8037281277851704e-18


def rounder(f: Arithmetic) -> float:
    """Adding this rounds a number to a whole one, which then stands in the low bits of the sum."""
    return 1.5 * 2.0**f.limits.nmant


def _two_to_the(f: Arithmetic, whole: Real) -> Real:
    """For the low bits of an integer."""
    return f.from_bits((whole + (f.limits.maxexp - 1)) << f.limits.nmant)


def _scaled(f: Arithmetic, excess: Real, whole: Real, base: Real = 1) -> Real:
    """(base + excess) 2^whole. Two factors let it overflow and underflow as it should."""
    half = whole >> 1
    first = _two_to_the(f, half)
    return f.fma(excess, first, base * first) * _two_to_the(f, whole - half)


def _reduced_expm1(f: Arithmetic, x: Real) -> tuple[Real, Real]:
    """exp(r) - 1 and the bits of n, where x = n ln 2 + r."""
    shifted = f.fma(x, LOG2_E[0], rounder(f))
    whole, (high, low) = shifted - rounder(f), f.split(*LN_2)
    r = f.fma(whole, -low, f.exact_fma(whole, -high, x))
    return f.fma(r * r, f.fitted(fits.EXPM1, r), r), f.float_bits(shifted)


def _out_of_range(f: Arithmetic, exponent: Real) -> Real:
    return f.where(exponent < 0, 0, exponent + math.inf)


def expm1(f: Arithmetic, x: Real) -> Real:
    def reduced() -> Real:
        excess, whole = _reduced_expm1(f, x)
        half = _two_to_the(f, whole - 1)
        result = f.fma(excess, half, half - 0.5)
        return result + result

    def beyond_small() -> Real:
        is_within = (x > -40) & (x < f.limits.maxexp * LN_2[0] + 0.1)
        return f.choose(is_within, reduced, lambda: _out_of_range(f, x) - 1)

    def small() -> Real:
        return f.fma(x * x, f.fitted(fits.EXPM1, x), x)

    return f.choose((f.abs(x) < LN_2[0] / 2) & (x != 0), small, lambda: f.where(x == 0, x, beyond_small()))


def exp2(f: Arithmetic, x: Real) -> Real:
    def within() -> Real:
        shifted = x + rounder(f)
        r = x - (shifted - rounder(f))
        return _scaled(f, f.fma(r * r, f.fitted(fits.EXP2, r), r * LN_2[0]), f.float_bits(shifted))

    return f.choose(f.abs(x) < 1.5 * f.limits.maxexp, within, lambda: _out_of_range(f, x))


def _half_exp(f: Arithmetic, size: Real) -> Real:
    """exp(size) / 2, which is finite for a little longer than exp(size)."""
    excess, whole = _reduced_expm1(f, size)
    return f.where(size < f.limits.maxexp, _scaled(f, excess, whole - 1), size + math.inf)


def cosh(f: Arithmetic, x: Real) -> Real:
    half = _half_exp(f, f.abs(x))
    return half + 0.25 / half


def sinh(f: Arithmetic, x: Real) -> Real:
    size, z = f.abs(x), x * x

    def far() -> Real:
        half = _half_exp(f, size)
        return half - 0.25 / half

    return f.copysign(f.choose(size < 1, lambda: f.fma(size * z, f.fitted(fits.SINH, z), size), far), x)


def _factored(f: Arithmetic, x: Real) -> tuple[Real, Real, Real]:
    """n, m and 2^-n, where a normal x is 2^n m and m is within a factor of sqrt 2 of 1."""
    width, bias = f.limits.nmant, f.limits.maxexp - 1
    least = (bias - 1 << width) + int((math.sqrt(2) - 1) * 2**width)  # the bits of sqrt(1 / 2)
    bits = f.float_bits(x) + ((bias << width) - least)
    biased = bits >> width
    n = f.from_bits(biased | (bias + width << width)) - (2.0**width + bias)
    m = f.from_bits((bits & (1 << width) - 1) + least)
    return n, m, f.from_bits((2 * bias - biased) << width)


def _factored_if_subnormal(f: Arithmetic, x: Real) -> tuple[Real, Real]:
    """Subnormals reach a formula only on a processor that does not flush them."""
    is_tiny = x < float(f.limits.tiny)
    scaled, offset = f.choose(is_tiny, lambda: (x * 2.0**60, 60), lambda: (x, 0))
    n, m, _ = _factored(f, scaled)
    return n - offset, m


def _logarithm_at_edges(f: Arithmetic, x: Real) -> Real:
    return f.where(x == 0, -math.inf, f.where(x < 0, math.nan, x))


def log1p(f: Arithmetic, x: Real) -> Real:
    u = 1 + x

    def reduced() -> tuple[Real, Real, Real]:
        n, m, scale = _factored(f, u)
        t = m - 1
        lost = f.where(n < 60, (x - (u - 1)) * scale, 0)  # by rounding 1 + x
        return t, f.fma(n, LN_2[0], t), f.fma(lost, f.fma(t, t - 1, 1), n * LN_2[1])

    def within() -> Real:
        t, high, low = f.choose((x > -0.29) & (x < 0.41), lambda: (x, x, 0), reduced)
        return high + f.fma(t * t, f.fitted(fits.LOG1P, t), low)

    is_within = (u > 0) & (u < math.inf) & (x != 0)
    return f.choose(is_within, within, lambda: f.where(x == 0, x, _logarithm_at_edges(f, u)))


def log2(f: Arithmetic, x: Real) -> Real:
    def within() -> Real:
        n, m = _factored_if_subnormal(f, x)
        t = m - 1
        return f.fma(t * t * LOG2_E[0], f.fitted(fits.LOG1P, t), f.fma(t, LOG2_E[0], n))

    return f.choose((x > 0) & (x < math.inf), within, lambda: _logarithm_at_edges(f, x))


def log10(f: Arithmetic, x: Real) -> Real:
    """The large terms are added without error, so that a power of ten gives a whole number."""

    def within() -> Real:
        n, m = _factored_if_subnormal(f, x)
        t = m - 1
        coarse = round(LOG10_2[0] * 2**12) / 2**12  # so short that its product with n is exact
        high, low = f.split(*LOG10_E)
        total = f.exact_fma(t, high, n * coarse)
        lost = f.exact_fma(t, high, n * coarse - total)
        rest = f.fma(n, LOG10_2[0] - coarse + LOG10_2[1], f.fma(t, low, lost))
        return total + f.fma(t * t * high, f.fitted(fits.LOG1P, t), rest)

    return f.choose((x > 0) & (x < math.inf), within, lambda: _logarithm_at_edges(f, x))


def _log2_in_two_parts(f: Arithmetic, x: Real) -> tuple[Real, Real]:
    """log(1 + t) = 2 (s + s^3 / 3 + ...) for s = t / (2 + t). Two terms keep their rounding errors."""
    n, m = _factored_if_subnormal(f, x)
    t = m - 1
    s = t / (m + 1)
    by_s, by_cube = 2 * LOG2_E[0], 2 * LOG2_E[0] / 3
    z, first = s * s, s * by_s
    cube = z * s
    second, fifth, series = cube * by_cube, cube * z, f.fitted(fits.LOG2_BEYOND_CUBE, z)
    high = f.fma(fifth, series, (n + first) + second)

    s_lost = f.exact_fma(s, -t, t - 2 * s) * (1 - s)  # twice over
    cube_lost = f.fma(f.exact_fma(s, s, -z), s, f.exact_fma(z, s, -cube))
    by_cube_lost = (math.fsum([by_s, -by_cube, -by_cube, -by_cube]) + 2 * LOG2_E[1]) / 3
    lost = f.fma(cube_lost, by_cube, f.fma(cube, by_cube_lost, s * (2 * LOG2_E[1])))
    lost = f.fma(s_lost * LOG2_E[0], f.fma(z, 1 + z, 1), lost + f.exact_fma(s, by_s, -first))
    return high, f.fma(fifth, series, f.exact_fma(cube, by_cube, (n - high) + first)) + lost


def power(f: Arithmetic, x: Real, y: Real) -> Real:
    """For f64. It rounds almost as if once, so that a power that a float can hold, such as 9^3, is exact."""
    size = f.abs(x)

    def of_size() -> Real:
        high, low = _log2_in_two_parts(f, size)

        exponent = y * high

        def within() -> Real:
            shifted = f.fma(y, high, rounder(f))
            r = exponent - (shifted - rounder(f))
            base = f.exact_fma(r, LN_2[0], 1)
            base_lost = f.fma(r, LN_2[1], f.exact_fma(r, LN_2[0], 1 - base))
            correction = f.fma(y, low, f.exact_fma(y, high, -exponent)) * LN_2[0]
            square = f.fma(r * r, correction, r * r)
            excess = f.fma(square, f.fitted(fits.EXP2, r), f.fma(base, correction, base_lost))
            return _scaled(f, excess, f.float_bits(shifted), base)

        return f.choose(f.abs(exponent) < 1.5 * f.limits.maxexp, within, lambda: _out_of_range(f, exponent))

    def at_edges() -> Real:
        return f.where(y == 0, 1, f.where(size == 1, 1 + 0 * f.sign(y), _out_of_range(f, y * (size - 1))))

    def with_sign() -> Real:
        is_whole, is_even = f.floor(y) == y, f.floor(y * 0.5) == y * 0.5
        signed = f.where(is_even, result, f.copysign(result, x))
        return f.where(is_whole, signed, f.where((size > 0) & (size < math.inf), math.nan, result))

    is_ordinary = (size > 0) & (size < math.inf) & (f.abs(y) < math.inf)
    result = f.choose(is_ordinary, of_size, lambda: f.where(x == 1, 1, at_edges()))
    return f.choose(x > 0, lambda: result, with_sign)


def arcsinh(f: Arithmetic, x: Real) -> Real:
    size, z = f.abs(x), x * x
    is_huge = size > 1e18
    excess = f.where(is_huge, size, size + z / (1 + f.sqrt(1 + z)))
    return f.copysign(log1p(f, excess) + f.where(is_huge, LN_2[0], 0), x)


def arccosh(f: Arithmetic, x: Real) -> Real:
    t, is_huge = x - 1, x > 1e18
    excess = f.where(is_huge, x, t + f.sqrt(f.fma(t, t, t + t)))
    return log1p(f, excess) + f.where(is_huge, LN_2[0], f.where(t < 0, math.nan, 0))


def arctanh(f: Arithmetic, x: Real) -> Real:
    size = f.abs(x)
    return f.copysign(0.5 * log1p(f, (size + size) / (1 - size)), x)
