"""Keeps fusion from costing a copy of a tensor that could be overwritten in place.

A value that is not stored is computed where it is read. If it comes from a tensor that has been overwritten
by then, all of that tensor must first be copied. The overwrite's own kernel counts too, unless it reads only
where it writes, or only where it never writes. There are two cures:

    v[0, 1:] = v[0, :-1] * 2        staging: store `v[0, :-1] * 2`, and then write that in place
    v[1:] = v[:-1] * 2              blending: make a new `v` in one pass, as `where(inside, part, v)`
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from mlgraph.dialects.base import Op, nested_ops, replace
from mlgraph.dialects.tensor import Builder, FuncOp, IfOp, MapOp, PadOp, ReshapeOp, UpdateOp, WhileOp
from mlgraph.dialects.tensor.movement import users_of
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.fuse.prepare import SMALLEST_WORTHWHILE
from mlgraph.transforms.fuse.roots import Root, Roots
from mlgraph.transforms.kernel.overlap import are_disjoint
from mlgraph.transforms.tensor.extents import Reach

# For each overwrite of a value that is read too late, what to store first. That is nothing if nothing helps.
_Stages = dict[tuple[Op, Value], frozenset[Value]]


def roots_around_overwrites(function: FuncOp, is_entry: bool, reach: Reach, run: Run) -> Roots:
    """Picks the roots, and if any of them reads a tensor too late, cures that and picks them again."""
    roots = Roots(function, reach, run)
    if not roots.overwrites:
        return roots
    order = {op: number for number, op in enumerate(nested_ops(function.block))}
    borrowed = {value for _, value in function.arguments if is_entry}  # copied in any case
    stages: _Stages = {}
    for op, old in roots.overwrites:
        overwrite = _Overwrite(op, old, roots, order)
        if late := overwrite.late_readers():
            stages[op, old] = frozenset() if old in borrowed else overwrite.stage_for(late)
    blends = _to_blend(stages) if run.allows("blend-updates") else []
    blends = [op for op in blends if not reach.written_by(op)]  # a blend would take the time of the bounds
    staged = {each for (op, _), stage in stages.items() if op not in blends for each in stage}
    for update in blends:
        run.remark("rewrite", "blend-updates", update)
        _blend(update)
    return Roots(function, reach, run, staged) if staged or blends else roots


class _Overwrite:
    """An op that would like to take over the memory of `old`."""

    def __init__(self, op: Op, old: Value, roots: Roots, order: dict[Op, int]) -> None:
        self._op, self._old, self._roots, self._order = op, old, roots, order
        self._cut = cache(self._cheapest_cut)

    def late_readers(self) -> list[Op]:
        """The ops that need the old value when it would be gone."""
        fused = [root.op for root in dict.fromkeys(self._roots.readers[self._old]) if self._is_late(root)]
        return [*fused, *filter(self._follows, users_of(self._old))]

    def stage_for(self, late: Sequence[Op]) -> frozenset[Value]:
        """The values to store beforehand so that none of those ops is late, if they are less than a copy."""
        stage = self._cut_of_all([each for op in late for each in self._read_by(op)])
        return stage if stage is not None and _bytes_in(stage) < self._old.type.bytes else frozenset()

    def _is_late(self, root: Root) -> bool:
        if root.op is not self._op:
            return self._follows(root.op)
        places = [index for value, index in root.reads if value is self._old]
        return not all(root.writes and (at == root.writes or are_disjoint(at, root.writes)) for at in places)

    def _follows(self, op: Op) -> bool:
        """In program order, which puts a loop before its body, and not on the other side of a branch."""
        return self._order[op] > self._order[self._op] and not any(
            branch.regions[0].is_ancestor(self._op) and branch.regions[1].is_ancestor(op)
            for branch in _branches_around(op)
        )

    def _read_by(self, op: Op) -> Sequence[Value]:
        return op.inputs[1:] if op is self._op else op.inputs

    def _cheapest_cut(self, value: Value) -> frozenset[Value] | None:
        """The fewest bytes to store, ahead of the overwrite, that cut a value off from the old one."""
        op = value.owner
        if value is self._old:
            return None
        if value in self._roots.stored or not isinstance(op, Op):
            return frozenset()
        below = self._cut_of_all(op.inputs)
        if isinstance(op, ReshapeOp) or self._follows(op):
            return below
        # In a tie, what is nearer to the source is more likely to serve other readers too.
        return below if below is not None and _bytes_in(below) <= value.type.bytes else frozenset([value])

    def _cut_of_all(self, values: Sequence[Value]) -> frozenset[Value] | None:
        found: frozenset[Value] = frozenset()
        for cut in map(self._cut, values):
            if cut is None:
                return None
            found |= cut
        return found


def _bytes_in(values: frozenset[Value]) -> int:
    return sum(value.type.bytes for value in values)


def _branches_around(op: Op) -> Iterator[IfOp]:
    parent = op.parent_op()
    while parent:
        if isinstance(parent, IfOp):
            yield parent
        parent = parent.parent_op()


def _to_blend(stages: _Stages) -> list[UpdateOp]:
    """A blend's new tensor must get back to the old one's memory. A second blend can take it there, and a
    `for` can be doubled to have one. Alone in a branch or a `while` it would be copied, so staging is better.
    """
    large = {op: stage for (op, _), stage in stages.items() if isinstance(op, UpdateOp) and _is_large(op)}
    in_block = Counter(op.parent for op in large)

    def is_copied_back(op: UpdateOp) -> bool:
        return isinstance(op.parent_op(), IfOp | WhileOp) and in_block[op.parent] == 1

    return [op for op, stage in large.items() if not (stage and is_copied_back(op)) or _is_passed_over(op)]


def _is_large(op: UpdateOp) -> bool:
    """The part is most of the tensor, or it is much of one that is about to be passed over anyway."""
    steps, part, whole = set(map(abs, op.steps.data)), op.part.type.size, op.type.size
    if whole < SMALLEST_WORTHWHILE or op.axes.data:
        return False
    return bool((2 * part >= whole and steps == {1}) or (4 * part >= whole and _is_passed_over(op)))


def _is_passed_over(op: UpdateOp) -> bool:
    return all(isinstance(use.operation, MapOp) for use in op.value.uses)


def _blend(op: UpdateOp) -> None:
    builder = Builder.replacing(op)
    part, starts = op.part, list(op.starts.data)
    for axis, step in enumerate(op.steps.data):
        if step < 0:  # padding runs forwards
            part = builder.flip(part, axis)
            starts[axis] += (op.part_shape[axis] - 1) * step
    inside, steps = builder.full(part.type.typed("bool"), True), list(map(abs, op.steps.data))
    mask, new = (builder.add(PadOp(x, starts, steps, op.type.shape)) for x in (inside, part))
    replace(op, [builder.map("where", mask, new, op.x)])
