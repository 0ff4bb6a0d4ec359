"""Joins narrow products that share their large operand, so that it is read once.

    %a = contract(%u, %w)               %both = contract(concatenate(%u, %v), %w)
    %b = contract(%v, %w)       =>      %a, %b = its rows

A product with few rows spends its time reading the other operand. Two are merged if

1. they have that operand on the same side, and the same pin;
2. only primitives stand between them, since nothing else may be reordered; and
3. they have the same depth, which is the most products on any path to them. So neither feeds the other,
   and no two merged products wait for each other.

A complex matrix times a vector is left alone. Its four products fuse into one pass over both parts.
"""

from __future__ import annotations

from collections import defaultdict

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.dialects.base import Op, ops_of, replace
from mlgraph.dialects.module import functions_of
from mlgraph.dialects.tensor import Builder, ConcatenateOp, ContractOp, MapOp, SliceOp
from mlgraph.dialects.tensor.builder import is_exact, pin_of
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run, move_before

NARROW = 8  # rows or columns. A wider product already makes good use of what it reads.
SMALLEST_SHARED = 4096  # elements


class MergeProducts(Pass):
    """Makes one contraction of those that share an operand and stand at one dependency depth."""

    name = "mlg-merge-products"
    accepts = ("tensor", "optimized")
    completes = "optimized"
    optional = True

    def run(self, module: ModuleOp, run: Run) -> None:
        for function in functions_of(module).values():
            _merge_in(function.block, run)


def _merge_in(block: Block, run: Run) -> None:
    """Works on each unbroken sequence of primitives, since only they can be reordered freely."""
    primitives: list[Op] = []
    for op in ops_of(block):
        if isinstance(op, Primitive):
            primitives.append(op)
            continue
        _merge_siblings(primitives, op, run)
        primitives = []
        for inner in op.blocks:
            _merge_in(inner, run)


def _merge_siblings(ops: list[Op], end: Op, run: Run) -> None:
    depths: dict[Value, int] = {}  # how many contractions lie on the longest path to a value
    groups: dict[tuple[Value, int, object], list[ContractOp]] = defaultdict(list)
    for op in ops:
        depth = max((depths.get(operand, 0) for operand in op.inputs), default=0)
        depths[op.value] = depth + isinstance(op, ContractOp)
        if isinstance(op, ContractOp):
            _, rows, columns, _ = op.sizes
            side = int(rows < columns)  # the one that is shared
            if min(rows, columns) <= NARROW and op.inputs[side].type.size >= SMALLEST_SHARED:
                groups[op.inputs[side], side, (depth, pin_of(op), is_exact(op))].append(op)
    merged = [
        (side, group)
        for (shared, side, _), group in groups.items()
        if len(group) > 1 and not (sum(min(op.sizes[1:3]) for op in group) == 2 and _is_complex_part(shared))
    ]
    if not merged:
        return
    # In order of depth, with its contractions last, all of a group's operands come before its first member.
    for op in sorted(ops, key=lambda op: 2 * depths[op.value] - isinstance(op, ContractOp)):
        move_before(op, end)
    for side, group in merged:
        run.remark("rewrite", MergeProducts.name, group[0], f"{len(group)} products became one")
        _merge(group, side)


def _is_complex_part(x: Value) -> bool:
    """Whether it is computed, element by element, from one half of a tensor of pairs."""
    size, op = x.type.size, x.owner
    while isinstance(op, View | MapOp):
        source = op.inputs[0]
        if isinstance(op, SliceOp) and source.type.shape == (*op.type.shape[:-1], 2):
            return source.type.size == 2 * size
        op = source.owner
    return False


def _merge(group: list[ContractOp], side: int) -> None:
    builder = Builder.replacing(group[0])
    shared, rank = group[0].inputs[side], len(group[0].type.shape)
    # The narrow operands are always stacked as rows, which keeps each one contiguous.
    rows = [op.left if side else builder.swap_last(op.right) for op in group]
    stacked = builder.add(ConcatenateOp(rows, rank - 2))
    product = builder.add(
        ContractOp(stacked, shared) if side else ContractOp(shared, builder.swap_last(stacked))
    )
    # So are the results.
    product, start = product if side else builder.swap_last(product), 0
    parts = []
    for op, operand in zip(group, rows):
        part = builder.like(op).slice_axis(product, rank - 2, start, operand.type.shape[-2])
        parts.append(part if side else builder.swap_last(part))
        start += operand.type.shape[-2]
    for op, part in zip(group, parts):
        replace(op, [part])
