"""The C and CUDA that formulas are written out as."""

import ctypes
import re
import shutil
import subprocess
from collections import Counter
from fractions import Fraction

import mpmath
import numpy as np
import pytest

import mlgraph
from mlgraph.dialects import parse_module
from mlgraph.dialects.elementwise import FUNCTIONS
from mlgraph.exec.cpu import native
from mlgraph.exec.gpu.nvrtc import compile_cuda
from mlgraph.exec.host import processor
from mlgraph.transforms.emit import c
from mlgraph.transforms.emit.formulas import Speller
from mlgraph.transforms.emit.writer import prelude_file

ROWS = [row for row in FUNCTIONS.values() if row.formula and len(row.in_prelude) < 2]
CASES = [(row, dtype) for row in ROWS for dtype in ("f32", "f64")]
REMARKS = {
    "gcc": [*native.GCC_FLAGS, "-fopt-info-vec-optimized", "--param=vect-epilogues-nomask=0"],
    "clang": ["-Rpass=loop-vectorize"],
}


def loops():
    """The definitions, and for each case a line with a loop over it."""
    definitions = {}
    speller = Speller("c", definitions, Counter())
    lines = []
    for row, t in CASES:
        call = speller.spell(row.name, t, *["x[i]", "y[i]"][: row.arity])
        header = f"void {row.name}_{t}({t} *restrict x, {t} *restrict y, {t} *restrict z, i64 n)"
        lines.append(f"{header} {{ MLG_VECTOR for (i64 i = 0; i < n; i++) z[i] = {call}; }}")
    return "\n".join([*map(prelude_file, c._PRELUDE), *definitions, ""]), lines


@pytest.mark.skipif(processor().vector_bytes < 32, reason="narrow vectors are not always worth it")
@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_every_formula_vectorises_and_has_the_same_bits_alone(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    definitions, lines = loops()
    (tmp_path / "loops.c").write_text(definitions + "\n".join(lines))
    command = [compiler, "-shared", "-fPIC", "loops.c", "-o", "loops.so", *native._kernel_flags()]
    log = subprocess.run([*command, *REMARKS[compiler]], cwd=tmp_path, capture_output=True, check=True).stderr
    vectorised = {int(line) for line in re.findall(rb":(\d+):\d+: \w+: (?:loop )?vectorized", log)}
    first = definitions.count("\n") + 1
    assert [(row.name, t) for line, (row, t) in enumerate(CASES, first) if line not in vectorised] == []

    library, rng = ctypes.CDLL(tmp_path / "loops.so"), np.random.default_rng(0)
    for row, dtype in CASES:
        arrays = rng.normal(size=(3, 256)) * rng.choice([0.3, 3, 30, 1e20], (3, 256))
        arrays = arrays.astype(np.float32 if dtype == "f32" else np.float64)

        def run(start, count, arrays=arrays, function=library[f"{row.name}_{dtype}"]):
            function(*(ctypes.c_void_p(each[start:].ctypes.data) for each in arrays), ctypes.c_int64(count))
            return arrays[2, start]

        alone = [run(start, 1) for start in range(256)]
        run(0, 256)
        np.testing.assert_array_equal(arrays[2], alone, f"{row.name} of {dtype}")


def test_only_a_program_that_uses_a_formula_has_its_text():
    model = mlgraph.loads("graph f(x) { return exp(x) }\ngraph g(x) { return erf(x) }", device="cpu")
    plain, with_erf = (
        set(re.findall(r"mlg_(\w+)_f64\(", each.emit("c", np.ones(9)))) for each in (model.f, model.g)
    )
    assert with_erf - plain == {"erf", "exp2"}
    assert not plain & {row.name for row in ROWS}


def test_a_kernel_calls_a_long_formula_that_it_repeats():
    f = mlgraph.loads("graph f(x) { return sin(x), sin(x + 1), sin(x + 2), sin(x + 3) }", device="cpu").f
    x = np.linspace(-1e15, 7, 101)
    assert f.emit("c", x).count("mlg_sin_f64(") == 2  # its definition, and the function that all four call
    assert np.array_equal(f(x)[0], mlgraph.loads("graph f(x) { return sin(x) }", device="cpu").f(x))


def test_the_angle_nearest_to_a_multiple_of_half_pi_keeps_its_digits():
    x = 6381956970095103 * 2.0**797
    result = mlgraph.loads("graph f(x) { return cos(x) }", device="cpu").f(np.array([x]))
    np.testing.assert_allclose(result, float(mpmath.cos(x)), 5e-16)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_an_exact_fma_gives_what_a_product_lost(dtype, device):
    module = parse_module(
        """builtin.module {
          mlg_tensor.func {symbol = "main", parameters = ["x", "y", "z"]} do (%x: T, %y: T, %z: T) {
            %sum = mlg_tensor.map(%x, %y, %z) {fn = "exact_fma"} : T
            mlg_tensor.yield(%sum)
          }
        }""".replace("T", f"{dtype}[9]")
    )
    fma = mlgraph.from_module(module, device=device).main
    x, y = np.random.default_rng(0).normal(size=(2, 9)).astype(dtype.replace("f", "float"))
    lost = [Fraction(a) * Fraction(b) - Fraction(c) for a, b, c in zip(*np.array([x, y, x * y]).tolist())]
    assert all(lost) and fma(x, y, -x * y).tolist() == lost
    x[:3], y[:3] = (np.inf, np.finfo(x.dtype).max, -0.0), 0.5
    assert fma(x, y, np.full_like(x, -0.0)).tobytes() == (x * y).tobytes()


def test_nvrtc_compiles_every_formula():
    pytest.importorskip("cupy")
    names = [row.name for row in ROWS if row.public]
    calls = [f"{name}({', '.join('xy'[: FUNCTIONS[name].arity])})" for name in names]
    slope = "grad(sum(grad(sum(log_ndtr(x) + digamma(x)), x)), x)"
    text = f"""graph all(x, y) {{ return {", ".join(calls)}, {slope} }}
        graph f(x) {{ on gpu {{ return all(x, x + 1), all(cast(x, f32), cast(x + 1, f32)) }} }}"""
    source = mlgraph.loads(text, device="gpu").f.emit("cuda", np.ones(3))
    assert "mlg_polygamma_2_f32(" in source
    assert "warning" not in compile_cuda(source, "compute_80").log
