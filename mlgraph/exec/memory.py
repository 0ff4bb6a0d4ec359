"""Host memory for plans, and what to say when there is too little."""

from __future__ import annotations

import contextlib
import mmap
import sys
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array, Shape, item_size
from mlgraph.core.errors import DeviceError
from mlgraph.core.messages import readable_bytes
from mlgraph.core.plan import ALIGNMENT, Plan, Save

HUGE_PAGES_FROM = 4 << 20  # bytes
MAPPED_FROM = 32 << 20  # bytes. `malloc` maps so many anew each time, and reuses fewer
_HUGE_PAGE = 2 << 20
# Linux refuses a mapping that is larger than the memory, unless this says that it may stay mostly unused.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def aligned_empty(dtype: str, shape: Shape) -> Array:
    size, alignment = prod(shape) * item_size(dtype), ALIGNMENT["gpu"]
    try:
        raw = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(f"there is not enough memory for {readable_bytes(size)} more") from None
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(NUMPY_TYPES[dtype]).reshape(shape)


def untouched(size: int, fills_from_start: bool = False) -> Array:
    """Addresses alone, which read as zeros. The system finds memory for each page when it is first written.

    Huge pages would make much of a little that is written here and there, but suit a long run from the start.
    """
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError):
        raise DeviceError(f"there is not enough memory for {readable_bytes(size)} more") from None
    with contextlib.suppress(AttributeError, OSError):  # where there are no huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        if fills_from_start and size > _HUGE_PAGE:
            pages.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)
    return np.frombuffer(pages, np.uint8)


def room_for_vector(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Zeros, of which only a first part may ever be written."""
    return untouched(prod(shape) * dtype.itemsize, fills_from_start=True).view(dtype).reshape(shape)


def aligned_copy(array: Array, dtype: str) -> Array:
    copy = aligned_empty(dtype, array.shape)
    copy[...] = array
    return copy


class Slab:
    """One allocation for many arrays, which are handed out in turn. Only the pages that are used take memory.

    NumPy asks for huge pages only from 4 MiB on. A network's matrices are often smaller, and then
    reading them all takes 5 to 8% longer.
    """

    def __init__(self, types: Iterable[tuple[str, Shape]]) -> None:
        self._size = sum(room for each in types if (room := _room_for(*each)) < HUGE_PAGES_FROM)
        self._bytes: Array | None = None

    def empty(self, dtype: str, shape: Shape) -> Array:
        room = _room_for(dtype, shape)
        if self._bytes is None and self._size >= HUGE_PAGES_FROM > room:
            self._bytes = aligned_empty("u8", (self._size,))
        if self._bytes is None or room >= HUGE_PAGES_FROM or room > self._bytes.size:
            return aligned_empty(dtype, shape)
        taken, self._bytes = self._bytes[: prod(shape) * item_size(dtype)], self._bytes[room:]
        return taken.view(NUMPY_TYPES[dtype]).reshape(shape)


def _room_for(dtype: str, shape: Shape) -> int:
    return -(-prod(shape) * item_size(dtype) // ALIGNMENT["gpu"]) * ALIGNMENT["gpu"]


def bytes_needed(plan: Plan, device: str) -> int:
    own = [each.type for each in plan.bindings if each.device == device and each.role != "argument"]
    copied = [x.state for x in plan.functions[-1].steps if isinstance(x, Save) and not x.record]
    sizes = [prod(shape) * item_size(dtype) for dtype, shape in own]
    return plan.arena_bytes[device] + sum(sizes) + sum(each.size for each in copied if each.device == device)


def out_of_memory(plan: Plan, device: str, available: int) -> DeviceError:
    """Names the largest buffers and the lines that make them."""
    buffers = [
        (each.buffer.size, f"a temporary at {each.origins[0].place}" if each.origins else "a temporary")
        for function in plan.functions
        for each in function.temporaries
        if each.buffer.device == device
    ]
    buffers += [
        (
            prod(each.type.shape) * item_size(each.type.dtype),
            f"{each.role} {each.name}, {each.type}{_made_at(plan, number)}",
        )
        for number, each in enumerate(plan.bindings)
        if each.device == device and each.role != "argument"
    ]
    return too_large(buffers, bytes_needed(plan, device), available, device)


def too_large(
    buffers: Sequence[tuple[int, str]], needed: int, available: int, device: str = "cpu"
) -> DeviceError:
    largest = "".join(
        f"\n    {readable_bytes(size):>10}  {what}" for size, what in sorted(buffers, reverse=True)[:5]
    )
    return DeviceError(
        f"this needs {readable_bytes(needed)} of {device.upper()} memory, "
        f"but there is {readable_bytes(available)}. The largest buffers are:{largest}",
        hint="use a smaller batch, or loop over parts of the data",
    )


def _made_at(plan: Plan, parameter: int) -> str:
    for step in plan.functions[-1].steps:
        buffers = getattr(step, "buffers", ())
        if step.origins and any(each[:2] == ("parameter", parameter) for each in buffers):
            return f", at {step.origins[-1].place}"
    return ""
