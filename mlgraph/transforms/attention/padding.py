"""Gives an attention with run-time sizes the masks that keep its padding out. A schedule reads them back.

They replace the masks among its scores. That is right only for an extent whose outside no reader sees. After
`s[:, :n] = q @ k.T`, say, what lies outside is data like any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from mlgraph.dialects.base import Op
from mlgraph.dialects.elementwise import IN_EXTENT
from mlgraph.dialects.tensor import Builder, CastOp, ContractOp, MapOp, ReduceOp, ReshapeOp, TransposeOp
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.tensor.padding import (
    Axes,
    Extent,
    Extents,
    axes_of,
    inside,
    is_padding_mask,
    mask_of,
    masked,
)
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.layout import Laid
from mlgraph.transforms.attention.matching import Formula, Match, Refusal, comes_from

_ANYTHING = object()
_FILLED = "a slice of run-time length leaves other values among its scores"


class _Outside(NamedTuple):
    """What a tensor of scores holds outside of extents, which are in the first product's terms."""

    fills: Mapping[Extent, object]  # a number, or anything. An extent with data outside it has no entry
    turns: tuple[Axes, ...] = ()  # the transposes since that product

    def at_first(self, extent: Extent) -> Extents:
        extents: Extents = (extent,)
        for axes in reversed(self.turns):
            extents = axes.inverse.moved(extents)
        return extents


def padding_of(match: Match) -> Extents:
    """The extents of the first product, outside of which no score matters."""
    outside = {match.first.value: _Outside({})}
    seen: dict[Extent, None] = {}
    cleared: set[Extent] = set()
    for op in match.work:
        own = [outside[each] for each in op.inputs if each in outside]
        if not own or op in match.readers:
            continue
        fills, turns = own[0]
        if isinstance(op, TransposeOp):
            turns = (*turns, axes_of(op))
        elif isinstance(op, MapOp) and not is_padding_mask(op):
            may_clear = op.fn.data == "where" and comes_from(IN_EXTENT, op.inputs[0])
            fills = {x: y for each in own for x, y in each.fills.items() if y is _ANYTHING and not may_clear}
        for where in _skipped_masks(op, match, outside):
            mask = mask_of(where)
            assert mask is not None
            if not (extents := own[0].at_first(mask.extent)) and not mask.is_hint:
                raise Refusal(_FILLED)
            seen |= dict.fromkeys(extents)
            cleared.update(() if mask.is_hint else extents)
            if where is op:
                fill = _ANYTHING if mask.is_hint else uniform_value(op.inputs[2])
                kept = {x: y for x, y in fills.items() if mask.is_hint or y in (fill, _ANYTHING)}
                fills = kept | dict.fromkeys(extents, fill)
        outside[op.value] = _Outside(fills, turns)
    unseen = tuple(x for x in seen if all(_ignores(op, x, match, outside) for op in match.readers))
    if cleared.difference(unseen):
        raise Refusal(_FILLED)
    return unseen


def _skipped_masks(op: Op, match: Match, scores: Mapping[Value, _Outside]) -> Iterator[Op]:
    """The op itself, or those on the numbers for each query that it reads."""
    if is_padding_mask(op):
        yield op
        return
    for value in op.inputs:
        while value not in scores and is_padding_mask(where := value.owner) and where in match.work:
            assert isinstance(where, Op)
            yield where
            value = where.inputs[1]


def _ignores(
    op: ReduceOp | ContractOp, extent: Extent, match: Match, outside: Mapping[Value, _Outside]
) -> bool:
    side, scores = next((n, outside[each]) for n, each in enumerate(op.inputs) if each in outside)
    _, queries, keys = match.frame
    fill, step = scores.fills.get(extent), queries if match.keys_are_rows else 1
    if extent.stride < step * keys and extent.stride * extent.bound > step:  # along the keys
        return fill == (-math.inf if isinstance(op, ReduceOp) and op.kind.data == "max" else 0)
    if fill is _ANYTHING or not isinstance(op, ContractOp):
        return fill is _ANYTHING
    extents: Extents = (extent,)
    for axes in (*scores.turns, Axes.of_product(op, side)):
        extents = axes.moved(extents)
    return any(each in extents for each in _hints_behind(op.value))


def _hints_behind(value: Value) -> Iterator[Extent]:
    """Those that every reader of the value comes after."""
    while len(users := {use.operation for use in value.uses}) == 1:
        (op,) = users
        if not (isinstance(op, ReshapeOp | CastOp) or (isinstance(op, MapOp) and is_padding_mask(op))):
            return
        if (mask := mask_of(op)) and mask.is_hint:
            yield mask.extent
        value = op.value


def mask_padding(match: Match, extents: Extents) -> None:
    """A logit of the padding becomes -inf, and its weights 0, whatever they are shifted or multiplied by."""
    builder, scores = Builder.replacing(match.work[-1]), match.first.type
    conditions = [inside(builder, each, match.first.value) for each in extents]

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


def with_masks(
    builder: Builder, match: Match, extents: Extents, x: Value, fns: Sequence[str], of_keys: bool = False
) -> Value:
    """Masks for the padding of a tensor with a row for each query, or for each key, of each batch."""
    (batches, queries, keys), own = match.frame, match.first.sizes[0]
    frame = own, batches // own, queries, keys
    order = (0, 1, 3, 2) if match.keys_are_rows else (0, 2, 1, 3)
    extents = Axes(tuple(frame[n] for n in order), frame, dict(enumerate(order))).moved(extents)
    shape = batches, keys if of_keys else queries, x.type.shape[-1]
    for fn, extent in product(fns, Axes(match.frame, shape, {0: 0, 1 + of_keys: 1}).moved(extents)):
        x = masked(builder, x, extent, fn)
    return x
