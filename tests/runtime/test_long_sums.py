"""Running sums and sums at repeated indices, whose f32 error must not grow with their length."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph


@pytest.mark.parametrize("disable", [(), "split-scans"])
@pytest.mark.parametrize(("shape", "axis"), [((2**18,), 0), ((20_001, 3), 0), ((2, 20_001), 1)])
def test_a_long_cumsum_is_accurate_throughout(compiled_device, shape, axis, disable):
    x = np.full(shape, 0.1, np.float32)
    f = mlgraph.loads(f"graph f(x) {{ return cumsum(x, {axis}) }}", compiled_device, disable=disable).f
    assert_allclose(f(x), np.cumsum(x, axis, float), rtol=2e-6)


def test_a_long_cumsum_has_the_same_bits_on_any_number_of_threads():
    x = np.random.default_rng(0).standard_normal((3001, 301), np.float32)
    text = "graph f(x) { return cumsum(x, 0), cumsum(x, 1) }"
    one, three = (mlgraph.loads(text, "cpu", threads=threads).f(x) for threads in (1, 3))
    assert_array_equal(one, three)


@pytest.mark.parametrize("body", ["w[at] += x; return w", "return grad(sum(w[at] * x), w)"])
def test_many_additions_at_few_indices_are_accurate(compiled_device, body):
    x, at = np.full(60_000, 0.1, np.float32), np.arange(60_000) % 5 // 2
    f = mlgraph.loads(f"graph f(w, at, x) {{ {body} }}", compiled_device).f
    assert_allclose(f(np.zeros(3, np.float32), at, x), np.bincount(at, x), rtol=2e-7)
