"""Numbers that stay numbers at run time, `default f64`, and the warning about lost precision."""

import math
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from commands import mlgraph as driver
from numpy.testing import assert_allclose
from snippets import each_of, plain, refused, run

import mlgraph

HELPERS = """
graph twice(t) { return 2 * t }
graph rates(mask) { return where(mask, 0.1, 0.2) }
graph scaled(a, b) { return a * b }
"""

# Each binds `t` to a float that is made of numbers alone, given x = [1, 2, 3] and i = 1.
NUMBERS = {
    "t = 0.0; for k in range(1000) { t += 0.001 }": 1,
    "t = 0; while t < 0.9995 { t += 0.001 }": 1,
    "t = 0; for k in range(4) { t = k * 0.1 }": 0.3,
    "t = 0; for k in range(i, 3) { t = (2 * k + 1) / 3 }": 5 / 3,
    "t = 0; for k in range(2) { t = sin(k) + exp(-k * 0.1) }": math.sin(1) + math.exp(-0.1),
    "t = 0; for k in range(3) { t += (k > 0) * 0.1 + twice(k) / 7 }": 0.2 + 6 / 7,
    "n = 0; for k in range(3) { n += k }; t = n / 7": 3 / 7,
    "t = 0.1 if i > 0 else 0.2": 0.1,
    "t = 0.3; if i > 0 { t = t / 3 }": 0.1,
    "t = twice(where(i > 0, 1e-3, 1))": 2e-3,
    "t = [0.3, 0.1][i]": 0.1,
    "t = [[0.3, 0.2], [0.1, 0.7]][i]": [0.1, 0.7],
    "t = take([0.3, 0.1], [1, 0])": [0.1, 0.3],
    "t = stack([0.1 if i else 0, 0.2])": [0.1, 0.2],
    "t = stack([0.1, 0.2]).T": [0.1, 0.2],
    "t = roll(flip(stack([0.1, 0.2, 0.3])), i)": [0.1, 0.3, 0.2],
    "t = mean(rates(x > 1)) + std(stack([0.1, 0.3]))": 0.4 / 3 + 0.1,
    "t = 1 - 3 * where(x > 1, 0.1, 0.2)": [0.4, 0.7, 0.7],
    "t = sum(rates(x > 1)) + rates(x > 1)[i]": 0.5,
    "t = twice(rates(x > 1)) if i else 0": [0.4, 0.2, 0.2],
    "t = 0; for k in range(3) { t += rates(x > k) }": [0.5, 0.4, 0.3],
    "t = stop_gradient(+(0.1 if i else 0))[None]": [0.1],
    "t = clip(softplus(0.1 if i else 0), 0, 1)": math.log1p(math.exp(0.1)),
    "s = 0.1 if i else 0; t = grad(s * s * s, s)": 0.03,
}


def test_a_number_takes_the_type_that_it_meets(device):
    graphs = [
        f"graph case{n}(x, i) {{ {body}; assert t.dtype == f32; "
        "return t, t * array(1, f32), t * array(1, f64) }\n"
        for n, body in enumerate(NUMBERS)
    ]
    calls = ", ".join(f"case{n}(x, i)" for n in range(len(NUMBERS)))
    with warnings.catch_warnings(action="error"):
        results = run(f"{HELPERS}{''.join(graphs)}§return {calls}", device)
    for (body, expected), (alone, single, double) in zip(NUMBERS.items(), results, strict=True):
        assert [each.dtype.name for each in (alone, single, double)] == ["float32", "float32", "float64"], (
            body
        )
        assert_allclose([alone, single], [expected] * 2, rtol=1e-6, err_msg=body)
        assert_allclose(double, expected, rtol=1e-13, err_msg=body)


def test_a_number_beside_a_tensor_keeps_its_digits():
    body = (
        "y = array(1, f64); return stack([y, 0.1]), y * where(i > 0, 1e-50, 1.0), cast(0.1 if i else 0, f64)"
    )
    assert plain(run(body)) == [[1, 0.1], 1e-50, 0.1]


@pytest.mark.parametrize("step", ["[[1, 1], [1e-9, 1]][i][0]", "min(stack([1e-9, t]))"])
def test_a_step_from_a_few_numbers_keeps_a_clock_exact(step):
    assert run(f"t, n = 1.0, 0; while t < 1 + 4.5e-9 and n < 9 {{ t += {step}; n += 1 }}; return n") == 5


def test_integers_keep_their_types():
    cases = {
        "small + k": "int64", "small + [1, 2][i]": "int64", "stack([small, 1])": "int64",
        "small + where(x > 1, 1, 2)": "int64", "small + where(i > 0, 1, 2)": "int8",
        "small + (k > 0)": "int8", "small * (k * 0.5)": "float32", "i * 0.1": "float32",
    }  # fmt: skip
    results = run(f"small = array(1, i8); k = 0; for k in range(2) {{ }}; return {', '.join(cases)}")
    assert dict(zip(cases, (each.dtype.name for each in results))) == cases


def test_gradients_by_a_number(device):
    body = """t, r, wide = 0.5 if i else 0, rates(x > 1), cast(x, f64)
        return grad(sum(t * x), t), grad(sum(r * x), r), grad(sum(r * wide), r), grad(sum(r * t * x), t)"""
    results = run(f"{HELPERS}§{body}", device)
    assert {each.dtype.name for each in results} == {"float32"}
    assert plain(results) == [6, [1, 2, 3], [1, 2, 3], pytest.approx(0.7)]


@pytest.mark.parametrize(
    "body",
    [
        "return where(x > 0, 0.1, 0.2) * x",
        "return exp(1 - 3 * rates(x > 0)), rates(x > 0) > 0.15, cast(10 * rates(x > 0), i32)",
        "return scaled(rates(x > 0), x) + sum(rates(x > 1)) + rates(x > 2)[5]",
        "return [0.1, 0.2][cast(x, i64)] * x",
        "r = 0; for k in range(9) { r += where(x > k, 0.1 * k, 0) }; return r",
        "t = 0.0; for k in range(9) { t += 0.1; x = x * sin(t) + k / 3 }; return x",
        "r = rates(x > 0) if x[0] > 0 else 0; return grad(sum(r * x), r)",
    ],
)
def test_an_f32_program_has_no_f64_for_each_element(body):
    model = mlgraph.loads(f"{HELPERS}graph main(x: f32[4000]) {{ {body} }}", "cpu")
    text = model.main.emit("optimized")
    assert "[4000]" in text
    assert not re.search(r"f64\[\d\d", text)
    loops = re.findall(r"MLG_VECTOR\n( +)for (.*?)\n\1}", model.main.emit("c").partition("_task(")[2], re.S)
    assert loops
    assert "sum(" in body or not any("f64" in loop for _, loop in loops)  # a long sum accumulates in f64


DEFAULTS = {
    "0.1": 0.1, "zeros([1]) + 0.1": [0.1], "ones([]) / 3": 1 / 3, "eye(1)[0] / 3": [1 / 3],
    "array([0.1])": [0.1], "full([1], 0.1)": [0.1], "one_hot(i, 2) / 3": [0, 1 / 3],
    "linspace(0, 0.1, 2)": [0, 0.1], "arange(0, 0.2, 0.1)": [0, 0.1], "i / 3": 1 / 3,
    "i * 0.1": 0.1, "log(3 * i)": math.log(3),
    "mean(array([0, 0, 1]))": 1 / 3, "var(array([0, 0, 1]))": 2 / 9, "softmax([0, 0, 0])[0]": 1 / 3,
    "where(x > 2, 0.1, 0)": [0, 0, 0.1], "[0.1] @ [1]": 0.1, "TABLE": [0, 0.1], "clock": 0.1,
    "sparse([[0, 0]], [0.1], [1, 1]).values": [0.1],
}  # fmt: skip


def test_default_f64(device):
    declarations = "const TABLE = linspace(0, 0.1, 2)\ndefault f64\nstate clock = 0.1"
    draws = "random_uniform([1]), random_normal([1]), x * 0.1, zeros([1], f32), (0.5).dtype"
    *results, uniform, normal, single, asked, name = run(
        f"{declarations}§return {', '.join(DEFAULTS)}, {draws}", device
    )
    for (formula, expected), result in zip(DEFAULTS.items(), results, strict=True):
        assert result.dtype == np.float64, formula
        assert_allclose(result, expected, rtol=1e-14, err_msg=formula)
    assert [each.dtype.itemsize for each in (uniform, normal, single, asked)] == [8, 8, 4, 4]
    assert name == "f64"


@pytest.mark.parametrize(("ours", "theirs"), [("f32", "f64"), ("f64", "f32")])
def test_each_file_has_its_own_default(tmp_path, ours, theirs):
    (tmp_path / "part.mlg").write_text(
        f"default {theirs}\nstate w = 0.1\ngraph f(a=ones([])) {{ return a, zeros([]) }}"
    )
    text = (
        f'default {ours}\nimport "part.mlg" as part\ngraph main() {{ return part.f() + [part.w, zeros([])] }}'
    )
    (tmp_path / "main.mlg").write_text(text)
    results = mlgraph.load(tmp_path / "main.mlg", "reference").main()
    assert [f"f{8 * each.dtype.itemsize}" for each in results] == [theirs, theirs, theirs, ours]


def test_default_is_an_ordinary_name():
    assert (
        run("graph f(default=1) { default += 1; return default }§default = f(default=2); return default") == 3
    )


@each_of(
    {
        "default i64  #!§return x": "not a float type ... default f64",
        "default f64\ndefault f32  #!§return x": "already declared on line 1",
        "default f64": "top of the file",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)


def warnings_of(snippet):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(f"{HELPERS}state wide = ones([3], f64)\n{snippet if '§' in snippet else '§' + snippet}")
    return [str(each.message) for each in caught]


@each_of(
    {
        "return wide * linspace(0, 1, 3), wide + x / 3": "widened",
        "return wide * array([0.1])": "widened",
        "return wide * (i / 3)": "widened",
        "return scaled(random_normal([3])[::-1], wide)": "widened",
        "wide := twice(x)": "widened",
        "y = x; for k in range(2) { wide := y; y = y / 3 }": "widened",
        "const GRID = linspace(0, 1, 3)§return wide * GRID": "widened",
        "state grid: f64[3] = linspace(0, 1, 3)§return grid * exp(x)": "widened",
        "y = zeros([3]); y[0] = wide[0]; return y": "stored",
        "y = zeros([3]); y[[0, 0]] += wide[:2]; return y": "stored",
    }
)
def test_lost_precision_gets_one_warning(snippet, expected):
    (message,) = warnings_of(snippet)
    assert re.fullmatch(rf".*:\d+:\d+: .*{expected}.*'default f64'.*cast\(.*", message)


@pytest.mark.parametrize(
    "snippet",
    [
        "return wide * x, scaled(x[::-1], wide)",
        "return wide + zeros([3]), eye(3) @ wide, wide * array([0.5])",
        "return wide * tril(-ones([3, 3])), wide * clip(abs(x), 0, 2)",
        "y = pad(x, 1); y[0] = max(x); return wide * stop_gradient(y[:3])",
        "return wide * cast(x / 3, f64), wide * cast(wide, f32)",
        "y = zeros([3]); y[0] = cast(wide[0], f32); y[1] = 0.1 if i else 0; return y",
        "state w = random_normal([3])§w := w * wide; w[0] := wide[0]",
        "default f64§return wide * (x / 3)",
    ],
)
def test_data_exact_numbers_and_casts_get_no_warning(snippet):
    assert warnings_of(snippet) == []


def test_the_warning_reaches_a_warm_start_and_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.mlg").write_text("graph main(x: f64[3]) {\n    return x * linspace(0, 1, 3)\n}")
    for _ in range(2):
        with pytest.warns(UserWarning, match="p.mlg:2:14: a computed f32"):
            mlgraph.load("p.mlg", "cpu").main(np.ones(3))
    status, _, err = driver("check p.mlg --device reference")
    assert (status, err.count("p.mlg:2:14: warning: a computed f32")) == (0, 1)


def test_arange_with_a_float_step_has_numpys_length():
    bounds = [
        (0, 1, 0.2),
        (0, 0.1, 0.01),
        (0, 3, 0.3),
        (0, 1, 1 / 60),
        (1, 0, -0.1),
        (0.5, 0, 1),
        (0, 0.7, 0.1),
    ]
    results = run(f"return {', '.join(f'arange{each}' for each in bounds)}")
    assert [len(each) for each in results] == [len(np.arange(*each)) for each in bounds]


def test_random_integers_fill_wide_ranges(device):
    ranges = [
        ("i8", -100, 100), ("i32", -2 * 10**9, 2 * 10**9), ("i64", -(2**63), 2**63 - 1),
        ("i64", -(2**62), 2**63 - 1),
    ]  # fmt: skip
    calls = [f"array({low}, {dtype}), array({high}, {dtype})" for dtype, low, high in ranges]
    calls += ["array(-100, i8), 200", "-2 ** 63, 2 ** 63", "-2 ** 62, 2 ** 63"]
    bounds = [each[1:] for each in ranges] + [(-100, 200), (-(2**63), 2**63), (-(2**62), 2**63)]
    results = run(f"return {', '.join(f'random_int({each}, [4000])' for each in calls)}", device)
    for (low, high), draws in zip(bounds, plain(results), strict=True):
        quarters = np.bincount([4 * (each - low) // (high - low) for each in draws])
        assert len(quarters) == 4 and abs(quarters - 1000).max() < 120, (low, high)
        assert 0.45 < np.mean([each % 2 for each in draws]) < 0.55


def test_seeded_integers_are_the_same_for_either_kind_of_bound():
    for bounds in ("-5, 1000", "array(-5, i32), 1000 * i"):
        assert plain(run(f"return random_int({bounds}, [3])", seed=7)) == [24, 770, 254]
