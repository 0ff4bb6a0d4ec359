import warnings

import numpy as np
import pytest
from commands import mlgraph as command
from numpy.testing import assert_array_equal

import mlgraph

X = np.float32([4, 0, -1])


def failure(body, x=X, before=""):
    model = mlgraph.loads(f"graph main(x) {{\n{body}\n}}\n{before}", check_nan=True)
    with pytest.raises(mlgraph.RunError) as caught:
        model.main(x)
    return caught.value


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("y = x + 0\nz = log(y)\nreturn sum(z * 2)", 3, "log(-1) made a NaN at [2]"),
        ("a = sqrt(x)\nb = log(x)\nreturn b + a", 2, "sqrt(-1)"),
        ("a = where(x > 0, sqrt(x), 0)\nb = a / x\nreturn b", 3, "divide(0, 0) made a NaN at [1]"),
        ("unused = sqrt(x)\nreturn log(x)", 3, "log(-1)"),
        ("a = sqrt(x)\nb = x / x\nreturn (a + b)[:2]", 3, "divide(0, 0)"),
        ("a = sqrt(x)\nb = x / x\nreturn concatenate([a, b])[array([0, 4])]", 3, "divide(0, 0)"),
        ("a = sqrt(x)\nb = x / x\nreturn (stack([a, b]) @ ones([3, 2]))[1]", 3, "divide(0, 0)"),
        ("a = sqrt(x)\nb = x / x\nreturn sum(stack([a, b]), axis=1)[1]", 3, "divide(0, 0)"),
        ("a = sqrt(x)\nb = x / x\nreturn cumsum(a + b)[1]", 3, "divide(0, 0)"),
        ("a = sqrt(x)\na[array([0, 0])] += (x / x)[:2]\nreturn pad(a, 1)[:2]", 3, "divide(0, 0)"),
        ("return softmax(x - inf)", 2, "subtract(-inf, -inf)"),
        ("return (1 / x) @ x", 2, "a matrix product made a NaN"),
        ("y = sqrt(sum(x[1] * x[1]))\nreturn grad(y, x)", 2, "in the gradient"),
    ],
)
def test_the_culprit(body, line, message):
    error = failure(body)
    assert error.place.line == line
    assert message in error.message
    assert ("gradient" in error.message) == ("grad(" in body)


@pytest.mark.parametrize(
    "body",
    [
        "return where(x > 0, log(x), 0)",
        "return grad(sum(where(x > 0, sqrt(x), 0)), x)",
        "y = log(x)\nreturn where(isnan(y), 0, y), where(isfinite(y), y, 0)",
        "return logsumexp(x - inf), softmax(where(x > 0, x, -inf)), 1 / x",
        "return grad(sum(x ** 0 + abs(x) + x ** 2.0), x)",
    ],
)
def test_a_nan_that_is_dropped_is_no_fault(body):
    text = f"graph main(x) {{\n{body}\n}}"
    with warnings.catch_warnings(action="error"):
        checked = mlgraph.loads(text, check_nan=True).main(X)
    np.testing.assert_equal(checked, mlgraph.loads(text, "reference").main(X))
    assert all(type(each) is np.ndarray for each in (checked if isinstance(checked, tuple) else [checked]))


def hidden_slopes(body, x=X[:2]):
    """The lines that two calls warn of."""
    model = mlgraph.loads(f"graph main(x) {{\n{body}\n}}", check_nan=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            model.main(x)
    assert all("the slope here is inf, and a zero gradient hid it" in str(each.message) for each in caught)
    return sorted(int(str(each.message).split(":")[1]) for each in caught)


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        ("y = log(x)\nz = exp(y)", [2]),
        ("a = sqrt(x) ** 2\nb = exp(log(x))\nz = a + b", [2, 3]),
        ("z = where(x < 1, sqrt(x) * sqrt(x), 0)", [2]),
        ("z = x\nfor i in range(3) {\nz = sqrt(z) ** 2 }", [4]),
        ("z = sqrt(x) @ (x[:, None] * x)", [2]),
        ("a = where(x > 0, sqrt(x), 0)\nz = a + exp(log(x))", [3]),
    ],
)
def test_a_slope_that_a_zero_gradient_hid_gets_one_warning(body, lines):
    assert hidden_slopes(f"{body}\nreturn x - 0.1 * grad(sum(z), x)") == lines


@pytest.mark.parametrize(
    "formula",
    [
        "where(x > 0, exp(log(x)), 0)", "exp(log(where(x > 0, x, 0)))", "exp(log(maximum(x - 1, 0)))",
        "sqrt(x)[0]", "sqrt(x)[array([0, 0])]", "max(sqrt(x))", "maximum(sqrt(x), 1)", "sqrt(x) * (x > 0)",
        "(ones([3, 2]) @ (sqrt(x) * ones([2, 1])))[:, 0]", "std(0 * x)",
        "sqrt(x[0]) if x[0] > 0 else sqrt(x[1])", "pad(sqrt(x), 1, constant_values=7)[:2]",
    ],
)  # fmt: skip
def test_a_slope_that_a_selection_leaves_out_gets_none(formula):
    assert hidden_slopes(f"return grad(sum({formula}), x)") == []


def test_calls_and_iterations():
    graphs = "graph outer(v) { return inner(v) }\ngraph inner(v) { return log(v) }"
    body = "for i in range(4) {\nj = 0\nwhile j < 3 {\nx += 0 * outer(3.5 - 3 * i - j)\nj += 1 } }\nreturn x"
    error = failure(body, before=graphs)
    assert "in iteration 1 of the loop on line 4, in iteration 1 of the loop on line 2" in error.message
    assert [(name, place.line) for name, place in error.calls] == [("inner", 9), ("outer", 5)]
    assert "    graph inner(v) { return log(v) }\n" in str(error)


def test_an_iteration_of_a_gradient_has_the_forward_number():
    graphs = "graph norm(v) { return sqrt(v * v) }"
    error = failure(
        "y = 0.0\nfor i in range(10) { y += norm(x[0] - i - 1) }\nreturn grad(y, x)", before=graphs
    )
    assert "in the gradient, in iteration 3 of the loop on line 3" in error.message
    assert [name for name, _ in error.calls] == ["norm"]
    assert "divide(0.5, 0) made inf" in error.hint


def test_the_source_of_an_infinity_is_named():
    error = failure("e = exp(x * 100)\nreturn e / sum(e)")
    assert (error.place.line, error.message) == (3, "divide(inf, inf) made a NaN at [0]")
    assert "<string>:2:" in error.hint
    assert "exp(400) made inf" in error.hint


def test_a_nan_that_was_given():
    x = np.float32([1, np.nan, -1])
    assert failure("return x + 1", x).message == "the argument 'x' already held a NaN at [1]"
    assert "log(-1)" in failure("return log(x)", x).message


def test_a_nan_that_becomes_an_integer_is_mentioned():
    with pytest.warns(UserWarning, match=r"<string>:1:\d+: sqrt\(-1\) made a NaN.*'cast'"):
        mlgraph.loads("graph main(x) { return cast(sqrt(x), i32) }", check_nan=True).main(X)
    error = failure('y = sum(sqrt(x))\nassert y > 0, "positive"')
    assert error.message == "positive"
    assert "sqrt(-1)" in error.hint


def test_the_state_is_left_as_it_was():
    model = mlgraph.loads("state w = ones([3])\ngraph main(x) { w := w * sqrt(x) }", check_nan=True)
    with pytest.raises(mlgraph.RunError, match="it reaches the state 'w'"):
        model.main(X)
    assert_array_equal(model.state["w"], [1, 1, 1])


def test_the_command_line_names_the_step(tmp_path):
    (tmp_path / "p.mlg").write_text("state w = 2.5\ngraph main() { w := w - 1; return sqrt(w) }")
    status, _, err = command(f"run {tmp_path / 'p.mlg'} --steps 5 --check-nan")
    assert status == 1
    assert "error: sqrt(-0.5) made a NaN (at step 3 of 5)" in err
