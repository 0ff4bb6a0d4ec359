"""Writes a body for several neighbouring points at once, in one thread.

The copies advance together, op by op. What is equal in all of them is computed once, and loads or stores of
neighbouring elements become one vector access. Each point's loads still come before its stores.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.gpu import VECTOR_BYTES
from mlgraph.dialects.index import Index, Variable
from mlgraph.dialects.kernel import Indexed, InsideOp, LoadOp, LocalOp, StoreOp, YieldOp, is_hint
from mlgraph.dialects.types import AnyValue, IndexType, Scalar
from mlgraph.transforms.kernel.accesses import accesses
from mlgraph.transforms.kernel.builder import KernelBuilder, writes_memory
from mlgraph.transforms.lower.gpu.thread import Thread


def vector_length(block: Block) -> int:
    """The points that fill the widest access. Bytes set it only where there is nothing wider."""
    sizes = {item_size(op.buffer.type.dtype) for op in accesses(block) if op.index.terms}
    return VECTOR_BYTES // min(sizes - {1} or sizes or {VECTOR_BYTES})


def lane_at(outer: KernelBuilder, indices: Mapping[Variable, Index]) -> KernelBuilder:
    """A copier that knows all that another does, and these indices too."""
    lane = KernelBuilder(outer.block)
    lane.values, lane.indices = dict(outer.values), {**outer.indices, **indices}
    return lane


class Lanes:
    def __init__(self, thread: Thread, lanes: Iterable[KernelBuilder]) -> None:
        self._thread, self._lanes = thread, list(lanes)

    @staticmethod
    def along(thread: Thread, variable: Variable, start: Index, count: int) -> Lanes:
        return Lanes(thread, (lane_at(thread, {variable: start + n}) for n in range(count)))

    def __iter__(self) -> Iterator[KernelBuilder]:
        """Each lane, ready to write where the thread now does."""
        for lane in self._lanes:
            lane.block = self._thread.block
            yield lane

    def __len__(self) -> int:
        return len(self._lanes)

    def values(self, old: Scalar) -> list[Scalar]:
        return [lane.values[old] for lane in self._lanes]

    def bind(self, old: AnyValue, new: Sequence[AnyValue]) -> None:
        for lane, value in zip(self._lanes, new, strict=True):
            lane.bind(old, value)

    def write(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if not isinstance(op, YieldOp) and not is_hint(op):
                self._write(op)

    def _write(self, op: Op) -> None:
        first = next(iter(self))
        if len(self) > 1 and not _is_private(op):
            if isinstance(op, LoadOp | StoreOp) and (start := self._start_of_run(op)) is not None:
                buffer = first.values[op.buffer]
                if isinstance(op, LoadOp):
                    self.bind(op.value, self._thread.load_run(buffer, start, len(self)))
                else:
                    self._thread.store_run(self.values(op.inputs[0]), buffer, start)
                return
            if self._is_uniform(op):
                first.copy(op)
                for lane, result in product(self._lanes, op.outputs):
                    if isinstance(result.type, IndexType):
                        lane.indices[result] = first.indices[result]
                    else:
                        lane.bind(result, first.values[result])
                return
        for lane in self:
            lane.copy(op)

    def _start_of_run(self, op: LoadOp | StoreOp) -> Index | None:
        if isinstance(op, StoreOp) and op.combine:
            return None
        indices = [op.index.substitute(lane.indices) for lane in self._lanes]
        return indices[0] if all(each == indices[0] + n for n, each in enumerate(indices)) else None

    def _is_uniform(self, op: Op) -> bool:
        """Whether the op only computes, and from the same operands in every lane."""
        ops = [op, *(each for block in op.blocks for each in nested_ops(block))]

        def operands(lane: KernelBuilder) -> object:
            return tuple(
                each.index.substitute(lane.indices) // (each.scale.data if isinstance(each, InsideOp) else 1)
                if isinstance(each, Indexed)
                else tuple(map(lane.values.get, each.inputs))
                for each in ops
            )

        return (
            bool(op.results) and all(map(_only_computes, ops)) and len(set(map(operands, self._lanes))) == 1
        )


def _is_private(op: Op) -> bool:
    return isinstance(op, LoadOp | StoreOp) and isinstance(op.buffer.owner, LocalOp)


def _only_computes(op: Op) -> bool:
    return not (writes_memory(op) or isinstance(op, LocalOp) or _is_private(op))
