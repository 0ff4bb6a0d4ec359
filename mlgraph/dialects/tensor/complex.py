"""The ops between complex tensors and real ones, and which other ops take complex numbers.

Complex elements exist only until `mlg-lower-complex`, so none of these ops is ever run or differentiated.
"""

from __future__ import annotations

from xdsl.ir import Operation
from xdsl.irdl import irdl_op_definition, prop_def, traits_def, var_operand_def

from mlgraph.core.elements import complex_of, is_complex, is_float, real_of
from mlgraph.dialects.attributes import Text, Texts
from mlgraph.dialects.base import operand_of
from mlgraph.dialects.tensor.custom import CustomOp
from mlgraph.dialects.tensor.derivatives import GradOp, JacobianOp
from mlgraph.dialects.tensor.movement import ScatterOp
from mlgraph.dialects.tensor.ops import (
    COMPLEX_FUNCTIONS,
    UNKNOWN,
    ArgReduceOp,
    CastOp,
    MapOp,
    Primitive,
    ReduceOp,
    ScanOp,
    SparseProductOp,
    is_argsort,
)
from mlgraph.dialects.tensor.traits import PureUnlessVariable
from mlgraph.dialects.types import AnyValue, TensorType, Value

# On a module that had complex numbers: what its caller still sees as complex, as in "result 0".
COMPLEX_BINDINGS = "mlg.complex"

NO_ORDER = "complex numbers have no order"
_ORDERED = ("less", "less_equal", "greater", "greater_equal", "maximum", "minimum")
_SPELLINGS = (("floor_divide", "'//'"), ("remainder", "'%'"), ("float_bits", "bitcast"))


@irdl_op_definition
class ComplexOp(Primitive):
    """Complex numbers, from their real and imaginary parts, or from one tensor that holds both.

    1. Two operands have one float type, and the result has their shape.
    2. A single operand is a float tensor whose last axis has size 2. The result lacks that axis.
    """

    name = "mlg_tensor.complex"
    traits = traits_def(PureUnlessVariable())
    parts = var_operand_def(TensorType)

    def __init__(self, *parts: Value) -> None:
        self.define(parts, [self._infer(*parts)])

    @staticmethod
    def _infer(*parts: Value) -> TensorType:
        first = parts[0].type if parts else UNKNOWN
        return first.typed(complex_of(first.dtype)).shaped(first.shape[: -1 if len(parts) == 1 else None])

    def verify_(self) -> None:
        types = [each.type for each in self.inputs]
        self.require(len(types) in (1, 2) and is_float(types[0].dtype), "give one or two float tensors")
        self.require(types[0] == types[-1], "the two parts must have one type")
        self.require(len(types) == 2 or types[0].shape[-1:] == (2,), "the last axis must have size 2")
        self.require_result(self._infer(*self.inputs))


@irdl_op_definition
class PartOp(Primitive):
    """The real or the imaginary parts of a complex tensor, or both along a new last axis.

    1. The operand is complex, and `which` is `real`, `imag` or `both`.
    """

    name = "mlg_tensor.part"
    traits = traits_def(PureUnlessVariable())
    z = operand_of(TensorType)
    which = prop_def(Text)

    def __init__(self, z: Value, which: str) -> None:
        self.define([z], [self._infer(z, which)], which=Text(which))

    @staticmethod
    def _infer(z: Value, which: str) -> TensorType:
        return z.type.in_pairs() if which == "both" else z.type.typed(real_of(z.type.dtype))

    def verify_(self) -> None:
        self.require(is_complex(self.z.type.dtype), "the operand must be complex")
        self.require(self.which.data in ("real", "imag", "both"), f"unknown part '{self.which.data}'")
        self.require_result(self._infer(self.z, self.which.data))


def is_complex_binding(module: Operation, role: str, name: object) -> bool:
    names = module.attributes.get(COMPLEX_BINDINGS)
    return isinstance(names, Texts) and f"{role} {name}" in names.data


def holds_complex(value: AnyValue) -> bool:
    return isinstance(value.type, TensorType) and is_complex(value.type.dtype)


def function_refusal(name: str) -> tuple[str, str] | None:
    """The message and the hint, if an elementwise function does not take complex numbers."""
    if name in COMPLEX_FUNCTIONS:
        return None
    if name in _ORDERED:
        return NO_ORDER, "compare abs(z), real(z) or imag(z)"
    spelling = "a bitwise operator" if name in ("and", "or", "xor") else dict(_SPELLINGS).get(name, name)
    spelling = "a shift" if name.endswith("_shift") else spelling
    return f"{spelling} does not take complex numbers", "apply it to abs(z), real(z) or imag(z)"


def refusal(op: Operation) -> tuple[str, str] | None:
    """The message and the hint, if an op is given complex numbers and has no meaning for them."""
    if isinstance(op, CustomOp) and any(map(holds_complex, (*op.operands, *op.results))):
        return "a kernel neither takes nor gives complex numbers", "pass real(z) and imag(z) apart"
    if not any(map(holds_complex, op.operands)):
        return None
    if isinstance(op, MapOp):
        return function_refusal(op.fn.data)
    has_kind = isinstance(op, ReduceOp | ArgReduceOp | ScanOp | ScatterOp)
    if is_argsort(op) or (has_kind and op.properties["kind"] in (Text("max"), Text("min"))):
        return function_refusal("less")
    if isinstance(op, CastOp) and not (is_complex(op.type.dtype) or op.type.dtype == "bool"):
        return cast_refusal(op.type.dtype)
    if isinstance(op, SparseProductOp):
        return "a sparse product takes real numbers", "multiply the real and the imaginary parts apart"
    if isinstance(op, GradOp) and holds_complex(op.y):
        return "a complex number has no gradient", "differentiate real(y), imag(y) or abs(y), or use jvp"
    if isinstance(op, JacobianOp) and all(any(map(holds_complex, x)) for x in (op.targets, op.variables)):
        hint = "make the variable with complex(re, im) and differentiate by those, or use jvp"
        return "the derivative of complex numbers by complex numbers is not one matrix", hint
    return None


def cast_refusal(dtype: str) -> tuple[str, str]:
    return f"a complex number does not convert to {dtype}", "take real(z), imag(z) or abs(z)"
