"""A builder that computes each value once, and as early as it can."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import Block

from mlgraph.dialects.base import Op, block_of, ops_of
from mlgraph.dialects.kernel import (
    ApplyOp,
    ConvertOp,
    EvaluateOp,
    GuardOp,
    InsideOp,
    LiteralOp,
    LoadOp,
    WithinOp,
)
from mlgraph.dialects.types import AnyValue, Buffer, IndexType, Scalar
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.kernel.views import is_within

LARGEST_HOISTED = 32  # elements of a buffer that all rows read. More would only be spilled, by every row.


class NumberingBuilder(KernelBuilder):
    """Fusion computes a value again in each kernel that reads it. In one kernel, those become one again."""

    def __init__(self, entry: Block) -> None:
        super().__init__(entry)
        self.entry = entry
        self.read_only: set[Buffer] = set()
        self._known: ChainMap[object, Sequence[AnyValue]] = ChainMap()

    @contextmanager
    def within(self, block: Block) -> Iterator[Block]:
        self._known = self._known.new_child()
        with super().within(block):
            yield block
        self._known = self._known.parents

    @contextmanager
    def rest_when(self, condition: Scalar) -> Iterator[None]:
        """Guards the rest of the kernel, even what is computed as early as it can be."""
        before = len(self.entry.ops)
        yield
        rest = Block([self.entry.detach_op(op) for op in ops_of(self.entry)[before:]])
        self.insert(GuardOp(condition, rest, Block()))

    def insert(self, op: Op) -> Sequence[AnyValue]:
        is_pure = isinstance(op, LiteralOp | ApplyOp | ConvertOp | EvaluateOp | WithinOp | InsideOp)
        if not (is_pure or (isinstance(op, LoadOp) and op.buffer in self.read_only)):
            return super().insert(op)
        key = type(op), tuple(op.inputs), tuple(op.properties.values()), op.value.type
        if known := self._known.get(key):
            op.drop_all_references()
            return known
        is_hoisted = all(block_of(each) is self.entry for each in op.inputs) and _may_be_hoisted(op)
        (self.entry if is_hoisted else self.block).add_op(op)
        self._known.maps[-1 if is_hoisted else 0][key] = op.results
        return op.results


def _may_be_hoisted(op: Op) -> bool:
    """An index may be known to fit only under the guard that it stands in."""
    if not isinstance(op, LoadOp):
        return not isinstance(op.value.type, IndexType)
    size = op.buffer.type.size
    return is_within(op.index, size) and (size <= LARGEST_HOISTED or bool(op.index.terms))
