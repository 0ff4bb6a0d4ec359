"""Copies each function, with every complex tensor in one of two real forms.

    pairs   one tensor with a last axis of 2, which is the bytes of the complex one
    parts   two tensors of its own shape

Arithmetic gives parts, so a chain of it is plain elementwise work that fuses. Movement keeps the form that it
finds. All else takes and gives pairs: calls, loops, branches, updates, states and derivatives. So they need
no rules here, and a gradient by pairs is `dy/dRe + 1j * dy/dIm` as it stands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Region

from mlgraph.core.elements import real_of
from mlgraph.core.errors import CompileError
from mlgraph.dialects.attributes import Ints, Text, Texts
from mlgraph.dialects.base import Op, arguments_of, erase, ops_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.module import all_ops, entry_of, functions_of
from mlgraph.dialects.tensor import (
    Builder,
    CastOp,
    ComplexOp,
    CompositeOp,
    ConcatenateOp,
    ConstantOp,
    ContractOp,
    ConvolutionOp,
    FuncOp,
    GatherOp,
    JacobianOp,
    MapOp,
    PadOp,
    PartOp,
    ReduceOp,
    Scan,
)
from mlgraph.dialects.tensor.complex import COMPLEX_BINDINGS, holds_complex, refusal
from mlgraph.dialects.tensor.control import OWN_GRADIENT
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.transforms.complex import products
from mlgraph.transforms.complex.functions import FORMULAS, has_slopes
from mlgraph.transforms.complex.numbers import Complex, Real, where
from mlgraph.transforms.complex.slopes import with_rule


def lower_module(module: ModuleOp) -> None:
    entry = entry_of(module)
    bindings = {f"argument {name}": value for name, value in entry.arguments}
    bindings |= {f"state {name}": value for name, value in entry.read_states.items()}
    bindings |= {f"result {number}": value for number, value in enumerate(entry.returned)}
    module.attributes[COMPLEX_BINDINGS] = Texts(tuple(x for x, y in bindings.items() if holds_complex(y)))
    has_derivatives = any(isinstance(op, Derivative) for op in all_ops(module))
    functions = functions_of(module)
    symbols = (name for number in count(1) if (name := f"complex.{number}") not in functions)

    def declare(before: FuncOp, block: Block) -> FuncOp:
        Builder.replacing(before).insert(function := FuncOp(next(symbols), block))
        return function

    for function in functions.values():
        builder = Builder.replacing(function)
        lowering = _Lowering(partial(declare, function) if has_derivatives else None)
        builder.insert(lowering.copied(builder, function))
        erase(function)


class _Lowering:
    def __init__(self, declare: Callable[[Block], FuncOp] | None) -> None:
        self._declare = declare  # the functions of a derivative rule, if one may be needed
        self._tensors: dict[Value, Value] = {}  # real ones, and pairs
        self._parts: dict[Value, Sequence[Value]] = {}

    def copied(self, builder: Builder, op: Op) -> Op:
        """The same op, on pairs."""
        properties = dict(op.properties)
        if any(map(holds_complex, (*op.inputs, *op.outputs))):
            properties |= _for_pairs(op)
        return type(op).create(
            operands=[self._tensor(builder, each) for each in op.inputs],
            result_types=[each.type.in_pairs() for each in op.outputs],
            properties=properties,
            attributes=dict(op.attributes),
            regions=[Region(self._block(each)) for each in op.blocks],
        )

    def _block(self, block: Block) -> Block:
        new = Block(arg_types=[each.type.in_pairs() for each in arguments_of(block)])
        self._tensors.update(zip(arguments_of(block), arguments_of(new)))
        for op in ops_of(block):
            for old, result in zip(op.outputs, self._lowered(Builder(new).like(op), op), strict=True):
                if isinstance(result, Complex):
                    self._parts[old] = [each.value for each in result]
                else:
                    self._tensors[old] = result
        return new

    def _tensor(self, builder: Builder, old: Value) -> Value:
        return self._tensors[old] if old in self._tensors else self._number(builder, old).pairs()

    def _number(self, builder: Builder, old: Value) -> Complex:
        if old in self._parts:
            return Complex.of(builder, *self._parts[old])
        if holds_complex(old):
            return Complex.from_pairs(builder, self._tensors[old])
        return Complex.of(builder, self._tensors[old])

    def _lowered(self, builder: Builder, op: Op) -> Sequence[Value | Complex]:
        if reason := refusal(op):
            raise CompileError(reason[0], place_of(op), reason[1])
        if isinstance(op, MapOp) and (square := self._squared_magnitude(builder, op)):
            return [square]
        if any(map(holds_complex, (*op.inputs, *op.outputs))):
            if isinstance(op, JacobianOp):
                return self._jacobian(builder, op)
            with builder.exactly():
                result = self._by_parts(builder, op)
            if result is not None:
                return [result.value if isinstance(result, Real) else result]
        return builder.insert(self.copied(builder, op))

    def _by_parts(self, builder: Builder, op: Op) -> Value | Real | Complex | None:
        """None for an op that works on pairs."""
        number = partial(self._number, builder)
        if isinstance(op, ComplexOp):
            parts = [self._tensors[each] for each in op.inputs]
            return parts[0] if len(parts) == 1 else Complex.of(builder, *parts)
        if isinstance(op, PartOp):
            which = op.which.data
            return self._tensor(builder, op.z) if which == "both" else number(op.z)[which == "imag"]
        if isinstance(op, ConstantOp):
            numbers, type_ = op.elements.array, op.type.typed(real_of(op.type.dtype))
            return Complex.of(builder, builder.full(type_, numbers.real), builder.full(type_, numbers.imag))
        if isinstance(op, MapOp) and op.fn.data == "where":
            return where(Real(builder, self._tensors[op.inputs[0]]), *map(number, op.inputs[1:]))
        if isinstance(op, MapOp):
            fn, operands = op.fn.data, list(map(number, op.inputs))
            if self._declare and has_slopes(fn, operands[-1]):
                return with_rule(builder, fn, operands, self._declare)
            return FORMULAS[fn](*operands)
        if isinstance(op, CastOp):
            return self._cast(builder, op)
        if isinstance(op, ContractOp | ConvolutionOp):
            kind = op.on if isinstance(op, ConvolutionOp) else ContractOp
            return products.bilinear(builder, kind, *map(number, op.inputs))
        if isinstance(op, ReduceOp) and op.kind.data == "prod":
            return products.product(builder, number(op.x), op.axes.data)
        if isinstance(op, Scan) and op.reduction == "prod":
            return products.running_product(builder, self._tensor(builder, op.x), op.axis.data)
        has_parts = isinstance(op, View | GatherOp | ConcatenateOp) and self._parts.keys() & op.inputs
        if has_parts or isinstance(op, ReduceOp | Scan | PadOp):
            return self._on_each_part(builder, op)
        return None

    def _cast(self, builder: Builder, op: CastOp) -> Value | Real | Complex:
        dtype = real_of(op.type.dtype)
        if dtype == "bool":
            return ~self._number(builder, op.x).equals_real(0)
        if op.x in self._parts:
            return self._number(builder, op.x).each(lambda part: part.cast(dtype))
        converted = builder.cast(self._tensors[op.x], dtype)
        return converted if holds_complex(op.x) else Complex.of(builder, converted)

    def _on_each_part(self, builder: Builder, op: Op) -> Complex:
        operands = [
            [part.value for part in self._number(builder, x)] if holds_complex(x) else [self._tensors[x]] * 2
            for x in op.inputs
        ]
        type_, parts = op.value.type.typed(real_of(op.value.type.dtype)), []
        for number in range(2):
            properties = dict(op.properties)
            if isinstance(op, PadOp):
                properties["fill"] = op.fill.of(
                    op.fill.array.view(op.fill.array.real.dtype)[number], type_.dtype
                )
            inputs = [each[number] for each in operands]
            parts.append(builder.add(op.create(operands=inputs, result_types=[type_], properties=properties)))
        return Complex.of(builder, *parts)

    def _squared_magnitude(self, builder: Builder, op: MapOp) -> Value | None:
        """`abs(z) ** 2` needs no root, and so is smooth at 0."""
        first, last = op.inputs[0], op.inputs[-1]
        inner = first.owner
        if not (isinstance(inner, MapOp) and inner.fn.data == "abs" and holds_complex(inner.inputs[0])):
            return None
        while isinstance(last.owner, View):
            last = last.owner.source
        if not {"power": uniform_value(last) == 2, "multiply": op.inputs[-1] is first}.get(op.fn.data):
            return None
        x, y = self._number(builder, inner.inputs[0])
        return (x * x + y * y).value

    def _jacobian(self, builder: Builder, op: JacobianOp) -> Sequence[Value]:
        """A complex target's axis of 2 stands before the variable's axes, and must go behind them."""
        targets, variables = ([self._tensor(builder, x) for x in each] for each in (op.targets, op.variables))
        results = builder.insert(JacobianOp(targets, variables))
        return [
            builder.move_axis(x, len(y.type.shape), len(x.type.shape) - 1) if holds_complex(y) else x
            for x, y in zip(results, [*op.targets] * len(variables))
        ]


def _for_pairs(op: Op) -> dict[str, Attribute]:
    """The properties that change when the tensors gain their last axis."""
    if isinstance(op, CompositeOp) and op.symbol.data != OWN_GRADIENT:
        return {"symbol": Text(f"complex_{op.symbol.data}")}  # a schedule for real tensors must not take it
    rank = len(op.inputs[0].type.shape) if op.inputs else 0
    added = {"starts": 0, "steps": 1, "order": rank}
    lists = {name: each.data for name, each in op.properties.items() if isinstance(each, Ints)}
    return {name: Ints((*lists[name], added[name])) for name in lists.keys() & added}
