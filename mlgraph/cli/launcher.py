"""What a launcher such as `mpiexec` or `srun` tells the processes that it starts, and how they join up."""

from __future__ import annotations

import os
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


def launch() -> Launch:
    for names in _VARIABLES:
        size, rank = (os.environ.get(name, "") for name in names)
        if size.isdecimal() and rank.isdecimal():
            return Launch(int(size), int(rank))
    return Launch()


def join_world() -> Any:
    """Starts MPI, and gives the communicator of all the processes."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if getattr(error, "name", None) == "mpi4py":
            raise DeviceError("--mpi needs mpi4py, which is not installed", hint=INSTALL) from None
        cause = str(error).partition("\n")[0]
        hint = f"{INSTALL}, or for a cluster's own MPI, load its module or {OWN_LIBRARY}"
        raise DeviceError(f"mpi4py does not start: {cause}", hint=hint) from None
    if (size := launch().size) > MPI.COMM_WORLD.size == 1:
        raise DeviceError(
            f"the launcher started {size} processes, but each is alone in its world: "
            f"mpi4py has loaded {library_name()}, which does not work with this launcher",
            hint=f"use that library's own mpiexec, or choose the launcher's library with {OWN_LIBRARY}; "
            "for srun, pick one of `srun --mpi=list`",
        )
    return MPI.COMM_WORLD


def library_name() -> str:
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"
