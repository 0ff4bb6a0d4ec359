"""Complex numbers as arguments, results, states and files."""

import json

import numpy as np
import pytest
import scipy.sparse
from commands import succeeds
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

import mlgraph
from mlgraph.dialects import parse_module

Z = np.array([1 + 2j, -3j], np.complex64)


def test_arguments(loads):
    model = loads("graph typed(z: c64[2]) { return z * 1j }\ngraph real(x: f32[2]) { return x }")
    misaligned = np.zeros(5, np.float32)[1:].view(np.complex64)
    misaligned[:] = Z
    for given in (Z, Z, Z.astype(complex), Z.tolist(), misaligned, Z.astype(">c8"), np.repeat(Z, 2)[::2]):
        assert_array_equal(model.typed(given), Z * 1j, strict=True)
    for given in ([1, 2], np.array([1.0, 2.0])):  # the second has the item size of a c64
        assert_array_equal(model.typed(given), [1j, 2j])
    with pytest.raises(mlgraph.InputError, match="'x' of real is complex, which does not fit in f32"):
        model.real(Z)


def test_untyped_arguments_and_sparse_matrices(loads):
    matrix = scipy.sparse.csr_array([[0, 2j], [1 - 1j, 3]])
    model = loads("graph f(a, z, s, n) { y = a @ z; return y, grad(sum(imag(y)), z), s * n }")
    z = Z.astype(complex)
    product, gradient, scalar = model.f(matrix, z, np.complex64(1j), 2 + 1j)
    assert_array_equal(product, matrix @ z, strict=True)
    assert_array_equal(gradient, 1j * matrix.toarray().conj().sum(0))
    assert_array_equal(scalar, np.array(-1 + 2j, np.complex64), strict=True)


def test_a_failed_call_takes_back_its_rows(loads):
    model = loads("""
        state table: c64[4096, 64] = 1 + 2j
        graph put(z: c64[64], i: i64, j: i64) { table[i] := z; return table[j, 0] }""")
    row, right = np.arange(64) * 1j, np.full((4096, 64), 1 + 2j, np.complex64)
    assert model.put(row, 5, 6) == 1 + 2j
    with pytest.raises(mlgraph.RunError):
        model.put(row, 9, 5000)
    right[5] = row
    assert_array_equal(model.state["table"], right, strict=True)
    assert model.put.explain(row, 5, 6).to_dict()["log_bytes"] < 10_000


def test_optimisers_take_the_two_parts_as_two_parameters(loads):
    model = loads("""
        state z = complex(array([1.0, -2]), [3, 0.5])
        state parts = array([[1.0, -2], [3, 0.5]])
        graph loss(z) { return sum(abs(z * z - 1j)) }
        graph step() {
            for p, y in [[z, loss(z)], [parts, loss(complex(parts[0], parts[1]))]] {
                adam(p, clip_by_norm(grad(y, p), 2), 0.1, weight_decay=0.1)
            }
        }""")
    for _ in range(3):
        model.step()
    re, im = model.state["parts"]
    assert_allclose(model.state["z"], re + 1j * im, 1e-5, strict=True)
    assert abs(re[0] - 1) > 0.1


def test_checkpoints_hold_pairs_of_floats(tmp_path):
    text = "state a: c64[2]\nstate b: c128\nstate x: f32[2]"
    first, second, path = mlgraph.loads(text), mlgraph.loads(text), tmp_path / "s.safetensors"
    first.state["a"], first.state["b"] = Z, 0.1j
    first.state.save(path)
    second.state.load(path)
    for name in "abx":
        assert_array_equal(second.state[name], first.state[name], strict=True)
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["mlgraph.complex"]) == ["a", "b"]
        assert file.get_tensor("a").tolist() == [[1, 2], [0, -3]]
    with pytest.raises(mlgraph.InputError, match="is complex"):
        mlgraph.loads("state a: f32[2]").state.load(path, strict=False)
    mlgraph.loads("state x: f32[2]").state.save(path)
    assert b"complex" not in path.read_bytes()


def test_files_consts_and_the_driver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("z.npy", Z)
    (tmp_path / "p.mlg").write_text("""
        const TURN = 1
        const TABLE = load("z.npy") * 2
        graph main(z: c64[2]) { return TURN * z + TABLE }
        graph narrow() { return load("z.npy", dtype=f32) }""")
    run = "run p.mlg main --device reference"
    assert succeeds(f"{run} -D TURN=1j z=[1-2j,3]").strip() == "[4.+5.j 0.-3.j]"
    succeeds(f"{run} z=z.npy -o out.safetensors")
    assert_array_equal(mlgraph.loads('graph f() { return load("out.safetensors") }', "reference").f(), 3 * Z)
    succeeds(f"{run} z=random -o out.npy")
    assert (np.load("out.npy") - 2 * Z).imag.all()
    with pytest.raises(mlgraph.InputError, match="is complex"):
        mlgraph.load("p.mlg").narrow()


def test_each_stage_prints_and_compiles_on_as_complex():
    text = "state w = array([1j, complex(nan, -0.0)])\ngraph f(z: c64[2]) { w := w * z; return z + 1j }"
    graph = mlgraph.loads(text, "cpu").f
    for stage in ("tensor", "optimized"):
        model = mlgraph.from_module(parse_module(graph.emit(stage)), "cpu")
        assert_array_equal(model.f(Z), Z + 1j, strict=True)
        assert model.state["w"][0] == -2 + 1j
