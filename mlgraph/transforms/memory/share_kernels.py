"""Keeps one of each set of kernels that are alike but for their constants."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.dialects.attributes import Elements, Ints, Text
from mlgraph.dialects.base import Op, add_argument, erase, nested_ops, replace
from mlgraph.dialects.buffer import CheckOp, DataOp, FailureOp, LaunchOp, ProcedureOp
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import ApplyOp, FailOp, KernelOp, LiteralOp, LoadOp, ReportOp
from mlgraph.dialects.module import members
from mlgraph.dialects.types import AnyValue, Buffer, BufferType
from mlgraph.transforms.base import Pass, Run, insert_like, move_before


class ShareKernels(Pass):
    """Numbers the checks, and merges kernels that differ only in constants, which become operands."""

    name = "mlg-share-kernels"
    accepts = ("buffered",)
    switches: ClassVar[dict[str, str]] = {"share-kernels": "compile kernels that are alike only once"}

    def run(self, module: ModuleOp, run: Run) -> None:
        launches: dict[str, list[LaunchOp]] = defaultdict(list)
        for procedure in members(module, ProcedureOp):
            for op in nested_ops(procedure.block):
                if isinstance(op, LaunchOp):
                    launches[op.kernel.data].append(op)
        families: dict[object, list[KernelOp]] = defaultdict(list)
        checks = members(module, CheckOp)
        for kernel in members(module, KernelOp):
            _number_checks(kernel, launches[kernel.symbol.data], checks)
            families[_structure(kernel) if run.allows("share-kernels") else kernel].append(kernel)
        for number, family in enumerate(families.values()):
            sites = [launches[kernel.symbol.data] for kernel in family]
            _pass_differing_constants(family, sites)
            symbol = family[0].properties["symbol"] = Text(
                f"{family[0].symbol.data.rpartition('_')[0]}_{number}"
            )
            for launch in (launch for each in sites for launch in each):
                launch.properties["kernel"] = symbol
            for kernel in family[1:]:
                erase(kernel)
        for check in reversed(checks):
            move_before(check, next(op for op in module.ops if op is not check))


def add_buffer(kernel: KernelOp, type_: BufferType) -> Buffer:
    return add_argument(kernel.block, type_, len(kernel.buffers))


def pass_buffer(launch: LaunchOp, maker: Op) -> None:
    launch.operands = [*launch.inputs, *insert_like(maker, launch)]


def _number_checks(kernel: KernelOp, launches: Sequence[LaunchOp], checks: list[CheckOp]) -> None:
    if not (failures := [op for op in nested_ops(kernel.block) if isinstance(op, FailOp)]):
        return
    kernel.properties["written"] = Ints((*kernel.written.data, len(kernel.buffers)))
    record = add_buffer(kernel, BufferType.of("i64", (2,), kernel.device.data))
    for launch in launches:
        pass_buffer(launch, FailureOp(kernel.device.data))
    for op in failures:
        checks.append(CheckOp(op.message))
        checks[-1].location = op.location
        (number,) = insert_like(LiteralOp(Elements.of(len(checks), "i64")), op)
        insert_like(ReportOp(record, number, op.culprit), op)
        erase(op)


def _structure(kernel: KernelOp) -> object:
    numbers: dict[AnyValue, int] = {}

    def describe(block: Block) -> object:
        parts: list[object] = [tuple(each.type for each in block.args)]
        numbers.update((each, len(numbers)) for each in block.args)
        for op in block.ops:
            assert isinstance(op, Op)
            properties = (
                None
                if isinstance(op, LiteralOp) and not _is_divisor(op)
                else frozenset(op.properties.items())
            )
            inner = tuple(map(describe, op.blocks))
            parts.append(
                (type(op), tuple(numbers[each] for each in op.inputs), properties, op.result_types, inner)
            )
            numbers.update((each, len(numbers)) for each in op.results)
        return tuple(parts)

    return kernel.device, kernel.written, kernel.holds, kernel.grid, kernel.threads, describe(kernel.block)


def _is_divisor(op: LiteralOp) -> bool:
    """Integer division by a known number is many times quicker, so such a constant stays in its kernel."""
    users = [use.operation for use in op.value.uses]
    return any(isinstance(user, ApplyOp) and user.fn.data in ("floor_divide", "remainder") for user in users)


def _pass_differing_constants(family: Sequence[KernelOp], sites: Sequence[Sequence[LaunchOp]]) -> None:
    kernel = family[0]
    literals = [[op for op in nested_ops(each.block) if isinstance(op, LiteralOp)] for each in family]
    differing: dict[str, list[int]] = defaultdict(list)
    for position, alike in enumerate(zip(*literals)):
        if any(each.number != alike[0].number for each in alike):
            differing[alike[0].number.dtype].append(position)
    for dtype, positions in differing.items():
        for own, launches in zip(literals, sites):
            elements = Elements((dtype, b"".join(own[position].number.data[1] for position in positions)))
            for launch in launches:
                pass_buffer(launch, DataOp(elements, kernel.device.data))
        buffer = add_buffer(kernel, BufferType.of(dtype, (len(positions),), kernel.device.data))
        for offset, position in enumerate(positions):
            load = LoadOp(buffer, Index(offset))
            move_before(load, kernel.block.first_op)
            replace(literals[0][position], load.results)
