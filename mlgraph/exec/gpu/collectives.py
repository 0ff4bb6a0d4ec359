"""The collectives, as rows of the table of libraries. Their handle is the GPU's communicator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, ALL_SUM, KINDS, LIBRARY, SUM_SCATTER
from mlgraph.core.elements import item_size
from mlgraph.core.errors import DeviceError
from mlgraph.exec.gpu.interface import Communicator, Gpu, Span
from mlgraph.exec.gpu.library_function import Arguments, Function, Functions

_INTEGERS = "i32", "i64", "u32", "u64"
_NUMBERS = *_INTEGERS, "f32", "f64"
_REDUCED_TYPES = {ALL_SUM: _NUMBERS, SUM_SCATTER: _NUMBERS, ALL_MAX: _INTEGERS}


def _communicator(gpu: Gpu) -> Communicator:
    if gpu.communicator is None:
        raise DeviceError("a collective cannot be called before the GPU has joined the other ranks")
    return gpu.communicator


def _prepare(
    kind: str, communicator: Communicator, arguments: Arguments, buffers: Sequence[Span]
) -> Callable[[int], None]:
    source, target, count = buffers[0], buffers[-1], arguments["count"]
    if kind != ALL_GATHER and source.dtype not in _REDUCED_TYPES[kind]:
        raise DeviceError(f"{LIBRARY}.{kind} cannot be called on {source.dtype}")
    for buffer, holds_all in ((source, kind == SUM_SCATTER), (target, kind == ALL_GATHER)):
        needed = count * item_size(source.dtype) * (arguments["ranks"] if holds_all else 1)
        if buffer.size < needed:
            raise DeviceError(f"{LIBRARY}.{kind} needs {needed} bytes in a buffer of {buffer.size}")
    return communicator.prepare(kind, count, source, target)


FUNCTIONS: Functions = {
    (LIBRARY, kind): Function(
        arguments=("count", "ranks"),
        operands=2,
        workspace_alignment=None,
        open=_communicator,
        prepare=partial(_prepare, kind),
        emulate=None,
        works_in_place=kind in (ALL_SUM, ALL_MAX),
    )
    for kind in KINDS
}
