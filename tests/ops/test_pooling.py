"""Pooling's derivatives where elements tie, and what its kernels store."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.core.signature import Dense


def unfolded_max(x, size, stride, padding, dilation):
    """PyTorch's `amax` shares a gradient between ties, as `max` does. Its pooling takes the first."""
    import torch

    rank = x.ndim - 2
    x = torch.nn.functional.pad(x, [padding] * 2 * rank, value=-np.inf)
    for axis in range(2, 2 + rank):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.amax(list(range(-rank, 0)))


@pytest.mark.parametrize(
    ("shape", "window"),
    [((3, 16, 21, 23), (3, 2, 1, 1)), ((1, 2, 9, 12), (5, 2, 2, 1)), ((2, 2, 40), (19, 2, 3, 2))],
)
def test_ties_share_every_derivative_evenly(device, shape, window):
    torch = pytest.importorskip("torch")
    text = f"""graph f(x, t) {{
        y = max_pool{len(shape) - 2}d(x, {str(window)[1:-1]})
        g = grad(sum(y * y + y), x)
        return y, g, grad(sum(g * t), x), jvp(y, x, t)
    }}"""
    x, t = np.random.default_rng(0).integers(-2, 3, (2, *shape)).astype("f")
    tensor, direction = torch.tensor(x, requires_grad=True), torch.tensor(t)
    y = unfolded_max(tensor, *window)
    seed = 2 * y + 1
    (g,) = torch.autograd.grad(y, tensor, seed, create_graph=True)
    expected = y, g, *torch.autograd.grad(g, [tensor, seed], direction)
    for ours, theirs in zip(mlgraph.loads(text, device).f(x, t), expected, strict=True):
        assert_allclose(ours, theirs.detach(), rtol=1e-5, atol=1e-5)


def test_nans_and_infinities_are_pooled_as_max_reduces_them(device):
    text = """
    graph pooled(x) { y = max_pool2d(x, 5, 2, 1); return y, grad(sum(y), x) }
    graph reduced(x) {
        padded = pad(x, [[0, 0], [1, 1], [1, 1]], constant_values=-inf)
        parts = [padded[:, i:i + 5:2, j:j + 5:2] for i in range(5) for j in range(5)]
        y = max(stack(parts), axis=0)
        return y, grad(sum(y), x)
    }"""
    x = np.random.default_rng(0).choice([-np.inf, 0, np.inf, np.nan], (4, 7, 7), p=[0.9, 0.04, 0.03, 0.03])
    pooled, reduced = mlgraph.loads(text, device).pooled(x), mlgraph.loads(text, "reference").reduced(x)
    assert_array_equal(pooled[0], reduced[0])
    assert_allclose(pooled[1], reduced[1], rtol=1e-12)


@pytest.mark.parametrize(("size", "stride", "dilation"), [(5, 3, 2), (4, 2, 4), (7, 4, 6), (2, 5, 1)])
def test_a_window_is_transposed_whatever_its_stride_and_dilation_share(size, stride, dilation):
    """Forward mode opens the pool, so this gradient is the window's own and not the pool's rule."""
    text = f"""graph f(x, t) {{
        return grad(sum(jvp(max_pool1d(x, {size}, {stride}, 0, {dilation}), x, t)), t)
    }}"""
    x = np.random.default_rng(0).permutation(50).astype("f")
    windows = np.lib.stride_tricks.sliding_window_view(x, (size - 1) * dilation + 1)[::stride, ::dilation]
    wins = (windows.max(1)[:, None] == x).sum(0)
    assert_array_equal(mlgraph.loads(text, "reference").f(x[None], x[None].copy())[0], wins)


def plan(expression, shape, target):
    text = f"graph f(x) {{ y = {expression}; return grad(sum(y * y), x) }}"
    return mlgraph.loads(text, target).f.explain(Dense("f32", shape)).to_dict()


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "pool", ["max_pool2d(relu(x), 3, 2, 1)", "max_pool2d(relu(x), 2)", "avg_pool2d(x, 3, 2)"]
)
def test_a_small_window_takes_two_kernels_and_stores_only_what_is_pooled(pool, target):
    facts = plan(pool, (4, 8, 56, 56), target)
    assert facts["launches"] <= 2 and facts["arena_bytes"] <= 2 * 4 * (4 * 8 * 28 * 28)


@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
def test_neither_code_nor_memory_grows_with_a_large_window(pool):
    small, large = (plan(f"{pool}(x, {size}, 1)", (2, 200, 200), "cpu") for size in (21, 99))
    assert large["launches"] <= small["launches"]
    assert large["arena_bytes"] <= 6 * 4 * (2 * 200 * 200)


def test_vmap_pools_each_row():
    text = """graph slope(x) { return grad(sum(max_pool2d(x, 3, 2, 1) * avg_pool2d(x, 2)), x) }
    graph f(x) { return vmap(slope)(x), slope(x) }"""
    assert_allclose(*mlgraph.loads(text, "cpu").f(np.random.default_rng(0).normal(size=(3, 2, 4, 6))))


def test_a_relu_and_a_pool_keep_no_mask_and_their_gradient_replaces_their_input(compiled_device):
    text = "graph f(x, w) { return grad(sum(max_pool1d(relu(x @ w), 2) ** 2), w) }"
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, shape).astype("f") for shape in [(4096, 2), (2, 64)])
    f = mlgraph.loads(text, compiled_device).f
    assert_array_equal(f(x, w), mlgraph.loads(text, "reference").f(x, w))
    assert f.explain(x, w).to_dict()["arena_bytes"] < 2.2 * 4 * 4096 * 64
