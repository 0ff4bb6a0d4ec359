"""Finds the blocks of scores whose weights are all zero, by interval arithmetic on the logits.

One small kernel bounds each block's logits from both sides. A position has the bounds of its block, and a
tensor, such as a padding mask, is searched for its least and greatest element there. A block is left out if

1. its upper bound is -inf; or
2. that lies so far below another block's lower bound that every exponential underflows, as with -1e9.

A bound that is NaN says nothing, and spreads. Floats are bounded in their own type, since rounding keeps
their order. Integers and truth values are bounded in `f64`.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import integer_range, is_float, is_integer
from mlgraph.dialects.base import arguments_of, nested_ops, ops_of
from mlgraph.dialects.elementwise import IN_EXTENT
from mlgraph.dialects.index import Index, Quotient, Symbol, flatten, unflatten
from mlgraph.dialects.kernel import FusedOp, Indexed, ReductionOp, YieldOp
from mlgraph.dialects.tensor import Builder, CastOp, IotaOp, MapOp
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Buffer, BufferType, IndexType, Scalar, Value
from mlgraph.transforms.implement.attention.problem import Attention, Elements, Tiling
from mlgraph.transforms.kernel.accesses import joined, split_dimension
from mlgraph.transforms.kernel.builder import KernelBuilder, remove_unused
from mlgraph.transforms.kernel.combiners import reduction_by, region_of
from mlgraph.transforms.kernel.views import in_source

UNDERFLOW = {"f32": 128, "f64": 1024}  # the exponential of minus this is 0
HUGE = {"f32": 1e37, "f64": 1e300}  # stands for any score that is finite
FEWEST_BOUNDED_QUERIES = 256  # with fewer, a pass over the keys to bound the scores costs too much
EXACT = 2**52

Interval = tuple[Scalar, Scalar]


class LiveBlocks(NamedTuple):
    """A truth value for each block, shared by the batches that the mask does not tell apart."""

    table: Value
    batch: list[Symbol]  # the axes of a batch's number
    distinct: list[Symbol]  # those of them that the table has

    def position(self, batch: Index, query_block: Index, key_block: Index) -> Index:
        at = dict(zip(self.batch, unflatten(batch, [each.type.size for each in self.batch])))
        row = joined(self.distinct, [at[each] for each in self.distinct])
        return flatten([row, query_block, key_block], self.table.type.shape)


def live_blocks(builder: Builder, attention: Attention, tiling: Tiling) -> LiveBlocks | None:
    """None if nothing tells one block of keys from another."""
    counts = -(-attention.queries // tiling.queries), -(-attention.keys // tiling.keys)
    sources, scalar = attention.sources, attention.q.type.shaped(()).typed(attention.dtype)
    types = [BufferType.holding(each) for each in (*(x.type for x in sources), scalar)]
    draft = Block(arg_types=[*types, *map(IndexType, (attention.batches, *counts))])
    *_, batch, query_block, key_block = arguments_of(draft)
    draft.add_op(YieldOp(*_Bounds(draft, attention, tiling).of_logits()))
    remove_unused(draft)
    if not key_block.uses:
        return None

    axes = split_dimension(batch, draft)
    indices = [
        op.index.substitute({batch: joined(axes)}) for op in nested_ops(draft) if isinstance(op, Indexed)
    ]
    distinct = [axis for axis in axes if any(each.mentions(axis) for each in indices)]
    sizes = [each.type.size for each in distinct]
    bounds = scalar.shaped((math.prod(sizes), *counts))
    operands = {x: buffer for x, buffer in zip(sources, arguments_of(draft)) if buffer.uses}
    operands[_reach(builder, attention)] = arguments_of(draft)[len(sources)]

    types = [*(each.type for each in operands.values()), *[BufferType.holding(bounds)] * 2]
    kernel = KernelBuilder(Block(arg_types=[*types, IndexType(bounds.size)]))
    *buffers, lows, highs, point = arguments_of(kernel.block)
    *row, kernel.indices[query_block], kernel.indices[key_block] = unflatten(
        Index.of(point), [*sizes, *counts]
    )
    kernel.indices[batch] = joined(axes).substitute(dict.fromkeys(axes, Index()) | dict(zip(distinct, row)))
    kernel.values.update(zip(operands.values(), buffers))
    *work, end = ops_of(draft)
    kernel.copy_all(work)
    for bound, buffer in zip(end.inputs, (lows, highs)):
        kernel.store(kernel.values[bound], buffer, Index.of(point))
    low, high = builder.insert(FusedOp(list(operands), [bounds] * 2, [-1, -1], kernel.block))

    is_empty = builder.map("equal", high, -math.inf)
    if attention.is_shifted:
        floor = builder.map("subtract", builder.reduce(low, "max", [2]), UNDERFLOW[attention.dtype])
        floor = builder.broadcast(builder.reshape(floor, (*bounds.shape[:2], 1)), bounds.shape)
        is_empty = builder.map("or", is_empty, builder.map("less", high, floor))
    return LiveBlocks(builder.map("xor", is_empty, True), axes, distinct)


def _reach(builder: Builder, attention: Attention) -> Value:
    """No score is further from 0. A mask of -inf, or of the lowest float, needs only that it is finite."""
    numbers = (uniform_value(op.value) for op in ops_of(attention.functions[0].block)[:-1])
    huge = HUGE[attention.dtype]
    is_costly = attention.queries < FEWEST_BOUNDED_QUERIES or attention.extents  # padding has no bound
    if is_costly or any(each and each < -huge for each in numbers):
        return builder.full(attention.q.type.shaped(()).typed(attention.dtype), huge)
    q, k = (
        builder.reduce(builder.map("abs", builder.cast(x, attention.dtype)), "max", range(len(x.type.shape)))
        for x in (attention.q, attention.k)
    )
    return builder.map("multiply", builder.map("multiply", q, k), 2 * attention.depth)


def _working_type(dtype: str) -> str:
    return dtype if is_float(dtype) else "f64"


class _Bounds(KernelBuilder):
    """Its block takes the attention's sources, the scores' reach, a batch, and a block of each axis."""

    def __init__(self, block: Block, attention: Attention, tiling: Tiling) -> None:
        super().__init__(block)
        *buffers, self._reach, batch, query_block, key_block = arguments_of(block)
        self._attention, self._buffers = attention, dict[Value, Buffer](zip(attention.sources, buffers))
        self._known: dict[tuple[Value, Index], Interval] = {}
        self._offsets = (
            Symbol(min(tiling.queries, attention.queries)),
            Symbol(min(tiling.keys, attention.keys)),
        )
        query = self._within_block(Index.of(query_block), self._offsets[0], attention.queries)
        key = self._within_block(Index.of(key_block), self._offsets[1], attention.keys)
        self._position = attention.position(Index.of(batch), query, key)

    def _within_block(self, block: Index, offset: Symbol, size: int) -> Index:
        """A last block that is short reaches back instead, so that every position is a real one."""
        start, last = block * offset.type.size, size - offset.type.size
        if start.bounds[1] > last:
            start = self.as_index(
                self.apply("minimum", self.evaluate(start), self.literal(last, "i64")), last + 1
            )
        return start + Index.of(offset)

    def of_logits(self) -> Interval:
        block, reach = self._attention.functions[0].block, self.load(self._reach, Index())
        self._known[arguments_of(block)[0], self._position] = self.apply("negative", reach), reach
        return self._at(yielded(block)[0], self._position)

    def _at(self, value: Value, index: Index) -> Interval:
        value = self._attention.operand_of.get(value, value)
        if (value, index) not in self._known:
            self._known[value, index] = self._compute(value, index)
        return self._known[value, index]

    def _compute(self, value: Value, index: Index) -> Interval:
        op, dtype = value.owner, value.type.dtype
        own = _working_type(dtype)
        found: Interval | None = None
        if value in self._buffers:
            found = self._searched(self._buffers[value], index)
        elif isinstance(op, View):
            index_of = Elements(self, self._attention, self._buffers).index_of
            return self._at(op.source, in_source(op, index, index_of))
        elif (number := uniform_value(value)) is not None:
            found = self.literal(number, own), self.literal(number, own)
            if not is_integer(dtype) or abs(number) < EXACT:
                return found
        elif isinstance(op, IotaOp):
            if ends := self._ends(index):
                return self.convert(self.evaluate(ends[0]), own), self.convert(self.evaluate(ends[1]), own)
        elif isinstance(op, CastOp):
            x = self._at(op.x, index)
            if dtype == "bool":
                found = self._compare("not_equal", x, (self.literal(0, x[0].type.dtype),) * 2)
            elif is_float(dtype) or not is_float(op.x.type.dtype):
                found = x
        elif isinstance(op, MapOp):
            found = self._of_function(op.fn.data, [self._at(each, index) for each in op.inputs], dtype)
        if found is None:
            low, high = (0, 1) if dtype == "bool" else (math.nan, math.nan)
            return self.literal(low, own), self.literal(high, own)
        found = self.convert(found[0], own), self.convert(found[1], own)
        return self._unless_wrapped(found, dtype) if is_integer(dtype) else found

    def _ends(self, index: Index) -> tuple[Index, Index] | None:
        """The least and the greatest that an index can be in the block."""
        low = high = Index(index.constant)
        for atom, factor in index.terms.items():
            first = last = Index(0, {atom: 1})
            if atom in self._offsets:
                first, last = Index(), Index(atom.type.size - 1)
            elif isinstance(atom, Quotient):
                if not (inner := self._ends(atom.numerator)) or inner[0].bounds[0] < 0:
                    return None
                first, last = inner[0] // atom.divisor, inner[1] // atom.divisor
            first, last = (first, last) if factor > 0 else (last, first)
            low, high = low + first * factor, high + last * factor
        return low, high

    def _searched(self, buffer: Buffer, index: Index) -> Interval:
        offsets = [each for each in self._offsets if index.mentions(each)]
        if not offsets:
            return (self.load(buffer, index),) * 2
        sizes, dtype = [each.type.size for each in offsets], buffer.type.dtype
        with self.within(Block(arg_types=[IndexType(math.prod(sizes))])) as block:
            point = unflatten(Index.of(block.args[0]), sizes)
            element = self.load(buffer, index.substitute(dict(zip(offsets, point))))
            self.insert(YieldOp(element, element))
        low, high = self.insert(
            ReductionOp(block, *region_of(*(reduction_by(x, dtype) for x in ("min", "max"))))
        )
        return low, high

    def _unless_wrapped(self, x: Interval, dtype: str) -> Interval:
        least, most = integer_range(dtype)
        above = self.apply("greater_equal", x[0], self.literal(max(least, -EXACT), "f64"))
        return self._only_if(self.apply("and", above, self._below(x[1], min(most, EXACT) + 1)), x)

    def _below(self, x: Scalar, number: float) -> Scalar:
        return self.apply("less", x, self.literal(number, x.type.dtype))

    def _only_if(self, holds: Scalar, x: Interval) -> Interval:
        unknown = self.literal(math.nan, x[0].type.dtype)
        return self.apply("where", holds, x[0], unknown), self.apply("where", holds, x[1], unknown)

    def _hull(self, *ends: Scalar) -> Interval:
        return reduce(partial(self.apply, "minimum"), ends), reduce(partial(self.apply, "maximum"), ends)

    def _of_function(self, fn: str, operands: list[Interval], dtype: str) -> Interval | None:
        x, y = operands[0], operands[-1]
        if dtype == "bool":
            fn = {"and": "minimum", "or": "maximum", "xor": "not_equal"}.get(fn, fn)
        if fn in ("add", "minimum", "maximum"):
            return self.apply(fn, x[0], y[0]), self.apply(fn, x[1], y[1])
        if fn == "subtract":
            return self.apply(fn, x[0], y[1]), self.apply(fn, x[1], y[0])
        if fn in ("multiply", "divide") or (fn == "floor_divide" and is_integer(dtype)):
            corners = self._hull(*(self.apply(fn, a, b) for a in x for b in y))
            has_one_sign = self._below(self.apply("multiply", self.apply("negative", y[0]), y[1]), 0)
            return corners if fn == "multiply" else self._only_if(has_one_sign, corners)
        if fn in ("negative", "abs"):
            low, high = self.apply("negative", x[1]), self.apply("negative", x[0])
            if fn == "negative":
                return low, high
            return self._hull(x[0], low, self.literal(0, low.type.dtype))[1], self.apply(
                "maximum", x[1], high
            )
        if fn == "tanh":
            return self._only_if(
                self.apply("less_equal", *x), (self.literal(-1, dtype), self.literal(1, dtype))
            )
        if fn == "where":
            may_fail, must_fail, first = self._below(x[0], 1), self._below(x[1], 1), operands[1]
            either = self.apply("minimum", first[0], y[0]), self.apply("maximum", first[1], y[1])
            low, high = (
                self.apply("where", must_fail, y[n], self.apply("where", may_fail, either[n], first[n]))
                for n in (0, 1)
            )
            return low, high
        return self._compare(fn, x, y)

    def _compare(self, fn: str, x: Interval, y: Interval) -> Interval | None:
        """Whether it must hold, and whether it may."""
        fn = "less" if fn == IN_EXTENT else fn
        if fn in ("greater", "greater_equal"):
            return self._compare(fn.replace("greater", "less"), y, x)
        if fn in ("less", "less_equal"):
            opposite = "greater_equal" if fn == "less" else "greater"
            must, must_not = self.apply(fn, x[1], y[0]), self.apply(opposite, x[0], y[1])
        elif fn in ("equal", "not_equal"):
            must = self.apply("and", self.apply("equal", x[0], y[1]), self.apply("equal", x[1], y[0]))
            must_not = self.apply("or", self.apply("less", x[1], y[0]), self.apply("greater", x[0], y[1]))
            must, must_not = (must, must_not) if fn == "equal" else (must_not, must)
        else:
            return None
        return must, self.apply("xor", must_not, self.literal(True, "bool"))
