"""A fault on one rank is an error on all, which names that rank and changes no state. Nothing hangs."""

import itertools
import signal
import sys
import time
from unittest.mock import call, patch

import numpy as np
import pytest
from ranks.jobs import finish, start

import mlgraph

# The kernel sends the signal itself, so that it falls at a known point of the call.
PROGRAM = '''
kernel press(x: i64) -> (y: i64) { c """ int raise(int); if (x[0]) raise(x[0]); y[0] = 0; """ }
state n = 0
state table: f32[4096, 64]

graph checked(when: i64) {
    n := n + 1
    table[rank()] := 1
    assert when != 0, "too early"
    total = all_sum(ones([300_000]))
    assert when != 1, "in between"
    total = all_max(total)
    assert when != 2, "too late"
    return total[0]
}
graph unshared(i: i64) { n := n + arange(4)[i] }
graph summed(x) { n := n + 1; return all_sum(x) }
graph largest(x) { n := n + 1; return all_max(x) }
graph repeated(count: i64, number: i64) {
    for t in range(count) {
        table[t % 200] := all_mean(table[t % 200] + 1)
        n := n + 1 + press(number * cast(t == 5, i64))
    }
}
graph endless(fails: bool) {
    assert not fails, "at once"
    while n >= 0 { n := (n + 1) % 1000 }
}
graph branching(joins: bool) {
    if joins { n := all_sum(n + 1) }
}
'''


def attempt(model, action):
    """What an action raises, if it leaves the states alone and the ranks in step."""
    before = model.state["n"], model.state["table"].sum()
    with pytest.raises(BaseException) as raised:
        action()
    assert (model.state["n"], model.state["table"].sum()) == before
    assert model.summed(1) == model.summed(2) / 2 > 1
    return raised.type, str(raised.value)


def outcomes(comm, device, graph, usual, odd):
    """Rank 1 is the odd one."""
    model = mlgraph.loads(PROGRAM, device, comm=comm)
    return attempt(model, lambda: getattr(model, graph)(*(odd if comm.rank == 1 else usual)))


def require_same_error(results, kind, *words):
    assert len(set(results)) == 1
    assert results[0][0] is kind
    for each in words:
        assert each in results[0][1]


@pytest.mark.parametrize(
    ("count", "when", "words"), [(2, 0, "too early"), (3, 1, "in between"), (4, 2, "too late")]
)
def test_a_failed_check_raises_on_all(on_ranks, device, count, when, words):
    results = on_ranks(count, outcomes, device, "checked", [9], [when])
    require_same_error(results, mlgraph.RunError, f"{words} (on rank 1)", f"assert when != {when}")


def test_so_it_does_in_a_graph_without_collectives(on_ranks, device):
    results = on_ranks(3, outcomes, device, "unshared", [1], [7])
    require_same_error(results, mlgraph.RunError, "7", "(on rank 1)")


def test_a_failure_calls_the_others_out_of_a_long_loop(on_ranks, device):
    results = on_ranks(3, outcomes, device, "endless", [False], [True])
    require_same_error(results, mlgraph.RunError, "at once (on rank 1)")


def test_a_bad_argument_raises_on_all(on_ranks, device):
    results = on_ranks(3, outcomes, device, "checked", [9], [np.ones(2)])
    require_same_error(results, mlgraph.InputError, "'when'", "(on rank 1)")


def test_a_call_that_one_rank_cannot_compile_raises_on_all(on_ranks, device):
    results = on_ranks(3, outcomes, device, "summed", [1], ["one"])
    require_same_error(results, mlgraph.CompileError, "all_sum takes tensors", "(on rank 1)")


@pytest.mark.parametrize(
    "odd", [np.ones((2, 4), "f4"), np.ones((3, 2), "f4"), np.ones((2, 3), "i4"), np.ones((0, 3), "f4")]
)
def test_tensors_that_do_not_fit_are_an_error(on_ranks, device, odd):
    results = on_ranks(3, outcomes, device, "summed", [np.ones((2, 3), "f4")], [odd])
    require_same_error(results, mlgraph.RunError, "disagree while calling summed", "all_sum of", "rank 1")


@pytest.mark.parametrize(
    ("graph", "usual", "odd"), [("branching", [True], [False]), ("repeated", [3, 0], [4, 0])]
)
def test_ranks_that_go_different_ways_get_an_error(on_ranks, device, graph, usual, odd):
    results = on_ranks(3, outcomes, device, graph, usual, odd)
    require_same_error(results, mlgraph.RunError, "rank 1 has reached", "reached the end", "reached all_sum")


def different_calls(comm, device, is_other_model):
    model, other = (mlgraph.loads(PROGRAM, device, comm=comm) for _ in range(2))
    odd = other.summed if is_other_model else model.largest
    return attempt(model, lambda: (odd if comm.rank == 1 else model.summed)(1))


@pytest.mark.parametrize(
    ("is_other_model", "words"), [(False, "calling largest"), (True, "calling summed of model")]
)
def test_different_graphs_are_an_error(on_ranks, device, is_other_model, words):
    results = on_ranks(3, different_calls, device, is_other_model)
    require_same_error(
        results, mlgraph.RunError, f"rank 1 is {words}", "rank 0 and rank 2 are calling summed"
    )


def test_ctrl_c_on_one_rank_raises_on_all(on_ranks, device):
    results = on_ranks(3, outcomes, device, "repeated", [10**9, 0], [10**9, int(signal.SIGINT)])
    require_same_error(results, KeyboardInterrupt, "interrupted on rank 1")


def press_at(moment):
    """Send Ctrl-C at a place where Python looks for signals: a function's start, or a return from C."""
    moments = itertools.count()

    def watch(_, event, __):
        if event in ("call", "c_return") and next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)


def interrupted_everywhere(comm, device, moments):
    model, counts = mlgraph.loads(PROGRAM, device, comm=comm), []
    model.summed(1)
    for moment in moments:
        with pytest.raises(KeyboardInterrupt), patch("mlgraph.exec.ranks.mpi.LATEST_INTERRUPT", 0):
            try:
                if comm.rank == 1:
                    press_at(moment)
                while True:
                    model.summed(1)
            finally:
                model.state.save("stopped.safetensors")
        counts.append(int(model.state["n"]))
    return counts


def test_wherever_ctrl_c_falls_the_ranks_stop_after_the_same_step(on_ranks, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moments = range(60) if device == "cpu" else range(0, 900, 17)
    first, second = on_ranks(2, interrupted_everywhere, device, moments)
    assert first == second and first[-1] > 1


def interrupted_late(comm):
    """Rank 0's Ctrl-C comes only after it has heard of rank 1's."""

    def sleep(seconds, sleep=time.sleep):
        signal.raise_signal(signal.SIGINT) if seconds == 99 else sleep(seconds)

    model = mlgraph.loads(PROGRAM, "cpu", comm=comm)
    with (
        patch("mlgraph.exec.ranks.mpi.LATEST_INTERRUPT", 99),
        patch("time.sleep", side_effect=sleep) as slept,
    ):
        outcome = attempt(model, lambda: model.repeated(10**9, int(signal.SIGINT) * comm.rank))
    return outcome, call(99) in slept.mock_calls


def test_a_ctrl_c_that_reaches_one_rank_late_is_not_raised_twice(on_ranks):
    outcome = KeyboardInterrupt, "interrupted on rank 1"
    assert on_ranks(2, interrupted_late) == [(outcome, True), (outcome, False)]


class Unreadable:
    def __array__(self, *_, **__):
        raise ZeroDivisionError("no data")


def foreign_fault(comm):
    model = mlgraph.loads(PROGRAM, "cpu", comm=comm)
    return attempt(model, lambda: model.summed(Unreadable() if comm.rank == 1 else 1))


def test_a_rank_keeps_an_exception_of_its_own(on_ranks):
    others, own = on_ranks(2, foreign_fault)
    assert own == (ZeroDivisionError, "no data")
    assert others == (mlgraph.RunError, "ZeroDivisionError: no data (on rank 1)")


def handler_that_calls(comm):
    model = mlgraph.loads(PROGRAM, "cpu", comm=comm)
    previous = signal.signal(signal.SIGUSR1, lambda *_: model.summed(1))
    try:
        return attempt(model, lambda: model.repeated(10**9, int(signal.SIGUSR1) * (comm.rank == 1)))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_handler_cannot_start_a_call_inside_another(on_ranks):
    require_same_error(on_ranks(2, handler_that_calls), mlgraph.InputError, "set a flag", "(on rank 1)")


IN_FLIGHT = '''
kernel nag(x: i64) -> (y: i64) {
    c """ int raise(int), usleep(unsigned); if (x[0]) usleep(1000), raise(x[0]); y[0] = 1; """
}
state w: f32[4096, 64]
graph main(number: i64, rounds: i64) {
    for round in range(rounds) {
        w := w + 1
        total, naps = all_sum(w), 0
        for t in range(200) { naps += nag(number + 0 * naps) }
        w := w + total * naps
    }
}'''


def handler_that_reads(comm):
    """Rank 0 comes only once rank 1's handler has begun, so `w` is still to be sent then."""
    model, seen = mlgraph.loads(IN_FLIGHT, "cpu", comm=comm), []
    model.main(0, 0)

    def handler(*_):
        if not seen:
            comm.send("reading", 0)
            seen.append(model.state["w"].max())
            comm.send("read", 0)

    previous = signal.signal(signal.SIGUSR1, handler)
    if comm.rank == 0:
        comm.recv()
        time.sleep(0.05)
        seen.append(any(comm.iprobe() for _ in range(9)))
    model.main(int(signal.SIGUSR1) * comm.rank, 1)
    signal.signal(signal.SIGUSR1, previous)
    if comm.rank == 0:
        comm.recv()
    return seen, set(model.state["w"].flat)


def test_a_state_is_not_rewound_for_a_handler_while_mpi_may_read_it(on_ranks):
    assert on_ranks(2, handler_that_reads) == [([False], {401}), ([0], {401})]


def loading(comm, odd):
    options = {"text": "graph f() { return 1 }", "device": "cpu"} | (odd if comm.rank == 1 else {})
    with pytest.raises(mlgraph.Error) as raised:
        mlgraph.loads(comm=comm, **options)
    return raised.type, str(raised.value)


@pytest.mark.parametrize(
    ("odd", "kind", "words"),
    [
        ({"seed": 3}, mlgraph.InputError, "different seeds: 0 on rank 0, and 3 on rank 1"),
        (
            {"device": "reference"},
            mlgraph.InputError,
            "different devices: cpu on rank 0, and reference on rank 1",
        ),
        ({"text": "graph f() { return 2 }"}, mlgraph.InputError, "different programs"),
        ({"text": "graph f( {"}, mlgraph.CompileError, "(on rank 1)"),
        ({"threads": 0}, mlgraph.InputError, "(on rank 1)"),
    ],
)
def test_a_load_that_differs_or_fails_raises_on_all(on_ranks, odd, kind, words):
    require_same_error(on_ranks(2, loading, odd), kind, words)


def test_comm_must_be_a_communicator():
    with pytest.raises(mlgraph.InputError, match=r"MPI\.COMM_WORLD"):
        mlgraph.loads("", comm=4)


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="no option 'com'; did you mean 'comm'"):
        mlgraph.loads("", com=None)


def interrupted_while_joining(comm):
    from mlgraph.exec.ranks.neighbours import Neighbours

    def split(*args, split=Neighbours.__init__):
        if comm.rank == 1:
            signal.raise_signal(signal.SIGINT)
        split(*args)

    fresh = comm.Dup()
    with patch.object(Neighbours, "__init__", split):
        if comm.rank == 1:
            with pytest.raises(KeyboardInterrupt):
                mlgraph.loads(PROGRAM, "reference", comm=fresh)
        return mlgraph.loads(PROGRAM, "reference", comm=fresh).summed(1)


def test_ctrl_c_waits_until_a_rank_has_joined_the_others(on_ranks):
    assert on_ranks(2, interrupted_while_joining) == [2, 2]


def gathered_in_opposite_orders(comm):
    from mlgraph.exec.ranks.messages import complete_all, gathered

    found = {}

    def exchange(name, own):
        found[name] = yield from gathered(own, name * comm.rank)

    exchanges = [exchange(name, comm.Dup()) for name in "ab"]
    complete_all(reversed(exchanges) if comm.rank else exchanges)
    return found


def test_ranks_may_hear_of_their_groups_in_any_order(on_ranks):
    assert on_ranks(2, gathered_in_opposite_orders) == [{"a": ["", "a"], "b": ["", "b"]}] * 2


# Ranks 0 and 1 leave. Each of the others shares a group with both, and learns of it there.
LEAVING = """
import signal
import mlgraph
from mpi4py import MPI
from mlgraph.exec.ranks import messages

world = MPI.COMM_WORLD
comms = [world.Split(MPI.UNDEFINED if world.rank == absent else 0) for absent in (3, 2)]
models = [mlgraph.loads("graph f() { return all_sum(1) }", "reference", comm=x) for x in comms if x]
assert all(each.f() == 3 for each in models)
if world.rank == 0:
    messages.wait_until = lambda x, wait=messages.wait_until: signal.raise_signal(signal.SIGINT) or wait(x)
    raise OSError("the disk is gone")
for _ in range(2 * (world.rank > 1)):
    try:
        models[0].f()
    except mlgraph.RunError as error:
        print(error.message + "\\n", end="", flush=True)
MPI.Finalize()
"""


def test_ranks_that_raise_or_finalise_early_are_an_error_on_the_others_despite_ctrl_c():
    job = finish(start(4, "-c", LEAVING))
    assert job.returncode
    assert job.stdout.count("rank 0 has ended, after OSError: the disk is gone") == 4
    assert "KeyboardInterrupt" not in job.stderr


QUITTING = """
import sys
import mlgraph
from mpi4py import MPI
model = mlgraph.loads("graph f() {{}}", "reference", comm=MPI.COMM_WORLD)
{} if MPI.COMM_WORLD.rank else {}
"""


def test_mpi4pys_runner_still_aborts_ranks_that_wait_elsewhere():
    script = QUITTING.format("sys.exit(3)", "MPI.COMM_WORLD.Barrier()")
    assert finish(start(2, "-m", "mpi4py", "-c", script)).returncode == 3


DAEMON = """
import threading
import mlgraph
from mpi4py import MPI
model = mlgraph.loads("graph f() { return all_sum(1) }", "cpu", comm=MPI.COMM_WORLD)
has_begun = threading.Event()
def train():
    while model.f():
        has_begun.set()
threading.Thread(target=train, daemon=True).start()
has_begun.wait()
"""


def test_a_daemon_thread_leaves_its_call_before_mpi_ends():
    assert finish(start(2, "-c", DAEMON)).returncode == 0


def saving_after_an_exception(comm, path):
    model = mlgraph.loads("graph f() {}", "reference", comm=comm)
    try:
        try:
            if comm.rank == 1:
                raise ValueError("a bad batch")
            model.f()
        finally:
            model.state.save(path)
    except Exception as error:
        return str(error)


def test_a_rank_that_saves_on_its_way_out_says_why(on_ranks, tmp_path):
    others, own = on_ranks(2, saving_after_an_exception, tmp_path / "last.safetensors")
    assert "rank 1 is saving the state, after ValueError: a bad batch" in others
    assert own == "a bad batch"


def misspelling(comm):
    with pytest.raises(mlgraph.CompileError) as caught:
        mlgraph.loads("graph f() { return nope }", "reference", comm=comm).f()
    return caught.value.message


def test_an_error_of_all_the_ranks_names_none(on_ranks):
    assert on_ranks(3, misspelling) == ["'nope' is not defined"] * 3
