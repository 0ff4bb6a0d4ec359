"""Every elementwise function, one row each: its types, meaning, derivative and spelling in C and CUDA."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from mlgraph.core.elements import (
    DTYPES,
    ELEMENTS,
    NUMPY_TYPES,
    Array,
    integer_range,
    is_float,
    is_half,
    is_integer,
    unsigned_like,
)
from mlgraph.core.errors import CompileError
from mlgraph.dialects.formulas import bessel, exponentials, gamma, magnitudes, normal, trigonometry
from mlgraph.dialects.formulas.arithmetic import Formula, on_arrays

# How the frontend converts operands before they meet:
#   any      to their common type
#   number   the same, but bool becomes i64
#   float    the same, but bool and integers become the default float
#   bits     the same, and floats are refused
#   integer  the same, but bool becomes i64, and floats are refused
Domain = Literal["any", "number", "float", "bits", "integer"]

CHEAP, MODERATE, COSTLY = 1, 4, 16
HIGHEST_POLYGAMMA = 5
# Both are `position < extent`, for the `where` that masks a tensor's padding. The first clears it. The
# second is only a hint: where it is false, that `where` may give anything.
IN_EXTENT, IS_NEEDED = "in_extent", "is_needed"
T = TypeVar("T")


class Function(NamedTuple):
    """One row of the table.

    `derivatives` takes a namespace of these functions, the operands and the result, and gives the partial
    derivative for each operand (None where it is zero). In a spelling, {0} is the first operand and {t}
    its type. The rest come from the table of element types: {u} is the type in which an integer wraps, {f}
    the suffix that libm uses, {bits} the width, and {unsigned} the unsigned type of that width.
    """

    name: str
    arity: int
    domain: Domain
    numpy: Callable[..., Any]
    c: str
    derivatives: Callable[..., tuple[Any, ...]] | None = None
    c_integer: str | None = None  # where integers are spelt differently from floats
    cuda: str | None = None  # where CUDA differs from `c`
    gives: Callable[[str], str] | None = None  # the result's type, where it is not the operands'
    only: str | None = None  # the one type of its domain that it takes
    cost: int = CHEAP
    public: bool = True  # programs can call it by name
    masks: tuple[int, ...] = ()  # the operands whose slope, where it is 0, stops even an infinite gradient
    formula: Formula | None = None  # defines `mlg_NAME_TYPE`, unless CUDA has its own spelling
    in_prelude: tuple[str, ...] = ()  # the types for which cpu_math.h defines that instead
    on_bits: bool = False  # it takes halves as they are, where the others compute in f32 and round

    @property
    def predicate(self) -> bool:
        return self.gives is _truth

    @property
    def is_exact(self) -> bool:
        """Whether its result is always an operand, but for the sign, and so needs no rounding."""
        return self.name in ("where", "maximum", "minimum", "negative", "abs", "copysign")

    def accepts(self, dtype: str) -> bool:
        if self.only:
            return dtype == self.only
        if is_float(dtype):
            return self.domain in ("any", "number", "float")
        return self.domain != "float" if is_integer(dtype) else self.domain in ("any", "bits")

    def result_dtype(self, dtype: str) -> str:
        return self.gives(dtype) if self.gives else dtype

    def alike(self, operands: Sequence[T]) -> Sequence[T]:
        """The operands that share one type: all but the condition of `where`."""
        return operands[1:] if self.name == "where" else operands

    def is_written_out(self, language: str, dtype: str) -> bool:
        """Whether its spelling calls a function that the emitter must make from the formula."""
        is_provided = self.cuda is not None if language == "cuda" else dtype in self.in_prelude
        return self.formula is not None and is_float(dtype) and not (is_provided or is_half(dtype))

    def spell(self, language: str, dtype: str, *operands: str) -> str:
        """The expression in C or CUDA, of operands that are names."""
        template = self.cuda if language == "cuda" and self.cuda and not is_half(dtype) else self.c
        if self.c_integer and not is_float(dtype):
            template = self.c_integer
        row = ELEMENTS[dtype]
        return template.format(
            *operands, t=row.c, u=row.compute, f=row.suffix, bits=row.bits, unsigned=unsigned_like(dtype)
        )


def _truth(dtype: str) -> str:
    return "bool"


def _elementary(
    name: str,
    numpy: Callable[..., Any],
    derivatives: Callable[..., tuple[Any, ...]],
    formula: Formula | None = None,
    **fields: Any,
) -> Function:
    """A function of floats that CUDA has, under libm's name. Without a formula, the C prelude has it."""
    arity = getattr(numpy, "nin", 1)
    operands = ", ".join(f"{{{number}}}" for number in range(arity))
    c, cuda = f"mlg_{name}_{{t}}({operands})", f"{name.replace('arc', 'a')}{{f}}({operands})"
    row = Function(name, arity, "float", numpy, c, derivatives, cuda=cuda, cost=COSTLY, formula=formula)
    return row._replace(**fields)


def _special(
    name: str, formula: Formula, derivatives: Callable[..., tuple[Any, ...]], **fields: Any
) -> Function:
    """A function of one float that NumPy lacks, so that the formula is its meaning too."""
    row = _elementary(name, on_arrays(formula), derivatives, formula, cuda=None, cost=2 * COSTLY)
    return row._replace(**fields)


def _polygamma(order: int) -> Function:
    def derivatives(f: Any, x: Any, _: Any) -> tuple[Any, ...]:
        if order == HIGHEST_POLYGAMMA:
            raise CompileError(f"gammaln has derivatives up to order {order + 1}, and digamma up to {order}")
        return (getattr(f, f"polygamma_{order + 1}")(x),)

    return _special(f"polygamma_{order}", partial(gamma.polygamma, order), derivatives, public=False)


def _hypot_derivatives(f: Any, x: Any, y: Any, length: Any) -> tuple[Any, ...]:
    """Both are 0 at the origin, like the slope of `abs`."""
    divisor = f.where(f.equal(length, 0.0), math.inf, length)
    return x / divisor, y / divisor


def _i1e_derivatives(f: Any, x: Any, result: Any) -> tuple[Any, ...]:
    """Near 0, i1e(x) / x is taken from the series, since the slope of the quotient would cancel."""
    z = x * x
    series = f.exp(-f.abs(x)) * (0.5 + z * (1 / 16 + z * (1 / 384 + z * (1 / 18432 + z / 1474560))))
    return (f.i0e(x) - f.sign(x) * result - f.where(f.less(z, 0.01), series, result / x),)


def _arithmetic(
    name: str,
    symbol: str,
    domain: Domain,
    derivatives: Callable[..., tuple[Any, ...]],
    numpy: Callable[..., Any],
) -> Function:
    wrapping = f"({{t}})(({{u}}){{0}} {symbol} ({{u}}){{1}})"
    return Function(name, 2, domain, numpy, f"{{0}} {symbol} {{1}}", derivatives, wrapping, public=False)


def _comparison(name: str, symbol: str, numpy: Callable[..., Any]) -> Function:
    return Function(name, 2, "any", numpy, f"{{0}} {symbol} {{1}}", gives=_truth, public=False)


def _bitwise(name: str, symbol: str, numpy: Callable[..., Any]) -> Function:
    return Function(name, 2, "bits", numpy, f"{{0}} {symbol} {{1}}", public=False)


def _shift(name: str, numpy: Callable[..., Any], shifted: str, emptied: str) -> Function:
    """A count that is negative, or is the width or more, shifts every bit out. C leaves those undefined."""
    c = f"({{u}}){{1}} < {{bits}} ? {shifted} : {emptied}"
    return Function(name, 2, "integer", numpy, c, public=False)


def _from_bits(dtype: str) -> Function:
    def meaning(x: Array) -> Any:
        return x.view(NUMPY_TYPES[dtype])

    c, bits = f"mlg_float_{dtype}({{0}})", unsigned_like(dtype)
    row = Function(f"bits_as_{dtype}", 1, "integer", meaning, c, gives=lambda _: dtype, only=bits)
    return row._replace(public=False, on_bits=True)


def _nextafter(x: Array, y: Array) -> Any:
    """Between two zeros it is `y`, as in C. NumPy has it so for all but float16."""
    return np.where(x == y, y, np.nextafter(x, y))


def _bits(x: Array) -> Any:
    return x.view(f"u{x.itemsize}")


def _popcount(x: Array) -> Any:
    """NumPy counts the bits of a negative number's magnitude, so it is given the unsigned bits."""
    return np.bitwise_count(_bits(x)).astype(x.dtype)


def _rounding(name: str, libm: str, numpy: Callable[..., Any]) -> Function:
    def meaning(x: Array) -> Any:
        return numpy(x) if x.dtype.kind in "fc" else x

    return Function(name, 1, "any", meaning, f"{libm}{{f}}({{0}})", c_integer="{0}")


def _extremum(name: str, symbol: str, numpy: Callable[..., Any], wins: str) -> Function:
    def derivatives(f: Any, x: Any, y: Any, _: Any) -> tuple[Any, ...]:
        is_first = getattr(f, wins)(x, y) | f.not_equal(x, x)
        first = f.where(f.equal(x, y), 0.5, f.where(is_first, 1.0, 0.0))
        return first, 1 - first

    c = f"({{0}} {symbol} {{1}}) | ({{0}} != {{0}}) ? {{0}} : {{1}}"
    return Function(
        name, 2, "any", numpy, c, derivatives, f"{{0}} {symbol} {{1}} ? {{0}} : {{1}}", masks=(0, 1)
    )


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y)
    reciprocal = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y < 0, reciprocal, np.power(x, np.maximum(y, 0)))


def _power_derivatives(f: Any, x: Any, y: Any, result: Any) -> tuple[Any, ...]:
    by_base = f.strong_multiply(f.power(x, y - 1), y)
    return by_base, f.chain(result, f.log(f.where(f.equal(x, 0.0), 1.0, x)))


def _philox(key: Array, position: Array, index: Array) -> Array:
    """The first 64 bits of Philox4x32-10, with the index and the position as its counter."""
    low = np.uint64(0xFFFFFFFF)
    key, position, index = (np.asarray(each).astype(np.uint64) for each in (key, position, index))
    words: list[Array] = [word for each in (index, position, key) for word in (each & low, each >> 32)]
    a, b, c, d, k0, k1 = words
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ k0, second & low, (first >> 32) ^ d ^ k1, first & low
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & low, (k1 + np.uint64(0xBB67AE85)) & low
    return np.asarray(b << 32 | a).astype(np.int64)


# fmt: off
_TABLE = (
    _arithmetic("add", "+", "number", lambda f, x, y, r: (1.0, 1.0), np.add),
    _arithmetic("subtract", "-", "number", lambda f, x, y, r: (1.0, -1.0), np.subtract),
    _arithmetic("multiply", "*", "any", lambda f, x, y, r: (y, x), np.multiply),
    Function("divide", 2, "float", np.divide, "{0} / {1}", lambda f, x, y, r: (1 / y, -r / y),
             cost=MODERATE, public=False),
    Function("floor_divide", 2, "number", np.floor_divide, "mlg_floor_divide_{t}({0}, {1})",
             cost=COSTLY, public=False),
    Function("remainder", 2, "number", np.remainder, "mlg_remainder_{t}({0}, {1})",
             lambda f, x, y, r: (1.0, -f.floor_divide(x, y)), cost=COSTLY, public=False),
    Function("power", 2, "number", _power, "mlg_power_{t}({0}, {1})", _power_derivatives,
             "mlg_power_{t}({0}, {1})", cuda="pow{f}({0}, {1})", cost=COSTLY, formula=exponentials.power,
             in_prelude=("f32",)),
    Function("negative", 1, "number", np.negative, "-{0}", lambda f, x, r: (-1.0,), "({t})(0 - ({u}){0})",
             public=False),
    Function("abs", 1, "any", np.abs, "fabs{f}({0})", lambda f, x, r: (f.sign(x),),
             "({t})({0} < 0 ? 0 - ({u}){0} : ({u}){0})"),
    Function("sign", 1, "number", np.sign, "{0} > 0 ? ({t})1 : {0} < 0 ? ({t})-1 : {0} == 0 ? ({t})0 : {0}"),
    _extremum("maximum", ">", np.maximum, "greater"),
    _extremum("minimum", "<", np.minimum, "less"),
    _rounding("floor", "floor", np.floor),
    _rounding("ceil", "ceil", np.ceil),
    _rounding("round", "rint", np.rint)._replace(public=False),

    Function("sqrt", 1, "float", np.sqrt, "sqrt{f}({0})", lambda f, x, r: (0.5 / r,), cost=MODERATE),
    _elementary("cbrt", np.cbrt, lambda f, x, r: (1 / 3 / (r * r),), magnitudes.cbrt),
    _elementary("hypot", np.hypot, _hypot_derivatives, magnitudes.hypot),
    Function("copysign", 2, "float", np.copysign, "copysign{f}({0}, {1})",
             lambda f, x, y, r: (f.sign(x) * f.sign(r), None)),
    _elementary("nextafter", np.nextafter, lambda f, x, y, r: (1.0, None), magnitudes.nextafter,
                cost=MODERATE, on_bits=True)._replace(numpy=_nextafter),

    _elementary("exp", np.exp, lambda f, x, r: (r,)),
    _elementary("exp2", np.exp2, lambda f, x, r: (math.log(2) * r,), exponentials.exp2),
    _elementary("expm1", np.expm1, lambda f, x, r: (f.exp(x),), exponentials.expm1, in_prelude=("f32",)),
    _elementary("log", np.log, lambda f, x, r: (1 / x,)),
    _elementary("log1p", np.log1p, lambda f, x, r: (1 / (1 + x),), exponentials.log1p, in_prelude=("f32",)),
    _elementary("log2", np.log2, lambda f, x, r: (math.log2(math.e) / x,), exponentials.log2),
    _elementary("log10", np.log10, lambda f, x, r: (math.log10(math.e) / x,), exponentials.log10),
    _elementary("sinh", np.sinh, lambda f, x, r: (f.cosh(x),), exponentials.sinh),
    _elementary("cosh", np.cosh, lambda f, x, r: (f.sinh(x),), exponentials.cosh),
    _elementary("tanh", np.tanh, lambda f, x, r: (1 - r * r,)),
    _elementary("arcsinh", np.arcsinh, lambda f, x, r: (1 / f.hypot(x, 1.0),), exponentials.arcsinh),
    _elementary("arccosh", np.arccosh, lambda f, x, r: (1 / (f.sqrt(x - 1) * f.sqrt(x + 1)),),
                exponentials.arccosh),
    _elementary("arctanh", np.arctanh, lambda f, x, r: (1 / ((1 - x) * (1 + x)),), exponentials.arctanh),
    Function("sigmoid", 1, "float", lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + mlg_exp_{t}(-{0}))",
             lambda f, x, r: (r * (1 - r),), cuda="1 / (1 + exp{f}(-{0}))", cost=COSTLY),

    _elementary("sin", np.sin, lambda f, x, r: (f.cos(x),), trigonometry.sin, in_prelude=("f32",)),
    _elementary("cos", np.cos, lambda f, x, r: (-f.sin(x),), trigonometry.cos, in_prelude=("f32",)),
    _elementary("tan", np.tan, lambda f, x, r: (1 + r * r,), trigonometry.tan),
    _elementary("arcsin", np.arcsin, lambda f, x, r: (1 / f.sqrt((1 - x) * (1 + x)),), trigonometry.arcsin),
    _elementary("arccos", np.arccos, lambda f, x, r: (-1 / f.sqrt((1 - x) * (1 + x)),), trigonometry.arccos),
    _elementary("arctan", np.arctan, lambda f, x, r: (1 / (1 + x * x),), trigonometry.arctan),
    _elementary("arctan2", np.arctan2, lambda f, y, x, r: (x / (x * x + y * y), -y / (x * x + y * y)),
                trigonometry.arctan2),

    _elementary("erf", np.vectorize(math.erf, otypes=[float]),
                lambda f, x, r: (2 / math.sqrt(math.pi) * f.exp(-x * x),), normal.erf, in_prelude=("f32",)),
    _special("erfc", normal.erfc, lambda f, x, r: (-2 / math.sqrt(math.pi) * f.exp(-x * x),),
             cuda="erfc{f}({0})"),
    _special("erfinv", normal.erfinv, lambda f, x, r: (math.sqrt(math.pi) / 2 * f.exp(r * r),)),
    _special("ndtr", normal.ndtr, lambda f, x, r: (normal.PEAK * f.exp(-0.5 * x * x),)),
    _special("ndtri", normal.ndtri, lambda f, x, r: (f.exp(0.5 * r * r) / normal.PEAK,)),
    _special("log_ndtr", normal.log_ndtr, lambda f, x, r: (f.log_ndtr_slope(x),)),
    _special("log_ndtr_slope", normal.log_ndtr_slope, lambda f, x, r: (-f.chain(r, f.normal_shortfall(x)),),
             public=False),
    _special("normal_shortfall", normal.normal_shortfall,
             lambda f, x, r: (1 - f.chain(f.log_ndtr_slope(x), r),), public=False),
    _special("gammaln", gamma.gammaln, lambda f, x, r: (f.digamma(x),)),
    _special("digamma", gamma.digamma, lambda f, x, r: (f.polygamma_1(x),)),
    *map(_polygamma, range(1, HIGHEST_POLYGAMMA + 1)),
    _special("i0e", bessel.i0e, lambda f, x, r: (f.i1e(x) - f.sign(x) * r,)),
    _special("i1e", bessel.i1e, _i1e_derivatives),

    _comparison("equal", "==", np.equal),
    _comparison("not_equal", "!=", np.not_equal),
    _comparison("less", "<", np.less),
    _comparison("less_equal", "<=", np.less_equal),
    _comparison("greater", ">", np.greater),
    _comparison("greater_equal", ">=", np.greater_equal),
    *(_comparison(name, "<", np.less)._replace(only="i64") for name in (IN_EXTENT, IS_NEEDED)),

    _bitwise("and", "&", np.bitwise_and),
    _bitwise("or", "|", np.bitwise_or),
    _bitwise("xor", "^", np.bitwise_xor),
    _shift("left_shift", np.left_shift, "({t})(({u}){0} << {1})", "({t})0"),
    _shift("right_shift", np.right_shift, "({t})({0} >> {1})", "({t})-({0} < 0)"),
    Function("popcount", 1, "integer", _popcount, "__builtin_popcountll(({unsigned}){0})",
             cuda="__popcll(({unsigned}){0})"),
    # The two halves of `bitcast`. Between integers of one width, a cast keeps the bits already.
    Function("float_bits", 1, "float", _bits, "mlg_bits_{t}({0})", gives=unsigned_like, public=False,
             on_bits=True),
    *map(_from_bits, filter(is_float, DTYPES)),

    # The first operand of `where` is bool, and its type is that of the other two.
    Function("where", 3, "any", np.where, "{0} ? {1} : {2}", public=False),
    # Gradient times slope. A zero gradient stays zero, whatever the slope.
    Function("chain", 2, "float", lambda g, slope: np.where(g == 0, g, g * slope),
             "{0} == 0 ? {0} : {0} * {1}", lambda f, g, slope, r: (slope, g), public=False, masks=(1,)),
    # A product in which either zero wins, as between two gradients.
    Function("strong_multiply", 2, "float", lambda x, y: np.where(x == 0, x, np.where(y == 0, y, x * y)),
             "{0} == 0 ? {0} : {1} == 0 ? {1} : {0} * {1}", lambda f, x, y, r: (y, x), public=False,
             masks=(0, 1)),
    # A product that is differentiated by its first operand alone. The gradient of its sum is a `vjp`.
    Function("weigh", 2, "float", np.multiply, "{0} * {1}", lambda f, y, weight, r: (weight, None),
             public=False),
    Function("fma", 3, "float", lambda x, y, z: x * y + z, "mlg_fma_{t}({0}, {1}, {2})",
             lambda f, x, y, z, r: (y, x, 1.0), cuda="fma{f}({0}, {1}, {2})", public=False),
    # It never rounds the product, where `fma` may on a processor without the instruction.
    Function("exact_fma", 3, "float", on_arrays(magnitudes.exact_fma), "mlg_exact_fma_{t}({0}, {1}, {2})",
             lambda f, x, y, z, r: (y, x, 1.0), cuda="fma{f}({0}, {1}, {2})", public=False,
             formula=magnitudes.exact_fma, in_prelude=("f32", "f64")),
    Function("philox", 3, "bits", _philox, "mlg_philox({0}, {1}, {2})", only="i64", cost=4 * COSTLY,
             public=False),
)
# fmt: on

FUNCTIONS = MappingProxyType({function.name: function for function in _TABLE})


class Reduction(NamedTuple):
    function: str
    numpy: np.ufunc

    def identity(self, dtype: str) -> float:
        if self.function in ("add", "multiply"):
            return int(self.function == "multiply")
        low, high = (-math.inf, math.inf) if is_float(dtype) else integer_range(dtype)
        return low if self.function == "maximum" else high


REDUCTIONS = MappingProxyType(
    {
        "sum": Reduction("add", np.add),
        "prod": Reduction("multiply", np.multiply),
        "max": Reduction("maximum", np.maximum),
        "min": Reduction("minimum", np.minimum),
    }
)
