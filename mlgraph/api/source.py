"""Where a model's modules come from, and the cache of what is made of them."""

from __future__ import annotations

import gc
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mlgraph.core.errors import CompileError, InputError
from mlgraph.core.recursion import deep_stack
from mlgraph.core.signature import Outline, Signature
from mlgraph.exec.storage.cache import Cache, key_of
from mlgraph.exec.storage.file_versions import FileVersions, changed

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from mlgraph.frontend.elaborate.program import Program

T = TypeVar("T")


class Request(NamedTuple):
    """A call of a graph, or the starting values of its slots, or with no graph those of the states."""

    graph: str | None
    signature: Signature = ()
    initialises: bool = False
    without: tuple[str, ...] = ()  # the states or slots whose starting values are not wanted
    for_nan_search: bool = False


class Source:
    name: str
    outline: Outline
    texts: Mapping[str, str]  # of each file, for error messages
    disabled: tuple[str, ...] = ()  # the rewrites that would change what its programs mean

    @cached_property
    def versions(self) -> FileVersions:
        return FileVersions()

    @property
    def files(self) -> Iterable[str]:
        """The imports and data that it has read so far."""
        return ()

    def size_named(self, name: str) -> str:
        """The program's name for a size that the user names."""
        return name

    def module(self, request: Request) -> ModuleOp:
        """A fresh module of the tensor stage."""
        raise NotImplementedError

    def remembered(self, key: object, make: Callable[[], T]) -> T:
        """What `make` gives, perhaps from an earlier run with the same source."""
        with compiling():
            return make()


class TextSource(Source):
    def __init__(
        self, name: str, text: bytes | str, consts: Mapping[str, Any], cache_: Cache, ranks: int = 1
    ) -> None:
        self.name, self._text, self._cache, self._ranks = name, text, cache_, ranks
        self._program: Program | None = None
        self._files_of_entries: set[str] = set()
        # The program may be read long after this, and must see the very values that are in the key.
        self._consts = _pickled(consts)
        path = os.path.join(self.versions.directory, name)
        self._key = key_of(_compiler_version(), name, path, text, self._consts, ranks)
        self.outline, self.texts = self.remembered(
            "outline", lambda: (self.program.outline, self.program.sources)
        )

    @property
    def program(self) -> Program:
        if self._program is None:
            from mlgraph.frontend.elaborate.program import Program

            consts = dict(pickle.loads(self._consts))
            program = Program(self.name, self._text, consts, self.versions, self._ranks)
            for path, digest in program.files_read.items():
                if self.versions.digest(path) not in (None, digest):
                    raise changed(path)
            self._program = program
        return self._program

    @property
    def files(self) -> Iterable[str]:
        return self._files_of_entries.union(self._program.files_read if self._program else ())

    def module(self, request: Request) -> ModuleOp:
        from mlgraph.frontend.elaborate.entry import graph_module, initialiser_module

        if request.graph is None or request.initialises:
            call = (request.graph, request.signature) if request.graph else None
            return initialiser_module(self.program, call, frozenset(request.without))
        return graph_module(self.program, request.graph, request.signature, request.for_nan_search)

    def remembered(self, key: object, make: Callable[[], T]) -> T:
        entry = key_of(self._key, key)
        if (stored := self._cache.get(entry)) is not None:
            files, types, value = pickle.loads(stored)  # the cache's own entry, which it has verified
            if all(self.versions.digest(path) == digest for path, digest in files.items()):
                self._files_of_entries.update(files)
                self.versions.types |= types
                return value  # type: ignore[no-any-return]
        with compiling():
            value = make()
        files = self.program.files_read
        types = {array: type_ for array, type_ in self.versions.types.items() if array[0] in files}
        with deep_stack:
            self._cache.put(entry, pickle.dumps((files, types, value)))
        return value


def _pickled(consts: Mapping[str, Any]) -> bytes:
    if not (isinstance(consts, Mapping) and all(isinstance(name, str) for name in consts)):
        raise InputError("'consts' maps names to values", hint="write consts={'STEPS': 400}")
    try:
        return pickle.dumps(sorted(consts.items()))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(f"a const must be a number, a string, an array or a list of them: {error}") from None


@contextmanager
def compiling() -> Iterator[None]:
    """The IR is many small objects that all stay alive, so collecting garbage meanwhile only wastes time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with deep_stack:
            yield
    except RecursionError:
        raise CompileError("the program is nested too deeply to compile") from None
    finally:
        if collecting:
            gc.enable()


@cache
def _compiler_version() -> str:
    """Changes whenever a file of this package does."""
    stamps, folders = [], [os.path.dirname(os.path.dirname(__file__))]
    while folders:
        for entry in os.scandir(folders.pop()):  # at half the cost of `os.walk`, in every warm start
            if not entry.is_dir():
                status = entry.stat()
                stamps.append(f"{entry.name} {status.st_size} {status.st_mtime_ns}")
            elif entry.name != "__pycache__":
                folders.append(entry.path)
    return key_of(os.fsencode("/".join(sorted(stamps))), sys.version)
