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
from mlgraph.dialects.attributes import Int, Text
from mlgraph.dialects.base import Op, operand_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, Indexed
from mlgraph.dialects.types import Buffer, BufferType, IndexType, Scalar, ScalarType

WARP = 32  # threads
VECTOR_BYTES = 16  # of the widest access
BLOCK = 256  # threads: enough to hide a multiprocessor's waits
PER_REGISTER = {"f16": 2, "bf16": 2, "tf32": 1}  # elements, of each format that tensor cores multiply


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


def _are(values: Sequence[Scalar], *dtypes: str) -> bool:
    return [each.type for each in values] == [ScalarType(each) for each in dtypes]


class _InFormat(Op):
    format = prop_def(Text)

    def verify_(self) -> None:
        self.require(self.format.data in PER_REGISTER, f"the format must be one of {', '.join(PER_REGISTER)}")


@irdl_op_definition
class MmaOp(_InFormat):
    """Adds the product of 16 rows and 8 columns to their sums, on tensor cores: PTX's `mma.sync`.

    The depth is 16, or 8 in `tf32`. The whole warp takes part, and each thread has a fragment of each matrix.

    1. The operands are four `u32` registers of the left matrix, two of the right, and four `f32` sums.
    2. The results are the four new sums.
    """

    name = "mlg_gpu.mma"
    fragments = var_operand_def(ScalarType)
    sums = var_result_def(ScalarType)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(
        self, format_: str, left: Sequence[Scalar], right: Sequence[Scalar], sums: Sequence[Scalar]
    ) -> None:
        self.define([*left, *right, *sums], [each.type for each in sums], format=Text(format_))

    def verify_(self) -> None:
        super().verify_()
        self.require(_are(self.inputs, *["u32"] * 6, *["f32"] * 4), "it takes six u32 and four f32")
        self.require(_are(self.outputs, *["f32"] * 4), "it gives four f32")


@irdl_op_definition
class RoundOp(_InFormat):
    """Rounds `f32` values to the nearest of a format, as a register for `mma`: one in `tf32`, or else two."""

    name = "mlg_gpu.round"
    scalars = var_operand_def(ScalarType)
    result = result_def(ScalarType)
    traits = traits_def(Pure())

    def __init__(self, format_: str, scalars: Sequence[Scalar]) -> None:
        self.define(scalars, [ScalarType("u32")], format=Text(format_))

    def verify_(self) -> None:
        super().verify_()
        self.require(_are(self.inputs, *["f32"] * PER_REGISTER[self.format.data]), "give a register's f32")
        self.require(_are(self.outputs, "u32"), "it gives a u32")


def _word_of(buffer: Buffer) -> str:
    return "f32" if buffer.type.dtype == "f32" else "u32"


def _is_shared_vector(buffer: Buffer, index: Index) -> bool:
    return isinstance(buffer.owner, SharedOp) and is_aligned(
        index, VECTOR_BYTES // item_size(buffer.type.dtype)
    )


@irdl_op_definition
class LoadMatricesOp(Indexed):
    """Loads matrices of 8 by 8 halves from shared memory, each into one register of a warp: PTX's `ldmatrix`.

    Thread `8 m + r` gives the index of row `r` of matrix `m`. Thread `4 r + c` gets word `c` of row `r` of
    each matrix, or of its transpose. The whole warp takes part.

    1. There are one, two or four results. They are `u32`, or `f32` if the buffer is.
    2. The buffer is shared, and the index is a multiple of 16 bytes.
    """

    name = "mlg_gpu.load_matrices"
    loaded = var_result_def(ScalarType)
    transposed = prop_def(Int)
    LEADING: ClassVar[int] = 1
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, buffer: Buffer, index: Index, count: int, transposed: bool) -> None:
        types = [ScalarType(_word_of(buffer))] * count
        self.define_at([buffer], index, types, transposed=Int(int(transposed)))

    def verify_(self) -> None:
        super().verify_()
        word = _word_of(self.inputs[0])
        self.require(any(_are(self.outputs, *[word] * n) for n in (1, 2, 4)), f"it gives 1, 2 or 4 {word}")
        self.require(
            _is_shared_vector(self.inputs[0], self.index), "a row is an aligned vector of shared memory"
        )


@irdl_op_definition
class CopyAsyncOp(Indexed):
    """Starts to copy 16 bytes to shared memory, or zeros if a condition fails: PTX's `cp.async`.

    1. The operands are an `address` in shared memory, the condition, and the buffer, which has the same type.
    2. Both places are multiples of 16 bytes.
    """

    name = "mlg_gpu.copy_async"
    LEADING: ClassVar[int] = 3
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, address: Buffer, condition: Scalar, source: Buffer, index: Index) -> None:
        self.define_at([address, condition, source], index)

    def verify_(self) -> None:
        super().verify_()
        address, condition, source = self.inputs[:3]
        to, dtype = address.owner, source.type.dtype
        is_shared = isinstance(to, AddressOp) and _is_shared_vector(to.inputs[0], to.index)
        self.require(is_shared, "it copies to the address of an aligned vector of shared memory")
        self.require(_are([condition], "bool"), "the condition must be a bool")
        self.require(address.type.dtype == dtype, "the buffers must have one type")
        self.require(is_aligned(self.index, VECTOR_BYTES // item_size(dtype)), "the source must be aligned")


@irdl_op_definition
class CommitCopiesOp(Op):
    """Makes a group of the copies that this thread has started since its last group."""

    name = "mlg_gpu.commit_copies"
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self) -> None:
        self.define()


@irdl_op_definition
class AwaitCopiesOp(Op):
    """Waits for all but the latest `pending` of this thread's groups of copies.

    Other threads see them after a barrier.
    """

    name = "mlg_gpu.await_copies"
    pending = prop_def(Int)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, pending: int = 0) -> None:
        self.define(pending=Int(pending))

    def verify_(self) -> None:
        self.require(self.pending.data >= 0, "'pending' cannot be negative")


# fmt: off
GPU = Dialect(
    "mlg_gpu",
    [
        BlockIdOp, ThreadIdOp, SharedOp, BarrierOp, ShuffleOp, LoadVectorOp, PackOp, StoreVectorOp,
        MmaOp, RoundOp, LoadMatricesOp, CopyAsyncOp, CommitCopiesOp, AwaitCopiesOp,
    ],
    [],
)
# fmt: on
