"""What format 2 adds to a checkpoint: for each rank but the first, how its state differs from rank 0's."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlgraph.exec.storage.tensor_file import Tensor, TensorFile

_RANKS = "mlgraph.ranks"  # in the metadata: a JSON list with an object for each rank
_TENSOR = re.compile(r"rank:([1-9][0-9]{0,8}):(.*)", re.DOTALL)


class Part(NamedTuple):
    """A rank's state is rank 0's, with these changes."""

    tensors: Mapping[str, Tensor]
    lacks: Sequence[str]  # slots that only rank 0 has
    position: int | None  # of its generator, unless that is rank 0's


class SavedPart(NamedTuple):
    tensors: dict[str, str]  # for each state, its name in the file
    lacks: Sequence[str]
    position: int | None


def encode_parts(parts: Sequence[Part]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    tensors = {
        f"rank:{rank}:{name}": each for rank, part in enumerate(parts) for name, each in part.tensors.items()
    }
    notes = [
        ({"lacks": part.lacks} if part.lacks else {})
        | ({} if part.position is None else {"random_position": part.position})
        for part in parts
    ]
    return tensors, {_RANKS: json.dumps(notes)}


def saved_parts(file: TensorFile) -> list[SavedPart]:
    """One for each rank that saved the file, or none if they all had the same state."""
    if _RANKS not in file.metadata:
        return []
    with file.naming_faults():
        notes = [{**each} for each in json.loads(file.metadata[_RANKS])]
        parts = [SavedPart({}, each.get("lacks", []), each.get("random_position")) for each in notes]
        for _, lacks, position in parts:
            if not (isinstance(lacks, list) and all(isinstance(name, str) for name in lacks)):
                raise ValueError("what a rank lacks is not a list of names")
            if position is not None and not (type(position) is int and -(2**63) <= position < 2**63):
                raise ValueError("the generator's state is out of range")
        for match in filter(None, map(_TENSOR.fullmatch, file.names)):
            if int(match[1]) >= len(parts):
                raise ValueError(f"it has {match[0]}, but lists {len(parts)} ranks")
            parts[int(match[1])].tensors[match[2]] = match[0]
    return parts


def first_names(file: TensorFile) -> list[str]:
    """Those of rank 0's tensors, which in any other file are all."""
    return [name for name in file.names if not (_RANKS in file.metadata and _TENSOR.fullmatch(name))]
