"""Where a command's product goes: standard output, or a file that is replaced whole or not at all."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlgraph.cli import UsageError
from mlgraph.core.elements import dtype_of, widened
from mlgraph.core.errors import InputError

RESULT_SUFFIXES = (".npy", ".npz", ".safetensors")


def require_writable(path: str | None, others: Iterable[str | None] = ()) -> None:
    """Refuse now what would fail after the work, or would replace one of the other files."""
    if path is None or path == "-":
        return
    target = Path(os.path.realpath(path))
    if any(other and Path(os.path.realpath(other)) == target for other in others):
        raise UsageError(f"writing {path} would replace a file that this command reads")
    if target.is_dir() or path.endswith(os.sep):
        raise InputError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {Path(path).parent} does not exist")
    if not _is_stream(path) and not (
        os.access(target.parent, os.W_OK) and (not target.exists() or os.access(target, os.W_OK))
    ):
        raise InputError(f"cannot write {path}: Permission denied")


def write_text(text: str, path: str | None) -> None:
    if path is None or path == "-":
        sys.stdout.write(text)
    else:
        _write(path, text.encode(errors="backslashreplace"))


def print_results(results: Any) -> None:
    for _, value in leaves(results):
        print(value)


def require_fitting(path: str, structure: Any) -> None:
    """`structure` is how a graph's results nest."""
    count = sum(isinstance(each, int | dict) for _, each in leaves(structure))
    if count == 0:
        raise InputError(f"the graph returns no tensor to write to {path}", hint="--state saves the state")
    if count > 1 and path.lower().endswith(".npy"):
        message = f"the graph has {count} results, and {path} can hold one"
        raise InputError(message, hint="write to an .npz or .safetensors file")


def write_results(results: Any, path: str) -> None:
    arrays: dict[str, Any] = {name: each for name, each in leaves(results) if isinstance(each, np.ndarray)}
    stream = io.BytesIO()
    if not path.lower().endswith(".safetensors"):  # NumPy would read bfloat16 back as raw bytes
        arrays |= {name: widened(each) for name, each in arrays.items() if dtype_of(each.dtype) == "bf16"}
    if path.lower().endswith(".npy"):
        np.save(stream, next(iter(arrays.values())))
    elif path.lower().endswith(".npz"):
        np.savez(stream, **arrays)
    else:
        from mlgraph.exec.storage.tensor_file import write_tensors

        write_tensors(stream, arrays, {})
    _write(path, stream.getvalue())


def leaves(results: Any, name: str = "result") -> Iterator[tuple[str, Any]]:
    """Each result with its name: `result`, or `result.0`, `result.1.0` and so on."""
    if isinstance(results, tuple | list):
        for number, item in enumerate(results):
            yield from leaves(item, f"{name}.{number}")
    elif results is not None:
        yield name, results


def _is_stream(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _write(path: str, data: bytes) -> None:
    if _is_stream(path):  # such as a pipe, which must not be replaced
        Path(path).write_bytes(data)
    else:
        from mlgraph.exec.storage.checkpoint import write_atomically

        write_atomically(path, data)
