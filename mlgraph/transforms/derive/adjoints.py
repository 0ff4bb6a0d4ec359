"""The gradients gathered so far, and the builder that computes more.

The terms of a half's gradient are summed in f32, as any other sum is, and rounded when the sum is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import Block, Operation

from mlgraph.core.elements import ELEMENTS
from mlgraph.dialects.tensor import Builder, ReshapeOp, SliceOp, TransposeOp, UpdateOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.write_through import is_sparse_in, write_through_view

_View = ReshapeOp | SliceOp | TransposeOp


class Adjoints(Builder):
    def __init__(self, block: Block, active: set[Value], before: Operation | None = None) -> None:
        super().__init__(block, before)
        self.active = active  # the values that depend on a variable
        self.pending: dict[Value, Value] = {}  # for each value whose op has yet to be visited

    def nested(self, block: Block) -> Adjoints:
        inner = Adjoints(block, self.active)
        inner.location, inner.pin = self.location, self.pin
        return inner

    def accumulate(self, value: Value, gradient: Value) -> None:
        if value in self.active:
            known = self.pending.get(value)
            if known is not None:
                gradient = self.map("add", self.widened(known), self.widened(gradient))
            self.pending[value] = gradient

    def take(self, value: Value, dtype: str | None = None) -> Value:
        """Remove a value's gradient, which is zero if it has none. By default it has the value's type."""
        dtype = dtype or value.type.dtype
        known = self.pending.pop(value, None)
        return self.full(value.type.typed(dtype), 0) if known is None else self.cast(known, dtype)

    def sum_dtype(self, value: Value) -> str:
        """The type in which to hand a value's gradient to a block that adds one more term."""
        return ELEMENTS[value.type.dtype].compute if value in self.pending else value.type.dtype

    def modify(self, value: Value, part: Value, add: Callable[[Value, Value], Value]) -> None:
        """Add `part` to some of a value's gradient, without touching the rest, by `add(whole, part)`.

        A view that has no gradient yet gets none, if the tensor behind it has one to add to.
        """
        views = (ReshapeOp, SliceOp, TransposeOp) if is_sparse_in(part, value) else ReshapeOp
        source, path = value, list[_View]()
        while (holder := self._holder_for(source)) is None and isinstance(source.owner, views):
            path.append(source.owner)
            source = source.owner.x
        if holder is None:
            holder, source, path = value, value, []
        whole = self.reshape(self.pending.get(holder) or self.full(holder.type, 0), source.type.shape)
        changed = self._changed(whole, path, lambda view: add(view, self.cast(part, view.type.dtype)))
        self.pending[holder] = self.reshape(changed, holder.type.shape)

    def _holder_for(self, value: Value) -> Value | None:
        """The value or a reshape of it, if one has a gradient."""
        reshapes = (use.operation.results[0] for use in value.uses if isinstance(use.operation, ReshapeOp))
        return value if value in self.pending else next((x for x in reshapes if x in self.pending), None)

    def _changed(self, whole: Value, path: Sequence[_View], change: Callable[[Value], Value]) -> Value:
        """Take the views in `path`, from its last to its first, make the change, and put them back."""
        if not path:
            return change(whole)
        *rest, view = path
        if isinstance(view, ReshapeOp):
            return self.reshape(
                self._changed(self.reshape(whole, view.type.shape), rest, change), whole.type.shape
            )
        back: TransposeOp | UpdateOp
        if isinstance(view, TransposeOp):
            order = view.order.data
            changed = self._changed(self.add(TransposeOp(whole, order)), rest, change)
            back = TransposeOp(changed, [order.index(axis) for axis in range(len(order))])
        else:
            starts, steps, offsets = view.starts.data, view.steps.data, view.run_time_offsets
            part = self.add(SliceOp(whole, starts, steps, view.type.shape, offsets))
            back = UpdateOp(whole, self._changed(part, rest, change), starts, steps, offsets)
        self.insert(back)
        return write_through_view(self, back) or back.value  # now, in case a higher derivative follows
