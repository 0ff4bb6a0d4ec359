"""The weights file, which spec/export.md describes and runtime/weights.c reads."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mlgraph.core.elements import Array
from mlgraph.core.plan import Plan
from mlgraph.core.signature import StateDeclaration
from mlgraph.exec.storage.exported_weights import MAGIC, VERSION, Header

ALIGNMENT = 64  # of each tensor, in the file and in memory


class Weights:
    """`offsets` has the states and consts by name, and the plans' constants by content."""

    def __init__(self, name: str, plans: Sequence[Plan], values: Mapping[str, Array]) -> None:
        bound = {each.name for plan in plans for each in plan.bindings if each.role == "state"}
        declared = {x.name: x for plan in plans for x in plan.states if x.name in bound}
        ordered = sorted(declared.values(), key=lambda each: each.name)
        self.states = [each for each in ordered if not each.constant]
        listing = _listing(self.states, values)
        self.offsets: dict[str | bytes, int] = {}
        self.size = len(listing)
        self._parts: list[bytes | memoryview] = [listing]
        for state in self.states:
            self._add(state.name, _bytes_of(values[state.name]))
        self.states_size, first_constant = self.size, len(self._parts)
        for const in (each for each in ordered if each.constant):
            self._add(const.name, _bytes_of(values[const.name]))
        for constant in dict.fromkeys(each for plan in plans for each in plan.constants):
            self._add(constant, constant)
        digest = hashlib.sha256(name.encode() + b"\0" + listing)
        for part in self._parts[first_constant:]:
            digest.update(part)
        self.identity = digest.digest()[:16]

    def file(self) -> Iterator[bytes | memoryview]:
        checksum = 0
        for part in self._parts:
            checksum = zlib.crc32(part, checksum)
        yield Header(MAGIC, VERSION, 0, checksum, self.identity).packed()
        yield from self._parts

    def _add(self, key: str | bytes, data: bytes | memoryview) -> None:
        self.offsets[key] = self.size
        self._parts += data, bytes(_room_for(len(data)) - len(data))
        self.size += _room_for(len(data))


def _room_for(size: int) -> int:
    """An empty tensor takes some too, since the undo log knows a state by its address."""
    return max(1, -(-size // ALIGNMENT)) * ALIGNMENT


def _listing(states: Sequence[StateDeclaration], values: Mapping[str, Array]) -> bytes:
    entries, at = {}, 0
    for name, dtype, *_ in states:
        span = at, at + values[name].nbytes
        entries[name] = {"dtype": dtype.upper(), "shape": values[name].shape, "data_offsets": span}
        at += _room_for(values[name].nbytes)
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(_room_for(8 + len(text)) - 8)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
