"""`mlg_tensor`: whole-tensor operations on values. This is the dialect that other toolchains target."""

from xdsl.ir import Dialect

from mlgraph.dialects.attributes import Elements, Int, Ints, Text, Texts
from mlgraph.dialects.tensor.builder import Builder
from mlgraph.dialects.tensor.control import (
    AssertOp,
    CallOp,
    CheckIndexOp,
    CustomOp,
    ForOp,
    FuncOp,
    GradOp,
    IfOp,
    StateOp,
    WhileOp,
    YieldOp,
)
from mlgraph.dialects.tensor.movement import (
    BroadcastOp,
    ConcatenateOp,
    GatherOp,
    PadOp,
    ReshapeOp,
    ScatterOp,
    SliceOp,
    TransposeOp,
    UpdateOp,
    WindowOp,
)
from mlgraph.dialects.tensor.ops import (
    ArgsortOp,
    CastOp,
    ConstantOp,
    ContractOp,
    CumsumOp,
    EmptyOp,
    IdentityOp,
    IotaOp,
    MapOp,
    ReduceOp,
    SparseProductOp,
    TransferOp,
)
from mlgraph.dialects.types import TensorType

# fmt: off
__all__ = [
    "TENSOR", "ArgsortOp", "AssertOp", "BroadcastOp", "Builder", "CallOp", "CastOp", "CheckIndexOp",
    "ConcatenateOp", "ConstantOp", "ContractOp", "CumsumOp", "CustomOp", "Elements", "EmptyOp", "ForOp",
    "FuncOp", "GatherOp", "GradOp", "IdentityOp", "IfOp", "Int", "Ints", "IotaOp", "MapOp", "PadOp",
    "ReduceOp", "ReshapeOp", "ScatterOp", "SliceOp", "SparseProductOp", "StateOp", "TensorType", "Text",
    "Texts", "TransferOp", "TransposeOp", "UpdateOp", "WhileOp", "WindowOp", "YieldOp",
]

TENSOR = Dialect(
    "mlg_tensor",
    [
        StateOp, FuncOp, YieldOp, CallOp, ForOp, WhileOp, IfOp, AssertOp, CheckIndexOp, GradOp, CustomOp,
        ConstantOp, EmptyOp, IotaOp, MapOp, CastOp, ReduceOp, CumsumOp, ArgsortOp, ContractOp,
        SparseProductOp, ReshapeOp, BroadcastOp, TransposeOp, SliceOp, UpdateOp, WindowOp, PadOp,
        ConcatenateOp, GatherOp, ScatterOp, IdentityOp, TransferOp,
    ],
    [TensorType, Text, Texts, Int, Ints, Elements],
)
# fmt: on
