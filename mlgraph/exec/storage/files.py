"""Reads arrays from `.npy`, `.npz`, `.safetensors` and `.mtx` files. Nothing is ever unpickled."""

from __future__ import annotations

import codecs
import io
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from mlgraph.core.conversion import as_supported
from mlgraph.core.elements import NUMPY_TYPES, Array, Shape, dtype_of, is_float, rounded_to
from mlgraph.core.errors import Error, InputError, did_you_mean
from mlgraph.core.signature import Dense
from mlgraph.exec.storage.rank_parts import first_names
from mlgraph.exec.storage.tensor_file import TensorFile

SUFFIXES = (".npy", ".npz", ".safetensors", ".mtx")


def read_array(path: str | Path, key: str = "", exact: bool = False) -> Any:
    """A NumPy array of one of our element types, or a SciPy sparse matrix.

    Text gives f32, and halves and some integers are widened, unless the caller has a type of its own in
    mind and asks for the `exact` values.
    """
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
    if value.dtype == "V2":  # the format has no bfloat16, so NumPy saves it as two raw bytes
        value = value.view(NUMPY_TYPES["bf16"])
    if names_no_type(path) and not exact and value.dtype.kind != "c":
        with np.errstate(over="ignore"):
            value = value.astype(np.float32)
    return as_supported(value, str(path), exact) if isinstance(value, np.ndarray) else value


def float_tensor_type(path: str, key: str) -> Dense | None:
    """That of a safetensors file's tensor of floats, from the header alone. None for anything else."""
    if not path.lower().endswith(".safetensors"):
        return None
    with closing(TensorFile(path)) as archive:
        name = _chosen_tensor(archive, key)
        dtype = dtype_of(archive.dtype(name)) or ""
        return Dense(dtype, archive.shape(name)) if is_float(dtype) else None


def read_into(array: Array, path: str, key: str) -> None:
    """Fill a contiguous array. Weights, which are the largest files, take no memory on the way."""

    def converted(part: Array) -> Array:
        return rounded_to(part, "bf16") if dtype_of(array.dtype) == "bf16" != dtype_of(part.dtype) else part

    if path.lower().endswith(".safetensors"):
        with closing(TensorFile(path)) as archive:
            name = _chosen_tensor(archive, key)
            require_shape(archive.shape(name), array.shape, path)
            archive.read_into(name, array, converted)
    else:
        content = read_array(path, key, exact=True)
        require_shape(content.shape, array.shape, path)
        with np.errstate(over="ignore"):
            array[...] = converted(content)


def require_shape(found: Shape, declared: Shape, path: str) -> None:
    if found != declared:
        raise InputError(f"the array in {path} has the shape {list(found)}, not {list(declared)}")


def names_no_type(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".mtx"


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
    with closing(TensorFile(path)) as archive:
        return archive.read(_chosen_tensor(archive, key))


def _read_mtx(path: Path, key: str) -> Any:
    import scipy.io

    return scipy.io.mmread(io.BytesIO(path.read_bytes().removeprefix(codecs.BOM_UTF8)))


def _chosen_tensor(archive: TensorFile, key: str) -> str:
    """A checkpoint of several ranks offers rank 0's tensors. Another's is there for those who name it."""
    return key if key and key in archive.names else _chosen(Path(archive.path), key, first_names(archive))


def _chosen(path: Path, key: str, keys: list[str]) -> str:
    if key in keys or (not key and len(keys) == 1):
        return key or keys[0]
    listing = f"it holds {', '.join(keys[:12]) or 'nothing'}" + ", ..." * (len(keys) > 12)
    if not key:
        raise InputError(f"name one of the arrays in {path}", hint=listing)
    raise InputError(f"{path} has no array '{key}'", hint=did_you_mean(key, keys) or listing)
