"""Checkpoints: a safetensors file with a tensor for each state and slot, and the rest in its metadata.

Other libraries' weights open as checkpoints too, whether in one file or in shards that an index lists, and
so do those of an exported library.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from mlgraph.core.elements import Array
from mlgraph.core.errors import InputError
from mlgraph.core.signature import HIDDEN_STATES, RANDOM_POSITION, RANDOM_SEED
from mlgraph.exec.storage.drafts import replacing
from mlgraph.exec.storage.exported_weights import ExportedWeights, header_of
from mlgraph.exec.storage.rank_parts import Part, SavedPart, encode_parts, first_names, saved_parts
from mlgraph.exec.storage.tensor_file import METADATA, Tensor, TensorFile, write_tensors

FORMAT_VERSION = 2  # the newest. A file that has no use for it is written as format 1
_VERSION, _SEED, _POSITION = "mlgraph.format", "mlgraph.random_seed", "mlgraph.random_position"
_ESCAPED_METADATA = f"state:{METADATA}"  # the tensor of a state with the one name that safetensors reserves
_INDEX_SUFFIX = ".index.json"


class Checkpoint(NamedTuple):
    arrays: Mapping[str, Array]
    seed: int | None = None
    position: int | None = None


class SavedTensor(NamedTuple):
    file: TensorFile
    name: str

    def __str__(self) -> str:
        return f"{self.name} in {self.file.path}"


class OpenCheckpoint(NamedTuple):
    """A checkpoint whose tensors are still in its files."""

    files: Sequence[TensorFile]
    tensors: Mapping[str, SavedTensor]  # by the name of the state
    is_foreign: bool = True  # it has no version, so it holds weights alone
    seed: int | None = None
    position: int | None = None
    parts: Sequence[SavedPart] = ()  # one for each rank that saved it, if they differed

    def for_rank(self, rank: int, size: int) -> OpenCheckpoint:
        """That rank's own state, if as many ranks saved it. Otherwise rank 0's, with the parts unused."""
        if len(self.parts) != size:
            return self
        names, lacks, position = self.parts[rank]
        tensors = {name: self.tensors[name] for name in sorted(self.tensors.keys() - lacks)}
        tensors |= {state: SavedTensor(self.files[0], name) for state, name in names.items()}
        position = self.position if position is None else position
        return self._replace(tensors=tensors, position=position, parts=())


def write_checkpoint(
    path: str | os.PathLike[str], checkpoint: Checkpoint, parts: Sequence[Part] = (), durable: bool = True
) -> None:
    numbers = {_VERSION: 2 if parts else 1, _SEED: checkpoint.seed, _POSITION: checkpoint.position}
    metadata = {key: str(number) for key, number in numbers.items() if number is not None}
    tensors, notes = encode_parts(parts) if parts else ({}, {})
    _write(path, {**checkpoint.arrays, **tensors}, metadata | notes, durable)


def write_weights(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    _write(path, arrays, {"format": "pt"})  # many versions of transformers refuse a file without this


def _write(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    durable: bool = True,
) -> None:
    require_no_index(path)
    arrays = {_ESCAPED_METADATA if name == METADATA else name: x for name, x in arrays.items()}
    with replacing(path, durable) as file:
        write_tensors(file, arrays, metadata)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def open_checkpoint(path: str | os.PathLike[str]) -> Iterator[OpenCheckpoint]:
    if os.path.isdir(path):
        hint = f"name the .safetensors file in it, or the {_INDEX_SUFFIX} file of its shards"
        raise InputError(f"cannot read {path}: it is a folder", hint=hint)
    with ExitStack() as files:

        def opened(path: str | os.PathLike[str], kind: type[TensorFile] = TensorFile) -> TensorFile:
            return files.enter_context(closing(kind(path)))

        if header_of(path):
            yield _from_export(opened(path, ExportedWeights))
        else:
            yield _from_shards(Path(path), opened) if _is_index(path) else _from_file(opened(path))


def require_no_index(path: str | os.PathLike[str]) -> None:
    if _is_index(path):
        raise InputError(f"cannot write {path}: that names an index of shards", hint="write one whole file")


def _is_index(path: str | os.PathLike[str]) -> bool:
    return os.fsdecode(path).lower().endswith(_INDEX_SUFFIX)


def _from_file(file: TensorFile) -> OpenCheckpoint:
    metadata = file.metadata
    with file.naming_faults():
        if (version := int(metadata.get(_VERSION, FORMAT_VERSION))) > FORMAT_VERSION:
            message = f"{file.path} has format {version}, and this mlgraph reads up to {FORMAT_VERSION}"
            raise InputError(message, hint="upgrade mlgraph")
        seed, position = (int(metadata[key]) if key in metadata else None for key in (_SEED, _POSITION))
        if not all(-(2**63) <= number < 2**63 for number in (seed or 0, position or 0)):
            raise ValueError("the generator's state is out of range")
    tensors = {
        METADATA if name == _ESCAPED_METADATA else name: SavedTensor(file, name) for name in first_names(file)
    }
    return OpenCheckpoint([file], tensors, _VERSION not in metadata, seed, position, saved_parts(file))


def _from_export(file: TensorFile) -> OpenCheckpoint:
    seed, position = (int(file.read(x)) if x in file.names else None for x in (RANDOM_SEED, RANDOM_POSITION))
    tensors = {name: SavedTensor(file, name) for name in file.names if name not in HIDDEN_STATES}
    return OpenCheckpoint([file], tensors, False, seed, position)


def _from_shards(index: Path, opened: Callable[[Path], TensorFile]) -> OpenCheckpoint:
    homes, files, tensors = _weight_map(index), [], {}
    for shard in sorted(set(homes.values())):
        files.append(file := opened(index.parent / shard))
        for name in file.names:
            if name not in homes:
                raise InputError(f"{file.path} holds {name}, which {index} does not list")
            if homes[name] == shard:
                tensors[name] = SavedTensor(file, name)
    if absent := min(homes.keys() - tensors.keys(), default=None):
        raise InputError(f"{index} puts {absent} in {homes[absent]}, which does not hold it")
    return OpenCheckpoint(files, tensors)


def _weight_map(index: Path) -> dict[str, str]:
    """For each tensor, the file beside the index that holds it."""
    try:
        homes = {**json.loads(index.read_bytes())["weight_map"]}
    except OSError as error:
        raise InputError(f"cannot read {index}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"cannot read {index}: it is not JSON with a 'weight_map'") from None
    for name, shard in homes.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise InputError(f"{index} puts {name} in {shard!r}, which is not the name of a file beside it")
    return homes
