"""Each distribution passes a seeded test of fit against scipy.stats, and keeps the generator's promises."""

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

COUNT, LEVEL = 40_000, 1e-3
ALPHAS = np.array([1e-3, 0.05, 0.5, 1, 2.5, 30, 1e6, 1e12])
BETAS = np.array([[1e-3, 2e-3], [0.5, 0.5], [0.05, 3], [2, 5], [1e6, 3e6]])
RATES = np.array([1e-3, 0.7, 9.99, 10, 47.3, 9990, 1e6, 1e9, 1e15])
LOGITS = np.array([[-inf, 0, 1, -inf, -2, 0.5, -inf], [1000, 999, -inf, 0, 998, 1000, 997]])
CHANCES = np.array([0, 0.01, 0.6, 1])

FORMULAS = {
    "gamma": "random_gamma(alphas, [n, len(alphas)])",
    "beta": "random_beta(betas[:, 0], betas[:, 1], [n, len(betas)])",
    "poisson": "random_poisson(rates, [n, len(rates)])",
    "categorical": "random_categorical(logits, [n, len(logits)])",
    "bernoulli": "random_bernoulli(chances, [n, len(chances)])",
    "exponential": "random_exponential([n])",
    "orders": "vmap(lambda _: random_permutation(4))(zeros([n]))",
    "order": "random_permutation(n)",
}


def draw_all(device, count):
    text = f"graph f(n, alphas, betas, rates, logits, chances) {{ return {', '.join(FORMULAS.values())} }}"
    graph = mlgraph.loads(text, device, seed=3, strict_placement=True).f
    return dict(zip(FORMULAS, graph(count, ALPHAS, BETAS, RATES, LOGITS, CHANCES), strict=True))


@pytest.fixture(scope="module")
def draws():
    return draw_all("cpu", COUNT)


def assert_counts_fit(counts, chances):
    assert not counts[chances == 0].any()
    possible = chances > 0
    if possible.sum() > 1:
        assert scipy.stats.chisquare(counts[possible], COUNT * chances[possible]).pvalue > LEVEL


def assert_fits(sample, distribution, edges):
    """In bins, which also serves where the draws are counts, or are rounded to 0 or 1."""
    edges = np.unique(edges)
    counts = np.bincount(np.searchsorted(edges, sample), minlength=len(edges) + 1)
    assert_counts_fit(counts, np.diff([0, *distribution.cdf(edges), 1]))


LEVELS = np.array([0.0005, 0.005, *np.linspace(0.025, 0.975, 39), 0.995, 0.9995])


def test_gamma_fits(draws):
    for alpha, sample in zip(ALPHAS, draws["gamma"].T, strict=True):
        distribution = scipy.stats.gamma(alpha)
        assert_fits(sample, distribution, np.maximum(distribution.ppf(LEVELS), 1e-300))


def test_beta_fits(draws):
    assert ((draws["beta"] >= 0) & (draws["beta"] <= 1)).all()
    for (a, b), sample in zip(BETAS, draws["beta"].T, strict=True):
        distribution = scipy.stats.beta(a, b)
        assert_fits(sample, distribution, np.clip(distribution.ppf(LEVELS), 1e-300, 1 - 1e-12))


def test_poisson_fits(draws):
    for rate, sample in zip(RATES, draws["poisson"].T, strict=True):
        # Beyond the reach of SciPy's inverse, the normal distribution is as good as exact.
        distribution = scipy.stats.poisson(rate) if rate < 1e12 else scipy.stats.norm(rate, np.sqrt(rate))
        assert_fits(sample, distribution, distribution.ppf(LEVELS))
    assert_counts_fit(np.bincount(draws["poisson"][:, -1] % 8), np.full(8, 1 / 8))


def test_exponential_fits(draws):
    assert scipy.stats.kstest(draws["exponential"], "expon").pvalue > LEVEL


def test_choices_fit(draws):
    for logits, sample in zip(LOGITS, draws["categorical"].T, strict=True):
        assert_counts_fit(np.bincount(sample, minlength=len(logits)), scipy.special.softmax(logits))
    for chance, sample in zip(CHANCES, draws["bernoulli"].T, strict=True):
        assert_counts_fit(np.bincount(sample, minlength=2), np.array([1 - chance, chance]))


def test_every_permutation_is_as_likely(draws):
    orders, counts = np.unique(draws["orders"], axis=0, return_counts=True)
    assert_array_equal(np.sort(orders), [range(4)] * 24)
    assert_counts_fit(counts, np.full(24, 1 / 24))
    assert_array_equal(np.sort(draws["order"]), range(COUNT))
    assert scipy.stats.spearmanr(draws["order"], range(COUNT)).pvalue > LEVEL


@pytest.mark.parametrize("other", ["reference", "emulator"])
def test_every_device_draws_the_same(draws, other):
    """A shorter draw is the start of a longer one, or for a permutation, a part of it."""
    for name, sample in draw_all(other, 50).items():
        right = draws[name][draws[name] < 50] if name == "order" else draws[name][:50]
        tolerance = {"float32": 1e-6, "float64": 1e-9}.get(sample.dtype.name)
        if tolerance:
            assert_allclose(sample, right, tolerance, 1e-300, strict=True)
        else:
            assert_array_equal(sample, right, strict=True)


def test_types_and_shapes():
    text = """graph f(x) {
        return [random_gamma(0), random_gamma([1, 2]), random_gamma(x),
                random_beta(x[:, None], [1, 2]), random_poisson(0, [0, 2]), random_bernoulli(),
                random_exponential([2]), random_categorical(ones([2, 3]), axis=0),
                random_permutation(eye(2), 1), random_permutation(0)]
    }"""
    for declaration, default in (("", "float32"), ("default f64\n", "float64")):
        results = mlgraph.loads(declaration + text, "reference").f(np.ones(3))
        assert [(each.dtype.name, each.shape) for each in results] == [
            *[(default, ()), (default, (2,)), ("float64", (3,)), ("float64", (3, 2)), ("int64", (0, 2))],
            *[("bool", ()), (default, (2,)), ("int64", (3,)), (default, (2, 2)), ("int64", (0,))],
        ]
        assert results[0] == 0


def test_later_draws_do_not_depend_on_how_many_attempts_were_made():
    text = "graph f(p) { return random_gamma(p, [99]), random_poisson(p, [99]), random_uniform([3]) }"
    few, many = (mlgraph.loads(text, "reference").f(np.float64(each))[2] for each in (1, 1e6))
    assert_array_equal(few, many)


def test_rows_and_iterations_draw_afresh_and_replays_draw_alike():
    text = """graph noisy(alpha) { return random_gamma(alpha) }
    graph f(alpha) {
        y = zeros([3, 4], f64)
        for t in range(3) { y[t] = vmap(WRAP(noisy))(alpha) }
        return y, grad(sum(y), alpha)
    }"""
    alpha = np.full(4, 1.5)
    y, slope = mlgraph.loads(text.replace("WRAP", "recompute"), "cpu").f(alpha)
    right_y, right_slope = mlgraph.loads(text.replace("WRAP", ""), "reference").f(alpha)
    assert len(set(y.flat)) == 12
    assert_allclose([*y, slope], [*right_y, right_slope])


def slope_of_quantile(alpha, x):
    """By the tail that x lies in, which keeps the digits."""
    sign, ends = (-1, (0, x)) if x < alpha else (1, (x, mpmath.inf))
    by_alpha = mpmath.diff(lambda a: mpmath.gammainc(a, *ends, regularized=True), alpha)
    return sign * by_alpha / mpmath.exp((alpha - 1) * mpmath.log(x) - x - mpmath.loggamma(alpha))


def test_the_slopes_of_a_gamma_draw_are_those_of_its_quantile():
    text = """graph f(alpha) {
        x = random_gamma(alpha)
        slope = grad(sum(x), alpha)
        return x, slope, jvp(x, alpha, ones_like(alpha)), grad(sum(slope), alpha)
    }"""
    alphas = np.repeat([0.02, 0.3, 1, 1.6, 3, 8, 500], 6)
    xs, slopes, tangents, curvatures = mlgraph.loads(text, "reference").f(alphas)
    assert_allclose(tangents, slopes, 1e-12)
    with mpmath.workdps(30):
        assert_allclose(
            slopes, [float(slope_of_quantile(*map(mpmath.mpf, each))) for each in zip(alphas, xs)], 1e-9
        )
    levels, steps = scipy.stats.gamma.cdf(xs, alphas), 1e-4 * alphas
    low, middle, high = (scipy.stats.gamma.ppf(levels, alphas + n * steps) for n in (-1, 0, 1))
    assert_allclose(curvatures, (low - 2 * middle + high) / steps**2, 1e-3, 2e-6)


def test_gradients_are_unbiased():
    text = """graph f(alpha, a, b) {
        return grad(sum(random_gamma(alpha)), alpha), grad(sum(random_beta(a, b)), [a, b])
    }"""
    a, b = BETAS.T
    parameters = (np.tile(each, (4000, 1)) for each in (ALPHAS, a, b))
    by_alpha, (by_a, by_b) = mlgraph.loads(text, "reference").f(*parameters)
    for slopes, right in (by_alpha, 1), (by_a, b / (a + b) ** 2), (by_b, -a / (a + b) ** 2):
        assert (np.abs(slopes.mean(0) - right) < 4 * scipy.stats.sem(slopes)).all()


def test_a_bad_parameter_names_its_line_and_never_hangs(loads):
    text = """graph f(p) {
        for t in range(2) { p[5] += random_gamma(p[0])
            p[5] += random_poisson(p[1])
            p[5] += random_beta(p[2], 1)
            p[5] += random_bernoulli(p[3])
            p[5] += random_categorical(log(p[4:5])) }
        return p
    }"""
    graph = loads(text).f
    for place in range(5):
        for wrong in (-1, nan, inf):
            with pytest.raises(mlgraph.RunError, match=f":{place + 2}:"):
                graph(np.where(np.arange(6) == place, wrong, 0.5))
    assert_array_equal(graph(np.full(6, 0.5))[:5], 0.5)
