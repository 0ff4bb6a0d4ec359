"""The element type that a data file is read as."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from safetensors.numpy import save_file

import mlgraph
from mlgraph.cli import main

DIGITS = [0.1, 16777217]
ROUNDED = np.float32(DIGITS).tolist()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 1 2\n1 1 0.1\n2 1 16777217\n")
    Path("d.mtx").write_text("%%MatrixMarket matrix array real general\n2 1\n0.1\n16777217\n")
    Path("i.mtx").write_text(f"%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 {2**53 + 1}\n")
    np.save("x.npy", DIGITS)
    np.savez("x.npz", whole=[1.0, 255.0], flags=[0, 1])
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array([DIGITS]))
    save_file({"x": np.float16([0.5, -3])}, "x.safetensors")


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("graph main(A: sparse f64[2, 1]) { return A @ ones([1], f64) }", ["A=a.mtx"], DIGITS),
        ("graph main(A: f64[2, 1]) { return A[:, 0] }", ["A=d.mtx"], DIGITS),
        ("state w: f64[2, 1]\ngraph main() { return w[:, 0] }", ["--set", "w=d.mtx"], DIGITS),
        ('default f64\ngraph main() { return load("a.mtx").values }', [], DIGITS),
        ("graph main(A) { return A.values }", ["A=a.mtx"], ROUNDED),
    ],
)
def test_matrix_market_keeps_its_digits_where_the_driver_fills_an_f64(text, words, expected):
    Path("p.mlg").write_text(text)
    assert not main(["run", "p.mlg", *words, "--device", "reference", "-o", "r.npy"])
    assert np.load("r.npy").tolist() == expected


LOADS = {
    'load("a.mtx").values': np.float32(DIGITS),
    'load("d.mtx")[:, 0]': np.float32(DIGITS),
    'load("a.mtx", dtype=f64) @ ones([1], f64)': np.float64(DIGITS),
    'ones([2], f64) @ load("a.mtx", dtype=f64)': np.float64([sum(DIGITS)]),
    'load("d.mtx", dtype=f64)[:, 0]': np.float64(DIGITS),
    'load("i.mtx", dtype=i64).values': np.int64([2**53 + 1]),
    "w[:, 0]": np.float64(DIGITS),
    'values_of(load("a.mtx"))': np.float64(DIGITS),
    "values_of(NAMED)": np.float64(DIGITS),
    'load("x.npy")': np.float64(DIGITS),
    'load("x.npy", dtype=f32)': np.float32(DIGITS),
    'load("a.npz", dtype=f32).values': np.float32(DIGITS),
    'load("x.npz", "whole", dtype=u8)': np.uint8([1, 255]),
    'load("x.npz", "flags", dtype=bool)': np.array([False, True]),
    'load("x.safetensors", "x", f64)': np.float64([0.5, -3]),
}


def test_load_takes_a_type(loads):
    results = loads(f"""
        state w: f64[2, 1] = load("d.mtx")
        const NAMED = load("a.mtx")
        graph values_of(A: sparse f64[2, 1]) {{ return A.values }}
        graph main() {{ return {", ".join(LOADS)} }}""").main()
    for result, (text, expected) in zip(results, LOADS.items(), strict=True):
        np.testing.assert_array_equal(result, expected, text, strict=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ('load("x.npy", dtype=i32)', r"x\.npy holds 0\.1, which does not fit in i32"),
        ('load("a.mtx", dtype=i64)', r"a\.mtx holds 0\.1"),
        ('load("x.npz", "whole", dtype=i8)', r"whole in .*x\.npz holds 255\.0"),
        ('load("x.npy", dtype="f32")', "without quotes"),
        ('load("x.npy", f32)', "write dtype=f32"),
    ],
)
def test_a_type_that_would_change_the_values_is_refused(call, words):
    with pytest.raises(mlgraph.Error, match=f"(?s)<string>:1:.*{words}"):
        mlgraph.loads(f"const x = {call}", device="reference")
