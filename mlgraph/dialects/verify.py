"""Checks a whole module: each op's own constraints, and those of the stage that it says it is in."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.utils.exceptions import DiagnosticException, VerifyException

from mlgraph.dialects import buffer, kernel, tensor
from mlgraph.dialects.base import Op
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.module import STAGES, stage_of
from mlgraph.dialects.tensor.control import Loop, types_of, yielded
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import TensorType, Value
from mlgraph.errors import CompileError, Place

_BETWEEN_KERNELS = (tensor.ConstantOp, tensor.EmptyOp, tensor.ReshapeOp, tensor.TransferOp)
_UNSCHEDULED = (kernel.SweepOp, kernel.ProductOp, kernel.RunningSumOp, kernel.FailOp)


def verify_module(module: ModuleOp) -> None:
    """Raises a CompileError that names the first bad op and its place."""
    stage = stage_of(module)
    if stage not in STAGES:
        raise CompileError(f"the module is in an unknown stage, '{stage}'")
    _Verifier(stage).module(module)


class _Verifier:
    def __init__(self, stage: str) -> None:
        self._stage, self._level = stage, STAGES.index(stage)
        self._symbols: dict[tuple[type, str], Op] = {}

    def module(self, module: ModuleOp) -> None:
        self._block(module.body.block, set())
        last = module.body.block.last_op
        if not any(isinstance(op, tensor.FuncOp | buffer.ProcedureOp) for op in module.ops):
            raise CompileError("the module has no function", last and place_of(last))

    def _block(self, block: Block, visible: set[Value]) -> None:
        defined: list[Value] = list(block.args)
        visible.update(defined)
        for op in block.ops:
            try:
                self._op(op, visible)
            except (VerifyException, DiagnosticException) as error:
                raise CompileError(
                    f"{op.name}: {str(error).strip().splitlines()[-1]}", _nearest_place(op)
                ) from None
            defined += op.results
            visible.update(op.results)
        visible.difference_update(defined)

    def _op(self, op: Operation, visible: set[Value]) -> None:
        if not isinstance(op, Op):
            raise VerifyException("this op is of another dialect: lower it to mlg_tensor first")
        op.require(
            visible.issuperset(op.inputs), "an operand is used before its definition, or outside its scope"
        )
        op.get_irdl_definition().verify(op)
        op.require(self._allows(op), f"this op has no place in the {self._stage} stage")
        top_level = isinstance(
            op, tensor.FuncOp | tensor.StateOp | kernel.KernelOp | buffer.ProcedureOp | buffer.CheckOp
        )
        op.require(
            top_level == isinstance(op.parent_op(), ModuleOp),
            "functions, states and kernels, and only they, stand in the module",
        )
        op.require(not isinstance(op, tensor.YieldOp) or op.next_op is None, "it must end its block")
        for block in op.blocks:
            if isinstance(op, tensor.FuncOp | tensor.IfOp | Loop):
                op.require(
                    isinstance(block.last_op, tensor.YieldOp), "its block must end in mlg_tensor.yield"
                )
            self._block(block, set() if isinstance(op, tensor.FuncOp | kernel.Body) else visible)
        op.verify_()
        self._devices(op)
        self._references(op)

    def _allows(self, op: Op) -> bool:
        dialect, level = op.dialect_name(), self._level
        if isinstance(op, tensor.StateOp):
            return True
        if isinstance(op, tensor.GradOp | tensor.IdentityOp):
            return self._stage == "tensor"
        if isinstance(op, tensor.TransferOp):
            return self._stage in ("placed", "fused")
        if isinstance(op, Primitive | tensor.AssertOp | tensor.CheckIndexOp) and not isinstance(
            op, _BETWEEN_KERNELS
        ):
            return level < STAGES.index("fused")
        if dialect == "mlg_tensor":
            return level < STAGES.index("buffered")
        if isinstance(op, kernel.FusedOp):
            return self._stage == "fused"
        if dialect == "mlg_buffer" or isinstance(op, kernel.KernelOp):
            return level >= STAGES.index("buffered")
        return level >= STAGES.index("fused") and not (
            isinstance(op, _UNSCHEDULED) and self._is_scheduled(op)
        )

    @staticmethod
    def _is_scheduled(op: Operation) -> bool:
        while not isinstance(op, kernel.Body | ModuleOp):
            op = op.parent_op()  # type: ignore[assignment]
        return isinstance(op, kernel.KernelOp) and op.schedule is not None

    def _devices(self, op: Op) -> None:
        devices = {
            each.type.device for each in (*op.inputs, *op.outputs) if isinstance(each.type, TensorType)
        }
        if self._level < STAGES.index("placed"):
            op.require(devices <= {None}, "tensors have no device before placement")
            return
        op.require(None not in devices, "after placement every tensor has a device")
        spans = isinstance(op, tensor.TransferOp | tensor.CallOp | tensor.YieldOp | tensor.IfOp | Loop)
        op.require(spans or len(devices) < 2, "its operands and results must be on one device")

    def _references(self, op: Op) -> None:
        def find(kind: type, name: str) -> Op:
            op.require((kind, name) in self._symbols, f"'{name}' is not declared before this op")
            return self._symbols[kind, name]

        if isinstance(op, tensor.CallOp):
            callee = find(tensor.FuncOp, op.callee.data).block
            op.require(
                types_of(op.inputs) == types_of(callee.args), "the operands must have the callee's types"
            )
            op.require(
                types_of(op.results) == types_of(yielded(callee)), "the results must have the callee's types"
            )
        elif isinstance(op, buffer.LaunchOp | buffer.InvokeOp):
            launches = isinstance(op, buffer.LaunchOp)
            target = (
                find(kernel.KernelOp, op.kernel.data)
                if launches
                else find(buffer.ProcedureOp, op.callee.data)
            )  # type: ignore[union-attr]
            expected = target.buffers if isinstance(target, kernel.KernelOp) else target.block.args
            facts = [
                [(x.type.dtype, x.type.size, x.type.device) for x in each] for each in (op.inputs, expected)
            ]  # type: ignore[attr-defined]
            op.require(
                facts[0] == facts[1], "the buffers must have the types, sizes and devices that it takes"
            )
        elif isinstance(op, tensor.FuncOp):
            reads, writes = (each.data if each else () for each in (op.reads, op.writes))
            op.require(
                all(isinstance(each.type, TensorType) for each in op.block.args),
                "its arguments must be tensors",
            )
            named = len(op.parameters.data) if op.parameters else len(op.block.args) - len(reads)
            op.require(named >= 0 and named + len(reads) == len(op.block.args), "name each argument once")
            op.require(
                set(writes) <= set(reads) and len(writes) <= len(yielded(op.block)),
                "a state that it writes must be read, and yielded",
            )
            for name, value in (*op.read_states.items(), *op.written_states.items()):
                state = find(tensor.StateOp, name)
                assert isinstance(state, tensor.StateOp)
                op.require(state.type == value.type.on(None), f"the state '{name}' is {state.type.short()}")
                op.require(not (state.constant and name in writes), f"'{name}' is constant")
        if isinstance(op, tensor.FuncOp | tensor.StateOp | kernel.KernelOp | buffer.ProcedureOp):
            op.require(
                (type(op), op.symbol.data) not in self._symbols, f"'{op.symbol.data}' is declared twice"
            )
            self._symbols[type(op), op.symbol.data] = op


def _nearest_place(op: Operation | None) -> Place | None:
    while op is not None and place_of(op) is None:
        op = op.parent_op()
    return op and place_of(op)
