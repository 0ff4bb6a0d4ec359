"""Checkpoints: a safetensors file with a tensor for each state and slot, and the rest in its metadata."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mlgraph.elements import Array
from mlgraph.errors import Error, InputError
from mlgraph.files import tensor_in

FORMAT_VERSION = 1
_VERSION, _SEED, _POSITION = "mlgraph.format", "mlgraph.random_seed", "mlgraph.random_position"


class Checkpoint(NamedTuple):
    arrays: Mapping[str, Array]
    seed: int | None = None
    position: int | None = None


def write_checkpoint(path: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    from safetensors.numpy import save

    numbers = {_VERSION: FORMAT_VERSION, _SEED: checkpoint.seed, _POSITION: checkpoint.position}
    metadata = {key: str(number) for key, number in numbers.items() if number is not None}
    write_atomically(path, save(dict(checkpoint.arrays), metadata))


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Whatever stops this process, the path holds the old content or the new."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                os.chmod(draft, target.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A safetensors file from elsewhere, with no version, is read as tensors alone."""
    from safetensors import safe_open

    try:
        Path(path).open("rb").close()  # for the system's own words on why it cannot be read
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata.get(_VERSION, FORMAT_VERSION))) > FORMAT_VERSION:
                message = f"{path} has format {version}, and this mlgraph reads up to {FORMAT_VERSION}"
                raise InputError(message, hint="upgrade mlgraph")
            seed, position = (int(metadata[key]) if key in metadata else None for key in (_SEED, _POSITION))
            if not all(-(2**63) <= number < 2**63 for number in (seed or 0, position or 0)):
                raise ValueError("the generator's state is out of range")
            names: list[str] = file.keys()
            return Checkpoint({name: tensor_in(file, Path(path), name) for name in names}, seed, position)
    except Error:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # safetensors has an error class of its own
        raise InputError(
            f"cannot read {path}: it is damaged, or is not a safetensors file ({error})"
        ) from None
