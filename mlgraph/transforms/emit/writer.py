"""Spells the ops of a lowered kernel. C and CUDA differ only where a subclass says."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from xdsl.ir import Block

from mlgraph.core.elements import C_TYPES, integer_range, is_float, is_half, is_integer
from mlgraph.dialects.base import Op, nested_ops, ops_of
from mlgraph.dialects.elementwise import FUNCTIONS, REDUCTIONS
from mlgraph.dialects.index import spell
from mlgraph.dialects.kernel import (
    AddressOp,
    ApplyOp,
    ConvertOp,
    EvaluateOp,
    GuardOp,
    Indexed,
    InsideOp,
    KernelOp,
    LiteralOp,
    LoadOp,
    LocalOp,
    LoopOp,
    ReportOp,
    RoutineOp,
    StoreOp,
    VerbatimOp,
    WhileOp,
    WithinOp,
    YieldOp,
)
from mlgraph.dialects.types import AnyValue, BufferType, IndexType
from mlgraph.transforms.emit.formulas import Speller, copies_in
from mlgraph.transforms.emit.literals import literal


def prelude_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _has_halves(kernel: KernelOp) -> bool:
    values = (*kernel.buffers, *(result for op in nested_ops(kernel.block) for result in op.results))
    return any(is_half(getattr(each.type, "dtype", "")) for each in values)


class Writer:
    """Has a method `write_NAME` for each op `dialect.NAME`."""

    language: ClassVar[str]
    index_type = "i64"

    def __init__(self, kernel: KernelOp) -> None:
        self.kernel = kernel
        self.instances: dict[str, None] = {}  # text that must stand before it, such as a macro's call
        if _has_halves(kernel):
            self.instances[prelude_file("half.h")] = None
        self._in_f32: dict[AnyValue, str] = {}  # the name that a computed half had before it was narrowed
        self._speller = Speller(self.language, self.instances, copies_in(kernel))
        self.lines: list[str] = []
        self._depth = 0
        self._names: dict[AnyValue, str] = {
            buffer: f"mlg_{number}" for number, buffer in enumerate(kernel.buffers)
        }

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def braces(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def name(self, value: AnyValue) -> str:
        if value not in self._names:
            self._names[value] = f"{'i' if isinstance(value.type, IndexType) else 'v'}_{len(self._names)}"
        return self._names[value]

    def type_of(self, value: AnyValue) -> str:
        if isinstance(value.type, IndexType):
            return self.index_type
        if isinstance(value.type, BufferType):
            return f"{C_TYPES[value.type.dtype]} *"
        return "int" if value.type.dtype == "bool" else C_TYPES[value.type.dtype]

    def parameters(self, restrict: str) -> list[str]:
        return [
            f"{self._pointer_type(number)}{restrict * self.is_exclusive(number)} {self.name(each)}"
            for number, each in enumerate(self.kernel.buffers)
        ]

    def is_exclusive(self, buffer: int) -> bool:
        """A custom kernel may be given one buffer twice, so its pointers promise nothing."""
        return not self.kernel.custom_name

    def _pointer_type(self, buffer: int) -> str:
        return "const " * (buffer not in self.kernel.written.data) + self.type_of(self.kernel.buffers[buffer])

    def index(self, op: Indexed) -> str:
        return spell(op.at.data, lambda number: self.name(op.inputs[op.LEADING + number]), "/")

    def define(self, value: AnyValue, expression: str) -> None:
        self.line(f"{self.type_of(value)} {self.name(value)} = {expression};")

    def block(self, block: Block) -> None:
        for op in ops_of(block):
            getattr(self, f"write_{op.name.partition('.')[2]}")(op)

    def spelling(self, fn: str, dtype: str, *operands: str) -> str:
        return self._speller.spell(fn, dtype, *operands)

    def combined(self, kind: str, dtype: str, *operands: str) -> str:
        """Two elements, joined as a reduction would."""
        if not is_half(dtype):
            return self.spelling(REDUCTIONS[kind].function, dtype, *operands)
        wide = self.combined(kind, "f32", *(f"mlg_widen_{dtype}({each})" for each in operands))
        return f"mlg_narrow_{dtype}(mlg_round_{dtype}({wide}))"

    def _widened(self, x: AnyValue) -> tuple[str, str]:
        """A scalar as arithmetic takes it, and the type of that."""
        if not is_half(x.type.dtype):
            return self.name(x), x.type.dtype
        return self._in_f32.get(x) or f"mlg_widen_{x.type.dtype}({self.name(x)})", "f32"

    def _define_half(self, value: AnyValue, exact: str) -> None:
        """From an f32 that needs no rounding. The C compiler drops whichever of the two forms is unused."""
        name = self._in_f32[value] = f"{self.name(value)}_f32"
        self.line(f"f32 {name} = {exact};")
        self.define(value, f"mlg_narrow_{value.type.dtype}({name})")

    def write_literal(self, op: LiteralOp) -> None:
        if is_half(op.number.dtype):
            self._define_half(op.value, literal(float(op.number.array[0]), "f32"))
        else:
            self.define(op.value, literal(op.number.array[0], op.number.dtype))

    def write_apply(self, op: ApplyOp) -> None:
        fn, dtype, row = op.fn.data, op.value.type.dtype, FUNCTIONS[op.fn.data]
        if row.on_bits:
            self.define(op.value, self.spelling(fn, op.inputs[-1].type.dtype, *map(self.name, op.inputs)))
            return
        operands, dtypes = zip(*map(self._widened, op.inputs))
        result = self.spelling(fn, dtypes[-1], *operands)
        if is_half(dtype):
            self._define_half(op.value, result if row.is_exact else f"mlg_round_{dtype}({result})")
        else:
            self.define(op.value, result)

    def write_convert(self, op: ConvertOp) -> None:
        (x, source), target = self._widened(op.x), getattr(op.value.type, "dtype", "index")
        if op.x.type == op.value.type:
            self.define(op.value, self.name(op.x))
        elif is_half(target):
            single = f"mlg_round_to_odd({x})" if source == "f64" else f"(f32){x}"
            self._define_half(op.value, f"mlg_round_{target}({single})")
        elif target == "bool":
            self.define(op.value, f"{x} != 0")
        elif is_float(source) and is_integer(target):
            low, high = integer_range(target)
            above, below = literal(float(high + 1), source), literal(float(low), source)
            inside = f"({C_TYPES[target]})(({x} > {below}) & ({x} < {above}) ? {x} : 0)"
            most, least = literal(high, target), literal(low, target)
            self.define(op.value, f"{x} >= {above} ? {most} : {x} <= {below} ? {least} : {inside}")
        else:
            self.define(op.value, f"({self.type_of(op.value)}){x}")

    def write_evaluate(self, op: EvaluateOp) -> None:
        self.define(op.value, self.index(op))

    def write_within(self, op: WithinOp) -> None:
        self.define(op.value, f"({self.index(op)} >= 0) & ({self.index(op)} < {op.size.data})")

    def write_inside(self, op: InsideOp) -> None:
        self.define(op.value, f"{self.index(op)} < {self.name(op.size)} * {op.scale.data}")

    def write_load(self, op: LoadOp) -> None:
        self.define(
            op.value, f"{self.name(op.buffer)}[{self.index(op)}]" + " != 0" * (op.value.type.dtype == "bool")
        )

    def write_store(self, op: StoreOp) -> None:
        place, value = f"{self.name(op.buffer)}[{self.index(op)}]", self.name(op.inputs[0])
        if op.combine:
            value = self.combined(op.combine.data, op.buffer.type.dtype, place, value)
        self.line(f"{place} = {value};")

    def write_address(self, op: AddressOp) -> None:
        self.define(op.value, f"({self.type_of(op.value)}){self.name(op.inputs[0])} + ({self.index(op)})")

    def write_local(self, op: LocalOp) -> None:
        self.line(f"MLG_ALIGNED {C_TYPES[op.value.type.dtype]} {self.name(op.value)}[{op.value.type.size}];")

    def write_guard(self, op: GuardOp) -> None:
        for result in op.results:
            self.line(f"{self.type_of(result)} {self.name(result)};")
        with self.braces(f"if ({self.name(op.condition)})"):
            self.block(op.blocks[0])
        if op.blocks[1].first_op:
            with self.braces("else"):
                self.block(op.blocks[1])

    def write_yield(self, op: YieldOp) -> None:
        parent = op.parent_op()
        assert isinstance(parent, Op)
        for result, value in zip(parent.results, op.inputs):
            self.line(f"{self.name(result)} = {self.name(value)};")

    def write_for(self, op: LoopOp) -> None:
        for result, initial in zip(op.outputs, op.initial):
            self.define(result, self.name(initial))
        variable, size = self.name(op.variable), op.variable.type.size
        limits = [self.name(each) for each in op.limits]
        start, stop = limits if len(limits) == 2 else ("0", str(size))
        if len(limits) == 1:
            stop = f"{variable}_end"
            self.line(f"{self.index_type} {stop} = {limits[0]} < {size} ? {limits[0]} : {size};")
        if op.mode:
            self.line(f"MLG_{op.mode.data.upper()}")
        with self.braces(f"for ({self.index_type} {variable} = {start}; {variable} < {stop}; {variable}++)"):
            self._step(op)

    def write_while(self, op: WhileOp) -> None:
        for result, initial in zip(op.outputs, op.inputs):
            self.define(result, self.name(initial))
        with self.braces(f"while ({self.name(op.value)})"):
            self._step(op)

    def _step(self, loop: LoopOp | WhileOp) -> None:
        """Each result holds its carried value between steps. A step works on a copy, so values may swap."""
        for carried, result in zip(loop.carried, loop.outputs):
            self.define(carried, self.name(result))
        self.block(loop.block)

    def write_report(self, op: ReportOp) -> None:
        self.line(f"mlg_report({', '.join(map(self.name, op.inputs))});")

    def write_routine(self, op: RoutineOp) -> None:
        if op.instance:
            self.instances[op.instance.data] = None
        call = f"{op.symbol.data}({', '.join(map(self.name, op.inputs))})"
        if op.results:
            self.define(op.value, call)
        else:
            self.line(f"{call};")

    def write_verbatim(self, op: VerbatimOp) -> None:
        """`#line` makes the compiler report an error at its place in the `.mlg` file."""
        file, line, text = op.source.data
        self.instances |= dict.fromkeys(op.preamble.data if op.preamble else ())
        words = set(re.findall(r"\w+", text))
        directive = f"#line {line} {json.dumps(file, ensure_ascii=False)}"
        declarations = [
            each for each in op.definitions.data if re.findall(r"(\w+)(?: =|;)", each)[0] in words
        ]
        for number, (name, buffer) in enumerate(zip(op.names.data, op.inputs)):
            if name in words:
                declarations.append(f"{self._pointer_type(number)}{name} = {self.name(buffer)};")
        self.lines += directive, f"{' '.join(declarations)} {{", directive, text, "}"
