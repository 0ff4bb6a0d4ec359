"""Gives each communicator its one group, and has them all say farewell before MPI ends."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

from mpi4py import MPI

from mlgraph.core.errors import InputError
from mlgraph.exec.interrupts import Hold
from mlgraph.exec.ranks.ending import before_mpi_ends
from mlgraph.exec.ranks.group import ALONE, Group
from mlgraph.exec.ranks.messages import complete_all
from mlgraph.exec.ranks.mpi import MpiGroup


def group_for(comm: MPI.Intracomm) -> Group:
    """A communicator's models share one group, so ranks that call different models find that out too."""
    if MPI.Is_finalized() or not MPI.Is_initialized() or comm == MPI.COMM_NULL:
        raise InputError("comm is null, or MPI is not running", hint="write comm=MPI.COMM_WORLD")
    if comm.size == 1:
        return ALONE
    with Hold().start():  # half a group could hold no meeting, so the others would wait for ever
        return _registry().group_for(comm)


class _Registry:
    def __init__(self) -> None:
        self._key = MPI.Comm.Create_keyval()
        self._groups: list[MpiGroup] = []
        before_mpi_ends(self._say_farewell)

    def group_for(self, comm: MPI.Intracomm) -> MpiGroup:
        if (group := comm.Get_attr(self._key)) is None:
            comm.Set_attr(self._key, group := MpiGroup(comm))
            self._groups.append(group)
        assert isinstance(group, MpiGroup)
        return group

    def _say_farewell(self) -> None:
        """To all at once, since a rank of one group may be waiting for this one in another.

        Ctrl-C has nothing left to stop, and MPI would wait for the others all the same.
        """
        with suppress(KeyboardInterrupt), Hold().start():
            complete_all(each.farewell() for each in self._groups)


_registry = cache(_Registry)  # one for the process, as MPI is
