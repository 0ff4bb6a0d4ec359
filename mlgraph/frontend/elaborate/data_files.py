"""What `load` gives. The array stays in its file, and the IR holds only where to find it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlgraph.core.conversion import require_convertible
from mlgraph.core.elements import ELEMENTS, dtype_of, is_inexact
from mlgraph.core.signature import SPARSE_PARTS, Dense, FileArray, Sparse
from mlgraph.core.sparse import CompressedMatrix, is_scipy_sparse
from mlgraph.exec.storage.file_versions import FileVersions
from mlgraph.exec.storage.files import SUFFIXES, float_tensor_type, names_no_type, read_array
from mlgraph.frontend.elaborate.namespace import Namespace
from mlgraph.frontend.library.sparse import from_parts
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.environment import DataSource, Environment
from mlgraph.frontend.tensors.values import Cell, SparseMatrix


class DataFiles(DataSource):
    def __init__(self, versions: FileVersions, files_read: dict[str, str]) -> None:
        self._versions, self._files_read = versions, files_read
        self._loaded: dict[tuple[str, str, str | None], Cell | SparseMatrix] = {}

    def load(self, environment: Environment, path: str, name: str, dtype: str | None) -> Cell | SparseMatrix:
        if dtype is None and names_no_type(path) and environment.default_float != "f32":
            dtype = environment.default_float
        return self._value(self.absolute(environment.file, path), name, dtype)

    def as_declared(self, value: Any, dtype: str) -> Any:
        """Where a bare `load` of text goes straight into an f64, it is not rounded to f32 on the way."""
        if dtype == "f64" and isinstance(value, Cell | SparseMatrix):
            for (file, name, given), loaded in self._loaded.items():
                if given is None and names_no_type(file) and _is_same(loaded, value):
                    return self._value(file, name, dtype)
        return value

    def named_in(self, namespace: Namespace, consts: Iterable[object]) -> set[str]:
        """The data files that a source file or the new values of consts spell out, used yet or not."""
        nodes = syntax.nodes_in(list(namespace.declarations.values()))
        values = [*consts, *(node.value for node in nodes if isinstance(node, syntax.Literal))]
        paths = (each for each in values if isinstance(each, str) and each.lower().endswith(SUFFIXES))
        return {self.absolute(namespace.file, path) for path in paths}

    def absolute(self, source_file: str, path: str) -> str:
        return os.path.normpath(Path(self._versions.directory, source_file).parent / path)

    def _value(self, file: str, name: str, dtype: str | None) -> Cell | SparseMatrix:
        key, versions = (file, name, dtype), self._versions
        if key not in self._loaded:
            if key not in versions.types:
                with versions.unchanged(file):
                    type_ = _type_of(*key)
                    versions.digest(file)
                versions.types[key] = type_
            self._files_read[file] = versions.digest(file) or ""
            self._loaded[key] = _cells(versions.types[key], *key)
        return self._loaded[key]


def _is_same(a: Cell | SparseMatrix, b: Cell | SparseMatrix) -> bool:
    """A `const` gives a matrix's cells a new wrapper."""
    return a.parts == b.parts if isinstance(a, SparseMatrix) and isinstance(b, SparseMatrix) else a is b


def _type_of(file: str, name: str, dtype: str | None) -> Dense | Sparse:
    if (dtype is None or is_inexact(dtype)) and (floats := float_tensor_type(file, name)):
        return floats._replace(dtype=dtype or ELEMENTS[floats.dtype].read_as)  # any value will fit
    content = read_array(file, name, exact=dtype is not None)
    if is_scipy_sparse(content):
        type_ = CompressedMatrix(content, file).type
        if dtype is not None:
            require_convertible(content.tocsr().data, dtype, file)
        return type_._replace(dtype=dtype or type_.dtype)
    if dtype is not None:
        require_convertible(content, dtype, f"{name} in {file}" if name else file)
    return Dense(dtype or dtype_of(content.dtype) or "", content.shape)


def _cells(type_: Dense | Sparse, file: str, name: str, dtype: str | None) -> Cell | SparseMatrix:
    def cell(type_: Dense, key: str) -> Cell:
        symbol = f"{file}:{key}" if dtype is None else f"{file}:{key}:{dtype}"
        return Cell(symbol, *type_, constant=True, file=FileArray(file, key))

    if isinstance(type_, Sparse):
        return from_parts(type_, {part: cell(type_.part(part), f":{part}") for part in SPARSE_PARTS})
    return cell(type_, name)
