"""Ranks on one host divide its cores, compile once between them, and leave the talking to rank 0."""

import os
import signal
import warnings

import numpy as np
import pytest

import mlgraph
from mlgraph.api import compiler
from mlgraph.api.model import engine_of
from mlgraph.api.planner import Planner
from mlgraph.exec.cpu.toolchain import Build


def threads(comm, cores, quota):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: set(cores[comm.rank]))
        patch.setattr("mlgraph.exec.host.cpu_limits", lambda: quota)
        patch.delenv("OMP_NUM_THREADS", raising=False)
        return engine_of(mlgraph.loads("", "reference", comm=comm.Dup())).settings.threads


@pytest.mark.parametrize(
    ("cores", "quota", "expected"),
    [
        ([range(12)] * 3, [], [4, 4, 4]),
        ([range(2)] * 3, [], [1, 1, 1]),
        ([range(4), range(4, 6)], [], [4, 2]),
        ([range(8), range(8), range(8, 16)], [], [4, 4, 8]),
        ([range(64)] * 2, [6], [3, 3]),
    ],
)
def test_ranks_divide_the_cores_that_they_share(on_ranks, cores, quota, expected):
    assert on_ranks(len(cores), threads, cores, quota) == expected


def compilations(comm, text):
    counts = {"plans": 0, "libraries": 0}

    def counting(name, function):
        def counted(*args):
            counts[name] += 1
            return function(*args)

        return counted

    model = mlgraph.loads(text, "cpu", comm=comm)
    model.warm()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "to_plan", counting("plans", compiler.to_plan))
        patch.setattr(Build, "_start_compiler", counting("libraries", Build._start_compiler))
        model.f(np.ones(3))
    return counts


def test_ranks_compile_a_graph_and_its_starting_values_once(on_ranks):
    unique = int.from_bytes(os.urandom(3))
    text = f"""state w = {unique} * random_normal([3])
        graph warm() {{ return all_sum(1) }}
        graph f(x) {{ return all_sum(x * w + {unique}) }}"""
    results = on_ranks(4, compilations, text)
    assert [sum(each[name] for each in results) for name in ("plans", "libraries")] == [2, 2]


def read_while_compiling(comm):
    model, seen = mlgraph.loads("state w = random_normal([3])", "cpu", comm=comm), []

    def plan(*args, plan=Planner.plan):
        patch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return plan(*args)

    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(model.state["w"].tolist()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "plan", plan)
        own = model.state["w"].tolist()
    signal.signal(signal.SIGUSR1, previous)
    return seen == [own]


def test_a_handler_does_not_wait_for_the_compilation_that_it_has_paused(on_ranks):
    assert all(on_ranks(2, read_while_compiling))


def warnings_given(comm):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mlgraph.loads("graph f(x) { on gpu { y = x + 1 }; return y }", "cpu", comm=comm).f(np.ones(2))
    return len(caught)


def test_only_rank_0_warns(on_ranks):
    assert on_ranks(3, warnings_given) == [1, 0, 0]
