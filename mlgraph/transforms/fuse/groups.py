"""Gathers fusion roots into kernels, in one forward walk.

Groups stand in a fixed order. A root joins the group that makes the last of its operands, or else the latest
group with loops like its own, or else starts a new one. It may join only if all of these hold:

1. All that it reads is made in that group or an earlier one, so no cycle can form.
2. It reads another member only at its own position, or its own row, so no point waits for another.
3. Both run on one device over the same points, and reduce along the same axes if they reduce.
4. It has no schedule of its own, as a product, a scan, a scatter or a check has. Only a product takes
   followers, which become its epilogue. But a scatter to distinct places may follow a reduction.

A root that will overwrite memory also waits for that memory's readers, which spares a copy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlgraph.dialects.base import Op
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.tensor import ArgReduceOp, ReduceOp, ScatterOp, UpdateOp
from mlgraph.dialects.tensor.movement import DISTINCT, without_reshapes
from mlgraph.dialects.tensor.ops import Primitive, TransferOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.fuse.reordered import convolution_of
from mlgraph.transforms.fuse.roots import LARGE, LONGEST_KEPT_ROW, Root, Roots
from mlgraph.transforms.tensor.decompose import frame_of

HEAVIEST_GROUP = 192  # ops
MOST_BUFFERS = 64  # well inside the 4 KB that a GPU launch can pass
LONGEST_KEPT_COLUMN = 256

Frame = tuple[int, int, int]  # the sizes before, of and after the reduced axes


@dataclass(eq=False)
class Group:
    order: int
    size: int = 0
    frame: Frame | None = None
    roots: list[Root] = field(default_factory=list)
    stages: dict[Root, int] = field(default_factory=dict)  # how many loops must end before a root can start
    buffers: set[Value] = field(default_factory=set)
    weight: int = 0

    @property
    def first(self) -> Root:
        return self.roots[0]

    def is_per_row(self, root: Root) -> bool:
        """Whether the root gives one value for each row, and not for each element."""
        return root.kind == "reduce" or root.size != self.size

    def add(self, root: Root, stage: int) -> None:
        self.roots.append(root)
        self.stages[root] = stage
        self.buffers.update(_buffers_of(root))
        self.weight += root.weight
        self.frame = self.frame or _frame_of(root)


def group_roots(ops: Sequence[Op], roots: Roots, overwrites: Mapping[Value, Value], run: Run) -> list[Group]:
    """The kernels for one block's ops, in order."""
    grouper = _Grouper(roots, overwrites, run)
    for op in ops:
        for root in roots.by_op.get(op, ()):
            grouper.place(root)
        if op not in roots.by_op and (not isinstance(op, Primitive) or isinstance(op, TransferOp)):
            grouper.place_barrier(op)
    return [group for group in grouper.groups if group.roots]


class _Grouper:
    def __init__(self, roots: Roots, overwrites: Mapping[Value, Value], run: Run) -> None:
        self.groups: list[Group] = []
        self._roots, self._overwrites, self._run = roots, overwrites, run
        self._made_in: dict[Value, int] = {}
        self._last_read_in: dict[Value, int] = {}
        self._last_barrier = -1  # an op that is not fused, or a check
        self._latest_like: dict[object, Group] = {}

    def place_barrier(self, op: Op) -> None:
        self._last_barrier = len(self.groups)
        self._made_in.update((result, self._last_barrier) for result in op.results)
        self.groups.append(Group(len(self.groups)))

    def place(self, root: Root) -> None:
        latest = max((self._made_in.get(value, -1) for value, _ in root.reads), default=-1)
        earliest = self._earliest(root)
        group, stage = None, 0
        if latest >= 0 and self.groups[latest].roots:
            verdict = (
                self._stage_in(self.groups[latest], root)
                if latest >= earliest
                else "its memory is still in use"
            )
            if not self._run.allows("fuse-consumers"):
                verdict = "fuse-consumers is disabled"
            if isinstance(verdict, int):
                group, stage = self.groups[latest], verdict
            else:
                producer = next(value for value, _ in root.reads if self._made_in.get(value) == latest)
                self._note_apart(root, self._roots.by_value[producer][0], verdict)
        key = _likeness(root)
        sibling = self._latest_like.get(key)
        if (
            group is None
            and sibling
            and sibling.order >= max(latest + 1, earliest)
            and self._gains(sibling, root)
        ):
            group = sibling if self._stage_in(sibling, root) == 0 else None
        if group is None:
            group = Group(len(self.groups), root.size)
            self.groups.append(group)
            if root.kind in ("map", "piece", "reduce"):
                self._latest_like[key] = group
        group.add(root, stage)
        for value in root.op.outputs:
            self._made_in[value] = max(self._made_in.get(value, -1), group.order)
        for value, _ in root.reads:
            self._last_read_in[value] = max(self._last_read_in.get(value, -1), group.order)
        if root.kind == "check":
            self._last_barrier = group.order

    def _earliest(self, root: Root) -> int:
        """A root that will overwrite memory waits for its readers, or the memory would be copied."""
        op = root.op
        if isinstance(op, UpdateOp | ScatterOp):
            old = without_reshapes(op.x)
            return 1 + max(self._made_in.get(old, -1), self._last_read_in.get(old, -1), self._last_barrier)
        if op.results and op.value in self._overwrites:
            return max(self._last_read_in.get(self._overwrites[op.value], -1), self._last_barrier + 1)
        return 0

    def _gains(self, group: Group, root: Root) -> bool:
        """Whether independent work saves a launch that matters, or a pass over a large input."""
        shares = any(value in group.buffers and value.type.size >= root.size for value, _ in root.reads)
        return self._run.allows("fuse-siblings") and (root.size < LARGE or shares)

    def _stage_in(self, group: Group, root: Root) -> int | str:
        """The root's stage if it can join the group, or else why it cannot."""
        if reason := _mismatch(group, root):
            return reason
        if any(self._made_in.get(size) == group.order for size in root.sizes):
            return "it needs the size before it starts"
        frame = group.frame or _frame_of(root)
        position, stage = Index.of(root.position), 0
        for value, index in root.reads:
            if self._made_in.get(value) != group.order:
                continue
            producer = self._roots.by_value[value][0]
            if producer.kind in ("piece", "scatter"):
                return "it reads a tensor that is assembled from pieces"
            expected = position
            if frame and group.is_per_row(producer) and root.size == group.size:
                expected = position // (frame[1] * frame[2]) * frame[2] + position % frame[2]
            elif root.size != group.size and not group.is_per_row(producer):
                return "it reads only part of the result"
            if index != expected:
                return "it reads the result in another order, or across rows"
            stage = max(stage, group.stages[producer] + (producer.kind == "reduce"))
        too_long = frame and frame[1] > (LONGEST_KEPT_ROW if frame[2] == 1 else LONGEST_KEPT_COLUMN)
        if too_long and stage and root.size == group.size:
            return "the rows are too long to keep between two passes"
        return stage

    def _note_apart(self, root: Root, producer: Root, reason: str) -> None:
        name = producer.op.name.partition(".")[2]
        self._run.remark("unfused", f"{root.op.name.partition('.')[2]} after {name}", root.op, reason)


def _mismatch(group: Group, root: Root) -> str:
    head = group.first
    ends_rows = DISTINCT in root.op.attributes and group.frame and root.size == group.size
    if head.kind in ("scan", "scatter", "check") or not (
        root.kind in ("map", "piece", "reduce") or ends_rows
    ):
        alone = root.kind if root.kind not in ("map", "piece", "reduce") else head.kind
        return f"a {'sparse product' if alone == 'sparse' else alone} needs a schedule of its own"
    if _device_of(head) != _device_of(root):
        return "it runs on the other device"
    if group.weight + root.weight > HEAVIEST_GROUP or len(group.buffers | _buffers_of(root)) > MOST_BUFFERS:
        return "the kernel is large enough already"
    rows = group.frame[0] * group.frame[2] if group.frame and root.kind != "reduce" else None
    if root.size not in (group.size, rows):
        return "the shapes differ"
    if _differ_in_extents(head, root):
        return "their run-time sizes differ"
    if head.kind in ("product", "sparse"):
        if root.kind == "reduce":
            return "a reduction cannot follow a product in one kernel"
        convolution = convolution_of(head.op)
        columns = convolution.geometry.positions if convolution else head.op.value.type.shape[-1]
        row, column = Symbol(group.size // columns), Symbol(columns)
        point = {root.position: Index.of(row) * columns + Index.of(column)}
        if any(index.substitute(point).stride(column) is None for _, index in root.reads):
            return "its other operands do not follow the product's columns"
    if root.kind == "reduce" and group.frame not in (None, _frame_of(root)):
        return "it reduces along other axes"
    if root.kind == "reduce" and not group.frame and root.size >= LARGE and _device_of(root) == "cpu":
        return "its loop could not interleave in vectors" if any(x.interleaves for x in group.roots) else ""
    return ""


def _differ_in_extents(first: Root, second: Root) -> bool:
    """Together they would run as far as either does. A reduction skips the terms that its masks clear."""
    own, other = (
        set(x.sizes if x.kind == "reduce" else (y.size for y in x.extents)) for x in (first, second)
    )
    if first.size == second.size:
        return own != other
    return first.kind == "reduce" and not {each.size for each in first.extents} <= other


def _frame_of(root: Root) -> Frame | None:
    op = root.op
    if isinstance(op, ArgReduceOp):
        return frame_of(op.x.type.shape, [op.axis.data])
    return frame_of(op.x.type.shape, op.axes.data) if isinstance(op, ReduceOp) else None


def _device_of(root: Root) -> str:
    value: Value = (root.op.outputs or root.op.inputs)[0]
    return value.type.placement


def _buffers_of(root: Root) -> set[Value]:
    return {*(value for value, _ in root.reads), *root.op.results}


def _likeness(root: Root) -> object:
    """Equal for roots whose loops would be nested alike."""
    op = root.op
    value = (
        root.piece[0] if root.piece else op.part if isinstance(op, UpdateOp) else (op.outputs or op.inputs)[0]
    )
    return _device_of(root), _frame_of(root) or tuple(size for size in value.type.shape if size > 1)
