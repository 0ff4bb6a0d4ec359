"""Gradients through loops that cannot keep a whole tape."""

from math import comb

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.exec.reference.interpreter import ReferenceExecutable

STEP = "y += 0.01 * sin(y * x + t)"
LOOPS = {
    "known": f"for t in range(101) {{ {STEP} }}",
    "counted": f"for t in range(n) {{ {STEP} }}",
    "while": f"t = 0; while t < n {{ {STEP}; t += 1 }}",
    "break": f"for t in range(10 ** 12) {{ if t == n {{ break }}; {STEP} }}",
    "short": f"for t in range(200) {{ if t == n {{ break }}; {STEP} }}",
}
X = np.array([0.5, 1.5])


def graph_of(loop, device, result="grad(sum(y), x)", **options):
    return mlgraph.loads(f"graph main(x, n) {{ y = x; {loop}; return {result} }}", device, **options).main


def slope(x, count):
    y, change = x, np.ones_like(x)
    for t in range(count):
        y, change = y + 0.01 * np.sin(y * x + t), change + 0.01 * np.cos(y * x + t) * (change * x + y)
    return change


@pytest.mark.parametrize("loop", LOOPS)
def test_any_tape_gives_the_same_bits(loop):
    roomy, *tight = (graph_of(LOOPS[loop], "reference", tape_bytes=size) for size in (10**6, 900, 0))
    for count in (101,) if loop == "known" else (0, 1, 14, 57):
        assert_allclose(expected := roomy(X, np.int64(count)), slope(X, count), rtol=1e-12)
        for graph in tight:
            assert_array_equal(graph(X, np.int64(count)), expected)


@pytest.mark.parametrize(("loop", "count"), [("known", 101), ("while", 3000)])
def test_compiled_replays_keep_the_bits(loop, count, compiled_device):
    roomy, tight = (
        graph_of(LOOPS[loop], compiled_device, tape_bytes=n)(X, np.int64(count)) for n in (10**6, 900)
    )
    assert_allclose(roomy, slope(X, count), rtol=1e-9)
    assert_array_equal(tight, roomy)


@pytest.mark.parametrize("loop", ["known", "while"])
def test_a_replayed_gradient_has_derivatives(loop):
    result = "diagonal(hessian(sum(y), x)), grad(sum(grad(sum(y), x)), x)"
    count = 101 if loop == "known" else 20
    expected = (slope(X + 1e-5, count) - slope(X - 1e-5, count)) / 2e-5
    assert_allclose(
        graph_of(LOOPS[loop], "reference", result, tape_bytes=900)(X, np.int64(count)), [expected] * 2, 1e-6
    )


def test_the_work_follows_the_binomial_schedule(monkeypatch):
    """With 8 checkpoints and a tape of one, 120 iterations need at most three replays each."""
    sines = []
    evaluate = ReferenceExecutable.evaluate

    def counting(self, op, *rest):
        sines.extend([op] * (getattr(op, "fn", None) is not None and op.fn.data == "sin"))
        return evaluate(self, op, *rest)

    monkeypatch.setattr(ReferenceExecutable, "evaluate", counting)
    graph = graph_of(LOOPS["while"], "reference", tape_bytes=0)
    for count, replays in ((8, 1), (comb(7 + 3, 3), 3)):
        sines.clear()
        graph(X, np.int64(count))
        assert 2 * count <= len(sines) <= (2 + replays) * count


@pytest.mark.parametrize(
    ("loop", "said"),
    [
        ("for t in range(100) { y = sin(y) }", "saves 800 kB for 100 iterations"),
        ("for t in range(2000) { y = sin(y) }", "replays 50 iterations at a time from 40 checkpoints"),
        ("for t in range(10 ** 6) { y = sin(y) }", "from up to 62 checkpoints"),
        ("while y[0] > n { y = sin(y) }", "from up to 62 checkpoints"),
        ("graph f(a) { b = a; while b > n { b = sin(b) }; return grad(b, a) }; "
        "y *= stop_gradient(vmap(f)(y))", "up to"),
        ("graph f(a) { while a > n { a = sin(a) }; return a }; "
         "c = custom_gradient(f, lambda a, b, db: db * grad(f(a), a)); y = vmap(c)(y)", "each of 1,000 rows"),
        ("z = zeros([10 ** 6]); for t in range(n) { y = sin(y); z[t] = 1 }; "
        "y += z[n]", "up to 62 checkpoints"),
    ],
)  # fmt: skip
def test_the_tape_keeps_to_its_budget(loop, said):
    plan = graph_of(loop, "cpu", tape_bytes=10**6).explain(np.ones(1000), np.int64(0)).to_dict()
    assert said in plan["derivatives"][0]["what"]
    working = 20 * 8000 + 4 * 10**6 * ("z" in loop)  # vectors like y, and z itself
    assert plan["arena_bytes"] < 10**6 + working


@pytest.mark.parametrize("size", [-1, 1.5, "1MB"])
def test_the_budget_is_a_whole_number(size):
    with pytest.raises(mlgraph.InputError, match="tape_bytes"):
        mlgraph.loads("", tape_bytes=size)
