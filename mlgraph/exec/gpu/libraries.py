"""The functions that library calls may name. A new library is a file like cublas.py, and a line here."""

from __future__ import annotations

from collections.abc import Sequence
from types import MappingProxyType

from mlgraph.core.errors import DeviceError
from mlgraph.core.plan import LibraryCall
from mlgraph.exec.gpu import collectives, cublas, cufft, cusolver
from mlgraph.exec.gpu.interface import Span
from mlgraph.exec.gpu.library_function import Arguments, Function, Functions

FUNCTIONS: Functions = MappingProxyType(
    {
        **cublas.FUNCTIONS,
        **cusolver.FUNCTIONS,
        **cufft.FUNCTIONS,
        **collectives.FUNCTIONS,
    }
)


def function_of(call: LibraryCall, buffers: Sequence[Span]) -> Function:
    """The row for a call that fits it. A library would take any addresses, and corrupt memory."""
    name = f"{call.library}.{call.function}"
    if (function := FUNCTIONS.get((call.library, call.function))) is None:
        known = ", ".join(map(".".join, FUNCTIONS))
        raise DeviceError(f"the GPU has no library function {name}", hint=f"it has {known}")
    if fault := _misfit(function, call.arguments, buffers):
        raise DeviceError(f"{name} cannot be called: {fault}")
    return function


def _misfit(function: Function, arguments: Arguments, buffers: Sequence[Span]) -> str | None:
    alignment = function.workspace_alignment
    if missing := [each for each in function.arguments if each not in arguments]:
        return f"it was not given {', '.join(missing)}"
    is_in_place = function.works_in_place and len(buffers) == 1
    if len(buffers) != function.operands + bool(alignment) and not is_in_place:
        workspace = " and a workspace" if alignment else ""
        return f"it takes {function.operands} buffers{workspace}, but was given {len(buffers)} in all"
    if alignment:
        *operands, (start, size, _) = buffers
        if start % alignment:
            return f"its workspace is not aligned to {alignment} bytes"
        if any(max(start, x.address) < min(start + size, x.address + x.size) for x in operands):
            return "its workspace overlaps one of its operands"
    return None
