"""The elementwise functions of complex numbers, in real arithmetic.

The derivative passes see only these formulas. So each side of a `where` is the function itself on a whole
neighbourhood, and a part's size is taken by `where` and never by `abs`, whose slope at 0 is 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType

from mlgraph.transforms.complex.numbers import Complex, Real, multiply, where

_LONGEST_POWER = 100  # as in NumPy, a smaller whole exponent is multiplied out


def _add(z: Complex, w: Complex) -> Complex:
    return Complex(z.re + w.re, z.im + w.im)


def _subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.re - w.re, z.im - w.im)


def _negative(z: Complex) -> Complex:
    return z.each(Real.__neg__)


def _equal(z: Complex, w: Complex) -> Real:
    return z.re.equal(w.re) & z.im.equal(w.im)


def _by_size(z: Complex) -> tuple[Real, Real, Real]:
    """Whether the imaginary part is the larger, and then the larger and the smaller part."""
    swaps = z.re.abs() < z.im.abs()
    return swaps, where(swaps, z.im, z.re), where(swaps, z.re, z.im)


def _divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing."""
    if w.im.number == 0:
        return z.each(lambda part: part / w.re)
    swaps, large, small = _by_size(w)
    ratio = small / where(large.equal(0), large.full(1), large)
    scale, u, v = large + small * ratio, where(swaps, z.im, z.re), where(swaps, z.re, z.im)
    im = where(swaps, u * ratio - v, v - u * ratio)
    return Complex((u + v * ratio) / scale, im / scale)


def _abs(z: Complex) -> Real:
    """Its slope at 0 is 0."""
    largest = z.re.abs().maximum(z.im.abs()).fixed()
    x, y = z.re / largest, z.im / largest
    is_infinite = z.re.abs().equal(math.inf) | z.im.abs().equal(math.inf)
    size = where(largest.equal(0), largest, largest * (x * x + y * y).sqrt())
    return where(is_infinite, size.full(math.inf), size)


def _sign(z: Complex) -> Complex:
    size = _abs(z)
    return where(size.equal(0), z.full(0), z.each(lambda part: part / size))


def _scaled(size: Real, factor: Real) -> Real:
    """A zero factor wins over an infinite size, so a function stays real on the real axis."""
    return factor if size.number == 1 or factor.number == 0 else size.strong_multiply(factor)


def _exp(z: Complex) -> Complex:
    size = z.re.exp()
    return Complex(_scaled(size, z.im.cos()), _scaled(size, z.im.sin()))


def _expm1(z: Complex) -> Complex:
    half = (0.5 * z.im).sin()
    return Complex(z.re.expm1() * z.im.cos() - 2 * half * half, _scaled(z.re.exp(), z.im.sin()))


def _log(z: Complex) -> Complex:
    """Near the unit circle, rounding the magnitude would cost its logarithm most of its digits."""
    _, large, small = _by_size(z)
    excess = (large - 1) * (large + 1) + small * small
    return Complex(where(excess.abs() < 0.5, 0.5 * excess.log1p(), _abs(z).log()), z.im.arctan2(z.re))


def _log1p(z: Complex) -> Complex:
    shifted, excess = Complex(z.re + 1, z.im), z.re * (z.re + 2) + z.im * z.im
    size = where(excess.abs() < 0.5, 0.5 * excess.log1p(), _abs(shifted).log())
    return Complex(size, z.im.arctan2(shifted.re))


def _in_base(base: float) -> Callable[[Complex], Complex]:
    return lambda z: _log(z).each(lambda part: part * (1 / math.log(base)))


def _sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum that cannot cancel, and the smaller from that."""
    x, y = z
    is_left, is_below = x < 0, (y < 0) | (1 / y < 0)  # the sign of a zero picks the side of the cut
    large = (0.5 * _abs(z) + 0.5 * where(is_left, -x, x)).sqrt()
    small = 0.5 * y / where(large.equal(0) | y.abs().equal(math.inf), large.full(1), large)
    sign = where(is_below, y.full(-1), y.full(1))
    return where(is_left, Complex(small * sign, large * sign), Complex(large, small))


def _power(z: Complex, w: Complex) -> Complex:
    exponent = w.re.number if w.im.number == 0 else None
    if exponent == 0.5:
        return _sqrt(z)
    if exponent is not None and abs(exponent) < _LONGEST_POWER and exponent == int(exponent):
        power = _whole_power(z, abs(int(exponent)))
        return _divide(z.full(1), power) if exponent < 0 else power
    power = _exp(multiply(w, _log(z), _scaled))
    for small in (1, 2):  # at 0 the logarithm has lost their slopes
        power = where(z.equals_real(0) & w.equals_real(small), _whole_power(z, small), power)
    return power


def _whole_power(z: Complex, exponent: int) -> Complex:
    if exponent < 2:
        return z if exponent else z.full(1)
    half = _whole_power(z, exponent // 2)
    square = multiply(half, half)
    return multiply(square, z) if exponent % 2 else square


def _hyperbolic(x: Real) -> tuple[Real, Real]:
    return 0.5 * (x.expm1() - (-x).expm1()), 0.5 * (x.exp() + (-x).exp())


def _sinh(z: Complex) -> Complex:
    sinh, cosh = _hyperbolic(z.re)
    return Complex(_scaled(sinh, z.im.cos()), _scaled(cosh, z.im.sin()))


def _cosh(z: Complex) -> Complex:
    sinh, cosh = _hyperbolic(z.re)
    return Complex(_scaled(cosh, z.im.cos()), _scaled(sinh, z.im.sin()))


def _tanh(z: Complex) -> Complex:
    """Divided through by cosh(x) squared, so that nothing overflows."""
    tanh, sin, cos = z.re.tanh(), z.im.sin(), z.im.cos()
    decay = (-2 * where(z.re < 0, -z.re, z.re)).exp()
    scale = cos * cos + (tanh * sin) * (tanh * sin)
    return Complex(tanh / scale, sin * cos * (4 * decay / ((1 + decay) * (1 + decay))) / scale)


def _turned(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """`function(1j * z) / 1j`, for an odd function with real coefficients. Swapping the parts does that."""
    return lambda z: Complex(*reversed(function(Complex(z.im, z.re))))


FORMULAS: Mapping[str, Callable[..., Complex | Real]] = MappingProxyType(
    {
        "add": _add,
        "subtract": _subtract,
        "multiply": multiply,
        "divide": _divide,
        "power": _power,
        "negative": _negative,
        "equal": _equal,
        "not_equal": lambda z, w: ~_equal(z, w),
        "abs": _abs,
        "sign": _sign,
        "round": lambda z: z.each(lambda part: part.round()),
        "sqrt": _sqrt,
        "exp": _exp,
        "expm1": _expm1,
        "log": _log,
        "log1p": _log1p,
        "log2": _in_base(2),
        "sin": _turned(_sinh),
        "cos": lambda z: _cosh(Complex(-z.im, z.re)),
        "tan": _turned(_tanh),
        "tanh": _tanh,
    }
)
