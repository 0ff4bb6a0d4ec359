"""A call either returns with its state committed, or raises KeyboardInterrupt with the state as it was."""

import itertools
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mlgraph
from mlgraph.exec.gpu.emulator import Emulator
from mlgraph.exec.interrupts import Hold, came_after_commit

# The kernel sends the signal itself, so that it falls at a known point of the call.
SIGNALLING = '''
kernel press(x: i64) -> (y: i64) {
    c """ int raise(int); for (volatile int i = 0; i < 1000; i++); if (x[0]) raise(x[0]); y[0] = 1; """
}
state n = 0
state table: f32[4096, 64]
graph late(number: i64) { n := n + 1; table[0] := cast(press(number + n * 0), f32) * n; return n }
graph looping(number: i64, count: i64) {
    for t in range(count) { table[t % 200] := t + 1; n := n + press(number * cast(t == 5, i64)) }
}
'''


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def press_soon():
    threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()


def test_ctrl_c_in_a_long_kernel_leaves_the_state_as_it_was():
    text = "state n = 0\ngraph f(x) { n := n + 1; return sum(sin(x[:, None] * x)) }"
    model, x = mlgraph.loads(text, device="cpu", threads=1), np.linspace(0, 1, 8500)
    model.f(x)
    with pytest.raises(KeyboardInterrupt):
        press_soon()
        model.f(x)
    assert model.state["n"] == 1


@pytest.mark.parametrize("then", ["sleep", "call"])
def test_ctrl_c_after_the_commit_lets_the_call_return(then, compiled_device):
    model = mlgraph.loads(SIGNALLING, device=compiled_device)
    results = [model.late(0)]
    with pytest.raises(KeyboardInterrupt):
        results.append(model.late(signal.SIGINT))
        time.sleep(30) if then == "sleep" else model.late(0)
        results.append("Ctrl-C was lost")
    assert results == [1, 2][: len(results)]
    assert model.state["n"] == model.state["table"][0, 0] == len(results)
    assert model.late(0) == len(results) + 1


@pytest.mark.parametrize("keep_on_device", [False, True])
def test_ctrl_c_ends_a_loop_of_calls_whose_own_update_is_long(keep_on_device, compiled_device):
    size = 2500 if compiled_device == "cpu" else 400
    text = f"state s: f64[{size}]\ngraph f(x) {{ s := s + minimum(sum(2 + sin(x[:, None] * x), 1), 1) }}"
    model = mlgraph.loads(text, device=compiled_device, threads=1)
    x = mlgraph.to_device(np.linspace(0, 1, size), compiled_device)
    for _ in range(3):
        model.f(x, keep_on_device=keep_on_device)
    returned = 3
    with pytest.raises(KeyboardInterrupt):
        press_soon()
        while returned < 1000:
            model.f(x, keep_on_device=keep_on_device)
            returned += 1
    assert_array_equal(model.state["s"], np.full(size, returned))


def test_a_handler_of_the_users_own_runs_once_and_its_error_says_that_the_call_counts():
    model, runs = mlgraph.loads(SIGNALLING, device="cpu"), []

    def stop(*_):
        runs.append(1)
        raise KeyboardInterrupt

    with handling(signal.SIGINT, stop), pytest.raises(KeyboardInterrupt) as caught:
        model.late(signal.SIGINT)
    assert came_after_commit(caught.value)
    assert (model.late(0), runs) == (2, [1])


@pytest.mark.parametrize("count", [150, 3_000_000], ids=["rows", "whole"])
def test_a_handler_that_uses_the_model_mid_call_sees_the_old_state_and_spoils_nothing(count):
    text = SIGNALLING.replace("1000", "1000000" if count < 1000 else "1")
    text += "graph other(x) { return sum(cumsum(x[:, None] * x, 0) @ x) }"
    model, seen = mlgraph.loads(text, device="cpu"), []

    def look(*_):
        seen.append((int(model.state["n"]), model.state["table"].any(), model.other(np.ones(300, "f4"))))

    with handling(signal.SIGUSR1, look):
        model.looping(signal.SIGUSR1, count)
    assert seen == [(0, False, 300 * 300 * 301 // 2)]
    last = np.arange(count)[-200:]
    assert_array_equal(model.state["table"][last % 200, 0], last + 1)
    assert model.state["n"] == count


def test_a_handler_computes_with_subnormals_though_kernels_flush_them():
    model, halves = mlgraph.loads(SIGNALLING.replace("1000", "1000000"), device="cpu"), []
    smallest_normal = sys.float_info.min
    with handling(signal.SIGUSR1, lambda *_: halves.append(smallest_normal / 2)):
        model.looping(signal.SIGUSR1, 150)
    assert halves == [2.0**-1023]


REPEATING = '''
kernel press(x: i64) -> (y: i64) {
    c """ int raise(int), usleep(unsigned); if (x[0]) raise(x[0]), usleep(60000); y[0] = 0; """
}
state table: f32[4096, 64]
graph f(number: i64, count: i64, ok: bool) {
    for t in range(count) { table[t % 200] := t + 1 + press(number * cast(t % (count // 3) == 5, i64)) }
    assert ok
}
graph largest(x) { return max(max(table, axis=1) * x) }
'''


@pytest.mark.parametrize("count", [210, 600], ids=["rows", "whole"])
def test_each_of_several_handlers_in_one_call_sees_the_old_state(count, compiled_device):
    model, seen = mlgraph.loads(REPEATING, device=compiled_device), []
    one = mlgraph.to_device(np.ones(4096, "f4"), compiled_device)
    model.state["table"] = np.full((4096, 64), -1, "f4")

    def look(*_):
        seen.append(float(model.largest(one, keep_on_device=True)))
        seen.append(model.state["table"].max())

    for _ in range(3):
        look()
    with handling(signal.SIGUSR1, look):
        with pytest.raises(mlgraph.RunError):
            model.f(signal.SIGUSR1, count, False)
        model.f(signal.SIGUSR1, count, True)
    assert len(seen) > 12 and set(seen) == {-1}
    last = np.arange(count)[-200:]
    assert_array_equal(model.state["table"][last % 200, 0], last + 1)


def signal_after_each_launch(monkeypatch, numbers):
    """As if the host had waited in the launch. Returns at once while the list is empty."""
    enqueue = Emulator._enqueue

    def signalling(self, *actions):
        enqueue(self, *actions)
        if numbers and len(actions) > 1:
            self.synchronize()
            signal.raise_signal(numbers.pop())

    monkeypatch.setattr(Emulator, "_enqueue", signalling)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_any_signal_that_stops_a_call_on_a_gpu_undoes_its_rows(number, monkeypatch):
    text = "state table: f32[4096, 64]\ngraph f(i: i64) { table[i] := i; return table[i + 1] }"
    model, numbers = mlgraph.loads(text, device="emulator"), []
    signal_after_each_launch(monkeypatch, numbers)
    model.f(0)
    numbers.append(number)
    with handling(number, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        model.f(3)
    assert not model.state["table"].any()


def test_ctrl_c_in_the_launch_of_the_quickest_call_lets_it_return(monkeypatch):
    text = "state s: f32[3]\ngraph f() { s := s + cumsum(s, 0) * 0 + 1; return sum(s) }"
    model, numbers, returned = mlgraph.loads(text, device="emulator"), [], 0
    signal_after_each_launch(monkeypatch, numbers)
    with pytest.raises(KeyboardInterrupt):
        while returned < 9:
            numbers += [signal.SIGINT] * (returned == 4)
            model.f(keep_on_device=True)
            returned += 1
    assert model.state["s"][0] == returned == 5


def test_on_a_gpu_a_handler_cannot_repeat_the_call_that_it_interrupted():
    model = mlgraph.loads(SIGNALLING, device="emulator")
    refused = pytest.raises(mlgraph.InputError, match="signal's handler")
    with handling(signal.SIGUSR1, lambda *_: model.looping(0, 1)), refused:
        model.looping(signal.SIGUSR1, 20)
    assert not model.state["table"].any()


def test_a_hold_gives_the_handler_back_wherever_ctrl_c_falls():
    def watch(_, event, __):
        if event in ("call", "c_return") and next(countdown) == 0:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for moment in range(200):
            countdown = itertools.count(moment, -1)
            with pytest.raises(KeyboardInterrupt):
                sys.setprofile(watch)
                while True:
                    with Hold().start():
                        pass
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
