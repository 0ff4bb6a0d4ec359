"""`cupy.cuda.nccl` for the stand-in machine, over MPI. It refuses what would make NCCL hang, or go wrong.

The signatures are those of CuPy 14, and the numbers those of nccl.h.
"""

import ctypes
from types import ModuleType

import numpy as np

SUM, MAX = 0, 2
TYPES = {"UINT8": 1, "INT32": 2, "UINT32": 3, "INT64": 4, "UINT64": 5, "FLOAT32": 7, "FLOAT64": 8}
DTYPES = {number: np.dtype(name.lower()) for name, number in TYPES.items()}


class NcclError(RuntimeError):
    pass


def fake_nccl(machine, cupy, comm, moment):
    """`moment()` is the same on all ranks while they do something together, and at no other time."""

    def elements(address, count, datatype):
        memory = (ctypes.c_char * (count * DTYPES[datatype].itemsize)).from_address(address)
        return np.frombuffer(memory, DTYPES[datatype])

    class NcclCommunicator:
        def __init__(self, ndev, commId, rank):
            self._card, bus = machine.card, cupy.cuda.Device(machine.card).pci_bus_id
            ids, buses = zip(*comm.allgather((commId, bus)))
            assert (ndev, rank) == (comm.size, comm.rank) and type(commId) is bytes and len(set(ids)) == 1
            assert len(set(buses)) == ndev and not machine.captures
            machine.log.append(("communicator", self._card))

        def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream, /):
            self._queue("allReduce", sendbuf, recvbuf, count, datatype, op, stream)

        def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream, /):
            self._queue("reduceScatter", sendbuf, recvbuf, recvcount * comm.size, datatype, op, stream)

        def allGather(self, sendbuf, recvbuf, count, datatype, stream, /):
            self._queue("allGather", sendbuf, recvbuf, count, datatype, None, stream)

        def _queue(self, name, source, target, count, datatype, op, pointer):
            assert machine.card == self._card and (source != target or name == "allReduce")
            stream = machine.streams[pointer]
            capture = moment() if stream._capture else None

            def run():
                call, own = (name, count, datatype, op, capture), elements(source, count, datatype)
                calls, parts = zip(*comm.allgather((call, own)))
                assert len(set(calls)) == 1, f"the ranks' calls or captures differ: {calls}"
                result = {None: np.concatenate, SUM: np.add.reduce, MAX: np.maximum.reduce}[op](parts)
                result = np.split(result, comm.size)[comm.rank] if name == "reduceScatter" else result
                elements(target, result.size, datatype)[:] = result

            stream._add(run)
            machine.log.append((name, pointer))

    nccl = ModuleType("cupy.cuda.nccl")
    vars(nccl).update({f"NCCL_{name}": number for name, number in (TYPES | {"SUM": SUM, "MAX": MAX}).items()})
    nccl.available, nccl.NcclError, nccl.NcclCommunicator = True, NcclError, NcclCommunicator
    nccl.get_unique_id = lambda: np.random.default_rng().bytes(128)
    return nccl
