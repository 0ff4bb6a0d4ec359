"""Reads other libraries' tensors, without importing those libraries."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import numpy as np

from mlgraph.core.elements import Array
from mlgraph.exec.dlpack import from_dlpack

EXPORT_ERRORS = (ValueError, TypeError, BufferError, RuntimeError)  # libraries differ in which they raise

_HOST_DEVICES = (1, 3, 11)  # DLPack's codes for ordinary memory, and for memory pinned by CUDA and by ROCm
_NARROW_FLOAT = re.compile("float[468]_")


def exportable(tensor: Any) -> Any:
    """The tensor without what DLPack cannot tell NumPy or CuPy."""
    is_narrow = _NARROW_FLOAT.search(str(getattr(tensor, "dtype", "")))
    if hasattr(tensor, "_is_zerotensor") and tensor._is_zerotensor():
        tensor = tensor.clone()  # a gradient that PyTorch knows to be zero has no memory to export
    if hasattr(tensor, "resolve_neg"):  # PyTorch negates and conjugates lazily, but exports memory as it is
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return tensor.float() if is_narrow else tensor
    return tensor.astype("float32") if is_narrow else tensor


def as_numpy(tensor: Any) -> Array:
    """A tensor that has `__dlpack__`, shared if it is in the host's memory and copied there otherwise."""
    tensor = exportable(tensor)
    try:
        if tensor.__dlpack_device__()[0] in _HOST_DEVICES:
            return from_dlpack(tensor)
        return from_dlpack(tensor, device="cpu")  # NumPy 2.0 lacks the keyword
    except EXPORT_ERRORS:
        if not hasattr(tensor, "__array__"):
            raise
    # The owner gathers what DLPack cannot describe, such as a sharded array. PyTorch must be asked to copy.
    if hasattr(tensor, "cpu"):
        tensor = tensor.cpu()
        with suppress(*EXPORT_ERRORS):
            return from_dlpack(tensor)  # its `__array__` refuses bfloat16
    return np.asarray(tensor)
