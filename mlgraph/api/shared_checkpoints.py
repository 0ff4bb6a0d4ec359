"""How several ranks write one checkpoint, and make sure that they read the same one.

Each function is called by all the ranks, inside an activity.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mlgraph.core.elements import Array, Shape
from mlgraph.core.errors import InputError
from mlgraph.exec.ranks.group import Group
from mlgraph.exec.storage.checkpoint import Checkpoint, OpenCheckpoint, open_checkpoint, write_checkpoint
from mlgraph.exec.storage.rank_parts import Part
from mlgraph.exec.storage.tensor_file import Streamed

_PIECE_BYTES = 2 << 20  # of another rank's tensor, that rank 0 holds at a time
_ONE_FILE = "keep it on a file system that all hosts share, or copy rank 0's to each"


class _Summary(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    digest: bytes


class _Wanted(NamedTuple):
    rank: int
    name: str
    size: int  # in bytes


def write_shared(group: Group, path: str | os.PathLike[str], own: Checkpoint, title: str) -> None:
    """Rank 0 writes, and asks the others for each tensor that differs when the file gets to it."""
    # The model is not named in the activity, or two saves could each try to outlast the other.
    group.meet(f"the state{title or ' of the first model'}", zlib.crc32(title.encode()) | 1)
    _require_one_name(group, path)
    parts = _parts(group, own)
    if group.rank == 0:
        have_differences = any(each.tensors or each.lacks or each.position is not None for each in parts)
        write_checkpoint(path, own, parts if have_differences else ())
        _ask(group, None)
    else:
        while wanted := _ask(group, None):
            for _ in _pieces(group, wanted, own.arrays):
                pass


@contextmanager
def open_shared(group: Group, path: str | os.PathLike[str]) -> Iterator[OpenCheckpoint]:
    """What the file has for this rank. Each reads it for itself."""
    _require_one_name(group, path)
    _require_seen_by_all(group, path)
    with open_checkpoint(path) as checkpoint:
        _require_same_content(group, path, checkpoint)
        yield checkpoint.for_rank(group.rank, group.size)


def _require_seen_by_all(group: Group, path: str | os.PathLike[str]) -> None:
    sightings = group.share((os.path.exists(path), os.uname().nodename), "the search for the file")
    places = {is_there: f"rank {rank} on {host}" for rank, (is_there, host) in [*enumerate(sightings)][::-1]}
    if len(places) > 1:
        raise InputError(f"{path} exists for {places[True]}, but not for {places[False]}", hint=_ONE_FILE)


def _require_same_content(group: Group, path: str | os.PathLike[str], checkpoint: OpenCheckpoint) -> None:
    """Hosts that share no file system may each have a copy, and one of those may be from an earlier save."""
    if len(set(group.share(tuple(file.stamp for file in checkpoint.files), "the file's date"))) == 1:
        return
    own = [file.digest() for file in checkpoint.files], os.uname().nodename
    (first, first_host), *others = group.share(own, "the file's digest")
    for rank, (digests, host) in enumerate(others, 1):
        if digests != first:
            message = f"{path} is one file for rank 0 on {first_host}, and another for rank {rank} on {host}"
            raise InputError(message, hint=_ONE_FILE)


def _require_one_name(group: Group, path: str | os.PathLike[str]) -> None:
    """Either form may agree, since a link may lead to a different mount on each host."""
    forms = os.fsdecode(os.path.abspath(path)), os.fsdecode(os.path.realpath(path))
    (first, first_target), *others = group.share(forms, "the file's name")
    for rank, (name, target) in enumerate(others, 1):
        if name != first and target != first_target:
            raise InputError(
                f"the ranks name different files: {first} on rank 0, and {name} on rank {rank}",
                hint="one checkpoint holds the state of every rank, so give them all the same path",
            )


def _parts(group: Group, own: Checkpoint) -> list[Part]:
    summaries = {name: _summary(array) for name, array in own.arrays.items()}
    offer: Any = (summaries, own.position) if group.rank == 0 else None
    first, first_position = group.share(offer, "rank 0's digests")[0]
    differences = (
        {name: each for name, each in summaries.items() if each != first.get(name)},
        sorted(first.keys() - summaries.keys()),
        None if own.position == first_position else own.position,
    )
    return [
        Part({name: _streamed(group, rank, name, each) for name, each in differing.items()}, lacks, position)
        for rank, (differing, lacks, position) in enumerate(group.share(differences, "the differences"))
    ]


def _summary(array: Array) -> _Summary:
    return _Summary(array.dtype, array.shape, hashlib.sha256(_bytes(array).data).digest())


def _streamed(group: Group, rank: int, name: str, summary: _Summary) -> Streamed:
    wanted = _Wanted(rank, name, prod(summary.shape) * summary.dtype.itemsize)
    return Streamed(summary.dtype, summary.shape, partial(_fetch, group, wanted))


def _fetch(group: Group, wanted: _Wanted) -> Iterator[Array]:
    _ask(group, wanted)
    return _pieces(group, wanted, {})


def _ask(group: Group, wanted: _Wanted | None) -> _Wanted | None:
    """What rank 0 wants next. It wants nothing once the file is whole."""
    return group.share(wanted, "the next tensor")[0]


def _pieces(group: Group, wanted: _Wanted, arrays: Mapping[str, Array]) -> Iterator[Array]:
    """Every rank takes part, so that any of them can fail at any piece."""
    is_sender = group.rank == wanted.rank
    memory = _bytes(arrays[wanted.name]) if is_sender else np.empty(min(wanted.size, _PIECE_BYTES), np.uint8)
    for start in range(0, wanted.size, _PIECE_BYTES):
        piece = memory[start if is_sender else 0 :][: min(wanted.size - start, _PIECE_BYTES)]
        group.hand_over(piece.data, wanted.rank, "a piece of a tensor")
        yield piece


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
