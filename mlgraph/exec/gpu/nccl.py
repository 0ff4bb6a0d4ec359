"""NCCL, through CuPy. Its start would wait for ever for a rank that has failed, so the ranks meet first."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, SUM_SCATTER
from mlgraph.core.elements import NUMPY_TYPES, item_size
from mlgraph.core.errors import DeviceError
from mlgraph.exec.gpu.interface import Communicator, Span
from mlgraph.exec.ranks.group import Group

INSTALL_HINT = "pip install nvidia-nccl-cu13, or nvidia-nccl-cu12 beside cupy-cuda12x"
PATIENCE = 60  # seconds for which a rank whose NCCL did not start waits for the others to find that too
_DEBUG_HINT = "NCCL_DEBUG=WARN makes NCCL say why"


class Card(NamedTuple):
    """What NCCL tells cards apart by. Their numbers will not do, since each rank may see only its own."""

    host: str
    boot: str
    bus: str


class Nccl(Communicator):
    def __init__(self, nccl: Any, size: int, unique_id: object, rank: int) -> None:
        # Registering buffers makes a capture wait for the other ranks' captures, which may have broken.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        self._nccl, self._comm = nccl, nccl.NcclCommunicator(size, unique_id, rank)
        # At exit CuPy would destroy it, and NCCL would then wait for every graph that holds a collective.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._comm))

    def prepare(self, kind: str, count: int, source: Span, target: Span) -> Callable[[int], None]:
        nccl, addresses = self._nccl, (source.address, target.address)
        if kind == ALL_GATHER:
            call = partial(self._comm.allGather, *addresses, count * item_size(source.dtype), nccl.NCCL_UINT8)
        else:
            reduce = self._comm.reduceScatter if kind == SUM_SCATTER else self._comm.allReduce
            type_ = getattr(nccl, f"NCCL_{NUMPY_TYPES[source.dtype].name.upper()}")
            call = partial(
                reduce, *addresses, count, type_, nccl.NCCL_MAX if kind == ALL_MAX else nccl.NCCL_SUM
            )

        def queue(stream: int) -> None:
            try:
                call(stream)
            except nccl.NcclError as error:
                raise DeviceError(f"NCCL failed in {kind}: {error}", hint=_DEBUG_HINT) from None

        return queue


def connect(group: Group, bus: str, site: str) -> Nccl:
    """The communicator of the cards that are current on the group's ranks, which must all ask at once."""
    nccl = import_nccl()
    cards = tuple(group.share(Card(os.uname().nodename, _boot(), bus), site))
    _require_one_each(cards)
    known = _communicators(group)
    if cards not in known:
        known[cards] = _start(nccl, group, site)
    return known[cards]


def import_nccl() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*nccl library could not be loaded")
        nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise DeviceError("NCCL cannot be loaded, and collectives on a GPU need it", hint=INSTALL_HINT)
    return nccl


@cache
def _communicators(group: Group) -> dict[Sequence[Card], Nccl]:
    """Empty at first. The key has every rank's card, so all ranks find an entry, or none does."""
    return {}


def _boot() -> str:
    """Containers on different machines may have one name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


def _require_one_each(cards: Sequence[Card]) -> None:
    owners: dict[Card, int] = {}
    for rank, card in enumerate(cards):
        if (first := owners.setdefault(card, rank)) != rank:
            raise DeviceError(
                f"rank {first} and rank {rank} share the card {card.bus} of {card.host}, which NCCL refuses",
                hint="start no more ranks on a host than it has cards, and write device='gpu' with no "
                "number; or use device='cpu'",
            )


def _start(nccl: Any, group: Group, site: str) -> Nccl:
    unique_id = None
    try:
        unique_id = group.share(nccl.get_unique_id() if group.rank == 0 else None, site)[0]
        communicator = Nccl(nccl, group.size, unique_id, group.rank)
    except nccl.NcclError as cause:
        error = DeviceError(f"NCCL cannot start: {cause}", hint=_DEBUG_HINT)
        if unique_id is not None:
            _wait_or_abort(group, site, error)
        raise error from None
    group.meet(site, 1)  # all have come out of NCCL
    group.meet(site, 1)  # and none has failed, so all will keep theirs
    return communicator


def _wait_or_abort(group: Group, site: str, error: DeviceError) -> None:
    """The others may never come out of NCCL."""
    watchdog = threading.Timer(PATIENCE, group.abort, [error])
    watchdog.start()
    try:
        group.meet(site, 1)
    finally:
        watchdog.cancel()
