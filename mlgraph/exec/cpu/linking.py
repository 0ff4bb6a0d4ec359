"""Loads a custom kernel so that it calls the libraries that it names.

Left alone, the dynamic loader looks for a function in the process first, and would find the C library's
`step` or `gamma` before the user's. And it takes any loaded library of the right name, from whatever folder.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlgraph.core.errors import CompileError
from mlgraph.exec.cpu.loader import address_of, load_private, unmap_when_unused
from mlgraph.exec.diagnostics import UserLine, linked_libraries


class _OwnLibrariesFirst(ctypes.CDLL):
    def __init__(self, path: str) -> None:
        super().__init__(path, getattr(os, "RTLD_DEEPBIND", 0))  # macOS always binds so


def load_linked(binary: bytes, spare_folder: Path | None, lines: Sequence[UserLine]) -> ctypes.CDLL:
    # By its path a library loads even if no file has the name that it gives itself.
    by_path = {}
    for path in filter(os.path.isabs, linked_libraries(lines)):
        with suppress(OSError):  # it may need the others. If it is broken, the next load says how
            by_path[path] = unmap_when_unused(ctypes.CDLL(path))
    # The first copy brings in the libraries as usual, so that they share the process's allocator.
    _, kernel = (load_private(binary, spare_folder, kind) for kind in (ctypes.CDLL, _OwnLibrariesFirst))
    process = ctypes.CDLL(None)
    for title, place, text in lines:
        for name in re.findall(r"\b(\w+) *\(", text, re.ASCII):
            meant = {address_of(each[name]): path for path, each in by_path.items() if hasattr(each, name)}
            is_linked = meant and hasattr(kernel, name) and not hasattr(process, name)
            if is_linked and address_of(kernel[name]) not in meant:
                raise CompileError(
                    f"the kernel {title} would get '{name}' from a library other than {min(meant.values())}",
                    place,
                    hint="a process holds one library of each name (its soname): rename one of them",
                )
    return kernel
