"""What the option `precision` rounds, what it leaves alone, and where its casts end up."""

import re

import ml_dtypes
import numpy as np
import pytest
from commands import mlgraph as command
from gpu_cases import normal, only_with_tensor_cores, pytest_generate_tests  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

X, W = normal(64, 64), normal(64, 64, seed=1)


def rounded(x, precision):
    if precision == "bf16":
        return x.astype(ml_dtypes.bfloat16).astype(float)
    fraction, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.trunc(fraction * 2**11 + np.copysign(0.5, x)), exponent - 11)


def rounds(text, *arguments, precision="tf32", device="emulator"):
    """How many products of the plan are on tensor cores."""
    kernels = mlgraph.loads(text, device, precision=precision).f.explain(*arguments).to_dict()["kernels"]
    return sum(each["kind"] == "product on tensor cores" for each in kernels)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_operands_are_rounded_and_results_are_not(gpu, precision):
    text = "graph f(x, w, u) { y = x @ w; return [y] + grad(sum(y * u), [x, w]) }"
    f = mlgraph.loads(text, gpu, precision=precision).f
    x, w, u = (rounded(each, precision) for each in (X, W, X + W))
    for ours, right in zip(f(X, W, X + W), (x @ w, u @ w.T, x.T @ u), strict=True):
        assert ours.dtype == np.float32
        assert_allclose(ours, right, atol=5e-5)
    assert f"precision={precision}" in str(f.explain(X, W, X))


def test_it_is_a_part_of_the_caches_key_and_only_a_gpu_heeds_it():
    text = "graph f(x) { return x @ x }"
    assert [rounds(text, X, precision=each) for each in ("exact", "bf16", "exact")] == [0, 1, 0]
    assert rounds("graph f(x) { on cpu { y = x @ x }; return y }", X) == 0
    for device in ("reference", "cpu"):
        exact, allowed = (mlgraph.loads(text, device, precision=each).f(X) for each in ("exact", "bf16"))
        assert_array_equal(allowed, exact)


@pytest.mark.parametrize(
    "body",
    [
        "sum(x[:, :, None] * x, 1)",
        "grad(sum(cholesky(x)) + sum(eigh(x)[1]), x)",
        "jvp(vmap(expm)(stack([x, x])), x, x)",
        "grad(sum(abs(complex(x, x.T) @ complex(x.T, x))), x)",
        "cast(x, f64) @ cast(x, f64)",
        "x[:8] @ x",
    ],
)
def test_products_that_stay_exact(body):
    assert rounds(f"graph f(x) {{ return {body} }}", X) == 0


def test_a_product_beside_an_equal_exact_one():
    assert rounds("graph f(x) { return x @ x, sum(x[:, :, None] * x, 1) }", X) == 1


def test_f16_operands_are_not_rounded_to_bf16():
    text = "graph f(x: f16[64, 64]) { return matmul(x, x.T, dtype=f32) }"
    assert "bf16[" not in mlgraph.loads(text, "emulator", precision="bf16").f.emit(
        "fused", X.astype(np.float16)
    )


def test_a_kept_call_takes_and_saves_halves():
    text = """graph layer(x, w) { return sin(x) @ w }
    graph f(x, v, w) { return grad(sum(layer(layer(x, v), w) ** 2), [v, w]) }"""
    ours, inlined = (
        mlgraph.loads(text, "emulator", precision="bf16", disable=x).f for x in ("mlg-inline", ())
    )
    for result, right in zip(ours(X, W, W.T), inlined(X, W, W.T), strict=True):
        assert_array_equal(result, right)
    fused = ours.emit("fused", X, W, W)
    forwards = re.findall(r'call\(.*callee = "layer.forward1?"} : (.*) loc', fused)
    assert forwards == ["f32[64, 64] on gpu, bf16[64, 64] on gpu"] * 2  # the result, and the sine
    assert fused.count("do (%0: f32[64, 64] on gpu, %1: bf16[64, 64] on gpu) {") == 2  # the weights


def test_a_loops_weights_are_rounded_once():
    text = "graph f(x, w, n: i64) { for _ in range(n) { x = tanh(x @ w) }; return x }"
    fused = mlgraph.loads(text, "emulator", precision="bf16").f.emit("fused", X, W, 3)
    assert ": bf16[64, 64] on gpu" in fused.partition("mlg_tensor.for")[0]


def test_a_large_activation_is_saved_only_as_halves():
    text = "graph f(x, v, w) { return grad(sum((gelu(x @ v) @ w) ** 2), [v, w]) }"
    arguments = [np.zeros(each, np.float32) for each in ((8192, 256), (256, 2048), (2048, 256))]
    fused = mlgraph.loads(text, "emulator", precision="bf16").f.emit("fused", *arguments)
    stored = " ".join(re.findall(r"mlg_kernel\.fused\(.* : (.*) do", fused))
    assert re.findall(r"(\w+)\[8192, 2048\]", stored) == ["bf16", "bf16"]  # it, and its gradient


def test_the_option_is_checked_and_reaches_the_command_line(tmp_path):
    with pytest.raises(
        mlgraph.InputError, match="precision must be one of 'exact', 'tf32', 'bf16', not 'f16'"
    ):
        mlgraph.loads("graph f() { return 1 }", precision="f16")
    (path := tmp_path / "square.mlg").write_text("graph main(x: f32[64, 64]) { return x @ x }")
    assert "tf32.tf32" in command(f"compile {path} --emit cuda --precision tf32").out
