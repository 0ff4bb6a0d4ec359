"""The primitives that make tensors: from numbers, from files and from the random generator."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from mlgraph.core.elements import convert, integer_range, is_float, real_of
from mlgraph.core.errors import CompileError, InputError
from mlgraph.dialects.tensor import ConstantOp, IotaOp, TensorType
from mlgraph.frontend.library.arithmetic import cast
from mlgraph.frontend.library.shapes import broadcast_to
from mlgraph.frontend.tensors.conversion import as_dtype, as_shape, as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Builtin, ElementType, Record, Tensor, is_number


def array(function: Function, values: Any, dtype: Any = None) -> Tensor:
    if isinstance(values, Tensor):
        return cast(function, values, dtype) if dtype else Tensor(function.fresh(as_value(function, values)))
    return Tensor(as_value(function, values, dtype and as_dtype(dtype)))


def full(function: Function, shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    value = array(function, fill_value, dtype)
    if is_number(fill_value) and isinstance(value.value.owner, ConstantOp):
        return Tensor(function.full(TensorType.of(value.dtype, as_shape(function, shape)), fill_value))
    return broadcast_to(function, value, shape)


def iota(function: Function, size: Any) -> Tensor:
    return function.tensor(IotaOp(as_shape(function, (size,))[0]))


def random_bits(function: Function, shape: Any) -> Tensor:
    """64 fresh random bits for each element."""
    generator, sizes = function.environment.generator, as_shape(function, shape)
    seed, position = function.read(generator.seed), function.read(generator.position)
    if function.environment.ranks.count > 1:  # a starting value reads the offset's own start, which is 0
        seed = function.map("add", seed, function.read(generator.offset))
    function.write(generator.position, function.map("add", position, 1))
    index = function.reshape(function.add(IotaOp(prod(sizes))), sizes)
    return Tensor(
        function.map("philox", function.broadcast(seed, sizes), function.broadcast(position, sizes), index)
    )


def float_limits(function: Function, dtype: Any) -> Record:
    """The largest finite number of a float type, and the gap above 1."""
    name = real_of(as_dtype(dtype))
    infinity, one = (convert(np.array(each), name) for each in (np.inf, 1.0))
    limits = float(np.nextafter(infinity, one)), float(np.nextafter(one, infinity)) - 1
    return Record.of(("largest", "epsilon"), limits)


def load(function: Function, path: Any, name: Any = "", dtype: Any = None) -> Any:
    if not isinstance(path, str) or not isinstance(name, str) or "\0" in path:
        hint = f"write dtype={name.name}" if isinstance(name, ElementType) else None
        raise CompileError('expected a path and perhaps a name, as in load("w.safetensors", "w")', hint=hint)
    environment = function.environment
    try:
        return environment.data.load(environment, path, name, None if dtype is None else as_dtype(dtype))
    except InputError as error:
        error.place = function.place
        raise


BUILTINS = (
    Builtin("array", array),
    Builtin("full", full),
    Builtin("load", load),
    Builtin("_is_float", lambda function, dtype: isinstance(dtype, ElementType) and is_float(dtype.name)),
    Builtin("_integer_range", lambda function, dtype: integer_range(as_dtype(dtype))),
    Builtin("_float_limits", float_limits),
    Builtin("_iota", iota),
    Builtin("_random_bits", random_bits),
)
