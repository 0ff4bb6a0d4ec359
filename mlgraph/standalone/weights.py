"""The weights file, which spec/export.md describes and runtime/weights.c reads."""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mlgraph.core.elements import Array
from mlgraph.core.plan import Plan

MAGIC, VERSION = b"\x89MLGW\r\n\x1a", 1
ALIGNMENT = 64  # of each tensor, in the file and in memory


class Weights:
    """The states by name, the consts by name, and the plans' constants by content. Each has an offset."""

    def __init__(self, name: str, plans: Sequence[Plan], values: Mapping[str, Array]) -> None:
        bound = {each.name for plan in plans for each in plan.bindings if each.role == "state"}
        declared = {x.name: x for plan in plans for x in plan.states if x.name in bound}
        ordered = sorted(declared.values(), key=lambda each: each.name)
        self.states = [each for each in ordered if not each.constant]
        self.offsets: dict[str | bytes, int] = {}
        self.size = 0
        self._parts: list[bytes | memoryview] = []
        for state in self.states:
            self._add(state.name, _bytes_of(values[state.name]))
        self.states_size, first_constant = self.size, len(self._parts)
        for const in (each for each in ordered if each.constant):
            self._add(const.name, _bytes_of(values[const.name]))
        for constant in dict.fromkeys(each for plan in plans for each in plan.constants):
            self._add(constant, constant)
        types = [(each.name, each.dtype, *map(int, each.shape)) for each in self.states]
        digest = hashlib.sha256(ascii((name, types)).encode())
        for part in self._parts[first_constant:]:
            digest.update(part)
        self.identity = digest.digest()[:16]

    def file(self) -> Iterator[bytes | memoryview]:
        checksum = 0
        for part in self._parts:
            checksum = zlib.crc32(part, checksum)
        yield struct.pack("<8sII16s", MAGIC, VERSION, checksum, self.identity)
        yield from self._parts

    def _add(self, key: str | bytes, data: bytes | memoryview) -> None:
        """An empty one takes room too, since the undo log knows a state by its address."""
        padding = -len(data) % ALIGNMENT if len(data) else ALIGNMENT
        self.offsets[key] = self.size
        self._parts += data, bytes(padding)
        self.size += len(data) + padding


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
