"""ONNX's integers of under 8 bits and floats of under 16, in which quantised models keep their weights.

The language has no such types, so each is held in one that has all its values. ONNX does no arithmetic in
them. They are only moved, widened, and made from wider numbers, which are rounded to their values.
"""

from __future__ import annotations

import re
from types import MappingProxyType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx

from mlgraph.core.elements import NUMPY_TYPES, Array

# Those whose rules keep the meaning of a narrow input or output.
NARROW_OPERATORS = frozenset(
    ("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Constant", "ConstantOfShape", "Identity",
     "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze", "Shape", "Size")
)  # fmt: skip


class Narrow(NamedTuple):
    name: str
    code: int

    @property
    def numpy(self) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self.code)

    @property
    def held_in(self) -> str:
        return "bf16" if self.name.startswith("float") else "u8" if self.name.startswith("u") else "i8"

    def nearest(self, text: str, saturates: bool) -> str:
        """For a float type: an expression in `f32` or `f64`, rounded to this type's values."""
        info = ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]
        zero, infinity = np.array([-0.0, np.inf]).astype(self.numpy).astype(float).tolist()
        limits = float(info.smallest_normal), float(info.max), float(info.max) if saturates else infinity
        text = f"narrow_float({text}, {info.nmant}, {', '.join(map(str, limits))})"
        return f"cast({text if np.signbit(zero) else f'unsigned_zeros({text})'}, {self.held_in})"

    def clipped(self, text: str) -> str:
        """For an integer type: whole numbers, brought into its range."""
        info = ml_dtypes.iinfo(self.numpy)  # type: ignore[no-untyped-call]
        return f"cast(clip({text}, {info.min}, {info.max}), {self.held_in})"


# float8e8m0 is left out: its least value is subnormal in `f32`, and so may be flushed to zero.
NARROW_TYPES = MappingProxyType(
    {
        code: Narrow(name.lower(), code)
        for name, code in onnx.TensorProto.DataType.items()
        if re.fullmatch(r"U?INT[24]|FLOAT[468]E[2-5]M\w+", name)
    }
)


def held(array: Array) -> Array:
    """An array of a narrow type in the type that holds it, and any other as it is."""
    narrow = next((each for each in NARROW_TYPES.values() if each.numpy == array.dtype), None)
    return array.astype(np.float32).astype(NUMPY_TYPES[narrow.held_in]) if narrow else array
