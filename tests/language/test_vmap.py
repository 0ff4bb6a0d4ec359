"""vmap. In each snippet x is [1, 2, 3] and i is 1."""

import numpy as np
import pytest
from snippets import ARGUMENTS, check_all, each_of, plain, program_of, refused, run

import mlgraph

STEPS = "graph f(a) { n = 0; while a > 1 { a, n = a / 2, n + 1 }; return n }\n"
KERNEL = """kernel rise(a: f32[2]) -> (y: f32[2]) {
    c "y[0] = a[0]; y[1] = a[0] + a[1];"
    cuda(grid=1, block=1) "y[0] = a[0]; y[1] = a[0] + a[1];"
    backward fall
}
graph fall(a, y, dy) { return stack([dy[0] + dy[1], dy[1]]) }§m = stack([x, 10 * x], 1)\n"""


def test_rows_go_their_own_ways(device):
    check_all(
        {
            STEPS + "return vmap(f)(x), vmap(vmap(f))(outer(x, x))":
                [[0, 1, 2], [[0, 1, 2], [1, 2, 3], [2, 3, 4]]],
            "return vmap(lambda n: x[n] if n < 3 else -1)(array([2, 99, 0]))": [3, -1, 1],
            "graph f(n) { t = 0; for k in range(n, 3) { t += x[k] }; return t }; return vmap(f)([0, 2, 9])":
                [6, 3, 0],
            "graph f(a) { for k in range(10 ** 9) { if k >= a { return k } }; return -1 }; "
            "return vmap(f)(x)": [1, 2, 3],
            "graph f(n) { y = zeros([4]); for k in range(n) { y[k] = n }; return y }; return vmap(f)([1, 3])":
                [[1, 0, 0, 0], [3, 3, 3, 0]],
            "graph f(a) { if a > 2 { assert a == 3 }; return a }; return vmap(f)(x)": [1, 2, 3],
            "graph f(a) { if a > 5 { k = i; while k { k = 1 }; a = x[i + 9] * k }; return a }; "
            "return vmap(f)(x)": [1, 2, 3],
            "w = ones([1, 1]); f = lambda a: sum(sqrt(a - 2)[None, None] @ w) if a > 2 else a\n"
            "return grad(sum(vmap(f)(x)), [w, x])": [[[1]], [1, 1, 0.5]],
            "graph f(a) { y = a; while y < 9 { y *= a + 1 }; return grad(y, a) }; return vmap(f)(x)":
                [48, 21, 7],
        },
        device,
    )  # fmt: skip


@each_of(
    {
        "m = outer(x, x[:2]); return vmap(sum, 1)(m), vmap(lambda a: -a, 0, -1)(m)":
            [[6, 12], [[-1, -2, -3], [-2, -4, -6]]],
        "return vmap(lambda p, k: p.a * sum(p.b) * k, [[0, None], None])(record(a=x, b=x), 2)": [12, 24, 36],
        "return vmap(lambda p: p.a * sum(p.b), [record(b=None, a=0)])(record(a=x, b=x))": [6, 12, 18],
        "graph f(a) { if a > 5 { for k in range(999) { for n in range(999) { for m in range(999) "
        "{ a += 1 } } } }; return a }; return vmap(f)(x)": [1, 2, 3],
        "return vmap(lambda a, by=1, n=2: a * by + n)(x, by=x, n=1)": [2, 5, 10],
        "return vmap(lambda a: [a, 7, None, x[0]], out_axes=[0, 0, 0, 0])(x)":
            [[1, 2, 3], [7] * 3, None, [1] * 3],
        "return vmap(lambda a: a + 1)(zeros([0, 2])).shape": [0, 2],
        STEPS + "return vmap(f)(x[:0])": [],
        "return (vmap(lambda a: 0.1 if a > 1 else 0.2)(x) * cast(x, f64))[0]": 0.2,
        "return vmap(lambda n: x[:0][n] if n > 5 else 1)(array([0, 1]))": [1, 1],
        "state w = array([1.0, 2])§"
        "return vmap(lambda p: p * 2)(w), vmap(lambda a: grad(sum(w) * a, w))(x[1:])":
            [[2, 4], [[2, 2], [3, 3]]],
        "state w = 2.0§return grad(sum(vmap(lambda a: a * w)(x)), w)": 6,
        "return log(vmap(softmax)(outer(x, [0, 1000])))[:, 0]": [-1000, -2000, -3000],
        "m = outer(x, x); return vmap(lambda a, n: a[n:n + 2][::-1])(m, array([1, 0, 1]))":
            [[3, 2], [4, 2], [9, 6]],
        "const A = sparse([[0, 1], [1, 2]], [2.0, 3], [2, 3])§return vmap(lambda a: A @ a)(outer(x[:2], x))":
            [[4, 9], [8, 18]],
        "m = outer(x[:2], x[:2]); y = vmap(lambda v: sparse([[0, 1], [1, 2]], v, [2, 3]) @ x)(m)\n"
        "return y, grad(sum(y), [m]), vjp(y, m, y)":
            [[[2, 6], [4, 12]], [[[2, 3], [2, 3]]], [[4, 18], [8, 36]]],
        "return vmap(lambda n: sparse(stack([0, n])[None], [2.0], [1, 3]) @ x)(array([2, 0]))": [[6], [2]],
    }
)  # fmt: skip
def test_corners(snippet, expected):
    assert plain(run(snippet)) == expected


def test_a_custom_kernel_runs_for_each_row(device):
    body = """every, some = vmap(rise)(m), vmap(lambda a: rise(a) if a[0] > 1 else a)(m)
    nested = vmap(vmap(rise))(stack([m, -m]))[1]
    return every, grad(sum(every), m), some, grad(sum(some), m), jvp(nested, m, m)"""
    sums = np.array([[1, 11], [2, 22], [3, 33]])
    expected = [sums, [[2, 1]] * 3, [[1, 10], *sums[1:]], [[1, 1], [2, 1], [2, 1]], -sums]
    np.testing.assert_array_equal(run(KERNEL + body, device), expected)


@pytest.mark.parametrize(("declaration", "is_apart"), [("", False), ("static int calls; ", True)])
def test_one_launch_serves_all_rows_of_a_plain_kernel(declaration, is_apart):
    text = program_of(KERNEL.replace('c "', 'c "' + declaration) + "return vmap(rise)(tile(m, [99, 1]))")
    plan = mlgraph.loads(text, "gpu").main.explain(*ARGUMENTS).to_dict()
    assert (plan["launches"] > 297, bool(plan["derivatives"])) == (is_apart, is_apart)


def test_each_row_draws_its_own_numbers(device):
    text = """graph walk(n) {
        total = 0.0
        for k in range(n) { total += random_normal([]) }
        return total / sqrt(n), random_normal([]) if n > 2 else random_normal([3])[1]
    }
    graph main(n) { return vmap(vmap(walk))(n) }"""
    graph, counts = mlgraph.loads(text, device).main, np.random.default_rng(0).integers(1, 5, (40, 25))
    draws = np.array([graph(counts), graph(counts)], float)
    assert len(np.unique(draws)) > 0.99 * draws.size
    assert abs(draws.mean()) < 4 / draws.size**0.5 and abs(draws.std() - 1) < 3 / draws.size**0.5
    assert np.abs(np.corrcoef(draws.reshape(4, -1)) - np.eye(4)).max() < 4 / counts.size**0.5


def test_an_empty_batch_checks_nothing_in_its_loop(device):
    body = "graph f(a) { while True { a += x[i + 9]; if a > 1 { break } }; return a }; return vmap(f)(x[:0])"
    assert plain(run(body, device)) == []


def test_a_check_fails_only_in_a_row_that_reaches_it(device):
    refused(
        "return vmap(lambda n: x[n] if n < 5 else 0)(array([9, 1, 4]))", "index 4", mlgraph.RunError, device
    )


@pytest.mark.parametrize(
    ("mapped", "by_hand"),
    [
        ("vmap(lambda a: softmax(relu(a @ w + 1)))(x)", "softmax(relu(x @ w + 1))"),
        ("vmap(lambda a: w @ a)(x)", "x @ w.T"),
        ("grad(sum(vmap(lambda a: tanh(a @ w))(x)), w)", "grad(sum(tanh(x @ w)), w)"),
        ("vmap(lambda a: a[argmax(a)])(x)", "x[arange(len(x)), argmax(x, 1)]"),
        ("vmap(sort)(x)", "sort(x)"),
    ],
)
def test_it_plans_what_a_batch_by_hand_does(mapped, by_hand):
    def plan(formula):
        graph = mlgraph.loads(f"graph main(x, w) {{ return {formula} }}", "cpu").main
        return graph.explain(np.ones((256, 64), "f"), np.ones((64, 64), "f")).to_dict()

    ours, theirs = plan(mapped), plan(by_hand)
    assert ours["launches"] <= theirs["launches"] and ours["arena_bytes"] <= theirs["arena_bytes"]


def test_a_small_write_under_a_mask_does_not_pass_over_the_whole():
    text = """graph fill(y, n) { k = 0; while k < n { if k % 2 { y[k] = k }; k += 1 }; return y }
    graph main(y, n) { return vmap(fill)(y, n) }"""
    optimized = mlgraph.loads(text, "cpu").main.emit("optimized", np.ones((4, 1000)), np.ones(4, int))
    assert "scatter" in optimized and '"where"} : f64[4, 1000]' not in optimized


@each_of(
    {
        "return vmap(lambda a, b: a)(x, x[1:])": "differ in size ... 3 rows ... f32[2]",
        "return vmap(lambda a, b: a)(x, i)": "cannot map over i64 ... None",
        "return vmap(sin, None)(x)": "no tensor to map over",
        "return vmap(sin, [0, 0])(x)": "in_axes has 2 items",
        "return vmap(sin, 1)(x)": "axis 1 does not exist",
        "return vmap(sin, out_axes=[0, 0])(x)": "out_axes has a list of 2",
        "return vmap(lambda a: lambda: a)(x)": "cannot stack",
        "state w = 0.0; graph f(a) { w := a }§return vmap(f)(x)": "updates the state w ... after vmap",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)
