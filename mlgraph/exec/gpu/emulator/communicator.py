"""MPI in the place of NCCL. A collective is done when the emulator's queue reaches it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mpi4py import MPI

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, SUM_SCATTER
from mlgraph.core.elements import item_size
from mlgraph.exec.gpu.interface import Communicator, Span
from mlgraph.exec.ranks.group import Group
from mlgraph.exec.ranks.messages import datatype_of, wait_until
from mlgraph.exec.ranks.mpi import MpiGroup


class MpiCommunicator(Communicator):
    def __init__(self, group: Group) -> None:
        assert isinstance(group, MpiGroup)
        self._comm = group.comm

    def prepare(self, kind: str, count: int, source: Span, target: Span) -> Callable[[int], None]:
        comm, size = self._comm, item_size(source.dtype)
        type_ = datatype_of(f"u{8 * size}" if kind == ALL_GATHER else source.dtype)

        def shares(buffer: Span, number: int = 1) -> tuple[MPI.buffer, MPI.Datatype]:
            return MPI.buffer.fromaddress(buffer.address, number * count * size), type_

        if kind == ALL_GATHER:
            start = partial(comm.Iallgather, shares(source), shares(target, comm.size))
        elif kind == SUM_SCATTER:
            start = partial(comm.Ireduce_scatter_block, shares(source, comm.size), shares(target), MPI.SUM)
        else:
            sent = MPI.IN_PLACE if source.address == target.address else shares(source)
            start = partial(comm.Iallreduce, sent, shares(target), MPI.MAX if kind == ALL_MAX else MPI.SUM)
        return lambda stream: wait_until(start().Test)
