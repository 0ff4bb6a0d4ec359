"""What the CPU schedules keep out of their vector loops, at sizes that no block or vector divides."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlgraph

SHAPE = (1501, 1003)


def compiled(expression, *shapes):
    """Checks the values. Returns the size and the text of each vector loop."""
    text = f"graph f({', '.join('ab'[: len(shapes)])}) {{ return {expression} }}"
    arguments = [np.random.default_rng(n).standard_normal(x, np.float32) for n, x in enumerate(shapes)]
    f, expected = mlgraph.loads(text, device="cpu").f, mlgraph.loads(text, device="reference").f(*arguments)
    assert_allclose(f(*arguments), expected, atol=2e-5 * np.abs(expected).max())
    return vector_loops(f, arguments)


def vector_loops(f, arguments):
    pattern = r'^( +)mlg_kernel.for\S* {mode = "vector"} do \(%\w+: index<(\d+)>\) {\n(.*?)^\1}'
    loops = re.findall(pattern, f.emit("lowered", *arguments), re.MULTILINE | re.DOTALL)
    assert loops
    return [(int(size), body) for _, size, body in loops]


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("a[:, 0] @ a", SHAPE),
        ("softmax(a, axis=0)", SHAPE),
        ("sum(a * a)", SHAPE),
        ("a.T + 1", SHAPE),
        ("roll(a, 1, 1) + roll(a, -2, 1)", SHAPE),
        ("roll(a, 70001) - roll(a, -1)", (400_003,)),
        ("sum(roll(a, 1, 1) * a, axis=1)", SHAPE),
        ("tanh(concatenate([a[:, :100], a, a[:, 5:]], axis=1)) + 1", SHAPE),
        ("pad(a, [[0, 0], [3, 5]])[:, ::-2] * 2", SHAPE),
        ("grad(sum(a[:, ::2] * a[:, 1::2]), a)", (301, 1002)),
        ("conv2d(a[None, None], a[None, None, :3, :3])", SHAPE),
    ],
)
def test_long_vector_loops_neither_divide_nor_branch(expression, shape):
    loops = compiled(expression, shape)
    assert not any("floordiv" in body for _, body in loops)
    assert any("guard" not in body and "load" in body and size >= 32 for size, body in loops)
    assert not any("guard" in body for size, body in loops if size > 64)


def test_a_short_last_axis_is_written_out():
    ((size, body),) = compiled("a * b + 1", (100_003, 3), (3,))
    assert size > 1000 and body.count("store") == 3


def test_short_sums_take_their_lanes_from_a_long_axis_behind_a_short_one():
    loops = compiled("sum(exp(a * b.T), axis=2)", (500, 3, 7), (7, 3))
    assert min(size for size, body in loops if "exp" in body) >= 64


def test_a_sum_of_f64_beside_flags_reads_a_whole_vector_of_flags():
    x = np.linspace(-1, 1, 1024)
    f = mlgraph.loads("graph f(x, keep) { return sum(where(keep, exp(x), 0)) }", device="cpu").f
    assert_allclose(f(x, x > 0), np.exp(x[x > 0]).sum())
    assert "local : buffer<f64[64]>" in f.emit("lowered", x, x > 0)


def test_flags_stay_out_of_a_long_loop_over_f64():
    text = """graph g(y) { return log1p(exp(-y)) / 2 }
    graph f(x, keep, each_row) {
        y = g(g(g(g(g(x)))))
        return sum(where(keep & each_row, y, 0), axis=1), y > 0.2812
    }"""
    x = np.random.default_rng(0).normal(size=(3, 203))
    arguments = x, x > 0, np.array([[True], [False], [True]])
    f, (sums, flags) = mlgraph.loads(text, "cpu").f, mlgraph.loads(text, "reference").f(*arguments)
    assert_allclose(f(*arguments)[0], sums)
    assert 0 < flags.mean() < 1 and np.array_equal(f(*arguments)[1], flags)
    long_loops = [body for _, body in vector_loops(f, arguments) if "log1p" in body]
    assert long_loops and not any(re.search(r"load\S*\[.*\] : bool", body) for body in long_loops)
    assert "local : buffer<i64[32]>" in f.emit("lowered", *arguments)


@pytest.mark.parametrize("rows", [3, 21])
def test_a_large_transposed_operand_is_not_copied_for_a_few_rows(rows):
    loops = compiled("tanh(a @ b.T / 20) + b[:, 0]", (rows, 301), (403, 301))
    (copy,) = [size for size, body in loops if "load" in body and "tanh" not in body]
    assert copy <= 64


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_a_truth_value_as_an_index_reads_element_1_and_not_the_last(dtype):
    text = """graph f(x, is_set, table) {
        y = x
        for t in range(3) { y = table[cast(y > 10, i64)] - x }
        return table[cast(is_set, i64)], table[where(x > 0, 1, 0) + 2], table[2 * cast(x > 0, i64)], y
    }"""
    x, table = np.resize([2, 0, -3, 1, 0], 64).astype(dtype), np.arange(10, 26).astype(dtype)
    ours, right = (mlgraph.loads(text, device=each).f(x, x > 0, table) for each in ("cpu", "reference"))
    assert np.array(ours).tolist() == np.array(right).tolist()


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_so_it_does_in_a_scalar_loop_that_gcc_vectorises(dtype):
    text = """graph f(x, table) {
        total = table[0]
        for i in range(len(x)) { total += table[cast(x[i] > 0, i64)] }
        return total
    }"""
    x, table = np.resize([2, 0, -3, 1], 1024).astype(dtype), np.arange(10, 26).astype(dtype)
    assert mlgraph.loads(text, device="cpu").f(x, table[1:]) == 11 + 512 * (11 + 12)


@pytest.mark.parametrize(("axis", "schedule"), [(0, "lanes"), (1, "rows")])
def test_vectors_run_along_every_other_element_sooner_than_a_long_stride(axis, schedule):
    graph = mlgraph.loads(f"graph f(z) {{ return sum(z.real, {axis}) }}", "cpu").f
    assert f'schedule = "{schedule}"' in graph.emit("lowered", np.ones((64, 64), "c8"))


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("max_pool2d(a, 3, 2, 1)", (40, 31, 1100)),
        ("grad(sum(max_pool2d(a, 3, 2) ** 2), a)", (70, 27, 27)),
        ("avg_pool2d(a, 3, 1, 1)", (600, 7, 7)),
    ],
)
def test_windows_are_read_in_whole_vectors_without_guards(expression, shape):
    computing = [(size, body) for size, body in compiled(expression, shape) if "apply" in body]
    assert computing and all(size % 4 == 0 and "guard" not in body for size, body in computing)


@pytest.mark.parametrize(
    ("expression", "length", "schedule"),
    [
        ("exp(a[:, 1:] - a[:, :-1])", 24, "windows"),
        ("exp(a[:, 1:] - a[:, :-1])", 18, "map"),
        ("max_pool1d(a, 3, 1, 1)", 17, "map"),
        ("a[:, 1:] - a[:, :-1]", 24, "map"),
        ("a[:, 1:] % a[:, :-1]", 24, "map"),
    ],
)
def test_lanes_are_wasted_only_to_spare_costly_ends(expression, length, schedule):
    graph = mlgraph.loads(f"graph f(a) {{ return {expression} }}", "cpu").f
    assert f'schedule = "{schedule}"' in graph.emit("lowered", np.ones((2000, length), "f"))


def test_a_padding_that_loads_nothing_is_a_plain_map():
    text = "graph f() { return pad(ones([3000, 4, 9, 1]), [[0, 0]] * 3 + [[0, 1]]) }"
    padded = mlgraph.loads(text, "cpu").f()
    np.testing.assert_array_equal(padded, np.tile([1, 0], (3000, 4, 9, 1)))


def test_a_sum_does_not_join_the_kernel_that_interleaves_its_terms():
    text = "graph f(a) { y = reshape(stack([a, a * a], -1), [2000, 56]) + 1; return y, sum(y, 1) }"
    lowered = mlgraph.loads(text, "cpu").f.emit("lowered", np.ones((2000, 28), "f"))
    assert re.findall(r'schedule = "(\w+)"', lowered) == ["windows", "rows"]
