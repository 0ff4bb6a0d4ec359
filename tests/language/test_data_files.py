"""`load`, and sparse matrices however they are made."""

import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose
from snippets import check_all, each_of, plain, refused, run

import mlgraph

MATRIX = np.float32([[0, 2, 0], [0, 0, 0], [4, 0, 5]])


@pytest.fixture
def files(tmp_path, monkeypatch):
    np.save(tmp_path / "w.npy", np.asfortranarray(MATRIX).astype(">f2"))
    safetensors.numpy.save_file({"w": np.int32([1, 2]), "b": np.float64([0.1])}, tmp_path / "w.safetensors")
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(MATRIX))
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csc_array(MATRIX))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "w.npy").read_bytes()[:-3])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_load(files, device):
    snippet = """
        state w = load("w.npy"); state twice = 2 * w; state wide: f64[2] = load("w.safetensors", "w")
        const A = load("a.mtx")
        §w := w + 1
        return (w[0], twice[0], load("w.npy")[0], wide, load("w.safetensors", "b"), A @ x, x @ load("a.npz"),
                A.values, grad(sum(A @ x), x))"""
    assert plain(run(snippet, device)) == [
        [1, 3, 1], [0, 4, 0], [0, 2, 0], [1, 2], [0.1], [4, 0, 19], [12, 2, 15], [2, 4, 5], [4, 2, 5],
    ]  # fmt: skip


def test_a_path_is_relative_to_its_file_and_a_change_is_seen(files):
    (files / "parts").mkdir()
    (files / "parts/data.mlg").write_text('graph get() { return load("v.npy") }')
    for values in ([1, 2], [3, 4]):
        np.save(files / "parts/v.npy", values)
        assert plain(run('import "parts/data.mlg" as data§return data.get()')) == values


@each_of(
    {
        'return load("absent.npy")': "absent.npy",
        'return load("cut.npy")': "cut.npy ... damaged",
        'return load("w.safetensors")': "name one of the arrays",
        'return load("w.safetensors", "W")': "did you mean 'w'",
    }
)
def test_bad_files(files, snippet, expected):
    refused(snippet, expected, mlgraph.InputError)


def test_sparse(device):
    made = "a = sparse([[1, 2], [0, 0], [1, 2]], x, [2, 3]); "
    check_all(
        {
            made + "return a @ x, [1, 2] @ a, a.T @ [1, 2]": [[2, 12], [2, 0, 8], [2, 0, 8]],
            made + "return a.shape, a.T.shape, a.dtype": [[2, 3], [3, 2], "f32"],
            made + "return a.values, a.T.values": [[1, 2, 3], [1, 2, 3]],
            made + "return grad(sum(a.T @ [1, 5]), a.values)": [5, 1, 5],
            made + "y = x; for k in range(2) { y = a.T @ (a @ y) }; return y": [16, 0, 768],
            "return sparse([], [], [2, 3]) @ x, (sparse([[0, 1]], [2], [1, 3]) @ arange(3))": [[0, 0], [2]],
        },
        device,
    )  # fmt: skip


def test_sparse_arguments_pass_through_graphs_and_give_gradients(loads):
    model = loads("""
        graph apply(a: sparse f32[M, K], b) { return a @ b }
        graph f(a, b) { y = sum(apply(a.T, b) ** 2); return grad(y, b), grad(y, a.values) }""")
    b = np.float32([1, 2, 3])
    by_dense, by_values = model.f(scipy.sparse.csr_array(MATRIX), b)
    assert_allclose(by_dense, 2 * MATRIX @ MATRIX.T @ b)
    assert_allclose(by_values, np.outer(b, 2 * MATRIX.T @ b)[MATRIX != 0])


@each_of(
    {
        "return A + 1": "only @, .T and .values",
        "return A[0]": "only @, .T and .values",
        "return A @ A": "one side of '@' must be dense",
        "return A @ x": "inner sizes 2 and 3",
        "return grad(sum(A @ x[1:]), A)": ".values",
        "return A": "cannot return sparse",
        "return sparse([0, 1], x, [2, 2])": "[count, 2]",
        "return sparse([[0, 1]], x, [2, 2])": "one value for each",
        "graph f(a: f32[2, 2]) { }§f(A)": "but it is sparse f32[2, 2]",
    }
)
def test_mistakes_with_sparse_matrices(snippet, expected):
    refused("const A = sparse([[0, 1]], [1.0], [2, 2])\n" + "§" * ("§" not in snippet) + snippet, expected)


def test_sparse_indices_are_checked(device):
    refused("return sparse([[0, 2]] + i, [1.0], [3, 3]) @ x", "index 3", mlgraph.RunError, device)
