"""The builder that `vmap` copies ops with."""

from __future__ import annotations

from xdsl.ir import Block, Operation

from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import Builder, EmptyOp, IotaOp
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value


class Rows(Builder):
    """The copy of a value that varies has the rows as its first axis. That of a shared one has its type."""

    def __init__(
        self, block: Block, count: int, varying: set[Value], before: Operation | None = None
    ) -> None:
        super().__init__(block, before)
        self.count, self.varying = count, varying
        self.copies: dict[Value, Value] = {}
        self.mask: Value | None = None  # the rows that run what is being built, if not all do
        self.masked_writes: set[Op] = set()  # those that must leave the other rows as they are

    def nested(self, block: Block, mask: Value | None) -> Rows:
        inner = Rows(block, self.count, self.varying, self.before if block is self.block else None)
        inner.copies, inner.masked_writes, inner.mask = self.copies, self.masked_writes, mask
        inner.location, inner.pin = self.location, self.pin
        return inner

    def copy_of(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def stacked(self, value: Value) -> Value:
        """The copy with an axis for the rows, whether or not it varies."""
        copy, type_ = self.copy_of(value), value.type.shaped((self.count, *value.type.shape))
        if value in self.varying:
            return copy
        if (number := uniform_value(copy)) is not None:
            return self.full(type_, number)
        return (
            self.add(EmptyOp(type_)) if isinstance(copy.owner, EmptyOp) else self.broadcast(copy, type_.shape)
        )

    def shaped_like(self, value: Value, receiver: Value) -> Value:
        return self.stacked(value) if receiver in self.varying else self.copy_of(value)

    def spread(self, leading: Value, like: Value) -> Value:
        """A tensor that has the first axes of another, repeated along the rest."""
        shape, own = like.type.shape, leading.type.shape
        return self.broadcast(self.reshape(leading, own + (1,) * (len(shape) - len(own))), shape)

    def select(self, condition: Value, chosen: Value, other: Value | float) -> Value:
        return self.map("where", self.spread(condition, chosen), chosen, other)

    def masked(self, x: Value, other: Value | float = 0) -> Value:
        """With something else in the rows that do not run."""
        return x if self.mask is None else self.select(self.mask, x, other)

    def narrowed(self, condition: Value) -> Value:
        """True where this is and the row runs."""
        return (
            condition if self.mask is None else self.map("and", condition, self.spread(self.mask, condition))
        )

    def if_any_runs(self, shared: Value) -> Value:
        """The value, or zero if no row runs."""
        return shared if self.mask is None else self.select(self.reduce(self.mask, "max", [0]), shared, 0)

    def positions(self, count: int, step: int) -> Value:
        return self.map("multiply", self.add(IotaOp(count)), step)
