"""The weights file of an exported library, which spec/export.md describes. It opens as a checkpoint."""

from __future__ import annotations

import json
import os
import struct
import zlib
from functools import partial
from typing import NamedTuple

from mlgraph.core.errors import InputError
from mlgraph.exec.storage.tensor_file import TensorFile

MAGIC, VERSION = b"\x89MLGW\r\n\x1a", 1
_LAYOUT = struct.Struct("<8sHHI16s")


class Header(NamedTuple):
    magic: bytes
    version: int
    is_saved: int  # by a library, and not written by an export
    checksum: int
    identity: bytes

    def packed(self) -> bytes:
        return _LAYOUT.pack(*self)


def header_of(path: str | os.PathLike[str]) -> Header | None:
    """None for any other file. Whoever goes on to read it reports one that cannot be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        start = file.read(_LAYOUT.size)
    return Header(*_LAYOUT.unpack(start)) if start.startswith(MAGIC) and len(start) == _LAYOUT.size else None


class ExportedWeights(TensorFile):
    """Its states. They are listed as in safetensors, but lie apart, and the constants follow them."""

    def _read_header(self) -> None:
        self._status = os.fstat(self._file.fileno())
        header, checksum = Header(*_LAYOUT.unpack(self._file.read(_LAYOUT.size))), 0
        if header.version != VERSION:
            message = f"{self.path} has format {header.version}, and this mlgraph reads up to {VERSION}"
            raise InputError(message, hint="upgrade mlgraph")
        for block in iter(partial(self._file.read, 1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
        if checksum != header.checksum:
            raise InputError(f"cannot read {self.path}: it is damaged, since its checksum is wrong")
        self._file.seek(_LAYOUT.size)
        self._entries = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        self._data_start, self.metadata = self._file.tell(), {}
