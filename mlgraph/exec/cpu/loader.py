"""Maps compiled libraries into the process: each one once, and only while something refers to it.

The dynamic loader wants a path, but no entry of the cache will do. Its folder may be mounted `noexec`, and on
NFS or FUSE a file that is deleted while it is mapped pins its folder, or takes the process down. So what is
mapped is a private copy, which lives in memory where the system allows that.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from mlgraph.core.errors import DeviceError

# In the words of glibc, musl and macOS.
_UNDEFINED = (
    r"undefined symbol: (\w+)|: (\w+): symbol not found|[Ss]ymbol not found(?::| in flat namespace) '?_(\w+)"
)


class UndefinedSymbolError(DeviceError):
    def __init__(self, symbol: str) -> None:
        super().__init__(f"the compiled code uses '{symbol}', which no loaded library defines")
        self.symbol = symbol


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def load_shared(binary: bytes, spare_folder: Path | None, kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    """As `load_private`, unless these bytes are mapped already."""
    key = hashlib.sha256(binary).digest(), kind
    if (library := _mapped().get(key)) is None:
        library = _mapped()[key] = load_private(binary, spare_folder, kind)
    return library


def load_private(binary: bytes, spare_folder: Path | None, kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    """The library is unmapped once it, and every function taken from it, is garbage."""
    copies = [_in_memory, _on_disk] if hasattr(os, "memfd_create") else [_on_disk]
    folders = Path(os.environ.get("TMPDIR") or "/tmp"), Path("/tmp"), spare_folder
    for copy in copies:
        for folder in filter(None, folders):
            try:
                with _fresh_path(folder.absolute()) as path, copy(binary, path):
                    library = kind(str(path))
            except OSError as error:
                if match := re.search(_UNDEFINED, str(error)):
                    raise UndefinedSymbolError(match[match.lastindex or 0]) from None
                fault = error
            else:
                return unmap_when_unused(library)
    raise DeviceError(f"cannot load the compiled code: {fault}", hint=_remedy(fault))


def unmap_when_unused(library: ctypes.CDLL) -> ctypes.CDLL:
    weakref.finalize(library, _unmap, library._handle).atexit = False
    return library


@cache
def _mapped() -> weakref.WeakValueDictionary[object, ctypes.CDLL]:
    """One for the process, whose number of mappings the system limits."""
    return weakref.WeakValueDictionary()


def _unmap(handle: int) -> None:
    ctypes.pythonapi.dlclose(ctypes.c_void_p(handle))


@contextmanager
def _fresh_path(folder: Path) -> Iterator[Path]:
    """Given a path that it has seen before, the dynamic loader would answer with the old library."""
    path = folder / f"mlgraph-library.{os.urandom(6).hex()}"
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


@contextmanager
def _in_memory(binary: bytes, path: Path) -> Iterator[None]:
    with open(os.memfd_create("mlgraph"), "wb") as file:
        file.write(binary)
        file.flush()
        path.symlink_to(f"/proc/self/fd/{file.fileno()}")
        yield


@contextmanager
def _on_disk(binary: bytes, path: Path) -> Iterator[None]:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
        file.write(binary)
    yield


def _remedy(fault: OSError) -> str:
    if _is_out_of_mappings():
        return "the process holds too many compiled graphs: drop some models, or raise vm.max_map_count"
    if fault.errno or re.search("failed to map|not permitted|Permission denied|noexec", str(fault)):
        return "export TMPDIR with a folder that you can write to, and that is not mounted noexec"
    return "the compiler must build for this machine and this Python: check CC and CXX"


def _is_out_of_mappings() -> bool:
    try:
        with open("/proc/self/maps", "rb") as mappings:
            return sum(1 for _ in mappings) > 0.99 * int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return False
