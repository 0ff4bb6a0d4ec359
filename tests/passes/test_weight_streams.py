"""A few vectors times a large matrix read it once, where it lies, and ask for it ahead."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.api import devices
from mlgraph.core.signature import Dense
from mlgraph.core.target import Target


@pytest.fixture(autouse=True)
def wide_vectors(monkeypatch):
    """The choice of a schedule follows their width."""
    monkeypatch.setattr(devices, "host_target", lambda device: Target(device, 64, 32))


def plan_of(formula, dtype, rows, **options):
    graph = mlgraph.loads(
        f"graph f(x: {dtype}[M, K], w: {dtype}[K, K]) {{ return {formula} }}", "cpu", **options
    ).f
    arguments = Dense(dtype, (rows, 512)), Dense(dtype, (512, 512))
    return graph.explain(*arguments).to_dict(), graph.emit("lowered", *arguments)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("rows", [1, 3, 300])
def test_a_layer_is_one_kernel_that_stores_no_copy(dtype, rows):
    report, text = plan_of("relu(x @ w.T)", dtype, rows)
    (kernel,) = report["kernels"]
    by_rows = {1: "dots" if dtype == "f16" else "rows", 3: "dots", 300: "product"}
    assert kernel["kind"] == by_rows[rows]
    assert f"buffer<{dtype}[262144]" in text
    assert dtype == "f32" or "buffer<f32[262144]" not in text


@pytest.mark.parametrize(
    ("formula", "dtype", "x", "w", "kind"),
    [
        ("x @ w", "f32", (256, 1024), (1024, 5), "dots"),
        ("x @ w", "f32", (24, 2048), (2048, 20), "product"),  # to turn the vectors would take too long
        ("x @ w.T", "f32", (20, 2048), (24, 2048), "dots"),
        ("x @ w.T", "f32", (13, 1024), (2048, 1024), "product"),  # its vectors are nearly full
        ("w @ x", "f16", (16384,), (1024, 16384), "dots"),
        ("w @ x", "f16", (16400,), (1024, 16400), "rows"),  # and never tiles, for a single vector
        ("abs(w) @ x", "f16", (1024,), (1024, 1024), "rows"),
    ],
)
def test_the_schedule_that_measured_quicker(formula, dtype, x, w, kind):
    text = f"graph f(x: {dtype}{list(x)}, w: {dtype}{list(w)}) {{ return {formula} }}"
    report = mlgraph.loads(text, "cpu").f.explain(Dense(dtype, x), Dense(dtype, w)).to_dict()
    assert [each["kind"] for each in report["kernels"]] == [kind]


@pytest.mark.parametrize("formula", ["x @ w.T", "x @ w"])
def test_only_the_matrix_is_prefetched(formula):
    assert plan_of(formula, "bf16", 1)[1].count("mlg_prefetch") == 1
    assert "mlg_prefetch" not in plan_of(formula, "bf16", 1, disable=["prefetch"])[1]


def test_an_activation_follows_the_rows_in_vector_lanes():
    graph = mlgraph.loads("graph f(x, w, b) { return tanh(w @ x + b) * b }", "cpu").f
    random = np.random.default_rng(0)
    x, w, b = (random.normal(size=shape) / 9 for shape in (300, (1003, 300), 1003))
    assert_allclose(graph(x, w, b), np.tanh(w @ x + b) * b, atol=1e-14)
    before, _ = graph.emit("lowered", x, w, b).split('"tanh"')
    assert 'mode = "vector"' in before.rpartition("mlg_kernel.for")[2]


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_dots_of_any_count_in_a_batch(dtype):
    text = f"""graph f(x: {dtype}[2, M, K], w: {dtype}[2, N, K]) {{
        return [x[:, :n] @ swapaxes(w, 1, 2) + 1 for n in [2, 7]]
    }}"""
    graph, random = mlgraph.loads(text, "cpu").f, np.random.default_rng(0)
    x, w = (random.integers(-9, 9, (2, rows, 1024)).astype(float) for rows in (7, 601))
    for result in graph(x, w):
        assert_array_equal(result, x[:, : result.shape[1]] @ w.mT + 1)
    assert "dots" in {each["kind"] for each in graph.explain(x, w).to_dict()["kernels"]}
