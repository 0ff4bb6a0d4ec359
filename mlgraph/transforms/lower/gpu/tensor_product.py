"""The schedule for matrix products on tensor cores.

A block owns a tile of the result, and each of its warps a part of that, in registers. Shared memory holds the
operands in their own type and in the order of their own memory, so either layout moves 16 bytes at a time.
An operand with no fused work goes there by `copy_async`, and takes no registers on the way.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from xdsl.ir import Block
from xdsl.rewriter import Rewriter as InPlace

from mlgraph.core.elements import convert, is_half, item_size
from mlgraph.dialects.attributes import Elements
from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.gpu import (
    PER_REGISTER,
    VECTOR_BYTES,
    WARP,
    AwaitCopiesOp,
    CommitCopiesOp,
    CopyAsyncOp,
    is_aligned,
)
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.kernel import (
    AddressOp,
    ConvertOp,
    EvaluateOp,
    GuardOp,
    KernelOp,
    LiteralOp,
    LoadOp,
    ProductOp,
    is_hint,
    work_in,
    yielded,
)
from mlgraph.dialects.module import Options
from mlgraph.dialects.types import IndexValue, Scalar, ScalarType
from mlgraph.transforms.base import move_before
from mlgraph.transforms.kernel.accesses import index_in_full
from mlgraph.transforms.kernel.builder import remove_unused
from mlgraph.transforms.lower.gpu.product_tiles import Operand, ProductThread, runs_across, tile_for
from mlgraph.transforms.lower.gpu.thread import Thread, power_of_two
from mlgraph.transforms.lower.gpu.warp import STEP, SharedTile, Warp, format_for, padded

SIDES = (128, 64, 32)  # of a block's tile
WARP_TILE = 64, 32  # at most. Its sums take 64 of a thread's registers
SHARED_BYTES = 48 << 10  # all that a kernel may declare
DEEPEST_BYTES = 128  # of a k-block, or half of that if an operand passes through registers


def format_of(kernel: KernelOp, product: ProductOp, options: Options) -> str | None:
    """The format in which tensor cores are to multiply, unless the plain schedule serves."""
    _, rows, columns = (each.type.size for each in kernel.domain)
    if arguments_of(product.block)[0].type.size < STEP or rows * columns < STEP * STEP:
        return None
    for half in ("bf16", "f16"):
        operands = [_sources_of(yielded(block)[0]) for block in product.blocks]
        if all(_is_held_by(half, x) for each in operands for x in each):
            return format_for(half, options)
    return format_for("f32", options) if product.is_tf32 else None


def _sources_of(x: Scalar) -> list[Scalar]:
    """What it is on each side of any guards, such as a convolution's padding."""
    if isinstance(guard := x.owner, GuardOp) and len(guard.results) == 1 and x.has_one_use():
        return [each for block in guard.blocks for each in _sources_of(yielded(block)[0])]
    return [x]


def _is_held_by(half: str, x: Scalar) -> bool:
    op = x.owner
    if x.type.dtype != "f32":
        return False
    if isinstance(op, LiteralOp):
        return bool(convert(op.number.array, half) == op.number.array)
    return isinstance(op, ConvertOp) and op.x.type.dtype == half


def _yield_halves(block: Block, half: str) -> None:
    """Make a block yield the half that it widened."""
    (x,) = yielded(block)
    op = x.owner
    if isinstance(op, GuardOp):
        for side in op.blocks:
            _yield_halves(side, half)
        InPlace.replace_value_with_new_type(x, ScalarType(half))
        return
    assert isinstance(op, LiteralOp | ConvertOp) and block.last_op is not None
    if isinstance(op, LiteralOp):
        move_before(op := LiteralOp(Elements.of(op.number.array[0], half)), block.last_op)
    block.last_op.operands = [op.x if isinstance(op, ConvertOp) else op.value]


def lower_tensor_product(kernel: KernelOp, product: ProductOp, format_: str, options: Options) -> None:
    for block in product.blocks if is_half(format_) else ():
        _yield_halves(block, format_)
        remove_unused(block, keeps=is_hint)
    tile = tile_for(kernel, options.target, SIDES, STEP)
    rows, columns = (min(most, max(STEP, extent // 2)) for most, extent in zip(WARP_TILE, tile))
    warps = tile[0] // rows, tile[1] // columns
    thread = ProductThread(kernel, product, tile, WARP * warps[0] * warps[1])
    sides = list(zip(product.blocks, (thread.row, thread.column), (thread.top, thread.first), tile))
    k_block = _k_block(product, kernel.domain[1:], tile, 8 * PER_REGISTER[format_])
    left, right = (_Operand(thread, *each, k_block) for each in sides)

    warp = Warp(thread, format_)
    y, x = thread.coordinates(warp.number, warps)
    sums = warp.zeros(rows, columns)
    with thread.each_k_block(left, right) as half:
        a, b = left.tile(half).moved(y * rows, Index()), right.tile(half).moved(x * columns, Index())
        warp.multiply(sums, a, b, k_block)

    width = gcd(2, thread.column.type.size)
    with thread.loop(sums.share[0], "unroll") as i, thread.loop(sums.share[1] // width, "unroll") as j:
        own = [thread.load(sums.registers, sums.at(i, j * width + n)) for n in range(width)]
        thread.write_out(own, y * rows + warp.row(i), x * columns + warp.column(j * width))
    thread.finish("product on tensor cores")


def _k_block(product: ProductOp, variables: Sequence[IndexValue], tile: Sequence[int], least: int) -> int:
    """The deepest of which two fit in shared memory."""
    dtype, sides = yielded(product.block)[0].type.dtype, list(zip(product.blocks, variables))
    most_bytes = DEEPEST_BYTES if all(_copied_load(*each) for each in sides) else DEEPEST_BYTES // 2
    depth = arguments_of(product.block)[0].type.size
    k_block = min(most_bytes // item_size(dtype), max(least, power_of_two(depth)))
    while True:
        shapes = [_shape(extent, k_block, dtype, runs_across(*side)) for side, extent in zip(sides, tile)]
        if 2 * item_size(dtype) * sum(lines * pitch for lines, pitch in shapes) <= SHARED_BYTES:
            return k_block
        k_block //= 2


def _shape(extent: int, k_block: int, dtype: str, is_transposed: bool) -> tuple[int, int]:
    """The lines of an operand's tile in shared memory, and their pitch."""
    lines, length = (k_block, extent) if is_transposed else (extent, k_block)
    return lines, padded(length, dtype, is_transposed)


def _copied_load(block: Block, across: IndexValue) -> LoadOp | None:
    """The block's load, if that is all that it does, and if it reads whole, aligned vectors."""
    load, work = yielded(block)[0].owner, [op for op in work_in(block) if not isinstance(op, EvaluateOp)]
    if not isinstance(load, LoadOp) or work != [load]:
        return None
    width = VECTOR_BYTES // item_size(load.value.type.dtype)
    fast = across if runs_across(block, across) else arguments_of(block)[0]
    if fast.type.size % width:
        return None
    start = Index.of(Symbol(fast.type.size // width)) * width
    first, *rest = (index_in_full(load).substitute({fast: start + n}) for n in range(width))
    is_vector = is_aligned(first, width) and all(each == first + n for n, each in enumerate(rest, 1))
    return load if is_vector else None


class _Operand(Operand):
    def __init__(
        self, thread: Thread, block: Block, across: IndexValue, start: Index, extent: int, k_block: int
    ) -> None:
        super().__init__(thread, block, across, start, extent, k_block)
        self._lines, self._pitch = _shape(extent, k_block, self.dtype, self.goes_across)
        self._halves = thread.shared(self.dtype, 2 * self._lines * self._pitch)
        self._copied = (
            _copied_load(block, across) if self.width * item_size(self.dtype) == VECTOR_BYTES else None
        )

    def tile(self, half: Index) -> SharedTile:
        return SharedTile(self._halves, half * (self._lines * self._pitch), self._pitch, self.goes_across)

    def put(self, values: Sequence[Scalar], half: Index, across: Index, along: Index) -> None:
        self.thread.store_run(values, self._halves, self.tile(half).at(across, along))

    def fetch(self, step: Index) -> None:
        if not (load := self._copied):
            super().fetch(step)
            return
        thread = self.thread
        with self.own_vectors() as (_, across, along):
            is_inside = thread.test(*self.move_to(step, across, along)) or thread.literal(True, "bool")
            address = thread.add(AddressOp(self._halves, self.tile(step % 2).at(across, along)))
            index = index_in_full(load).substitute(thread.indices)
            thread.insert(CopyAsyncOp(address, is_inside, thread.values[load.buffer], index))
        thread.insert(CommitCopiesOp())

    def stage(self, step: Index) -> None:
        if self._copied:
            self.thread.insert(AwaitCopiesOp())
        else:
            super().stage(step)
