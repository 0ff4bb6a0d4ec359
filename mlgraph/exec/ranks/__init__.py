"""The processes of a job, and how they keep in step. A process that is alone never imports mpi4py."""

from __future__ import annotations

from typing import Any

from mlgraph.core.errors import InputError
from mlgraph.exec.ranks.group import ALONE, Group


def group_of(comm: Any) -> Group:
    """The group of an mpi4py communicator, or of None. All its ranks must ask for it at once."""
    if comm is None:
        return ALONE
    if not any(
        each.__module__ == "mpi4py.MPI" and each.__name__ == "Intracomm" for each in type(comm).__mro__
    ):
        raise InputError(
            f"comm must be an intracommunicator of mpi4py, not {comm!r}", hint="write comm=MPI.COMM_WORLD"
        )
    from mlgraph.exec.ranks.registry import group_for

    return group_for(comm)
