"""Gives an attention with run-time sizes the masks that keep its padding out. A schedule reads them back."""

from __future__ import annotations

import math
from functools import cache

from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.tensor import Builder, MapOp
from mlgraph.dialects.tensor.padding import Axes, inside, masked
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.layout import Laid
from mlgraph.transforms.attention.matching import Formula, Match


def mask_padding(match: Match) -> None:
    """A logit of the padding becomes -inf, and its weights 0, whatever they are shifted or multiplied by."""
    builder, scores = Builder.replacing(match.work[-1]), match.first.type
    conditions = [inside(builder, each, match.first.value) for each in match.extents]

    @cache
    def chosen(formula: Formula, fill: float) -> Formula:
        for condition in conditions:
            number = builder.full(scores, fill)
            op = builder.map("where", condition, number, number).owner
            assert isinstance(op, MapOp)
            formula = Formula(op, (Laid(condition, match.layout), formula, Laid(number, match.layout)))
        return formula

    for op, own in match.readers.items():
        weights = own.weights and chosen(own.weights, 0)
        match.readers[op] = own._replace(logits=chosen(own.logits, -math.inf), weights=weights)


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
            result = masked(builder, result, extent, fn)
    return result
