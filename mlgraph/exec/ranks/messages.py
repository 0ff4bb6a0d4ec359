"""MPI's messages from Python. None blocks, since MPI's own wait keeps a core that a late rank may need."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from mpi4py import MPI

from mlgraph.core.elements import NUMPY_TYPES

T = TypeVar("T")

# It yields each request that it must wait for, so several can go on side by side.
Exchange: TypeAlias = Generator[MPI.Request, None, T]

_BUSY_SECONDS = 0.02  # of a wait, before it gives up its core
_NAP_SECONDS = 2e-4


def wait_until(is_done: Callable[[], bool]) -> None:
    start = time.monotonic()
    while not is_done():
        if time.monotonic() - start < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)


def complete(exchange: Exchange[T]) -> T:
    try:
        while True:
            wait_until(next(exchange).Test)
    except StopIteration as end:
        result: T = end.value
        return result


def complete_all(exchanges: Iterable[Exchange[Any]]) -> None:
    """In whichever order the other ranks come to them."""
    awaited = {each: next(each, None) for each in exchanges}

    def advance() -> bool:
        for exchange, request in awaited.items():
            if request is not None and request.Test():
                awaited[exchange] = next(exchange, None)
        return all(each is None for each in awaited.values())

    wait_until(advance)


def gathered(comm: MPI.Intracomm, value: T) -> Exchange[list[T]]:
    """Every rank's value. mpi4py's `allgather` has no form that does not block."""
    own, sizes = pickle.dumps(value), np.empty(comm.size, np.int64)
    yield comm.Iallgather(np.array([len(own)], np.int64), sizes)
    joined = np.empty(sizes.sum(), np.uint8)
    yield comm.Iallgatherv([own, MPI.BYTE], [joined, sizes.tolist(), MPI.BYTE])
    return [pickle.loads(each.data) for each in np.split(joined, sizes.cumsum()[:-1])]


def datatype_of(dtype: str) -> MPI.Datatype:
    """Of an integer type, `f32` or `f64`."""
    name = {"f32": "FLOAT", "f64": "DOUBLE"}.get(dtype) or f"{NUMPY_TYPES[dtype].name.upper()}_T"
    datatype: MPI.Datatype = getattr(MPI, name)
    return datatype
