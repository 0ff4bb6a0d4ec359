"""Finds how much of each padded tensor must be computed, and removes the masks that this makes idle.

Part of a tensor need not be computed for either of two reasons, so there are two walks.
1. Forwards: it is made from padding, which may hold anything. Hints are where that starts.
2. Backwards: nothing reads it, since each reader skips it or masks it.

    y = where(in_extent, x, 0) @ w              y = x @ w, for the rows within the extent
    z = where(is_needed, y, 0)          =>      z = y

What is found only ever lets a kernel do less. One that computes the padding all the same is still right.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from math import prod

from xdsl.ir import Block, Operation

from mlgraph.core.elements import is_integer
from mlgraph.core.signature import VECTOR_PREFIX
from mlgraph.dialects.base import Op, block_of, erase, nested_ops, ops_of
from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.kernel import Body
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    BroadcastOp,
    CastOp,
    ConcatenateOp,
    ConstantOp,
    ContractOp,
    ConvolutionOp,
    FuncOp,
    GatherOp,
    IfOp,
    MapOp,
    PadOp,
    ReduceOp,
    ReshapeOp,
    Scan,
    ScatterOp,
    SliceOp,
    SparseProductOp,
    TransposeOp,
    UpdateOp,
    WhileOp,
    WindowOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.movement import DISTINCT, Sliced, View
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.tensor.padding import Axes, Extent, Extents, axes_of, mask_of
from mlgraph.dialects.tensor.traits import Forwarding
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import move_before
from mlgraph.transforms.tensor.late_masks import delay_masks


class Reach:
    """For each value of one function, the extents outside of which its elements do not matter."""

    def __init__(self, function: FuncOp) -> None:
        self._padding: dict[Value, Extents] = {}  # from the forward walk
        self._needed: dict[Value, Extents] = {}  # a value that nothing reads has no entry
        self._written: dict[Op, Extents] = {}
        self._exact: set[Value] = set()  # indices whose padding matters too
        ops = _ops_in(function)
        self.is_padded = any(isinstance(op, MapOp) and op.fn.data in (IN_EXTENT, IS_NEEDED) for op in ops)
        if not self.is_padded:
            return
        for op in ops:
            delay_masks(op)
        _remove_unused(function, ())
        for size in dict.fromkeys(mask.extent.size for op in _ops_in(function) if (mask := mask_of(op))):
            _compute_early(size)
        ops = _ops_in(function)
        self._order: dict[object, int] = {op: number for number, op in enumerate(ops)}
        vectors = {value for name, value in function.arguments if name.startswith(VECTOR_PREFIX)}
        for op in ops:
            if len(op.results) == 1 and op.value.type.size:
                self._padding[op.value] = self._made_of_padding(op)
            # The first has an argument's memory to stay inside, which may end with its elements.
            if (isinstance(op, GatherOp) and _source_of(op.x) in vectors) or DISTINCT in op.attributes:
                self._note_exact(op.inputs[1])
        self._visit_backwards(function.block)
        for op in reversed(ops):
            self._bypass(op)
        _remove_unused(function, {each.size for extents in self._needed.values() for each in extents})

    def of(self, value: Value) -> Extents:
        return self._needed.get(value, ())

    def of_operand(self, op: Op, number: int) -> Extents:
        """The part of an operand that the op reads, to compute its own needed part."""
        if (mask := mask_of(op)) and number == 1:
            return _union(self.of(op.value), [mask.extent])
        if isinstance(op, SparseProductOp) and number and (mask := mask_of(op.inputs[number].owner)):
            return (mask.extent,)  # no row reaches past the count
        if isinstance(op, Scan):
            return tuple(each for each in self.of(op.value) if not _has_gaps_along(each, op))
        axes = _axes_from(op, number)
        return axes.inverse.moved(self.of(op.value)) if axes else ()

    def written_by(self, op: UpdateOp | ScatterOp) -> Extents:
        """Of what it stores. To store padding is to store nothing."""
        return self._written.get(op, ())

    def _made_of_padding(self, op: Op) -> Extents:
        if mask := mask_of(op):
            inner = self._padding.get(op.inputs[1], ())
            return _union(inner, [mask.extent]) if mask.is_hint else _without(inner, mask.extent)
        found = [
            axes.moved(self._padding.get(each, ())) if (axes := _axes_from(op, number, True)) else ()
            for number, each in enumerate(op.inputs)
        ]
        if isinstance(op, ConcatenateOp | UpdateOp | ScatterOp):
            return _common(found[:2] if isinstance(op, UpdateOp) else found)
        # A flag that is no padding itself may be a mask in a form that is not known here.
        flags = [own for own, each in zip(found, op.inputs) if each.type.dtype == "bool"]
        return _common([_union(*found), *(flags if isinstance(op, MapOp) else ())])

    def _visit_backwards(self, block: Block) -> None:
        for op in reversed(ops_of(block)):
            for value in op.outputs:
                self._gather_needs(value, op)
            if isinstance(op, UpdateOp) or DISTINCT in op.attributes:
                stored = op.inputs[1 if isinstance(op, UpdateOp) else 2]
                self._written[op] = _union(
                    self.of_operand(op, op.inputs.index(stored, 1)), self._padding.get(stored, ())
                )
            elif isinstance(op, Loop):
                self._visit_loop(op)
            elif isinstance(op, IfOp):
                for side in op.blocks:
                    self._visit_backwards(side)

    def _visit_loop(self, op: Loop) -> None:
        """The next iteration is first taken to need no more than the loop's readers, until that holds."""
        for value in op.carried:
            self._needed.pop(value, None)
        while True:
            before = [self._needed.get(each) for each in op.carried]
            self._visit_backwards(op.block)
            for value, earlier in zip(op.carried, before):
                self._gather_needs(value, op)
                if earlier is not None:
                    self._needed[value] = _common([earlier, self.of(value)])
            if before == [self._needed.get(each) for each in op.carried]:
                return

    def _gather_needs(self, value: Value, op: Op) -> None:
        """`op` is where the value is made, at the latest."""
        needs = [need for use in value.uses if (need := self._need_of(use.operation, use.index)) is not None]
        if value in self._exact:
            self._needed[value] = ()
        elif needs:
            extents = _union(self._padding.get(value, ()), _common(needs))
            self._needed[value] = tuple(each for each in extents if self._is_known(each.size, op))

    def _need_of(self, user: Operation, number: int) -> Extents | None:
        """None if nothing is yet known to need what the user makes of its operand."""
        assert isinstance(user, Op)
        holder = user.parent_op() if isinstance(user, YieldOp) else user
        if isinstance(holder, Loop | IfOp) and isinstance(user, Forwarding):
            names = list(user.new_names(number))
            if not names or (isinstance(holder, WhileOp) and names[0] is holder.carried[0]):
                return ()
            needs = [self._needed[each] for each in names if each in self._needed]
            return _common(needs) if needs else None
        if isinstance(user, Primitive) and user.value not in self._needed:
            return None
        return self.of_operand(user, number)

    def _bypass(self, op: Op) -> None:
        """Hand what lies behind a mask to each reader that would not see the mask.

        Integers keep theirs. A kernel may compute padding, and must not index with it.
        """
        if (mask := mask_of(op)) and (mask.is_hint or not is_integer(op.value.type.dtype)):
            for use in list(op.value.uses):
                if mask.is_hint or mask.extent in (self._need_of(use.operation, use.index) or ()):
                    use.operation.operands[use.index] = op.inputs[1]

    def _note_exact(self, value: Value) -> None:
        self._exact.add(value)
        if isinstance(op := value.owner, View):
            self._note_exact(op.source)
        elif isinstance(op, MapOp) and mask_of(op):
            self._note_exact(op.inputs[1])

    def _is_known(self, size: Value, op: Op) -> bool:
        """Whether the size is found before the op, in its block or one around it."""
        block = block_of(size)
        is_around = block is not None and block.find_ancestor_op_in_block(op) is not None
        return is_around and self._order.get(size.owner, -1) < self._order[op]


def _ops_in(function: FuncOp) -> list[Op]:
    return list(nested_ops(function.block, Body))


def _remove_unused(function: FuncOp, kept: Container[Value]) -> None:
    for op in reversed(_ops_in(function)):
        if isinstance(op, Primitive) and not op.value.uses and op.value not in kept:
            erase(op)


def _compute_early(size: Value) -> None:
    """Arithmetic on sizes stands at its first mask, but what comes before that can use it too."""
    op = size.owner
    if isinstance(op, MapOp | ConstantOp) and size.type.size == 1 and op.parent:
        for operand in op.inputs:
            _compute_early(operand)
        first: Operation = op
        while first.prev_op and set(op.inputs).isdisjoint(first.prev_op.results):
            first = first.prev_op
        if first is not op:
            move_before(op, first)


def _source_of(value: Value) -> Value:
    while isinstance(value.owner, View):
        value = value.owner.source
    return value


def _union(*groups: Iterable[Extent]) -> Extents:
    return tuple(dict.fromkeys(extent for group in groups for extent in group))


def _common(groups: list[Extents]) -> Extents:
    return tuple(extent for extent in groups[0] if all(extent in each for each in groups)) if groups else ()


def _without(extents: Extents, cleared: Extent) -> Extents:
    """Another extent along the same axis, such as one from before a slice, goes too."""
    low, high = cleared.stride, cleared.stride * cleared.bound
    return tuple(each for each in extents if each.stride >= high or each.stride * each.bound <= low)


def _has_gaps_along(extent: Extent, op: Scan) -> bool:
    """Whether an element outside the extent may come before one inside it, along the scan's axis."""
    inner, outer = (prod(op.type.shape[op.axis.data + n :]) for n in (1, 0))
    period = extent.stride * extent.bound
    return inner % period != 0 and period % outer != 0


def _axes_from(op: Op, number: int, is_forward: bool = False) -> Axes | None:
    """The axes of an operand along which each element goes only to the same place of the result."""
    if len(op.results) != 1 or not op.value.type.size or not op.inputs[number].type.size:
        return None
    old, new = op.inputs[number].type.shape, op.value.type.shape
    if isinstance(op, MapOp | CastOp) or (isinstance(op, UpdateOp | ScatterOp) and number == 0):
        return Axes.of_elements(prod(old))
    if isinstance(op, ReshapeOp | TransposeOp | BroadcastOp):
        return axes_of(op)
    if isinstance(op, ContractOp):
        return Axes.of_product(op, number)
    pairs = _kept_axes(op, number, is_forward)
    return Axes(old, new, dict(pairs)) if pairs is not None else None


def _kept_axes(op: Op, number: int, is_forward: bool) -> Iterable[tuple[int, int]] | None:
    old, new = op.inputs[number].type.shape, op.value.type.shape

    def all_but(axis: int, growth: int = 0) -> Iterator[tuple[int, int]]:
        return ((n, n + growth * (n > axis)) for n in range(len(old)) if n != axis)

    if isinstance(op, ReduceOp):
        return ((axis, n) for n, axis in enumerate(x for x in range(len(old)) if x not in op.axes.data))
    if isinstance(op, ArgReduceOp | WindowOp | ConcatenateOp | Scan):
        return all_but(op.axis.data, len(new) - len(old))
    if isinstance(op, ConvolutionOp):
        return [(0, number)] if number == 0 or op.groups.data == 1 else []
    if isinstance(op, GatherOp):
        axis = op.axis.data
        return ((n, axis + n) for n in range(len(old))) if number else all_but(axis, len(new) - len(old))
    if isinstance(op, PadOp) or (isinstance(op, Sliced) and number == isinstance(op, UpdateOp)):
        moved = op.run_time_offsets if isinstance(op, Sliced) else ()
        starts = zip(op.starts.data, op.steps.data)
        may_cut = isinstance(op, SliceOp) or (isinstance(op, PadOp) and not is_forward)
        return (
            (n, n)
            for n, each in enumerate(starts)
            if each == (0, 1) and n not in moved and (may_cut or old[n] == new[n])
        )
    return None
