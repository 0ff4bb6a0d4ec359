"""`--mpi`: the ranks of a command speak with one voice, and end together."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from commands import Done, in_new_process, mlgraph, succeeds
from numpy.testing import assert_array_equal
from ranks.jobs import POOL_SIZE, finish, start
from safetensors.numpy import load_file

from mlgraph.cli import doctor_ranks
from mlgraph.cli.call import Call
from mlgraph.cli.claim import Claim
from mlgraph.core.errors import DeviceError, InputError

PROGRAM = """const LAST = 1000000000000
state n: i64
state own: i64
state w: f32[2]
graph main() {
    n := n + 1
    own := own + rank()
    assert own <= LAST, "too far"
    return all_sum(n)
}
graph draws(x: f32[2]) { return all_gather(x), all_gather(w) }
graph forever() {
    n := n + 1
    x = 1.0
    while n == 5 and x > 0 { x = sin(x) + 2 }
    return x
}
"""
FILE = "s.safetensors"
RUN = f"run p.mlg --device cpu --state {FILE}"
ENDLESS = f"{RUN} --steps {10**12}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.mlg").write_text(PROGRAM)


def saved():
    """The number of steps, which must be that of every rank."""
    tensors = load_file(FILE)
    steps = int(tensors.pop("n"))
    assert {name: int(x) for name, x in tensors.items() if name.startswith("rank:")} == {
        f"rank:{rank}:own": rank * steps for rank in range(1, len(tensors) - 1)
    }
    return steps


def files():
    return sorted(set(os.listdir()) - {"p.mlg"})


def command(comm, line, exceptions, signals):
    """`signals` has, for some ranks, a signal and the step that it comes before. Step 0 is compiling."""
    compiled, steps, (number, due) = Call.compiled, itertools.count(), signals.get(comm.rank, (0, None))

    def tick():
        if next(steps) == due:
            signal.raise_signal(number)

    def patched(self, values):
        tick()
        call, structure = compiled(self, values)
        return lambda: tick() or call(), structure

    with patch.object(Call, "compiled", patched):
        return mlgraph(f"{exceptions.get(comm.rank, line)} --mpi")


@pytest.fixture
def job(on_ranks):
    """Runs a line on four ranks. They must end with one status, and only the first may print."""

    def run(line, exceptions=(), signals=()):
        first, *others = on_ranks(POOL_SIZE, command, line, dict(exceptions), dict(signals))
        assert others == [Done(first.status, "", "")] * len(others)
        return first

    return run


def test_a_run_saves_and_resumes(job):
    assert job(f"{RUN} --steps 5 --save-every 2") == (0, "20\n", f"saved {FILE} after 5 steps\n")
    assert job(f"{RUN} -o out.npy") == (0, "", f"resuming from {FILE}\nsaved {FILE} after 1 step\n")
    assert (saved(), np.load("out.npy"), files()) == (6, 24, ["out.npy", FILE])
    assert "saved by 4 ranks, which differed in own" in mlgraph(RUN).err


def test_random_arguments_differ_by_rank_and_random_states_do_not(job):
    line = "run p.mlg draws --device cpu x=random --set w=random -o"
    assert job(f"{line} four.npz").status == 0
    succeeds(f"{line} one.npz")
    (x, w), (lone_x, lone_w) = (np.load(name).values() for name in ("four.npz", "one.npz"))
    assert len(np.unique(x)) == 8
    assert_array_equal(x[:1], lone_x)
    assert_array_equal(w, lone_w.repeat(4, 0))


@pytest.mark.parametrize(
    ("words", "status", "error"),
    [
        ("--fast", 2, "unrecognized arguments: --fast (on rank 2)\n"),
        ("-D LAST=absent.npy", 1, "cannot read absent.npy: No such file or directory (on rank 2)\n"),
        ("--set w=absent.npy", 1, "cannot read absent.npy: No such file or directory (on rank 2)\n"),
        ("--steps 2", 1, "rank 0 and rank 2 differ in --steps"),
        ("--state other.safetensors", 1, "the ranks name different files"),
        ("forever", 1, "rank 2 is compiling forever"),
    ],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_refusal_on_one_rank_ends_all_and_is_told_once(job, words, status, error, steps):
    done = job(f"{RUN} --steps {steps}", {2: f"{RUN} --steps {steps} {words}"})
    assert (done.status, done.out, done.err.count("error:"), files()) == (status, "", 1, [])
    assert error in done.err


def test_a_refusal_on_all_ranks_reads_as_on_one(job):
    assert job(f"{RUN} --fast") == mlgraph(f"{RUN} --fast")
    assert job("run --help") == mlgraph("run --help")


def test_a_checkpoint_that_another_run_has_claimed(job):
    claim = Claim(FILE)
    done = job(RUN)
    claim.release()
    assert (done.status, files()) == (1, [])
    assert done.err.startswith(f"error: {FILE} is in use by another run")


def test_a_step_that_fails_on_one_rank_saves_those_before(job):
    done = job(f"{ENDLESS} -D LAST=9")
    assert (done.status, saved(), done.err.count("error:")) == (1, 3, 1)
    assert "too far (on rank 3) (at step 4 of" in done.err


@pytest.mark.parametrize(
    ("name", "ranks", "named"),
    [("SIGTERM", [0], " (on rank 0)"), ("SIGINT", [2], " (on rank 2)"), ("SIGUSR1", range(4), "")],
)
def test_a_signal_stops_all_ranks_after_the_same_step(job, name, ranks, named):
    number = getattr(signal, name)
    done = job(f"{ENDLESS} --save-every 5", signals=dict.fromkeys(ranks, (number, 5)))
    assert (done.status, done.out, saved(), files()) == (128 + number, "20\n", 5, [FILE])
    assert done.err == f"saved {FILE} after 5 steps\ninterrupted after 5 of {10**12:,} steps{named}\n"


def test_a_signal_to_one_rank_abandons_an_endless_step_on_all(job):
    done = job(f"{ENDLESS} forever", signals={1: (signal.SIGTERM, 5)})
    assert (done.status, saved()) == (143, 4)
    assert done.err.endswith("steps (on rank 1)\n")


def command_with_a_full_disk(comm):
    with patch("mlgraph.cli.run.write_results", side_effect=InputError("No space left")):
        return command(comm, f"{ENDLESS} -o out.npy", {}, {1: (signal.SIGTERM, 5)})


def test_a_signal_does_not_hide_an_error_that_follows_it(on_ranks):
    done, *_ = on_ranks(POOL_SIZE, command_with_a_full_disk)
    assert (done.status, saved()) == (1, 5)
    assert done.err.endswith("No space left (on rank 0)\n")


def test_a_signal_to_one_rank_before_the_first_step(job):
    assert job(RUN, signals={3: (signal.SIGTERM, 0)}) == (143, "", "interrupted (on rank 3)\n")
    assert not files()


def test_the_other_commands_show_the_jobs_program(job):
    line = "compile p.mlg draws --device cpu --emit optimized"
    assert "f32[4, 2]" in job(line).out
    assert "f32[4, 2]" not in succeeds(line)
    assert job("explain p.mlg --device cpu --html p.html") == (0, "", "wrote p.html\n")
    assert job("check p.mlg") == (0, "", "p.mlg: no errors in 3 graphs\n")
    done = job("check p.mlg", {1: "check absent.mlg"})
    assert (done.status, done.err.count("cannot read absent.mlg")) == (1, 1)


def test_a_signal_to_the_launcher_after_a_line_of_progress():
    script = "from mlgraph.cli import main, steps; steps._FIRST_PAUSE = 0.1; raise SystemExit(main())"
    launcher = start(2, "-c", script, *ENDLESS.split(), "--mpi")
    line = launcher.stderr.readline()
    launcher.send_signal(signal.SIGINT)
    done = finish(launcher)
    assert line.startswith("step ")
    assert f"saved {FILE} after {saved():,} steps\ninterrupted after {saved():,} of" in done.stderr
    assert files() == [FILE]


KILLS_ITSELF = """
import importlib, itertools, os, signal, sys
from mpi4py import MPI
from mlgraph.cli import main

victim, module, owner, name, due = sys.argv[1:6]
owner = getattr(importlib.import_module(module), owner)
original, calls = getattr(owner, name), itertools.count(1)

def deadly(*args, **options):
    if next(calls) == int(due) and MPI.COMM_WORLD.rank == int(victim):
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args, **options)

setattr(owner, name, deadly)
sys.exit(main(sys.argv[6:]))
"""


@pytest.mark.parametrize(
    "moment",
    [
        pytest.param("1 mlgraph.exec.cpu.executable CpuExecutable run 8", id="in a step"),
        pytest.param("1 mlgraph.exec.ranks.mpi MpiGroup hand_over 3", id="a sender in a save"),
        pytest.param("0 mlgraph.exec.ranks.mpi MpiGroup hand_over 3", id="the writer in a save"),
    ],
)
def test_a_killed_rank_ends_the_job_with_the_last_checkpoint_whole(moment):
    done = finish(start(2, "-c", KILLS_ITSELF, *moment.split(), *ENDLESS.split(), "--save-every=3", "--mpi"))
    assert done.returncode != 0
    assert saved() == 6
    succeeds(RUN)
    assert files() == [FILE]


def test_copies_without_the_option_are_warned_of_once(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    for rank, count in enumerate([1, 0]):
        monkeypatch.setenv("OMPI_COMM_WORLD_RANK", str(rank))
        assert mlgraph("run p.mlg --device cpu").err.count("warning: the launcher started 3 copies") == count


def test_a_launcher_of_another_mpi():
    done = in_new_process(f"{RUN} --mpi", OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_RANK="1")
    assert (done.status, files()) == (1, [])
    assert "started 2 processes, but each is alone in its world: mpi4py has loaded MPICH" in done.err


def test_a_launcher_that_the_wheel_cannot_talk_to():
    done = in_new_process(f"{RUN} --mpi", PMIX_RANK="0")
    assert done.status == 1
    assert "the launcher speaks PMIx" in done.err
    assert "pip uninstall mpich" in done.err


def test_a_rank_that_has_no_mpi_ends_those_that_wait_for_it():
    rank = "-m", "mlgraph", *RUN.split(), "--mpi"
    done = finish(start(1, *rank, ":", "-n", 1, "env", "MPI4PY_LIBMPI=./absent.so", sys.executable, *rank))
    assert done.returncode != 0
    assert "mpi4py does not start" in done.stderr


def test_without_mpi4py(monkeypatch):
    script = f"import sys, mlgraph.cli; mlgraph.cli.main({RUN.split()}); print('mpi4py' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"1\nFalse\n"
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    done = mlgraph(f"{RUN} --mpi")
    assert done.status == 1
    assert "pip install 'mlgraph[mpi]'" in done.err
    done = mlgraph("doctor")
    assert done.status == 0
    assert "MPI       absent  mpi4py is not installed" in done.out


def test_the_doctor_tries_the_job_that_it_is_in(job):
    done = job("doctor")
    assert (done.status, done.out.count("compiler")) == (0, 1), done.out
    assert ": 4 ranks on 1 host summed and gathered" in done.out


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ('shift 2; exec "$@"', "is alone in its world"),
        ("echo no slots; exit 3", "ended with status 3\n  no slots"),
        ("exec sleep 600", "did not end in"),
    ],
)
def test_the_doctor_finds_a_launcher_that_does_not_work(monkeypatch, script, error):
    Path("mpiexec").write_text(f"#!/bin/sh\n{script}\n")
    os.chmod("mpiexec", 0o755)
    if "sleep" in script:
        monkeypatch.setattr(doctor_ranks, "_PATIENCE", 0.1)
    with pytest.raises(DeviceError, match=error):
        doctor_ranks.try_two_ranks("./mpiexec", "reference")
