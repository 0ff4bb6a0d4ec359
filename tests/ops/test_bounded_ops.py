"""The library with run-time sizes, against the same program compiled for each size."""

import re

import numpy as np
import pytest
from op_rows import Indices
from op_table import TABLE
from test_distributions import IMPORT
from test_op_gradients import is_differentiable, sample, variables_of

import mlgraph
from mlgraph.core.elements import describe

SLACK = 2  # between a size in the table and its bound
NEEDS_STATIC_SIZES = r"all_|squeeze\(x\)|concatenate\(x\)|rfft2|conv.*(same|groups|, 2\)$)"

DERIVATIVES = """
    ref variables = [{}]
    first = grad(sum(sin(result)), variables, allow_unused=True)
    second = grad(sum(stack([sum(each * each) for each in first])), variables, allow_unused=True)
    result = [result, first, second, jvp(result, variables, variables, allow_unused=True)]"""


def program(parameters, expression, variables=""):
    derivatives = DERIVATIVES.format(variables) if variables else ""
    return f"graph f({parameters}) {{\n    result = {expression}{derivatives}\n    return result\n}}"


def assert_alike(actual, right, note):
    if isinstance(right, tuple):
        for pair in zip(actual, right, strict=True):
            assert_alike(*pair, note)
    else:
        tolerance = 1e-8 if right.dtype in (np.float64, np.complex128) else 2e-5
        np.testing.assert_allclose(actual, right, tolerance, tolerance, err_msg=note, strict=True)


def compare(text, device, bounds, calls):
    """A call that the static program refuses must fail too."""
    bounded, static = mlgraph.loads(text, device, bounds=bounds), mlgraph.loads(text, "reference")
    compared = 0
    for arrays in calls:
        try:
            right = static.f(*arrays)
        except mlgraph.Error:
            with pytest.raises(mlgraph.RunError):
                bounded.f(*arrays)
        else:
            assert_alike(bounded.f(*arrays), right, f"on {[each.shape for each in arrays]}")
            compared += 1
    assert compared


def shape_of(given):
    return given.shape if isinstance(given, Indices) else given


def resized(given, size, new):
    shape = tuple(new if each == size else each for each in shape_of(given))
    return given._replace(shape=shape) if isinstance(given, Indices) else shape


def rows_and_sizes():
    for family, rows in TABLE.items():
        for number, row in enumerate(rows):
            if not re.search(NEEDS_STATIC_SIZES, row.expression):
                for size in sorted({size for given in row.inputs for size in shape_of(given)} - {1}):
                    yield pytest.param(row, size, id=f"{family}-{number}-{size}")


@pytest.mark.parametrize(("row", "size"), list(rows_and_sizes()))
@pytest.mark.share(1 / 600, reference=1 / 40, emulator=0)
def test_rows_of_the_table(device, row, size):
    """Every axis of this size gets the run-time size `N`."""
    dtype, rng = row.types[-1], np.random.default_rng(0)

    def type_of(given):
        return describe("i64" if isinstance(given, Indices) else dtype, shape_of(resized(given, size, "N")))

    def array(given):
        values = sample(rng, given, row)
        return values if isinstance(given, Indices) or "f" in dtype else np.uint8(3 * abs(values))

    parameters = ", ".join(f"{name}: {type_of(given)}" for name, given in zip("xyz", row.inputs))
    variables = ", ".join("xyz"[each] for each in variables_of(row)) if is_differentiable(row) else ""
    sizes = {0, 1, size, size + SLACK}
    if re.search(r"broadcast_to|full|eye|arange|attention", row.expression):
        sizes.remove(1)  # which would broadcast against a static size, as no run-time size does
    calls = [[array(resized(given, size, each)) for given in row.inputs] for each in sorted(sizes)]
    compare(program(parameters, row.expression, variables), device, {"N": size + SLACK}, calls)


BOUNDS = {"B": 4, "M": 6, "N": 5}
SIZES = [(3, 4, 2), (4, 6, 5), (1, 1, 1), (2, 2, 4), (0, 3, 3), (2, 0, 3), (2, 3, 0)]
GRAM = "(x @ x.mT + eye(M, dtype=f64))"

# Of `x: f64[B, M, N]`. These have derivatives.
SMOOTH = [
    f"cholesky({GRAM})",
    f"cholesky(1e-12 * tril({GRAM}))",
    f"cho_solve(cholesky({GRAM}), x)",
    f"solve({GRAM}[:, ::-1], x)",
    f"solve(sum({GRAM}, 0) + eye(M, dtype=f64), x)",
    f"solve_triangular({GRAM}, x, trans=1)",
    f"inv({GRAM})",
    f"det({GRAM}[:, ::-1] / 4)",
    f"slogdet({GRAM}[:, ::-1])[1]",
    f"abs(solve({GRAM} + 1j, x))",
    f"expm({GRAM} / 9)",
    "eigh(x @ x.mT - diag(arange(M)))[0]",
    "eigh(x @ x.mT - diag(arange(M)))[1]",
    "qr(x)[0]",
    "qr(x)[1]",
    "svd(x)[0]",
    "svd(x)[1]",
    "svd(x)[2]",
    "lstsq(x, sin(x))",
    "norm(x, 'nuc', [1, 2])",
    "abs(fft(x, 6) + 1)",
    "irfft(rfft(x, 3, 1), 4, 1)",
    "fftshift(x)",
    "sort(x, 1)",
    "top_k(x, min(M, 3), 1)[0]",
    "interp(x, arange(N), sum(x, [0, 1]))",
    "tile(x, [N, 1])",
    "repeat(x, B, 1)",
    "roll(x, M // 2 - N, 1)",
    "stack(split(tile(x, 2), 2, 2))",
    "split(x, [M // 2], 1)[1]",
    "pad(x, [[0, 0], [N, 1], [0, 5 - N]], constant_values=2)",
    *(f"pad(x, [[0, 0], [N, 0], [0, 0]], '{mode}')" for mode in ("edge", "reflect", "symmetric", "wrap")),
    "diag(sum(x, [0, 1]), M - 2)",
    "diagonal(x, B - 2, 1, 2)",
    "var(x, 1, ddof=0.5)",
    "rms_norm(x, [M, N])",
    "batch_norm(x, None, None, training=True)",
    "group_norm(x, 2)",
    "conv1d(x[:, 1:], x[:, :-1], padding=1)",
    "conv_transpose1d(x, sin(reshape(arange(18, dtype=f64), [3, 2, 3]))[:M], stride=2)",
    "max_pool2d(x, 3, 2, 1, ceil_mode=True)",
    "max_pool1d(x, 2, 3, dilation=2, ceil_mode=True)",
    "avg_pool2d(x, 3, 2, 1, True, False)",
    "avg_pool1d(x, 3, 2, 1, True)",
    "cross_entropy(x[:, 1:], softmax(x[:, :-1]))",
    "attention(x[1:], x[:-1], x[1:], causal=True)",
    "dropout(x, 0.5)",
    "random_permutation(x, 1)",
    "sparse(argwhere(x > 0)[:, 1:], x[x > 0], [6, 5]).T @ pad(sum(x, 0), [[0, 6 - M], [0, 0]])",
    "dist.multivariate_normal(x.mT, cov=sum(x @ x.mT, 0) + eye(M, dtype=f64))",
    "dist.dirichlet(softmax(x), exp(x))",
]
OTHERS = [
    "[arange(N), arange(1, M, 2), arange(M, N, -1), arange(0, 9, N + 1), arange(N, dtype=f32)]",
    "[linspace(0, 1, N), linspace(-1, M, N, endpoint=False), eye(M, N, B - 1), one_hot(argsort(x), N)]",
    "[max(M, N), min(M, N, 3), max(M / 2, 2.5), stack([M, N]), mean([M, N])]",
    "[any([M > 2, N > 2]), all([M, N]), sum([M > 2, N > 2]), prod(x.shape), max(x.shape)]",
    "[fftfreq(N), rfftfreq(N, 0.5)]",
    "[sort(where(x > 1, nan, round(x))), argsort(where(x > 1, nan, where(x > 0, inf, round(x))), 1)]",
    "[sort(x > 0), argsort(cast(999 * x, i8)), top_k(where(x < 0, -inf, x), N), top_k(x > 0, 1)]",
    "[median(x, 1), median(cast(3 * x, i32)), quantile(x, [0.2, 1], [0, 2]), quantile(x, 0.3, 1, 'hazen')]",
    "[searchsorted(sort(x, None), x), searchsorted(sort(x, None), x, 'right')]",
    "interp(x, arange(N), sum(x, [0, 1]), period=7)",
    "bincount(reshape(argsort(x), -1), length=N)",
    "[random_uniform(x.shape), random_normal([N, B], f64), random_exponential([M]), random_permutation(N)]",
    "[random_bernoulli(sigmoid(x)), random_int(-M, N + 1, x.shape)]",
    "random_categorical(x, [2, B, M])",
    "[random_gamma(exp(x)), random_poisson(9 * exp(x))]",
    "dist.categorical(argsort(x)[..., 0], logits=x)",
    f"grad(sum(det(1e-4 * concatenate([0 * {GRAM}[:, :1], {GRAM}[:, 1:]], 1))) * 1e4 ** M, x)",
    "[each.mT @ each for each in [svd(0 * x)[0], svd(x[..., :1] * ones(N))[2].mT]]",
]


@pytest.mark.parametrize("expression", SMOOTH + OTHERS)
@pytest.mark.share(0, reference=1 / 30, cpu=1 / 100)
def test_three_run_time_sizes_at_once(device, expression, run_all):
    text = program("x: f64[B, M, N]", expression, "x" if expression in SMOOTH else "")
    rng = np.random.default_rng(0)
    calls = [[rng.normal(size=shape)] for shape in (SIZES if run_all else SIZES[::3])]
    compare(IMPORT * ("dist." in expression) + text, device, BOUNDS, calls)


@pytest.mark.parametrize(
    "expression",
    [
        "nonzero(x)",
        "where(x > 0)",
        "flatnonzero(x)",
        "argwhere(x)",
        "argwhere(x[0, 0] > 9)",
        "compress([True, False, True], x)",
        "compress(x[:, 0] > 0, x, 0)",
        "unique(x)",
        "unique(x, True, True, True)",
        "unique(x[:0], True, True, True)",
    ],
)
@pytest.mark.share(1 / 10, reference=1, emulator=0)
def test_sizes_that_the_data_gives(loads, expression):
    x = np.array([[0, 2, np.nan, 2], [1, 0, -3, np.nan], [2, 0, np.inf, 1]])
    right = eval(expression, vars(np) | {"x": x})
    for bounds in ({}, {"x.0": 5, "x.1": 6}):
        assert_alike(loads(program("x", expression), bounds=bounds).f(x), right, str(bounds))


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("sort(x)", "sort"),
        ("argsort(x)", "argsort"),
        ("rfft(x, 8)", "rfft"),
        ("cholesky(x)", "cholesky"),
        ("solve(x, x)", "lu_solve"),
        ("det(x)", "lu"),
        ("eigh(x)", "eigh"),
        ("qr(x)", "qr"),
        ("svd(x)", "svd"),
    ],
)
def test_a_composite_keeps_its_name(expression, name):
    model = mlgraph.loads(program("x: f32[B <= 3, N <= 40, N]", expression), "reference")
    assert re.search(rf'composite.*"{name}"', model.f.emit("tensor", np.ones((2, 5, 5))))


@pytest.mark.parametrize(
    ("expression", "what"),
    [
        ("fft(x)", "the length of a transform"),
        ("irfft(x[..., :3], N)", "the length of a transform"),
        ("squeeze(x)", "what squeeze drops"),
        ("split(x, N, 1)", "the number of parts"),
        ("repeat(x, [N, 1], 1)", "each of several counts"),
        ("arange(0, N, 0.5)", "an arange with a float"),
        ("concatenate(x.T)", "the number of rows"),
        ("max_pool1d(x, N)", "of a window"),
        ("all_sum(x)", "the sizes of a tensor"),
        ("conv1d(x, x, padding='same')", "'same' padding"),
        ("conv1d(x.mT, ones([2, 2, 1]), groups=2)", "the number of channels"),
        ("sparse([[0, 0]], [1], [N, N]) @ x[0, 0]", "the shape of a sparse matrix"),
    ],
)
def test_a_refusal_names_the_size_and_the_operation(expression, what):
    model = mlgraph.loads(program("x: f32[1, 2, N <= 8]", expression), "reference")
    message = f"(?=.*{expression.partition('(')[0]}).*the size N is known only at run time, but .*{what}"
    with pytest.raises(mlgraph.CompileError, match=message):
        model.f(np.ones((1, 2, 4)))
