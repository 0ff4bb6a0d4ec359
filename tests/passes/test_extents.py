"""Kernels of programs with run-time sizes stop at the true sizes. Structure and touched memory show it."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlgraph
from mlgraph.api.model import engine_of
from mlgraph.core.sizes import Size, exact_quotient, interval_of, larger, smaller
from mlgraph.dialects import parse_module
from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.module import members
from mlgraph.transforms.kernel.extents import has_hints

WORKLOADS = Path(__file__).parents[2] / "benchmarks"
RNG = np.random.default_rng(0)
POISON = 0xFF  # NaN in every float type


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_arithmetic_on_sizes_agrees_with_that_on_numbers():
    b, t = Size.given("B", 6), Size.given("T", 9)
    formulas = [
        lambda b, t, low, high: (b * t + 2 * b) // (t + 2),
        lambda b, t, low, high: t - low(t, 3),
        lambda b, t, low, high: high(t - b, 0) * 2 + (3 * t + 7) // 2 % 4,
        lambda b, t, low, high: -((1 - t) // 3) - low(b, t) + b * b,
        lambda b, t, low, high: 3 * (t // 4) - 2 * ((b - t) // 3) - b + t % 5,
    ]
    for formula in formulas:
        size = formula(b, t, smaller, larger)
        values = {(x, y): formula(x, y, min, max) for x in range(7) for y in range(10)}
        assert {key: size.at(dict(zip("BT", key))) for key in values} == values
        low, high = interval_of(size)
        assert low <= min(values.values()) and max(values.values()) <= high
    assert [interval_of(x) for x in (t - smaller(t, 3), t - t // 2, t % 4)] == [(0, 6), (0, 5), (0, 3)]
    assert (exact_quotient(6 * b * t, 2 * t), exact_quotient(b * t + 1, t)) == (3 * b, None)
    with pytest.raises(mlgraph.CompileError, match="the size 2 \\* B is known only at run time"):
        range(2 * b)


@pytest.mark.parametrize(
    ("name", "bounds", "arguments", "largest_static"),
    [
        ("block", {"B": 512, "T": 512}, [normal(1, 2, 256)] * 2, 256 * 1024),
        ("convnet", {"B": 512}, [normal(2, 3, 32, 32), np.arange(2)], 2048 * 10),
        ("softmax", {"Rows": 512}, [normal(2, 1000)], 1),
    ],
)
def test_only_kernels_on_the_weights_run_to_their_ends(name, bounds, arguments, largest_static):
    text = mlgraph.load(WORKLOADS / f"{name}.mlg", "cpu", bounds=bounds).step.emit("buffered", *arguments)
    kernels = members(parse_module(text), KernelOp)
    unhinted = [each for each in kernels if not each.schedule and not has_hints(each.block)]
    assert len(unhinted) < len(kernels)
    assert all(np.prod([x.type.size for x in each.domain]) <= largest_static for each in unhinted)
    assert sum(bool(each.schedule) for each in kernels) == 2 * (name == "block")  # attention is still found


def test_a_softmax_reads_its_argument_in_place_and_needs_no_mask():
    step = mlgraph.load(WORKLOADS / "softmax.mlg", "cpu", bounds={"Rows": 512}).step
    lowered = step.emit("lowered", normal(2, 1000))
    assert lowered.count("mlg_kernel.kernel") == 1
    assert "mlg_kernel.inside" not in lowered and "mlg_buffer.temporary" not in lowered


def test_rows_of_a_run_time_length_go_straight_to_their_places_in_the_result(compiled_device):
    step = mlgraph.load(WORKLOADS / "softmax.mlg", compiled_device, bounds={"Classes": 512}).step
    for x in (normal(64, 512), normal(64, 77)):
        assert_allclose(step(x), 2 * np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)
    assert len(members(parse_module(step.emit("buffered", x)), KernelOp)) == 1


PROGRAMS = {
    "layers": "h = tanh(reshape(x, [B * T, 32]) @ w); return grad(sum(softmax(h @ w, 0) ** 2), w)",
    "attention": "return grad(sum(attention(x @ w, x, x, causal=True) ** 2), w)",
    "convolution": "return grad(sum(relu(conv1d(x.mT, w[..., None] * ones([3]), padding=1))), w)",
    "loop": "h = x @ w; for i in range(3) { h = sin(h @ w) }; return grad(sum(h), w)",
    "vmap": "return grad(sum(vmap(lambda r: tanh(tanh(r @ w) @ w))(x)), w)",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_small_call_leaves_most_of_the_arena_untouched(name):
    text = f"graph main(x: f32[B, T, 32], w: f32[32, 32]) {{ {PROGRAMS[name]} }}"
    model, arguments = (
        mlgraph.loads(text, "cpu", bounds={"B": 64, "T": 256}),
        (normal(3, 21, 32), normal(32, 32) / 6),
    )
    model.main(*arguments)
    arena = engine_of(model).device.workspace.for_bounds
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * arena.size).from_address(arena.lease.address))
    memory[:] = POISON
    assert_allclose(model.main(*arguments), mlgraph.loads(text, "reference").main(*arguments), 2e-3, 2e-4)
    assert np.count_nonzero(memory != POISON) < arena.size / 16


def test_a_loop_over_a_size_checks_no_index():
    def text(stop):
        source = f"graph f(x: f32[N <= 99]) {{ for t in range(1, {stop}) {{ x[t] += x[t - 1] }}; return x }}"
        return mlgraph.loads(source, "reference").f.emit("tensor", normal(5))

    assert "mlg_tensor.assert" not in text("N")
    assert text("N + 1").count("mlg_tensor.assert") == 1


@pytest.mark.parametrize("size", [1, 5000, 20_000])
def test_long_reductions_are_cut_into_chunks_that_may_be_all_padding(loads, size):
    text = "graph f(x: f32[N <= 100000]) { return argmax(x), argmin(x), max(x), sum(x), cumsum(x) }"
    x = RNG.uniform(1, 2, size).astype("f")
    for got, expected in zip(
        loads(text).f(x), (x.argmax(), x.argmin(), x.max(), x.sum(), x.cumsum(dtype="d"))
    ):
        assert_allclose(got, expected, 1e-5)


def test_each_stage_of_a_reduction_stops_at_the_sizes(compiled_device):
    text = """
    graph f(x: f32[N <= 1000], y: f32[M <= 3000000], z: f32[A <= 300, 2, C <= 300]) {
        return sum(abs(x[:, None] - x)), max(x[:, None] * x), y @ y, min(y), sum(z, [0, 2])[1]
    }
    """
    f, x, z = mlgraph.loads(text, compiled_device).f, normal(37), normal(5, 2, 7)
    for y in (normal(20_000), normal(3)):
        wanted = abs(x[:, None] - x).sum(), np.outer(x, x).max(), y @ y, y.min(), z[:, 1].sum()
        assert_allclose(f(x, y, z), wanted, 1e-5)
    kernels = members(parse_module(f.emit("buffered", x, y, z)), KernelOp)
    assert all(has_hints(each.block) for each in kernels if each.traffic.data > 1000)
