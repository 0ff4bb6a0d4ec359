"""An ONNX or Keras model as a program: what `mlgraph import` writes, with the weights kept in the cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlgraph.api.source import Request, TextSource, _compiler_version
from mlgraph.api.suffixes import KERAS_SUFFIXES
from mlgraph.core.elements import Array
from mlgraph.core.errors import CompileError, InputError
from mlgraph.exec.storage.cache import Cache, key_of
from mlgraph.exec.storage.checkpoint import Checkpoint, write_checkpoint

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from mlgraph.frontend.importers.formats import Legend, Reading

KEPT_BYTES = 4 << 30  # of weights in the cache, beside those of the model being loaded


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


class ImportedSource(TranslatedSource):
    def __init__(
        self, path: str | os.PathLike[str], consts: Mapping[str, Any], cache: Cache, ranks: int
    ) -> None:
        path = os.fspath(path)
        if cache.directory is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="mlgraph-")  # lives as long as the model
            folder = Path(self._scratch.name)
        else:
            folder = cache.directory / "weights"
        super().__init__(path, *_translated(path, folder, cache), consts, cache, ranks)
        self.outline = self.outline._replace(graphs={"main": self.outline.graphs["main"]})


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


def write_weights(path: Path, arrays: Mapping[str, Array]) -> None:
    if arrays:
        write_checkpoint(path, Checkpoint(arrays))


def _translated(path: str, folder: Path, cache: Cache) -> tuple[str, Legend]:
    """A warm start finds the text and the weights again, and imports neither `onnx` nor `keras`."""
    content = content_of(path)
    key = key_of("imported", os.path.abspath(path), content)
    entry = key_of(key, _compiler_version())
    if (stored := cache.get(entry)) is not None:
        text, legend, external, weights, digest = pickle.loads(stored)  # the cache has verified its entry
        if _weights_file(folder, key, external) == weights and _digest(weights) == digest:
            with contextlib.suppress(OSError):
                os.utime(weights)
            return text, legend

    external, translate = read_model(path, content)
    weights = _weights_file(folder, key, external)
    translation = translate(str(weights))
    with contextlib.suppress(OSError):  # writing into the folder reports it
        folder.mkdir(mode=0o700, exist_ok=True)
    _trim(folder)
    write_weights(weights, translation.arrays)
    cache.put(
        entry, pickle.dumps((translation.text, translation.legend, external, weights, _digest(weights)))
    )
    return translation.text, translation.legend


def _weights_file(folder: Path, key: str, external: list[str]) -> Path:
    return folder / f"{key_of(key, *map(_digest, external))}.safetensors"


def _digest(path: str | Path) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def _trim(folder: Path) -> None:
    """Remove the weights that have gone unused for longest, until the rest fit."""
    total = 0
    with contextlib.suppress(OSError):  # another process may be trimming too
        for file in sorted(folder.iterdir(), key=lambda each: -each.stat().st_mtime):
            total += file.stat().st_size
            if total > KEPT_BYTES:
                file.unlink()
