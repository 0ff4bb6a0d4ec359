"""Takes a small part straight from the tensor that holds it, ahead of `grad`.

    y = x * x;  z = y[i]        =>      z = x[i] * x[i]

Fusion does as much for the forward pass. But the gradient of `y` would be as large as `y`, and a loop would
save all of `x` for it in each iteration. A view that stands outside the loop or branch that reads it would
have a whole gradient too, so it is taken again inside.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mlgraph.dialects.base import Op, replace
from mlgraph.dialects.module import all_ops, entry_of
from mlgraph.dialects.tensor import Builder, CastOp, GatherOp, MapOp, ReshapeOp, SliceOp, TransposeOp
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.tensor.dead_code import remove_dead_code
from mlgraph.transforms.tensor.effects import overwritten_by
from mlgraph.transforms.tensor.write_through import is_sparse_in

MOST_FOLLOWED = 32  # ops between a value and the parts that are read of it

_Selection = SliceOp | GatherOp | ReshapeOp | TransposeOp


def narrow_to_parts(module: ModuleOp, run: Run) -> None:
    if not run.allows("narrow-to-parts"):
        return
    once = entry_of(module).block  # where work on a whole tensor is not repeated
    for reshape in [op for op in all_ops(module) if isinstance(op, ReshapeOp) and op.parent is not once]:
        _repeat_inside(reshape)
    ops = [op for op in all_ops(module) if op.parent is not once]
    narrowed = {op for op in ops if isinstance(op, MapOp | CastOp) and _is_read_in_parts(op)}
    has_changed = False
    overwritten: set[Value] = set()  # so far. A view of one of these had better stay where it is.
    for op in ops:
        overwritten.update(overwritten_by(op))
        if not _ends_path(op):
            continue
        path: list[Op] = [op]
        while isinstance(view := path[0].inputs[0].owner, _Selection) and view.parent is not once:
            path.insert(0, view)
        source = path[0].inputs[0]
        is_remote = path[0].parent is not op.parent and is_sparse_in(op.value, source)
        if (is_remote and source not in overwritten) or source.owner in narrowed:
            run.remark("rewrite", "narrow-to-parts", op)
            replace(op, [_part_of(source, path, narrowed, Builder.replacing(op))])
            has_changed = True
    if has_changed:
        remove_dead_code(module)


def _repeat_inside(reshape: ReshapeOp) -> None:
    """A loop or a branch that took a tensor under two shapes would give it two gradients to add up."""
    for use in list(reshape.value.uses):
        if (user := use.operation).parent is not reshape.parent:
            user.operands[use.index] = Builder.replacing(user).add(ReshapeOp(reshape.x, reshape.type.shape))


def _ends_path(op: Op) -> bool:
    """Whether the op selects something that is computed with, and not only selected from."""
    return isinstance(op, _Selection) and not all(
        isinstance(use.operation, _Selection) and use.index == 0 for use in op.value.uses
    )


def _is_read_in_parts(op: Op) -> bool:
    """Whether at most half of the result is needed, counting an element each time that it is."""
    pending, needed = [op.value], 0
    for _ in range(MOST_FOLLOWED):
        if not pending:
            return bool(needed)
        value = pending.pop()
        is_whole = value.type.size == op.value.type.size
        for use in value.uses:
            user = use.operation
            selects = isinstance(user, _Selection) and use.index == 0
            if not _runs_no_more_often(user, op):
                return False
            if selects or (
                is_whole and isinstance(user, MapOp | CastOp) and not isinstance(value.owner, _Selection)
            ):
                pending.append(user.results[0])
            else:
                needed += value.type.size
            if 2 * needed > op.value.type.size:
                return False
    return False


def _runs_no_more_often(user: Operation, op: Op) -> bool:
    while user.parent is not op.parent:
        parent = user.parent_op()
        if parent is None or isinstance(parent, Loop):
            return False
        user = parent
    return True


def _part_of(source: Value, path: Sequence[Op], narrowed: Collection[Op], builder: Builder) -> Value:
    @cache
    def part_of(value: Value) -> Value:
        op = value.owner
        if isinstance(op, MapOp | CastOp) and op in narrowed:
            parts = list(map(part_of, op.inputs))
            here = Builder(builder.block, builder.before).like(op)
            return (
                here.map(op.fn.data, *parts) if isinstance(op, MapOp) else here.cast(parts[0], op.type.dtype)
            )
        for step in path:
            value = builder.add(_applied_to(step, value))
        return value

    return part_of(source)


def _applied_to(step: Op, x: Value) -> Op:
    """The same selection from another tensor, whose element type may differ."""
    operands = [x, *step.inputs[1:]]
    result = step.value.type.typed(x.type.dtype)
    return type(step).create(operands=operands, result_types=[result], properties=dict(step.properties))
