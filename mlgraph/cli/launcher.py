"""What a launcher such as `mpiexec` or `srun` tells the processes that it starts, and how they join up."""

from __future__ import annotations

import os
import signal
from typing import Any, NamedTuple

from mlgraph.core.errors import DeviceError

INSTALL = "pip install 'mlgraph[mpi]'"
OWN_LIBRARY = "export MPI4PY_LIBMPI=/path/to/libmpi.so"
# The size and the rank. Slurm's come last, since mpiexec may have used srun to reach each host.
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


class Launch(NamedTuple):
    size: int = 1
    rank: int = 0


class NoMpiError(DeviceError):
    """This process has no MPI to start. Those on other hosts may have one, and be waiting for it."""


def launch() -> Launch:
    for names in _VARIABLES:
        size, rank = (os.environ.get(name, "") for name in names)
        if size.isdecimal() and rank.isdecimal():
            return Launch(int(size), int(rank))
    return Launch()


def join_world() -> Any:
    """Starts MPI, and gives the communicator of all the processes."""
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if getattr(error, "name", None) == "mpi4py":
            raise NoMpiError("--mpi needs mpi4py, which is not installed", hint=INSTALL) from None
        cause = str(error).partition("\n")[0]
        hint = f"{INSTALL}, or for a cluster's own MPI, load its module or {OWN_LIBRARY}"
        raise NoMpiError(f"mpi4py does not start: {cause}", hint=hint) from None
    if not MPI.Is_initialized():
        # The wheel would abort with a trace of its own functions. mpi4py prefers it to a cluster's library.
        is_wheel_without_pmix = (
            "pypi.org/p/mpich" in (about := MPI.Get_library_version().lower()) and "pmix" not in about
        )
        if is_wheel_without_pmix and "PMIX_RANK" in os.environ and "PMI_RANK" not in os.environ:
            raise _mismatch("the launcher speaks PMIx")
        MPI.Init_thread()
    if (size := launch().size) > MPI.COMM_WORLD.size == 1:
        raise _mismatch(f"the launcher started {size} processes, but each is alone in its world")
    return MPI.COMM_WORLD


def end_the_launch() -> None:
    """MPICH's mpiexec overlooks a process that exits before it starts MPI, but not one that a signal ends."""
    if "PMI_FD" in os.environ and launch().size > 1:
        signal.raise_signal(signal.SIGTERM)


def _mismatch(symptom: str) -> DeviceError:
    return DeviceError(
        f"{symptom}: mpi4py has loaded {library_name()}, which does not work with this launcher",
        hint=f"use that library's own mpiexec. For a cluster's MPI, pip uninstall mpich, or {OWN_LIBRARY}",
    )


def library_name() -> str:
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"
