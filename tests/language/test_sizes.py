"""Run-time sizes: how they are written, what they give, and how they are refused."""

import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.api.model import engine_of
from mlgraph.dialects import parse_module

X = np.float32([[1, -2, 3], [-4, 5, 6], [7, 8, -9], [0.5, 0, 2]])


def main_of(body, parameters="x: f32[B <= 6, 3]", device="reference", **options):
    return mlgraph.loads(f"graph main({parameters}) {{ {body} }}", device, **options).main


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-6, strict=True)


def test_one_compile_serves_every_size(device):
    model = mlgraph.loads("graph main(x: f32[B <= 4, 3]) { return x.T * 2, sum(x, 0), B, x[x > 0] }", device)
    planner = engine_of(model).planner
    with mock.patch.object(planner, "_module", wraps=planner._module) as elaborate:
        for x in (X, X[:0], X[:1], X[1:], X[::2]):
            assert_same(model.main(x), [x.T * 2, x.sum(0), np.int64(len(x)), x[x > 0]])
    assert elaborate.call_count <= 1  # none, if the cache has the plan


@pytest.mark.parametrize(
    ("text", "bounds", "size"),
    [
        ("graph main(x: f32[B <= 3, 3])", {}, "B"),
        ("const MOST = 2\ngraph main(x: f32[B <= MOST + 1, W])", {}, "B"),
        ("graph main(x: f32[B, 3])", {"B": 3}, "B"),
        ("graph main(x: f32[B <= 9, 3])", {"B": 3}, "B"),
        ("graph main(x: f32[B <= 3, 3])", {"B": 9}, "B"),
        ("graph main(x)", {"x.0": 3}, "x.0"),
    ],
)
def test_a_size_past_its_bound_is_refused(text, bounds, size):
    main = mlgraph.loads(text + " { return -x }", "reference", bounds=bounds).main
    assert_array_equal(main(X[:3]), -X[:3])
    with pytest.raises(mlgraph.InputError, match=f"'x' of main makes {size} 4, which is past its bound of 3"):
        main(X)


def test_the_quick_way_in_checks_the_bound_and_that_sizes_agree():
    main = main_of("return x + y[:, None]", "x: f32[B <= 3, 3], y: f32[B]", "cpu")
    for count in (2, 3):
        assert_array_equal(main(X[:count], X[0, :count]), X[:count] + X[0, :count, None])
    with pytest.raises(mlgraph.InputError, match="past its bound of 3"):
        main(X, np.ones(4, "f"))
    with pytest.raises(mlgraph.InputError, match="'x' makes B 2"):
        main(X[:2], X[0])


@pytest.mark.parametrize(
    ("parameters", "bounds", "words"),
    [
        ("x: f32[B <= 0]", {}, "the bound of B must be positive"),
        ("x: f32[B <= 2.5]", {}, "the bound of B must be an integer"),
        ("x: f32[B]", {"B": 0}, "the bound of B must be an integer from 1"),
        ("x: f32[B]", {"T": 4}, "no size 'T' to bound"),
        ("x: f32[B]", {"x.0": 4}, "no size 'x.0' to bound"),
        ("x", {"x.00": 4}, "no size 'x.00' to bound"),
        ("x: f32[B]", [4], "'bounds' maps sizes to their largest values"),
    ],
)
def test_a_bad_bound_is_refused(parameters, bounds, words):
    with pytest.raises(mlgraph.Error, match=words):
        main_of("return x", parameters, bounds=bounds)


@pytest.mark.parametrize(
    "body",
    [
        "return B + 1, B * B - B, B // 2, B % 3, -B, B / 2, B ** 2, B > 2, max(B, 2), x.size, len(x), x * B",
        "return zeros([2 * B + 1]), ones([B // 2, B % 3], i8), x[:B - 1], x[B // 2:], reshape(x, [3, -1])",
        "return array(x.shape), x.shape == [1, 3], B in [0, 4], cast(x, f16) * B, sum(x > 0, 0)",
        "return (B + 1) ** -1, 2.0 * 2 ** -B, full([2], 100, u8) < 100 * B, full([2], 9, i8) + B",
        "return (B > 0) + (B > 2), floor(B * 0.8), round(B / 8), x[:ceil(B / 3)], not B > 1, (B > 1) * x",
        "if B % 2 == 1 { x = pad(x, [[0, 1], [0, 0]]) }; return x, x[B // 2:], zeros([B - B // 3, B % 4])",
        "return var(x, 0), attention(x.T, x.T, x.T), avg_pool1d(pad(x.T[None], 2), 3, 2, 1)",
    ],
)
def test_a_size_is_the_number_that_it_is_in_the_static_program(body):
    bounded, static = main_of(body), main_of(body, "x: f32[B, 3]")
    for count in (4, 1, 0):
        assert_same(bounded(X[:count]), static(X[:count]))


def test_a_parameter_may_have_a_size_in_terms_of_another():
    main = main_of("return ends[1:] - ends[:-1] + x[:, 0]", "x: f32[B <= 6, 3], ends: f32[B + 1]")
    for count in (0, 4):
        assert_array_equal(main(X[:count], np.arange(count + 1) * 2), 2 + X[:count, 0])
    with pytest.raises(mlgraph.InputError, match="its axis 0 must have 5 elements, but it has 4"):
        main(X, np.ones(4))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return [x[i] for i in range(B)]", "only a 'for' statement can go through it"),
        ("return split(x, B + 1)", r"the size B \+ 1 is known only at run time, but the number of parts"),
        ("return vmap(lambda r: r[r > 0])(x)", "the rows of vmap cannot give a tensor of the size"),
        ("return zeros([ceil(B / 2)])", "it depends on the run-time size B"),
        ("return x[nonzero(x)]", "a list of tensors is not an index"),
        ("return x[7]", "out of range"),
        ("return x + ones([7, 3])", r"f32\[B, 3\] and f32\[7, 3\]"),
    ],
)
def test_what_no_size_can_do_is_a_compile_error(body, words):
    with pytest.raises(mlgraph.CompileError, match=words):
        main_of(body)(X)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return x[3]", "out of range"),
        ("return x + ones([4, 3])", "B and 4"),
        ("return max(x[2:], axis=0)", "empty"),
        ("return reshape(x, [4, -1])", "reshape"),
        ("return x / 2 ** (80 - 10 * len(x) + 9 * (4 - len(x)))", "does not fit in i64"),
        ("return 12 // (len(x) - 2)", "division by zero"),
        ("return ones([2], u8) + (len(x) - 3)", "the size B - 3 does not fit in u8"),
        ("return x[[True, False, True, True]]", "the mask"),
    ],
)
def test_what_only_some_sizes_can_do_fails_the_other_calls(body, words):
    main = main_of(body)
    assert_array_equal(main(X), main_of(body, "x")(X))
    with pytest.raises(mlgraph.RunError, match=words):
        main(X[:2])


@pytest.mark.parametrize(
    "item", ["x[:k]", "x[k:, 1]", "x[k::-2]", "x[1:k, ::2]", "x[x[:, 0] > k]", "x[:, x[0] < k]"]
)
def test_a_subscript_whose_length_the_data_gives_is_numpys(item):
    main = main_of(f"y = x; y{item[1:]} = 0; return {item}, y", "x, k: i64")
    for k in range(-5, 6):
        y = X.copy()
        exec(f"y{item[1:]} = 0", {"x": X, "y": y, "k": k})
        assert_same(main(X, k), [eval(item, {"x": X, "k": k}), y])


def test_an_axis_with_a_bound_of_one_may_be_empty(compiled_device):
    parameters = "x: f32[B <= 1, 1, T <= 8]"
    main = main_of(
        "return sum(exp(x), [0, 2]), exp(x[:, 0, :3]).T @ exp(x[:, 0, :1])", parameters, compiled_device
    )
    for x in (X[:1, None], X[:0, None]):
        assert_same(main(x), [np.exp(x).sum((0, 2)), np.exp(x[:, 0]).T @ np.exp(x[:, 0, :1])])


def test_rows_of_padding_add_nothing_to_the_gradient_of_a_running_maximum(compiled_device):
    body = "y = cummax(sin(x + cumsum(ones_like(x), 1)), 1); return [grad(sum(sin(y + cumsum(y, 1))), x)]"
    bounded, static = main_of(body, device=compiled_device), main_of(body, "x")
    for x in (np.tile(X[:3], (2, 1)), X[:2]):
        assert_allclose(bounded(x), static(x), atol=1e-5)


def test_a_graph_that_keeps_its_found_sizes_to_itself_is_compiled_once():
    text = """
    graph damp(x) { return x / (1 + sum(x[x > 0])) }
    graph positive(x) { return x[x > 0] }
    graph main(x: f32[B <= 6, 3]) { return damp(damp(damp(x))), positive(x), positive(-x) }
    """
    main = mlgraph.loads(text, "reference").main
    assert_same(main(X)[1:], [X[X > 0], -X[X < 0]])
    assert len(re.findall(r'mlg_tensor.func.*"damp', main.emit("tensor"))) == 1


def test_a_recursion_on_halves_ends_or_is_refused():
    text = """
    graph total(y) { return sum(y) if len(y) <= 1 else total(y[len(y) // 2:]) + total(y[:len(y) // 2]) }
    graph main(x: f32[N]) { return total(x) }
    """
    assert mlgraph.loads(text, "reference", bounds={"N": 3}).main(X[0]) == 2
    with pytest.raises(mlgraph.CompileError, match="a size that comes from N has too long a formula"):
        mlgraph.loads(text, "reference", bounds={"N": 1000}).main(X[0])


def test_a_small_bound_does_not_excuse_a_tensor_that_cannot_fit():
    with pytest.raises(mlgraph.DeviceError, match="of CPU memory"):
        main_of("return cumsum(sin(arange(2 ** 42) * x[0, 0]))[:2], x[x > 0]", device="cpu")(X)


def test_results_may_stay_on_the_device():
    main = main_of("return x[:, 1:] * 2, x[x > 0]", device="emulator")
    for x in (X, X[:0]):
        kept = main(x, keep_on_device=True)
        assert_same(map(np.asarray, kept), [x[:, 1:] * 2, x[x > 0]])


@pytest.mark.parametrize("stage", ["tensor", "optimized"])
def test_emitted_text_loads_as_a_model_with_the_same_bounds(stage):
    parameters = "x: f32[B <= 4, 3], z: c64[B // 2 + 1], w"
    main = main_of("return x[x > 0], z * B, w[0] + 1", parameters, "cpu", bounds={"w.0.0": 5})
    text = main.emit(stage, X, np.ones(3), [X[0]])
    again = mlgraph.from_module(parse_module(text), "reference").main
    assert_same(again(X[:2], [1j, 2], X[:, 0]), [X[:2][X[:2] > 0], np.complex64([2j, 4]), X[:, 0] + 1])
    with pytest.raises(mlgraph.InputError, match="past its bound of 4"):
        again(np.ones([5, 3]), np.ones(3), X[0])
    with pytest.raises(mlgraph.InputError, match="bounds are settled"):
        mlgraph.from_module(parse_module(text), bounds={"B": 2})


def test_stablehlo_has_the_static_program():
    text = main_of("return x - mean(x, 0)").emit("stablehlo", X)
    assert 'tensor<4x3xf32> {mlg.argument = "x"}' in text and "6x3" not in text
    with pytest.raises(mlgraph.CompileError, match=r"that of result\.1 is known only at run time"):
        main_of("return sum(x[x > 0]), x[x > 0]").emit("stablehlo", X)


def test_the_report_names_each_size_and_its_bound():
    main = main_of("return x[x > 0]", device="cpu")
    for report in (main.explain(), main.profile(X)):
        bounds = [(each["size"], each["bound"], each["line"]) for each in report.to_dict()["bounds"]]
        assert bounds == [("B", 6, None), ("?count", 18, 1)]
        assert "sizes, bytes and operations are those at the bounds: B <= 6" in str(report)
        assert "line 1: a count from the data <= 18" in str(report)
        assert "vector:" not in str(report)
    assert {each["gb_per_second"] for each in report.to_dict()["kernels"]} == {None}


@pytest.mark.parametrize(
    "body",
    [
        "return x / x",
        "return x / x > 0, argmax(x / x, 1), cast(x / x, i32), argsort(x / x)",
        "return sqrt(B - 1 - arange(B)) > 1",
        "return vmap(lambda r: r / r > 0)(x)",
        "return grad(sum(sqrt(x * x)), x), grad(sum(log(x[x > 0])), x)",
    ],
)
def test_nans_in_padding_are_not_reported(body):
    bounded, static = main_of(body + ", B", check_nan=True), main_of(body + ", B", "x: f32[B, 3]")
    with warnings.catch_warnings(action="error"):
        for x in (X[:3], X[:0]):
            assert_same(bounded(x), static(x))


def test_true_nans_are_reported_where_they_stand():
    with pytest.raises(mlgraph.RunError, match=r"divide\(0, 0\) made a NaN at \[3, 1\]"):
        main_of("return x / x", check_nan=True)(X)
    with pytest.warns(UserWarning, match=r"made a NaN at \[3, 1\]; 'greater' on line 1 then turned it"):
        main_of("return x / x > 0", check_nan=True)(X)
    with pytest.raises(mlgraph.RunError, match=r"the argument 'x' already held a NaN at \[3, 1\]"):
        main_of("return sum(x)", "x: f32[B <= 6, T <= 5]", check_nan=True)(np.where(X == 0, np.nan, X))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_only_the_bounds_ask_for_costs_nothing():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    main = main_of("y = tanh(x @ w); return y, y.T @ x", "x: f32[B <= 2 ** 26, 3], w: f32[3, 256]", "cpu")
    w = np.ones([3, 256], "f") / 9
    main.explain()  # the compiler's own memory does not count
    before = resident()
    for x in (X, X[:1], X[:0]):
        for got, wanted in zip(main(x, w), [y := np.tanh(x @ w), y.T @ x], strict=True):
            assert_allclose(got, wanted, atol=1e-5, strict=True)
    assert resident() - before < 64 << 20
