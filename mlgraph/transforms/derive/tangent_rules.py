"""For each primitive, the tangent of its result from those of its operands. None stands for zero."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce, singledispatch

from mlgraph.core.elements import is_float
from mlgraph.core.errors import CompileError
from mlgraph.dialects.base import clone
from mlgraph.dialects.tensor import (
    Builder,
    CastOp,
    ConcatenateOp,
    ContractOp,
    ConvolutionOp,
    EmptyOp,
    GatherOp,
    IdentityOp,
    MapOp,
    PadOp,
    ReduceOp,
    Scan,
    ScatterOp,
    SparseProductOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.derive.partials import partial_derivatives
from mlgraph.transforms.derive.reductions import reduction_tangent, scan_tangent

Tangent = Value | None


def or_zeros(builder: Builder, tangent: Tangent, value: Value) -> Value:
    """What holds nothing yet, such as a tape, has a tangent that holds nothing."""
    if tangent is not None:
        return tangent
    return (
        builder.add(EmptyOp(value.type)) if isinstance(value.owner, EmptyOp) else builder.full(value.type, 0)
    )


def total(builder: Builder, terms: Iterable[Tangent]) -> Tangent:
    present = [each for each in terms if each is not None]
    return reduce(lambda a, b: builder.map("add", a, b), present) if present else None


@singledispatch
def push_forward(op: Primitive, tangents: Sequence[Tangent], builder: Builder) -> Tangent:
    """At least one operand has a tangent."""
    raise CompileError(f"{op.name} has no derivative")


@push_forward.register(View)
@push_forward.register(CastOp)
@push_forward.register(UpdateOp)
@push_forward.register(GatherOp)
@push_forward.register(ConcatenateOp)
def push_forward_linear(op: Primitive, tangents: Sequence[Tangent], builder: Builder) -> Tangent:
    """The same op, on the tangents of its floats."""
    floats = {x: or_zeros(builder, t, x) for x, t in zip(op.inputs, tangents) if is_float(x.type.dtype)}
    return builder.add(clone(op, floats))


@push_forward.register
def push_forward_scatter(op: ScatterOp, tangents: Sequence[Tangent], builder: Builder) -> Tangent:
    if op.kind.data == "max":
        raise CompileError("a scatter of maxima has no derivative")
    return push_forward_linear(op, tangents, builder)


@push_forward.register
def push_forward_pad(op: PadOp, tangents: Sequence[Value], builder: Builder) -> Tangent:
    return builder.add(PadOp(tangents[0], op.starts.data, op.steps.data, op.type.shape))


@push_forward.register
def push_forward_identity(op: IdentityOp, tangents: Sequence[Tangent], builder: Builder) -> Tangent:
    return None if op.role.data == "stop_gradient" else tangents[0]


@push_forward.register
def push_forward_map(op: MapOp, tangents: Sequence[Tangent], builder: Builder) -> Tangent:
    if op.fn.data == "where":
        return push_forward_linear(op, tangents, builder)
    scales = partial_derivatives(builder, op)
    return total(builder, [scale(t) for n, scale in scales.items() if (t := tangents[n]) is not None])


@push_forward.register
def push_forward_reduce(op: ReduceOp, tangents: Sequence[Value], builder: Builder) -> Tangent:
    return reduction_tangent(builder, op, tangents[0])


@push_forward.register
def push_forward_scan(op: Scan, tangents: Sequence[Value], builder: Builder) -> Tangent:
    return scan_tangent(builder, op, tangents[0])


@push_forward.register
def push_forward_contract(op: ContractOp, tangents: Sequence[Tangent], builder: Builder) -> Tangent:
    left, right = tangents
    pairs = (left, op.right), (op.left, right)
    return total(builder, [builder.add(ContractOp(a, b)) for a, b in pairs if a and b])


@push_forward.register
def push_forward_convolution(op: ConvolutionOp, tangents: Sequence[Tangent], builder: Builder) -> Tangent:
    pairs = (tangents[0], op.filter), (op.x, tangents[1])
    return total(builder, [builder.add(op.on(a, b)) for a, b in pairs if a and b])


@push_forward.register
def push_forward_sparse_product(
    op: SparseProductOp, tangents: Sequence[Tangent], builder: Builder
) -> Tangent:
    dense, *parts = op.inputs
    terms = [builder.add(SparseProductOp(tangents[0], parts))] if tangents[0] else []
    if tangents[3]:
        parts[2::3] = [or_zeros(builder, t, x) for t, x in zip(tangents[3::3], parts[2::3])]
        terms.append(builder.add(SparseProductOp(dense, parts)))
    return total(builder, terms)
