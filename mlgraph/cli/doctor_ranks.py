"""The doctor's trial of MPI. Run as a module, this is one of the two ranks that it starts."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mlgraph.api.model import engine_of, loads
from mlgraph.cli.launcher import OWN_LIBRARY, join_world, library_name
from mlgraph.core.errors import DeviceError, Error
from mlgraph.report.terminal import counted

_TRIAL = "graph main(x: f32[1024]) { return all_sum(x * rank()), all_gather(rank()) }"
_PATIENCE = 60  # seconds
_MARK = "mlgraph trial: "  # launchers and libraries print too
_ALONE_HINT = f"use the mpiexec of the library that mpi4py loads, or choose the library with {OWN_LIBRARY}"


def try_collectives(comm: Any, device: str) -> str:
    """On every rank of the communicator."""
    x, ranks = np.arange(1024, dtype=np.float32) % 8, np.arange(comm.size)
    model = loads(_TRIAL, device, comm=comm)
    total, gathered = model.main(x)
    if not (np.array_equal(total, x * ranks.sum()) and np.array_equal(gathered, ranks)):
        raise DeviceError(f"collectives over {library_name()} gave wrong results", hint="try another MPI")
    hosts = len(set(comm.allgather(os.uname().nodename)))
    return (
        f"{library_name()}: {counted(comm.size, 'rank')} on {counted(hosts, 'host')} summed and gathered, "
        f"on {engine_of(model).device.kind}"
    )


def find_mpiexec() -> str | None:
    """The one that the user would get, or else the one that came with the `mpi` extra."""
    return shutil.which("mpiexec") or shutil.which("mpiexec", path=Path(sys.executable).parent)


def try_two_ranks(mpiexec: str, device: str) -> str:
    command = [mpiexec, "-n", "2", sys.executable, "-m", __name__, device]
    pipes: dict[str, Any] = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as job:
        try:
            lines = job.communicate(timeout=_PATIENCE)[0].splitlines()
        except subprocess.TimeoutExpired:
            hint = f"check that this host's name resolves, and {_ALONE_HINT}"
            raise DeviceError(f"two ranks of {mpiexec} did not end in {_PATIENCE} s", hint=hint) from None
        finally:
            _end(job)
    reports = [json.loads(line.partition(_MARK)[2]) for line in lines if _MARK in line]
    if failure := next((each for each in reports if "error" in each), None):
        raise DeviceError(f"under {mpiexec}, {failure['error']}", hint=failure["hint"])
    if job.returncode or not reports:
        said = "".join(f"\n  {line}" for line in [x for x in lines if x.strip("-= ") and _MARK not in x][:6])
        raise DeviceError(f"{mpiexec} -n 2 ended with status {job.returncode}{said}", hint=_ALONE_HINT)
    return f"{reports[0]['result']}, under {mpiexec}"


def _end(job: subprocess.Popen[str]) -> None:
    """Gently at first, so that the launcher takes its ranks with it."""
    job.terminate()
    try:
        job.wait(5)
    except subprocess.TimeoutExpired:
        job.kill()


def _be_a_rank(device: str) -> None:
    report: dict[str, str | None]
    try:
        world = join_world()
        if world.size == 1:
            raise DeviceError(f"each process of {library_name()} is alone in its world", hint=_ALONE_HINT)
        report = {"result": try_collectives(world, device)}
    except Error as error:
        report = {"error": error.message, "hint": error.hint}
    os.write(1, f"{_MARK}{json.dumps(report)}\n".encode())  # in one piece, since both ranks write


if __name__ == "__main__":
    _be_a_rank(sys.argv[1])
