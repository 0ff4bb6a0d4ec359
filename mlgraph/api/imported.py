"""An ONNX or Keras model as a program: what `mlgraph import` writes, with the weights kept in the cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mlgraph.api.source import Request, TextSource, _compiler_version, compiling
from mlgraph.api.suffixes import KERAS_SUFFIXES
from mlgraph.core.elements import Array
from mlgraph.core.errors import CompileError, InputError
from mlgraph.exec.storage.cache import Cache, key_of
from mlgraph.exec.storage.checkpoint import Checkpoint, write_checkpoint
from mlgraph.exec.storage.file_versions import FileVersions

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from mlgraph.frontend.importers.formats import Legend, Reading

KEPT_BYTES = 4 << 30  # of weights in the cache, beside those of the model being loaded
USE_RESOLUTION = 3600  # seconds; to note each use would have every reader hash the weights again


class TranslatedSource(TextSource):
    """Its user knows the model and not the text, so sizes and errors go by the model's names."""

    def __init__(
        self, name: str, text: str, legend: Legend, consts: Mapping[str, Any], cache: Cache, ranks: int
    ) -> None:
        super().__init__(name, text, consts, cache, ranks)
        self._legend, self._lines = legend, text.split("\n")

    def size_named(self, name: str) -> str:
        if not (size := self._legend.sizes.get(name, name)).isidentifier() and name in self._legend.sizes:
            raise InputError(f"'{name}' is a sum of sizes, so it takes no bound", hint="bound its terms")
        return size

    def module(self, request: Request) -> ModuleOp:
        try:
            return super().module(request)
        except CompileError as error:
            place = error.calls[-1][1] if error.calls else error.place
            if place and place.file == self.name:
                origin = self._legend.origin_at(self._lines[place.line - 1], place.column - 1)
                error.message += f" (in {origin})" if origin else ""
            bounded = sorted({name for each in self.outline.graphs["main"] for name, _ in each.bounds})
            # The usual hints for these are meant for someone who writes the text.
            if bounded and ("run-time" in error.message or "compile time" in error.message):
                error.hint = (
                    f"the sizes with bounds ({', '.join(bounded)}) are known only at run time; "
                    "leave out a bound, and the model is compiled once for each value of that size"
                )
            raise


class _Translation(NamedTuple):
    text: str
    legend: Legend
    weights: str
    digests: dict[str, str | None]  # of the model, the files that hold its data, and the weights


class ImportedSource(TranslatedSource):
    """A warm start finds the text and the weights again, and imports neither `onnx` nor `keras`."""

    def __init__(
        self, path: str | os.PathLike[str], consts: Mapping[str, Any], cache: Cache, ranks: int
    ) -> None:
        path = os.fspath(path)
        if cache.directory is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="mlgraph-")  # lives as long as the model
            folder = Path(self._scratch.name)
        else:
            folder = cache.directory / "weights"
        entry = key_of("imported", os.path.abspath(path), str(folder), _compiler_version())
        kept = self._if_unchanged(cache.get(entry))
        text, legend, weights, digests = kept or _translated(path, folder)
        super().__init__(path, text, legend, consts, cache, ranks)
        if not kept:
            digests[weights] = self.versions.digest(weights)
            cache.put(entry, pickle.dumps(_Translation(text, legend, weights, digests)))
        self.outline = self.outline._replace(graphs={"main": self.outline.graphs["main"]})

    def _if_unchanged(self, stored: bytes | None) -> _Translation | None:
        if stored is None:
            return None
        translation: _Translation = pickle.loads(stored)  # the cache has verified its entry
        versions = FileVersions()
        # The weights are as large as the model, and hashing lets other threads run.
        weights = threading.Thread(target=versions.digest, args=[translation.weights])
        weights.start()
        found = {
            each: FileVersions().digest(each) for each in translation.digests if each != translation.weights
        }
        weights.join()
        if found | {translation.weights: versions.digest(translation.weights)} != translation.digests:
            return None
        self.versions = versions  # so that the weights are hashed once
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(translation.weights) > USE_RESOLUTION:
                os.utime(translation.weights)
        return translation


def content_of(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_model(path: str, content: bytes) -> Reading:
    """Each importer brings its own library, so only the one that is wanted is loaded."""
    if path.lower().endswith(KERAS_SUFFIXES):
        from mlgraph.frontend.importers.keras import read
    else:
        from mlgraph.frontend.importers.onnx import read
    return read(path, content)


def write_weights(path: Path, arrays: Mapping[str, Array], durable: bool = True) -> None:
    if arrays:
        write_checkpoint(path, Checkpoint(arrays), durable=durable)


def _translated(path: str, folder: Path) -> _Translation:
    content = content_of(path)
    with compiling():
        external, translate = read_model(path, content)
        digests = {each: FileVersions().digest(each) for each in external}
        digests[os.path.abspath(path)] = hashlib.sha256(content).hexdigest()
        weights = folder / f"{key_of(digests)}.safetensors"
        imported = translate(str(weights))
    with contextlib.suppress(OSError):  # writing into the folder reports it
        folder.mkdir(mode=0o700, exist_ok=True)
    _trim(folder)
    write_weights(weights, imported.arrays, durable=False)  # their digest tells if a crash has cut them short
    return _Translation(imported.text, imported.legend, str(weights), digests)


def _trim(folder: Path) -> None:
    """Remove the weights that have gone unused for longest, until the rest fit."""
    total = 0
    with contextlib.suppress(OSError):  # another process may be trimming too
        for file in sorted(folder.iterdir(), key=lambda each: -each.stat().st_mtime):
            total += file.stat().st_size
            if total > KEPT_BYTES:
                file.unlink()
