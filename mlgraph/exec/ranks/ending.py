"""Finds the last moment at which this process can reach the other ranks."""

from __future__ import annotations

import atexit
from collections.abc import Callable

from mpi4py import MPI


def before_mpi_ends(action: Callable[[], None]) -> None:
    """Calls it once, at exit or in the script's own `MPI.Finalize()`, unless the job is to be aborted."""
    pending = [action]

    def act(*_: object) -> None:
        if pending and not MPI.Is_finalized():
            pending.pop()()

    atexit.register(act)  # when mpi4py itself finalises, Python has gone
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=act), True)  # finalising deletes these first

    # `python -m mpi4py` aborts a failed job, but only after `atexit`, where the action may wait for ever.
    if set_status := getattr(MPI, "_set_abort_status", None):

        def note_abort(status: int) -> None:
            if status:
                pending.clear()
            set_status(status)

        MPI._set_abort_status = note_abort
