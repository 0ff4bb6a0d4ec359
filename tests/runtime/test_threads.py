"""Threads, forks, interrupts and memory."""

import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import mlgraph

PARALLEL = """
graph f(x, a) {
    y = tanh(x @ x.T / 30)
    return sum(y), sum(y, 0), softmax(y), a @ x, cumsum(x, 0), grad(sum(x[arange(999) % 7] ** 2), x)
}"""
X = np.random.default_rng(0).standard_normal((2000, 300)).astype(np.float32)


def test_the_thread_count_changes_no_bit():
    a = scipy.sparse.random_array((500, 2000), density=0.05, dtype=np.float32, rng=0)
    first, *others = (mlgraph.loads(PARALLEL, device="cpu", threads=n).f(X, a) for n in (1, 2, 3, 8))
    for results in others:
        assert [each.tobytes() for each in results] == [each.tobytes() for each in first]


def test_calls_from_many_threads_take_turns(loads):
    model = loads("state n = 0\ngraph f(x) { n := n + 1; return sum(x * x) + n * 0, n }")

    def call(number):
        total, count = model.f(np.full(50_000 + number % 2, number % 5, np.float32))
        assert total == (50_000 + number % 2) * (number % 5) ** 2
        return int(count)

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(call, range(100))) == list(range(1, 101))


def test_models_in_many_threads_share_the_pool():
    def work(number):
        model = mlgraph.loads("graph f(x) { return exp(x) }", device="cpu", threads=2 + number)
        return {model.f(X).tobytes() for _ in range(20)}

    with ThreadPoolExecutor(4) as pool:
        assert len(set().union(*pool.map(work, range(4)))) == 1


def test_a_child_forked_after_or_during_a_threaded_call_runs():
    script = """
import os, threading, time, mlgraph, numpy as np
text = "graph f(x, n: i64) { for i in range(n) { x = tanh(x) }; return sum(x) }"
model = mlgraph.loads(text, device="cpu", threads=3)
x = np.ones(1 << 18, np.float32)
right = model.f(x, 3)
busy = threading.Thread(target=lambda: [model.f(x, 300) for _ in range(20)])
busy.start()
for _ in range(5):
    if (child := os.fork()) == 0:
        os._exit(int(model.f(x, 3) != right))
    assert os.waitpid(child, 0)[1] == 0
busy.join()"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("loop", ["while n > 0", "for i in range(n)"])
def test_ctrl_c_stops_a_loop_and_leaves_the_state(loads, loop):
    model = loads(f"state s: f32[64]\ngraph f(n: i64) {{ s := s + 1; {loop} {{ s := sin(s) + 1 }} }}")
    model.f(0)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.f(2**60)
    assert_array_equal(model.state["s"], np.ones(64))
    model.f(0)
    assert_array_equal(model.state["s"], np.full(64, 2))


def test_a_step_allocates_only_its_results():
    model = mlgraph.loads("graph f(x) { return sum(tanh(x @ x.T) @ x, 0) }", device="cpu")
    model.f(X)
    tracemalloc.start()
    for _ in range(5):
        model.f(X)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1000
    assert peak < 300 * 4 + 2000


def test_a_plan_too_large_for_memory_is_refused_with_its_lines():
    model = mlgraph.loads("graph f(x) {\n big = tanh(x @ x.T)\n return big @ x }", device="cpu")
    with pytest.raises(mlgraph.DeviceError, match=r"(?s)needs 4.0 TB.*a temporary at <string>:2"):
        model.f(np.ones((1_000_000, 2), np.float32))


def test_a_tensor_of_more_than_two_billion_elements():
    model = mlgraph.loads(
        "graph f(i: i64) { x = cast(arange(2 ** 31 + 64) & 7, u8); x[i] = 9; return x[-3:], max(x) }",
        device="cpu",
    )
    last, largest = model.f(2**31 + 62)
    assert_array_equal(last, [5, 9, 7])
    assert largest == 9
