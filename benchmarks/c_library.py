"""Exports one call of a model, builds the library as its header says, and calls that through ctypes."""

from __future__ import annotations

import ctypes
import shlex
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlgraph.api.arguments import Arguments
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.core.signature import SIZE_PREFIX, SPARSE_PARTS
from mlgraph.standalone import Library
from mlgraph.standalone.building import build_command
from mlgraph.standalone.interface import Function, Matrix

NAME = "net"
PLAIN = ("-fno-openmp-simd", "-UMLG_OPENMP_SIMD")  # which undo the header's flags, as in `cc -O2 fit.c`


def write(library: Library, folder: Path) -> None:
    for name, content in library.files().items():
        with (folder / name).open("wb") as file:
            file.writelines(content)


def build(library: Library, folder: Path, flags: Sequence[str] = (), compiler: str = "cc") -> Path:
    words = shlex.split(build_command(library.interface, f"{NAME}.c"))[1:]
    words = [
        x for word in words for x in (scipy_openblas() if word == "-lopenblas" else [word]) if x != "main.c"
    ]
    output = folder / f"{NAME}.so"
    subprocess.run([compiler, *words, *flags, "-shared", "-fPIC", "-o", output], cwd=folder, check=True)
    return output


def scipy_openblas() -> list[str]:
    """The flags that link the very LAPACK that the `cpu` device calls."""
    import scipy

    path = next(Path(scipy.__file__).parents[1].glob("scipy.libs/libscipy_openblas*"))
    return ["-DMLG_LAPACK_PREFIX=scipy_", str(path), f"-Wl,-rpath,{path.parent}"]


class CModel:
    def __init__(self, function: Function, built: Path, threads: int) -> None:
        self.function, self._library = function, ctypes.CDLL(str(built))
        create = self._own("create", ctypes.c_void_p)
        self._model = ctypes.c_void_p(create(bytes(built.with_suffix(".bin")), threads))
        if not self._model:
            raise RuntimeError(self.error)

    @property
    def error(self) -> str:
        return self._own("error", ctypes.c_char_p)(self._model).decode()

    def state(self, name: str) -> bytes:
        size = ctypes.c_size_t()
        address = self._own("state", ctypes.c_void_p)(self._model, name.encode(), ctypes.byref(size))
        return ctypes.string_at(address, size.value)

    def room_for_results(self) -> list[np.ndarray]:
        return [np.empty(x.room, NUMPY_TYPES[x.dtype]) for x in self.function.results]

    def call(
        self, arguments: Arguments, results: Sequence[np.ndarray], repeats_matrices: bool = False
    ) -> Callable[[], int]:
        """A call that is ready to make, for as long as these arrays live."""

        def value(name: str) -> np.ndarray:
            return arguments.arrays([name])[name]

        words = [ctypes.c_int64(int(value(SIZE_PREFIX + each.title))) for each in self.function.sizes]
        for each in self.function.arguments:
            if isinstance(each, Matrix):
                parts = (value(f"{each.title}.{part}") for part in SPARSE_PARTS[:3])
                words += (None if repeats_matrices else _pointer(part) for part in parts)
            else:
                words.append(_pointer(value(each.title)))
        return partial(
            self._own(self.function.graph, ctypes.c_int), self._model, *words, *map(_pointer, results)
        )

    def close(self) -> None:
        self._own("destroy", None)(self._model)

    def _own(self, name: str, result: Any) -> Any:
        function = self._library[f"{NAME}_{name}"]
        function.restype = result
        return function


def _pointer(array: np.ndarray) -> ctypes.c_void_p:
    return array.ctypes.data_as(ctypes.c_void_p)
