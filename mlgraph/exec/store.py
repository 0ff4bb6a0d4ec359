"""Where state lives between calls."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from mlgraph.elements import NUMPY_TYPES, Array, describe
from mlgraph.errors import InputError
from mlgraph.exec.memory import aligned_empty
from mlgraph.files import read_array
from mlgraph.signature import StateDeclaration
from mlgraph.sparse import CompressedMatrix


class Remote(Protocol):
    """A state's memory on a GPU."""

    address: int

    def upload(self, array: Array) -> None: ...

    def download(self, into: Array) -> None: ...


class Stored:
    """One state. Its memory on each device never moves, so compiled code can keep the address."""

    def __init__(self, declaration: StateDeclaration) -> None:
        self.declaration = declaration
        self.remote: Remote | None = None
        self.current: set[str] = set()  # the devices that hold its value; none until it is first needed
        self._host: Array | None = None

    @property
    def needs_computing(self) -> bool:
        return not self.current and self.declaration.fill is None and self.declaration.file is None

    def on_host(self) -> Array:
        array = self._host_memory()
        if "cpu" not in self.current:
            if self.remote and "gpu" in self.current:
                self.remote.download(array)
            else:
                array[...] = _starting_value(self.declaration)
            self.current.add("cpu")
        return array

    def on_gpu(self) -> Remote:
        """The caller has set `remote`."""
        assert self.remote is not None
        if "gpu" not in self.current:
            self.remote.upload(self.on_host())
            self.current.add("gpu")
        return self.remote

    def assign(self, value: Array) -> None:
        self._host_memory()[...] = value
        self.current = {"cpu"}

    def _host_memory(self) -> Array:
        if self._host is None:
            self._host = aligned_empty(self.declaration.dtype, self.declaration.shape)
        return self._host


class Store:
    def __init__(self, declarations: Iterable[StateDeclaration]) -> None:
        self.states = {each.name: Stored(each) for each in declarations}
        self.held: dict[str, Array] = {}  # slots from a checkpoint that no compiled graph has declared yet

    def declare(self, declarations: Iterable[StateDeclaration]) -> None:
        """Add the slots and loaded files that a graph brings."""
        new = [each for each in declarations if each.name not in self.states]
        for each in declarations:
            known = self.states[each.name].declaration if each.name in self.states else each
            held = self.held.get(each.name)
            if known[1:3] != each[1:3] or (held is not None and held.shape != each.shape):
                other = describe(known.dtype, known.shape if held is None else held.shape)
                raise InputError(
                    f"{each.name} is declared as {describe(each.dtype, each.shape)}, but is stored as {other}"
                )
        for each in new:
            self.states[each.name] = Stored(each)
            if each.name in self.held:
                self.states[each.name].assign(self.held.pop(each.name))


def _starting_value(state: StateDeclaration) -> Array:
    if state.file is None:
        assert state.fill is not None
        elements = np.frombuffer(state.fill, NUMPY_TYPES[state.dtype])
        return elements.reshape(()) if elements.size == 1 else elements.reshape(state.shape)
    path, key = state.file
    is_part = key.startswith(":")  # of a sparse matrix
    array: Array = (
        getattr(CompressedMatrix(read_array(path), path), key[1:]) if is_part else read_array(path, key)
    )
    if array.shape != state.shape:
        raise InputError(f"{path} has changed since the program was loaded")
    return array
