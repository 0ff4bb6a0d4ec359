"""What a module holds and records: its functions, its stage and its options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from io import StringIO
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.printer import Printer

from mlgraph.dialects.attributes import Int, Text, Texts
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.tensor import CallOp, CustomOp, FuncOp

STAGES = ("tensor", "optimized", "placed", "fused", "buffered", "lowered")
T = TypeVar("T", bound=Op)


class Options(NamedTuple):
    target: str = "cpu"  # where work goes unless it is pinned: "cpu" or "gpu"
    strict_placement: bool = False
    disabled: tuple[str, ...] = ()
    vector_bytes: int = 32  # of the CPU that will run the code
    vector_registers: int = 16

    @staticmethod
    def of(module: ModuleOp) -> Options:
        recorded = {name: module.attributes.get(f"mlg.{name}") for name in Options._fields}
        values: dict[str, Any] = {
            name: each.data for name, each in recorded.items() if isinstance(each, Int | Text | Texts)
        }
        return Options(**values)

    def record_in(self, module: ModuleOp) -> None:
        for name, value in self._asdict().items():
            kind: Any = Text if isinstance(value, str) else Texts if isinstance(value, tuple) else Int
            module.attributes[f"mlg.{name}"] = kind(int(value) if kind is Int else value)


def stage_of(module: ModuleOp) -> str:
    stage = module.attributes.get("mlg.stage")
    return stage.data if isinstance(stage, Text) else "tensor"


def record_stage(module: ModuleOp, stage: str) -> None:
    module.attributes["mlg.stage"] = Text(stage)


def members(module: ModuleOp, kind: type[T]) -> list[T]:
    return [op for op in module.ops if isinstance(op, kind)]


def functions_of(module: ModuleOp) -> dict[str, FuncOp]:
    """By name, each after those that it calls. The entry is the last."""
    return {function.symbol.data: function for function in members(module, FuncOp)}


def entry_of(module: ModuleOp) -> FuncOp:
    return members(module, FuncOp)[-1]


def functions_used_by(entry: FuncOp, functions: Mapping[str, FuncOp]) -> list[FuncOp]:
    """The entry and all that it needs, each after those that it calls."""
    ordered: dict[FuncOp, None] = {}
    gradients: list[FuncOp] = []  # apart, since a kernel's gradient may use the kernel

    def visit(function: FuncOp) -> None:
        if function not in ordered:
            for op in nested_ops(function.block):
                if isinstance(op, CallOp):
                    visit(functions[op.callee.data])
                elif isinstance(op, CustomOp) and op.backward:
                    gradients.append(functions[op.backward.data])
            ordered[function] = None

    visit(entry)
    while gradients:
        visit(gradients.pop())
    return [*(function for function in ordered if function is not entry), entry]


def keep_used_functions(module: ModuleOp, entry: FuncOp, functions: Mapping[str, FuncOp]) -> None:
    """Make the module's functions exactly those that the entry needs, in order."""
    for function in members(module, FuncOp):
        module.body.block.detach_op(function)
    module.body.block.add_ops(functions_used_by(entry, functions))


def all_ops(module: ModuleOp) -> Iterator[Op]:
    return nested_ops(module.body.block)


def print_module(module: ModuleOp, generic: bool = False) -> str:
    """The text of a module, with locations. The generic form is the one that MLIR's own tools read."""
    stream = StringIO()
    Printer(stream, print_generic_format=generic, print_debuginfo=generic).print_op(module)
    return stream.getvalue() + "\n"
