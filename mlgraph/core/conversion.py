"""Which of a user's arrays can be taken as which element types."""

from __future__ import annotations

import numpy as np

from mlgraph.core.elements import (
    ELEMENTS,
    NUMPY_TYPES,
    Array,
    dtype_of,
    holds,
    is_complex,
    is_inexact,
    widened,
)
from mlgraph.core.errors import InputError


def as_supported(array: Array, what: str, exact: bool = False) -> Array:
    """The array in the type that it is read as, or if `exact`, in the narrowest of ours that holds it."""
    own = dtype_of(array.dtype)
    if own is None:
        raise InputError(f"{what} has element type {array.dtype}, which mlgraph does not support")
    dtype = own if exact else ELEMENTS[own].read_as
    may_wrap = not np.can_cast(array.dtype, NUMPY_TYPES[dtype])
    if may_wrap and not holds(dtype, most := int(array.max(initial=0))):
        hint = f"to keep it as it is, declare its type as {own}, or give load dtype={own}"
        raise InputError(f"{what} holds {most}, which does not fit in {dtype}", hint=hint)
    return array.astype(NUMPY_TYPES[dtype], copy=False)


def require_real(array: Array, dtype: str, what: str) -> None:
    """Unless it is to become complex."""
    if array.dtype.kind == "c" and not is_complex(dtype):
        raise InputError(
            f"{what} is complex, which does not fit in {dtype}", hint="take its real part, or use c64 or c128"
        )


def require_convertible(array: Array, dtype: str, what: str) -> None:
    """A float type may round the values. Any other must hold them as they are."""
    require_real(array, dtype, what)
    if is_inexact(dtype) or not array.size:
        return
    array = widened(array)
    suspects = [array.min().item(), array.max().item()]
    if array.dtype.kind == "f":
        suspects += array[array != np.trunc(array)][:1].tolist()
    for number in suspects:
        if not holds(dtype, number) or number != int(number):
            raise InputError(f"{what} holds {number}, which does not fit in {dtype}")
