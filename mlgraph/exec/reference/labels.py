"""Arrays with a label on each element, which travels as the element does.

A label is a whole number that f32 holds exactly, and 0 by default. Where labels meet, the largest stays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlgraph.core.collectives import ALL_GATHER, SUM_SCATTER
from mlgraph.core.elements import Array, has_floats
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import (
    CastOp,
    CollectiveOp,
    ConcatenateOp,
    ContractOp,
    ConvolutionOp,
    GatherOp,
    MapOp,
    PadOp,
    ReduceOp,
    Scan,
    ScatterOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import View


class Labelled(np.ndarray[Any, Any]):
    labels: Array


def inherited(op: Op, operands: Sequence[Array]) -> Any:
    """For each element of the result, the largest label among the elements that it is made from."""
    if not any(isinstance(each, Labelled) for each in operands):
        return np.float32(0)
    labels = [labels_of(each) if has_floats(each) else each for each in operands]
    if isinstance(op, ScatterOp) and op.kind.data != "set":
        merged = labels[0].copy()
        places: Any = (*[slice(None)] * op.axis.data, labels[1])
        np.maximum.at(merged, places, labels[2])
        return merged
    if isinstance(op, PadOp):  # whose fill is no label
        return np.where(op.evaluate(np.zeros_like(labels[0])) == 0, op.evaluate(*labels), 0)
    if isinstance(op, View | UpdateOp | ConcatenateOp | GatherOp | ScatterOp):
        return op.evaluate(*labels)
    if isinstance(op, MapOp | CastOp):
        is_choice = isinstance(op, MapOp) and op.fn.data == "where"
        return op.evaluate(*labels) if is_choice else np.maximum.reduce(labels)
    if isinstance(op, ReduceOp):
        return labels[0].max(op.axes.data, initial=0)
    if isinstance(op, Scan):
        return np.maximum.accumulate(labels[0], op.axis.data)
    if isinstance(op, ContractOp):
        return np.maximum(*(each.max(axis, keepdims=True, initial=0) for each, axis in zip(labels, (-1, -2))))
    if isinstance(op, ConvolutionOp):
        return _in_windows(op, *labels)
    return max(labels_of(each).max(initial=0) for each in operands)


def exchanged(op: CollectiveOp, counterparts: Sequence[Array], rank: int) -> Array:
    """The labels of one result on one rank, from those of that operand on each."""
    stack, kind = np.stack(counterparts), op.kind.data
    return np.asarray(stack if kind == ALL_GATHER else stack.max(0)[rank if kind == SUM_SCATTER else ...])


def _in_windows(op: ConvolutionOp, x: Array, filter_: Array) -> Any:
    """There are few different labels, so each is looked for by a convolution of its own."""
    largest = np.zeros(op.type.shape, np.float32)
    for label in np.union1d(x, filter_):
        in_x, in_filter = ((each == label).astype(np.float32) for each in (x, filter_))
        found = op.evaluate(in_x, np.ones_like(in_filter)) + op.evaluate(np.ones_like(in_x), in_filter)
        largest[found > 0] = label
    return largest


def labels_of(array: Array) -> Array:
    return array.labels if isinstance(array, Labelled) else np.broadcast_to(np.float32(0), array.shape)


def with_labels(array: Array, labels: Array) -> Array:
    labelled = array.view(Labelled)
    labelled.labels = labels
    return labelled
