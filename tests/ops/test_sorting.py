"""`sort` and `argsort` are composites. Their schedules and decompositions all give NumPy's stable order."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.core.elements import NUMPY_TYPES, describe
from mlgraph.core.target import Target
from mlgraph.dialects import parse_module

each_way = pytest.mark.parametrize(
    "disabled", [[], ["merge-sort", "unroll-sort"]], ids=["schedule", "decomposition"]
)
both_targets = pytest.mark.parametrize("target", ["cpu", "gpu"])


def keys_of(shape, dtype):
    """With many ties, and for floats every special value."""
    rng = np.random.default_rng(0)
    keys = rng.integers(-9, 10, shape)
    if np.dtype(dtype).kind != "f":
        return keys > 0 if dtype is bool else keys.astype(dtype)
    special = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
    return np.where(rng.random(shape) < 0.3, special, keys).astype(dtype)


@each_way
def test_every_length_and_type(compiled_device, disabled):
    shapes = [(0,), (3, 0), (0, 5), (4, 1), (9, 2), (9, 3), (2, 3, 16), (5, 17), (1025,)]
    arrays = [keys_of(shape, np.float32) for shape in shapes]
    arrays += [keys_of((3, 37), dtype) for dtype in (bool, np.uint8, np.int64, np.float64)]
    text = "graph f(arrays) { return [argsort(each) for each in arrays] }"
    orders = mlgraph.loads(text, compiled_device, disable=disabled).f(arrays)
    for keys, order in zip(arrays, orders, strict=True):
        assert_array_equal(order, keys.argsort(kind="stable"), strict=True)


def hard_keys(shape, dtype):
    """Spread over the whole type, at its edges, too close to tell by their high bits, and in order."""
    rng = np.random.default_rng(1)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        spread = rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape)
        edges = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, limits.max, -limits.smallest_subnormal]
        close = rng.choice([-1, 1], shape) * (1 + rng.integers(0, 3000, shape) * limits.eps)
    else:
        limits = np.iinfo(dtype)
        spread = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        edges = [limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max]
        close = rng.integers(0, 100, shape)
    edges, ascending = np.array(edges, dtype), np.sort(spread)
    kinds = (
        spread,
        rng.choice(edges, shape),
        close,
        ascending,
        ascending[..., ::-1],
        np.full(shape, edges[-1]),
    )
    return [each.astype(dtype) for each in kinds]


def check_both(cases, device, **options):
    """`sort` must keep every bit: the signs of zeros and NaNs show whether it is stable."""
    parameters = ", ".join(f"x{n}: {describe(*case)}" for n, case in enumerate(cases))
    results = ", ".join(f"[sort(x{n}), argsort(x{n})]" for n in range(len(cases)))
    graph = mlgraph.loads(f"graph f({parameters}) {{ return [{results}] }}", device, **options).f
    for arrays in zip(*(hard_keys(shape, NUMPY_TYPES[dtype]) for dtype, shape in cases)):
        for keys, (values, order) in zip(arrays, graph(*arrays), strict=True):
            assert_array_equal(order, keys.argsort(kind="stable"), strict=True)
            bits = f"u{keys.itemsize}"
            assert_array_equal(values.view(bits), np.take_along_axis(keys, order, -1).view(bits))


def test_short_rows_long_rows_and_hard_keys_on_a_cpu():
    cases = [
        (dtype, shape) for dtype in ("f32", "f64") for shape in [(9, 7), (300, 9), (33, 100), (2, 20011)]
    ]
    cases += [("i64", (5, 70)), ("u64", (2, 9001)), ("u32", (3, 300)), ("i16", (40000,)), ("u8", (3, 65))]
    check_both(cases, "cpu")


def test_short_rows_long_rows_and_hard_keys_on_a_gpu():
    check_both([("f32", (40, 9)), ("f64", (2, 300)), ("u32", (2, 5)), ("f32", (4500,))], "emulator")


@pytest.mark.parametrize(("compiler", "vector_bytes"), [("cc", 16), ("cc", 32), ("clang", 64)])
def test_every_vector_width(monkeypatch, compiler, vector_bytes):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    monkeypatch.setenv("CC", compiler)
    text = "graph f(x: f32[3, 333]) { return sort(x), argsort(x) }"
    monkeypatch.setattr("mlgraph.api.devices.host_target", lambda device: Target(device, vector_bytes))
    graph = mlgraph.loads(text, "cpu").f
    assert f"#define LANES {vector_bytes // 8}\n" in graph.emit("c")
    for keys in hard_keys((3, 333), np.dtype("f4")):
        assert_array_equal(graph(keys), [np.sort(keys), keys.argsort(kind="stable")])


@both_targets
def test_a_long_row_is_shared_out_and_its_cuda_compiles(target):
    graph = mlgraph.loads("graph f(x: f64[100000]) { return sort(x) }", target).f
    assert graph.explain().to_dict()["launches"] > 4
    if target == "gpu":
        assert "bar.sync" in graph.emit("ptx")


def test_only_a_gradient_pays_for_positions():
    model = mlgraph.loads(
        "graph f(x: f32[99]) { return sort(x) }\ngraph g(x: f32[99]) { return grad(sort(x)[3], x) }", "cpu"
    )
    assert "argsort" not in model.f.emit("fused")
    assert "argsort" in model.g.emit("fused")


@each_way
@pytest.mark.parametrize("inlining", [[], ["mlg-inline"]], ids=["inlined", "called"])
def test_gradients_through_loops_branches_and_calls(compiled_device, disabled, inlining):
    text = """graph layer(x, w) { return sort(x, 0) * w }
    graph f(x, w) {
        y = x
        for k in range(3) { if k != 1 { y = layer(y, w) } }
        return y, grad(sum(y), x)
    }"""
    x, w = np.random.default_rng(0).normal(size=(2, 6, 2))

    def forward(x):
        return np.sort(np.sort(x, 0) * w, 0) * w

    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    differences = [(forward(x + step) - forward(x - step)).sum() / 2e-6 for step in steps]
    y, gradient = mlgraph.loads(text, compiled_device, disable=disabled + inlining).f(x, w)
    assert_allclose(y, forward(x))
    assert_allclose(gradient.ravel(), differences, atol=1e-8)


@each_way
def test_a_pin_holds(disabled):
    text = "graph f(x) {\n on cpu { order = argsort(x) }\n return order, argsort(-x)\n}"
    graph, x = mlgraph.loads(text, "emulator", disable=disabled).f, keys_of(20, np.float32)
    assert {each["device"] for each in graph.explain(x).to_dict()["kernels"]} == {"cpu", "gpu"}
    assert_array_equal(graph(x), [x.argsort(kind="stable"), (-x).argsort(kind="stable")])


@both_targets
def test_the_schedule_is_all_that_is_compiled(target):
    text = "graph f(x: f32[8, 100]) {\n unused = argsort(x, 0)\n return argsort(x) + argsort(x)\n}"
    graph = mlgraph.loads(text, target).f
    assert graph.explain().to_dict()["launches"] == 2  # the sort and the sum
    assert graph.emit("fused").count("mlg_tensor.func") == 1
    assert "mlg_tensor.for" not in graph.emit("fused")


def test_the_decomposition_is_as_short_for_any_length():
    def emitted(length, stage):
        text = f"graph f(x: f32[{length}]) {{ return argsort(x) }}"
        return mlgraph.loads(text, "cpu", disable=["merge-sort"]).f.emit(stage)

    assert emitted(10, "tensor").count("\n") == emitted(2**20, "tensor").count("\n")
    assert '{elements = i64 "210"}' in emitted(2**20, "optimized")  # 20 * 21 / 2 rounds
    assert "mlg_kernel.scheduled" not in emitted(10, "fused")


def test_sorted_positions_need_no_index_check():
    text = "graph f(x: f32[9], y: f32[N]) { return y[argsort(x)] }"
    graph = mlgraph.loads(text, "cpu").f
    assert "check_index" not in graph.emit("optimized", np.zeros(9), np.zeros(9))
    assert "check_index" in graph.emit("optimized", np.zeros(9), np.zeros(8))


def test_a_nan_that_is_sorted_away_is_reported():
    model = mlgraph.loads("graph f(x) {\n y = sqrt(x)\n return argsort(y)\n}", check_nan=True)
    with pytest.warns(UserWarning, match="'argsort' on line 3 then turned it into an ordinary value"):
        assert model.f(np.array([4.0, -1, 1])).tolist() == [2, 0, 1]


def test_a_scalar_has_no_axis_to_sort():
    with pytest.raises(mlgraph.CompileError, match="axis -1 does not exist"):
        mlgraph.loads("graph f(x) { return argsort(x) }", "reference").f(np.float32(1))


def test_a_namesake_with_settings_means_its_own_decomposition(device):
    text = """mlg_tensor.func {symbol = "descending"} do (%x: f32[3]) {
      %negated = mlg_tensor.map(%x) {fn = "negative"} : f32[3]
      %order = mlg_tensor.argsort(%negated) : i64[3]
      mlg_tensor.yield(%order)
    }
    mlg_tensor.func {symbol = "main"} do (%x: f32[3]) {
      %order = mlg_tensor.composite(%x)
        {symbol = "argsort", callee = "descending", settings = {descending = true}} : i64[3]
      mlg_tensor.yield(%order)
    }"""
    assert mlgraph.from_module(parse_module(text), device).main([2, 1, 3]).tolist() == [2, 0, 1]


def test_printed_text_runs(device):
    x = keys_of((2, 9), np.float32)
    text = mlgraph.loads("graph f(x) { return argsort(x) }", "cpu").f.emit("tensor", x)
    assert_array_equal(mlgraph.from_module(parse_module(text), device).f(x), x.argsort(kind="stable"))
