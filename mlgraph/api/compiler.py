"""The compiler proper. A warm start never imports this module, nor through it xDSL and Lark."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.plan import Plan, Remark
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.module import STAGES, Options, all_ops, print_module, stage_of, warnings_in
from mlgraph.dialects.sizes import RunTimeSizes
from mlgraph.dialects.tensor import CustomOp
from mlgraph.dialects.verify import verify_module
from mlgraph.transforms.base import Compilation
from mlgraph.transforms.emit.c import c_source
from mlgraph.transforms.emit.plan import plan_of
from mlgraph.transforms.memory.bufferize.outline import outline_scheduled
from mlgraph.transforms.pipeline import FOR_REFERENCE, Added, advance, run_passes


class Interpretable(NamedTuple):
    module: ModuleOp
    kernel_sources: Mapping[CustomOp, str]
    remarks: tuple[Remark, ...]


def to_plan(
    module: ModuleOp,
    options: Options,
    verify: str = "",
    added: Added | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> Plan:
    """`verify` is the value of MLGRAPH_VERIFY: "stages", or any other word for every pass."""
    context = _compilation(module)
    options.record_in(module)
    if by_stage := verify == "stages":
        verify_module(module)
    for number in range(STAGES.index(stage_of(module)) + 1, len(STAGES)):
        announce(f"stage {number} of {len(STAGES) - 1}, {STAGES[number]}")
        advance(module, STAGES[number], context, bool(verify) and not by_stage, added)
        if by_stage:
            verify_module(module)
    start = time.perf_counter()
    plan = plan_of(module)
    return plan._replace(
        remarks=tuple(dict.fromkeys([*context.remarks, *plan.remarks])),
        pass_seconds=(*context.pass_seconds, ("emit", time.perf_counter() - start)),
        bounds=tuple(RunTimeSizes.of(module).bounds),
    )


def to_text(module: ModuleOp, options: Options, stage: str, added: Added | None = None) -> str:
    options.record_in(module)
    advance(module, stage, Compilation(), added=added)
    return print_module(module)


def to_interpretable(module: ModuleOp, options: Options) -> Interpretable:
    context = _compilation(module)
    options.on("cpu").record_in(module)
    run_passes(module, FOR_REFERENCE, context)
    sources = {}
    for op in all_ops(module):
        if isinstance(op, CustomOp):
            kernel = outline_scheduled(op)
            name = f"{kernel.symbol.data}_0"  # as in a plan, so that errors can tell which kernel it is
            kernel.properties["symbol"] = Text(name)
            prelude, (function,) = c_source([kernel])
            entry = f"void kernel(void **b, i64 task) {{ {name}(b, task); }}\n"
            sources[op] = "\n".join((*prelude, function + entry))
    return Interpretable(module, sources, tuple(dict.fromkeys(context.remarks)))


def check(module: ModuleOp, options: Options) -> list[Remark]:
    """Find the mistakes that the frontend cannot: those in gradients and pins."""
    context = _compilation(module)
    options.record_in(module)
    run_passes(module, FOR_REFERENCE, context)
    return context.remarks


def _compilation(module: ModuleOp) -> Compilation:
    context = Compilation()
    context.remarks += warnings_in(module)
    return context
