"""`mlg_gpu`: what a lowered GPU kernel has beyond `mlg_kernel`.

Its block is one thread's work, in a grid and a block of one dimension each. Other threads run at the
same time, so a `mlg_kernel.store` that combines is atomic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import Dialect
from xdsl.irdl import (
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import (
    MemoryAllocEffect,
    MemoryReadEffect,
    MemoryWriteEffect,
    Pure,
)

from mlgraph.core.elements import item_size
from mlgraph.dialects.attributes import Int
from mlgraph.dialects.base import Op, operand_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import Indexed
from mlgraph.dialects.types import Buffer, BufferType, IndexType, Scalar, ScalarType

WARP = 32  # threads
VECTOR_BYTES = 16  # of the widest access
BLOCK = 256  # threads: enough to hide a multiprocessor's waits


def threads_for(steps: int) -> int:
    """Of a block that shares out so many steps."""
    return min(BLOCK, -(-steps // WARP) * WARP)


@irdl_op_definition
class BlockIdOp(Op):
    """The number of this thread's block in the grid."""

    name = "mlg_gpu.block_id"
    result = result_def(IndexType)
    traits = traits_def(Pure())

    def __init__(self, blocks: int) -> None:
        self.define([], [IndexType(blocks)])


@irdl_op_definition
class ThreadIdOp(Op):
    """The number of this thread in its block."""

    name = "mlg_gpu.thread_id"
    result = result_def(IndexType)
    traits = traits_def(Pure())

    def __init__(self, threads: int) -> None:
        self.define([], [IndexType(threads)])


@irdl_op_definition
class SharedOp(Op):
    """Scratch memory that the threads of a block share."""

    name = "mlg_gpu.shared"
    result = result_def(BufferType)
    traits = traits_def(MemoryAllocEffect())

    def __init__(self, dtype: str, size: int) -> None:
        self.define([], [BufferType.of(dtype, (size,))])


@irdl_op_definition
class BarrierOp(Op):
    """Waits for every thread of the block. Afterwards each sees what the others have stored."""

    name = "mlg_gpu.barrier"
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self) -> None:
        self.define()


@irdl_op_definition
class ShuffleOp(Op):
    """The operand of the thread whose number differs by the bit `distance`. The whole warp takes part."""

    name = "mlg_gpu.shuffle"
    x = operand_of(ScalarType)
    distance = prop_def(Int)
    result = result_def(ScalarType)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, x: Scalar, distance: int) -> None:
        self.define([x], [x.type], distance=Int(distance))

    def verify_(self) -> None:
        self.require(self.distance.data in (1, 2, 4, 8, 16), "the distance must be a bit of a warp's lanes")
        self.require(self.x.type == self.value.type, "the result must have the operand's type")


def is_aligned(index: Index, width: int) -> bool:
    return all(each % width == 0 for each in (index.constant, *index.terms.values()))


class _VectorAccess(Indexed):
    def require_vector(self, buffer: Buffer, scalars: Sequence[Scalar]) -> None:
        dtype, width = buffer.type.dtype, len(scalars)
        self.require(
            all(each.type == ScalarType(dtype) for each in scalars), "the values must fit the buffer"
        )
        self.require(width * item_size(dtype) in (2, 4, 8, 16), "a vector is 2, 4, 8 or 16 bytes")
        self.require(is_aligned(self.index, width), "the index must be a multiple of the vector's length")


@irdl_op_definition
class LoadVectorOp(_VectorAccess):
    """Neighbouring elements of a buffer, in one aligned access."""

    name = "mlg_gpu.load_vector"
    loaded = var_result_def(ScalarType)
    LEADING: ClassVar[int] = 1
    traits = traits_def(MemoryReadEffect())

    def __init__(self, buffer: Buffer, index: Index, width: int) -> None:
        self.define_at([buffer], index, [ScalarType(buffer.type.dtype)] * width)

    def verify_(self) -> None:
        super().verify_()
        self.require_vector(self.inputs[0], self.outputs)


@irdl_op_definition
class PackOp(Op):
    """Scalars side by side, for `store_vector`."""

    name = "mlg_gpu.pack"
    scalars = var_operand_def(ScalarType)
    result = result_def(BufferType)
    traits = traits_def(Pure())

    def __init__(self, scalars: Sequence[Scalar]) -> None:
        self.define(scalars, [BufferType.of(scalars[0].type.dtype, (len(scalars),))])


@irdl_op_definition
class StoreVectorOp(_VectorAccess):
    """Writes a pack to neighbouring elements of a buffer, in one aligned access."""

    name = "mlg_gpu.store_vector"
    LEADING: ClassVar[int] = 2
    traits = traits_def(MemoryWriteEffect())

    def __init__(self, pack: Scalar, buffer: Buffer, index: Index) -> None:
        self.define_at([pack, buffer], index)

    def verify_(self) -> None:
        super().verify_()
        pack = self.inputs[0].owner
        self.require(isinstance(pack, PackOp), "it stores a pack")
        assert isinstance(pack, PackOp)
        self.require_vector(self.inputs[1], pack.inputs)


# fmt: off
GPU = Dialect(
    "mlg_gpu",
    [
        BlockIdOp, ThreadIdOp, SharedOp, BarrierOp, ShuffleOp, LoadVectorOp, PackOp, StoreVectorOp,
    ],
    [],
)
# fmt: on
