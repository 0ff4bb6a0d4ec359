"""Packs the tensors that ranks exchange into flat buckets, and starts each as soon as it is full.

    %g2 = ...                               %g2 = ...
    %g1 = ...                       =>      %b = collective(concatenate(%g2, ...))
    %s1, %s2 = collective(%g1, %g2)         %g1 = ...
                                            %s2 = slice(%b)

A *round* is some collectives of one block, of which none needs another's result. Its tensors are put in the
order in which they are expected: gradients by their `readiness`, and the rest last first, as a backward pass
gives them. Small ones of one kind and type then share a bucket, and a large one travels alone, with no copy.

Every rank must make the same buckets, though its batch may have another size and so compile differently.
So that order never depends on where the operands turn out to be computed. And ranks may meet in the two sides
of a branch, so there a round is one collective, and keeps its order.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, MOST_ELEMENTS, SUM_SCATTER
from mlgraph.core.elements import ELEMENTS, integer_range, is_float, item_size, unsigned_like
from mlgraph.dialects.attributes import Int
from mlgraph.dialects.base import Op, captures, erase, nested_ops, ops_of
from mlgraph.dialects.kernel import Body
from mlgraph.dialects.module import all_ops, functions_of
from mlgraph.dialects.tensor import (
    Builder,
    CallLike,
    CastOp,
    CollectiveOp,
    ConcatenateOp,
    ConstantOp,
    IfOp,
    MapOp,
)
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run, move_before

# Bytes from which a message costs more for its size than for its being one. Only the CPU's was measured.
FULL_BUCKET = {"cpu": 1 << 20, "gpu": 1 << 23}


class BucketCollectives(Pass):
    """Packs what ranks exchange into flat buckets, in the types that MPI and NCCL reduce alike."""

    name = "mlg-bucket-collectives"
    accepts = ("placed",)
    switches: ClassVar[dict[str, str]] = {
        "share-buckets": "send small tensors to the other ranks together",
        "overlap-collectives": "start a collective as soon as its tensors are made, and work on meanwhile",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        if not any(isinstance(op, CollectiveOp) and not op.tag for op in all_ops(module)):
            return
        functions, exchanging = functions_of(module), set[str]()
        for name, function in functions.items():
            if _exchanges(function, exchanging):
                exchanging.add(name)
        called_in_branches: set[str] = set()

        def visit(block: Block, is_in_branch: bool) -> None:
            for op in ops_of(block):
                if isinstance(op, CallLike) and is_in_branch:
                    called_in_branches.add(op.callee.data)
                for inner in () if isinstance(op, Body) else op.blocks:
                    visit(inner, is_in_branch or isinstance(op, IfOp))
            for round_ in list(_rounds(block, exchanging, is_in_branch)):
                _pack(round_, exchanging, is_in_branch, run)

        for name in reversed(functions):  # callers first
            if name in exchanging:
                visit(functions[name].block, name in called_in_branches)


def _exchanges(op: Op, functions: set[str]) -> bool:
    inside = (each for block in op.blocks for each in nested_ops(block, Body))
    return any(
        isinstance(each, CollectiveOp) or (isinstance(each, CallLike) and each.callee.data in functions)
        for each in (op, *inside)
    )


class _Round(NamedTuple):
    ops: list[CollectiveOp]
    readers: list[Op]  # the primitives among them that need their results, and so must follow them all


def _rounds(block: Block, exchanging: set[str], is_in_branch: bool) -> Iterator[_Round]:
    round_, readers, results = _Round([], []), list[Op](), set[Value]()
    for op in ops_of(block):
        reads = not results.isdisjoint((*op.inputs, *captures(op.blocks)))
        joins = isinstance(op, CollectiveOp) and not op.tag
        if reads and isinstance(op, Primitive):
            readers.append(op)
            results.update(op.results)
        elif round_.ops and (reads or (is_in_branch if joins else _exchanges(op, exchanging))):
            yield round_
            round_, readers, results = _Round([], []), [], set()
        if joins:
            assert isinstance(op, CollectiveOp)
            round_.ops.append(op)
            round_.readers.extend(readers)
            readers.clear()
            results.update(op.results)
    if round_.ops:
        yield round_


class _Member(NamedTuple):
    op: CollectiveOp
    number: int  # among the op's operands
    ordinal: int  # among the round's

    @property
    def operand(self) -> Value:
        return self.op.inputs[self.number]

    @property
    def result(self) -> Value:
        return self.op.outputs[self.number]

    @property
    def share(self) -> int:
        """The elements of one rank's share."""
        return min(self.operand.type.size, self.result.type.size)

    @property
    def sent_as(self) -> str:
        """MPI and NCCL share no halves and no short integers, and neither says what a NaN's maximum is."""
        kind, dtype = self.op.kind.data, self.operand.type.dtype
        if kind == ALL_GATHER:
            return dtype
        if is_float(dtype):
            return (
                f"i{ELEMENTS[ELEMENTS[dtype].compute].bits}" if kind == ALL_MAX else ELEMENTS[dtype].compute
            )
        return dtype if item_size(dtype) >= 4 else "i32"

    @property
    def expected(self) -> tuple[bool, int, int]:
        readiness = self.op.readiness.data[self.number] if self.op.readiness else 0
        return not readiness, readiness, -self.ordinal

    def describe(self) -> str:
        role = self.op.role.data if self.op.role else ""
        return f"{self.op.kind.data} {role} {self.ordinal} {self.operand.type.on(None).short()}"


def _pack(round_: _Round, exchanging: set[str], is_in_branch: bool, run: Run) -> None:
    last, after = round_.ops[-1], round_.ops[-1].next_op
    assert last.parent is not None
    for reader in round_.readers:
        move_before(reader, after)
    operands = [(op, number) for op in round_.ops for number in range(len(op.inputs))]
    members = [_Member(*each, ordinal) for ordinal, each in enumerate(operands)]
    if not is_in_branch:
        members.sort(key=lambda each: each.expected)
    builder = Builder(last.parent, last)
    buckets = [(each, _start(builder, each)) for each in _buckets(members, run)]
    for bucket, exchange in buckets:
        _unpack(builder, bucket, exchange.value)
    for op in round_.ops:
        erase(op)
    if run.allows("overlap-collectives"):
        _hoist([exchange for _, exchange in buckets], exchanging)


def _buckets(members: Sequence[_Member], run: Run) -> list[list[_Member]]:
    """In the order in which they fill."""
    buckets: list[list[_Member]] = []
    filling: dict[object, tuple[list[_Member], int]] = {}
    for member in members:
        full = FULL_BUCKET[member.operand.type.placement] if run.allows("share-buckets") else 0
        key, size = (
            (member.op.kind, member.op.ranks, member.sent_as),
            member.share * item_size(member.sent_as),
        )
        bucket, held = ([], 0) if size >= full else filling.pop(key, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(member)
        if held + size < full:
            filling[key] = bucket, held + size
    places = {member: place for place, member in enumerate(members)}
    return sorted(buckets, key=lambda bucket: places[bucket[-1]])


def _start(builder: Builder, bucket: Sequence[_Member]) -> CollectiveOp:
    op, dtype = bucket[0].op, bucket[0].sent_as
    layers = (op.ranks.data,) * (op.kind.data == SUM_SCATTER)
    pieces = [
        builder.like(each.op).reshape(_encoded(builder, each), (*layers, each.share))
        for each in bucket
        if each.share
    ]
    builder.like(op)
    if not pieces:  # the ranks must still find that they agree
        pieces = [builder.full(bucket[0].operand.type.typed(dtype).shaped((*layers, 1)), 0)]
    packed = pieces[0] if len(pieces) == 1 else builder.add(ConcatenateOp(pieces, len(layers)))
    op.require(packed.type.shape[-1] <= MOST_ELEMENTS, f"an operand has more than {MOST_ELEMENTS} elements")
    builder.insert(exchange := CollectiveOp(op.kind.data, [packed], op.ranks.data))
    tag = zlib.crc32(";".join(each.describe() for each in bucket).encode(errors="replace"))
    exchange.properties |= {"tag": Int(tag), "tensors": Int(len(bucket))}
    return exchange


def _unpack(builder: Builder, bucket: Sequence[_Member], combined: Value) -> None:
    axis = len(combined.type.shape) - 1
    for member, start in zip(bucket, accumulate((each.share for each in bucket), initial=0)):
        builder.like(member.op)
        if member.share:
            piece = builder.reshape(
                builder.slice_axis(combined, axis, start, member.share), member.result.type.shape
            )
            member.result.replace_all_uses_with(_decoded(builder, member, piece))
        else:
            member.result.replace_all_uses_with(builder.full(member.result.type, 0))


def _encoded(builder: Builder, member: _Member) -> Value:
    """For a maximum, floats become integers of the same order, with every NaN the largest."""
    x, dtype = member.operand, member.sent_as
    if is_float(dtype) or not is_float(x.type.dtype):
        return builder.cast(x, dtype)
    x = builder.widened(x)
    key = _with_negatives_reversed(builder, builder.cast(builder.map("float_bits", x), dtype))
    return builder.map("where", builder.map("not_equal", x, x), integer_range(dtype)[1], key)


def _decoded(builder: Builder, member: _Member, x: Value) -> Value:
    dtype = member.result.type.dtype
    if is_float(dtype) and not is_float(x.type.dtype):
        bits = builder.cast(_with_negatives_reversed(builder, x), unsigned_like(x.type.dtype))
        x = builder.map(f"bits_as_{ELEMENTS[dtype].compute}", bits)
    return builder.cast(x, dtype)


def _with_negatives_reversed(builder: Builder, bits: Value) -> Value:
    reversed_ = builder.map("xor", bits, integer_range(bits.type.dtype)[1])
    return builder.map("where", builder.map("less", bits, 0), reversed_, bits)


def _hoist(exchanges: Sequence[CollectiveOp], exchanging: set[str]) -> None:
    """Move each up behind the last costly op that it needs, with the elementwise work between the two."""
    for exchange in exchanges:
        followers, needed = list[Op]([exchange]), set(exchange.inputs)
        op = exchange.prev_op
        while isinstance(op, Op) and not _exchanges(op, exchanging):
            if not needed.isdisjoint(op.results):
                if not isinstance(op, View | MapOp | CastOp | ConcatenateOp | ConstantOp):
                    break
                followers.append(op)
                needed.update(op.inputs)
            op = op.prev_op
        assert exchange.parent is not None
        anchor = op.next_op if op else exchange.parent.first_op
        for follower in reversed(followers):
            if follower is anchor:
                anchor = follower.next_op
            else:
                move_before(follower, anchor)
