"""The compiler proper. A warm start never imports this module, nor through it xDSL and Lark."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from mlgraph.api.listing import TARGETS, has_kernels_in, source_text
from mlgraph.dialects import load_dialects
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.module import STAGES, Options, all_ops, print_module, stage_of
from mlgraph.dialects.tensor import CustomOp
from mlgraph.dialects.verify import verify_module
from mlgraph.errors import CompileError, InputError, Place
from mlgraph.exec.host import processor
from mlgraph.plan import Plan, Remark
from mlgraph.transforms.base import Compilation
from mlgraph.transforms.bufferize.outline import outline_custom
from mlgraph.transforms.emit.c import c_source
from mlgraph.transforms.emit.plan import plan_of
from mlgraph.transforms.pipeline import FOR_REFERENCE, PASSES, advance, check_disabled, run_passes

__all__ = ["PASSES", "check", "parsed", "resumed", "to_interpretable", "to_plan", "to_text"]


class Interpretable(NamedTuple):
    module: ModuleOp
    kernel_sources: Mapping[CustomOp, str]
    remarks: tuple[Remark, ...]


def to_plan(module: ModuleOp, options: Options, verify: bool = False) -> Plan:
    context = Compilation()
    options.record_in(module)
    advance(module, STAGES[-1], context, verify)
    return plan_of(module)._replace(
        remarks=tuple(dict.fromkeys(context.remarks)), pass_seconds=tuple(context.pass_seconds)
    )


def to_text(module: ModuleOp, options: Options, stage: str) -> str:
    options.record_in(module)
    advance(module, stage, Compilation())
    return print_module(module)


def to_interpretable(module: ModuleOp, options: Options) -> Interpretable:
    context = Compilation()
    options._replace(target="cpu").record_in(module)
    run_passes(module, FOR_REFERENCE, context)
    sources = {}
    for op in all_ops(module):
        if isinstance(op, CustomOp):
            kernel, _ = outline_custom(op, ())
            kernel.properties["symbol"] = Text("kernel")
            prelude, (function,) = c_source([kernel])
            sources[op] = prelude + function
    return Interpretable(module, sources, tuple(dict.fromkeys(context.remarks)))


def check(module: ModuleOp, options: Options) -> list[Remark]:
    """Find the mistakes that the frontend cannot: those in gradients and pins."""
    context = Compilation()
    options.record_in(module)
    run_passes(module, FOR_REFERENCE, context)
    return context.remarks


def parsed(text: str, name: str) -> ModuleOp:
    """The verified module that some text of any stage spells."""
    if not text.strip():
        raise InputError(f"{name} is empty")
    parser = Parser(load_dialects(Compilation()), text, name)
    try:
        module = parser.parse_module()
    except (ParseError, DiagnosticException, ValueError) as error:
        span = getattr(error, "span", None)
        before = text[: span.start if span else parser.pos]
        place = Place(name, before.count("\n") + 1, len(before) - before.rfind("\n"))
        raise CompileError(getattr(error, "msg", None) or str(error), place).quoting({name: text}) from None
    verify_module(module)
    return module


def resumed(
    module: ModuleOp, passes: Sequence[str], language: str | None, disabled: Sequence[str], generic: bool
) -> str:
    """The module after the named passes, or with a language, its source after those that then remain."""
    check_disabled(disabled)
    options = Options.of(module)
    if language and "mlg.target" not in module.attributes:
        _, vector_bytes, registers = processor()
        options = options._replace(
            target=TARGETS[language], vector_bytes=vector_bytes, vector_registers=registers
        )
    if language or disabled:
        options = options._replace(disabled=tuple(sorted({*options.disabled, *disabled})))
        options.record_in(module)
    run_passes(module, [PASSES[name]() for name in passes], Compilation(), verify=True)
    if language is None:
        return print_module(module, generic)
    verify = bool(os.environ.get("MLGRAPH_VERIFY"))
    if options.target == TARGETS[language]:
        return source_text(to_plan(module, options, verify), language)
    if has_kernels_in(plan := to_plan(module.clone(), options, verify), language):
        return source_text(plan, language)
    if STAGES.index(stage_of(module)) >= STAGES.index("placed"):
        raise InputError(
            f"this IR is already placed on the {options.target.upper()}, so it has no {language.upper()}",
            hint=f"start from an earlier stage, or make it with --device {TARGETS[language]}",
        )
    return source_text(to_plan(module, options._replace(target=TARGETS[language]), verify), language)
