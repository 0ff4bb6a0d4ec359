"""Turns a round of collectives into buckets, each a collective of one flat tensor.

The tensors are put in the order in which they are expected: gradients by their `readiness`, and the rest last
first, as a backward pass gives them. Small ones of one kind and type then share a bucket, and a large one
travels alone, with no copy.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, MOST_ELEMENTS, SUM_SCATTER
from mlgraph.core.elements import ELEMENTS, integer_range, is_float, item_size, unsigned_like
from mlgraph.core.errors import CompileError
from mlgraph.dialects.attributes import Int
from mlgraph.dialects.base import erase
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import Builder, CollectiveOp, ConcatenateOp
from mlgraph.dialects.types import Value

# Bytes from which a message costs more for its size than for its being one. Only the CPU's was measured.
FULL_BUCKET = {"cpu": 1 << 20, "gpu": 1 << 23}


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
        """MPI and NCCL share no halves and no short integers.

        A maximum is of signed integers. Neither says what a NaN's is, and some MPIs get unsigned ones wrong.
        """
        kind, dtype = self.op.kind.data, self.operand.type.dtype
        if kind == ALL_GATHER:
            return dtype
        if kind == ALL_MAX or not is_float(dtype):
            return f"i{max(32, 8 * item_size(dtype))}"
        return ELEMENTS[dtype].compute

    @property
    def expected(self) -> tuple[bool, int, int]:
        readiness = self.op.readiness.data[self.number] if self.op.readiness else 0
        return not readiness, readiness, -self.ordinal

    def describe(self) -> str:
        role = self.op.role.data if self.op.role else ""
        return f"{self.op.kind.data} {role} {self.ordinal} {self.operand.type.on(None).short()}"


def pack(round_: Sequence[CollectiveOp], keeps_order: bool, shares: bool) -> None:
    operands = [(op, number) for op in round_ for number in range(len(op.inputs))]
    members = [_Member(*each, ordinal) for ordinal, each in enumerate(operands)]
    if not keeps_order:
        members.sort(key=lambda each: each.expected)
    builder = Builder.replacing(round_[-1])
    full = FULL_BUCKET[members[0].operand.type.placement] if shares else 0
    for bucket, combined in [(each, _start(builder, each)) for each in _buckets(members, full)]:
        _unpack(builder, bucket, combined)
    for op in round_:
        erase(op)


def _buckets(members: Sequence[_Member], full: int) -> list[list[_Member]]:
    """In the order in which they fill."""
    buckets: list[list[_Member]] = []
    filling: dict[object, tuple[list[_Member], int]] = {}
    for member in members:
        key = member.op.kind, member.op.ranks, member.sent_as
        size = member.share * item_size(member.sent_as)
        bucket, held = ([], 0) if size >= full else filling.pop(key, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(member)
        if held + size < full:
            filling[key] = bucket, held + size
    places = {member: place for place, member in enumerate(members)}
    return sorted(buckets, key=lambda bucket: places[bucket[-1]])


def _start(builder: Builder, bucket: Sequence[_Member]) -> Value:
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
    if packed.type.shape[-1] > MOST_ELEMENTS:  # as under vmap
        raise CompileError(f"a tensor for {op.kind.data} has over {MOST_ELEMENTS:,} elements", place_of(op))
    builder.insert(exchange := CollectiveOp(op.kind.data, [packed], op.ranks.data))
    tag = zlib.crc32(";".join(each.describe() for each in bucket).encode(errors="replace"))
    exchange.properties |= {"tag": Int(tag), "tensors": Int(len(bucket))}
    return exchange.value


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
    """For a maximum, all become signed integers of the same order, with every NaN the largest."""
    x, dtype = member.operand, member.sent_as
    if member.op.kind.data != ALL_MAX:
        return builder.cast(x, dtype)
    if not is_float(x.type.dtype):
        return _shifted_if_unsigned(builder, builder.cast(x, dtype), x.type.dtype)
    x = builder.widened(x)
    key = _with_negatives_reversed(builder, builder.cast(builder.map("float_bits", x), dtype))
    return builder.map("where", builder.map("not_equal", x, x), integer_range(dtype)[1], key)


def _decoded(builder: Builder, member: _Member, x: Value) -> Value:
    dtype = member.result.type.dtype
    if member.op.kind.data != ALL_MAX:
        return builder.cast(x, dtype)
    if not is_float(dtype):
        return builder.cast(_shifted_if_unsigned(builder, x, dtype), dtype)
    bits = builder.cast(_with_negatives_reversed(builder, x), unsigned_like(x.type.dtype))
    return builder.cast(builder.map(f"bits_as_{ELEMENTS[dtype].compute}", bits), dtype)


def _shifted_if_unsigned(builder: Builder, bits: Value, dtype: str) -> Value:
    is_unsigned = dtype == unsigned_like(bits.type.dtype)
    return builder.map("xor", bits, integer_range(bits.type.dtype)[0]) if is_unsigned else bits


def _with_negatives_reversed(builder: Builder, bits: Value) -> Value:
    reversed_ = builder.map("xor", bits, integer_range(bits.type.dtype)[1])
    return builder.map("where", builder.map("less", bits, 0), reversed_, bits)
