"""The declaration of a state."""

from __future__ import annotations

from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    traits_def,
)

from mlgraph.core.signature import FileArray, StateDeclaration
from mlgraph.dialects.attributes import Elements, Int, Text, Texts
from mlgraph.dialects.base import Op, Symbol
from mlgraph.dialects.types import TensorType


@irdl_op_definition
class StateOp(Op):
    """Declares a tensor that persists between calls.

    It starts as `fill`, as an array in a `file` (path and key), or else as its initialiser computes.

    1. Its name is unique in the module, and a `constant` one is never written.
    2. Its type has no device. `fill` has its element type, and holds one number or all of them.
    3. It has at most one of `fill` and `file`.
    """

    name = "mlg_tensor.state"
    traits = traits_def(Symbol())
    symbol = prop_def(Text)
    type = prop_def(TensorType)
    fill = opt_prop_def(Elements)
    file = opt_prop_def(Texts)
    constant = opt_prop_def(Int)

    def __init__(self, state: StateDeclaration) -> None:
        self.define(
            symbol=Text(state.name),
            type=TensorType.of(state.dtype, state.shape),
            fill=None if state.fill is None else Elements((state.dtype, state.fill)),
            file=Texts(tuple(state.file)) if state.file else None,
            constant=Int(1) if state.constant else None,
        )

    @staticmethod
    def of(name: str, type_: TensorType, values: object = 0) -> StateOp:
        """A state that starts as one number everywhere, or as an array."""
        fill = Elements.of(values, type_.dtype).data[1]
        return StateOp(StateDeclaration(name, type_.dtype, type_.shape, fill))

    def verify_(self) -> None:
        self.require(self.type.device is None, "a state's type has no device")
        self.require(not (self.fill and self.file), "give 'fill' or 'file', not both")
        self.require(not self.file or len(self.file.data) in (1, 2), "'file' is a path and a key")
        if self.fill:
            self.require(self.fill.dtype == self.type.dtype, "'fill' must have the state's element type")
            self.require(self.fill.array.size in (1, self.type.size), "give one element or all of them")

    @property
    def declaration(self) -> StateDeclaration:
        fill = self.fill.data[1] if self.fill else None
        file = FileArray(*self.file.data) if self.file else None
        return StateDeclaration(
            self.symbol.data, self.type.dtype, self.type.shape, fill, file, bool(self.constant)
        )
