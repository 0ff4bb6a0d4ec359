"""What the translation knows about each ONNX value, and how the value is spelt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from mlgraph.core.elements import NUMPY_TYPES, REAL_DTYPES, Array, is_float
from mlgraph.frontend.importers.onnx.narrow import NARROW_TYPES, Narrow, held
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol

SMALL = 64  # the most elements that shape arithmetic makes or takes
_SHAPE_ARITHMETIC = (
    *("Add", "Cast", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub"),
    *("Concat", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"),
)

ONNX_TYPES = MappingProxyType(
    {dtype: onnx.helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[dtype]) for dtype in REAL_DTYPES}
)
_DTYPES = MappingProxyType[int, str](
    {code: dtype for dtype, code in ONNX_TYPES.items()}
    | {code: each.held_in for code, each in NARROW_TYPES.items()}
)


class RefusalError(Exception):
    """Something that is not supported. The message is a phrase that names it."""


class NotKnownError(RefusalError):
    """A value is needed at compile time. It might be known if `sources` were."""

    def __init__(self, message: str, sources: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.sources = sources


class OpenCaseError(Exception):
    """A rule cannot go on until this condition on symbols is assumed to be true or false: see `cases.py`."""

    def __init__(self, condition: str, what: str) -> None:
        self.condition, self.what = condition, what

    def mentions(self, names: Iterable[str]) -> bool:
        return not set(re.findall(r"\w+", self.condition)).isdisjoint(names)


class Origin(NamedTuple):
    """The node that made a value, for rules that look one or two steps back."""

    operator: str
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    text: str  # a name or a call, which gives a tensor of this type
    dtype: str
    shape: tuple[Size, ...]
    elements: Array | None = None  # if known at compile time; an array of objects if any is a `Symbol`
    sources: frozenset[str] = frozenset()  # the model's inputs and weights that it is computed from
    origin: Origin | None = None
    state: str = ""  # the name of the state whose elements it has
    narrow: Narrow | None = None  # its type in ONNX, if `dtype` only holds that

    def __repr__(self) -> str:
        return self.text

    def made_by(self, operator: str) -> Origin | None:
        return self.origin if self.origin and self.origin.operator == operator else None

    @property
    def is_setting(self) -> bool:
        """Whether it would be known if some small inputs that are not floats were."""
        if not (self.origin and self.sources):
            return bool(self.sources) and not is_float(self.dtype)
        inputs = [each for each in self.origin.inputs if each and each.elements is None]
        return self.origin.operator in _SHAPE_ARITHMETIC and all(each.is_setting for each in inputs)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numbers(self) -> Array | None:
        """The elements, if all are plain numbers."""
        return None if self.elements is None or self.elements.dtype == object else self.elements

    @property
    def is_number(self) -> bool:
        return self.elements is not None and not self.shape

    @property
    def bare(self) -> str:
        """For use beside a tensor of the same element type, which a plain number then takes."""
        return f"({literal(self.elements)})" if self.elements is not None and not self.shape else self.text

    @property
    def proto(self) -> onnx.TypeProto:
        sizes = [size.text if isinstance(size, Symbol) else size for size in self.shape]
        return onnx.helper.make_tensor_type_proto(
            self.narrow.code if self.narrow else ONNX_TYPES[self.dtype], sizes
        )


@dataclass(frozen=True, eq=False, repr=False)
class Pieces(Value):
    """The sequence from a SplitToSequence, which only SequenceAt reads. Its `Value` is the whole tensor."""

    axis: int = 0
    lengths: Size | list[Size] = 1  # of each piece, or one length for all but the last
    keeps_axis: bool = True

    @property
    def proto(self) -> onnx.TypeProto:
        return onnx.helper.make_sequence_type_proto(
            onnx.helper.make_tensor_type_proto(ONNX_TYPES[self.dtype], None)
        )


class Shaped(NamedTuple):
    """An expression whose shape ONNX's inference may not find. A size of None is read from the result."""

    text: str
    shape: Sequence[Size | None]


def element_type(code: int) -> str:
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise RefusalError(f"element type {name}")
    return _DTYPES[code]


def array_of(tensor: TensorProto) -> Array:
    element_type(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise RefusalError("external data that has not been loaded")
    try:
        return held(onnx.numpy_helper.to_array(tensor))
    except ValueError:
        raise RefusalError("a tensor whose data does not fit its shape") from None


def shortest(number: float) -> float:
    """The float with the fewest digits that gives the same `f32`."""
    return float(str(np.float32(number)))


def literal(elements: Array) -> str:
    """A number or a nested list. Python spells `inf` and `nan` as the language does."""
    items: Any = elements.astype(str).astype(float) if elements.dtype == np.float32 else elements
    return repr(items.tolist())


def operands(*values: Value) -> list[str]:
    """Values of one element type, as plain numbers wherever another of them fixes that type."""
    if all(each.is_number for each in values):
        return [values[0].text, *(each.bare for each in values[1:])]
    return [each.bare for each in values]
