"""Real ranks on this host. Starting them costs a second, so most tests share one pool of four."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import SkipTest

MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
PATIENCE = 120  # seconds, after which a job counts as hung
POOL_SIZE = 4
CARDS = None  # of this host, while a test runs on real ones


def start(count, *words, **options):
    """A job of `python *words`, in a process group of its own."""
    _require_cards(count)
    return _start(count, *words, **options)


def _require_cards(count):
    if CARDS is not None and count > CARDS:
        raise SkipTest(f"{count} ranks need a card each, and there are {CARDS}")


def _start(count, *words, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [MPIEXEC, "-n", str(count), sys.executable, *map(str, words)]
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes | options)


def finish(job):
    """Its exit status, its output and its errors."""
    try:
        output, errors = job.communicate(timeout=PATIENCE)
    finally:
        kill(job)
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


def kill(job):
    """The launcher's helper ends the ranks when it loses the launcher."""
    if job.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


class Pool:
    """`pool(count, function, *args)` calls `function(comm, *args)` on so many ranks, and lists results."""

    def __init__(self):
        self._job, self._pipes = None, []

    def __call__(self, count, function, *args):
        _require_cards(count)
        if self._job is None:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((count, os.getcwd(), dict(os.environ), sys.path, pickle.dumps((function, args))))
            answers = [self._answer(rank) for rank in range(POOL_SIZE)][:count]
        except BaseException:
            kill(self._job)
            self._job = None
            raise
        return answers

    def close(self):
        for pipe in self._pipes:
            pipe.close()
        if self._job:
            finish(self._job)

    def _answer(self, rank):
        assert self._pipes[rank].poll(PATIENCE), f"rank {rank} hangs"
        has_raised, answer = self._pipes[rank].recv()
        assert not has_raised, f"rank {rank} raised:\n{answer}"
        return answer

    def _start(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            Listener(f"{folder}/pool", backlog=POOL_SIZE) as listener,
        ):
            self._job = _start(POOL_SIZE, __file__, listener.address, stdout=None, stderr=None)
            listener._listener._socket.settimeout(PATIENCE)
            pipes = [listener.accept() for _ in range(POOL_SIZE)]
        self._pipes = sorted(pipes, key=lambda pipe: pipe.recv())


def serve(address):
    from mpi4py import MPI

    world, pipe = MPI.COMM_WORLD, Client(address)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    comms = {n: world.Split(0 if world.rank < n else MPI.UNDEFINED) for n in range(1, POOL_SIZE + 1)}
    pipe.send(world.rank)
    with suppress(EOFError):
        while True:
            count, folder, environment, sys.path[:], task = pipe.recv()
            os.chdir(folder)
            for name in [each for each in os.environ if each.startswith("MLGRAPH_")]:
                del os.environ[name]  # which an earlier test may have set
            os.environ.update({name: x for name, x in environment.items() if name.startswith("MLGRAPH_")})
            try:
                function, args = pickle.loads(task) if world.rank < count else (lambda _: None, ())
                pipe.send((False, function(comms[count], *args)))
            except BaseException:
                pipe.send((True, traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1])
