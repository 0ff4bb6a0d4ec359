"""The elementwise functions of complex numbers, in real arithmetic.

The derivative passes may see nothing but a formula. So each side of a `where` is the function itself on a
whole neighbourhood, and a part's size is taken by `where` and never by `abs`, whose slope at 0 is 0.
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


def _reciprocal(z: Complex) -> Complex:
    return _divide(z.full(1), z)


def _abs(z: Complex) -> Real:
    return z.re.hypot(z.im)


def _sign(z: Complex) -> Complex:
    size = _abs(z)
    return where(size.equal(0), z.full(0), z.each(lambda part: part / size))


def _scaled(size: Real, factor: Real) -> Real:
    """A zero factor wins over an infinite size, so a function stays real on the real axis."""
    return factor if size.number == 1 or factor.number == 0 else size.strong_multiply(factor)


def _polar(size: Real, angle: Real) -> Complex:
    return Complex(_scaled(size, angle.cos()), _scaled(size, angle.sin()))


def _exp(z: Complex) -> Complex:
    return _polar(z.re.exp(), z.im)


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
    is_left, sign = x < 0, y.full(1).copysign(y)  # even a zero's sign picks the side of the cut
    large = (0.5 * _abs(z) + 0.5 * where(is_left, -x, x)).sqrt()
    small = 0.5 * y / where(large.equal(0) | y.abs().equal(math.inf), large.full(1), large)
    return where(is_left, Complex(small * sign, large * sign), Complex(large, small))


def _short_exponent(w: Complex) -> float | None:
    """One that needs no logarithm."""
    n = w.re.number if w.im.number == 0 else None
    return n if n is not None and (n == 0.5 or (abs(n) < _LONGEST_POWER and n == int(n))) else None


def _power(z: Complex, w: Complex) -> Complex:
    exponent = _short_exponent(w)
    if exponent is None:
        return _exp(multiply(w, _log(z), _scaled))
    if exponent == 0.5:
        return _sqrt(z)
    base = _reciprocal(z) if exponent < 0 else z  # first, since that of an overflowed power would be NaN
    return _whole_power(base, abs(int(exponent)))


def _power_slopes(z: Complex, w: Complex, result: Complex) -> tuple[Complex, ...]:
    """As for floats, a zero factor wins. At 0 the logarithm would lose the second derivative of a square."""
    lower = where(z.equals_real(0) & w.equals_real(2), z, _power(z, Complex(w.re - 1, w.im)))
    return multiply(w, lower, _scaled), multiply(result, _log(z), _scaled)


def _whole_power(z: Complex, exponent: int) -> Complex:
    if exponent < 2:
        return z if exponent else z.full(1)
    half = _whole_power(z, exponent // 2)
    square = multiply(half, half)
    return multiply(square, z) if exponent % 2 else square


def _sinh(z: Complex) -> Complex:
    return Complex(_scaled(z.re.sinh(), z.im.cos()), _scaled(z.re.cosh(), z.im.sin()))


def _cosh(z: Complex) -> Complex:
    return Complex(_scaled(z.re.cosh(), z.im.cos()), _scaled(z.re.sinh(), z.im.sin()))


def _tanh(z: Complex) -> Complex:
    """Divided through by cosh(x) squared, so that nothing overflows."""
    tanh, sin, cos = z.re.tanh(), z.im.sin(), z.im.cos()
    decay = (-2 * where(z.re < 0, -z.re, z.re)).exp()
    scale = cos * cos + (tanh * sin) * (tanh * sin)
    return Complex(tanh / scale, sin * cos * (4 * decay / ((1 + decay) * (1 + decay))) / scale)


def _arcsin(z: Complex) -> Complex:
    """This and the next two are Kahan's forms: two roots have the cuts, and nothing cancels."""
    (a, b), (c, d) = _sqrt(Complex(1 - z.re, -z.im)), _sqrt(Complex(1 + z.re, z.im))
    return Complex(z.re.arctan2(a * c - b * d), (a * d - b * c).arcsinh())


def _arccos(z: Complex) -> Complex:
    (a, b), (c, d) = _sqrt(Complex(1 - z.re, -z.im)), _sqrt(Complex(1 + z.re, z.im))
    return Complex(2 * a.arctan2(c), (b * c - a * d).arcsinh())


def _arccosh(z: Complex) -> Complex:
    (a, b), (c, d) = _sqrt(Complex(z.re - 1, z.im)), _sqrt(Complex(z.re + 1, z.im))
    return Complex((a * c + b * d).arcsinh(), 2 * b.arctan2(c))


def _arctanh(z: Complex) -> Complex:
    return _subtract(_log1p(z), _log1p(_negative(z))).each(lambda part: 0.5 * part)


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
        "exp2": lambda z: _polar(z.re.exp2(), math.log(2) * z.im),
        "expm1": _expm1,
        "log": _log,
        "log1p": _log1p,
        "log2": _in_base(2),
        "log10": _in_base(10),
        "sin": _turned(_sinh),
        "cos": lambda z: _cosh(Complex(-z.im, z.re)),
        "tan": _turned(_tanh),
        "sinh": _sinh,
        "cosh": _cosh,
        "tanh": _tanh,
        "arcsin": _arcsin,
        "arccos": _arccos,
        "arctan": _turned(_arctanh),
        "arcsinh": _turned(_arcsin),
        "arccosh": _arccosh,
        "arctanh": _arctanh,
    }
)

# For the common functions that choose a side: the derivative by each operand, from those and the result.
SLOPES: Mapping[str, Callable[..., tuple[Complex, ...]]] = MappingProxyType(
    {
        "divide": lambda z, w, r: (inverse := _reciprocal(w), _negative(multiply(r, inverse))),
        "power": _power_slopes,
        "sqrt": lambda z, r: (_divide(z.full(0.5), r),),
        "log": lambda z, r: (_reciprocal(z),),
        "log1p": lambda z, r: (_reciprocal(Complex(z.re + 1, z.im)),),
    }
)


def has_slopes(fn: str, last: Complex) -> bool:
    """Given the last operand. A real divisor or a small exponent makes a formula short already."""
    is_short = {"divide": last.im.number == 0, "power": _short_exponent(last) is not None}.get(fn)
    return fn in SLOPES and not is_short
