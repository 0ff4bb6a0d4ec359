"""The element types, one row each, and how they mix. All that depends on a type is looked up here."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from importlib import import_module
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


class Kind(Enum):
    BOOL = "bool"
    UNSIGNED = "unsigned"
    SIGNED = "signed"
    FLOAT = "float"
    COMPLEX = "complex"


class Element(NamedTuple):
    """One row of the table."""

    name: str
    kind: Kind
    numpy_name: str
    size: int  # in bytes
    c: str  # its typedef in the prelude
    suffix: str  # of its literals in C, and of libm's functions for it
    compute: str  # the type of its arithmetic. Integers take an unsigned one, in which C lets them wrap.
    promotes_to: tuple[str, ...]  # the types just above it in the lattice of promotion
    read_as: str  # what an array of it becomes where no type is declared

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_type(self.numpy_name)

    @property
    def bits(self) -> int:
        return 8 * self.size


@cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import_module("ml_dtypes")  # it teaches NumPy the name, and can take longer than a whole warm start
    return np.dtype(name)


# The lattice is JAX's, and each type stands before those that it promotes to.
# fmt: off
_TABLE = (
    #       name    kind           NumPy         size C       suffix compute promotes to      read as
    Element("bool", Kind.BOOL,     "bool",       1,   "b8",   "",    "u32",  ("u8", "i8"),    "bool"),
    Element("u8",   Kind.UNSIGNED, "uint8",      1,   "u8",   "",    "u32",  ("u16", "i16"),  "u8"),
    Element("i8",   Kind.SIGNED,   "int8",       1,   "i8",   "",    "u32",  ("i16",),        "i8"),
    Element("u16",  Kind.UNSIGNED, "uint16",     2,   "u16",  "",    "u32",  ("u32", "i32"),  "i32"),
    Element("i16",  Kind.SIGNED,   "int16",      2,   "i16",  "",    "u32",  ("i32",),        "i32"),
    Element("u32",  Kind.UNSIGNED, "uint32",     4,   "u32",  "U",   "u32",  ("u64", "i64"),  "i64"),
    Element("i32",  Kind.SIGNED,   "int32",      4,   "i32",  "",    "u32",  ("i64",),        "i32"),
    Element("u64",  Kind.UNSIGNED, "uint64",     8,   "u64",  "ULL", "u64",  ("f16", "bf16"), "i64"),
    Element("i64",  Kind.SIGNED,   "int64",      8,   "i64",  "LL",  "u64",  ("f16", "bf16"), "i64"),
    Element("f16",  Kind.FLOAT,    "float16",    2,   "f16",  "",    "f32",  ("f32",),        "f32"),
    Element("bf16", Kind.FLOAT,    "bfloat16",   2,   "bf16", "",    "f32",  ("f32",),        "f32"),
    Element("f32",  Kind.FLOAT,    "float32",    4,   "f32",  "f",   "f32",  ("f64", "c64"),  "f32"),
    Element("f64",  Kind.FLOAT,    "float64",    8,   "f64",  "",    "f64",  ("c128",),       "f64"),
    # These become pairs of their `compute` type before any kernel is made.
    Element("c64",  Kind.COMPLEX,  "complex64",  8,   "",     "",    "f32",  ("c128",),       "c64"),
    Element("c128", Kind.COMPLEX,  "complex128", 16,  "",     "",    "f64",  (),              "c128"),
)
# fmt: on


class _NumpyTypes(Mapping[str, np.dtype[Any]]):
    """Looks a type up only when it is asked for."""

    def __getitem__(self, dtype: str) -> np.dtype[Any]:
        return _numpy_type(ELEMENTS[dtype].numpy_name)

    def __iter__(self) -> Iterator[str]:
        return iter(ELEMENTS)

    def __len__(self) -> int:
        return len(ELEMENTS)


ELEMENTS = MappingProxyType({row.name: row for row in _TABLE})
DTYPES = tuple(ELEMENTS)
NUMPY_TYPES = _NumpyTypes()
C_TYPES = MappingProxyType({row.name: row.c for row in _TABLE if row.c})
REAL_DTYPES = tuple(C_TYPES)

_BY_NUMPY_NAME = MappingProxyType({row.numpy_name: row.name for row in _TABLE})
_FLOATS = frozenset(row.name for row in _TABLE if row.kind is Kind.FLOAT)
_HALVES = frozenset(row.name for row in _TABLE if row.kind is Kind.FLOAT and row.compute != row.name)
_PARTS = MappingProxyType({row.name: row.compute for row in _TABLE if row.kind is Kind.COMPLEX})
_INTEGERS = frozenset(row.name for row in _TABLE if row.kind in (Kind.UNSIGNED, Kind.SIGNED))


def is_float(dtype: str) -> bool:
    return dtype in _FLOATS


def is_half(dtype: str) -> bool:
    """Whether it is a float that computes in f32, and rounds each result."""
    return dtype in _HALVES


def is_complex(dtype: str) -> bool:
    return dtype in _PARTS


def is_inexact(dtype: str) -> bool:
    """Whether it is a float or complex, and so can have a gradient."""
    return dtype in _FLOATS or dtype in _PARTS


def real_of(dtype: str) -> str:
    """The type of a complex type's parts. Any other is its own."""
    return _PARTS.get(dtype, dtype)


def complex_of(dtype: str) -> str:
    """The lowest complex type that this one promotes to."""
    return wider(dtype, "c64")


def with_precision(dtype: str, precision: str) -> str:
    """The float type `precision`, or if `dtype` is complex, the complex type that is made of it."""
    return complex_of(precision) if is_complex(dtype) else precision


def as_pairs(array: Array) -> Array:
    """A contiguous complex array's own memory as floats, with a last axis of 2. Any other array as it is."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def is_integer(dtype: str) -> bool:
    return dtype in _INTEGERS


def is_unsigned(dtype: str) -> bool:
    return ELEMENTS[dtype].kind is Kind.UNSIGNED


def is_signed(dtype: str) -> bool:
    """Whether it is a signed integer."""
    return ELEMENTS[dtype].kind is Kind.SIGNED


def item_size(dtype: str) -> int:
    return ELEMENTS[dtype].size


@cache
def of_size(kind: Kind, size: int) -> str | None:
    """The type of this kind that takes this many bytes, if there is one."""
    return next((row.name for row in _TABLE if (row.kind, row.size) == (kind, size)), None)


def unsigned_like(dtype: str) -> str:
    """The unsigned type that has as many bits."""
    unsigned = of_size(Kind.UNSIGNED, item_size(dtype))
    assert unsigned is not None
    return unsigned


@cache
def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    row = ELEMENTS[dtype]
    if row.kind is Kind.SIGNED:
        return -(2 ** (row.bits - 1)), 2 ** (row.bits - 1) - 1
    return 0, 1 if row.kind is Kind.BOOL else 2**row.bits - 1


def holds(dtype: str, number: float) -> bool:
    """Whether a number is in the range of an integer type, or of bool."""
    low, high = integer_range(dtype)
    return low <= number <= high


@cache
def wider(*dtypes: str) -> str:
    """The type in which these meet: the lowest that all of them promote to."""
    if set(dtypes) - {"bool"} == {"u8", "i8"}:
        return "i32"  # programs older than i16 rely on it
    lowest = next(each for each in DTYPES if all(_promotes(dtype, each) for dtype in dtypes))
    if is_float(lowest) and not any(map(is_float, dtypes)):
        return "f64"  # no integer holds both u64 and a sign, and this float loses least
    return lowest


def total_dtype(dtype: str) -> str:
    """The type of a sum or a product along an axis: integers are counted in 64 bits."""
    return "i64" if _promotes(dtype, "i64") else dtype


@cache
def _promotes(dtype: str, target: str) -> bool:
    return dtype == target or any(_promotes(above, target) for above in ELEMENTS[dtype].promotes_to)


@cache
def dtype_of(dtype: np.dtype[Any]) -> str | None:
    """The element type that holds a NumPy type, if there is one."""
    return _BY_NUMPY_NAME.get(dtype.name)


def has_floats(array: Array) -> bool:
    """NumPy does not count bfloat16 among its floats."""
    return array.dtype.kind == "f" or dtype_of(array.dtype) in _HALVES


def widened(array: Array) -> Array:
    """An array of halves in f32, and any other as it is."""
    return array.astype(np.float32) if dtype_of(array.dtype) in _HALVES else array


def rounded_to(array: Array, dtype: str) -> Array:
    """`astype`, with one rounding of an `f64`. Before 0.7, `ml_dtypes` goes through the nearest `f32`."""
    with np.errstate(over="ignore"):
        if dtype == "bf16" and array.dtype == np.float64:
            exact, array = array, np.array(array, np.float32)
            bits = array.view(np.uint32)
            # Of the two neighbours, the odd one: it is no tie between halves.
            bits[...] = bits - (np.abs(array) > np.abs(exact)) | (array != exact)
        return array.astype(NUMPY_TYPES[dtype], order="C")


def describe(dtype: str, shape: Sequence[object]) -> str:
    """A type as users write it."""
    return f"{dtype}[{', '.join(map(str, shape))}]" if shape else dtype


def convert(values: Array, dtype: str) -> Array:
    """The language's `cast`: floats truncate and saturate, NaN becomes 0, integers wrap."""
    values, target = widened(values), NUMPY_TYPES[dtype]
    with np.errstate(all="ignore"):
        if values.dtype.kind != "f" or not is_integer(dtype):
            return rounded_to(values, dtype) if dtype == "bf16" else values.astype(target)
        low, high = integer_range(dtype)
        too_high, too_low = values >= float(high + 1), values <= float(low)
        inside = np.where(too_high | too_low | np.isnan(values), 0, values).astype(target)
        return np.where(too_high, target.type(high), np.where(too_low, target.type(low), inside))
