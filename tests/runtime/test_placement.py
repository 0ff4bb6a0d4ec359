"""Pins, transfers and custom kernels."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mlgraph

KERNELS = '''
kernel on_host(x: f32[N]) -> (y: f32[N]) {
    c """
        for (long long i = 0; i < N; i++) y[i] = x[i] * x[i];
    """
    backward twice
}
kernel on_device(x: f32[N]) -> (y: f32[N]) {
    cuda(grid=1, block=N) "y[threadIdx.x] = -x[threadIdx.x];"
}
graph twice(x, y, dy) { return 2 * x * dy }
'''
X = np.float32([1, 2, 3, 4])


def report(text, *arguments, **options):
    return mlgraph.loads(text, device="emulator", **options).f.explain(*arguments).to_dict()


def test_a_pin_covers_calls_loops_and_gradients():
    text = """
        graph g(x) { for i in range(3) { x = sin(x) }; return sum(x) }
        graph f(x) { on cpu { y = g(x) }; return grad(y, x) }"""
    plan = report(text, X, disable="mlg-inline")
    assert {kernel["device"] for kernel in plan["kernels"]} == {"cpu"}
    assert plan["transfers"] == []


def test_a_transfer_has_its_line_and_cause_and_leaves_its_loop():
    text = KERNELS + "graph f(x, h) {\n y = on_host(x)\n for i in range(50) { h = tanh(h + y) }\n return h }"
    (transfer,) = report(text, X, np.ones((100, 4), np.float32))["transfers"]
    assert (transfer["bytes"], transfer["line"]) == (16, 13)
    assert "on_host has no 'cuda' body" in transfer["why"]


def test_only_the_slice_moves():
    text = "graph f(x) { y = exp(x); on cpu { z = sum(y[0]) }; return z, y }"
    assert [each["bytes"] for each in report(text, np.ones((1000, 4), np.float32))["transfers"]] == [16]


def test_state_stays_where_it_is_used_and_moves_between_graphs():
    text = "state s = ones([4])\ngraph f(x) { on cpu { s := s + x } }\ngraph g() { s := 2 * s }"
    assert report(text, X)["transfers"] == []
    model = mlgraph.loads(text, device="emulator")
    for _ in range(2):
        model.f(X)
        model.g()
    assert_allclose(model.state["s"], 2 * (2 * (1 + X) + X))


def test_a_sparse_argument_serves_both_devices():
    a = scipy.sparse.random_array((4, 4), density=0.6, dtype=np.float32, rng=0)
    text = "graph g(a, x) { return a @ x }\ngraph f(a, x) { on cpu { y = g(a, x) }; return g(a, y) }"
    assert_allclose(mlgraph.loads(text, device="emulator").f(a, X), a @ (a @ X), rtol=1e-5)


@pytest.mark.parametrize("host", ["reference", "cpu"])
def test_on_gpu_without_one_warns_once_or_is_refused(host):
    text = "graph f(x) {\n on gpu { y = exp(x); z = log(y) }\n return z }"
    with pytest.warns(UserWarning, match="<string>:2.*no GPU is in use") as warnings:
        model = mlgraph.loads(text, device=host)
        assert_allclose(model.f(X), X, rtol=1e-6)
        model.f(X[:2])
    assert len(warnings) == 1
    with pytest.raises(mlgraph.CompileError, match=r"(?s):2:.*'exp'.*'on gpu'.*remove the pin"):
        mlgraph.loads(text, device=host, strict_placement=True).f(X)


def test_strict_placement_names_the_kernel_the_pin_and_the_remedy():
    text = KERNELS + "graph f(x) { on gpu { return on_host(x) } }"
    with pytest.raises(mlgraph.CompileError, match=r"(?s)'on_host'.*'on gpu'.*give it a 'cuda' body"):
        report(text, X, strict_placement=True)


def test_kernels_run_where_they_have_a_body():
    text = KERNELS + "graph f(x) { return on_device(on_host(x)), grad(sum(on_host(x)), x) }"
    assert_allclose(mlgraph.loads(text, device="emulator").f(X), [-X * X, 2 * X])
    with pytest.raises(mlgraph.CompileError, match="on_device has only a 'cuda' body"):
        mlgraph.loads(text, device="cpu").f(X)


def test_a_compiler_error_is_shown_at_its_line(loads):
    body = '"""\n y[0] = x[0];\n y[1] = missing;\n"""'
    model = loads(
        f"kernel k(x: f32[N]) -> (y: f32[N]) {{ c {body}; cuda(grid=1, block=1) {body} }}\n"
        "graph f(x) { return k(x) }"
    )
    with pytest.raises(mlgraph.CompileError, match=r"(?s)<string>:[36]:.*missing.*y\[1\] = missing;"):
        model.f(X)


def test_editing_a_body_or_its_gradient_takes_effect(tmp_path, device):
    def run(text):
        (tmp_path / "k.mlg").write_text(text + "graph f(x) { return on_host(x), grad(sum(on_host(x)), x) }")
        return mlgraph.load(tmp_path / "k.mlg", device=device).f(X)

    assert_allclose(run(KERNELS), [X * X, 2 * X])
    assert_allclose(run(KERNELS.replace("x[i] * x[i]", "x[i] + 1")), [X + 1, 2 * X])
    assert_allclose(run(KERNELS.replace("2 * x * dy", "3 * dy")), [X * X, [3] * 4])
