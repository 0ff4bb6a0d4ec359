"""Gives an attention with run-time sizes the masks that keep its padding out. A schedule reads them back."""

from __future__ import annotations

import math
from functools import cache

from mlgraph.core.elements import Shape
from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.tensor import Builder, IotaOp, MapOp
from mlgraph.dialects.tensor.padding import Axes, Extent
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.layout import Laid
from mlgraph.transforms.attention.matching import Formula, Match


def mask_padding(match: Match) -> None:
    """A logit of the padding becomes -inf, and its weights 0, whatever they are shifted or multiplied by."""
    builder, scores = Builder.replacing(match.work[-1]), match.first.type
    inside = [_inside(builder, each, scores.shape) for each in match.extents]

    @cache
    def masked(formula: Formula, fill: float) -> Formula:
        for condition in inside:
            number = builder.full(scores, fill)
            op = builder.map("where", condition, number, number).owner
            assert isinstance(op, MapOp)
            formula = Formula(op, (Laid(condition, match.layout), formula, Laid(number, match.layout)))
        return formula

    for op, own in match.readers.items():
        weights = own.weights and masked(own.weights, 0)
        match.readers[op] = own._replace(logits=masked(own.logits, -math.inf), weights=weights)


def as_padded(builder: Builder, match: Match, result: Value, clears: bool) -> Value:
    """One of the composite's results, with hints for its padding.

    A query of the padding has no weights to divide by, so its gradient may be NaN. A mask `clears` that.
    """
    batches, queries, _ = match.frame
    own, rows, columns, _ = match.first.sizes
    shape = own, batches // own, queries, result.type.shape[-1]
    extents = Axes((own, rows, columns), shape, {0: 0, 1 + match.keys_are_rows: 2}).moved(match.extents)
    for fn in (IN_EXTENT, IS_NEEDED) if clears else (IS_NEEDED,):
        for extent in extents:
            result = builder.map("where", _inside(builder, extent, result.type.shape, fn), result, 0)
    return result


def _inside(builder: Builder, extent: Extent, shape: Shape, fn: str = IN_EXTENT) -> Value:
    size, stride, bound = extent
    positions = builder.add(IotaOp(bound))
    vector = builder.map(fn, positions, builder.broadcast(builder.reshape(size, ()), [bound]))
    frame = math.prod(shape) // (bound * stride), bound, stride
    return builder.reshape(builder.broadcast(builder.reshape(vector, (bound, 1)), frame), shape)
