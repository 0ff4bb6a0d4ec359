"""Hides two things from the C compiler in a vector loop, each behind a number whose value it does not know.

1. Given `x[2048 * i]` and `x[2048 * i + 1]`, gcc loads 2048 whole vectors and shuffles them apart, which
   takes it a minute to compile. It does so for any stride that is a power of two. Once it cannot see that
   the two are neighbours, it loads each lane on its own.
2. If gcc 12 finds that a gathered index is a truth value, as in `table[x > 0]`, it takes the vector's mask
   for the index, and reads `table[-1]`. That holds too for a loop that gcc vectorises unasked.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from xdsl.ir import Block

from mlgraph.dialects.attributes import Elements, Text
from mlgraph.dialects.base import Op, nested_ops, ops_of, replace
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import ApplyOp, ConvertOp, LiteralOp, LoadOp, LoopOp, RoutineOp, WhileOp
from mlgraph.dialects.types import AnyValue, Buffer, IndexType, Scalar, ScalarType
from mlgraph.transforms.base import insert_like
from mlgraph.transforms.kernel.accesses import index_in_full

WIDEST_INTERLEAVED = 16  # elements. gcc 12 takes 0.1 s over a stride of 128, and 1.3 s over one of 512.
LONGEST_WRITTEN_OUT = 16


def work_around_gcc(block: Block) -> None:
    for op in ops_of(block):
        if isinstance(op, LoopOp) and op.mode == Text("vector"):
            _separate_strided_loads(op)
            _hide_truth_values(op)
        elif isinstance(op, LoopOp) and not any(map(_stays_a_loop, nested_ops(op.block))):
            _hide_truth_values(op)
        else:
            for inner in op.blocks:
                work_around_gcc(inner)


def _stays_a_loop(op: Op) -> bool:
    """gcc may write a short one out, and then vectorise the loop around it."""
    if isinstance(op, LoopOp):
        return op.mode == Text("vector") or op.variable.type.size > LONGEST_WRITTEN_OUT
    return isinstance(op, WhileOp)


def _separate_strided_loads(loop: LoopOp) -> None:
    families: dict[tuple[Buffer, Index, int], dict[int, list[LoadOp]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for op in nested_ops(loop.block):
        if isinstance(op, LoadOp):
            index = index_in_full(op)
            stride = abs(index.stride(loop.block.args[0]) or 0)
            if stride > WIDEST_INTERLEAVED and stride.bit_count() == 1:
                families[op.buffer, index - index.constant, stride][index.constant].append(op)
    for (buffer, _, stride), by_offset in families.items():
        for earlier, offset in pairwise(sorted(by_offset)):
            if (gap := offset - earlier) < stride:
                hidden = Index.of(insert_like(ConvertOp(_opaque(gap, loop), IndexType(gap + 1)), loop)[0])
                for op in by_offset[offset]:
                    replace(op, insert_like(LoadOp(buffer, op.index - gap + hidden), op))


def _hide_truth_values(loop: LoopOp) -> None:
    """gcc looks through sums, products and casts, but not through an `xor`."""
    suspects: set[AnyValue] = set()
    for op in nested_ops(loop.block):
        if isinstance(op, ConvertOp) and isinstance(op.value.type, IndexType):
            if op.x in suspects:
                (zero,) = insert_like(ConvertOp(_opaque(0, loop), op.x.type), loop)
                op.operands = insert_like(ApplyOp("xor", op.x, zero), op)
        elif _may_choose(op) or not suspects.isdisjoint(op.inputs):
            suspects.update(op.results)


def _may_choose(op: Op) -> bool:
    if isinstance(op, ApplyOp):
        return op.fn.data not in ("add", "subtract", "multiply")
    return bool(op.regions) or ScalarType("bool") in (*op.operand_types, *op.result_types)


def _opaque(number: int, loop: LoopOp) -> Scalar:
    """Made ahead of the loop."""
    known = insert_like(LiteralOp(Elements.of(number, "i64")), loop)
    return insert_like(RoutineOp("mlg_opaque", known, [ScalarType("i64")]), loop)[0]
