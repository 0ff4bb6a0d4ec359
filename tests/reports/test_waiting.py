import signal
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
from commands import Terminal

import mlgraph
from mlgraph.api.model import engine_of

# A pass that lasts until the test has seen what it waits for.
SLOW = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
import mlgraph
from xdsl.passes import ModulePass
class Slow(ModulePass):
    name = "slow"
    def apply(self, context, module):
        signal.sigwait([signal.SIGUSR1])
model = mlgraph.loads("graph train(x) { return x + 1 }", "cpu", passes={"fused": [Slow()]})
print("result", model.train(1))
"""


def test_a_long_compilation_shows_its_progress():
    with Terminal([sys.executable, "-c", SLOW], NO_COLOR="1") as terminal:
        assert "compiling train: stage 3 of 5, fused" in terminal.read_until("fused")
        terminal.process.send_signal(signal.SIGUSR1)
        assert terminal.read_until().endswith("result 2\n")


@pytest.mark.parametrize(
    ("argument", "remedy"),
    [
        (lambda n: n / 10, "give it a type: 'rate: f32'"),
        (lambda n: [n, 1], "give it a type: 'rate: i64[2]'"),
        (lambda n: np.ones(n), 'bounds={"rate.0": 8}'),
    ],
)
def test_one_warning_names_the_argument_that_keeps_changing(argument, remedy):
    step = mlgraph.loads("graph step(x, rate) { return x * sum(array(rate)) }", "reference").step
    with pytest.warns(UserWarning) as caught:
        for n in range(20):
            step(np.ones(2, "f4"), argument(n))
    (warning,) = caught
    assert "step has been compiled 6 times, because its argument 'rate' keeps changing" in str(
        warning.message
    )
    assert remedy in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    ("parameters", "arguments", "bounds"),
    [
        ("x: f32[B, T], y: f32[B + 1]", lambda n: [np.ones([n, 3]), np.ones(n + 1)], {"B": 64}),
        ("x: f32[B, T], y: f32[T]", lambda n: [np.ones([n, 70 - n]), np.ones(70 - n)], {"B": 64, "T": 64}),
        ("x, y", lambda n: [np.ones([2, n]), np.ones(n)], {"x.1": 64, "y.0": 64}),
        ("x, y", lambda n: [np.ones(2), [np.ones(n)]], {"y.0.0": 64}),
    ],
)
def test_the_bounds_in_the_warning_leave_one_compile(parameters, arguments, bounds):
    text, sizes = f"graph step({parameters}) {{ return sum(x) + sum(y[0]) }}", range(30, 50)
    step = mlgraph.loads(text, "reference").step
    with pytest.warns(UserWarning, match="bounds=") as caught:
        expected = [step(*arguments(n)) for n in sizes]
    pasted = eval(f"dict({str(caught[0].message).partition('load it with ')[2]})")
    assert pasted == {"bounds": bounds}
    model = mlgraph.loads(text, "reference", **pasted)
    planner = engine_of(model).planner
    with mock.patch.object(planner, "interpretable", wraps=planner.interpretable) as compile_:
        assert [model.step(*arguments(n)) for n in sizes] == expected
    assert compile_.call_count == 1


def test_the_remedy_works():
    step = mlgraph.loads("graph step(x, rate: f32) { return x * rate }", "reference").step
    with warnings.catch_warnings(action="error"):
        assert [step(np.ones(1 + n % 3), n)[0] for n in range(20)] == list(range(20))
