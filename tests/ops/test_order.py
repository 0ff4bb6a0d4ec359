"""What is built on sorting, against NumPy: the keywords, the awkward input and the errors."""

import numpy as np
import pytest
from families.order import top_k
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

METHODS = (
    *("linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "weibull"),
    *("closest_observation", "interpolated_inverted_cdf", "hazen", "median_unbiased", "normal_unbiased"),
)


def arguments():
    rng = np.random.default_rng(0)
    queries, scores = np.round(4 * rng.normal(size=(4, 9))), np.round(9 * rng.normal(size=(3, 307)))
    queries[0, :2], scores[0, [5, 306]], scores[1] = (nan, inf), nan, -inf
    wild = rng.normal(size=20)
    wild[[3, 8, 9, 12, 15, 16]] = inf, -inf, -inf, nan, -inf, inf
    return {
        "cube": rng.normal(size=(3, 4, 5)),
        "knots": np.sort(np.round(3 * rng.normal(size=20))),  # with repeats
        "heights": rng.normal(size=20),
        "labels": rng.integers(0, 7, 20),
        "queries": queries,
        "scores": scores,
        "wild": wild,
    }


# Each takes a path through the compiler of its own.
COMPILED = [
    "top_k(scores, 5)",
    "searchsorted(sort(wild), queries)",
    "interp(arange(-2, 22, 0.5), arange(20), wild)",
    "median(queries, 1)",
    "quantile(cube, abs(sin(heights[:2])), (0, 2), keepdims=True)",
    "bincount(labels, minlength=9)",
]
OTHERS = [
    *(f"top_k({each})" for each in ("scores, 1", "scores[:, :300], 9", "scores > 0, 3", "scores, 307")),
    "top_k(cube, 0)",
    "top_k(labels[:, None] * labels, 4, 0)",
    "top_k(tile(-labels, 15) - 1, 3)",
    *(
        f"searchsorted(knots[:{size}], queries, '{side}')"
        for size in (0, 1, 7, 8)
        for side in ("left", "right")
    ),
    "searchsorted(sort(wild), queries, 'right')",
    "searchsorted(heights, 0.5, sorter=argsort(heights))",
    "searchsorted([1, 2, 3], [2, 5])",
    "interp(queries, knots, heights)",
    "interp(queries, knots, heights, -1, 2)",
    "interp(queries, heights, knots, period=-3)",
    "interp(0.3, [0, 1], labels[:2])",
    "interp(wild, [-inf, 0, 1, inf], heights[:4])",
    "interp(heights, [0, 1], [1j, 2], right=3j)",
    "interp(heights, knots[9:10], heights[:1])",
    *(
        f"median({each})"
        for each in ("cube", "cube, (0, 2), keepdims=True", "labels", "knots[:0]", "cube[0, 0, 0]")
    ),
    "quantile(queries, [0.5, 0.2], 1)",
    "quantile(labels, 0.25)",
    *(f"quantile(heights, [0, 0.125, 0.25, 0.33, 0.375, 0.5, 1], method='{each}')" for each in METHODS),
    "bincount(labels[:0], minlength=2)",
    *(f"diff({each})" for each in ("cube, 0", "cube, 7", "labels, prepend=0", "labels, append=0.5")),
    "diff(cube, 1, 0, cube[:2], 3)",
    "meshgrid(knots)",
    "meshgrid(knots, labels[:3], cube[0, 0], indexing='ij')",
    "meshgrid(knots, labels[:3], [1, 2], sparse=True)",
    "moveaxis(cube, 0, -1)",
    "moveaxis(cube, [0, 1], [-1, -2])",
]


def test_against_numpy(device):
    given, formulas = arguments(), COMPILED + OTHERS * (device == "reference")
    text = f"default f64\ngraph f({', '.join(given)}) {{ return {', '.join(formulas)} }}"
    results = mlgraph.loads(text, device, strict_placement=True).f(*given.values())
    for formula, result in zip(formulas, results, strict=True):
        right = eval(formula, {**vars(np), "top_k": top_k}, given)
        for pair in zip(result, right, strict=True) if isinstance(right, tuple) else [(result, right)]:
            assert_allclose(*(each + 0 for each in pair), 1e-13, 1e-14, err_msg=formula, strict=True)


def test_a_few_of_many_take_no_whole_sort():
    graph = mlgraph.loads("graph f(x: f32[4, 1000000]) { return top_k(x, 5) }", "cpu").f
    assert graph.explain().to_dict()["arena_bytes"] < 1_000_000


def test_small_cases_join_the_kernel_of_a_loop(compiled_device):
    text = """graph f(x, heights) {
        for t in range(30) {
            x = roll(x, 1) * 0.9 + interp(median(x), [-1, 0, 2], heights) - top_k(x, 2)[0][1]
        }
        return x
    }"""
    x, heights = np.random.default_rng(0).normal(size=5), np.array([1.0, -1, 3])
    graph = mlgraph.loads(text, compiled_device).f
    result = graph(x, heights)
    assert [each["one_kernel"] for each in graph.explain(x, heights).to_dict()["loops"]] == [True]
    for _ in range(30):
        x = np.roll(x, 1) * 0.9 + np.interp(np.median(x), [-1, 0, 2], heights) - np.sort(x)[3]
    assert_allclose(result, x)


def test_slopes_by_the_knots_and_by_q():
    text = (
        "graph f(x, xp, q) { return grad(sum(interp(x, xp, [0, 2, 8])), [x, xp]), grad(quantile(xp, q), q) }"
    )
    (by_x, by_knots), by_q = mlgraph.loads(text, "reference").f(
        np.array([-1, 0.5, 3]), np.array([0.0, 1, 3]), np.float64(0.75)
    )
    assert_array_equal([by_x, by_knots], [[0, 2, 3], [-1, -1, -3]])
    assert by_q == 4


@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_value_without_a_bin_names_its_line(loads, wrong):
    with pytest.raises(mlgraph.RunError, match=r"(?s):2:.*out of range for 3 bins"):
        loads("graph f(x) {\n return bincount(x, length=3)\n}").f(np.array([0, wrong]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("top_k(x, 4)", "the 4 largest of 3"),
        ("searchsorted(x, 1, 'middle')", "left"),
        ("searchsorted(x[None], 1)", "must be a vector"),
        ("interp(1, x, x[:2])", "of one length"),
        ("interp(1, x[:0], x[:0])", "no points"),
        ("quantile(x, 50)", "from 0 to 1"),
        ("quantile(x, x + nan)", "from 0 to 1"),
        ("quantile(x, 0.5, method='best')", "no method"),
        ("bincount([1, 2])", "number of bins"),
        ("bincount(x, length=3)", "integers"),
        ("diff(x, -1)", "negative"),
        ("moveaxis(x[None], [0, 1], 0)", "a destination for each"),
    ],
)
def test_mistakes(formula, message):
    with pytest.raises(mlgraph.Error, match=f"(?s):2:.*{message}"):
        mlgraph.loads(f"graph f(x) {{\n return {formula}\n}}", "reference").f(np.ones(3))
