"""Where state lives between calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import numpy as np

from mlgraph.core.conversion import require_convertible
from mlgraph.core.elements import NUMPY_TYPES, Array, Shape, describe
from mlgraph.core.errors import InputError
from mlgraph.core.signature import StateDeclaration
from mlgraph.core.sparse import CompressedMatrix
from mlgraph.exec.memory import Slab, aligned_empty
from mlgraph.exec.storage.file_versions import FileVersions

_MOST_UNDO_BYTES_IN_MEMORY = 1 << 20


class Remote(Protocol):
    """A state's memory on a GPU."""

    address: int

    def upload(self, array: Array) -> None: ...

    def download(self, into: Array) -> None: ...


class Stored:
    """One state. Its memory on each device never moves, so compiled code can keep the address."""

    def __init__(
        self,
        declaration: StateDeclaration,
        versions: FileVersions,
        allocate: Callable[[str, Shape], Array] = aligned_empty,
    ) -> None:
        self.declaration, self._versions, self._allocate = declaration, versions, allocate
        self.remote: Remote | None = None
        self.current: set[str] = set()  # the devices that hold its value; none until it is first needed
        self.fits_any_shape = False  # it is a held slot that was assigned a number
        self._host: Array | None = None

    @property
    def is_computed(self) -> bool:
        """Whether its starting value comes from a program."""
        return self.declaration.fill is None and self.declaration.file is None

    @property
    def needs_computing(self) -> bool:
        return not self.current and self.is_computed

    def on_host(self) -> Array:
        array = self._host_memory()
        if "cpu" not in self.current:
            if self.remote and "gpu" in self.current:
                self.remote.download(array)
            else:
                _fill_with_starting_value(array, self.declaration, self._versions)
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

    def to_overwrite(self) -> Array:
        """Its memory on the host, which the caller fills within `Store.all_or_none`."""
        array = self._host_memory()
        self.current = {"cpu"}
        return array

    def _host_memory(self) -> Array:
        if self._host is None:
            self._host = self._allocate(self.declaration.dtype, self.declaration.shape)
        return self._host


class Store:
    def __init__(self, declarations: Iterable[StateDeclaration], versions: FileVersions) -> None:
        self._versions, declarations = versions, list(declarations)
        slab = Slab((each.dtype, each.shape) for each in declarations)
        self.states = {each.name: Stored(each, versions, slab.empty) for each in declarations}
        self.held: dict[str, Stored] = {}  # slots with a value, that no compiled graph has declared yet

    def declare(self, declarations: Sequence[StateDeclaration]) -> None:
        """Add the slots and loaded files that a graph brings."""
        for each in declarations:
            if stored := self.states.get(each.name) or self.held.get(each.name):
                _, dtype, shape, *_ = stored.declaration
                fits = shape == each.shape or stored.fits_any_shape
                if not fits or (dtype != each.dtype and each.name in self.states):
                    declared, other = describe(each.dtype, each.shape), describe(dtype, shape)
                    raise InputError(f"{each.name} is declared as {declared}, but is stored as {other}")
                if dtype != each.dtype:
                    require_convertible(stored.on_host(), each.dtype, f"the slot {each.name}")
        for each in declarations:
            if each.name not in self.states:
                self.states[each.name] = self._from_held(each)
                self.held.pop(each.name, None)

    def place_for(self, name: str, dtype: str, shape: Shape) -> Stored:
        """Where a new value of a state goes. A slot that is not declared yet is held with the given type."""
        if name in self.states:
            return self.states[name]
        declaration, old = StateDeclaration(name, dtype, shape), self.held.get(name)
        if old is None or old.declaration != declaration or old.fits_any_shape:
            self.held[name] = Stored(declaration, self._versions)
        return self.held[name]

    def read_files(self) -> None:
        """Give each state that starts from a file its value now, so that saving it later cannot fail."""
        for stored in self.states.values():
            if stored.declaration.file and not (stored.declaration.constant or stored.current):
                stored.on_host()

    def copy(self) -> Store:
        """It shares only the constants."""
        other = Store((each.declaration for each in self.states.values()), self._versions)
        for name, stored in (self.states | self.held).items():
            if stored.declaration.constant:
                other.states[name] = stored
            elif stored.current:
                twin = other.place_for(*stored.declaration[:3])
                twin.assign(stored.on_host())
                twin.fits_any_shape = stored.fits_any_shape
        return other

    def all_or_none(self, change: Callable[[], None], overwritten: Iterable[str]) -> None:
        """Make a change that may overwrite these states, and reset any. If it raises, all is put back.

        Old values wait in a temporary file, since a copy in memory would double the state. A state that has
        no value yet, or has it on a GPU, needs none.
        """
        held, everything = dict(self.held), self.states | self.held
        devices = {each: set(each.current) for each in everything.values()}
        at_risk = [everything[name] for name in overwritten if name in everything]
        devices |= {each: {"gpu"} for each in at_risk if "gpu" in each.current}
        with _set_aside([each.on_host() for each in at_risk if each.current == {"cpu"}]) as put_back:
            try:
                change()
            except BaseException:
                while True:
                    with suppress(KeyboardInterrupt):  # a second Ctrl-C must not leave half of them
                        put_back()
                        self.held = held
                        for each, current in devices.items():
                            each.current = current
                        break
                raise

    def _from_held(self, declaration: StateDeclaration) -> Stored:
        held = self.held.get(declaration.name)
        if held and held.declaration.dtype == declaration.dtype and not held.fits_any_shape:
            held.declaration = declaration
            return held
        stored = Stored(declaration, self._versions)
        if held:
            stored.assign(held.on_host())
        return stored


@contextmanager
def _set_aside(arrays: Sequence[Array]) -> Iterator[Callable[[], None]]:
    """Gives a function that puts the arrays' present values back."""
    import tempfile  # a warm start has no other use for these

    from mlgraph.exec.storage.tensor_file import blocks_of, bytes_of

    blocks = [bytes_of(block) for array in arrays for block in blocks_of(array)]

    def put_back() -> None:
        file.seek(0)
        for block in blocks:
            file.readinto(block)

    file = tempfile.SpooledTemporaryFile(_MOST_UNDO_BYTES_IN_MEMORY)  # noqa: SIM115
    try:
        try:
            for block in blocks:
                file.write(block)
            file.flush()
        except OSError as error:
            message = f"cannot set the old states aside in a temporary file: {error.strerror}"
            raise InputError(message, hint="set TMPDIR to a folder with room for them") from None
        yield put_back
    finally:
        with suppress(OSError):  # closing tries a failed write again
            file.close()


def _fill_with_starting_value(array: Array, state: StateDeclaration, versions: FileVersions) -> None:
    if state.file is None:
        assert state.fill is not None
        elements = np.frombuffer(state.fill, NUMPY_TYPES[state.dtype])
        array[...] = elements.reshape(() if elements.size == 1 else state.shape)
        return
    from mlgraph.exec.storage.files import read_array, read_into, require_shape  # most programs read none

    key = state.file.key
    with versions.unchanged(state.file.path) as path:
        if key.startswith(":"):  # a part of a sparse matrix
            part = getattr(CompressedMatrix(read_array(path, exact=True), path, state.dtype), key[1:])
            require_shape(part.shape, array.shape, path)
            array[...] = part
        else:
            read_into(array, path, key)
