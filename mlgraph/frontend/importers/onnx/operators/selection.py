"""Operators whose results have a size that the data decides, and that the shapes of their inputs bound."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, axis_of, call
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol, product
from mlgraph.frontend.importers.onnx.values import Shaped, Value


def non_zero(node: Node, x: Value) -> Result:
    if x.numbers is not None:
        return np.argwhere(x.numbers).T
    if not x.rank:
        return node.sized_by_data(f"stack(nonzero({x}[None]))[:0]", [0, None])
    return node.sized_by_data(f"stack(nonzero({x}))", [x.rank, None])


def compress(node: Node, x: Value, condition: Value, *, axis: int | None = None) -> Result:
    """The condition may be shorter than the axis, or longer."""
    if x.elements is not None and condition.numbers is not None:
        length = x.elements.size if axis is None else x.elements.shape[axis]
        return np.compress(condition.numbers[:length], x.elements, axis)
    items, shape, axis = _along(x, axis)
    mask = condition.text if condition.shape == (shape[axis],) else f"{condition}[:{shape[axis]}]"
    return node.sized_by_data(
        f"{items}[{':, ' * axis}nonzero({mask})[0]]", [*shape[:axis], None, *shape[axis + 1 :]]
    )


def unique(node: Node, x: Value, *, axis: int | None = None, sorted: Flag = 1) -> list[Result]:
    items, shape, axis = _along(x, axis)
    found = node.let("groups", call("equal_items", items, axis, in_order=(bool(sorted), True)))
    node.script.sized_by_data.add(found)
    count = Symbol(f"{found}.firsts.shape[0]")
    return [
        Shaped(f"{items}[{':, ' * axis}{found}.firsts]", [*shape[:axis], count, *shape[axis + 1 :]]),
        Shaped(f"{found}.firsts", [count]),
        Shaped(f"{found}.groups", [shape[axis]]),
        Shaped(f"{found}.counts", [count]),
    ]


def _along(x: Value, axis: int | None) -> tuple[str, tuple[Size, ...], int]:
    """The tensor, its shape and the axis. With no axis, that is the one axis of the flattened tensor."""
    if axis is None and x.rank != 1:
        return f"reshape({x}, [{x}.size])", (product(x.shape),), 0
    return x.text, x.shape, axis_of(axis or 0, x.rank)


def non_max_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: Flag = 0,
) -> Result:
    def scalar(value: Value | None, default: object) -> object:
        return default if value is None else value.bare if not value.rank else f"reshape({value}, [])"

    room = f"{scores}.shape[2]"
    if most and most.numbers is not None:  # a tighter bound for all that follows
        room = f"min({room}, {max(most.numbers.item(), 0)})"
    limits = scalar(most, 0), scalar(overlap, 0), scalar(least_score, None)
    text = call("best_boxes", boxes, scores, room, *limits, centred=(bool(center_point_box), False))
    return node.sized_by_data(text, [None, 3])


RULES: Mapping[str, Rule] = {
    "Compress": compress,
    "NonMaxSuppression": non_max_suppression,
    "NonZero": non_zero,
    "Unique": unique,
}
