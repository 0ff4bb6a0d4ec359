"""The module of log-densities against scipy.stats, and how a program finds it."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import mlgraph
from mlgraph.frontend.library.modules import shipped_modules

IMPORT = 'import "mlgraph/distributions.mlg" as dist\n'
REALS = np.array([-30, -1.5, 0, 0.2, 0.9, 1, 4, 60, nan])
COUNTS = np.array([-1, 0, 1, 2, 2.5, 5, 7, 300, nan])
SIMPLEX = np.array([[0.2, 0.3, 0.5], [0.1, 0.8, 0.1], [0.2, 0.3, 0.6], [-0.1, 0.6, 0.5]])
VECTORS = np.random.default_rng(0).normal(size=(4, 2))


def covariance(a, b):
    return np.array([[a + 1, b], [b, 2]])


def dirichlet(x, a, b):
    inside = [stats.dirichlet.logpdf(each, [a, b, 2]) for each in x[:2]]
    return np.array([*inside, -inf, -inf])


def categorical(k, logits):
    return stats.rv_discrete(values=(range(3), special.softmax(logits))).logpmf(k)


# Each has the points, and then SciPy's meaning. The parameters a and b are in (0, 1) and above 1.
CASES = {
    "normal(x, a, b)": (REALS, lambda x, a, b: stats.norm.logpdf(x, a, b)),
    "student_t(x, b, a, 2 * a)": (REALS, lambda x, a, b: stats.t.logpdf(x, b, a, 2 * a)),
    "cauchy(x, a, b)": (REALS, lambda x, a, b: stats.cauchy.logpdf(x, a, b)),
    "laplace(x, a, b)": (REALS, lambda x, a, b: stats.laplace.logpdf(x, a, b)),
    "logistic(x, a, b)": (REALS, lambda x, a, b: stats.logistic.logpdf(x, a, b)),
    "lognormal(x, a, b)": (REALS, lambda x, a, b: stats.lognorm.logpdf(x, b, scale=np.exp(a))),
    "half_normal(x, b)": (REALS, lambda x, a, b: stats.halfnorm.logpdf(x, scale=b)),
    "exponential(x, b)": (REALS, lambda x, a, b: stats.expon.logpdf(x, scale=b)),
    "gamma(x, b, rate=a)": (REALS, lambda x, a, b: stats.gamma.logpdf(x, b, scale=1 / a)),
    "inverse_gamma(x, a, b)": (REALS, lambda x, a, b: stats.invgamma.logpdf(x, a, scale=b)),
    "weibull(x, b, 3 + a)": (REALS, lambda x, a, b: stats.weibull_min.logpdf(x, b, scale=3 + a)),
    "uniform(x, -a, b)": (REALS, lambda x, a, b: stats.uniform.logpdf(x, -a, a + b)),
    "beta(x, 1 + a, b)": (REALS, lambda x, a, b: stats.beta.logpdf(x, 1 + a, b)),
    "bernoulli(x, a)": (COUNTS, lambda k, a, b: stats.bernoulli.logpmf(k, a)),
    "binomial(x, 5, logits=b)": (COUNTS, lambda k, a, b: stats.binom.logpmf(k, 5, special.expit(b))),
    "poisson(x, b)": (COUNTS, lambda k, a, b: stats.poisson.logpmf(k, b)),
    "poisson(x, log_rate=a)": (COUNTS, lambda k, a, b: stats.poisson.logpmf(k, np.exp(a))),
    "negative_binomial(x, b, a)": (COUNTS, lambda k, a, b: stats.nbinom.logpmf(k, b, a)),
    "negative_binomial(x, b, log_mean=a)": (
        COUNTS, lambda k, a, b: stats.nbinom.logpmf(k, b, b / (b + np.exp(a)))),
    "categorical(x, stack([a, b, 1]))": (COUNTS, lambda k, a, b: categorical(k, np.log([a, b, 1]))),
    "categorical(x, logits=stack([a, b, 1]))": (COUNTS, lambda k, a, b: categorical(k, [a, b, 1])),
    "dirichlet(x, stack([a, b, 2]))": (SIMPLEX, dirichlet),
    "multivariate_normal(x, b, reshape(stack([a + 1, b, b, 2]), [2, 2]))": (
        VECTORS, lambda x, a, b: stats.multivariate_normal.logpdf(x, [b, b], covariance(a, b))),
}  # fmt: skip


def run(expression, *arguments, device="reference", header=""):
    parameters = ", ".join("xyz"[: len(arguments)])
    text = f"{IMPORT}{header}graph f({parameters}) {{ return {expression} }}"
    return mlgraph.loads(text, device=device).f(*arguments)


def test_every_distribution_has_a_case():
    lines = shipped_modules()["mlgraph/distributions.mlg"].read_text().splitlines()
    names = {line[6:].partition("(")[0] for line in lines if line.startswith("graph ") and line[6] != "_"}
    assert names == {each.partition("(")[0] for each in CASES}


def test_values_and_gradients():
    """The sum is -inf or NaN, and the points that make it so must add nothing to its gradient."""
    lines = [
        f"x = points[{n}]\ny = dist.{call}\nresults += [[y, grad(sum(y), [p, x], allow_unused=True)]]"
        for n, call in enumerate(CASES)
    ]
    text = "\n".join([IMPORT, "graph f(p, points) {", "a, b = p", "results = []", *lines, "return results }"])
    p, step = np.array([0.35, 1.3]), 1e-6
    results = mlgraph.loads(text, device="reference").f(p, [x for x, _ in CASES.values()])
    for (call, (x, meaning)), (value, (by_p, by_x)) in zip(CASES.items(), results, strict=True):
        right = meaning(x, *p)
        assert_allclose(value, right, rtol=1e-13, err_msg=call, strict=True)
        inside = np.isfinite(right)
        slopes = [(meaning(x, *p + h)[inside] - meaning(x, *p - h)[inside]).sum() for h in step * np.eye(2)]
        assert_allclose(by_p, np.array(slopes) / (2 * step), 1e-6, 1e-7, err_msg=call)
        assert not by_x[~inside].any(), call
        if x is REALS:
            smooth = inside & (x != 0)
            slopes = (meaning(x[smooth] + step, *p) - meaning(x[smooth] - step, *p)) / (2 * step)
            assert_allclose(by_x[smooth], slopes, 1e-6, 1e-7, err_msg=call)


def test_edges_and_parameters_out_of_range():
    edges = {
        "gamma(0, 1, 2)": -np.log(2),
        "gamma(0, 0.5)": inf,
        "gamma(inf, 2)": -inf,
        "weibull(0, 1)": 0,
        "beta(1, 3, 1)": np.log(3),
        "dirichlet([0, 1], 1)": 0,
        "student_t(1, inf)": stats.norm.logpdf(1),
        "student_t(1, 1e14)": stats.norm.logpdf(1),
        "bernoulli(0, logits=800)": -800,
        "binomial(4, 4, 1)": 0,
        "binomial(0, 4, logits=-inf)": 0,
        "poisson(0, 0)": 0,
        "poisson(1, 0)": -inf,
        "negative_binomial(3, 1e14, log_mean=1)": stats.poisson.logpmf(3, np.e),
        "categorical(1, logits=[0, -inf])": -inf,
    }
    invalid = [
        "normal(0, 0, 0)",
        "gamma(1, -1)",
        "uniform(1, 2, 2)",
        "bernoulli(1, 1.5)",
        "binomial(1, 2.5, 0.5)",
    ]
    invalid += [
        "poisson(-1, -1)",
        "categorical(0, [2, -1])",
        "multivariate_normal([1], cov=[[-1]], check=False)",
    ]
    edges |= dict.fromkeys(invalid, nan)
    actual = run(f"[{', '.join(f'dist.{each}' for each in edges)}]", header="default f64\n")
    assert_allclose(actual, list(edges.values()), rtol=1e-12, atol=1e-15)


def test_a_parameter_that_has_overflowed_adds_nothing_to_a_gradient():
    assert_array_equal(run("grad(sum(dist.gamma(x, y)), x)", np.ones(()), np.array([3, inf])), 1)


def test_batches_of_parameters_broadcast():
    logits, k = VECTORS, np.array([[0], [1], [1]])
    assert_allclose(
        run("dist.categorical(x, logits=y)", k, logits), special.log_softmax(logits, -1).T[k[:, 0]]
    )
    matrices = np.array([covariance(a, 0.5) for a in range(4)])
    right = [stats.multivariate_normal.logpdf(x, cov=each) for x, each in zip(VECTORS, matrices)]
    assert_allclose(
        run("dist.multivariate_normal(x, factor=y)", VECTORS, np.linalg.cholesky(matrices)), right
    )


def test_the_float_type_is_the_callers():
    k, rate = np.array([3, 2**24 + 1]), np.array([2.5, 2.0**24])
    text = "dist.poisson(x, y), dist.gamma(z, 0.1, rate=0.3), dist.poisson(x[0], 0.1)"
    wide, narrow, default = run(text, k, rate, np.float32([0.5, 7]), device="emulator")
    assert_allclose(wide, stats.poisson.logpmf(k, rate), atol=1e-6, strict=True)
    assert_allclose(narrow, stats.gamma.logpdf([0.5, 7], 0.1, scale=1 / 0.3).astype("f"), 1e-6, strict=True)
    assert_allclose(default, stats.poisson.logpmf(3, 0.1).astype("f"), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("poisson(1)", "give either rate or log_rate"),
        ("gamma(1, 2, 3, 4)", "give either scale or rate"),
        ("normal(1j)", "takes real numbers"),
        ("multivariate_normal([1, 2], cov=eye(3))", "does not fit"),
        ("multinomial(1)", "hint: it has bernoulli, beta, binomial, "),
        ("_density(1, 1, True)", "does not define '_density'"),
    ],
)
def test_a_mistake_is_reported_at_the_call(call, message):
    with pytest.raises(mlgraph.CompileError, match=message) as caught:
        run(f"dist.{call}")
    assert caught.value.place.line == 2


def test_a_programs_own_file_wins_even_over_the_cache(tmp_path):
    (program := tmp_path / "main.mlg").write_text(IMPORT + "graph f() { return dist.uniform(1, 0, 1) }")
    (own := tmp_path / "mlgraph" / "distributions.mlg").parent.mkdir()
    assert_array_equal(mlgraph.load(program, "cpu").f(), 0)
    own.write_text("graph uniform(x, a, b) { return 7 }")
    assert_array_equal(mlgraph.load(program, "cpu").f(), 7)
    own.unlink()
    assert_array_equal(mlgraph.load(program, "cpu").f(), 0)


def test_a_misspelt_module_gets_a_hint():
    with pytest.raises(mlgraph.CompileError, match=r"did you mean .*mlgraph/distributions.mlg"):
        mlgraph.loads('import "distributions.mlg" as dist')
