"""cuFFT, and its emulation. It is called directly, so that its work area can lie in the arena.

A call transforms `batch` contiguous signals, whose sizes are the first `rank` of `n0`, `n1` and `n2`.
It takes `share` of them at a time. No result is scaled.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array, Shape
from mlgraph.core.errors import DeviceError
from mlgraph.exec.gpu.interface import POISON, Action, Gpu, Span
from mlgraph.exec.gpu.library_function import Arguments, Function, Functions
from mlgraph.exec.gpu.toolkit import open_library

WORKSPACE_ALIGNMENT = 256
_ARGUMENTS = ("batch", "share", "rank", "n0", "n1", "n2")
_TYPES = {  # the end of each function's name, and its cufftType
    ("fft", "f32"): ("C2C", 0x29),
    ("fft", "f64"): ("Z2Z", 0x69),
    ("rfft", "f32"): ("R2C", 0x2A),
    ("rfft", "f64"): ("D2Z", 0x6A),
    ("irfft", "f32"): ("C2R", 0x2C),
    ("irfft", "f64"): ("Z2D", 0x6C),
}
_WAY_ROUND = "do without it: disable='use-cufft'"


class _Plan(NamedTuple):
    handle: c_int
    work_bytes: int


class Cufft:
    """Keeps its plans, which are slow to make and cannot be made in a capture."""

    def __init__(self, gpu: Gpu) -> None:
        self._plans: dict[tuple[int, Shape, int], _Plan] = {}
        self._copy = gpu.copy
        try:
            self._library = open_library("cufft")
        except DeviceError as error:
            raise DeviceError(error.message, hint=f"{error.hint}; or {_WAY_ROUND}") from None

    def transform(self, call: Arguments, buffers: Sequence[Span], kind: str) -> Callable[[int], None]:
        """A function that queues the transforms on a stream."""
        workspace, (name, type_) = buffers[2], _TYPES[kind, buffers[0].dtype]
        direction = [c_int(call["sign"])] if kind == "fft" else []
        steps = []
        for count, source, target in _shares(call, buffers):
            plan = self._plan(type_, _lengths(call), count)
            # The way back to reals overwrites its operand, so that is copied to the start of the workspace.
            copied = source.size if kind == "irfft" else 0
            work_at = -(-copied // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
            if work_at + plan.work_bytes > workspace.size:
                message = (
                    f"cuFFT needs {work_at + plan.work_bytes:,} bytes to work in, not {workspace.size:,}"
                )
                raise DeviceError(message, hint=_WAY_ROUND)
            steps.append((plan.handle, source.address, target.address, copied, workspace.address + work_at))

        def queue(stream: int) -> None:
            for plan, source, target, copied, work in steps:
                self._copy(workspace.address, source, copied)
                self._call("cufftSetStream", plan, c_void_p(stream))
                self._call("cufftSetWorkArea", plan, c_void_p(work))
                operands = c_void_p(workspace.address if copied else source), c_void_p(target)
                self._call(f"cufftExec{name}", plan, *operands, *direction)

        return queue

    def _plan(self, type_: int, lengths: Shape, batch: int) -> _Plan:
        if (key := (type_, lengths, batch)) not in self._plans:
            handle, work_bytes = c_int(), c_size_t()
            sizes = c_int(len(lengths)), (c_longlong * len(lengths))(*lengths)
            contiguous = c_void_p(), c_longlong(1), c_longlong(0)
            self._call("cufftCreate", ctypes.pointer(handle))
            try:
                self._call("cufftSetAutoAllocation", handle, c_int(0))
                ending = c_int(type_), c_longlong(batch), ctypes.pointer(work_bytes)
                self._call("cufftMakePlanMany64", handle, *sizes, *contiguous, *contiguous, *ending)
            except DeviceError:
                self._library.cufftDestroy(handle)
                raise
            self._plans[key] = _Plan(handle, work_bytes.value)
        return self._plans[key]

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DeviceError(f"cuFFT failed: {name} gave the status {status}", hint=_WAY_ROUND)

    def __del__(self) -> None:
        for plan in self._plans.values():
            self._library.cufftDestroy(plan.handle)


def _lengths(call: Arguments) -> Shape:
    return tuple(call[f"n{number}"] for number in range(call["rank"]))


def _shares(call: Arguments, buffers: Sequence[Span]) -> Iterator[tuple[int, Span, Span]]:
    """How many signals each has, and its part of the operand and of the result."""
    batch = call["batch"]
    for first in range(0, batch, call["share"]):
        count = min(call["share"], batch - first)
        x, y = (
            Span(at + size // batch * first, size // batch * count, dtype) for at, size, dtype in buffers[:2]
        )
        yield count, x, y


def emulated_transform(call: Arguments, buffers: Sequence[Span], kind: str) -> Action:
    lengths, workspace = _lengths(call), buffers[2]
    axes, half = range(1, len(lengths) + 1), (*lengths[:-1], lengths[-1] // 2 + 1)
    real = NUMPY_TYPES[buffers[0].dtype]
    pair = np.result_type(real, np.complex64)
    layouts = {
        "fft": ((lengths, pair), (lengths, pair)),
        "rfft": ((lengths, real), (half, pair)),
        "irfft": ((half, pair), (lengths, real)),
    }[kind]

    def view(span: Span, count: int, shape: Shape, dtype: np.dtype[np.generic]) -> Array:
        if span.address % pair.itemsize or span.size != count * prod(shape) * dtype.itemsize:
            raise DeviceError(
                f"cuFFT was given a buffer that is misaligned, or does not hold {count} of {shape}"
            )
        return np.ndarray(
            (count, *shape), dtype, memoryview((ctypes.c_char * span.size).from_address(span.address))
        )

    shares = [
        [view(span, count, *layout) for span, layout in zip(spans, layouts)]
        for count, *spans in _shares(call, buffers)
    ]

    def transformed(x: Array) -> Array:
        if kind == "rfft":
            return np.fft.rfftn(x, axes=axes)
        if kind == "irfft":
            return (
                np.fft.irfftn(x, lengths, axes, "forward")
                if _is_hermitian(x, lengths[-1])
                else np.array(np.nan)
            )
        return np.fft.fftn(x, axes=axes) if call["sign"] < 0 else np.fft.ifftn(x, axes=axes, norm="forward")

    def transform() -> None:
        """The workspace is overwritten, which shows anything else that is kept there."""
        ctypes.memset(workspace.address, POISON, workspace.size)
        with np.errstate(all="ignore"):
            for x, y in shares:
                y[...] = transformed(x)

    return transform


def _is_hermitian(x: Array, n: int) -> bool:
    """Whether a batch of half spectra could be those of real signals. If not, cuFFT's result is undefined."""
    planes, others = x[..., [0] if n % 2 else [0, -1]], tuple(range(1, x.ndim - 1))
    mirrored = np.roll(np.flip(planes, others), 1, others) if others else planes
    return np.array_equal(planes, mirrored.conj(), equal_nan=True)


FUNCTIONS: Functions = {
    ("cufft", kind): Function(
        arguments=(*_ARGUMENTS, "sign") if kind == "fft" else _ARGUMENTS,
        operands=2,
        workspace_alignment=WORKSPACE_ALIGNMENT,
        open=Cufft,
        prepare=partial(Cufft.transform, kind=kind),
        emulate=partial(emulated_transform, kind=kind),
    )
    for kind in ("fft", "rfft", "irfft")
}
