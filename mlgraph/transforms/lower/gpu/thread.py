"""What the GPU schedules share: the block of one thread's work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, reduce

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.dialects.attributes import Ints, Text
from mlgraph.dialects.gpu import (
    VECTOR_BYTES,
    BarrierOp,
    BlockIdOp,
    LoadVectorOp,
    PackOp,
    SharedOp,
    StoreVectorOp,
    ThreadIdOp,
    is_aligned,
)
from mlgraph.dialects.index import Index, Symbol, Variable, unflatten
from mlgraph.dialects.kernel import KernelOp, WithinOp
from mlgraph.dialects.types import Buffer, Scalar
from mlgraph.transforms.base import take_block
from mlgraph.transforms.kernel.builder import Carried, KernelBuilder, remove_unused
from mlgraph.transforms.kernel.extents import Count, Limits, copy_of, hints_in
from mlgraph.transforms.lower.gpu.extents import Part, may_be_inside, offsets_in


class Thread(KernelBuilder):
    def __init__(self, kernel: KernelOp, blocks: int, threads: int) -> None:
        super().__init__(Block(arg_types=[buffer.type for buffer in kernel.buffers]))
        self.values.update(zip(kernel.buffers, self.block.args))
        self._kernel, self._entry = kernel, self.block
        self._sizes: dict[Scalar, Scalar] = {}  # those of the hints
        self._guards = ExitStack()  # around all the rest of its work
        self.blocks, self.threads = blocks, threads
        self.block_id = Index.of(self.add(BlockIdOp(blocks)))
        self.id = Index.of(self.add(ThreadIdOp(threads)))

    def coordinates(self, position: Index, shape: Sequence[int]) -> list[Index]:
        return [self.named(each, size) for each, size in zip(unflatten(position, shape), shape)]

    def shared(self, dtype: str, size: int) -> Buffer:
        op = SharedOp(dtype, size)
        assert self._entry.first_op is not None
        self._entry.insert_op_before(op, self._entry.first_op)
        return op.value

    def barrier(self) -> None:
        self.insert(BarrierOp())

    def test(self, *bounds: tuple[Index, int]) -> Scalar | None:
        """Whether each index lies in the range of its size, or None if that always holds."""
        tests = [
            self.add(WithinOp(index, size))
            for index, size in bounds
            if index.bounds[0] < 0 or index.bounds[1] >= size
        ]
        return self.all_of(tests)

    def all_of(self, conditions: Iterable[Scalar | None]) -> Scalar | None:
        """Here and below, None is a condition that always holds."""
        tests = [each for each in conditions if each is not None]
        return reduce(partial(self.apply, "and"), tests) if tests else None

    def provided(self, condition: Scalar | None, carrying: Carried = ()) -> AbstractContextManager[None]:
        return nullcontext() if condition is None else self.when(condition, carrying)

    @contextmanager
    def inside(self, *bounds: tuple[Index, int], carrying: Carried = ()) -> Iterator[None]:
        """Only where each index lies in the range of its size."""
        with self.provided(self.test(*bounds), carrying):
            yield

    def leave_unless(self, condition: Scalar | None) -> None:
        """If a barrier or a shuffle follows, the condition must be the same in the whole block."""
        self._guards.enter_context(self.provided(condition))

    def needs(self, block: Block, part: Part) -> Scalar | None:
        """Whether a block's hints leave any work in a part of its points or steps."""
        at = self.indices | dict(part)
        return self.all_of(
            may_be_inside(self, self._size(hint.size), hint.index.substitute(at) // hint.scale.data)
            for hint in hints_in(block)
            if all(each in at for each in hint.inputs[1:])
        )

    def needed_steps(self, block: Block, step: Variable, part: Part) -> Count:
        """Where the padding at the end of a loop starts, for a part of the points."""
        whole = Symbol(step.type.size)
        point, dimensions = {**part, step: Index.of(whole)}, [*offsets_in(*part.values()), whole]
        return Limits(self._aside(self.block), hints_in(block), point, dimensions).along(whole)

    def _size(self, size: Scalar) -> Scalar:
        """Read once, outside of every loop and branch."""
        if size not in self._sizes:
            self._sizes[size] = copy_of(self._aside(self._entry), size)
        return self._sizes[size]

    def _aside(self, block: Block) -> KernelBuilder:
        """A copier whose copies do not replace the thread's own."""
        builder = KernelBuilder(block)
        builder.values, builder.indices = dict(self.values), dict(self.indices)
        return builder

    def load_run(self, buffer: Buffer, start: Index, count: int) -> list[Scalar]:
        """Neighbouring elements, in as few accesses as their alignment allows."""
        width = _access_width(buffer, start, count)
        if width == 1:
            return [self.load(buffer, start + n) for n in range(count)]
        return [
            x for n in range(0, count, width) for x in self.insert(LoadVectorOp(buffer, start + n, width))
        ]

    def store_run(self, values: Sequence[Scalar], buffer: Buffer, start: Index) -> None:
        width = _access_width(buffer, start, len(values))
        for n in range(0, len(values), width):
            if width == 1:
                self.store(values[n], buffer, start + n)
            else:
                self.insert(StoreVectorOp(self.add(PackOp(values[n : n + width])), buffer, start + n))

    def finish(self, schedule: str) -> None:
        self._guards.close()
        remove_unused(self._entry)
        take_block(self._kernel).drop_all_references()
        self._kernel.regions[0].add_block(self._entry)
        self._kernel.properties |= {
            "schedule": Text(schedule),
            "grid": Ints((self.blocks, 1, 1)),
            "threads": Ints((self.threads, 1, 1)),
        }


def _access_width(buffer: Buffer, start: Index, count: int) -> int:
    """Every buffer starts at a multiple of the widest access."""
    width = VECTOR_BYTES // item_size(buffer.type.dtype)
    while count % width or not is_aligned(start, width):
        width //= 2
    return width


def ceil_div(numerator: int, divisor: int) -> int:
    return -(-numerator // divisor)


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
