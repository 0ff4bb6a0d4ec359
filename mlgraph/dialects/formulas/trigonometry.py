"""The circular functions and their inverses."""

from __future__ import annotations

import math
from itertools import pairwise

from mlgraph.dialects.formulas import fits
from mlgraph.dialects.formulas.arithmetic import Arithmetic, Real
from mlgraph.dialects.formulas.exponentials import rounder

HALF_PI = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33  # the sum of these
HUGE_ANGLE = 2.0**40  # from which three parts of pi / 2 are too few


def _sine(f: Arithmetic, r: Real) -> Real:
    """For |r| <= pi / 4, like the next."""
    z = r * r
    return f.fma(r * z, f.fitted(fits.SINE, z), r)


def _cosine(f: Arithmetic, r: Real) -> Real:
    z = r * r
    return f.fma(z, f.fitted(fits.COSINE, z), 1)


def _reduced(f: Arithmetic, x: Real) -> tuple[Real, Real]:
    """r and the low bits of n, where an f64 x is n pi / 2 + r, and is not huge."""

    def moderate() -> tuple[Real, Real]:
        shifted = f.fma(x, 2 / math.pi, rounder(f))
        whole, r = shifted - rounder(f), x
        for part in HALF_PI:
            r = f.exact_fma(whole, -part, r)
        return r, shifted

    r, shifted = f.choose(f.abs(x) < math.pi / 4, lambda: (x, rounder(f)), moderate)
    return r, f.float_bits(shifted)


def _reduced_huge(f: Arithmetic, x: Real) -> tuple[Real, Real]:
    """Payne and Hanek's method. With x = m 2^e for a whole m, only 192 bits of 2^e 2 / pi matter.

    Those above them give whole turns. A cascade of choices finds them, since a vector reads a table slowly.
    """
    bits = f.float_bits(x)
    place = ((bits >> 52) & 0x7FF) - (1023 + 40)
    words = [f.word(each) for each in fits.TWO_OVER_PI]
    for step in (8, 4, 2, 1):
        skips = place & 64 * step != 0
        words = [f.where(skips, later, word) for word, later in zip(words, words[step:])]
    shift = place & 63
    back = shift ^ 63
    a, b, c = (word << shift | later >> 1 >> back for word, later in pairwise(words))
    pieces = a >> 16, (a << 32 | b >> 32) & 2**48 - 1, (b << 16 | c >> 48) & 2**48 - 1, c & 2**48 - 1
    first, second, third, fourth = (
        f.from_bits(piece | 1023 + 6 - 48 * number << 52) - 2.0 ** (6 - 48 * number)
        for number, piece in enumerate(pieces)
    )
    m = f.from_bits(bits & 2**63 + 2**52 - 1 | 1023 + 52 << 52)
    quarters = f.exact_fma(m, first, f.round(m * first * 0.25) * -4)
    product = m * second
    shifted = (quarters + product) + rounder(f)
    high, low = quarters - (shifted - rounder(f)) + product, f.exact_fma(m, second, -product)
    is_tiny = f.abs(high) < 2.0**-20  # then each term may cancel against the sum so far
    tiny = f.exact_fma(m, fourth, f.exact_fma(m, third, high + low))
    high, low = f.where(is_tiny, tiny, high), f.where(is_tiny, 0, f.fma(m, third, low))
    return f.fma(high, HALF_PI[0], f.fma(high, HALF_PI[1], f.fma(low, HALF_PI[0], x - x))), f.float_bits(
        shifted
    )


def _in_quadrant(f: Arithmetic, r: Real, quadrant: Real) -> Real:
    value = f.choose(quadrant & 1 == 0, lambda: _sine(f, r), lambda: _cosine(f, r))
    return f.choose(quadrant & 2 == 0, lambda: value, lambda: -value)


def _tangent(f: Arithmetic, r: Real, quadrant: Real) -> Real:
    z = r * r
    tangent = f.fma(r * z, f.fitted(fits.TANGENT, z), r)
    return f.choose(quadrant & 1 == 0, lambda: tangent, lambda: -1 / tangent)


def huge_sin(f: Arithmetic, x: Real) -> Real:
    return _in_quadrant(f, *_reduced_huge(f, x))


def huge_cos(f: Arithmetic, x: Real) -> Real:
    r, quadrant = _reduced_huge(f, x)
    return _in_quadrant(f, r, quadrant + 1)


def huge_tan(f: Arithmetic, x: Real) -> Real:
    return _tangent(f, *_reduced_huge(f, x))


def sin(f: Arithmetic, x: Real) -> Real:
    usual = f.choose(x == 0, lambda: x, lambda: _in_quadrant(f, *_reduced(f, x)))
    return f.beyond(HUGE_ANGLE, x, huge_sin, usual)


def cos(f: Arithmetic, x: Real) -> Real:
    r, quadrant = _reduced(f, x)
    return f.beyond(HUGE_ANGLE, x, huge_cos, _in_quadrant(f, r, quadrant + 1))


def tan(f: Arithmetic, x: Real) -> Real:
    if f.dtype == "f32":  # whose reduction is in the prelude
        return f.sin(x) / f.cos(x)
    return f.beyond(HUGE_ANGLE, x, huge_tan, f.where(x == 0, x, _tangent(f, *_reduced(f, x))))


def sin_and_cos_of_half_turns(f: Arithmetic, x: Real) -> tuple[Real, Real]:
    """Of pi x, up to a sign that they share. The reduction is exact, so the zeros are too."""
    r = x - f.round(x)
    is_steep = f.abs(r) > 0.25
    angle = math.pi * f.where(is_steep, 0.5 - f.abs(r), r)
    sine, cosine = _sine(f, angle), _cosine(f, angle)
    return f.where(is_steep, f.copysign(cosine, r), sine), f.where(is_steep, sine, cosine)


def _folded_arcsin(f: Arithmetic, size: Real) -> Real:
    """arcsin(size) up to 1 / 2, and half of arccos(size) from there."""
    z = f.where(size > 0.5, f.fma(size, -0.5, 0.5), size * size)
    s = f.choose(size > 0.5, lambda: f.sqrt(z), lambda: size)
    return f.fma(s * z, f.fitted(fits.ARCSIN, z), s)


def _from_quarters(f: Arithmetic, quarters: Real, angle: Real) -> Real:
    """quarters pi / 2 + angle."""
    high, low = f.split(*HALF_PI[:2])
    return f.fma(quarters, high, f.fma(quarters, low, angle))


def arcsin(f: Arithmetic, x: Real) -> Real:
    size = f.abs(x)
    angle = _folded_arcsin(f, size)
    return f.copysign(f.where(size > 0.5, _from_quarters(f, 1, -2 * angle), angle), x)


def arccos(f: Arithmetic, x: Real) -> Real:
    is_far, angle = f.abs(x) > 0.5, f.copysign(_folded_arcsin(f, f.abs(x)), x)
    return _from_quarters(f, f.where(is_far, f.where(x < 0, 2, 0), 1), f.where(is_far, 2 * angle, -angle))


def _arctan_to_one(f: Arithmetic, t: Real) -> Real:
    z = t * t
    return f.choose(t == 1, lambda: math.pi / 4, lambda: f.fma(t * z, f.fitted(fits.ARCTAN, z), t))


def arctan(f: Arithmetic, x: Real) -> Real:
    size = f.abs(x)
    angle = _arctan_to_one(f, f.choose(size > 1, lambda: 1 / size, lambda: size))
    return f.copysign(f.choose(size > 1, lambda: _from_quarters(f, 1, -angle), lambda: angle), x)


def arctan2(f: Arithmetic, y: Real, x: Real) -> Real:
    across, up = f.abs(x), f.abs(y)
    is_steep = up > across
    low, high = f.choose(is_steep, lambda: (across, up), lambda: (up, across))
    angle = _arctan_to_one(f, f.choose(low == high, lambda: f.where(low == 0, 0, 1), lambda: low / high))
    side = f.copysign(1, x)
    turned = _from_quarters(f, f.where(is_steep, 1, 1 - side), angle * f.where(is_steep, -side, side))
    return f.copysign(f.choose((x > 0) & (up <= across), lambda: angle, lambda: turned), y)
