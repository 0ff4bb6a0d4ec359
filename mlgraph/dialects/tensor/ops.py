"""The tensor primitives. Each infers its result type, checks its constraints and has a NumPy meaning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from xdsl.ir import Attribute, Operation
from xdsl.irdl import irdl_op_definition, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import (
    ConditionallySpeculatable,
    ConstantLike,
    EffectInstance,
    HasFolder,
    MemoryAllocEffect,
    MemoryEffect,
    MemoryWriteEffect,
)

from mlgraph.core.elements import (
    NUMPY_TYPES,
    Array,
    Shape,
    convert,
    is_complex,
    is_float,
    is_half,
    item_size,
    real_of,
    widened,
)
from mlgraph.core.signature import ANY_COUNT
from mlgraph.dialects.attributes import Elements, Int, Ints, Text
from mlgraph.dialects.base import Op, operand_of
from mlgraph.dialects.elementwise import FUNCTIONS, REDUCTIONS, Function
from mlgraph.dialects.tensor.checks import CheckIndexOp
from mlgraph.dialects.tensor.control import CompositeOp
from mlgraph.dialects.tensor.traits import (
    AllocatesResults,
    AllocatesVariables,
    PureUnlessVariable,
    is_variable,
)
from mlgraph.dialects.types import TensorType, Value

# Constructors leave all complaints to the verifier, which knows the op's place. They give this type
# to a result that has none.
UNKNOWN = TensorType.of("f32")

# The rows of the elementwise table that take complex numbers. `mlg-lower-complex` has a formula for each.
# fmt: off
COMPLEX_FUNCTIONS = frozenset({
    "add", "subtract", "multiply", "divide", "power", "negative", "equal", "not_equal", "where", "abs",
    "sign", "round", "sqrt", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan",
    "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh",
})
# fmt: on


class Primitive(Op):
    """An op with one result that depends on its operands alone."""

    result = result_def(TensorType)

    if TYPE_CHECKING:

        @property
        def inputs(self) -> tuple[Value, ...]: ...

        @property
        def value(self) -> Value: ...

    @property
    def type(self) -> TensorType:
        return cast(TensorType, self.results[0].type)

    def evaluate(self, *operands: Array) -> Any:
        raise NotImplementedError

    def require_result(self, expected: TensorType) -> None:
        self.require(self.type == expected, f"the result must be {expected.short()}, not {self.type.short()}")

    def require_axis(self, axis: int, shape: Shape) -> None:
        self.require(0 <= axis < len(shape), f"axis {axis} does not exist in a tensor of rank {len(shape)}")

    def require_reduction(self, kind: str) -> None:
        self.require(kind in REDUCTIONS, f"there is no reduction '{kind}'")
        self.require((kind, self.type.dtype) != ("sum", "bool"), "cast bool to a number before summing it")


class IndexLimit(NamedTuple):
    """The elements of an operand must lie in `range(size)`."""

    operand: int
    size: int
    what: str


class _ImpliedChecks(MemoryEffect, ConditionallySpeculatable):
    """Before placement, an op with unchecked indices may fail: `from_module` is going to check them."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        return frozenset() if cls.is_speculatable(op) else MemoryWriteEffect.get_effects(op)

    @classmethod
    def is_speculatable(cls, op: Operation) -> bool:
        assert isinstance(op, Indexing)
        return op.type.device is not None or not op.unchecked_limits()


class Indexing(Primitive):
    """An op that takes positions as operands, and trusts them to be in range."""

    traits = traits_def(AllocatesVariables(), _ImpliedChecks())

    def index_limits(self) -> Iterator[IndexLimit]:
        raise NotImplementedError

    def unchecked_limits(self) -> list[IndexLimit]:
        def is_checked(limit: IndexLimit) -> bool:
            source = self.inputs[limit.operand].owner
            return isinstance(source, CheckIndexOp) and source.size.data <= limit.size

        return [limit for limit in self.index_limits() if not is_checked(limit)]


class _FoldsToElements(HasFolder):
    @classmethod
    def fold(cls, op: Operation) -> Sequence[Attribute] | None:
        assert isinstance(op, ConstantOp)
        return None if is_variable(op.value) else [op.elements]


@irdl_op_definition
class ConstantOp(Primitive):
    """Known numbers.

    1. `elements` has the result's element type, and holds one number or all of them in row-major order.
    """

    name = "mlg_tensor.constant"
    traits = traits_def(PureUnlessVariable(), ConstantLike(), _FoldsToElements())
    elements = prop_def(Elements)

    def __init__(self, values: object, type_: TensorType) -> None:
        elements = Elements.of(values, type_.dtype)
        data = elements.data[1]
        first = data[: item_size(type_.dtype)]
        if len(data) > len(first) and data == first * type_.size:
            elements = Elements((type_.dtype, first))
        self.define([], [type_], elements=elements)

    @property
    def is_uniform(self) -> bool:
        return len(self.elements.data[1]) == item_size(self.type.dtype)

    def evaluate(self, *operands: Array) -> Array:
        array = self.elements.array
        return (
            np.broadcast_to(array[0], self.type.shape) if self.is_uniform else array.reshape(self.type.shape)
        )

    def verify_(self) -> None:
        self.require(self.elements.dtype == self.type.dtype, "the elements must have the result's type")
        self.require(self.elements.array.size in (1, self.type.size), "give one element or all of them")


@irdl_op_definition
class EmptyOp(Primitive):
    """A tensor whose elements will all be written before they are read."""

    name = "mlg_tensor.empty"
    traits = traits_def(AllocatesResults())

    def __init__(self, type_: TensorType) -> None:
        self.define([], [type_])

    def evaluate(self, *operands: Array) -> Array:
        return np.zeros(self.type.shape, NUMPY_TYPES[self.type.dtype])


@irdl_op_definition
class IotaOp(Primitive):
    """0, 1, 2, and so on.

    1. The result is a vector of `i64`.
    """

    name = "mlg_tensor.iota"
    traits = traits_def(PureUnlessVariable())

    def __init__(self, size: int, device: str | None = None) -> None:
        self.define([], [TensorType.of("i64", (size,), device)])

    def evaluate(self, *operands: Array) -> Array:
        return np.arange(self.type.size)

    def verify_(self) -> None:
        self.require_result(TensorType.of("i64", (self.type.size,), self.type.device))


@irdl_op_definition
class MapOp(Primitive):
    """A function from the elementwise table, applied at each position.

    1. The operands are as many as the function takes, and have one shape.
    2. They have one element type, which the function accepts. The first operand of `where` is `bool`.
    3. The result has their type, or `bool` elements if the function is a comparison. `abs` is real.
    """

    name = "mlg_tensor.map"
    traits = traits_def(PureUnlessVariable())
    arguments = var_operand_def(TensorType)
    fn = prop_def(Text)

    def __init__(self, fn: str, *operands: Value) -> None:
        self.define(operands, [self._infer(fn, operands)], fn=Text(fn))

    @staticmethod
    def _infer(fn: str, operands: Sequence[Value]) -> Any:
        last = operands[-1].type if operands else UNKNOWN
        if fn == "abs":
            return last.typed(real_of(last.dtype))
        return last.typed(FUNCTIONS[fn].result_dtype(last.dtype)) if fn in FUNCTIONS else last

    @property
    def function(self) -> Function:
        return FUNCTIONS[self.fn.data]

    def evaluate(self, *operands: Array) -> Any:
        return self.function.numpy(*(operands if self.function.on_bits else map(widened, operands)))

    def verify_(self) -> None:
        name = self.fn.data
        self.require(name in FUNCTIONS, f"there is no elementwise function '{name}'")
        self.require(len(self.inputs) == self.function.arity, f"{name} takes {self.function.arity} operands")
        common = self.inputs[-1].type
        if name == "where":
            condition = common.typed("bool")
            self.require(self.inputs[0].type == condition, f"the condition must be {condition.short()}")
        for operand in self.function.alike(self.inputs):
            self.require(
                operand.type == common, f"{name} cannot mix {operand.type.short()} with {common.short()}"
            )
        accepts = (
            name in COMPLEX_FUNCTIONS if is_complex(common.dtype) else self.function.accepts(common.dtype)
        )
        self.require(accepts, f"{name} does not take {common.dtype}")
        self.require(name != "philox" or common.dtype == "i64", "philox takes i64")
        self.require_result(self._infer(name, self.inputs))


@irdl_op_definition
class CastOp(Primitive):
    """Convert each element. Floats truncate and saturate into integers, with NaN as 0; integers wrap.

    1. The result has the operand's shape.
    """

    name = "mlg_tensor.cast"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)

    def __init__(self, x: Value, dtype: str) -> None:
        self.define([x], [x.type.typed(dtype)])

    def evaluate(self, *operands: Array) -> Array:
        return convert(operands[0], self.type.dtype)

    def verify_(self) -> None:
        self.require_result(self.x.type.typed(self.type.dtype))


def _without_axes(x: Value, axes: Sequence[int]) -> Any:
    return x.type.shaped(tuple(size for axis, size in enumerate(x.type.shape) if axis not in axes))


def _accumulator(kind: str, dtype: str) -> Any:
    """The reference sums floats in f64, so that the order of the terms hardly matters."""
    return NUMPY_TYPES["f64" if kind == "sum" and is_float(dtype) else "f32" if is_half(dtype) else dtype]


@irdl_op_definition
class ReduceOp(Primitive):
    """Combine the elements along some axes, which the result lacks.

    1. `kind` is `sum`, `prod`, `max` or `min`. A sum is not of `bool`.
    2. `axes` are axes of the operand, in increasing order.
    """

    name = "mlg_tensor.reduce"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)
    kind = prop_def(Text)
    axes = prop_def(Ints)

    def __init__(self, x: Value, kind: str, axes: Sequence[int]) -> None:
        self.define([x], [_without_axes(x, axes)], kind=Text(kind), axes=Ints(tuple(axes)))

    def evaluate(self, *operands: Array) -> Any:
        reduction, dtype = REDUCTIONS[self.kind.data], self.type.dtype
        precise = _accumulator(self.kind.data, dtype)
        return reduction.numpy.reduce(
            widened(operands[0]), self.axes.data, precise, initial=reduction.identity(dtype)
        )

    def verify_(self) -> None:
        axes = self.axes.data
        self.require_reduction(self.kind.data)
        self.require(list(axes) == sorted(set(axes)), "the axes must increase")
        for axis in axes:
            self.require_axis(axis, self.x.type.shape)
        self.require_result(_without_axes(self.x, axes))


@irdl_op_definition
class ArgReduceOp(Primitive):
    """The first position of the largest or smallest element along an axis, which the result lacks.

    A NaN is both extremes.

    1. `kind` is `max` or `min`.
    2. `axis` is an axis of the operand, and is not empty. The result has `i64` elements.
    """

    name = "mlg_tensor.arg_reduce"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)
    kind = prop_def(Text)
    axis = prop_def(Int)

    def __init__(self, x: Value, kind: str, axis: int) -> None:
        self.define([x], [_without_axes(x, [axis]).typed("i64")], kind=Text(kind), axis=Int(axis))

    def evaluate(self, *operands: Array) -> Any:
        position_of = np.argmax if self.kind.data == "max" else np.argmin
        return position_of(widened(operands[0]), self.axis.data)

    def verify_(self) -> None:
        kind, axis = self.kind.data, self.axis.data
        self.require(kind in ("max", "min"), f"the kind must be max or min, not '{kind}'")
        self.require_axis(axis, self.x.type.shape)
        self.require(self.x.type.shape[axis], f"there is no {kind} of an empty axis")
        self.require_result(_without_axes(self.x, [axis]).typed("i64"))


class Scan(Primitive):
    """Element `i` along an axis is the reduction of the operand's elements up to and including `i`."""

    x = operand_of(TensorType)
    axis = prop_def(Int)

    @property
    def reduction(self) -> str:
        """Its name in `REDUCTIONS`."""
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Any:
        precise = _accumulator(self.reduction, self.type.dtype)
        return REDUCTIONS[self.reduction].numpy.accumulate(widened(operands[0]), self.axis.data, precise)

    def verify_(self) -> None:
        self.require_reduction(self.reduction)
        self.require_axis(self.axis.data, self.x.type.shape)
        self.require_result(self.x.type)


@irdl_op_definition
class ScanOp(Scan):
    """Running sums, products, maxima or minima along an axis. A NaN stays in all that follow it.

    1. `kind` is as for `reduce`.
    2. `axis` is an axis of the operand, and the result has the operand's type.
    """

    name = "mlg_tensor.scan"
    traits = traits_def(PureUnlessVariable())
    kind = prop_def(Text)

    def __init__(self, x: Value, kind: str, axis: int) -> None:
        self.define([x], [x.type], kind=Text(kind), axis=Int(axis))

    @property
    def reduction(self) -> str:
        return self.kind.data


@irdl_op_definition
class CumsumOp(Scan):
    """Running sums along an axis: a `scan` of the kind `sum`.

    1. The result has the operand's type, which is not `bool`.
    """

    name = "mlg_tensor.cumsum"
    traits = traits_def(PureUnlessVariable())

    def __init__(self, x: Value, axis: int) -> None:
        self.define([x], [x.type], axis=Int(axis))

    @property
    def reduction(self) -> str:
        return "sum"


@irdl_op_definition
class ArgsortOp(Primitive):
    """The positions that sort the last axis. Equal elements keep their order, and NaN comes last.

    It is short for the `composite` named `argsort`, but has no decomposition to fall back on.

    1. The operand has at least one axis. The result has its shape, and `i64` elements.
    """

    name = "mlg_tensor.argsort"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)

    def __init__(self, x: Value) -> None:
        self.define([x], [x.type.typed("i64")])

    def evaluate(self, *operands: Array) -> Array:
        return np.argsort(widened(operands[0]), kind="stable")

    def verify_(self) -> None:
        self.require_axis(0, self.x.type.shape)
        self.require_result(self.x.type.typed("i64"))


def is_argsort(op: Operation) -> bool:
    """In either spelling. A composite of that name with settings or other types means something else."""
    if not isinstance(op, CompositeOp):
        return isinstance(op, ArgsortOp)
    if op.symbol.data != "argsort" or op.settings or len(op.inputs) != 1:
        return False
    keys = op.inputs[0].type
    return bool(keys.shape) and op.result_types == (keys.typed("i64"),)


def is_batched(op: Op) -> bool:
    """Whether a composite means the same, row by row, when all its tensors gain a first axis."""
    return isinstance(op, CompositeOp) and (op.settings.get("batched") is True or is_argsort(op))


@irdl_op_definition
class ContractOp(Primitive):
    """A batch of matrix products: `[..., M, K]` by `[..., K, N]` gives `[..., M, N]`.

    1. The operands have one element type, which is not `bool`, and the same leading sizes.
    """

    name = "mlg_tensor.contract"
    traits = traits_def(PureUnlessVariable())
    left = operand_of(TensorType)
    right = operand_of(TensorType)

    def __init__(self, left: Value, right: Value) -> None:
        self.define([left, right], [left.type.shaped(left.type.shape[:-1] + right.type.shape[-1:])])

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Batch, M, N and K."""
        *batch, rows, columns = self.type.shape
        return prod(batch), rows, columns, self.left.type.shape[-1]

    def evaluate(self, *operands: Array) -> Any:
        return widened(operands[0]) @ widened(operands[1])

    def verify_(self) -> None:
        left, right = self.left.type, self.right.type
        self.require(
            len(left.shape) >= 2
            and right == left.shaped(left.shape[:-2] + left.shape[-1:] + right.shape[-1:]),
            f"cannot contract {left.short()} with {right.short()}",
        )
        self.require(left.dtype != "bool", "cast bool to a number before contracting it")
        self.require_result(left.shaped(left.shape[:-1] + right.shape[-1:]))


@irdl_op_definition
class SparseProductOp(Indexing):
    """A matrix in compressed rows times a dense `[K, N]` one.

    Row `r` holds `values[p]` at `columns[p]` for `p` from `starts[r]` up to `starts[r + 1]`. The same three
    arrays for the transposed matrix may follow: the gradient needs them.

    1. `starts` is `i64[M + 1]`, `columns` is a vector of `i32`, and `values` is as long, of the dense type.
    2. The columns lie in `range(K)`. This is not checked.
    """

    name = "mlg_tensor.sparse_product"
    dense = operand_of(TensorType)
    parts = var_operand_def(TensorType)

    def __init__(self, dense: Value, parts: Sequence[Value]) -> None:
        rows = parts[0].type.size - 1 if parts else 0
        self.define([dense, *parts], [dense.type.shaped((rows, *dense.type.shape[1:]))])

    def index_limits(self) -> Iterator[IndexLimit]:
        widths = self.dense.type.shape[0], self.type.shape[0]
        for starts, width in zip(range(1, len(self.inputs), 3), widths):
            count = self.inputs[starts + 1].type.size
            if count != ANY_COUNT:  # or else it is a sparse argument, whose arrays the runtime makes
                yield IndexLimit(starts, count + 1, "row start")
                yield IndexLimit(starts + 1, width, "column")

    def evaluate(self, *operands: Array) -> Array:
        dense, starts, columns, values = map(widened, operands[:4])
        result = np.zeros(self.type.shape, dense.dtype)
        filled = np.diff(starts) > 0
        if filled.any():
            terms = values[: starts[-1], None] * dense[columns[: starts[-1]]]
            result[filled] = np.add.reduceat(terms, starts[:-1][filled])
        return result

    def verify_(self) -> None:
        dense, *parts = (each.type for each in self.inputs)
        self.require(len(dense.shape) == 2 and dense.dtype != "bool", "the dense operand must be a matrix")
        self.require(
            [(each.dtype, len(each.shape)) for each in parts]
            in ([("i64", 1), ("i32", 1), (dense.dtype, 1)] * copies for copies in (1, 2)),
            "expected starts, columns and values, once or twice",
        )
        for starts, columns, values in zip(parts[::3], parts[1::3], parts[2::3]):
            self.require(starts.size > 0, "there must be a start for each row, and one more")
            self.require(columns.shape == values.shape, "there must be one value for each column")
        fits = len(parts) == 3 or parts[3].size == dense.shape[0] + 1
        self.require(fits, "the transposed matrix must have a row for each row of the dense operand")
        self.require_result(dense.shaped((parts[0].size - 1, dense.shape[1])))


class _AnchorEffect(MemoryAllocEffect):
    """An anchor's allocation names no value, so stock passes keep even one that is unused."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        assert isinstance(op, IdentityOp)
        return super().get_effects(op) if op.role.data == "anchor" else frozenset()


@irdl_op_definition
class IdentityOp(Primitive):
    """The operand, unchanged. Differentiation reads `role` and then removes the op.

    1. `role` is `anchor` (a variable that no rewrite may merge with another), `stop_gradient`, or
       `speculated` (a product that the program may not have reached, so a zero gradient must hide its NaN).
    """

    name = "mlg_tensor.identity"
    traits = traits_def(AllocatesVariables(), _AnchorEffect())
    x = operand_of(TensorType)
    role = prop_def(Text)

    def __init__(self, x: Value, role: str) -> None:
        self.define([x], [x.type], role=Text(role))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]

    def verify_(self) -> None:
        role = self.role.data
        self.require(role in ("anchor", "stop_gradient", "speculated"), f"unknown role '{role}'")
        self.require_result(self.x.type)


@irdl_op_definition
class TransferOp(Primitive):
    """A copy on the other device. `why` names what made it necessary.

    1. The result differs from the operand in its device alone.
    """

    name = "mlg_tensor.transfer"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)
    why = prop_def(Text)

    def __init__(self, x: Value, device: str, why: str) -> None:
        self.define([x], [x.type.on(device)], why=Text(why))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]

    def verify_(self) -> None:
        self.require(self.type.device != self.x.type.device, "the two devices must differ")
        self.require_result(self.x.type.on(self.type.device))


def half_behind(value: Value) -> Value | None:
    """The tensor of halves of which this is the cast to f32, if it is one."""
    op = value.owner
    return op.x if isinstance(op, CastOp) and is_half(op.x.type.dtype) and op.type.dtype == "f32" else None


def uniform_value(value: Value) -> Any:
    """The number at every position of a constant, or None."""
    op = value.owner
    return op.elements.array[0].item() if isinstance(op, ConstantOp) and op.is_uniform else None
