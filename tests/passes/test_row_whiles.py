"""A `while` under `vmap`, with a flag for each row: kept, in lanes or threads, and on one core or block."""

import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.transforms.loops import layout

HALVE = "graph halve(y) { while y[0] > 1 { y = 0.1 + 0.7 * y[::-1] }; return y }\n"
ALONE = HALVE + "graph f(y) { return vmap(halve)(y) }"
ON_TWO_AXES = HALVE + "graph f(y) { return vmap(vmap(halve))(y) }"
NESTED = HALVE + "graph f(y) { for t in range(3) { y = vmap(halve)(y * y + t) }; return y }"


def check(text, device, *arguments, **options):
    """Gives what `explain` says of each loop."""
    f = mlgraph.loads(text, device=device, **options).f
    assert_allclose(f(*arguments), mlgraph.loads(text, device="reference").f(*arguments), rtol=1e-12)
    return [each["why"] for each in f.explain(*arguments).to_dict()["loops"]]


def spread(*shape):
    return np.random.default_rng(0).uniform(0, 9, shape) ** 2


@pytest.fixture
def short_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "LONGEST_CHUNK", 50)
    monkeypatch.setenv("MLGRAPH_CACHE_DIR", str(tmp_path))


def test_a_kept_loop_runs_until_its_last_flag_is_false(compiled_device):
    y = np.ones((301, 2))
    y[-1] = 50
    check(ALONE, compiled_device, y, disable="mlg-sink-loops")


@pytest.mark.usefixtures("short_chunks")
def test_each_row_stops_on_its_own_in_any_chunk(compiled_device):
    (why,) = check(ON_TWO_AXES, compiled_device, spread(43, 7, 2))
    assert "for each of 301 rows, in chunks" in why


def test_a_block_runs_a_wide_row_until_it_stops():
    (why,) = check(ALONE, "emulator", spread(5, 200))
    assert "one block for each of 5 rows" in why


def test_a_loop_around_a_few_rows_is_sunk_whole(compiled_device):
    (why,) = check(NESTED, compiled_device, spread(5, 2))
    assert "rows" not in why and why.startswith("on one")


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_loop_around_many_rows_is_kept(target):
    y = spread(20_000, 2)
    outer, inner = mlgraph.loads(NESTED, device=target).f.explain(y).to_dict()["loops"]
    assert "a while for each row" in outer["why"] and "for each of 20,000 rows" in inner["why"]


def test_a_batch_of_no_rows_does_nothing(compiled_device):
    assert mlgraph.loads(NESTED, device=compiled_device).f(spread(0, 2)).shape == (0, 2)


def test_a_strip_takes_one_vector_loop_for_a_step_and_keeps_no_flags_as_bytes():
    y = spread(1024, 2)
    text = mlgraph.loads(ALONE, device="cpu").f.emit("lowered", y)
    loop = text[text.index("mlg_kernel.while") :]
    step = loop[: loop.index("\n" + " " * 6 + "}")]
    assert step.count('mode = "vector"') == 1 and "buffer<i8" not in step and "buffer<bool" not in step


def test_a_failure_or_ctrl_c_stops_a_row_that_never_would(compiled_device):
    text = """graph follow(i, next) { while i > 0 { i = next[i] }; return i }
    graph f(starts, next) { return vmap(follow, in_axes=(0, None))(starts, next) }"""
    starts, table = np.zeros(300, int), np.array([0, 1, 3, 77])
    f = mlgraph.loads(text, device=compiled_device).f
    assert_array_equal(f(starts, table), starts)
    starts[5] = 1
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        f(starts, table)
    starts[-1] = 2
    with pytest.raises(mlgraph.RunError, match="77"):
        f(starts, table)
