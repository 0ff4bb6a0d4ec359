import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose

import mlgraph

BOTH_WAYS = """
graph f(a: sparse f32[M, K], b: f32[K, N], c: f32[M]) { return a @ b, c @ a, grad(sum((a @ b) ** 2), b) }"""
RNG = np.random.default_rng(0)


def skewed(rows, columns, stored):
    """Unsorted, with repeats, and with most values in two rows and one column."""
    row = np.where(
        RNG.random(stored) < 0.6, RNG.choice([0, rows // 2], stored), RNG.integers(0, rows, stored)
    )
    column = np.where(RNG.random(stored) < 0.3, columns - 1, RNG.integers(0, columns, stored))
    return scipy.sparse.coo_array(
        (RNG.integers(-3, 4, stored).astype(np.float32), (row, column)), (rows, columns)
    )


def check(model, a, width):
    b, c = (RNG.integers(-2, 3, shape).astype(np.float32) for shape in ((a.shape[1], width), a.shape[0]))
    exact = a.astype(np.float64)
    for ours, right in zip(model.f(a, b, c), (exact @ b, c @ exact, 2 * exact.T @ (exact @ b)), strict=True):
        assert_allclose(ours, right, atol=1e-5 * np.abs(right).max(initial=1))


@pytest.mark.parametrize("width", [1, 19])
def test_long_rows_and_any_count_of_values_use_one_plan(loads, width):
    model = loads(BOTH_WAYS)
    for stored in (30_000, 0, 1, 777):
        check(model, skewed(1100, 5000, stored), width)
    assert len(model._engine.runner._executables) == 1


def test_every_format_and_index_width(loads):
    model, a = loads(BOTH_WAYS), skewed(12, 8, 30)
    wide = a.tocsr()
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    for each in (
        *map(a.asformat, ("csr", "csc", "bsr", "lil", "dok", "dia")),
        wide,
        scipy.sparse.csr_matrix(a),
    ):
        check(model, each, 3)


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("index", [-1, 1000])
def test_an_index_out_of_range_is_refused_before_anything_runs(form, index):
    a = skewed(12, 8, 30).asformat(form)
    (a.col if form == "coo" else a.indices)[3] = index
    with pytest.raises(mlgraph.InputError, match=f"index {index}, which is out of range"):
        mlgraph.loads(BOTH_WAYS, device="cpu").f(a, np.ones((8, 2)), np.ones(12))


def test_the_gradient_reaches_an_arguments_values(loads, device):
    model = loads("graph f(a, b) { return a.values, grad(sum(a @ b) + sum(b.T @ a.T), a.values) }")
    b = RNG.random((8, 3), np.float32)
    for stored in (30, 5, 0, 1):
        a = skewed(12, 8, stored).tocsr()
        values, slopes = model.f(mlgraph.to_device(a, device), b)
        assert_allclose(values, a.data)
        assert_allclose(slopes, 2 * b.sum(1)[a.indices], rtol=1e-5, strict=True)
    assert len(model._engine.runner._executables) == 1


def test_the_bound_on_a_count_seldom_grows():
    model = mlgraph.loads("graph f(a, b) { return grad(sum(a @ b), a.values) }", device="cpu")
    b = RNG.random(400, np.float32)
    for stored, compiles in [(9, 1), (2**16, 1), (2**16 + 1, 2), (150_000, 2), (70, 2)]:
        a = scipy.sparse.random_array((400, 400), density=stored / 400**2, dtype=np.float32, rng=0).tocsr()
        assert_allclose(model.f(a, b), b[a.indices], strict=True)
        assert len(model._engine.runner._executables) == compiles


def test_a_graph_that_needs_the_very_count_gets_it():
    model = mlgraph.loads("graph f(a) { return stack([2 * each for each in a.values]) }", device="reference")
    for stored in (3, 5, 3):
        a = skewed(12, 8, stored).tocsr()
        assert_allclose(model.f(a), 2 * a.data)


def test_no_product_reads_the_padding_of_a_count(loads):
    model = loads("graph f(a, b) { y = a[0] @ b; return y, grad(sum(y), a[0].values), mean(a[1].values) }")
    a = scipy.sparse.csr_array(np.float32([[0, 2, 0], [0, 0, 3], [0, 0, 0]]))
    y, slopes, mean = model.f([a, a[:1]], np.float32([np.inf, 1, 2]))
    assert (y.tolist(), slopes.tolist(), mean) == ([2, 6, 0], [1, 2], 2)


def test_matrices_from_files(loads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a = skewed(12, 8, 30).tocsr()
    scipy.io.mmwrite("a.mtx", a)
    scipy.sparse.save_npz("a.npz", a)
    model = loads('const A = load("a.mtx")\ngraph f(b) { return A @ b, load("a.npz").T @ (A @ b) }')
    b = RNG.random(8, np.float32)
    first, second = model.f(b)
    assert_allclose(first, a @ b, rtol=1e-5)
    assert_allclose(second, a.T @ (a @ b), rtol=1e-4)
