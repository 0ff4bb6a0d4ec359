"""Programs that reach each GPU schedule, and how to compare them with the reference device."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.api.devices import Device
from mlgraph.core.elements import dtype_of, is_float, widened
from mlgraph.exec.storage.cache import Cache

SCHEDULES = """
graph maps(x: f32[R, C], y: f32[R, C]) {
    return tanh(x) * y[:, :1], cast(x > y, u8), cast(x, f64) + 1, pad(x, 1)[::-1], concatenate([x, y], 1)
}
graph transposes(x: f32[R, C], y: f32[R, C]) {
    return x.T + 1, cast(x, f64).T * reshape(y, [C, R]), transpose(stack([x, y]) > 0, [0, 2, 1])
}
graph rows(x: f32[R, C], y: f32[R, C]) {
    return softmax(x), layer_norm(y), argmax(x * y, axis=1), any(y > 2, axis=1), sum(x * x)
}
graph columns(x: f32[R, C], y: f32[R, C]) {
    return softmax(x, axis=0), mean(y, axis=0), min(cast(x * 20, i8), axis=0), sum(cast(y, f64), axis=0)
}
graph scans(x: f32[R, C], y: f32[R, C]) {
    return cumsum(abs(x), axis=1), cumsum(cast(y * 9, i64), axis=0)
}
graph scatters(x: f32[R, C], y: f32[R, C]) {
    added = x; added[arange(R) // 3] += y
    kept = x; kept[:, arange(C) // 2] = y
    return added, kept
}
graph products(x: f32[R, C], y: f32[R, C]) {
    return x.T @ y, relu((2 * x) @ y[:40].T + 1), cast(x[:36], f64) @ cast(y[:20], f64).T
}
graph loops(x: f32[R, C], y: f32[R, C]) {
    pair, row, wide = x[:, :2], y[0], x[:9]
    for t in range(5) { pair = pair + 0.1 * tanh(pair[:, ::-1] + t) }
    while sum(row * row) > 1 { row = 0.5 * roll(row, 1) }
    for t in range(3) { wide = softmax(wide + wide[:, ::-1]) }
    return pair, row, wide
}
graph sparse_products(a: sparse f32[M, K], x: f32[K, C]) {
    return tanh(a @ x), a @ x[:, 0], a.T @ (a @ x[:, :4])
}
graph large_products(x: f32[B, N, N], y: f32[N, N]) {
    return x @ y, tanh(swapaxes(x, 1, 2) @ x / N), x[0, 1:] @ y.T
}
"""
DENSE = ("maps", "transposes", "rows", "columns", "scans", "scatters", "products")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def lopsided(rows, columns):
    """A sparse matrix with empty rows, one full row and one full column."""
    dense = normal(rows, columns) * (normal(rows, columns, seed=1) > 1.5)
    dense[::3] = 0
    dense[:, :1], dense[1:2] = 0.01, 0.02
    return scipy.sparse.csr_array(dense)


def program_of(graphs):
    """One graph, so that there is one module to compile."""
    calls = ", ".join(f"{name}(x, y)" for name in graphs)
    return f"{SCHEDULES}\ngraph main(x, y) {{ return leaves([{calls}]) }}"


def assert_agree(results, expected):
    for number, (result, right) in enumerate(zip(results, expected, strict=True)):
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        if is_float(dtype_of(right.dtype)):
            error = max(2e-5, float(ml_dtypes.finfo(right.dtype).eps))  # a half may round the other way
            result, right = widened(result), widened(right)
            scale = np.abs(right[np.isfinite(right)]).max(initial=0)
            assert_allclose(result, right, rtol=error, atol=error * scale, err_msg=f"result {number}")
        else:
            assert_array_equal(result, right, err_msg=f"result {number}")


def check(text, graph, arguments, device, **options):
    """Compare with the reference, with the emulator's threads in both orders. Returns the schedules used."""
    expected = getattr(mlgraph.loads(text, device="reference"), graph)(*arguments)
    for order in ("", "reverse") if device == "emulator" else ("",):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLGRAPH_EMULATOR", order)
            function = getattr(mlgraph.loads(text, device=device, **options), graph)
            assert_agree(function(*arguments), expected)
    return {kernel["kind"] for kernel in function.explain(*arguments).to_dict()["kernels"]}


@pytest.fixture(autouse=True)
def only_with_tensor_cores(request):
    """For a test module to import, which an older card then skips."""
    if "gpu" in request.fixturenames:
        target = Device(request.getfixturevalue("gpu"), Cache()).describe()
        if not target.has_tensor_cores:
            pytest.skip("the card is older than Ampere")


def pytest_generate_tests(metafunc):
    """For a test module to import: `gpu` is the emulator, or a real GPU if the tests were given one."""
    if "gpu" in metafunc.fixturenames:
        devices = metafunc.config.getoption("devices").split(",")
        metafunc.parametrize("gpu", [each for each in devices if each.startswith(("gpu", "emulator"))])
