"""The compiler's work grows as the program does. Work is counted in calls and in text, never timed."""

import re
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph


def repeated(statements):
    return lambda n: f"graph f(x: f32[210]) {{ unroll for i in range({n}) {{ {statements} }}; return x }}"


SHUFFLES = {
    "transposes": repeated("x = reshape(reshape(x, [5, 6, 7]).T, [210]) + 1"),
    "flips": repeated("x = reshape(flip(reshape(reshape(x, [6, 35]).T, [21, 10]), 1), [210])"),
    "pads": repeated(
        "x = reshape(pad(reshape(x, [21, 10]), [[1, 0], [1, 0]])[:21, :10], [6, 35]);"
        "x = reshape(pad(x, [[0, 1], [0, 1]])[1:, 1:], [210])"
    ),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_a_chain_of_changes_of_layout_compiles_to_little(name, compiled_device):
    x, text = np.arange(210, dtype=np.float32), SHUFFLES[name](7)
    f = mlgraph.loads(text, device=compiled_device).f
    assert max(line.count("floordiv") for line in f.emit("fused").splitlines()) < 200
    assert_array_equal(f(x), mlgraph.loads(text, device="reference").f(x))


def doubling(depth):
    calls = "".join(f"graph g{n + 1}(x, w) {{ return g{n}(g{n}(x, w), w) }}\n" for n in range(depth))
    body = f"return grad(sum(g{depth}(x, w)), w)"
    return f"graph g0(x, w) {{ return sin(x * w) }}\n{calls}graph f(x: f64[2], w: f64[2]) {{ {body} }}"


def test_calls_that_double_at_each_level_compile_to_little():
    sizes = [len(mlgraph.loads(doubling(depth), "cpu").f.emit("optimized")) for depth in (10, 20)]
    assert sizes[1] < 2 * sizes[0] < 1_000_000


def test_a_gradient_that_replays_its_callees_is_right(loads):
    x, w = np.array([0.5, 1]), np.array([1, 1.01])
    y, slope = x, 0 * x
    for _ in range(2**9):
        y, slope = np.sin(y * w), np.cos(y * w) * (y + w * slope)
    assert_allclose(loads(doubling(9)).f(x, w), slope, rtol=1e-10)


def visible_neighbours(source):
    """The loads in vector loops that gcc would take for one long interleaved group."""
    found = []
    for _, lane, body in re.findall(r"^( +)MLG_VECTOR\n +for \(i64 (\w+) (.*?)^\1}", source, re.M | re.S):
        groups = {}
        for place, offset in re.findall(r"= (\w+\[[^\]]*?)(?: \+ (\d+))?\]", body):
            if (stride := re.search(rf"(\d+) \* {lane}\b", place)) and int(stride[1]) > 16:
                groups.setdefault((place, int(stride[1])), set()).add(int(offset or 0))
        for (place, stride), offsets in groups.items():
            found += [place for low, high in pairwise(sorted(offsets)) if high - low < stride]
    return found


@pytest.mark.parametrize(
    ("expression", "shape", "dtype"),
    [
        ("[mean(x, [0, 2, 3]), var(x, [0, 2, 3])]", (128, 512, 2, 2), np.float32),
        ("[grad(sum(sqrt(var(x, [0, 2, 3]))), x)]", (64, 256, 1, 2), np.float64),
        ("[x[:, 0] * x[:, 1] - x[:, -1]]", (64, 4096), np.float32),
    ],
)
def test_gcc_is_not_asked_to_interleave_far_apart_loads(expression, shape, dtype):
    x, text = np.random.default_rng(0).random(shape, dtype), f"graph f(x) {{ return {expression} }}"
    f = mlgraph.loads(text, device="cpu").f
    assert not visible_neighbours(f.emit("c", x))
    assert_allclose(f(x), mlgraph.loads(text, device="reference").f(x), atol=1e-6)
