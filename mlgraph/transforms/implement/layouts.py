"""Finds the strides with which a library can read a slice, a transpose or a broadcast where it lies."""

from __future__ import annotations

from typing import NamedTuple

from mlgraph.dialects.index import Index, Symbol, flatten
from mlgraph.dialects.tensor import BroadcastOp, ReshapeOp, ScatterOp, SliceOp, TransposeOp, UpdateOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.types import Value
from mlgraph.transforms.kernel import views


class Layout(NamedTuple):
    """Where a batch of matrices lies in a buffer, in elements. BLAS keeps columns contiguous."""

    offset: int
    transposed: int  # 1 if the buffer holds the transpose
    leading: int  # from one stored column to the next
    stride: int  # from one matrix to the next


def where_it_lies(operand: Value, batch: int, rows: int, columns: int) -> tuple[Value, Layout]:
    """The furthest tensor behind an operand's views that BLAS can read it from."""
    shape = batch, rows, columns
    symbols = [Symbol(size) for size in shape]
    index = flatten([Index.of(each) for each in symbols], shape)
    found = operand, Layout(0, 0, columns, rows * columns)
    while isinstance(view := operand.owner, View) and not _would_outlive_source(view):
        operand, index = view.source, views.in_source(view, index, lambda _, __, size: Index.of(Symbol(size)))
        if sum(1 for _ in index.quotients()) > views.MOST_DIVISIONS:
            break
        if layout := _layout(index, *symbols):
            found = operand, layout
    return found


def repeated_axes(operand: Value) -> list[int]:
    """Those along which a broadcast makes it the same."""
    symbols = [Symbol(size) for size in operand.type.shape]
    index = flatten([Index.of(each) for each in symbols], operand.type.shape)
    while isinstance(view := operand.owner, ReshapeOp | TransposeOp | BroadcastOp):
        operand, index = view.source, views.in_source(view, index, lambda _, position, __: position)
        if sum(1 for _ in index.quotients()) > views.MOST_DIVISIONS:
            return []
    return [axis for axis, each in enumerate(symbols) if not index.mentions(each)]


def _would_outlive_source(view: View) -> bool:
    """To read a part late would force a copy of the whole, if that is updated in place."""
    users = (use.operation for use in view.source.uses)
    return isinstance(view, SliceOp) and any(isinstance(user, UpdateOp | ScatterOp) for user in users)


def _layout(index: Index, batch: Symbol, row: Symbol, column: Symbol) -> Layout | None:
    between, down, along = (index.terms.get(each, 0) for each in (batch, row, column))
    if not set(index.terms) <= {batch, row, column} or between < 0 or max(down, along) >= 2**31:
        return None
    if along == 1 and down >= column.type.size:
        return Layout(index.constant, 0, down, between)
    if down == 1 and along >= row.type.size:
        return Layout(index.constant, 1, along, between)
    return None
