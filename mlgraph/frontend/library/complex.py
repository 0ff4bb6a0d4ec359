"""The primitives between complex tensors and real ones."""

from __future__ import annotations

from typing import Any

from mlgraph.core.elements import is_complex, is_float, real_of
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.dialects.tensor import ComplexOp, PartOp
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_dtype, as_value, common_shape, own_shape, part_of, through
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import combine, common_dtype, own_dtype
from mlgraph.frontend.tensors.values import Builtin, ElementType, Tensor, describe_value, is_number


def complex_(function: Function, re: Any, im: Any = 0) -> Any:
    """Integers become the default float first."""
    parts = [re, im]
    dtype = common_dtype([*parts, 0.0], function.default_float)
    if is_complex(dtype):
        raise CompileError("the parts of a complex number must be real", hint="write re + 1j * im")
    if all(map(is_number, parts)):
        try:
            return complex(re, im)
        except OverflowError:
            raise CompileError("this integer is too large to be a float") from None

    def make(dtype: str) -> Value:
        values = [as_value(function, each, dtype) for each in parts]
        values = list(map(function.widened, values))
        shape = common_shape(values)
        return function.add(ComplexOp(*(function.broadcast(each, shape) for each in values)))

    return combine(parts, dtype, make)


def pairs(function: Function, z: Any) -> Tensor:
    """The parts along a new last axis. They lie so in memory already."""
    if not is_complex(own_dtype(z)):
        z = complex_(function, z)
    return through(function, z, lambda value: function.add(PartOp(value, "both")))


def from_pairs(function: Function, x: Any) -> Tensor:
    if not is_float(own_dtype(x)) or own_shape(x)[-1:] != (2,):
        raise CompileError(Message("expected floats with a last axis of 2, not {}", describe_value(x)))
    return through(function, x, lambda value: function.add(ComplexOp(value)))


def _is_complex(function: Function, x: Any) -> bool:
    """Of a type, or of a value: not every number has a `.dtype`."""
    return is_complex(x.name if isinstance(x, ElementType) else own_dtype(x))


BUILTINS = (
    Builtin("complex", complex_),
    Builtin("real", lambda function, z: part_of(function, z, "real")),
    Builtin("imag", lambda function, z: part_of(function, z, "imag")),
    Builtin("_pairs", pairs),
    Builtin("_from_pairs", from_pairs),
    Builtin("_is_complex", _is_complex),
    Builtin("_real_type", lambda function, dtype: ElementType(real_of(as_dtype(dtype)))),
)
