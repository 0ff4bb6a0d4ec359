"""The one table of operations. It drives the value tests and the gradient tests on every device.

A row is an expression over `x`, `y` and `z`, and their shapes. Python evaluates the same text over NumPy and
op_meanings.py to get the right answer, unless the row gives other text for that.
"""

from typing import NamedTuple

FLOATS = ("f32", "f64")
INTEGERS = ("u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64")
NUMBERS = INTEGERS + FLOATS
BITS = ("bool", *INTEGERS)
ALL = ("bool", *NUMBERS)
AS_WIDE = (("u8", "i8"), ("u16", "i16"), ("u32", "i32", "f32"), ("u64", "i64", "f64"))

# The element type of the result, for each element type of the inputs.
SAME = {each: each for each in ALL}
FLOAT = SAME | dict.fromkeys(BITS, "f32")
NUMBER = SAME | {"bool": "i64"}
TOTAL = SAME | dict.fromkeys(BITS, "i64") | {"u64": "u64"}


def always(dtype):
    return dict.fromkeys(ALL, dtype)


BOOL, I64, F32, F64 = map(always, ("bool", "i64", "f32", "f64"))


class Indices(NamedTuple):
    """An `i64` input from `low` up to `high`, whatever the type of the others."""

    shape: tuple
    low: int
    high: int


class Op(NamedTuple):
    expression: str
    inputs: tuple
    result: dict
    types: tuple
    numpy: str
    positive: bool  # differentiable only on positive inputs
    rounds: bool  # it adds or multiplies several terms, in an order of its own
    finite: bool  # NumPy's treatment of infinities here is an accident of its algorithm


def op(expression, *inputs, result=SAME, types=ALL, numpy=None, positive=False, rounds=False, finite=False):
    return Op(expression, inputs, result, types, numpy or expression, positive, rounds, finite)


def unary(expression, result=FLOAT, **options):
    return op(expression, (37,), result=result, **options)


def binary(expression, result=SAME, **options):
    """Broadcasting pairs every special value with every other."""
    return op(expression, (19, 1), (19,), result=result, **options)


def summing(expression, *inputs, result=FLOAT, **options):
    return op(expression, *inputs, result=result, rounds=True, **options)


def constant(expression, result=F32, **options):
    return op(expression, result=result, types=("f32",), **options)


CUBE, IMAGES = (3, 4, 5), (2, 4, 5, 6)

TABLE = {
    "unary": [
        unary("-x", NUMBER),
        unary("+x", SAME, numpy="x"),
        unary("~x", SAME, types=BITS),
        unary("abs(x)", SAME),
        unary("sign(x)", NUMBER),
        unary("square(x)", SAME, numpy="x * x"),
        unary("floor(x)", SAME),
        unary("ceil(x)", SAME),
        unary("round(x)", SAME, numpy="rint(x) if x.dtype.kind == 'f' else x"),
        unary("round(x, 1)", SAME, types=FLOATS),
        unary("exp(x)"),
        unary("expm1(x)"),
        unary("log(x)", positive=True),
        unary("log1p(x)", positive=True),
        unary("log2(x)", positive=True),
        unary("sqrt(x)", positive=True),
        unary("rsqrt(x)", positive=True),
        unary("sin(x)"),
        unary("cos(x)"),
        unary("tan(x)"),
        unary("tanh(x)"),
        unary("erf(x)"),
        unary("sigmoid(x)"),
        unary("softplus(x)"),
        unary("gelu(x)", rounds=True),
        unary("relu(x)", SAME, types=NUMBERS),
        unary("isnan(x)", BOOL),
        unary("isinf(x)", BOOL),
        unary("isfinite(x)", BOOL),
        unary("clip(x, 1, 2)", NUMBER),
        unary("clip(x, None, 1)", NUMBER),
        unary("x ** 0", NUMBER),
        unary("x ** 2", NUMBER),
        unary("x ** 3", NUMBER),
        unary("x ** -1", SAME, types=FLOATS),
        unary("x ** 0.5", positive=True, finite=True),
        unary("2.5 ** x"),
        unary("x / 3"),
        unary("x // 3", NUMBER),
        unary("x % 3", NUMBER),
        unary("1 - x", NUMBER),
        unary("x * 0", NUMBER),
        unary("x + 0", NUMBER),
        unary("x - x", NUMBER),
        unary("x < 300", BOOL),
        unary("x > -1", BOOL),
        unary("x << 3", NUMBER, types=BITS),
        unary("x >> 7", NUMBER, types=BITS),
        unary("1 << x", NUMBER, types=BITS),
        unary("popcount(x)", NUMBER, types=BITS),
        *[unary(f"cast(x, {dtype})", always(dtype)) for dtype in ALL],
        *[unary(f"bitcast(x, {dtype})", always(dtype), types=alike) for alike in AS_WIDE for dtype in alike],
    ],
    "binary": [
        binary("x + y"),
        binary("x - y", NUMBER),
        binary("x * y"),
        binary("x / y", FLOAT),
        binary("x // y", NUMBER),
        binary("x % y", NUMBER),
        binary("x ** y", NUMBER, numpy="power(x, y)", positive=True),
        binary("power(x, y)", NUMBER, positive=True),
        binary("arctan2(x, y)", FLOAT),
        binary("maximum(x, y)"),
        binary("minimum(x, y)"),
        binary("where(x > y, x, y)"),
        binary("where(x, y, 1)", NUMBER),
        *[binary(f"x {symbol} y", BOOL) for symbol in ("==", "!=", "<", "<=", ">", ">=")],
        *[binary(f"x {symbol} y", types=BITS) for symbol in "&|^"],
        *[binary(f"x {symbol} y", NUMBER, types=BITS) for symbol in ("<<", ">>")],
        op("clip(x, y, z)", (19, 1), (19,), ()),
    ],
    "reductions": [
        summing("sum(x)", CUBE, result=TOTAL),
        summing("sum(x, 0)", (37, 3), result=TOTAL),
        summing("sum(x, axis=(0, -1), keepdims=True)", CUBE, result=TOTAL),
        summing("sum(x, axis=())", (3,), result=TOTAL),
        summing("sum(x, axis=0)", (0, 3), result=TOTAL),
        summing("sum(x)", (), result=TOTAL),
        summing("sum(x, dtype=f64)", (7,), result=F64),
        summing("prod(x, axis=1)", CUBE, result=TOTAL),
        summing("prod(x)", (2, 3), result=TOTAL),
        summing("prod(x)", (0,), result=TOTAL),
        summing("mean(x)", CUBE),
        summing("mean(x, -1, keepdims=True)", (2, 19)),
        summing("mean(x, axis=0)", (0, 2)),
        summing("mean(x, dtype=f64)", (7,), result=F64),
        summing("var(x, axis=1)", CUBE),
        summing("std(x, ddof=1)", (4, 5)),
        summing("logsumexp(x, axis=0)", (5, 4)),
        summing("logsumexp(x, keepdims=True)", (2, 3)),
        summing("cumsum(x)", (2, 3), result=TOTAL),
        summing("cumsum(x, axis=-2)", CUBE, result=TOTAL),
        summing("cumsum(x, 1)", (2, 0), result=TOTAL),
        summing("cumprod(x)", (2, 3), result=TOTAL),
        summing("cumprod(x, axis=-2)", CUBE, result=TOTAL),
        summing("cumprod(x, 1)", (2, 0), result=TOTAL),
        summing("cumprod(x, dtype=f64)", (5,), result=F64),
        op("cummax(x)", (2, 19), numpy="maximum.accumulate(x.ravel())"),
        op("cummax(x, 1)", (2, 0), numpy="maximum.accumulate(x, 1)"),
        op("cummin(x, axis=-2)", CUBE, numpy="minimum.accumulate(x, -2)"),
        op("max(x)", (37,)),
        op("max(x, axis=(0, 2), keepdims=True)", CUBE),
        op("min(x, axis=0)", (19, 3)),
        op("min(x, axis=1)", (0, 3)),
        op("argmax(x)", CUBE, result=I64),
        op("argmax(x, -1)", (3, 19), result=I64),
        op("argmin(x, axis=0, keepdims=True)", (7, 3), result=I64),
        op("argmin(x, keepdims=True)", (2, 3), result=I64),
        op("argmin(x, 1)", (0, 3), result=I64),
        op("argmax(x, 0)", (1, 3), result=I64),
        op("any(x, axis=1)", (9, 2), result=BOOL),
        op("any(x)", (0,), result=BOOL),
        op("all(x, 0, keepdims=True)", (2, 9), result=BOOL),
        op("all(x, axis=0)", (0, 2), result=BOOL),
    ],
    "shapes": [
        op("reshape(x, (-1, 6))", CUBE),
        op("reshape(x.T, 60)", CUBE),
        op("reshape(x, (3, 0))", (0, 2)),
        op("transpose(x, (1, -1, 0))", CUBE),
        op("swapaxes(x, 0, -2)", CUBE),
        op("broadcast_to(x, (2, 3, 4))", (3, 1)),
        op("tile(x, (2, 1, 2))", (2, 3)),
        op("tile(x, 2)", (2, 3)),
        op("repeat(x, 2, axis=0)", (2, 3)),
        op("repeat(x, [2, 0, 1, 3])", (2, 2)),
        op("concatenate([x, y, z], axis=-1)", (2, 3), (2, 0), (2, 1)),
        op("concatenate([x, y], None)", (2, 3), ()),
        op("concatenate(x)", CUBE),
        op("stack([x, y, x], axis=1)", (2, 3), (2, 3)),
        op("split(x, 2, axis=1)[1]", CUBE),
        op("split(x, [1, -1])[1]", (5, 2)),
        op("pad(x, 1)", (2, 3)),
        op("pad(x, [[0, 2], [1, 0]], constant_values=1)", (2, 3)),
        op("pad(x, (1, 2), constant_values=(1, 0))", (2, 0)),
        *[op(f"pad(x, (4, 1), '{mode}')", (3, 2)) for mode in ("edge", "reflect", "symmetric", "wrap")],
        op("flip(x)", (2, 3)),
        op("flip(x, 1)", CUBE),
        op("roll(x, -7)", (2, 3)),
        op("roll(x, (1, 2), (0, 2))", CUBE),
        op("roll(x, y, 1)", (2, 5), Indices((), -9, 9)),
        op("squeeze(x)", (1, 3, 1)),
        op("squeeze(x, -1)", (1, 3, 1)),
        op("expand_dims(x, (0, -1))", (2, 3)),
        op("tril(x)", CUBE),
        op("triu(x, -1)", (4, 3)),
        op("triu(x, 1)", (3,)),
        op("diagonal(x)", (4, 3)),
        op("diagonal(x, -1, 2, 0)", CUBE),
        op("diagonal(x, 5)", (3, 3)),
    ],
    "indexing": [
        op("x[-1, 1:, ::-2]", CUBE),
        op("x[None, ..., 3:0:-1, None]", CUBE),
        op("x[4:2]", (5, 2)),
        op("x[-9:9:3]", (7,)),
        op("x[y]", CUBE, Indices((), -3, 3)),
        op("x[:, y:y + 2]", CUBE, Indices((), 0, 3)),
        op("x[y + 3:y:-2]", (7, 2), Indices((), 0, 4)),
        op("x[y]", (4, 3), Indices((2, 5), -4, 4)),
        op("x[y]", (4, 3), Indices((0,), 0, 4)),
        op("x[:, y, z]", CUBE, Indices((2, 1), -4, 4), Indices((3,), -5, 5)),
        op("x[y, 1:3, z]", CUBE, Indices((6,), -3, 3), Indices((), -5, 5)),
        op("x[1, :, [4, 0, 4]]", CUBE),
        op("x[[0, 2], None, [1, 1]]", CUBE),
        op("take(x, y)", (2, 3), Indices((4,), -6, 6)),
        op("take(x, y, axis=1)", CUBE, Indices((2, 2), -4, 4)),
        op("take(x, y, mode='clip')", (5,), Indices((9,), -9, 9)),
        op("take(x, y, mode='wrap')", (5,), Indices((9,), -9, 9)),
        op("take_along_axis(x, y, 1)", CUBE, Indices((3, 2, 1), -4, 4)),
        op("sort(x)", (2, 37)),
        op("sort(x, axis=0)", (5, 3)),
        op("sort(x, None)", (2, 0)),
        op("argsort(x, kind='stable')", (2, 37), result=I64),
        op("argsort(x, axis=0)", (5, 3), result=I64),
    ],
    "creation": [
        constant("array([[1, 2.5], [-inf, nan]])"),
        constant("array([True, False])", BOOL),
        constant("array([2 ** 62 + 1, -1])", I64),
        constant("array([1, 2], u8)", always("u8")),
        constant("array([2 ** 64 - 1, 2 ** 63, 0], u64)", always("u64")),
        constant("array(pi, f64)", F64),
        constant("zeros([2, 0])"),
        constant("ones(3, i8)", always("i8")),
        constant("full((2, 2), -0.0)"),
        constant("full([2, 2], [7, 8])", I64),
        constant("arange(5)", I64),
        constant("arange(9, -3, -4)", I64),
        constant("arange(3, 1)", I64),
        constant("arange(0, 1, 0.1)"),
        constant("arange(1, 1.3, 0.1, f64)", F64),
        constant("arange(4, dtype=f32)"),
        constant("linspace(-1, 1, 11)"),
        constant("linspace(0.1, 2, 3, endpoint=False, dtype=f64)", F64),
        constant("linspace(2, 3, 1)"),
        constant("linspace(-5, 5, 4, dtype=i32)", always("i32")),
        constant("eye(3)"),
        constant("eye(2, 4, k=1, dtype=bool)", BOOL),
        op("one_hot(x, 4)", Indices((2, 3), -1, 6), result=F32, types=("f32",)),
        op("array(x)", (3,)),
        op("zeros_like(x)", (2, 3)),
        op("ones_like(x, f64)", (2, 3), result=F64),
        op("full_like(x, 1)", ()),
        op("full([2, 3], x)", (3,)),
        summing("linspace(x, y, 4)", (), (), finite=True),
    ],
    "products": [
        summing("x @ y", (5, 7), (7, 3), result=SAME),
        summing("x @ y", (7,), (7,), result=SAME),
        summing("x @ y", (4,), CUBE, result=SAME),
        summing("x @ y", CUBE, (5,), result=SAME),
        summing("x @ y", (2, 1, 2, 3), (3, 3, 2), result=SAME),
        summing("x @ y", (2, 0), (0, 3), result=SAME),
        summing("x.T @ x", (3, 1), result=SAME),
        summing("outer(x, y)", (2, 2), (3,), result=SAME),
        summing("einsum('bij,bkj->kib', x, y)", CUBE, (3, 2, 5), result=SAME),
        summing("einsum('ii', x)", (4, 4), result=SAME),
        summing("einsum('...ji', x)", CUBE, result=SAME),
        summing("einsum('...i,...i->...', x, y)", (2, 1, 3), (4, 3), result=SAME),
        summing("einsum('ij,jk,kl', x, y, z)", (2, 3), (3, 4), (4, 2), result=SAME, finite=True),
        summing("sparse([[2, 1], [0, 3], [2, 1]], x, [3, 4]) @ y", (3,), (4, 2), types=FLOATS, finite=True),
        summing("y @ sparse([[1, 0], [0, 2]], x, [2, 3]).T", (2,), (2, 2, 3), types=FLOATS, finite=True),
    ],
    "networks": [
        summing("softmax(x)", (3, 19)),
        summing("softmax(x, axis=0)", CUBE),
        summing("log_softmax(x)", (3, 7)),
        summing("layer_norm(x)", (3, 19)),
        summing("layer_norm(x, eps=0.5)", (2, 1)),
        summing("cross_entropy(x, y)", CUBE, Indices((3, 4), 0, 5)),
        summing("cross_entropy(x, softmax(y))", (2, 3), (2, 3), types=FLOATS, finite=True),
        summing("conv2d(x, y)", (1, 2, 4, 5), (3, 2, 2, 3), result=SAME),
        summing("conv2d(x, y, z, (2, 1), 1, (1, 2), groups=2)", IMAGES, (2, 2, 3, 2), (2,), result=SAME),
        summing("conv2d(x, y, padding='same')", (2, 4, 3), (1, 2, 2, 3), result=SAME),
        op("max_pool2d(x, 2)", (1, 2, 5, 6)),
        op("max_pool2d(x, (3, 2), stride=2, padding=1, dilation=(1, 2), ceil_mode=True)", (2, 6, 5)),
        summing("avg_pool2d(x, 3, 2, 1)", (1, 2, 5, 6)),
        summing("avg_pool2d(x, 3, 2, 1, ceil_mode=True)", (1, 6, 5)),
        summing("avg_pool2d(x, (2, 3), None, 1, count_include_pad=False)", (1, 4, 5)),
        summing("clip_by_norm([x, y], 1.5)[1]", (2, 3), (4,), types=FLOATS, finite=True),
        summing("clip_by_norm(x, 100)", (2, 3), types=FLOATS, finite=True),
    ],
}

# Names that are not a function of their arguments' elements, and the file that tests each.
TESTED_ELSEWHERE = {
    "ops/test_random.py": "random_uniform random_normal random_int dropout",
    "ops/test_optimisers.py": "sgd adam",
    "language/test_gradients.py": "grad stop_gradient",
    "language/test_derivatives.py": "jvp vjp jacobian hessian recompute custom_gradient",
    "language/test_vmap.py": "vmap",
    "language/test_data_files.py": "load",
    "language/test_values_and_types.py": "len range zip enumerate record leaves",
}
