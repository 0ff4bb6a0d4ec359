"""Makes kernels that need no lowering: from C or CUDA text, or as a call of a library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.dialects.attributes import Int, Ints, Text, Texts
from mlgraph.dialects.base import add_argument, arguments_of
from mlgraph.dialects.kernel import LibraryCallOp, ScheduledOp, VerbatimOp
from mlgraph.dialects.types import BufferType, IndexType, TensorType, Value


class Source(NamedTuple):
    """The body of a kernel."""

    text: str
    names: Sequence[str]  # that it has for each operand and each result
    definitions: Sequence[str] = ()  # declarations that it needs first
    file: str = "schedule"  # and the line in it, for the C compiler's errors
    line: int = 1
    preamble: Sequence[str] = ()  # functions and macros at file scope, which kernels share


class Tasks(NamedTuple):
    """A CPU runs the body this many times, in parallel. It finds its number in `mlg_task`."""

    total: int


class Grid(NamedTuple):
    """A GPU runs the body once for each thread of each block."""

    blocks: tuple[int, ...]
    threads: tuple[int, ...]

    @staticmethod
    def of(blocks: int, threads: int) -> Grid:
        return Grid((blocks, 1, 1), (threads, 1, 1))


def kernel_from_text(
    name: str, schedule: str, operands: Sequence[Value], results: Sequence[TensorType], source: Source,
    launch: Tasks | Grid, operations: int = 0,
) -> ScheduledOp:  # fmt: skip
    """`name` and `schedule` are what `explain` shows."""
    types = [*(each.type for each in operands), *results]
    block = Block(arg_types=map(BufferType.holding, types))
    body = Texts((source.file, str(source.line), source.text))
    names, definitions = Texts(tuple(source.names)), Texts(tuple(source.definitions))
    preamble = Texts(tuple(source.preamble)) if source.preamble else None
    block.add_op(VerbatimOp(arguments_of(block), names, definitions, body, preamble))
    if isinstance(launch, Tasks):
        add_argument(block, IndexType(launch.total), len(types))
    return ScheduledOp(
        operands,
        results,
        block,
        symbol=Text(name),
        schedule=Text(schedule),
        traffic=Int(sum(each.bytes for each in types)),
        operations=Int(operations),
        grid=Ints(launch.blocks) if isinstance(launch, Grid) else None,
        threads=Ints(launch.threads) if isinstance(launch, Grid) else None,
    )


def library_call(
    library: str, function: str, operands: Sequence[Value], results: Sequence[TensorType],
    arguments: Mapping[str, int], *, operations: int, workspace_bytes: int = 0,
) -> ScheduledOp:  # fmt: skip
    """The workspace, if any, is one more result. Nothing reads it, so it holds the arena for one step."""
    types = [*(each.type for each in operands), *results]
    workspace = [TensorType.of("u8", (workspace_bytes,), results[0].device)] if workspace_bytes else []
    block = Block(arg_types=map(BufferType.holding, [*types, *workspace]))
    numbers = {name: int(number) for name, number in arguments.items()}
    block.add_op(LibraryCallOp(arguments_of(block), library, function, numbers))
    return ScheduledOp(
        operands,
        [*results, *workspace],
        block,
        symbol=Text(function),
        schedule=Text(library),
        traffic=Int(sum(each.bytes for each in types)),
        operations=Int(operations),
    )
