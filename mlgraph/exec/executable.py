"""What the API asks of a compiled graph, on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from mlgraph.core.elements import Array
from mlgraph.core.errors import RunError
from mlgraph.core.plan import Check
from mlgraph.core.signature import Dense
from mlgraph.exec.memory import MAPPED_FROM, room_for_vector

# Bytes of a result with run-time sizes. A larger one is a view of its vector, whose rest is never touched.
LARGEST_COPIED = 1 << 16


class Executable:
    structure: Any  # as in `Plan`
    inputs: Sequence[str]  # the arguments that it reads, by name: `x`, `xs.0`, `a.starts`
    takes_gpu_arrays = False  # an argument may be a `Resident`

    def run(self, arguments: Mapping[str, Any], keep_on_device: bool = False) -> Sequence[Any]:
        """The results, in order. Host arguments are contiguous, aligned arrays of the right types."""
        raise NotImplementedError

    def shortcut(
        self, parameters: Sequence[tuple[str, Dense]], keep_on_device: bool
    ) -> Callable[..., Any] | None:
        """A quicker way in, if there is one: it takes these arrays by position and returns the nested
        results, or NotImplemented if it is given anything else."""
        return None


def nested(structure: Any, results: Sequence[Any]) -> Any:
    if isinstance(structure, list):
        return tuple([nested(each, results) for each in structure])
    if isinstance(structure, dict):
        shape = [results[size[0]].item() if isinstance(size, list) else size for size in structure["shape"]]
        tensor = results[structure["vector"]][: prod(shape)].reshape(shape)
        return tensor.copy() if tensor.nbytes <= LARGEST_COPIED else tensor
    return results[structure] if isinstance(structure, int) else structure


def filled_up(array: Array, count: int) -> Array:
    """Its elements, and then zeros, as a vector of so many."""
    make = room_for_vector if count * array.itemsize >= MAPPED_FROM else np.zeros
    vector: Array = make((count,), array.dtype)
    vector[: array.size] = array.reshape(-1)
    return vector


def failure(check: Check, culprit: int) -> RunError:
    parts = (each.replace("{}", str(culprit)) for each in check.message.split("{{}}"))
    return RunError("{}".join(parts), check.place)
