"""The safetensors format, read and written a block at a time.

The `safetensors` package cannot read into an array, and even a slice costs a tensor's size in memory. It
writes either to memory or to a temporary file of its own, which has no lock and so could never be swept up.
The format is the length of a JSON header in eight bytes, that header, and each tensor's bytes with no gaps.
It has no type for c128, so complex tensors are written as pairs of floats, and the metadata names them.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from types import MappingProxyType
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from mlgraph.core.elements import DTYPES, NUMPY_TYPES, Array, Shape, dtype_of
from mlgraph.core.errors import InputError

METADATA = "__metadata__"  # the header's one key that is not a tensor
_COMPLEX = "mlgraph.complex"  # in the metadata: a JSON list of the tensors whose last axis holds two parts
_BLOCK_ELEMENTS = 1 << 17
_MOST_HEADER_BYTES = 100_000_000
_DTYPES = MappingProxyType({dtype.upper(): dtype for dtype in DTYPES})  # by their codes
_OTHER_FILES = (  # that are often taken for one, by their first bytes
    (b"version ", "it is a pointer of Git LFS; fetch the weights with `git lfs pull`"),
    (b"PK\x03\x04", "it is a zip archive, as torch.save and numpy.savez write"),
)


class Streamed(NamedTuple):
    """A tensor that is not in this process. Its blocks are asked for when their turn comes."""

    dtype: np.dtype[Any]
    shape: Shape
    blocks: Callable[[], Iterable[Array]]


Tensor: TypeAlias = Array | Streamed


def blocks_of(array: Array) -> Iterator[Array]:
    """Flat views that cover a contiguous array."""
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK_ELEMENTS] for start in range(0, flat.size, _BLOCK_ELEMENTS))


def bytes_of(block: Array) -> memoryview:
    """Not `block.data`, which cannot describe bfloat16."""
    return block.view(np.uint8).data


def write_tensors(file: IO[bytes], tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    codes: dict[str | None, str] = {dtype: code for code, dtype in _DTYPES.items()}
    types = {name: (each.dtype, each.shape) for name, each in tensors.items()}
    if paired := {x: (np.finfo(y).dtype, (*shape, 2)) for x, (y, shape) in types.items() if y.kind == "c"}:
        types, metadata = types | paired, {**metadata, _COMPLEX: json.dumps(sorted(paired))}
    names = sorted(types, key=lambda name: (-types[name][0].itemsize, name))  # which aligns each of them
    header: dict[str, Any] = {METADATA: dict(metadata)}
    offset = 0
    for name in names:
        dtype, shape = types[name]
        span = offset, (offset := offset + prod(shape) * dtype.itemsize)
        header[name] = {"dtype": codes[dtype_of(dtype)], "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for each in (tensors[name] for name in names):
        for block in each.blocks() if isinstance(each, Streamed) else blocks_of(np.ascontiguousarray(each)):
            file.write(bytes_of(block))


class TensorFile:
    """An open file, whose length agrees with its header. Every fault is an InputError that names it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        with self.naming_faults():
            self._file = open(path, "rb")  # noqa: SIM115
            try:
                self._read_header()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._file.close()

    @property
    def names(self) -> list[str]:
        return sorted(self._entries)

    def shape(self, name: str) -> Shape:
        with self.naming_faults():
            entry = self._entries[name]
            shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
            whole_numbers = all(type(size) is int and size >= 0 for size in shape)
            if not whole_numbers or prod(shape) * self.dtype(name).itemsize != end - start:
                raise ValueError(f"the shape of {name} does not fit its bytes")
            np.broadcast_to(0, shape)  # NumPy refuses too many axes, or a huge one beside an empty one
            return shape

    def dtype(self, name: str) -> np.dtype[Any]:
        with self.naming_faults():
            if (code := self._entries[name]["dtype"]) not in _DTYPES:
                message = f"{name} in {self.path} has element type {code}, which mlgraph does not support"
                raise InputError(message)
            return NUMPY_TYPES[_DTYPES[code]]

    def read(self, name: str) -> Array:
        array = np.empty(self.shape(name), self.dtype(name))
        self.read_into(name, array)
        return array

    def read_into(self, name: str, array: Array, convert: Callable[[Array], Array] = np.asarray) -> None:
        """Fill a contiguous array of the tensor's shape. `convert` serves one of another type."""
        with self.naming_faults():
            entry, stored_type = self._entries[name], self.dtype(name)
            self._file.seek(self._data_start + entry["data_offsets"][0])
            for target in blocks_of(array):
                block = target if target.dtype == stored_type else np.empty(target.size, stored_type)
                if self._file.readinto(bytes_of(block)) != block.nbytes:
                    raise ValueError(f"it ends within {name}")
                if block is not target:
                    with np.errstate(over="ignore"):
                        target[...] = convert(block)

    @property
    def stamp(self) -> tuple[int, int]:
        """Its size and date, which are the same on every host that shares it."""
        return self._status.st_size, self._status.st_mtime_ns

    def digest(self) -> bytes:
        with self.naming_faults():
            self._file.seek(0)
            return hashlib.file_digest(self._file, "sha256").digest()

    def require_unwritten(self) -> None:
        """Since it was opened. To replace it by a rename, as saving does, leaves the open file as it was."""
        with self.naming_faults():
            if os.fstat(self._file.fileno()).st_mtime_ns != self._status.st_mtime_ns:
                raise InputError(f"cannot read {self.path}: it was written to while it was being read")

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror or error}") from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            message = f"cannot read {self.path}: it is damaged, or is not a safetensors file ({error})"
            raise InputError(message) from None

    def _read_header(self) -> None:
        self._status = os.fstat(self._file.fileno())
        size, opening = self._status.st_size, self._file.read(8)
        if (length := int.from_bytes(opening, "little")) > min(size - 8, _MOST_HEADER_BYTES):
            causes = (cause for magic, cause in _OTHER_FILES if opening.startswith(magic))
            raise ValueError(next(causes, "it has no whole header"))
        self._data_start = position = 8 + length
        self._entries: dict[str, Any] = {**json.loads(self._file.read(length))}
        self.metadata: dict[str, str] = {**(self._entries.pop(METADATA, None) or {})}
        for name in json.loads(self.metadata.get(_COMPLEX, "[]")):
            entry = self._entries[name]
            entry.update(dtype={"F32": "C64", "F64": "C128"}[entry["dtype"]], shape=entry["shape"][:-1])
        for start, end in sorted(entry["data_offsets"] for entry in self._entries.values()):
            if self._data_start + start != position or end < start:
                raise ValueError("its tensors overlap or leave a gap")
            position = self._data_start + end
        if position != size:
            raise ValueError(f"it has {size:,} bytes, and its header describes {position:,}")
