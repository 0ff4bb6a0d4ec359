"""Properties of ops, held as plain Python data because the builtin attributes are slow to make and read."""

from __future__ import annotations

from io import StringIO

import numpy as np
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from mlgraph.core.elements import (
    NUMPY_TYPES,
    Array,
    as_pairs,
    is_complex,
    is_float,
    is_half,
    is_inexact,
    rounded_to,
)
from mlgraph.dialects.types import ScalarType, Short


def quoted(text: str) -> str:
    stream = StringIO()
    Printer(stream).print_bytes_literal(text.encode(errors="surrogateescape"))
    return stream.getvalue()


def parse_text(parser: AttrParser) -> str:
    """A string literal in any script. xDSL lexes one with escaped bytes as bytes."""
    text = parser.parse_optional_str_literal()
    return parser.parse_bytes_literal().decode(errors="surrogateescape") if text is None else text


@irdl_attr_definition
class Text(Short[str]):
    """A string."""

    name = "mlg_tensor.text"

    def short(self) -> str:
        return quoted(self.data)

    @classmethod
    def parse_short(cls, parser: AttrParser) -> str:
        return parse_text(parser)


@irdl_attr_definition
class Texts(Short[tuple[str, ...]]):
    """A list of strings."""

    name = "mlg_tensor.texts"

    def short(self) -> str:
        return f"[{', '.join(map(quoted, self.data))}]"

    @classmethod
    def parse_short(cls, parser: AttrParser) -> tuple[str, ...]:
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: parse_text(parser)))


@irdl_attr_definition
class Int(Short[int]):
    """An integer."""

    name = "mlg_tensor.int"

    def short(self) -> str:
        return str(self.data)

    @classmethod
    def parse_short(cls, parser: AttrParser) -> int:
        return parser.parse_integer()


@irdl_attr_definition
class Ints(Short[tuple[int, ...]]):
    """A list of integers."""

    name = "mlg_tensor.ints"

    def short(self) -> str:
        return str(list(self.data))

    @classmethod
    def parse_short(cls, parser: AttrParser) -> tuple[int, ...]:
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer))


@irdl_attr_definition
class Elements(Short[tuple[str, bytes]]):
    """Numbers of one type, kept as bytes so that NaN and -0.0 compare and print exactly: `f32 "1.5 nan"`."""

    name = "mlg_tensor.elements"

    @staticmethod
    def of(values: object, dtype: str) -> Elements:
        with np.errstate(over="ignore", invalid="ignore"):
            values = rounded_to(np.asarray(values, float), dtype) if is_half(dtype) else values
            array = np.asarray(values, NUMPY_TYPES[dtype])
        if is_inexact(dtype) and (array != array).any():
            array = as_pairs(np.asarray(array, order="C"))
            array = np.where(array != array, array.dtype.type(np.nan), array)  # text keeps no payload
        return Elements((dtype, array.tobytes()))

    @property
    def dtype(self) -> str:
        return self.data[0]

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data[1], NUMPY_TYPES[self.dtype])

    def short(self) -> str:
        array = self.array.astype(np.uint8) if self.dtype == "bool" else self.array
        return f'{self.dtype} "{" ".join(map(str, array))}"'

    @classmethod
    def parse_short(cls, parser: AttrParser) -> tuple[str, bytes]:
        dtype = ScalarType.parse_short(parser)
        words = parser.parse_str_literal().split()
        try:
            number = complex if is_complex(dtype) else float if is_float(dtype) else int
            return cls.of(list(map(number, words)), dtype).data
        except (ValueError, OverflowError):
            parser.raise_error(f"expected numbers of type {dtype}")
