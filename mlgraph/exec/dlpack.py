"""DLPack for bfloat16, which NumPy neither imports nor exports.

NumPy handles the memory as `uint16`. Only the type's code in the capsule is changed, on the way in or out.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array, Shape, dtype_of

_UINT16, _BFLOAT16 = b"\x01\x10", b"\x04\x10"  # the code and the bits of a DLDataType
_TYPE_OFFSETS = (b"dltensor", 20), (b"dltensor_versioned", 52)  # of that, in each kind of capsule

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_content_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Bfloat16Array(np.ndarray[Any, Any]):
    """A NumPy array that `torch.from_dlpack` and its kin can take. Arithmetic on it gives plain arrays."""

    def __dlpack__(self, **options: Any) -> Any:
        if dtype_of(self.dtype) != "bf16":  # as after `astype`
            return super().__dlpack__(**options)
        capsule = self.view(np.uint16, np.ndarray).__dlpack__(**options)
        _retyped(capsule, _UINT16, _BFLOAT16)
        return capsule

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def result_maker(dtype: str) -> Callable[[Shape, np.dtype[Any]], Array]:
    """Like `np.empty`, for the arrays that callers are given."""
    return Bfloat16Array if dtype == "bf16" else np.empty


def as_result(array: Array) -> Array:
    return array.view(Bfloat16Array) if dtype_of(array.dtype) == "bf16" else array


def from_dlpack(tensor: Any, **options: Any) -> Array:
    """As NumPy's."""
    bits = _AsBits(tensor)
    array = np.from_dlpack(bits, **options)
    return array.view(NUMPY_TYPES["bf16"]) if bits.was_bfloat16 else array


class _AsBits:
    def __init__(self, tensor: Any) -> None:
        self._tensor, self.was_bfloat16 = tensor, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        self.was_bfloat16 = _retyped(capsule, _BFLOAT16, _UINT16)
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


def _retyped(capsule: object, old: bytes, new: bytes) -> bool:
    for name, offset in _TYPE_OFFSETS:
        if _is_named(capsule, name):
            address = _content_of(capsule, name) + offset
            if ctypes.string_at(address, len(old)) == old:
                ctypes.memmove(address, new, len(new))
                return True
    return False
