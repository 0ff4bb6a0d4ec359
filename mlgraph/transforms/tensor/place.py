"""Puts a device into every tensor type, and a transfer wherever two meet.

    %a = map(%x) pinned to the CPU      %a = map(%x) : f32[8] on cpu
    %b = map(%a)                =>      %t = transfer(%a) : f32[8] on gpu
                                        %b = map(%t) : f32[8] on gpu

Work runs where it is pinned, where its custom kernel has a body, or else on the target. What is left to
choose is where data waits: constants are made on each device, a view is taken on the side where it moves
fewer bytes, and arguments, states and carried values stay where most of their uses are.

Each function is copied op by op, once for each pin that it is called under. A value has at most one copy
on each device. Its transfer follows its definition, so a loop that only reads it copies nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from mlgraph.core.errors import CompileError
from mlgraph.dialects.attributes import Text, Texts
from mlgraph.dialects.base import Op, add_argument, arguments_of, nested_ops, ops_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.module import all_ops, entry_of, functions_of, keep_used_functions
from mlgraph.dialects.tensor import (
    BroadcastOp,
    CallLike,
    CollectiveOp,
    CompositeOp,
    ConstantOp,
    CustomOp,
    EmptyOp,
    ForOp,
    FuncOp,
    IfOp,
    IotaOp,
    ReshapeOp,
    SliceOp,
    TransferOp,
    TransposeOp,
    WindowOp,
    YieldOp,
)
from mlgraph.dialects.tensor.builder import EXACT, pin_of
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.movement import DISTINCT
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.tensor.counters import lower_counter

_SOURCES = (ConstantOp, IotaOp, EmptyOp)
_FREE_VIEWS = (ReshapeOp, TransposeOp, BroadcastOp, WindowOp)  # never smaller than their operands


class Place(Pass):
    """Gives every tensor a device, and makes each copy between devices an op that records its cause."""

    name = "mlg-place"
    accepts = ("optimized",)
    completes = "placed"

    def run(self, module: ModuleOp, run: Run) -> None:
        for op in list(all_ops(module)):
            if isinstance(op, ForOp):
                lower_counter(op)
        placer = _Placer(functions_of(module), run)
        entry = placer.function(entry_of(module), None, is_entry=True)
        keep_used_functions(module, entry, placer.placed)


def choose_device(op: Op, pin: str | None, run: Run) -> tuple[str, str]:
    """Where an op runs, and the reason if that is not simply the target."""
    target = run.options.target.device
    device, cause = target, ""
    if isinstance(op, CollectiveOp):  # one library keeps all of a call's in order
        return device, f"ranks exchange tensors on the {target.upper()}" if pin and pin != target else ""
    if pin == "gpu" and target != "gpu":
        _unmet(
            op,
            run,
            "'on gpu' cannot be met, since no GPU is in use",
            "run with --device gpu, or remove the pin",
        )
    elif pin:
        device, cause = pin, f"pinned by 'on {pin}'" * (pin != target)
    if isinstance(op, CustomOp) and not (op.cuda if device == "gpu" else op.c):
        kernel, missing = op.symbol.data, "cuda" if device == "gpu" else "c"
        if target == "cpu":
            message = f"the kernel {kernel} has only a 'cuda' body, and no GPU is in use"
            raise CompileError(
                message, place_of(op), "give it a 'c' body, or run with --device gpu or emulator"
            )
        cause = f"the kernel {kernel} has no '{missing}' body"
        if pin:
            _unmet(
                op,
                run,
                f"'on {pin}' cannot be met: {cause}",
                f"give it a '{missing}' body, or remove the pin",
            )
        device = "cpu" if device == "gpu" else "gpu"
    return device, cause


def _unmet(op: Op, run: Run, message: str, hint: str) -> None:
    if run.options.strict_placement:
        what = getattr(op, "symbol", None) or getattr(op, "fn", None) or Text(op.name.partition(".")[2])
        raise CompileError(f"cannot place '{what.data}': {message}", place_of(op), hint)
    run.remark("warning", message, op, hint)


class CheckPins(Pass):
    """Reports the pins that the target cannot meet, and changes nothing. The reference device runs this."""

    name = "mlg-check-pins"
    accepts = ("tensor", "optimized")

    def run(self, module: ModuleOp, run: Run) -> None:
        for op in all_ops(module):
            if (pin_of(op) and not isinstance(op, _SOURCES + _FREE_VIEWS)) or isinstance(op, CustomOp):
                choose_device(op, pin_of(op), run)


class _Placer:
    """Places each function once for each pin that it is called under."""

    def __init__(self, functions: dict[str, FuncOp], run: Run) -> None:
        self.run = run
        self.placed: dict[str, FuncOp] = {}
        self._functions = functions
        ops = [op for each in functions.values() for op in nested_ops(each.block)]
        self._decompositions = {op.callee.data for op in ops if isinstance(op, CompositeOp)}
        self._one_device = run.options.target.device == "cpu" or not any(
            pin_of(op) == "cpu" or isinstance(op, CustomOp) for op in ops
        )

    def callee(self, call: CallLike, pin: str | None) -> FuncOp:
        pin = pin_of(call) or pin
        if pin and isinstance(call, CompositeOp):  # a pin that cannot be met is reported here, not inside
            pin, _ = choose_device(call, pin, self.run)
        name = call.callee.data + (f".on_{pin}" if pin else "")
        if name not in self.placed:
            self.placed[name] = self.function(self._functions[call.callee.data], pin)
            self.placed[name].properties["symbol"] = Text(name)
        return self.placed[name]

    def function(self, function: FuncOp, pin: str | None, is_entry: bool = False) -> FuncOp:
        body = _Body(self, pin)
        # A composite stands on one device, so that anything else may compute it in its decomposition's stead.
        is_decomposition = function.symbol.data in self._decompositions and not is_entry
        boundary = self._device_under(pin) if is_decomposition else None
        parameters = arguments_of(function.block)
        block = body.start(parameters, [boundary or self.preferred(each, pin) for each in parameters])
        devices = [boundary] * len(yielded(function.block))
        if is_entry:
            reads = function.read_states
            states = [body.home(reads[name]).type.device for name in function.written_states]
            devices[len(function.returned) :] = states
        placed = FuncOp(function.symbol.data, block)
        placed.properties |= function.properties
        names = body.duplicate_unsized(function, block) if is_entry else ()
        if names:
            placed.properties["parameters"] = Texts(tuple(names))
        body.fill(function.block, block, devices)
        return placed

    def _device_under(self, pin: str | None) -> str:
        return "cpu" if pin == "cpu" else self.run.options.target.device

    def preferred(self, value: Value, pin: str | None) -> str:
        """The device that most uses of a value want it on."""
        target = self.run.options.target.device
        if self._one_device:
            return target
        votes = self.votes(value, pin)
        return max((target, "cpu"), key=lambda device: votes[device])

    def votes(self, value: Value, pin: str | None) -> Counter[str]:
        votes: Counter[str] = Counter()
        for use in value.uses:
            op = use.operation
            assert isinstance(op, Op)
            if isinstance(op, (*_FREE_VIEWS, SliceOp)):
                votes += self.votes(op.value, pin)
            elif isinstance(op, CallLike):
                votes[self.callee(op, pin).block.args[use.index].type.device] += 1
            elif isinstance(op, Loop) and use.index >= isinstance(op, ForOp):
                votes += self.votes(op.block.args[use.index], pin)
            elif not isinstance(op, YieldOp | IfOp | Loop):
                votes[choose_device(op, pin_of(op) or pin, self.run)[0]] += 1
        return votes


class _Body:
    """Copies one function's blocks, with devices."""

    def __init__(self, placer: _Placer, pin: str | None) -> None:
        self._placer, self._pin = placer, pin
        self._copies: dict[Value, dict[str, Value]] = {}  # the first is where the value is made
        self._causes: dict[Value, str] = {}
        self._blocks: dict[Block, Block] = {}

    def start(self, arguments: Sequence[Value], devices: Sequence[str]) -> Block:
        block = Block(arg_types=[each.type.on(device) for each, device in zip(arguments, devices)])
        for old, new, device in zip(arguments, arguments_of(block), devices):
            self._copies[old] = {device: new}
        return block

    def duplicate_unsized(self, entry: FuncOp, block: Block) -> list[str]:
        """A sparse argument's arrays fit no arena, so the caller passes them to each device."""
        names = [name for name, _ in entry.arguments]
        for name, value in entry.arguments:
            for device in sorted(self._placer.votes(value, None)) if value.type.size < 0 else ():
                if device not in self._copies[value]:
                    self._copies[value][device] = add_argument(block, value.type.on(device), len(names))
                    names.append(name)
        return names

    def fill(self, old: Block, new: Block, devices: Sequence[str | None]) -> None:
        self._blocks[old] = new
        *ops, terminator = ops_of(old)
        for op in ops:
            if not isinstance(op, _SOURCES):
                self._place(op, new)
        values = [self._on(each, device, terminator) for each, device in zip(terminator.inputs, devices)]
        new.add_op(self._copy(terminator, values, ()))

    def home(self, value: Value) -> Value:
        return self._on(value, None, None)

    def _place(self, op: Op, block: Block) -> None:
        placer, cause = self._placer, ""
        blocks: list[Block] = []
        if isinstance(op, CallLike):
            callee = placer.callee(op, self._pin)
            if isinstance(op, CompositeOp):
                _, cause = choose_device(op, pin_of(op) or self._pin, placer.run)
            parameters = arguments_of(callee.block)
            operands = [self._on(x, each.type.device, op, cause) for x, each in zip(op.inputs, parameters)]
            devices = [each.type.placement for each in yielded(callee.block)]
        elif isinstance(op, Loop):
            devices = [placer.preferred(each, self._pin) for each in arguments_of(op.block)]
            blocks = [self.start(arguments_of(op.block), devices)]
            counts = [self.home(op.count)] if isinstance(op, ForOp) else []
            devices = devices[len(counts) :]
            operands = counts + [self._on(x, device, op) for x, device in zip(op.initial, devices)]
            self.fill(op.block, blocks[0], devices)
        elif isinstance(op, IfOp):
            operands, blocks = [self.home(op.condition)], [Block(), Block()]
            devices = [placer.preferred(each, self._pin) for each in op.results]
            for old, new in zip(op.blocks, blocks):
                self.fill(old, new, devices)
        else:
            if isinstance(op, (*_FREE_VIEWS, SliceOp)) and not isinstance(op.source.owner, _SOURCES):
                device, cause = self.home(op.source).type.placement, self._causes.get(op.source, "")
            else:
                device, cause = choose_device(op, pin_of(op) or self._pin, placer.run)
            operands = [self._on(each, device, op, cause) for each in op.inputs]
            devices = [device] * len(op.results)
        copy = self._copy(op, operands, devices, blocks)
        if isinstance(op, CallLike):
            copy.properties["callee"] = callee.symbol
        block.add_op(copy)
        for old_result, result, device in zip(op.results, copy.results, devices):
            self._copies[old_result], self._causes[old_result] = {device: result}, cause

    def _on(self, value: Value, device: str | None, user: Op | None, cause: str = "") -> Value:
        """The value on a device, or for None where it is made. A transfer follows its definition."""
        copies = self._copies.setdefault(value, {})
        device = device or next(iter(copies), self._placer.run.options.target.device)
        if device not in copies:
            op = value.owner
            if isinstance(op, _SOURCES):
                assert op.parent is not None
                copy = self._copy(op, [], [device])
                _insert_after(copy, self._blocks[op.parent])
            elif isinstance(op, _FREE_VIEWS):
                source = self._on(op.source, device, user, cause)
                copy = self._copy(op, [source], [device])
                _insert_after(copy, source.owner)
            else:
                assert user is not None
                source = next(iter(copies.values()))
                why = (
                    cause
                    or self._causes.get(value)
                    or f"it is used on the {device.upper()} and kept on the other side"
                )
                copy = TransferOp(source, device, why)
                copy.location = user.location if cause or not isinstance(op, Op) else op.location
                _insert_after(copy, source.owner)
            copies[device] = copy.value
        return copies[device]

    @staticmethod
    def _copy(op: Op, operands: Sequence[Value], devices: Sequence[str], blocks: Sequence[Block] = ()) -> Op:
        copy = type(op).__new__(type(op))
        copy.define(
            operands,
            [each.type.on(device) for each, device in zip(op.outputs, devices)],
            blocks,
            **op.properties,
        )
        copy.location = op.location
        copy.attributes.update(
            (name, op.attributes[name]) for name in (EXACT, DISTINCT) if name in op.attributes
        )
        return copy


def _insert_after(op: Op, point: Operation | Block) -> None:
    if isinstance(point, Operation):
        assert point.parent is not None
        point.parent.insert_op_after(op, point)
    elif point.first_op:
        point.insert_op_before(op, point.first_op)
    else:
        point.add_op(op)
