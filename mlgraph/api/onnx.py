"""An ONNX model as a program: the text that `mlgraph import` writes, with the weights kept in the cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlgraph.api.source import TextSource, _compiler_version
from mlgraph.core.elements import Array
from mlgraph.core.errors import InputError
from mlgraph.exec.storage.cache import Cache, key_of
from mlgraph.exec.storage.checkpoint import Checkpoint, write_checkpoint

KEPT_BYTES = 4 << 30  # of weights in the cache, beside those of the model being loaded


class OnnxSource(TextSource):
    def __init__(
        self, path: str | os.PathLike[str], consts: Mapping[str, Any], cache: Cache, ranks: int
    ) -> None:
        path = os.fspath(path)
        if cache.directory is None:
            self._scratch = tempfile.TemporaryDirectory(prefix="mlgraph-")  # lives as long as the model
            folder = Path(self._scratch.name)
        else:
            folder = cache.directory / "weights"
        super().__init__(path, _translated(path, folder, cache), consts, cache, ranks)
        self.outline = self.outline._replace(graphs={"main": self.outline.graphs["main"]})


def content_of(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def write_weights(path: Path, arrays: Mapping[str, Array]) -> None:
    if arrays:
        write_checkpoint(path, Checkpoint(arrays))


def _translated(path: str, folder: Path, cache: Cache) -> str:
    """A warm start finds the text and the weights again, and does not import `onnx`."""
    content = content_of(path)
    key = key_of("onnx", os.path.abspath(path), content)
    entry = key_of(key, _compiler_version())
    if (stored := cache.get(entry)) is not None:
        text, external, weights, digest = pickle.loads(stored)  # the cache's own entry, which it has verified
        if _weights_file(folder, key, external) == weights and _digest(weights) == digest:
            with contextlib.suppress(OSError):
                os.utime(weights)
            return str(text)

    from mlgraph.frontend.importers.onnx import read_model, translate

    model, external = read_model(path, content)
    weights = _weights_file(folder, key, external)
    translation = translate(model, path, str(weights))
    with contextlib.suppress(OSError):  # writing into the folder reports it
        folder.mkdir(mode=0o700, exist_ok=True)
    _trim(folder)
    write_weights(weights, translation.arrays)
    cache.put(entry, pickle.dumps((translation.text, external, weights, _digest(weights))))
    return translation.text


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
