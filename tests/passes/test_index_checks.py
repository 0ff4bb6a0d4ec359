"""Which index checks are proved away, which leave their loops, and that a call still fails as it should."""

import numpy as np
import pytest

import mlgraph

X = np.arange(12, dtype=np.float32)


def program(loop, result="s"):
    return f"graph main(x: f32[N], k: i64, m: i64) {{ s = x[0]; {loop}; return {result} }}"


def optimized(text):
    return mlgraph.loads(text, device="cpu").main.emit("optimized", X, 0, 0)


PROVED = [
    "for i in range(1, N) { s += x[i] * x[i - 1] }",
    "for i in range(N - 1, -1, -1) { s += x[i] * x[N - 1 - i] }",
    "for i in range(1, N - 1, 3) { s += x[i + 1] * x[-i] }",
    "for i in range(N) { s += x[(i + 1) % N] * x[(i + k) % N] * x[i // 2] }",
    "for i in range(N) { s += x[clip(i + k, 0, N - 1)] * x[minimum(i + 1, N - 1)] * x[abs(i - 5)] }",
    "for i in range(N - 2) { s += sum(x[i:i + 3]) + sum(x[i + arange(3)]) }",
    "for i in range(N) { s += x[argmax(x * s)] + x[argmin(x * s)] + x[sum(x[1:] > s)] }",
    "for i in range(minimum(k, N)) { s += x[i] }",
    "for i in range(N) { for j in range(i) { s += x[j] * x[i - j - 1] * x[N - i + j] } }",
    "for i in range(N) { for j in range(i + 1, N) { s += x[j] * x[j - i] } }",
    "for i in range(N) { for j in range(i, N, 2) { s += x[j] } }",
    "for i in range(N) { for j in range(N - 1, i, -1) { s += x[j] * x[j - 1] } }",
    "for i in range(N) { for j in range(N - i) { s += x[i + j] } }",
    "for i in range(N) { for j in range(maximum(i - 2, 0), minimum(i + 3, N)) { s += x[j] } }",
    "for w in range(1, N) { for i in range(N - w) { for j in range(i, i + w) { s += x[j + 1] } } }",
]


@pytest.mark.parametrize("loop", PROVED)
def test_natural_indices_are_not_checked(loop):
    assert "check_index" not in optimized(program(loop))


def test_a_gradient_adds_no_check():
    assert "check_index" not in optimized(program("; ".join(PROVED[:7]), "grad(s, x)"))


def test_proved_indices_read_the_right_elements():
    text = program("; ".join(PROVED))
    ours, right = (mlgraph.loads(text, device=each).main(X, 5, 0) for each in ("cpu", "reference"))
    assert ours == right


@pytest.mark.parametrize(
    "loop",
    [
        "for i in range(N) { for j in range(i + 1, N) { s += x[j + 1] } }",
        "for i in range(N) { for j in range(N - i + 1) { s += x[i + j] } }",
        "for i in range(N) { for j in range(i, N + 1, 5) { s += x[j] } }",
        "for i in range(N) { for j in range(N, i, -2) { s += x[j] } }",
        "for i in range(N) { s += x[sum(x >= 0)] }",
        "for i in range(N) { s += x[i + 1] }",
    ],
)
def test_an_index_one_too_far_is_caught(loop):
    with pytest.raises(mlgraph.RunError, match="index 12 is out of range"):
        mlgraph.loads(program(loop), device="cpu").main(X, 0, 0)


def test_checks_that_a_loop_would_repeat_are_made_before_it():
    loop = "for i in range(N) { for j in range(3) { assert m > 0; s += x[k + 1] * x[cast(x[m], i64)] } }"
    before, _, inside = optimized(program(loop)).partition("mlg_tensor.for")
    assert (before.count("check_index"), before.count("mlg_tensor.assert")) == (3, 1)
    assert "check_index" not in inside


@pytest.mark.parametrize(
    "loop", ["for i in range(m) { s += x[k] }", "for i in range(N) { if i < m { s += x[k] } }"]
)
def test_a_check_that_is_never_reached_fails_no_call(loop, loads):
    assert loads(program(loop)).main(X, 99, 0) == 0


def test_a_check_does_not_overtake_another(loads):
    with pytest.raises(mlgraph.RunError, match="index 77 "):
        loads(program("for i in range(N) { s += x[i + m] * x[k] }")).main(X, 99, 77)
