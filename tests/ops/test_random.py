"""The generator is Philox4x32-10, and the distributions over it are what their names say."""

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.dialects.elementwise import FUNCTIONS

DRAWS = """
    state start = random_uniform([5])
    graph f(keep=True) {
        first = random_uniform([3, 37])
        trace = zeros([3], f64)
        for i in range(3) { trace[i] = random_uniform([], f64) }
        return first if keep else None, trace, random_int(-5, 2 ** 40, [9]), start, random_normal([37])
    }"""


def signed(number):
    return np.uint64(number).view(np.int64)


# The published answers for a counter and key of zeros, of ones, and of the digits of pi.
@pytest.mark.parametrize(
    ("key", "position", "index", "first_words"),
    [
        (0, 0, 0, 0xE169C58D_6627E8D5),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, 0x41C83B0E_408F276D),
        (0x299F31D0_A4093822, 0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x94FDCCEB_D16CFE09),
    ],
)
def test_philox_gives_the_known_answers(key, position, index, first_words):
    assert FUNCTIONS["philox"].numpy(*map(signed, (key, position, index))) == signed(first_words)


def test_first_draw_is_the_known_answer(loads):
    draws = loads("graph f() { return random_uniform([37], f64) }", seed=0).f()
    assert draws[0] * 2**53 == 0xE169C58D_6627E8D5 % 2**53


def test_every_device_draws_the_same(compiled_device):
    compiled, reference = (
        mlgraph.loads(DRAWS, each, seed=2**63 + 5) for each in (compiled_device, "reference")
    )
    for _ in range(2):
        (*exact, normal), (*right, right_normal) = compiled.f(), reference.f()
        for pair in zip(exact, right, strict=True):
            assert_array_equal(*pair)
        assert_allclose(normal, right_normal, atol=2e-6)


def test_draws_do_not_depend_on_what_is_optimised_away(loads):
    for pair in zip(loads(DRAWS).f(True)[1:], loads(DRAWS).f(False)[1:]):
        assert_array_equal(*pair)


def test_each_seed_call_iteration_and_state_draws_afresh():
    program = """
        state a = random_uniform([2], f64)
        state b = [random_uniform([2], f64) for i in range(2)]
        const C = random_uniform([2], f64)
        graph draw() { return random_uniform([2], f64) }
        graph f() {
            trace = zeros([3, 2], f64)
            for i in range(3) { trace[i] = draw() }
            return concatenate([draw(), draw(), reshape(trace, -1)])
        }
        graph starts() { return concatenate([a, b[0], b[1], C]) }"""
    models = [mlgraph.loads(program, "reference", seed=seed) for seed in (0, 1)]
    draws = np.concatenate([graph() for each in models for graph in (each.f, each.f, each.starts)])
    assert len(set(draws)) == len(draws)


def test_position_is_saved_with_the_state(tmp_path):
    first, second = mlgraph.loads(DRAWS, "reference"), mlgraph.loads(DRAWS, "reference")
    first.f()
    first.state.save(tmp_path / "run.safetensors")
    second.state.load(tmp_path / "run.safetensors")
    assert_array_equal(first.f()[0], second.f()[0])


def test_distributions():
    program = """graph f(n) {
        return (random_uniform([n]), random_uniform([n], f64), random_normal([n]), random_normal([n], f64),
                random_int(-2, 5, [n]), random_int(-2 ** 49, 2 ** 49, [n]), dropout(ones([n]), 0.25))
    }"""
    *floats, small, wide, dropped = mlgraph.loads(program, "reference").f(50_000)
    for draws, name in zip([*floats, wide / 2**50 + 0.5], ["uniform", "uniform", "norm", "norm", "uniform"]):
        assert scipy.stats.kstest(draws, name).pvalue > 0.001
        assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.02
    values, counts = np.unique(small, return_counts=True)
    assert_array_equal(values, range(-2, 5))
    assert scipy.stats.chisquare(counts).pvalue > 0.001
    assert_allclose(np.unique(dropped), [0, 4 / 3])
    assert_allclose(np.mean(dropped == 0), 0.25, atol=0.01)


def test_dropout_and_its_gradient_share_a_mask(loads):
    model = loads("graph f(x, rate) { y = dropout(x, rate); return y, grad(sum(y), x) }")
    for rate, kept in ((0.0, {1}), (0.5, {0, 2}), (1.0, {0})):
        y, slope = model.f(np.ones(64, np.float32), np.float32(rate))
        assert set(y) == kept
        assert_array_equal(slope, y)
