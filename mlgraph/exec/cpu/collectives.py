"""Gives runtime/collectives.c the MPI that mpi4py has loaded, and describes each collective to it."""

from __future__ import annotations

import ctypes

import numpy as np
from mpi4py import MPI

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, ALL_SUM, SUM_SCATTER, WAIT, describe_collective
from mlgraph.core.elements import item_size
from mlgraph.core.errors import DeviceError
from mlgraph.core.plan import Launch, LibraryCall
from mlgraph.exec.cpu.loader import address_of
from mlgraph.exec.cpu.runtime import collectives_source
from mlgraph.exec.cpu.toolchain import Toolchain
from mlgraph.exec.ranks.group import Group
from mlgraph.exec.ranks.messages import datatype_of
from mlgraph.exec.ranks.mpi import MpiGroup

# In the order of the fields of `Group`, which start after the five of `MlgPeers`.
_FUNCTIONS = "MPI_Iallreduce", "MPI_Ireduce_scatter_block", "MPI_Iallgather", "MPI_Test", "MPI_Iprobe"
_PEERS_WORDS = 5
_OPERATIONS = {ALL_SUM: 0, ALL_MAX: 0, ALL_GATHER: 1, SUM_SCATTER: 2}


class Peers:
    """The other ranks, as native code sees them. The addresses that it gives are good while it lives."""

    def __init__(self, group: Group, toolchain: Toolchain) -> None:
        assert isinstance(group, MpiGroup)
        self._group, self._library = group, toolchain.start(collectives_source(), ["-O1", "-pthread"]).load()
        self._kept: list[object] = []
        linked = ctypes.CDLL(MPI.__file__)  # which also finds the symbols of what it links
        if missing := [name for name in _FUNCTIONS if not hasattr(linked, name)]:
            raise DeviceError(f"this MPI lacks {missing[0]}", hint="use one that follows MPI 3 or later")
        words = [address_of(linked[name]) for name in _FUNCTIONS]
        words += group.comm.handle, MPI.INT64_T.handle, MPI.MAX.handle, int(MPI.IN_PLACE)
        words += MPI.ANY_SOURCE, MPI.ANY_TAG, ctypes.addressof(group.progress)
        self._state = np.zeros(ctypes.c_int64.in_dll(self._library, "mlg_group_bytes").value // 8, np.uint64)
        self._state[_PEERS_WORDS : _PEERS_WORDS + len(words)] = [each % 2**64 for each in words]
        self.address = int(self._state.ctypes.data)
        self._library.mlg_join(ctypes.c_void_p(self.address))

    def kernel(self, call: LibraryCall, launch: Launch, timer: int) -> tuple[int, int]:
        """The address of the function, and that of its first buffer."""
        is_in_place, dtype = len(launch.buffers) == 1, launch.buffers[0].dtype
        if call.function == WAIT:
            return self._described("mlg_wait", [self.address, 0, 0, is_in_place])
        site = ctypes.create_string_buffer(describe_collective(call, launch).encode(errors="replace"))
        self._kept.append(site)
        type_ = datatype_of(f"u{8 * item_size(dtype)}" if call.function == ALL_GATHER else dtype)
        op = MPI.MAX if call.function == ALL_MAX else MPI.SUM
        words = [self.address, _OPERATIONS[call.function], call.arguments["count"], is_in_place]
        words += item_size(dtype), timer, call.arguments["tag"]
        words += type_.handle, op.handle, ctypes.addressof(site)
        return self._described("mlg_start", words)

    def _described(self, function: str, words: list[int]) -> tuple[int, int]:
        self._kept.append(description := np.array([each % 2**64 for each in words], np.uint64))
        return address_of(self._library[function]), int(description.ctypes.data)
