"""Asks for a matrix some way ahead of where a product reads it, if it reads each element only once.

Such a product, of weights with a few vectors, waits for memory. A core's own prefetcher stops at the end of
each page and follows no long stride, so on Zen 5 this reads bf16 weights 1.5 times as fast.

    for %i {                                  for %i {
      for %j, as a vector {          =>         prefetch what the iteration %i + 64 will load
        load %w[64 * %i + %j]                   for %j, as a vector { ...
"""

from __future__ import annotations

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import ops_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, KernelOp, LoadOp, LoopOp, ProductOp, ReductionOp, RoutineOp
from mlgraph.transforms.base import move_before
from mlgraph.transforms.kernel.accesses import index_in_full
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.kernel.combiners import combiners_of
from mlgraph.transforms.kernel.costs import points_in

AHEAD = 6144  # bytes of reading. From 4,096 to 8,192 measured alike
MOST_VECTORS = 32  # with more, a product waits for its arithmetic
FEWEST_BYTES = 1 << 17  # fewer are likely to be in the cache
WIDEST_RUN = 2048  # bytes. Along a longer run the core's own prefetcher does as well


def is_narrow_product(kernel: KernelOp) -> bool:
    """Asked before it is lowered. With one vector, a product has become a sum of two different factors."""
    if any(isinstance(op, ProductOp) for op in kernel.block.ops):
        return min(each.type.size for each in kernel.domain[1:]) <= MOST_VECTORS
    reductions = (op for op in kernel.block.ops if isinstance(op, ReductionOp))
    return any(len(set(each.factors)) == 2 for op in reductions for each in combiners_of(op))


def prefetch_streams(kernel: KernelOp) -> None:
    def visit(block: Block, around: list[LoopOp]) -> None:
        for op in ops_of(block):
            if isinstance(op, LoopOp) and op.mode == Text("vector"):
                for load in ops_of(op.block):
                    if isinstance(load, LoadOp) and around and _is_stream(load, kernel, [*around, op]):
                        _prefetch(load, op, around[-1])
            elif isinstance(op, LoopOp):
                visit(op.block, [*around, op])

    visit(kernel.block, [])


def _is_stream(load: LoadOp, kernel: KernelOp, loops: list[LoopOp]) -> bool:
    """Ragged ends count as whole, so the loops may seem to read up to twice what they do."""
    type_, reads = load.buffer.type, points_in([*kernel.domain, *(each.variable for each in loops)])
    is_large = reads * item_size(type_.dtype) >= FEWEST_BYTES
    return load.buffer in kernel.buffers and is_large and reads < 2 * type_.size


def _prefetch(load: LoadOp, lanes: LoopOp, outer: LoopOp) -> None:
    index, size = index_in_full(load), item_size(load.buffer.type.dtype)
    run, stride = lanes.variable.type.size * size, index.stride(outer.variable)
    first = index.substitute({lanes.variable: Index()})
    is_known = not any(first.mentions(x) for op in ops_of(lanes.block) for x in op.results)
    if index.stride(lanes.variable) != 1 or not stride or run > WIDEST_RUN or not is_known:
        return
    builder = KernelBuilder(Block())
    numbers = (builder.literal(each, "i64") for each in (AHEAD // run * stride * size, run))
    builder.insert(RoutineOp("mlg_prefetch", [builder.add(AddressOp(load.buffer, first)), *numbers]))
    for op in ops_of(builder.block):
        move_before(op, lanes)
