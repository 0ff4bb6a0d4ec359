"""Writes the kernel for one group of roots, in the form that its first root calls for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from xdsl.ir import Block

from mlgraph.core.elements import is_float
from mlgraph.dialects.attributes import Elements
from mlgraph.dialects.base import position_of
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.index import Index, flatten
from mlgraph.dialects.kernel import (
    EvaluateOp,
    FailOp,
    FusedOp,
    ProductOp,
    ReductionOp,
    ScanStepOp,
    YieldOp,
)
from mlgraph.dialects.locations import fuse_locations
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    AssertOp,
    CheckIndexOp,
    ConcatenateOp,
    ContractOp,
    EmptyOp,
    ReduceOp,
    Scan,
    ScatterOp,
    SparseProductOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import DISTINCT, without_reshapes
from mlgraph.dialects.tensor.padding import Axes, Extents
from mlgraph.dialects.types import Scalar, ScalarType, Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.fuse.body import Body
from mlgraph.transforms.fuse.convolution import write_convolution
from mlgraph.transforms.fuse.groups import Frame, Group
from mlgraph.transforms.fuse.reordered import convolution_of
from mlgraph.transforms.fuse.roots import Root, Roots
from mlgraph.transforms.fuse.sparse import write_sparse_product
from mlgraph.transforms.kernel import views
from mlgraph.transforms.kernel.combiners import Monoid, first_extreme, reduction_by, region_of
from mlgraph.transforms.kernel.extents import has_hints
from mlgraph.transforms.kernel.hints import Condition, conditions_at, idle_terms, shared
from mlgraph.transforms.tensor.affine import are_distinct
from mlgraph.transforms.tensor.decompose import frame_of
from mlgraph.transforms.tensor.precision import rounding_of

LONGEST_F32_SCAN = 64  # steps. A longer sum keeps its total in f64, or its error would grow with each.


def build_kernel(group: Group, roots: Roots, computed: dict[Value, Value], run: Run) -> None:
    """Insert the kernel, and note in `computed` which of its results stands for each root's value."""
    body = Body(group, roots)
    head = group.first.op
    if isinstance(head, ContractOp):
        _write_product(body, head)
    elif convolution := convolution_of(head):
        write_convolution(body, convolution)
    elif isinstance(head, SparseProductOp):
        write_sparse_product(body, head, run.allows("split-sparse-rows"))
    elif isinstance(head, Scan):
        _write_scan(body, head)
    elif isinstance(head, ScatterOp):
        _write_scatter(body, head)
    elif isinstance(head, CheckIndexOp | AssertOp):
        _write_check(body, head)
    elif group.frame:
        _write_rows(body, group.frame)
    else:
        (position,) = body.point(group.size)
        body.hint_at(group.roots, position)
        body.write_members(group.roots, position)

    assert head.parent is not None
    tied = []
    for value in body.outputs:
        start = without_reshapes(value.owner.x) if isinstance(value.owner, UpdateOp | ScatterOp) else None
        if isinstance(value.owner, ConcatenateOp) and len(_pieces_in(group, value)) < len(value.owner.inputs):
            if value not in computed:
                head.parent.insert_op_before(empty := EmptyOp(value.type), head)
                computed[value] = empty.value
            start = computed[value]
        tied.append(-1 if start is None else position_of(body.input(start)))
    kernel = FusedOp(list(body.inputs), [value.type for value in body.outputs], tied, body.entry)
    kernel.location = fuse_locations(op.location for op in body.sources)
    head.parent.insert_op_before(kernel, head)
    computed.update(zip(body.outputs, kernel.results))


def _pieces_in(group: Group, value: Value) -> list[Root]:
    return [root for root in group.roots if root.op is value.owner]


def _write_rows(body: Body, frame: Frame) -> None:
    group, length = body.group, frame[1]
    (row,) = body.point(frame[0] * frame[2])
    body.hint(shared(_of_row(group, root, frame, row) for root in group.roots))
    is_unrolled = all(root.taps for root in group.roots if root.kind == "reduce")
    taps: list[dict[object, Scalar]] = [{} for _ in range(length if is_unrolled else 0)]  # what each knows
    for root in () if is_unrolled else group.roots:
        readers = body.roots.readers.get(root.op.value, ())
        if not group.is_per_row(root) and any(
            group.stages.get(each, -1) > group.stages[root] for each in readers
        ):
            body.kept[root.op.value] = body.local(root.op.value.type.dtype, length)
    finished: list[Root] = []
    last = max(group.stages.values()) + 1
    # An update of each row's one element can be made in place only after every reduction.
    stages = group.stages | {x: last for x in group.roots if x.kind == "piece" and group.is_per_row(x)}
    for stage in range(last + 1):
        members = [root for root in group.roots if stages[root] == stage]
        body.write_members(finished + [root for root in members if root.size != group.size], row)
        inner = [root for root in members if root.size == group.size]
        finished = [root for root in inner if root.kind == "reduce"]
        if is_unrolled:
            _write_taps(body, inner, frame, row, taps)
        elif inner:
            _write_reduction(body, inner, frame, row)


def _of_row(group: Group, root: Root, frame: Frame, row: Index) -> list[Condition]:
    if group.is_per_row(root):
        return conditions_at(root.extents, row)
    return _at_all_steps(root.extents, frame, row)


def _at_all_steps(extents: Extents, frame: Frame, row: Index) -> list[Condition]:
    return conditions_at(Axes(frame, (frame[0], frame[2]), {0: 0, 2: 1}).moved(extents), row)


def _hint_steps(body: Body, block: Block, conditions: Iterable[Condition]) -> None:
    body.hint(each for each in conditions if each.coordinate.mentions(block.args[0]))


def _write_taps(
    body: Body, members: Sequence[Root], frame: Frame, row: Index, taps: Sequence[dict[object, Scalar]]
) -> None:
    """The same as `_write_reduction`, in straight code."""
    terms = []
    for tap, known in enumerate(taps):
        body.known = body.known.new_child(known)
        terms.append(body.write_members(members, _in_frame(frame, row, Index(tap))))
        body.known = body.known.parents
    for op, own in zip((root.op for root in members if isinstance(root.op, ReduceOp)), zip(*terms)):
        body.known[op.value] = _in_pairs(body, REDUCTIONS[op.kind.data].function, own)


def _in_pairs(body: Body, fn: str, terms: Sequence[Scalar]) -> Scalar:
    if not (half := len(terms) // 2):
        return terms[0]
    return body.apply(fn, _in_pairs(body, fn, terms[:half]), _in_pairs(body, fn, terms[half:]))


def _write_reduction(body: Body, members: Sequence[Root], frame: Frame, row: Index) -> None:
    """One loop along a row. Afterwards the body knows the value of each reduction among its members."""
    reductions = [root.op for root in members if isinstance(root.op, ReduceOp | ArgReduceOp)]
    position_dtype = "i32" if frame[1] < 2**31 else "i64"  # as wide as an f32, so that both fill a vector
    terms: list[Scalar] = []
    monoids: list[Monoid] = []
    answers: list[int] = []  # the number of each one's result
    with body.nested(frame[1]) as block:
        body.step = Index.of(block.args[0])
        position = _in_frame(frame, row, body.step)
        idle = (
            idle_terms(x.op, 0, position) if x.kind == "reduce" else conditions_at(x.extents, position)
            for x in members
        )
        _hint_steps(body, block, shared(idle))
        for op, term in zip(reductions, body.write_members(members, position)):
            if isinstance(op, ArgReduceOp):
                terms += term, body.add(EvaluateOp(body.step, ScalarType(position_dtype)))
                monoids.append(first_extreme(op.kind.data, term.type.dtype, position_dtype))
            else:
                terms.append(term)
                monoids.append(reduction_by(op.kind.data, term.type.dtype))
            answers.append(len(terms) - 1)
        body.insert(YieldOp(*terms))
    results = body.insert(ReductionOp(block, *region_of(*monoids)))
    for op, number in zip(reductions, answers):
        total = body.convert(results[number], op.type.dtype)
        if isinstance(op, ArgReduceOp) and has_hints(block):  # it may have skipped every step
            is_found = body.apply("less", total, body.literal(frame[1], "i64"))
            total = body.apply("where", is_found, total, body.literal(0, "i64"))
        body.known[op.value] = total


def _write_product(body: Body, op: ContractOp) -> None:
    batches, rows, columns, depth = op.sizes
    batch, row, column = body.point(batches, rows, columns)
    position = flatten([batch, row, column], (batches, rows, columns))
    body.hint_at(body.group.roots, position)
    blocks = []
    for number, operand in enumerate(op.inputs):
        with body.nested(depth) as block:
            step = Index.of(block.args[0])
            places = (
                flatten([batch, row, step], (batches, rows, depth)),
                flatten([batch, step, column], (batches, depth, columns)),
            )
            idle = shared(idle_terms(op, side, x) for side, x in enumerate(places))
            if op.type.device == "gpu":  # where a whole part of a split depth may be padding
                body.hint(idle)
            else:
                _hint_steps(body, block, idle)
            body.insert(YieldOp(body.element(operand, places[number])))
        blocks.append(block)
    is_tf32 = rounding_of(op, body.roots.options) == "tf32"
    body.known[op.value] = body.add(ProductOp(blocks[0], blocks[1], is_tf32))
    body.write_members(body.group.roots, position)


def _write_scan(body: Body, op: Scan) -> None:
    frame = frame_of(op.type.shape, [op.axis.data])
    (row,) = body.point(frame[0] * frame[2])
    dtype = op.type.dtype
    is_sum = op.reduction == "sum" and is_float(dtype)
    running = "f64" if is_sum and frame[1] > LONGEST_F32_SCAN else dtype
    monoid = reduction_by(op.reduction, running)
    if is_sum:  # only -0.0 leaves the first element as it is
        monoid = monoid._replace(identities=(Elements.of(-0.0, running),))
    extents = body.roots.reach.of_operand(op, 0)
    body.hint(_at_all_steps(extents, frame, row))
    with body.nested(frame[1]) as block:
        position = _in_frame(frame, row, Index.of(block.args[0]))
        _hint_steps(body, block, conditions_at(extents, position))
        term = body.convert(body.element(op.x, position), running)
        total = body.add(ScanStepOp([term], *region_of(monoid)))
        body.store(body.convert(total, dtype), body.output(op.value), position)
    body.insert(ReductionOp(block, *region_of(), order="scan"))


def _write_scatter(body: Body, op: ScatterOp) -> None:
    shape, axis = op.type.shape, op.axis.data
    frame = prod(shape[:axis]), op.indices.type.size, prod(shape[axis + 1 :])

    def write(position: Index) -> None:
        body.hint([*idle_terms(op, 2, position), *conditions_at(body.group.first.extents, position)])
        update = body.element(op.updates, position)
        index = views.in_indexed(shape, axis, op.indices, position, body.index_of)
        body.store(update, body.output(op.value), index, None if op.kind.data == "set" else op.kind.data)

    if frame[1] > 1 and (DISTINCT in op.attributes or are_distinct(op.indices, shape[axis])):
        write(*body.point(op.updates.type.size))
        return
    (row,) = body.point(frame[0] * frame[2])
    with body.nested(frame[1]) as block:
        write(_in_frame(frame, row, Index.of(block.args[0])))
    body.insert(ReductionOp(block, *region_of(), order="scatter"))


def _write_check(body: Body, op: CheckIndexOp | AssertOp) -> None:
    (position,) = body.point(op.inputs[0].type.size)
    idle = idle_terms(op, 0, position)
    if isinstance(op, CheckIndexOp):  # whose result is stored, wherever that is needed
        idle = shared([idle, conditions_at(body.roots.reach.of(op.value), position)])
    body.hint(idle)
    x, zero = body.element(op.inputs[0], position), body.literal(0, "i64")
    if isinstance(op, AssertOp):
        failed, culprit = body.apply("xor", x, body.literal(True, "bool")), zero
    else:
        low, size, culprit = body.literal(op.low.data, "i64"), body.literal(op.size.data, "i64"), x
        failed = body.apply("or", body.apply("less", x, low), body.apply("greater_equal", x, size))
        wrapped = body.apply("where", body.apply("less", x, zero), body.apply("add", x, size), x)
        # A bad index becomes 0, so that a GPU can run on safely until the host sees the failure.
        body.store(body.apply("where", failed, zero, wrapped), body.output(op.value), position)
    message = op.message.data.replace("{}", "{{}}") if isinstance(op, AssertOp) else op.message.data
    with body.when(failed):
        body.insert(failure := FailOp(culprit, message))
    failure.location = op.location


def _in_frame(frame: Frame, row: Index, step: Index) -> Index:
    return flatten([row // frame[2], step, row % frame[2]], frame)
