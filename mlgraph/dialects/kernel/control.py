"""Branches, loops and reductions inside a kernel. Each takes and yields values, as in MLIR's `scf`."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser
from xdsl.traits import (
    IsTerminator,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoMemoryEffect,
    NoTerminator,
    Pure,
    RecursiveMemoryEffect,
)

from mlgraph.dialects.attributes import Elements, Int, Text
from mlgraph.dialects.base import Op, arguments_of, operand_of, ops_of
from mlgraph.dialects.kernel.scalar import ApplyOp, ConvertOp, LiteralOp
from mlgraph.dialects.types import IndexType, IndexValue, Scalar, ScalarType, Short


@irdl_op_definition
class YieldOp(Op):
    """Ends a block that has results."""

    name = "mlg_kernel.yield"
    values = var_operand_def(ScalarType)
    traits = traits_def(IsTerminator(), Pure())

    def __init__(self, *values: Scalar) -> None:
        self.define(values)


def yielded(block: Block) -> tuple[Scalar, ...]:
    last = block.last_op
    return last.inputs if isinstance(last, YieldOp) else ()


def work_in(block: Block) -> list[Op]:
    """A block's ops, without its yield."""
    return [op for op in ops_of(block) if not isinstance(op, YieldOp)]


def _have_one_type(*lists: Sequence[Scalar]) -> bool:
    return len({tuple(value.type for value in each) for each in lists}) == 1


@irdl_op_definition
class GuardOp(Op):
    """Runs one of two blocks, and gives what that block yields."""

    name = "mlg_kernel.guard"
    condition = operand_of(ScalarType)
    chosen = var_result_def(ScalarType)
    then = region_def("single_block")
    otherwise = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())

    def __init__(self, condition: Scalar, then: Block, otherwise: Block) -> None:
        self.define([condition], [each.type for each in yielded(then)], [then, otherwise])

    def verify_(self) -> None:
        self.require(
            _have_one_type(self.outputs, *map(yielded, self.blocks)), "each block yields the results"
        )


@irdl_op_definition
class LoopOp(Op):
    """A loop that runs in order, and may carry values from each step to the next.

    Its operands are up to two limits, and then the carried values at the start. The index runs over its whole
    range, or up to one limit, or between two. The block takes the index and the carried values, and yields
    their next ones. `mode` is `unroll`, `rolled` if it must not be unrolled, or `vector` if the steps are
    independent and should be vector lanes.

    1. The carried values have one type at the start, in the block and as results.
    2. A `vector` loop carries nothing.
    """

    name = "mlg_kernel.for"
    arguments = var_operand_def(ScalarType)
    mode = opt_prop_def(Text)
    final = var_result_def(ScalarType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())

    def __init__(
        self,
        block: Block,
        limits: Sequence[Scalar] = (),
        mode: str | None = None,
        initial: Sequence[Scalar] = (),
    ) -> None:
        types = [each.type for each in initial]
        self.define([*limits, *initial], types, [block], mode=Text(mode) if mode else None)

    @property
    def variable(self) -> IndexValue:
        return arguments_of(self.block)[0]

    @property
    def limits(self) -> tuple[Scalar, ...]:
        return self.inputs[: len(self.inputs) - len(self.results)]

    @property
    def initial(self) -> tuple[Scalar, ...]:
        return self.inputs[len(self.limits) :]

    @property
    def carried(self) -> tuple[Scalar, ...]:
        return arguments_of(self.block)[1:]

    def verify_(self) -> None:
        mode = self.mode and self.mode.data
        self.require(isinstance(self.variable.type, IndexType), "its block must take an index first")
        self.require(len(self.limits) <= 2, "it has at most two limits")
        self.require(
            _have_one_type(self.initial, self.carried, yielded(self.block), self.outputs),
            "each carried value must keep its type",
        )
        self.require(mode in (None, "unroll", "rolled", "vector"), "'mode' is unroll, rolled or vector")
        self.require(mode != "vector" or not self.results, "a vector loop cannot carry values")


@irdl_op_definition
class WhileOp(Op):
    """Runs its block for as long as the first carried value is true. The block yields their next ones.

    1. The first operand is a `bool`.
    2. The carried values have one type at the start, in the block and as results.
    """

    name = "mlg_kernel.while"
    initial = var_operand_def(ScalarType)
    final = var_result_def(ScalarType)
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(self, block: Block, initial: Sequence[Scalar]) -> None:
        self.define(initial, [each.type for each in initial], [block])

    @property
    def carried(self) -> tuple[Scalar, ...]:
        return arguments_of(self.block)

    def verify_(self) -> None:
        self.require(
            self.inputs and self.inputs[0].type == ScalarType("bool"), "the condition must be a bool"
        )
        self.require(
            _have_one_type(self.inputs, self.carried, yielded(self.block), self.outputs),
            "each carried value must keep its type",
        )


@irdl_op_definition
class OnceOp(Op):
    """Runs its block at the first point only. The block computes what every point would, and stores it."""

    name = "mlg_kernel.once"
    point = operand_of(IndexType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())

    def __init__(self, point: IndexValue, block: Block) -> None:
        self.define([point], blocks=[block])


@irdl_op_definition
class VoteOp(Op):
    """Whether a flag is true at this point, or at any other that the schedule runs in step with it.

    Loops and branches on the result keep such points together. For a point that runs alone, it is the flag.

    1. The operand is a `bool`.
    """

    name = "mlg_kernel.vote"
    flag = operand_of(ScalarType)
    result = result_def(ScalarType)
    traits = traits_def(NoMemoryEffect())

    def __init__(self, flag: Scalar) -> None:
        self.define([flag], [flag.type])

    def verify_(self) -> None:
        self.require(self.flag.type == self.value.type == ScalarType("bool"), "the flag must be a bool")


@irdl_attr_definition
class Scalars(Short[tuple[Elements, ...]]):
    """Numbers, each of its own type: `[f32 "-inf", i32 "0"]`."""

    name = "mlg_kernel.scalars"

    def short(self) -> str:
        return f"[{', '.join(each.short() for each in self.data)}]"

    @classmethod
    def parse_short(cls, parser: AttrParser) -> tuple[Elements, ...]:
        numbers = parser.parse_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: Elements.parse_short(parser)
        )
        return tuple(map(Elements, numbers))


class Combining(Op):
    """An op that folds terms into totals. Its last block is the combiner: from two sets of totals, one."""

    identities = prop_def(Scalars)
    totals = var_result_def(ScalarType)

    @property
    def combiner(self) -> Block:
        return self.regions[-1].block

    @property
    def terms(self) -> tuple[Scalar, ...]:
        raise NotImplementedError

    def verify_(self) -> None:
        count, arguments = len(self.results), arguments_of(self.combiner)
        self.require(
            [(each.dtype, each.array.size) for each in self.identities.data]
            == [(each.type.dtype, 1) for each in self.outputs],
            "give an identity for each result",
        )
        self.require(
            _have_one_type(
                self.outputs, self.terms, arguments[:count], arguments[count:], yielded(self.combiner)
            ),
            "the combiner must take two sets of terms, and yield one",
        )
        for op in ops_of(self.combiner):
            self.require(
                isinstance(op, ApplyOp | ConvertOp | LiteralOp | YieldOp)
                and all(self.combiner in (each.owner, each.owner.parent) for each in op.inputs),
                "the combiner may only compute, from its arguments",
            )


@irdl_op_definition
class ReductionOp(Combining):
    """Runs its first block along an inner dimension, and combines the terms that it yields.

    With two operands the index runs from the first up to the second, about `expected` steps, and otherwise
    over its whole range. The steps may run in any order, unless the block holds a `scan` or a store that
    repeats places: then `order` is `scan` or `scatter`. A loop that only stores has no terms.

    1. There is an identity for each term. The combiner takes two sets of terms, and yields one.
    2. The combiner computes from its arguments alone. It is taken to be associative and commutative.
    """

    name = "mlg_kernel.reduction"
    limits = var_operand_def(ScalarType)
    order = opt_prop_def(Text)
    expected = opt_prop_def(Int)
    body = region_def("single_block")
    combine = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())

    def __init__(
        self, block: Block, combiner: Block, identities: Sequence[Elements], limits: Sequence[Scalar] = (),
        order: str | None = None, expected: int | None = None,
    ) -> None:  # fmt: skip
        self.define(
            limits,
            [each.type for each in yielded(block)],
            [block, combiner],
            identities=Scalars(tuple(identities)),
            order=Text(order) if order else None,
            expected=None if expected is None else Int(expected),
        )

    @property
    def variable(self) -> IndexValue:
        return arguments_of(self.block)[0]

    @property
    def terms(self) -> tuple[Scalar, ...]:
        return yielded(self.block)

    def verify_(self) -> None:
        self.require(len(self.inputs) in (0, 2), "give both limits or neither")
        super().verify_()


@irdl_op_definition
class ScanStepOp(Combining):
    """Its operands, combined over the steps of the enclosing `reduction` so far.

    1. It stands directly in a `reduction` whose order is `scan`.
    2. The identities and the combiner are as in a `reduction`, but the combiner need not be commutative.
    """

    name = "mlg_kernel.scan"
    arguments = var_operand_def(ScalarType)
    combine = region_def("single_block")
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())  # of its totals

    def __init__(self, terms: Sequence[Scalar], combiner: Block, identities: Sequence[Elements]) -> None:
        self.define(terms, [each.type for each in terms], [combiner], identities=Scalars(tuple(identities)))

    @property
    def terms(self) -> tuple[Scalar, ...]:
        return self.inputs

    def verify_(self) -> None:
        loop = self.parent_op()
        self.require(isinstance(loop, ReductionOp) and loop.order == Text("scan"), "it needs steps in order")
        super().verify_()


@irdl_op_definition
class ProductOp(Op):
    """The sum over an index of what its two blocks yield, multiplied.

    The left block does not depend on the kernel's column, nor the right one on its row. With `is_tf32`,
    what they yield may be rounded to that format.
    """

    name = "mlg_kernel.product"
    is_tf32 = opt_prop_def(Int)
    result = result_def(ScalarType)
    left = region_def("single_block")
    right = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(self, left: Block, right: Block, is_tf32: bool = False) -> None:
        self.define([], [yielded(left)[0].type], [left, right], is_tf32=Int(1) if is_tf32 else None)
