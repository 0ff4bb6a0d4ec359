"""Code that the compiler calls, and does not write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from xdsl.ir import Attribute, Operation
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import (
    EffectInstance,
    MemoryEffect,
    MemoryReadEffect,
    MemoryWriteEffect,
)

from mlgraph.dialects.attributes import Ints, Text, Texts
from mlgraph.dialects.base import Op
from mlgraph.dialects.types import AnyValue, Buffer, BufferType, ScalarType


class _RoutineEffects(MemoryEffect):
    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        reads = MemoryReadEffect.get_effects(op)
        return reads if op.results else {*reads, *MemoryWriteEffect.get_effects(op)}


@irdl_op_definition
class RoutineOp(Op):
    """Calls a function of the target's prelude. One with a result writes no memory.

    `instance`, if given, is the macro call that defines it.
    """

    name = "mlg_kernel.routine"
    arguments = var_operand_def()
    returned = var_result_def(ScalarType)
    symbol = prop_def(Text)
    instance = opt_prop_def(Text)
    traits = traits_def(_RoutineEffects())

    def __init__(
        self, symbol: str, arguments: Sequence[AnyValue], types: Sequence[Attribute] = (), instance: str = ""
    ) -> None:
        self.define(arguments, types, symbol=Text(symbol), instance=Text(instance) if instance else None)


@irdl_op_definition
class VerbatimOp(Op):
    """The whole body of a kernel as C or CUDA text, with the name that it has for each buffer.

    Each text of the `preamble` stands at file scope, once, however many kernels need it.
    """

    name = "mlg_kernel.verbatim"
    arguments = var_operand_def(BufferType)
    names = prop_def(Texts)
    definitions = prop_def(Texts)
    source = prop_def(Texts)
    preamble = opt_prop_def(Texts)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(
        self, buffers: Sequence[Buffer], names: Texts, definitions: Texts, source: Texts,
        preamble: Texts | None = None,
    ) -> None:  # fmt: skip
        self.define(buffers, names=names, definitions=definitions, source=source, preamble=preamble)


@irdl_op_definition
class LibraryCallOp(Op):
    """The whole body of a kernel that a library runs, such as cuBLAS. The runtime knows each function.

    `keys` and `values` are its other arguments. If it needs a workspace, that is its last buffer.

    1. There is one value for each key.
    2. It stands alone in its kernel, and takes all of the kernel's buffers.
    """

    name = "mlg_kernel.library_call"
    buffers = var_operand_def(BufferType)
    library = prop_def(Text)
    function = prop_def(Text)
    keys = prop_def(Texts)
    values = prop_def(Ints)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(
        self, buffers: Sequence[Buffer], library: str, function: str, arguments: Mapping[str, int]
    ) -> None:
        keys, values = Texts(tuple(arguments)), Ints(tuple(arguments.values()))
        self.define(buffers, library=Text(library), function=Text(function), keys=keys, values=values)

    @property
    def arguments(self) -> dict[str, int]:
        return dict(zip(self.keys.data, self.values.data))

    def verify_(self) -> None:
        self.require(len(self.keys.data) == len(self.values.data), "give one value for each key")
        is_alone = self.parent and not self.prev_op and not self.next_op
        self.require(
            is_alone and self.parent and self.inputs == self.parent.args, "it must be a whole kernel"
        )
