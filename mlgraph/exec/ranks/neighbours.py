"""The ranks that run on one host, and how they divide its cores."""

from __future__ import annotations

from collections import Counter

from mpi4py import MPI

from mlgraph.exec.host import core_count, usable_cores


class Neighbours:
    def __init__(self, comm: MPI.Intracomm) -> None:
        host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self._size = host.rank, host.size
        self._sharers = Counter(core for cores in host.allgather(usable_cores()) for core in cores)
        host.Free()

    def share_of_cores(self) -> int:
        """A launcher may have given each rank cores of its own, or all of them the same."""
        cores = usable_cores()
        share = int(sum(1 / max(1, self._sharers[each]) for each in cores) + 1e-9)
        has_quota = core_count() < len(cores)
        return max(1, min(share, core_count() // self._size) if has_quota else share)
