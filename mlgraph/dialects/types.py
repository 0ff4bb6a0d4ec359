"""The types of every level. Each has a short form, used wherever one of our ops prints itself."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from numbers import Integral
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mlgraph.core.elements import DTYPES, Shape, describe, is_complex, item_size, real_of
from mlgraph.core.signature import ANY_COUNT
from mlgraph.core.sizes import Size

DEVICES = ("cpu", "gpu")
T = TypeVar("T")


class Short(Data[T], Generic[T]):
    """An attribute whose long form is its short form in angle brackets."""

    def __post_init__(self) -> None:
        """None has a rule of its own, and xDSL takes longer to find that out than to make one."""

    @classmethod
    @abstractmethod
    def parse_short(cls, parser: AttrParser) -> T: ...

    @abstractmethod
    def short(self) -> str: ...

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return cls.parse_short(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.short()}>")


class Layout(NamedTuple):
    dtype: str
    shape: Shape
    device: str | None
    size: int


class Shaped(Short[Layout], TypeAttribute):
    @classmethod
    def of(cls, dtype: str, shape: Sequence[int] = (), device: str | None = None) -> Self:
        kind: Any = cls
        return cast(Self, _interned(kind, dtype, tuple(shape), device))

    @property
    def dtype(self) -> str:
        return self.data.dtype

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def device(self) -> str | None:
        return self.data.device

    @property
    def placement(self) -> str:
        """The device, for the passes that come after placement."""
        assert self.data.device is not None
        return self.data.device

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def bytes(self) -> int:
        return self.data.size * item_size(self.data.dtype)

    def shaped(self, shape: Shape) -> Self:
        return self.of(self.dtype, shape, self.device)

    def typed(self, dtype: str) -> Self:
        return self.of(dtype, self.shape, self.device)

    def on(self, device: str | None) -> Self:
        return self.of(self.dtype, self.shape, device)

    def in_pairs(self) -> Self:
        """A complex type as floats, with a last axis of 2. Any other as it is."""
        return self.of(real_of(self.dtype), (*self.shape, 2), self.device) if is_complex(self.dtype) else self

    def describe(self) -> str:
        return describe(self.dtype, self.shape)

    def short(self) -> str:
        sizes = ", ".join("?" if size == ANY_COUNT else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]" + (f" on {self.device}" if self.device else "")

    @classmethod
    def parse_short(cls, parser: AttrParser) -> Layout:
        return _parse_layout(parser, ScalarType.parse_short(parser))


@irdl_attr_definition
class TensorType(Shaped):
    """An immutable array with a static shape: `f32[4, 3]`. Placement adds its device: `f32[4] on gpu`."""

    name = "mlg_tensor.tensor"


@irdl_attr_definition
class BufferType(Shaped):
    """Flat, mutable memory: `buffer<f32[12] on cpu>`. Without a device it is private to a kernel."""

    name = "mlg_buffer.buffer"

    @staticmethod
    def holding(tensor: Shaped) -> BufferType:
        return BufferType.of(tensor.dtype, (tensor.size,), tensor.device)


@irdl_attr_definition
class ScalarType(Short[str], TypeAttribute):
    """One element, inside a kernel: `f32`."""

    name = "mlg_kernel.scalar"

    @property
    def dtype(self) -> str:
        return self.data

    def short(self) -> str:
        return self.data

    @classmethod
    def parse_short(cls, parser: AttrParser) -> str:
        dtype = parser.parse_identifier()
        if dtype not in DTYPES:
            parser.raise_error(f"unknown element type '{dtype}'")
        return dtype


@irdl_attr_definition
class IndexType(Short[int], TypeAttribute):
    """An integer known to lie in `range(size)`: `index<1000>`. The bound lets index arithmetic simplify."""

    name = "mlg_kernel.index"

    @property
    def size(self) -> int:
        return self.data

    def short(self) -> str:
        return str(self.data)

    @classmethod
    def parse_short(cls, parser: AttrParser) -> int:
        return parser.parse_integer()


Value = SSAValue[TensorType]
Buffer = SSAValue[BufferType]
Scalar = SSAValue[ScalarType]
IndexValue = SSAValue[IndexType]
AnyValue = SSAValue[Any]  # of an op whose dialect is not known, or which mixes the kinds


def short_type(type_: Attribute) -> str:
    if isinstance(type_, BufferType | IndexType):
        return f"{type_.name.partition('.')[2]}<{type_.short()}>"
    return type_.short() if isinstance(type_, Short) else str(type_)


def parse_short_type(parser: AttrParser) -> Attribute:
    if parser.parse_optional_keyword("buffer"):
        return BufferType(BufferType.parse_parameter(parser))
    if parser.parse_optional_keyword("index"):
        return IndexType(IndexType.parse_parameter(parser))
    dtype = next((each for each in DTYPES if parser.parse_optional_keyword(each)), None)
    if dtype is None:
        return parser.parse_type()
    if parser.lexer.input.content[parser.pos : parser.pos + 1] == "[":
        return TensorType(_parse_layout(parser, dtype))
    return ScalarType(dtype)


def _parse_layout(parser: AttrParser, dtype: str) -> Layout:
    def size() -> int:
        unknown = parser.parse_optional_punctuation("?")
        return ANY_COUNT if unknown else parser.parse_integer(allow_negative=False)

    shape = tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, size))
    device = parser.parse_identifier() if parser.parse_optional_keyword("on") else None
    if device not in (None, *DEVICES):
        parser.raise_error(f"unknown device '{device}'")
    return Layout(dtype, shape, device, prod(shape))


@lru_cache(maxsize=1 << 14)
def _interned(kind: type[Shaped], dtype: str, shape: Shape, device: str | None) -> Any:
    if dtype not in DTYPES:
        raise VerifyException(f"the element types are {', '.join(DTYPES)}, not {dtype!r}")
    if not all(isinstance(size, Integral | Size) for size in shape):
        raise VerifyException(f"a shape is a list of integers, not {list(shape)}")
    if device not in (None, *DEVICES):
        raise VerifyException(f"the devices are {' and '.join(DEVICES)}, not {device!r}")
    shape = tuple(size if isinstance(size, Size) else int(size) for size in shape)
    return kind(Layout(dtype, shape, device, prod(shape)))
