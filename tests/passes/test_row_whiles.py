"""A `while` with a flag for each row: kept, in lanes or threads, and on one core or block."""

import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.dialects import parse_module
from mlgraph.dialects import tensor as t
from mlgraph.dialects.base import replace
from mlgraph.dialects.tensor.control import yielded
from mlgraph.transforms.base import insert_like, set_yielded, take_block
from mlgraph.transforms.loops import layout


def with_flags(text, device, *arguments, **options):
    """Each `while any(go)` takes `go` itself for its condition."""
    module = parse_module(mlgraph.loads(text, device="cpu").f.emit("tensor", *arguments))
    for loop in [op for op in module.walk() if isinstance(op, t.WhileOp)]:
        body, (go, *following) = loop.block, yielded(loop.block)
        while go not in following:
            go = go.owner.inputs[0]
        number = 1 + following.index(go)
        set_yielded(body, [go, *following])
        body.erase_arg(body.args[0])
        flags = body.insert_arg(go.type, 0)
        body.args[number].replace_all_uses_with(flags)
        initial = [loop.initial[number], *loop.initial[1:]]
        replace(loop, insert_like(t.WhileOp(initial, take_block(loop)), loop))
    return mlgraph.from_module(module, device, **options).f


def check(text, device, *arguments, **options):
    """Gives what `explain` says of each loop."""
    f = with_flags(text, device, *arguments, **options)
    assert_allclose(f(*arguments), mlgraph.loads(text, device="reference").f(*arguments), rtol=1e-12)
    return [each["why"] for each in f.explain(*arguments).to_dict()["loops"]]


def spread(*shape):
    return np.random.default_rng(0).uniform(0, 9, shape) ** 2


HALVE = """go = y[..., 0] > 1
    while any(go) {
        y = where(go[..., None], 0.1 + 0.7 * y[..., ::-1], y)
        go = go & (y[..., 0] > 1)
    }"""
ALONE = f"graph f(y) {{ {HALVE}; return y }}"
NESTED = f"graph f(y) {{ for t in range(3) {{ {HALVE}; y = y * y + t }}; return y }}"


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
    (why,) = check(ALONE, compiled_device, spread(43, 7, 2))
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
    outer, inner = with_flags(NESTED, target, y).explain(y).to_dict()["loops"]
    assert "a while for each row" in outer["why"] and "for each of 20,000 rows" in inner["why"]


def test_a_batch_of_no_rows_does_nothing(compiled_device):
    assert with_flags(NESTED, compiled_device, spread(0, 2))(spread(0, 2)).shape == (0, 2)


def test_a_strip_takes_one_vector_loop_for_a_step_and_keeps_no_flags_as_bytes():
    y = spread(1024, 2)
    text = with_flags(ALONE, "cpu", y).emit("lowered", y)
    loop = text[text.index("mlg_kernel.while") :]
    step = loop[: loop.index("\n" + " " * 6 + "}")]
    assert step.count('mode = "vector"') == 1 and "buffer<i8" not in step and "buffer<bool" not in step


def test_a_failure_or_ctrl_c_stops_a_row_that_never_would(compiled_device):
    text = """graph f(i, next) {
        go = i > 0
        while any(go) { i = where(go, next[i], i); go = go & (i > 0) }
        return i
    }"""
    starts, table = np.zeros(300, int), np.array([0, 1, 3, 77])
    f = with_flags(text, compiled_device, starts, table)
    assert_array_equal(f(starts, table), starts)
    starts[5] = 1
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        f(starts, table)
    starts[-1] = 2
    with pytest.raises(mlgraph.RunError, match="77"):
        f(starts, table)
