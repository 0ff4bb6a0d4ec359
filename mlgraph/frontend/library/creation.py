"""The primitives that make tensors: from numbers, from files and from the random generator."""

from __future__ import annotations

import os
from math import prod
from typing import Any

from mlgraph.dialects.tensor import ConstantOp, IotaOp, TensorType
from mlgraph.elements import dtype_of
from mlgraph.errors import CompileError, InputError
from mlgraph.files import read_array
from mlgraph.frontend.conversion import as_dtype, as_shape, as_value
from mlgraph.frontend.function import Function
from mlgraph.frontend.library.arithmetic import cast
from mlgraph.frontend.library.shapes import broadcast_to
from mlgraph.frontend.library.sparse import from_parts
from mlgraph.frontend.values import Builtin, Cell, Tensor, is_number
from mlgraph.signature import SPARSE_PARTS, Dense, FileArray
from mlgraph.sparse import CompressedMatrix, is_scipy_sparse


def array(function: Function, values: Any, dtype: Any = None) -> Tensor:
    if isinstance(values, Tensor):
        return cast(function, values, dtype) if dtype else Tensor(function.fresh(values.value))
    return Tensor(as_value(function, values, dtype and as_dtype(dtype)))


def full(function: Function, shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    value = array(function, fill_value, dtype)
    if is_number(fill_value) and isinstance(value.value.owner, ConstantOp):
        return Tensor(function.full(TensorType.of(value.dtype, as_shape(shape)), fill_value))
    return broadcast_to(function, value, shape)


def iota(function: Function, size: Any) -> Tensor:
    return function.tensor(IotaOp(as_shape((size,))[0]))


def random_bits(function: Function, shape: Any) -> Tensor:
    """64 fresh random bits for each element."""
    program, sizes = function.namespace.program, as_shape(shape)
    seed, position = function.read(program.seed), function.read(program.position)
    function.write(program.position, function.map("add", position, 1))
    index = function.reshape(function.add(IotaOp(prod(sizes))), sizes)
    return Tensor(
        function.map("philox", function.broadcast(seed, sizes), function.broadcast(position, sizes), index)
    )


def load(function: Function, path: Any, name: Any = "") -> Any:
    """The array stays in its file, and the IR holds only where to find it."""
    if not isinstance(path, str) or not isinstance(name, str) or "\0" in path:
        raise CompileError('expected a path and perhaps a name, as in load("w.safetensors", "w")')
    program = function.namespace.program
    file = os.path.normpath(program.path_from(function.namespace, path))

    def cell(type_: Dense, key: str) -> Cell:
        return Cell(f"{file}:{key}", *type_, constant=True, file=FileArray(file, key))

    if (file, name) not in program.loaded:
        try:
            content = read_array(file, name)
            if is_scipy_sparse(content):
                type_ = CompressedMatrix(content, file).type
                loaded: Any = from_parts(
                    type_, {part: cell(type_.part(part), f":{part}") for part in SPARSE_PARTS}
                )
            else:
                loaded = cell(Dense(dtype_of(content.dtype) or "", content.shape), name)
        except InputError as error:
            error.place = function.place
            raise
        program.note_read(file)
        program.loaded[file, name] = loaded
    return program.loaded[file, name]


BUILTINS = (
    Builtin("array", array),
    Builtin("full", full),
    Builtin("load", load),
    Builtin("_iota", iota),
    Builtin("_random_bits", random_bits),
)
