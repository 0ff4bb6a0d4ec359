"""From what a caller passes to a signature, and to the arrays that the plan reads."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from mlgraph.api.bounds import Extents
from mlgraph.api.foreign import EXPORT_ERRORS, as_numpy, exportable
from mlgraph.api.resident import ResidentMatrix, as_resident, on_host
from mlgraph.core.conversion import as_supported, require_real
from mlgraph.core.elements import (
    ELEMENTS,
    NUMPY_TYPES,
    Array,
    convert,
    describe,
    dtype_of,
    has_floats,
    holds,
    is_float,
    is_inexact,
    is_integer,
    rounded_to,
)
from mlgraph.core.errors import InputError, did_you_mean
from mlgraph.core.signature import (
    ANY_COUNT,
    SIZE_PREFIX,
    SPARSE_PARTS,
    VECTOR_PREFIX,
    ArgumentType,
    Dense,
    Items,
    Known,
    Parameter,
    Signature,
    Sparse,
    count_name,
)
from mlgraph.core.sizes import Size, bound_of, is_static
from mlgraph.core.sparse import CompressedMatrix, is_scipy_sparse
from mlgraph.exec.executable import filled_up
from mlgraph.exec.gpu.interface import Resident

MOST_AXES = 16

# The bounds for a sparse argument's count of stored values. Past the last, each is twice the one before.
COUNT_BOUNDS = (2**16, 2**20, 2**24)


class Arguments:
    """The arguments of one call. A `Dense` or `Sparse` in place of a value stands for one of that type."""

    def __init__(
        self, graph: str, parameters: Sequence[Parameter], positional: Sequence[Any], named: Mapping[str, Any]
    ) -> None:
        self._values: dict[str, Any] = {}
        self._graph = graph
        self._rooms: dict[str, int] = {}  # how many elements each array may have
        given = _matched(graph, parameters, positional, named)
        self.signature: Signature = tuple(
            (each.name, self._typed(each, given[each.name])) for each in parameters if each.name in given
        )
        _check_shapes(graph, parameters, dict(self.signature))
        self.static_signature, self._sizes = self.signature, dict[str, int]()
        if parameters and parameters[0].bounds:
            self._take_sizes(parameters)

    def _take_sizes(self, parameters: Sequence[Parameter]) -> None:
        """Put each size that has a bound in the place of its value."""
        types: dict[str, Any] = dict(self.signature)
        typed = {each.name: each for each in parameters if each.dtype and each.name in types}
        extents = Extents(self._graph, parameters, {name: types[name].shape for name in typed})

        def bounded(name: str, type_: ArgumentType) -> ArgumentType:
            if isinstance(type_, Items):
                return Items(tuple(bounded(f"{name}.{n}", item) for n, item in enumerate(type_.items)))
            if isinstance(type_, Known):
                return type_
            shape = (
                extents.of_typed(typed[name], type_.shape)
                if name in typed
                else extents.of_untyped(name, type_.shape)
            )
            if isinstance(type_, Sparse) and not is_static(shape):
                raise InputError(f"'{name}' of {self._graph} is sparse, so its sizes cannot have bounds")
            self._rooms[name] = prod(map(bound_of, shape))
            return type_._replace(shape=shape)

        self.signature = tuple((name, bounded(name, type_)) for name, type_ in self.signature)
        self._sizes = extents.values

    @property
    def counted_signature(self) -> Signature:
        """The signature with each sparse matrix's count of stored values."""
        return self._with_counts(lambda _, type_: type_.stored)

    def with_bounded_counts(self) -> Signature:
        """The same, but each count is a run-time size, which `arrays` gives from now on."""

        def bounded(name: str, type_: Sparse) -> int:
            size, bound = count_name(name), count_bound(type_)
            self._sizes[size] = type_.stored
            self._rooms |= {f"{name}.{part}": bound for part in SPARSE_PARTS}
            return Size.given(size, bound)

        return self._with_counts(bounded)

    def _with_counts(self, count_of: Callable[[str, Sparse], int]) -> Signature:
        def counted(name: str, type_: ArgumentType) -> ArgumentType:
            if isinstance(type_, Items):
                return Items(tuple(counted(f"{name}.{n}", item) for n, item in enumerate(type_.items)))
            if isinstance(value := self._values.get(name), CompressedMatrix):
                return value.type._replace(stored=count_of(name, value.type))
            return type_

        return tuple((name, counted(name, type_)) for name, type_ in self.signature)

    def arrays(self, names: Sequence[str], takes_gpu_arrays: bool = False) -> dict[str, Any]:
        def array(name: str) -> Any:
            if name in self._values:
                value = self._values[name]
                return value.on_host() if isinstance(value, Resident) and not takes_gpu_arrays else value
            if name.startswith(SIZE_PREFIX):
                return np.array(self._sizes[name.removeprefix(SIZE_PREFIX)], np.int64)
            if name.startswith(VECTOR_PREFIX):
                name = name.removeprefix(VECTOR_PREFIX)
                return _as_vector(array(name), self._rooms[name])
            owner, _, part = name.rpartition(".")
            matrix = self._values[owner]
            if takes_gpu_arrays and isinstance(matrix, ResidentMatrix):
                return matrix.resident(part)
            return getattr(matrix, part)

        return {name: array(name) for name in names}

    def _typed(self, parameter: Parameter, value: Any) -> ArgumentType:
        if parameter.dtype is None:
            return self._untyped(parameter.name, value)
        what = f"'{parameter.name}' of {self._graph}"
        if isinstance(value, Dense | Sparse):
            if isinstance(value, Sparse) == parameter.sparse:
                return value._replace(dtype=parameter.dtype)
        elif _is_sparse(value) == parameter.sparse:
            return self._hold(parameter.name, value, what, parameter.dtype)
        hint = (
            "convert it with scipy.sparse.csr_array(x)" if parameter.sparse else "convert it with x.toarray()"
        )
        actual = "dense" if parameter.sparse else "sparse"
        raise InputError(f"{what} must be {parameter.describe_type()}, but it is {actual}", hint=hint)

    def _untyped(self, name: str, value: Any) -> ArgumentType:
        if isinstance(value, Dense | Sparse):
            return value._replace(dtype=ELEMENTS[value.dtype].read_as)
        if value is None or type(value) in (bool, int, float, complex):
            return Known.of(value)
        if isinstance(value, str):
            return Known.of(str.__str__(value))  # the text of an enumeration's member, and not its name
        if isinstance(value, list | tuple | range):
            return Items(tuple(self._untyped(f"{name}.{number}", item) for number, item in enumerate(value)))
        return self._hold(name, value, f"'{name}' of {self._graph}", None)

    def _hold(self, name: str, value: Any, what: str, dtype: str | None) -> ArgumentType:
        if _is_sparse(value):
            matrix = self._values[name] = as_matrix(value, what, dtype)
            return matrix.type._replace(stored=ANY_COUNT)
        if (resident := as_resident(value, dtype)) and resident.array.ndim <= MOST_AXES:
            self._values[name], array = resident, resident.array
        else:
            array = self._values[name] = as_array(value, what, dtype)
        return Dense(dtype_of(array.dtype) or "", array.shape)


def count_bound(matrix: Sparse) -> int:
    """Generous, so that it seldom grows. Only duplicates can outnumber the places of the matrix."""
    count, places = matrix.stored, prod(matrix.shape)
    bound = next((each for each in COUNT_BOUNDS if count <= each), 1 << (count - 1).bit_length())
    return min(bound, places) if count <= places else bound


def _as_vector(value: Array | Resident, room: int) -> Array | Resident:
    """Kernels read a first element even of an empty one, and may copy the parts of a complex one whole."""
    array = value.array if isinstance(value, Resident) else value
    if array.size and array.dtype.kind != "c":
        return value._replace(array=array.reshape(-1)) if isinstance(value, Resident) else array.reshape(-1)
    return filled_up(value.on_host() if isinstance(value, Resident) else value, room)


def with_numbers_held(parameters: Sequence[Parameter], values: Sequence[Any]) -> list[Any]:
    """The arguments, with each Python number that plainly fits its typed scalar as an array. Or else none.

    A step that takes a position or a rate can then skip the full matching, which visits every state.
    """
    held = list(values)
    for number, (value, parameter) in enumerate(zip(values, parameters)):
        if parameter.dtype and not parameter.shape and _is_plainly(value, parameter.dtype):
            held[number] = convert(np.array(value), parameter.dtype)
    return held if any(new is not old for new, old in zip(held, values)) else []


def _is_plainly(value: Any, dtype: str) -> bool:
    if type(value) is int:
        return is_integer(dtype) and holds(dtype, value)
    return type(value) is float and is_float(dtype)


def _is_sparse(value: object) -> bool:
    return isinstance(value, CompressedMatrix) or is_scipy_sparse(value)


def as_matrix(value: Any, what: str, dtype: str | None) -> CompressedMatrix:
    if isinstance(value, CompressedMatrix):
        if dtype is None or dtype == value.type.dtype:
            return value
        require_real(value.values, dtype, what)
        return value.converted(dtype)
    return CompressedMatrix(value, what, dtype)


def as_array(value: Any, what: str, dtype: str | None = None, exact: bool = False) -> Array:
    """A contiguous, aligned host array. With `dtype`, converted to it if that loses no integer.

    Without one it has the type that it is read as, or if `exact`, its own.
    """
    array = _host_array(value, what)
    if dtype == "u64" and array.dtype.kind == "f" and isinstance(value, list | tuple):
        array = _unrounded(value, array, what)
    if array.ndim > MOST_AXES:
        raise InputError(f"{what} has {array.ndim} axes, which is over the limit of {MOST_AXES}")
    if dtype is None or not (array.dtype.kind in "biuc" or has_floats(array)):
        array = as_supported(array, what, exact)
    elif array.dtype != NUMPY_TYPES[dtype]:
        require_real(array, dtype, what)
        if array.size and not is_inexact(dtype):
            _require_fit(array, dtype, what)
        array = rounded_to(array, dtype)
    return array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")


def _host_array(value: Any, what: str) -> Array:
    value = on_host(value)
    if "numpy.ma" in sys.modules and np.ma.is_masked(value):  # it takes 10 ms to import
        raise InputError(f"{what} has masked elements", hint="choose their values with x.filled(...)")
    if _is_sparse(value):
        raise InputError(f"{what} must be dense, but it is sparse", hint="convert it with x.toarray()")
    if isinstance(value, list | tuple) and value and hasattr(value[0], "__dlpack__"):
        value = [_host_array(each, what) for each in value]  # NumPy would drop masks, and refuse some tensors
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = as_numpy(value) if is_foreign else np.asarray(value)
        if array.dtype.kind == "O" and array.size:  # numbers of mixed types, as from a data frame
            array = np.asarray(array.tolist())
    except EXPORT_ERRORS as error:
        cause = "its rows differ in length" if "inhomogeneous" in str(error) else str(error)
        raise InputError(f"{what} cannot be read as an array: {cause}") from None
    if array.dtype.kind == "O" and array.size and all(isinstance(each, int) for each in array.flat):
        raise InputError(f"{what} holds an integer that does not fit in 64 bits")
    if array.dtype.kind in "OUS":
        raise InputError(
            f"{what} must be an array of numbers, but it is {str(value)[:40]!r}, a {type(value).__name__}"
        )
    return array if dtype_of(array.dtype) else exportable(array)


def _unrounded(items: Sequence[Any], floats: Array, what: str) -> Array:
    """NumPy makes floats of a list that has integers on both sides of 2**63."""
    numbers = np.array(items, object)
    if not numbers.size or not all(isinstance(each, int | np.integer) for each in numbers.flat):
        return floats
    _require_fit(numbers, "u64", what)
    return numbers.astype(np.uint64)


def _require_fit(array: Array, dtype: str, what: str) -> None:
    if has_floats(array):
        raise InputError(
            f"{what} takes {dtype}, but was given floats", hint="convert them first, with x.astype(...)"
        )
    for extreme in (int(array.min()), int(array.max())):
        if not holds(dtype, extreme):
            raise InputError(f"{what} holds {extreme}, which does not fit in {dtype}")


def _matched(
    graph: str, parameters: Sequence[Parameter], positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    names = [each.name for each in parameters]
    if len(positional) > len(names):
        takes = f"{len(names)} argument{'s' * (len(names) != 1)}"
        raise InputError(f"{graph}({', '.join(names)}) takes {takes}, not {len(positional)}")
    given = dict(zip(names, positional))
    for name in named:
        if name not in names:
            raise InputError(
                f"{graph}({', '.join(names)}) has no parameter '{name}'", hint=did_you_mean(name, names)
            )
        if name in given:
            raise InputError(f"the argument '{name}' of {graph} is given twice")
    given.update(named)
    for each in parameters:
        if each.name not in given and not each.optional:
            raise InputError(
                f"{graph} needs an argument for '{each.name}'"
                + f": {each.describe_type()}" * bool(each.dtype)
            )
    return given


def _check_shapes(graph: str, parameters: Sequence[Parameter], types: Mapping[str, Any]) -> None:
    sizes: dict[str, tuple[int, str]] = {}
    for parameter in parameters:
        if parameter.dtype is None or parameter.name not in types:
            continue
        shape, why = types[parameter.name].shape, ""
        fits = len(shape) == len(parameter.shape)
        for declared, size in zip(parameter.shape, shape) if fits else ():
            if isinstance(declared, int):
                fits &= declared == size
            elif (
                declared.isidentifier()
                and (bound := sizes.setdefault(declared, (size, parameter.name)))[0] != size
            ):
                fits, why = False, f", and '{bound[1]}' makes {declared} {bound[0]}"
        if not fits:
            actual = describe(parameter.dtype, shape)
            raise InputError(
                f"'{parameter.name}' of {graph} must be {parameter.describe_type()}, but it is {actual}{why}"
            )
