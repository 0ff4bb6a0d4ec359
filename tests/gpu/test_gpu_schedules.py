"""Every schedule against the reference device, at sizes that fit no warp, vector or tile."""

import numpy as np
import pytest
from gpu_cases import DENSE, SCHEDULES, check, lopsided, normal, program_of, pytest_generate_tests  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph


@pytest.mark.parametrize("shape", [(1, 1), (31, 33), (33, 1000), (1326, 31), (260, 1326)], ids=str)
def test_dense_schedules(gpu, shape):
    graphs = DENSE if shape[0] * shape[1] < 100_000 else DENSE[:-1]
    used = check(program_of(graphs), "main", [normal(*shape), normal(*shape, seed=1)], gpu)
    if shape != (1, 1):
        assert used >= {"map", "transpose", "rows", "columns", "scan", "scatter", "unordered scatter"}
        assert ("product" in used) == ("products" in graphs)


@pytest.mark.parametrize("shape", [(31, 33), (1326, 300)], ids=str)
def test_loop_schedules(gpu, shape):
    assert check(SCHEDULES, "loops", [normal(*shape), normal(*shape, seed=1)], gpu) >= {
        "loop",
        "loop in blocks",
    }


@pytest.mark.parametrize("shape", [(0, 33), (31, 0)], ids=str)
def test_empty_tensors(gpu, shape):
    text = """graph main(x) {
        return exp(x), x.T, sum(x, 0), sum(x, 1), cumsum(x, axis=1), x @ x.T, x.T @ x, x[arange(0)], sort(x)
    }"""
    check(text, "main", [normal(*shape)], gpu)


def test_more_rows_than_a_grid_has_in_y(gpu):
    text = """graph main(x) {
        blocks = reshape(x, [-1, 2, 4])
        return softmax(x), max(x, axis=0), cumsum(x, axis=1), x @ x[:8], swapaxes(blocks, 1, 2), argsort(x)
    }"""
    check(text, "main", [normal(66_000, 8)], gpu)


@pytest.mark.parametrize("shape", [(1100, 1000), (3, 9000), (70, 20_000)], ids=str)
def test_large_and_long_rows(gpu, shape):
    text = (
        "graph main(x) { return softmax(x), layer_norm(x), sum(x, axis=0), sum(reshape(x, [4, -1]), axis=0) }"
    )
    check(text, "main", [normal(*shape)], gpu)


@pytest.mark.parametrize("size", [1, 1000, 1326])
def test_sparse_schedule(gpu, size):
    for width in {1: [4], 1000: [32], 1326: [33]}[size]:
        assert "sparse" in check(
            SCHEDULES, "sparse_products", [lopsided(size + 30, size), normal(size, width)], gpu
        )


@pytest.mark.parametrize(
    ("shape", "side"),
    [((1, 33, 31, 1326), 16), ((3, 130, 33, 250), 32), ((2, 450, 20, 444), 64), ((1, 1790, 9, 1700), 128)],
)
def test_each_size_of_tile(gpu, shape, side):
    batch, rows, depth, columns = shape
    text = "graph main(a, b, c) { return [a @ b - 1, swapaxes(c, 1, 2) @ (b * 2)] }"
    arguments = normal(batch, rows, depth), normal(batch, depth, columns, seed=1), normal(batch, depth, rows)
    check(text, "main", arguments, gpu)
    assert f"mlg_multiply_tiles<f32, {side}," in mlgraph.loads(text, device=gpu).main.emit("cuda", *arguments)


@pytest.mark.parametrize("depth", [4096, 4099])
def test_a_small_result_splits_the_inner_dimension(gpu, depth):
    text, arguments = "graph main(a, b) { return [a @ b] }", [normal(33, depth), normal(depth, 31, seed=1)]
    check(text, "main", arguments, gpu)
    kernels = mlgraph.loads(text, device=gpu).main.explain(*arguments).to_dict()["kernels"]
    assert max(each["grid"][0] for each in kernels if each["kind"] == "product") >= 32


def test_large_products_go_to_cublas(gpu):
    arguments = normal(2, 520, 520), normal(520, 520, seed=1)
    used = check(SCHEDULES, "large_products", arguments, gpu)
    assert "cublas" in used and "product" not in used
    without = mlgraph.loads(SCHEDULES, device=gpu, disable="use-cublas").large_products.explain(*arguments)
    assert "cublas" not in {kernel["kind"] for kernel in without.to_dict()["kernels"]}


def test_cublas_inside_a_loop_and_into_a_state(gpu):
    text = """
        state w: f64[512, 512]
        graph main(x) { h = x; for i in range(3) { h = tanh(h @ x / 16) }; w := h @ x; return [w[::50]] }"""
    assert "cublas" in check(text, "main", [normal(512, 512).astype(np.float64)], gpu)


def test_rows_are_read_once_unless_that_is_disabled(gpu):
    text, x = "graph main(x) { return [softmax(x), layer_norm(x)] }", normal(8, 1000)
    for disabled, is_once in (((), True), ("keep-rows", False)):
        source = mlgraph.loads(text, device=gpu, disable=disabled).main.emit("cuda", x)
        assert all((kernel.count("&mlg_0[") == 1) == is_once for kernel in source.split("__global__")[1:])
    check(text, "main", [x], gpu, disable="keep-rows")


def test_long_sums_are_accurate_along_any_axis(gpu):
    x = np.full((1024, 1024), 0.1, np.float32)
    model = mlgraph.loads(
        "graph f(x) { return sum(x, 0), sum(x, 1), sum(reshape(x, [-1, 2]), 0) }", device=gpu
    )
    for total, count in zip(model.f(x), (1024, 1024, 2**19)):
        assert_allclose(total, count * np.float64(x[0, 0]), rtol=5e-7)


def test_a_row_result_may_overwrite_its_operand(gpu):
    text = """
        state top: f32[5] = [1, 2, 3, 4, 5]
        graph main(x) { y = x - top[:, None]; top := max(y, axis=1) + top; return y, top }"""
    check(text, "main", [normal(5, 700)], gpu)


def test_indices_are_wide_only_where_they_must_be():
    model = mlgraph.loads(
        "graph f(n) { return sum(arange(n) % 3 * ones([n], i64)), zeros([n], u8) }", device="gpu"
    )
    assert "(i64)i_" not in model.f.emit("cuda", 2**20)
    assert "(i64)i_" in model.f.emit("cuda", 2**32)


def test_two_runs_give_the_same_bits(gpu, monkeypatch):
    text, arguments = program_of(["rows", "columns", "products"]), (normal(70, 300), normal(70, 300, seed=1))
    first = mlgraph.loads(text, device=gpu).main(*arguments)
    monkeypatch.setenv("MLGRAPH_EMULATOR", "reverse")
    for one, other in zip(first, mlgraph.loads(text, device=gpu).main(*arguments)):
        assert_array_equal(one, other)


@pytest.mark.parametrize("shape", [(4097,), (3, 9001)])
def test_a_few_long_rows_are_sorted_by_many_blocks(gpu, shape):
    x = np.round(normal(*shape) * 100)
    x[..., ::97] = np.nan
    text = "graph f(x) { return [argsort(x)] }"
    check(text, "f", [x], gpu)
    assert mlgraph.loads(text, device=gpu).f.explain(x).to_dict()["launches"] > 2


def test_a_small_block_holds_whole_teams(gpu):
    sums = [f"sum(x[:{rows}, :{columns}], axis=0)" for rows in (5, 8, 16) for columns in (3, 17, 33, 48)]
    check(f"graph f(x) {{ return {', '.join(sums)} }}", "f", [normal(16, 48)], gpu)


def test_a_number_that_meets_f32_is_computed_once_and_not_in_each_thread():
    text = "graph f(x, n: i64) { t = 0.0; for i in range(n) { x += (3 * t + 1) * x; t += 0.001 }; return x }"
    kernels = (
        mlgraph.loads(text, "emulator").f.emit("fused", normal(1 << 20), 3).split("mlg_kernel.fused")[1:]
    )
    assert ["f64" in each for each in kernels if f"index<{1 << 20}>" in each] == [False]
