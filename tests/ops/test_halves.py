"""f16 and bf16: each operation computes in f32 and rounds, and sums accumulate in f32."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

KINDS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
RNG = np.random.default_rng(19)

pytestmark = [
    pytest.mark.parametrize("name", KINDS),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def run(text, name, device, *arguments):
    return mlgraph.loads(text.replace("HALF", name), device=device).main(*arguments)


def assert_same(actual, expected):
    """To the bit, but for the payload of a NaN."""
    assert actual.dtype == expected.dtype
    is_number = ~np.isnan(expected.astype("d"))
    assert_array_equal(np.isnan(actual.astype("d")), ~is_number)
    bits = f"u{actual.itemsize}"
    assert_array_equal(actual.view(bits)[is_number], expected.view(bits)[is_number])


def test_every_half_widens_exactly_and_every_tie_rounds_to_even(name, device):
    kind = KINDS[name]
    every = np.arange(65536, dtype=np.uint16).view(kind)
    wide = every.astype("f")
    ties = wide[:-1] / 2 + wide[1:] / 2
    ties = np.concatenate(
        [ties[abs(ties) > 1e-37], np.float32([65520, -65520, 3.39e38, 3.4e38, 1e30, 1e-30])]
    )
    near = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    nearer = np.stack([np.nextafter(ties.astype("d"), side) for side in (-np.inf, np.inf)])
    text = """graph main(h: HALF[N], x, y) {
        back = cast(copysign(cast(h, f32), h), HALF)
        return cast(h, f32), back, cast(x, HALF), cast(y, HALF), bitcast(h, u16), nextafter(h, flip(h))
    }"""
    widened, back, rounded, from_f64, bits, neighbours = run(text, name, device, every, near, nearer)
    assert_same(widened, wide)
    assert_same(back, every)
    assert_same(rounded, near.astype(kind))
    sides = near[[0, 2]].astype(kind)  # what lies beside a tie rounds alike, however near it is
    assert_same(from_f64, sides)
    assert_array_equal(bits, every.view(np.uint16))
    assert_array_equal(neighbours.astype("f"), np.nextafter(every, every[::-1]).astype("f"))


def test_a_number_beside_a_tie_is_rounded_once_however_it_arrives(name, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    low, step = (2**40, 2**33) if name == "bf16" else (2**12, 4)
    np.save("x.npy", x := low + step / 2 + np.array([1, -1]) * low / 2**40)
    text = f"""graph main(x: HALF[2], y: f64[2]) {{
        return x, cast(y, HALF), array({x.tolist()}, HALF), load("x.npy", dtype=HALF), -cast(-y, HALF)
    }}"""
    results = run(text, name, device, x, x)
    assert [each.astype("d").tolist() for each in results] == [[low + step, low]] * 5


def test_a_fused_chain_rounds_after_each_operation(name, device):
    kind = KINDS[name]
    x, y = (RNG.normal(size=(2, 1001)) * 10 ** RNG.uniform(-6, 2, 1001)).astype(kind)
    text = """graph main(x: HALF[N], y: HALF[N]) {
        total = x
        for i in range(20) { total = total * 0.9 + y }
        return (x * y + x) / sqrt(abs(y)) - 0.1, x ** 3, maximum(x, y) * 3, total
    }"""
    chain, cube, chosen, total = run(text, name, device, x, y)
    assert_same(chain, (x * y + x) / np.sqrt(abs(y)) - kind(0.1))
    assert_same(cube, (x.astype("f") * x.astype("f") * x.astype("f")).astype(kind))
    assert_same(chosen, np.maximum(x, y) * kind(3))
    expected = x
    for _ in range(20):
        expected = expected * kind(0.9) + y
    assert_same(total, expected)


def test_sums_accumulate_in_f32(name, device):
    """In either type, 2048 + 1 is 2048."""
    kind, count = KINDS[name], 4096
    text = """graph main(x: HALF[N], at: i64[N], table: HALF[R, 2]) {
        ones = broadcast_to(x[:, None], [N, 20])
        taken = sum(table[at] * x[:, None])
        image = conv1d(reshape(x, [1, 64, 64]), reshape(ones[:, :8].T, [8, 64, 64]))
        return sum(x), sum(ones, 0), cumsum(x)[-1], x @ x, ones.T @ ones, image, grad(taken, table)[1]
    }"""
    for rows in (3, 40_000):
        arguments = np.ones(count, kind), np.ones(count, int), np.ones((rows, 2), kind)
        for total in run(text, name, device, *arguments):
            assert total.dtype == kind
            assert (total.astype("f") == count).all()


def test_a_product_can_keep_its_sums(name, device):
    a, b = RNG.normal(size=(2, 40, 300)).astype(KINDS[name])
    text = """graph main(a: HALF[M, K], b: HALF[M, K]) {
        return matmul(a, b.T, dtype=f32), einsum("ik,jk->ij", a, b, dtype=f32), cast(a, f32) @ b.T, a @ b.T
    }"""
    *kept, rounded = run(text, name, device, a, b)
    for product in kept:
        assert product.dtype == np.float32
        assert_allclose(product, a.astype("d") @ b.astype("d").T, atol=1e-4)
    assert_same(rounded, kept[0].astype(KINDS[name]))


def test_a_slope_is_computed_in_f32(name, device):
    """The slope of the logarithm is beyond f16 here, and the gradient is not."""
    x = np.array([1e-6, 1e-5, 2], KINDS[name])
    gradient = run("graph main(x: HALF[3]) { return grad(sum(log(x) / 1024), x) }", name, device, x)
    assert_same(gradient, (1 / x.astype("f") / 1024).astype(KINDS[name]))


@pytest.mark.parametrize("count", [1, 3, 7])
def test_a_few_vectors_times_a_matrix(name, device, count):
    """Small integers, so that every sum is exact in any order."""
    kind = KINDS[name]
    x, w = (RNG.integers(-3, 4, shape).astype(kind) for shape in [(count, 272), (2, 131, 272)])
    text = """graph main(x: HALF[M, K], w: HALF[2, N, K], layer: i64) {
        return relu(matmul(x + x, w[layer].T, dtype=f32)), w @ cast(x.T, f32), cast(x, f64) @ w[0].T
    }"""
    fused, batched, wide = run(text, name, device, x, w, 1)
    x, w = x.astype("d"), w.astype("d")
    assert_array_equal(fused, np.maximum(2 * x @ w[1].T, 0))
    assert_array_equal(batched, w @ x.T)
    assert_array_equal(wide, x @ w[0].T)
