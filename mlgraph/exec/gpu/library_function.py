"""One function of a GPU library: a row of `FUNCTIONS`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mlgraph.exec.gpu.interface import Action, Gpu, Span

Arguments = Mapping[str, int]


class Function(NamedTuple):
    arguments: tuple[str, ...]
    operands: int  # how many buffers it takes, before any workspace
    workspace_alignment: int | None  # None if it takes no workspace
    open: Callable[[Gpu], Any]  # makes a handle, which all of the library's functions on that GPU share
    # From the handle and a call, a function that queues it on a stream. That may happen inside a capture.
    prepare: Callable[[Any, Arguments, Sequence[Span]], Callable[[int], None]]
    # On the host, refusing what the library would. None if `open` gives the emulator a handle of its own.
    emulate: Callable[[Arguments, Sequence[Span]], Action] | None
    is_capturable: bool = True  # or else the launches beside it do not become a graph
    works_in_place: bool = False  # so that one buffer may stand for all of its operands


Functions = Mapping[tuple[str, str], Function]  # by the names of the library and of the function
