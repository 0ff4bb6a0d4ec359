"""Elementary functions are within 4 ulp, and long sums as accurate as NumPy's."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

EXACT = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "log2", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh")},
    "erf": lambda x: scipy.special.erf(x.astype(np.float64)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


def sweep(dtype):
    """Every binade, the range in which the functions bend, and the edges where they change method."""
    rng, bits = np.random.default_rng(0), 8 * np.dtype(dtype).itemsize
    anywhere = rng.integers(0, 2**bits, 20_000, f"uint{bits}").view(dtype)
    edges = np.array([0.5 * np.log(2), 0.5**0.5, 1, 2**0.5, 4, 9.1, 87.3365, 88.7228, np.pi / 2, np.pi])
    near = np.outer([*edges, *-edges], 1 + np.arange(-200, 200) * 2.0**-22)
    x = np.concatenate(
        [anywhere[np.isfinite(anywhere)], rng.normal(0, 2, 20_000), rng.uniform(-90, 90, 9000)]
    )
    x = np.concatenate([x, near.ravel(), np.pi / 2 * rng.integers(1, 2**45, 1000)]).astype(dtype)
    return x[np.abs(x) >= np.finfo(dtype).tiny]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_functions_are_within_4_ulp(loads, dtype):
    x = sweep(dtype)
    rng = np.random.default_rng(1)
    y = rng.normal(0, 3, x.shape).astype(dtype)
    with np.errstate(all="ignore"):  # powers all the way to overflow
        y[::2] = rng.uniform(-1, 1, len(y[::2])) * np.finfo(dtype).maxexp / np.log2(np.abs(x[::2]))
    calls = [*(f"{name}(x)" for name in EXACT), "arctan2(x, y)", "x ** y"]
    results = loads(f"graph f(x, y) {{ return {', '.join(calls)} }}").f(x, y)
    wide, limits = x.astype(np.longdouble), np.finfo(dtype)
    with np.errstate(all="ignore"):
        exact = [*(function(wide) for function in EXACT.values()), np.arctan2(wide, y), wide**y]
        for call, actual, right in zip(calls, results, exact, strict=True):
            rounded = right.astype(dtype)
            finite = np.isfinite(rounded)
            assert_array_equal(actual[~finite], rounded[~finite], call)
            normal = finite & (np.abs(right) >= limits.tiny)  # subnormals may be flushed
            assert np.all(np.abs(actual[finite & ~normal]) <= 2 * limits.tiny), call
            errors = (
                np.abs(actual - right)[normal]
                / np.spacing(np.minimum(abs(rounded), 0.75 * limits.max))[normal]
            )
            assert errors.max() <= 4, (
                f"{call} is {errors.max():.1f} ulp out at {x[normal][errors.argmax()]!r}"
            )


def test_long_sums_are_accurate_along_any_axis(loads):
    x = np.full((2**17, 3), 0.1, np.float32)
    model = loads("graph f(x, y) { return sum(x), sum(x, 0), sum(y, 1), mean(x, 0), var(x + 1000, 0) }")
    whole, down, along, mean, variance = model.f(x, x.T)
    assert_allclose([whole / 3, *down, *along, *(mean * len(x))], len(x) * float(x[0, 0]), rtol=1e-6)
    assert_allclose(variance, 0, atol=1e-6)
