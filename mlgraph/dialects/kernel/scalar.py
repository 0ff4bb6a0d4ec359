"""Arithmetic and memory access, one element at a time."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import (
    MemoryAllocEffect,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoMemoryEffect,
    Pure,
)

from mlgraph.dialects.attributes import Elements, Int, Text
from mlgraph.dialects.base import Op, operand_of
from mlgraph.dialects.elementwise import FUNCTIONS, REDUCTIONS
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel.indexed import Indexed
from mlgraph.dialects.types import Buffer, BufferType, IndexType, Scalar, ScalarType


@irdl_op_definition
class LiteralOp(Op):
    """A known scalar."""

    name = "mlg_kernel.literal"
    number = prop_def(Elements)
    result = result_def(ScalarType)
    traits = traits_def(Pure())

    def __init__(self, number: Elements) -> None:
        self.define([], [ScalarType(number.dtype)], number=number)


@irdl_op_definition
class ApplyOp(Op):
    """A function from the elementwise table."""

    name = "mlg_kernel.apply"
    arguments = var_operand_def(ScalarType)
    fn = prop_def(Text)
    result = result_def(ScalarType)
    traits = traits_def(Pure())

    def __init__(self, fn: str, *operands: Scalar) -> None:
        self.define(operands, [ScalarType(FUNCTIONS[fn].result_dtype(operands[-1].type.dtype))], fn=Text(fn))

    def verify_(self) -> None:
        function = FUNCTIONS.get(self.fn.data)
        self.require(
            function and function.arity == len(self.inputs), "the function must take that many operands"
        )
        alike = FUNCTIONS[self.fn.data].alike(self.inputs)
        self.require(all(each.type == alike[0].type for each in alike), "the operands must have one type")


@irdl_op_definition
class ConvertOp(Op):
    """A cast between element types, or from an integer to an index that it is known to fit."""

    name = "mlg_kernel.convert"
    x = operand_of(ScalarType)
    result = result_def()
    traits = traits_def(NoMemoryEffect())

    def __init__(self, x: Scalar, type_: ScalarType | IndexType) -> None:
        self.define([x], [type_])


@irdl_op_definition
class EvaluateOp(Indexed):
    """An index expression's value, as an integer or as an index that it is known to fit."""

    name = "mlg_kernel.evaluate"
    result = result_def()
    traits = traits_def(NoMemoryEffect())

    def __init__(self, index: Index, type_: ScalarType | IndexType | None = None) -> None:
        self.define_at([], index, [type_ or ScalarType("i64")])


@irdl_op_definition
class WithinOp(Indexed):
    """Whether an index expression lies in `range(size)`."""

    name = "mlg_kernel.within"
    size = prop_def(Int)
    result = result_def(ScalarType)
    traits = traits_def(Pure())

    def __init__(self, index: Index, size: int) -> None:
        self.define_at([], index, [ScalarType("bool")], size=Int(size))


@irdl_op_definition
class InsideOp(Indexed):
    """Whether an index expression is below a run-time size, an `i64`, times `scale`.

    One that `skips` is a hint, and its result is unused. Where it is false, the work of its block may be left
    out: a kernel's point is padding, and a step of a reduction or a product changes no total.

    1. `scale` is positive.
    """

    name = "mlg_kernel.inside"
    scale = prop_def(Int)
    skips = opt_prop_def(Text)
    result = result_def(ScalarType)
    LEADING: ClassVar[int] = 1
    traits = traits_def(Pure())

    def __init__(self, size: Scalar, index: Index, scale: int, skips: Text | None = None) -> None:
        self.define_at([size], index, [ScalarType("bool")], scale=Int(scale), skips=skips)

    @property
    def size(self) -> Scalar:
        return self.inputs[0]

    def verify_(self) -> None:
        self.require(self.inputs and self.size.type == ScalarType("i64"), "the size must be an i64")
        self.require(all(isinstance(x.type, IndexType) for x in self.inputs[1:]), "variables must be indices")
        self.require(self.scale.data > 0, "'scale' must be positive")


def is_hint(op: Op) -> bool:
    return isinstance(op, InsideOp) and op.skips is not None


@irdl_op_definition
class LoadOp(Indexed):
    """One element of a buffer."""

    name = "mlg_kernel.load"
    result = result_def(ScalarType)
    LEADING: ClassVar[int] = 1
    traits = traits_def(MemoryReadEffect())

    def __init__(self, buffer: Buffer, index: Index) -> None:
        self.define_at([buffer], index, [ScalarType(buffer.type.dtype)])

    @property
    def buffer(self) -> Buffer:
        return self.inputs[0]


@irdl_op_definition
class StoreOp(Indexed):
    """Writes one element of a buffer. With `combine`, a reduction, it joins the element that is there."""

    name = "mlg_kernel.store"
    combine = opt_prop_def(Text)
    LEADING: ClassVar[int] = 2
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, value: Scalar, buffer: Buffer, index: Index, combine: str | None = None) -> None:
        self.define_at([value, buffer], index, combine=Text(combine) if combine else None)

    @property
    def buffer(self) -> Buffer:
        return self.inputs[1]

    def verify_(self) -> None:
        self.require(self.inputs[0].type.dtype == self.buffer.type.dtype, "the value must fit the buffer")
        self.require(not self.combine or self.combine.data in REDUCTIONS, "'combine' must be a reduction")
        super().verify_()


@irdl_op_definition
class LocalOp(Op):
    """Scratch memory, private to the point, task or thread that runs it."""

    name = "mlg_kernel.local"
    result = result_def(BufferType)
    traits = traits_def(MemoryAllocEffect())

    def __init__(self, dtype: str, size: int) -> None:
        self.define([], [BufferType.of(dtype, (size,))])


@irdl_op_definition
class AddressOp(Indexed):
    """The part of a buffer from an index on, to pass to a routine."""

    name = "mlg_kernel.address"
    result = result_def(BufferType)
    LEADING: ClassVar[int] = 1
    traits = traits_def(NoMemoryEffect())

    def __init__(self, buffer: Buffer, index: Index) -> None:
        self.define_at([buffer], index, [buffer.type])


@irdl_op_definition
class FailOp(Op):
    """Fails the call with `message`, in which `{}` stands for the operand. It becomes a `report`."""

    name = "mlg_kernel.fail"
    culprit = operand_of(ScalarType)
    message = prop_def(Text)
    traits = traits_def(MemoryWriteEffect())

    def __init__(self, culprit: Scalar, message: str) -> None:
        self.define([culprit], message=Text(message))


@irdl_op_definition
class ReportOp(Op):
    """Puts a check's number and its culprit into the failure record. The first failure stays."""

    name = "mlg_kernel.report"
    record = operand_of(BufferType)
    check = operand_of(ScalarType)
    culprit = operand_of(ScalarType)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, record: Buffer, check: Scalar, culprit: Scalar) -> None:
        self.define([record, check, culprit])
