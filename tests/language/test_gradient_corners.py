"""Gradients where something is exactly zero, tied, masked or infinite."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import mlgraph

AT_ZERO = {
    "x * exp(x)": [1, 2, 3, 4],
    "x * x * x": [0, 0, 6, 0],
    "x ** 4": [0, 0, 0, 24],
    "sin(x) * tanh(x)": [0, 2, 0, -12],
    "(1 - exp(-x)) ** 2": [0, 2, -6, 14],
    "prod(stack([x, x, 1 + x]))": [0, 2, 6, 0],
    "maximum(x * x * x, -1)": [0, 0, 6, 0],
}


def test_four_derivatives_where_inner_gradients_are_zero(loads):
    body = "found = []; unroll for n in range(4) { y = grad(y, x); found += [y] }; return stack(found)"
    text = "".join(f"graph g{n}(x) {{ y = {formula}; {body} }}\n" for n, formula in enumerate(AT_ZERO))
    text += f"graph f(x) {{ return [{', '.join(f'g{n}(x)' for n in range(len(AT_ZERO)))}] }}"
    assert_allclose(loads(text).f(np.array(0.0)), list(AT_ZERO.values()), atol=1e-12)


def test_an_element_that_was_not_chosen_has_no_gradient_under_a_root(loads):
    guards = ["maximum(x, 0)", "maximum(0, x)", "-minimum(-x, 0)", "clip(x, 0, 9)", "relu(x)"]
    slopes = ", ".join(f"grad(sum(sqrt({each})), x)" for each in guards)
    f = loads(f"graph f(x) {{ return [{slopes}], grad(sum(grad(sum(sqrt(maximum(x, 0))), x)), x) }}").f
    first, second = f(np.float32([-2, 4]))
    assert_array_equal(first, [[0, 0.25]] * len(guards))
    assert_array_equal(second, [0, -1 / 32])


@pytest.mark.parametrize("missing", [nan, inf])
@pytest.mark.parametrize(
    ("scores", "weights"), [("sum(x * w, 1)", (16,)), ("sum(x[:, :, None] * w, [1, 2])", (16, 9))]
)
def test_a_masked_row_adds_nothing_to_the_gradient(loads, scores, weights, missing):
    x, known = np.ones((12, 16), np.float32), np.arange(12) != 5
    x[5] = missing
    f = loads(f"graph f(x, w, known) {{ return grad(sum(where(known, {scores}, 0)), w) }}").f
    assert_array_equal(f(x, np.ones(weights, np.float32), known), np.full(weights, 11))
    assert not np.isfinite(f(x, np.ones(weights, np.float32), known | True)).any()


def test_a_gradient_that_became_a_product_still_hides_masked_rows(loads):
    x, known = np.ones((12, 16), np.float32), np.arange(12) != 5
    x[5, 3] = nan
    scores = "tanh(sum(x[:, :, None] * w, 1))"
    f = loads(f"graph f(x, w, known) {{ return grad(sum(where(known[:, None], {scores}, 0)), w) }}").f
    assert_array_equal(f(x, np.zeros((16, 9), np.float32), known), np.full((16, 9), 11))


def test_std_has_slope_zero_where_it_is_zero(loads):
    f = loads("graph f(x) { return std(x, 0), grad(sum(std(x, 0)), x) }").f
    spread, slope = f(np.float32([[2, 1], [2, 3]]))
    assert_array_equal(spread, [0, 1])
    assert_array_equal(slope, [[0, -0.5], [0, 0.5]])


def test_cross_entropy_with_labels_of_zero(loads):
    f = loads("graph f(z, t) { y = cross_entropy(z, t); return y, grad(y, t) }").f
    z, labels = np.float32([[1, 2, 3]]), np.float32([[0, 1, 0]])
    assert_allclose(f(z, labels)[1], -log_softmax(z, -1), rtol=1e-6)
    assert_allclose(f(np.float32([[-inf, 0, 0]]), labels)[0], np.log(2), rtol=1e-6)


def test_cross_entropy_leaves_out_padding_and_refuses_other_negative_labels(loads):
    f = loads("graph f(z, t) { y = cross_entropy(z, t); return y, grad(y, z) }").f
    z = np.linspace(0, 9, 3 * 128, dtype=np.float32).reshape(3, 128) ** 0.5
    loss, slope = f(z, np.array([3, -100, 7]))
    assert_allclose(loss, -log_softmax(z, -1)[[0, 2], [3, 7]].mean(), rtol=1e-6)
    assert not slope[1].any()
    for label in (-1, -101, 128):
        with pytest.raises(mlgraph.RunError, match=f"the label {label} is out of range for 128 classes"):
            f(z, np.array([3, label, 7]))


def test_clipping_keeps_the_direction_at_any_size(loads):
    f = loads("graph f(a, b) { return clip_by_norm([a, b], 1) }").f
    for scale, length in (1e19, 1), (1e37, 1), (1, 1), (1e-30, 5e-30), (0, 0):
        clipped = f(np.float32([3 * scale]), np.float32([4 * scale]))
        assert_allclose(clipped, [[0.6 * length], [0.8 * length]], rtol=1e-6)
