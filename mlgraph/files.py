"""Reads arrays from `.npy`, `.npz`, `.safetensors` and `.mtx` files. Nothing is ever unpickled."""

from __future__ import annotations

import codecs
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from mlgraph.elements import NUMPY_TYPES, Array, dtype_of
from mlgraph.errors import Error, InputError, did_you_mean

SUFFIXES = (".npy", ".npz", ".safetensors", ".mtx")


def read_array(path: str | Path, key: str = "") -> Any:
    """A NumPy array of one of our element types, or a SciPy sparse matrix."""
    path = Path(path)
    readers = {".npy": _read_npy, ".npz": _read_npz, ".safetensors": _read_safetensors, ".mtx": _read_mtx}
    reader = readers.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"cannot read {path}: the name must end in one of {', '.join(SUFFIXES)}")
    try:
        if path.stat().st_size == 0:
            raise InputError(f"cannot read {path}: the file is empty")
        value = reader(path, key)
    except Error:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except ImportError:
        raise InputError(f"reading {path} needs SciPy", hint="pip install scipy") from None
    except Exception as error:  # each format's reader has errors of its own for damaged files
        objects = "allow_pickle" in str(error) or "Python objects" in str(error)
        cause = "it holds Python objects, or is not an array file" if objects else f"it is damaged ({error})"
        raise InputError(f"cannot read {path}: {cause}") from None
    return as_supported(value, str(path)) if isinstance(value, np.ndarray) else value


def as_supported(array: Array, what: str) -> Array:
    """The array in the narrowest of our element types that holds it."""
    dtype = dtype_of(array.dtype)
    if dtype is None:
        raise InputError(f"{what} has element type {array.dtype}, which mlgraph does not support")
    if array.dtype.str[1:] == "u8" and array.size and int(array.max()) >= 2**63:
        raise InputError(f"{what} holds {array.max()}, which does not fit in i64")
    return array.astype(NUMPY_TYPES[dtype], copy=False)


def _read_npy(path: Path, key: str) -> Any:
    if key:
        raise InputError(f"{path} holds a single array, so it has no '{key}'")
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(path: Path, key: str) -> Any:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if not key and {"format", "shape", "data"} <= set(archive.files):
            import scipy.sparse

            return scipy.sparse.load_npz(path)
        return np.asarray(archive[_chosen(path, key, archive.files)])


def _read_safetensors(path: Path, key: str) -> Any:
    from safetensors import safe_open

    with safe_open(path, framework="numpy") as archive:
        return tensor_in(archive, path, _chosen(path, key, archive.keys()))


def tensor_in(archive: Any, path: Path, name: str) -> Array:
    """From an open safetensors file. NumPy has no bfloat16, which is the upper half of an f32."""
    dtype = archive.get_slice(name).get_dtype()
    if re.match("F[468]($|_)", dtype):
        raise InputError(f"{name} in {path} has element type {dtype}, which mlgraph does not support")
    if dtype != "BF16":
        return np.asarray(archive.get_tensor(name))
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = entry["data_offsets"]
        halves = np.fromfile(file, "<u2", (end - start) // 2, offset=start)
    return (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def _read_mtx(path: Path, key: str) -> Any:
    import scipy.io

    matrix = scipy.io.mmread(io.BytesIO(path.read_bytes().removeprefix(codecs.BOM_UTF8)))
    return matrix if matrix.dtype.kind == "c" else matrix.astype(np.float32)  # the text names no precision


def _chosen(path: Path, key: str, keys: list[str]) -> str:
    if key in keys or (not key and len(keys) == 1):
        return key or keys[0]
    listing = f"it holds {', '.join(keys[:12]) or 'nothing'}" + ", ..." * (len(keys) > 12)
    if not key:
        raise InputError(f"name one of the arrays in {path}", hint=listing)
    raise InputError(f"{path} has no array '{key}'", hint=did_you_mean(key, keys) or listing)
