"""Ranks that share a batch train as one process would on all of it."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

EXAMPLES = Path(__file__).parents[2] / "examples"
FIT = """state w = random_normal([2])
graph step(x: f32[B, 2], y: f32[B]) -> f32 {
    loss = sum((x @ w - y) ** 2)
    gradient, total, count = all_sum([grad(loss, w), loss, B])
    adam(w, gradient / count, lr=0.25)
    return total / count
}"""


def fit(comm, device, rows):
    x, y = np.random.default_rng(0).normal(size=(rows, 2)), np.arange(float(rows))
    mine = slice(comm.rank, None, comm.size) if comm else slice(None)
    model = mlgraph.loads(FIT, device, comm=comm)
    return [model.step(x[mine], y[mine]) for _ in range(5)], model.state["w"]


@pytest.mark.parametrize(("count", "rows"), [(1, 4), (3, 4), (4, 8)])
def test_even_and_uneven_shares_train_as_the_whole_batch(on_ranks, device, count, rows):
    losses, weights = fit(None, device, rows)
    results = on_ranks(count, fit, device, rows)
    assert_allclose(results[0][0], losses, rtol=1e-5)
    assert_allclose(results[0][1], weights, rtol=1e-5)
    for _, own in results:
        assert_array_equal(own, results[0][1])


def train_example(comm, name, consts):
    model = mlgraph.load(EXAMPLES / f"{name}.mlg", "cpu", comm=comm, consts=consts)
    return [float(model.train()) for _ in range(150)], dict(model.state)


@pytest.mark.parametrize(
    ("name", "consts"), [("policy", {"BATCH": 32}), ("gpt", {"BATCH": 4, "CONTEXT": 16, "LAYERS": 1})]
)
def test_the_examples_learn_on_two_ranks_and_keep_the_same_weights(on_ranks, name, consts):
    (losses, first), (same_losses, second) = on_ranks(2, train_example, name, consts)
    assert losses == same_losses
    assert np.mean(losses[-10:]) < 0.6 * losses[0]
    for state, value in first.items():
        assert_array_equal(value, second[state])
