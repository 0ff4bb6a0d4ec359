"""Collectives in a GPU's runtime, on real ranks: on the emulator, and through stand-ins for CuPy and NCCL."""

import inspect
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import jobs

import mlgraph
from mlgraph.api.model import engine_of
from mlgraph.api.source import Request
from mlgraph.core.collectives import ALL_GATHER, ALL_SUM, KINDS, LIBRARY, collective_of
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.core.plan import Kernel, Launch, LibraryCall
from mlgraph.core.signature import Dense
from mlgraph.exec.gpu import emulator, hardware, nccl, schedule
from mlgraph.exec.gpu.emulator import Emulator
from mlgraph.exec.gpu.interface import GraphNode, Span
from mlgraph.exec.storage.cache import Cache

needs_cupy = pytest.mark.skipif(not find_spec("cupy"), reason="the stand-in is built on CuPy")
on_both = pytest.mark.parametrize("name", ["emulator", pytest.param("gpu", marks=needs_cupy)])

PROGRAM = """
state total: f32[4] = 0
graph step(x: f32[4], i: i32) {
    total := total + all_sum(x * x[i])
    return total
}
graph every(x: f32[4], n: i64) {
    gathered = all_gather(x)
    return all_sum(n), all_max(x), all_gather(cast(x, i16)), grad(sum(gathered * gathered), x)
}
graph count(x: f32[4]) {
    total := total + x
    return total
}
graph rounds(x: f32[4]) {
    for k in range(40) { x = all_sum(x) % 7 + k }
    return x
}
"""
X = np.float32([1, 2, 3, 4])


class Rig:
    """One rank's view of a test: what it may patch, the meetings so far, and the stand-in machine."""

    def __init__(self, comm, name, patch):
        from mlgraph.exec.ranks.mpi import MpiGroup

        def meet(group, site, *rest, meet=MpiGroup.meet):
            self.meetings.append(site)
            return meet(group, site, *rest)

        self.comm, self.name, self.patch, self.meetings = comm, name, patch, []
        patch.setattr(MpiGroup, "meet", meet)
        if name != "emulator":
            self._stand_in()

    def _stand_in(self):
        from gpu import fake_cupy, fake_nccl

        patch, self.machine = self.patch, fake_cupy.install(self.patch)
        self.cuda = sys.modules["cupy"].cuda
        self.nccl = fake_nccl.fake_nccl(self.machine, sys.modules["cupy"], self.comm, self.meetings.__len__)
        patch.setitem(sys.modules, "cupy.cuda.nccl", self.nccl)
        patch.setattr(nccl, "_communicators", cache(nccl._communicators.__wrapped__))
        patch.setattr(fake_cupy, "CARDS", fake_cupy.CARDS[:1] * 2)  # so that one compilation serves both
        patch.setattr(hardware.CupyGpu, "flush", hardware.CupyGpu.synchronize)  # its streams need a push

    def load(self, text=PROGRAM, **options):
        return mlgraph.loads(text, options.pop("device", self.name), comm=self.comm, **options)

    def logged(self, kind):
        return [detail for each, detail in self.machine.log if each == kind]


def with_rig(comm, function, name, *args):
    with pytest.MonkeyPatch.context() as patch:
        return function(Rig(comm, name, patch), *args)


@pytest.fixture
def on_two(on_ranks):
    return lambda function, name="gpu", *args: on_ranks(2, with_rig, function, name, *args)


@contextmanager
def fails_and_changes_nothing(model, kind, message, state="total"):
    before = model.state[state].copy()
    with pytest.raises(kind, match=message):
        yield
    assert_array_equal(model.state[state], before)


def assert_steps(model, count, x=X):
    """Two ranks pass the same, and `x[0]` is 1."""
    start = model.state["total"].copy()
    for done in range(1, 1 + count):
        assert_array_equal(model.step(x, 0), start + 2 * done * X)


# Launching.


def every_kind(rig):
    model, x = rig.load(), X * (1 - 2 * rig.comm.rank)
    for _ in range(4):  # plainly, captured, and then replayed
        rig.meetings.clear()
        total, largest, gathered, gradient = model.every(x, 2**40 + rig.comm.rank)
        assert total == 2**41 + 1
        assert_array_equal(largest, X)
        assert_array_equal(gathered, [X, -X])
        assert_array_equal(gradient, 4 * x)
    return len(rig.meetings)


@on_both
def test_every_kind_is_replayed_after_one_meeting(on_two, name):
    assert on_two(every_kind, name) == [1, 1]


def streams(rig):
    model = rig.load()
    (mine := rig.cuda.Stream()).use()
    model.every(X, 1)
    kinds = "allReduce", "allGather", "reduceScatter"
    assert [set(rig.logged(each)) for each in kinds] == [{mine.ptr}] * 3
    rig.machine.log.clear()
    for _ in range(3):
        model.every(X, 1)
    assert len(rig.logged("capture")) == 1 and rig.logged("graph") == [mine.ptr] * 3
    (shared,) = {stream for each in kinds for stream in rig.logged(each)}
    assert len(rig.logged("reduceScatter")) == 1 and shared not in [mine.ptr, *rig.logged("launch")]


@needs_cupy
def test_nccl_goes_on_the_callers_stream_and_has_its_own_in_a_graph(on_two):
    on_two(streams)


def moving_addresses(rig):
    model, arrays = rig.load(), [mlgraph.to_device(X, "gpu") for _ in range(2)]
    assert_steps(model, 3, arrays[0])
    assert_steps(model, 4, arrays[rig.comm.rank])  # rank 1 needs a new graph, and so rank 0 does
    rig.meetings.clear()
    assert_steps(model, 1, arrays[rig.comm.rank])
    assert len(rig.meetings) == 1 and len(rig.logged("allReduce")) == 4
    for turn in range(6):  # the stand-in refuses graphs from different captures
        assert_steps(model, 1, arrays[turn % 2 * rig.comm.rank])


@needs_cupy
def test_ranks_replay_only_what_they_captured_together(on_two):
    on_two(moving_addresses)


def broken_capture(rig):
    def break_captures():
        for capture in rig.machine.captures:
            capture.is_broken = True

    model = rig.load()
    if rig.comm.rank == 1:
        rig.machine.on_launch = break_captures
    assert_steps(model, 3)
    rig.machine.on_launch = lambda: None
    assert_steps(model, 1)
    rig.machine.log.clear()
    assert_steps(model, 1)
    assert not rig.logged("allReduce")


@needs_cupy
def test_a_capture_that_breaks_on_one_rank_is_dropped_by_all_and_tried_again(on_two):
    on_two(broken_capture)


def cut_differently(rig):
    if rig.comm.rank == 1:  # as if its batch size had given the loop more launches
        rig.patch.setattr(schedule, "LONGEST_UNROLLED", 0)
        rig.patch.setattr(schedule, "LOOP_BATCH", 12)
        rig.patch.setattr(emulator, "LONGEST_QUEUE", 4)  # so its queue runs at other moments too
    model, expected = rig.load(), X
    for k in range(40):
        expected = 2 * expected % 7 + k
    for _ in range(3):
        rig.meetings.clear()
        assert_array_equal(model.rounds(X), expected)
    return len(rig.meetings)


@on_both
def test_ranks_may_cut_the_same_collectives_into_different_batches(on_two, name):
    assert min(on_two(cut_differently, name)) > 40


def timing(rig):
    engine = engine_of(model := rig.load())
    for _ in range(2):
        model.rounds(X)
    executable = engine.runner.executable(Request("rounds", (("x", Dense("f32", (4,))),)))
    timings = engine.group.together("timing", lambda: executable.timed({"x": X}))
    launches = [(executable.plan.kernels[x.kernel], *rest) for x, *rest in timings if isinstance(x, Launch)]
    return [(seconds > 0, runs) for kernel, seconds, runs in launches if collective_of(kernel)]


@on_both
def test_each_collective_is_timed(on_two, name):
    assert on_two(timing, name) == [[(True, 40)]] * 2


# Faults.


def failed_check(rig):
    model = rig.load()
    for _ in range(3):  # plainly, in a capture, and in a replay
        with fails_and_changes_nothing(model, mlgraph.RunError, r"index 9.*on rank 1"):
            model.step(X, 9 * rig.comm.rank)
    assert_steps(model, 2)


@on_both
def test_a_check_that_fails_before_a_collective_stops_every_rank(on_two, name):
    on_two(failed_check, name)


def no_collectives(rig):
    if rig.name == "gpu":
        rig.nccl.available = False
    model, x = rig.load(), mlgraph.to_device(X, rig.name)
    for _ in range(3):
        model.count(x, keep_on_device=True)
    with pytest.raises(mlgraph.InputError, match="on rank 1"):  # to read the state would end any shortcut
        model.count(x if rig.comm.rank == 0 else X[:3], keep_on_device=True)
    assert_array_equal(model.state["total"], 3 * X)


@on_both
def test_a_graph_with_no_collective_needs_no_nccl_but_commits_with_the_others(on_two, name):
    on_two(no_collectives, name)


def falling_out(rig, size, first):
    text = f"""state table: f32[{size}] = 0
    graph f(i: i32, x: f32[N]) {{
        for k in range(2) {{ {first} }}
        for k in range(2) {{ table[k] := sum(all_sum(x * table[3])) }}
    }}"""
    model = rig.load(text)
    model.f(2, X)
    with fails_and_changes_nothing(model, mlgraph.RunError, "all_sum of 4 f32.*all_sum of 3 f32", "table"):
        model.f(3, X[: 4 - rig.comm.rank])


@pytest.mark.parametrize(
    ("size", "first"),
    [(10**6, "table[i + k] := table[i + k] + all_sum(x[0])"), (4, "table := table + all_sum(x[0])")],
    ids=["rows in the log", "no check that could fail"],
)
def test_ranks_that_fall_out_in_the_middle_of_a_batch_take_back_its_first_part(on_two, size, first):
    on_two(falling_out, "emulator", size, first)


def failed_launch(rig):
    def fail():
        raise MemoryError

    model = rig.load()
    if rig.comm.rank == 1:
        rig.machine.on_launch = fail
    with fails_and_changes_nothing(model, mlgraph.DeviceError, "on rank 1"):
        model.step(X, 0)
    assert len(rig.logged("allReduce")) == 1
    rig.machine.on_launch = lambda: None
    assert_steps(model, 2)


@needs_cupy
def test_a_rank_that_fails_after_the_meeting_still_queues_the_collective(on_two):
    on_two(failed_launch)


def faulty_kernel(rig):
    text = """state total: f32[4] = 0
    kernel k(x: f32[4]) -> (y: f32[4]) {
        cuda(grid=1, block=4) "if (x[0] > 0 || threadIdx.x) __syncthreads(); y[threadIdx.x] = 1;"
    }
    graph before(x: f32[4]) { total := total + all_sum(k(x)) }
    graph after(x: f32[4]) {
        total := total + all_sum(abs(x))
        return k(x * total)
    }"""
    model = rig.load(text)
    for graph in (model.before, model.after):
        with fails_and_changes_nothing(model, mlgraph.RunError, "on rank 1"):
            graph(X * (1 - 2 * rig.comm.rank))
        graph(X)
    assert_array_equal(model.state["total"], 2 + 2 * X)


def test_a_custom_kernels_fault_on_one_rank_is_an_error_on_all(on_two):
    on_two(faulty_kernel, "emulator")


def interrupted(rig):
    from mlgraph.exec.ranks.mpi import MpiGroup

    def meet(*args, meet=MpiGroup.meet):
        answer = meet(*args)
        os.kill(os.getpid(), signal.SIGINT)
        return answer

    model = rig.load()
    with pytest.MonkeyPatch.context() as patch:
        if rig.comm.rank == 1:
            patch.setattr(MpiGroup, "meet", meet)
        with fails_and_changes_nothing(model, KeyboardInterrupt, "on rank 1"):
            model.step(X, 0)
    assert_steps(model, 1)


def test_ctrl_c_between_a_meeting_and_its_data_waits_for_the_data(on_two):
    on_two(interrupted, "emulator")


def endless(rig, disable):
    model = rig.load(
        "graph f(x: f32[4], i: i32) { while x[i] > 0 { x = x + 1 }\n return x }", disable=disable
    )
    with pytest.raises(mlgraph.RunError, match="on rank 1"):
        model.f(X, 9 * rig.comm.rank)


@pytest.mark.parametrize("disable", [(), "mlg-sink-loops"])
def test_a_failure_calls_another_rank_out_of_an_endless_loop(on_two, disable):
    on_two(endless, "emulator", disable)


def lose_the_card(rig):
    from gpu import fake_cupy

    def fail(*_):
        raise fake_cupy.CudaError(fake_cupy.ILLEGAL_ADDRESS)

    def lose():
        rig.cuda.Stream.synchronize = rig.cuda.Stream._add = fail

    model = rig.load()
    if rig.comm.rank == 1:
        rig.machine.on_launch = lose
    model.step(X, 0)


def start_on_one(rig):
    def fail(*_):
        raise rig.nccl.NcclError("unhandled system error")

    rig.patch.setattr(nccl, "PATIENCE", 0.1)
    if rig.comm.rank == 1:
        rig.nccl.NcclCommunicator = fail
    rig.load().step(X, 0)


@needs_cupy
@pytest.mark.parametrize(
    ("case", "cause"), [(lose_the_card, "IllegalAddress"), (start_on_one, "cannot start")]
)
def test_a_fault_that_leaves_the_others_inside_nccl_ends_the_job(case, cause):
    here = Path(__file__).parent
    script = f"""import sys; sys.path += {[str(here), str(here.parent)]}
from mpi4py import MPI
import test_ranks_on_gpu as tests
tests.with_rig(MPI.COMM_WORLD.Dup(), tests.{case.__name__}, "gpu")"""
    job = jobs.finish(jobs.start(2, "-c", script))
    assert job.returncode and "rank 1 ends the job" in job.stderr and cause in job.stderr


# Cards, and starting NCCL.


def cards_taken(rig, names, visible, current):
    rig.machine.visible, rig.machine.card = visible[rig.comm.rank], current[rig.comm.rank]
    device = names[rig.comm.rank]
    model = rig.load(device=device)
    assert_steps(model, 1)
    return *rig.logged("communicator"), mlgraph.to_device(X, device).device.id


@needs_cupy
@pytest.mark.parametrize(
    ("names", "visible", "current", "expected"),
    [
        (["gpu"] * 2, [[0, 1]] * 2, [0, 0], [0, 1]),
        (["auto"] * 2, [[0, 1]] * 2, [0, 0], [0, 1]),
        (["gpu"] * 2, [[0], [1]], [0, 0], [0, 0]),  # the launcher shows each rank one card
        (["gpu:1", "gpu:0"], [[0, 1]] * 2, [0, 0], [1, 0]),
        (["gpu", "gpu:0"], [[0, 1]] * 2, [1, 0], [1, 0]),
    ],
)
def test_each_rank_takes_a_card_and_its_arrays_go_there(on_two, names, visible, current, expected):
    assert on_two(cards_taken, "gpu", names, visible, current) == [(each, each) for each in expected]


def communicators(rig):
    for device in ("gpu", "gpu", f"gpu:{1 - rig.comm.rank}"):
        model = rig.load(device=device)
        assert_steps(model, 1)
        model.every(X, 1)
    return rig.logged("communicator")


@needs_cupy
def test_models_on_the_same_cards_share_a_communicator(on_two):
    assert on_two(communicators) == [[0, 1], [1, 0]]


def cannot_start(rig):
    def refuse(*_):
        raise rig.nccl.NcclError("unhandled system error")

    model, is_first = rig.load(), rig.comm.rank == 0
    for owner, name, value, message in [
        (rig.nccl, "available", is_first, r"(?s)NCCL cannot be loaded.*on rank 1\).*nvidia-nccl"),
        (rig.machine, "visible", [5, 5], "rank 0 and rank 1 share the card 0000:05:00.0"),
        (rig.nccl, "get_unique_id", refuse, r"NCCL cannot start.*on rank 0\)"),
        (rig.nccl, "NcclCommunicator", refuse, "NCCL cannot start(?!.*on rank)"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            with fails_and_changes_nothing(model, mlgraph.DeviceError, message):
                model.step(X, 0)
    assert_steps(model, 1)


@needs_cupy
def test_what_keeps_nccl_from_starting_is_an_error_on_all_and_may_be_mended(on_two):
    on_two(cannot_start)


# The binding itself.


def call_of(kind, count):
    call = LibraryCall(LIBRARY, kind, {"count": count, "ranks": 1})
    return Kernel(kind, "gpu", LIBRARY, (), (), (1,), 0, 0, library_call=call)


def copy_through_nccl(_=None):
    """With one rank, every collective is a copy."""
    gpu = hardware.CupyGpu(0, Cache())
    with gpu.session():
        gpu.communicator = gpu.connect("")
        cases = [*((each, "i64") for each in KINDS), (ALL_SUM, "f32"), (ALL_SUM, "f64"), (ALL_GATHER, "i16")]
        for kind, dtype in cases:
            x = np.arange(-500, 500).astype(NUMPY_TYPES[dtype])
            arrays = gpu.upload(x), gpu.upload(np.zeros_like(x))
            spans = [Span(gpu.address(each), x.nbytes, dtype) for each in arrays]
            gpu.prepare(None, call_of(kind, 400), spans)()
            assert_array_equal(arrays[1].get(), np.where(np.arange(1000) < 400, x, 0))
            replay = gpu.capture([gpu.prepare(None, call_of(kind, 1000), spans)], [GraphNode(0, ())])
            assert not arrays[1].get()[-1]
            replay()
            assert_array_equal(arrays[1].get(), x)


def test_nccl_runs_plainly_and_in_a_graph_on_a_real_card(request):
    if not any(each.startswith("gpu") for each in request.config.getoption("devices").split(",")):
        pytest.skip("it needs --devices gpu")
    try:
        nccl.import_nccl()
    except mlgraph.DeviceError as error:
        pytest.skip(str(error))
    copy_through_nccl()


@needs_cupy
def test_the_stand_in_passes_the_real_cards_test(on_ranks):
    on_ranks(1, with_rig, copy_through_nccl, "gpu")


@needs_cupy
def test_the_stand_in_has_the_names_and_signatures_of_cupys_binding():
    """The binding cannot be imported without NCCL, but its file holds them as text."""
    from gpu.fake_nccl import fake_nccl

    (binding,) = Path(find_spec("cupy_backends").origin).parent.glob("cuda/libs/nccl.*.so")
    text, fake = binding.read_bytes().decode("latin-1"), fake_nccl(None, None, None, None)
    text += (binding.parents[3] / "cupy/cuda/nccl.py").read_text()
    assert not [name for name in vars(fake) if not name.startswith("_") and name not in text]
    for name in ("allReduce", "reduceScatter", "allGather"):
        declared = re.search(rf"NcclCommunicator\.{name}\((self.*?)\)", text)[1]
        parameters = inspect.signature(getattr(fake.NcclCommunicator, name)).parameters
        assert [each.split()[-1] for each in declared.split(",")] == list(parameters)


@pytest.mark.parametrize(
    ("kind", "buffers", "message"),
    [
        ("all_max", [Span(0, 16, "f32")], "cannot be called on f32"),
        ("all_sum", [Span(0, 12, "f32")], "needs 16 bytes in a buffer of 12"),
        ("all_gather", [Span(0, 16, "f32")], "takes 2 buffers"),
    ],
)
def test_a_collective_that_does_not_fit_its_buffers_is_refused(kind, buffers, message):
    gpu = Emulator(Cache())
    gpu.communicator = object()
    with pytest.raises(mlgraph.DeviceError, match=message):
        gpu.prepare(None, call_of(kind, 4), buffers)


def test_a_lone_model_loads_no_mpi():
    script = """import sys, mlgraph
mlgraph.loads("graph f(x: f32) { return all_sum(x) + 1 }", "emulator").f(1)
import mlgraph.exec.gpu.hardware
sys.exit("mpi4py" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
