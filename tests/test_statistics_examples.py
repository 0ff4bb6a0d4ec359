"""The examples that use the log-densities, against SciPy's optimiser and against quadrature."""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mlgraph

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_gaussian_process_finds_the_likeliest_kernel_and_predicts():
    rng = np.random.default_rng(0)
    x, new = rng.uniform(0, 10, 40), np.linspace(0, 10, 7)
    y = np.sin(x) + 0.2 * rng.normal(size=40)

    def covariance(p, a, b):
        return np.exp(2 * p[0] - ((a[:, None] - b) / np.exp(p[1])) ** 2 / 2)

    def noisy(p):
        return covariance(p, x, x) + np.exp(2 * p[2]) * np.eye(len(x))

    best = optimize.minimize(lambda p: -stats.multivariate_normal.logpdf(y, cov=noisy(p)), np.zeros(3))
    model = mlgraph.load(EXAMPLES / "gaussian_process.mlg", "cpu")
    losses = [model.train(x, y) for _ in range(400)]
    p = model.state["log_parameters"]
    assert_allclose(losses[-1], best.fun, atol=1e-6)
    assert_allclose(p, best.x, atol=1e-3)

    weights = np.linalg.solve(noisy(p), covariance(p, x, new))
    variance = np.diag(covariance(p, new, new) - covariance(p, new, x) @ weights)
    assert_allclose(model.predict(x, y, new), [y @ weights, np.sqrt(variance)], rtol=1e-8)


def test_hierarchical_counts_draws_from_the_exact_posterior():
    years = np.array([0.5, 1, 1, 2, 2.5, 3, 4, 5, 6, 8])
    faults = np.array([0, 5, 1, 2, 11, 4, 3, 17, 9, 13])
    model = mlgraph.load(EXAMPLES / "hierarchical_counts.mlg", "cpu", consts={"DRAWS": 4000}, threads=1)
    centres, spreads, rates, diverged = model.posterior(faults, years)

    # Given the centre and the spread, each workshop's rate is an integral of its own.
    centre, spread = np.linspace(-1, 2, 31)[:, None], np.arange(0.025, 2.5, 0.05)
    z = np.linspace(-5, 5, 101)
    rate = np.exp(centre[..., None] + spread[:, None] * z)[..., None]
    joint = stats.norm.pdf(z)[:, None] * stats.poisson.pmf(faults, rate * years)
    weight = stats.norm.pdf(centre, 0, 2) * stats.halfnorm.pdf(spread) * joint.sum(2).prod(-1)
    weight /= weight.sum()
    right = np.einsum("cs,csw->w", weight, (rate * joint).sum(2) / joint.sum(2))

    # Each bound is six standard errors or more.
    assert_allclose(centres.mean(), (weight * centre).sum(), atol=0.02)
    assert_allclose(spreads.mean(), (weight * spread).sum(), atol=0.02)
    assert_allclose(rates.mean((0, 1)), right, rtol=0.03)
    assert diverged.mean() < 1e-3
