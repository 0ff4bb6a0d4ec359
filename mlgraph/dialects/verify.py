"""Checks a whole module: each op's own constraints, those between ops, and those of the module's stage."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar, cast, get_args

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp
from xdsl.ir import Attribute, Block, Operation, Region
from xdsl.traits import IsolatedFromAbove
from xdsl.utils.exceptions import DiagnosticException, VerifyException

from mlgraph.core.errors import CompileError, Place
from mlgraph.core.recursion import deep_stack
from mlgraph.core.signature import ANY_COUNT
from mlgraph.core.target import PRECISIONS
from mlgraph.dialects import buffer, kernel, tensor
from mlgraph.dialects.attributes import Elements, Int, Ints, Text
from mlgraph.dialects.base import ModuleMember, Op, arguments_of, ops_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.module import STAGES, Options, stage_of
from mlgraph.dialects.tensor.builder import PIN, pin_of
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import DEVICES, AnyValue, Buffer, TensorType

T = TypeVar("T", bound=Op)

MOST_AXES = 32  # twice what a program may write, since windows and tiles add axes
MOST_ELEMENTS = 2**56

_NAMED = tensor.FuncOp | tensor.StateOp | kernel.KernelOp | buffer.ProcedureOp
_REFERRING = _NAMED | tensor.CallLike | buffer.LaunchOp | buffer.InvokeOp
_YIELDING = tensor.FuncOp | tensor.IfOp | Loop
_BETWEEN_KERNELS = tensor.ConstantOp | tensor.EmptyOp | tensor.ReshapeOp | tensor.TransferOp
_UNSCHEDULED = (
    kernel.ReductionOp
    | kernel.ProductOp
    | kernel.ConvolveOp
    | kernel.ScanStepOp
    | kernel.FailOp
    | kernel.OnceOp
    | kernel.VoteOp
)
_COMPUTING = Primitive | tensor.CompositeOp | tensor.AssertOp | tensor.CheckIndexOp
# Their own rules read only their types and properties, so one of each form answers for all.
_SELF_CONTAINED = (
    Primitive | kernel.LiteralOp | kernel.ApplyOp | kernel.ConvertOp | kernel.LoadOp | kernel.StoreOp
)
# All but the first come of a constraint that takes something for granted, such as the kind of a type.
_FAULTS = DiagnosticException, AttributeError, LookupError, TypeError, ValueError


@deep_stack
def verify_module(module: ModuleOp) -> None:
    """Raises a CompileError that names the first bad op and its place."""
    _Verifier(module, alone=True).verify()
    if not any(isinstance(op, tensor.FuncOp | buffer.ProcedureOp) for op in module.ops):
        raise CompileError("the module has no function", place_of(module))


class _VerifiedAmongOthers(ModuleMember):
    """The same for xDSL's `verify`, where ops of other dialects may stand in and around our functions."""

    def verify_members(self, module: ModuleOp) -> None:
        try:
            _Verifier(module, alone=False).verify()
        except CompileError as error:
            raise VerifyException(str(error)) from None


# These rules span the dialects, so they are attached from outside, as MLIR attaches an external model.
for _member in get_args(_NAMED | buffer.CheckOp):
    _member.traits.add_trait(_VerifiedAmongOthers())


class _Verifier:
    def __init__(self, module: ModuleOp, alone: bool) -> None:
        self._module, self._alone, self._stage = module, alone, stage_of(module)
        self._placed = self._stage not in STAGES[: STAGES.index("placed")]
        self._symbols: dict[tuple[type, str], Op] = {}

    def verify(self) -> None:
        op: Operation = self._module
        try:
            _verify_options(self._module)
            for op in self._module.ops:
                if self._alone or isinstance(op, _NAMED | buffer.CheckOp):
                    self._op(op, set(), set())
        except _FAULTS as error:
            raise _fault(op, error) from None

    def _block(self, block: Block, visible: set[AnyValue]) -> None:
        defined: list[AnyValue] = list(block.args)
        visible.update(defined)
        admitted: set[type] = set()
        for op in ops_of(block):
            try:
                self._op(op, visible, admitted)
            except _FAULTS as error:
                raise _fault(op, error) from None
            defined += op.results
            visible.update(op.results)
        visible.difference_update(defined)

    def _op(self, op: Operation, visible: set[AnyValue], admitted: set[type]) -> None:
        """`admitted` holds the kinds of op that are known to have a place in this one's block."""
        if not visible.issuperset(operands := op.inputs if isinstance(op, Op) else op.operands):
            number = [each in visible for each in operands].index(False)
            raise VerifyException(f"operand {number} is used before its definition, or outside its scope")
        if not isinstance(op, Op):
            if self._alone:
                raise VerifyException("this op is of another dialect: lower it to mlg_tensor first")
            return
        try:
            if type(op) not in admitted:
                self._position(op)
                admitted.add(type(op))
            _verify_attributes(op)
            if op.regions:
                self._blocks(op, visible)
        except (CompileError, *_FAULTS):
            if op.regions:  # a malformed op explains the faults in its blocks, so its own comes first
                op.get_irdl_definition().verify(op)
            raise
        if not _is_plainly_sound(op, self._placed):
            op.verify_()
            _verify_values(op, self._placed)
        if isinstance(op, _REFERRING):
            self._references(op)

    def _blocks(self, op: Op, visible: set[AnyValue]) -> None:
        for block in op.blocks:
            ends = not isinstance(op, _YIELDING) or isinstance(block.last_op, tensor.YieldOp)
            op.require(ends, "its block must end in mlg_tensor.yield")
            for argument in block.args:
                _verify_type(argument.type)
        for block in op.blocks:
            self._block(block, set() if op.has_trait(IsolatedFromAbove) else visible)

    def _position(self, op: Op) -> None:
        parent = op.parent_op()
        op.require(self._allows(op), f"this op has no place in the {self._stage} stage")
        if isinstance(op, _NAMED | buffer.CheckOp):
            op.require(parent is self._module, "it must stand directly in the module")
        else:
            op.require(parent is not self._module, "it must stand inside a function")
        around_kernels = isinstance(op, kernel.Body) or op.dialect_name() in ("mlg_tensor", "mlg_buffer")
        if around_kernels and self._placed:
            op.require(_enclosing(op, kernel.Body) is None, "it cannot stand inside a kernel")
        if isinstance(op, tensor.YieldOp):
            op.require(isinstance(parent, _YIELDING), "it must end a function, a loop or a branch")

    def _before(self, stage: str) -> bool:
        return STAGES.index(self._stage) < STAGES.index(stage)

    def _allows(self, op: Op) -> bool:
        if isinstance(op, tensor.StateOp):
            return True
        if isinstance(op, Derivative | tensor.VmapOp | tensor.IdentityOp):
            return self._stage == "tensor"
        if isinstance(op, tensor.TransferOp):
            return self._stage in ("placed", "fused")
        if isinstance(op, _COMPUTING) and not isinstance(op, _BETWEEN_KERNELS):
            return self._before("fused")
        if op.dialect_name() == "mlg_tensor":
            return self._before("buffered")
        if isinstance(op, kernel.FusedOp | kernel.ScheduledOp):
            return self._stage in ("placed", "fused")
        body = _enclosing(op, kernel.Body)
        if op.dialect_name() in ("mlg_buffer", "mlg_gpu") or isinstance(op, kernel.KernelOp):
            is_scheduled = op.dialect_name() == "mlg_gpu" and isinstance(body, kernel.ScheduledOp)
            return is_scheduled or not self._before("buffered")
        if isinstance(op, _UNSCHEDULED) and isinstance(body, kernel.KernelOp | kernel.ScheduledOp):
            return body.schedule is None
        return body is not None

    def _find(self, kind: type[T], name: str) -> T:
        if (kind, name) not in self._symbols:
            raise VerifyException(f"'{name}' is not declared before this op")
        return cast(T, self._symbols[kind, name])

    def _references(self, op: Op) -> None:
        if isinstance(op, tensor.CallLike):
            self._find(tensor.FuncOp, op.callee.data)
        elif isinstance(op, buffer.LaunchOp):
            _require_buffers(op, self._find(kernel.KernelOp, op.kernel.data).buffers)
        elif isinstance(op, buffer.InvokeOp):
            _require_buffers(op, arguments_of(self._find(buffer.ProcedureOp, op.callee.data).block))
        elif isinstance(op, tensor.FuncOp):
            written = op.written_states
            for name, value in (*op.read_states.items(), *written.items()):
                state = self._find(tensor.StateOp, name)
                fits = value.type.on(None) in (state.type, state.type.in_pairs())
                op.require(fits, f"the state '{name}' is {state.type.short()}")
                op.require(not (state.constant and name in written), f"'{name}' is constant")
        if isinstance(op, _NAMED):
            key = type(op), op.symbol.data
            op.require(key not in self._symbols, f"'{op.symbol.data}' is declared twice")
            self._symbols[key] = op


def _is_plainly_sound(op: Op, placed: bool) -> bool:
    """The quick way to accept an op. Most of its rules read only its form, and forms outlast many passes."""
    elements = op.properties.get("elements")
    if op.attributes or op.successors or (type(elements) is Elements and len(elements.data[1]) > 256):
        return False  # a form leaves out the first two, and would keep the third alive
    try:
        types = [each.type for each in op.inputs + op.outputs]
        blocks = tuple(tuple(block.arg_types) for block in op.blocks) if op.regions else ()
        _verify_form(type(op), placed, tuple(op.properties.items()), blocks, len(op.inputs), *types)
        if not isinstance(op, _SELF_CONTAINED):
            for trait in op.traits:
                if not isinstance(trait, IsolatedFromAbove):  # the walk of its blocks has seen to that
                    trait.verify(op)
            op.verify_own_rules()
    except _FAULTS:
        return False
    return True


@lru_cache(maxsize=8192)
def _verify_form(
    kind: type[Op],
    placed: bool,
    properties: tuple[tuple[str, Attribute], ...],
    blocks: tuple[tuple[Attribute, ...], ...],
    operand_count: int,
    *types: Attribute,
) -> None:
    """Verifies a stand-in for every op of this form. It stands nowhere, and its blocks are empty."""
    op = kind.create(
        operands=Block(arg_types=types[:operand_count]).args,
        result_types=types[operand_count:],
        properties=dict(properties),
        regions=[Region(Block(arg_types=each)) for each in blocks],
    )
    op.get_irdl_definition().verify(op)
    if isinstance(op, _SELF_CONTAINED):
        op.verify_own_rules()
    _verify_values(op, placed)


def _verify_values(op: Op, placed: bool) -> None:
    for result in op.results:
        _verify_type(result.type)
    _verify_counts(op)
    _verify_devices(op, placed)


def _verify_devices(op: Op, placed: bool) -> None:
    values = [*op.inputs, *op.outputs, *(each for block in op.blocks for each in block.args)]
    devices = {each.type.device for each in values if isinstance(each.type, TensorType)}
    if not placed:
        op.require(devices <= {None}, "tensors have no device before placement")
        return
    op.require(None not in devices, "after placement every tensor has a device")
    spans = isinstance(op, tensor.TransferOp | tensor.CallOp | tensor.YieldOp | _YIELDING)
    op.require(spans or len(devices) < 2, "its operands and results must be on one device")


def _verify_options(module: ModuleOp) -> None:
    module.get_irdl_definition().verify(module)
    for name, default in {"mlg.stage": Text("tensor"), **Options().attributes()}.items():
        if not isinstance(module.attributes.get(name, default), type(default)):
            raise VerifyException(f"{name} must be a #{default.name}")
    target = Options.of(module).target
    for name in ("cache_bytes", "cores", "gpu_architecture", "multiprocessors"):
        if getattr(target, name) < 1:
            raise VerifyException(f"mlg.{name} must be positive")
    for name, value, known in (
        ("stage", stage_of(module), STAGES),
        ("target", target.device, DEVICES),
        ("precision", Options.of(module).precision, PRECISIONS),
        ("vector_bytes", target.vector_bytes, (16, 32, 64)),
        ("vector_registers", target.vector_registers, (8, 16, 32)),
    ):
        if value not in known:
            raise VerifyException(f"mlg.{name} is {value!r}, not one of {', '.join(map(str, known))}")


def _verify_attributes(op: Op) -> None:
    if PIN in op.attributes:
        op.require(pin_of(op) in DEVICES, f'{PIN} must be the text "cpu" or "gpu"')
    for name, value in op.properties.items():
        if type(value) is Int or type(value) is Ints:  # `isinstance` is slow on xDSL's abstract classes
            numbers = (value.data,) if isinstance(value, Int) else value.data
            fit = all(hasattr(each, "__index__") and abs(each) < 2**63 for each in numbers)
            # What a kernel costs is an estimate, which no code holds.
            op.require(fit or isinstance(op, kernel.Body), f"'{name}' must hold integers of 64 bits")
    if isinstance(op, tensor.StateOp):
        _verify_type(op.type)
        op.require(ANY_COUNT not in op.type.shape, "a state's shape must be known")


def _verify_type(type_: Attribute) -> None:
    if not isinstance(type_, TensorType) or type_.shape == (ANY_COUNT,):
        return
    if min(shape := type_.shape, default=0) < 0:
        raise VerifyException(f"the sizes of {list(shape)} cannot be negative")
    if len(shape) > MOST_AXES:
        raise VerifyException(f"a tensor has at most {MOST_AXES} axes")
    if max((type_.size, *shape)) > MOST_ELEMENTS:
        raise VerifyException(f"{type_.short()} has too many elements")


def _verify_counts(op: Op) -> None:
    """A vector of unknown length is an array of a sparse argument. Only a sparse product can read it."""
    if isinstance(op, tensor.TransferOp | tensor.IdentityOp) or not isinstance(
        op, _COMPUTING | Derivative | tensor.CustomOp
    ):
        return
    values = op.outputs if isinstance(op, tensor.SparseProductOp) else (*op.inputs, *op.outputs)
    known = all(ANY_COUNT not in each.type.shape for each in values)
    op.require(known, "only the arrays of a sparse product may have a size that is not known")


def _require_buffers(op: Op, expected: Sequence[Buffer]) -> None:
    facts = [[(x.type.dtype, x.type.size, x.type.device) for x in each] for each in (op.inputs, expected)]
    op.require(facts[0] == facts[1], "the buffers must have the types, sizes and devices that it takes")


def _enclosing(op: Operation, kind: type[T]) -> T | None:
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, kind) else _enclosing(parent, kind)


def _fault(op: Operation, error: Exception) -> CompileError:
    if isinstance(error, DiagnosticException):
        message = str(error).strip().splitlines()[-1]
    else:
        message = f"its operands, results and properties do not fit together ({error})"
    name = op.op_name.data if isinstance(op, UnregisteredOp) else op.name
    function, hint = _enclosing(op, tensor.FuncOp), None
    if place_of(op) is None and _enclosing(op, kernel.Body) is None and function is not None:
        number = list(function.walk()).index(op)
        hint = f"the op has no location; it is op {number} of the function '{function.symbol.data}'"
    message = message if len(message) <= 200 else message[:200] + "..."
    return CompileError(f"{name}: {message}", _nearest_place(op), hint)


def _nearest_place(op: Operation) -> Place | None:
    if (place := place_of(op)) or (parent := op.parent_op()) is None:
        return place
    if isinstance(op, kernel.KernelOp):  # it may serve several lines, so its launches have the locations
        launches = (each for each in parent.walk() if isinstance(each, buffer.LaunchOp))
        return next((place_of(each) for each in launches if each.kernel == op.properties.get("symbol")), None)
    return _nearest_place(parent)
