"""`mlg_tensor`: whole-tensor operations on values. This is the dialect that other toolchains target."""

from xdsl.ir import Dialect

from mlgraph.dialects.attributes import Elements, Int, Ints, Text, Texts
from mlgraph.dialects.tensor.builder import Builder
from mlgraph.dialects.tensor.checks import AssertOp, CheckIndexOp
from mlgraph.dialects.tensor.collectives import CollectiveOp
from mlgraph.dialects.tensor.complex import ComplexOp, PartOp
from mlgraph.dialects.tensor.control import (
    CallLike,
    CallOp,
    CompositeOp,
    ForOp,
    FuncOp,
    IfOp,
    VmapOp,
    WhileOp,
    YieldOp,
)
from mlgraph.dialects.tensor.convolution import ConvolutionOp
from mlgraph.dialects.tensor.custom import CustomOp
from mlgraph.dialects.tensor.derivatives import GradOp, JacobianOp, JvpOp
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
    ArgReduceOp,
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
    Scan,
    ScanOp,
    SparseProductOp,
    TransferOp,
)
from mlgraph.dialects.tensor.settings import Settings
from mlgraph.dialects.tensor.state import StateOp
from mlgraph.dialects.types import TensorType

# fmt: off
__all__ = [
    "TENSOR", "ArgReduceOp", "ArgsortOp", "AssertOp", "BroadcastOp", "Builder", "CallLike", "CallOp",
    "CastOp", "CheckIndexOp", "CollectiveOp", "ComplexOp", "CompositeOp", "ConcatenateOp", "ConstantOp",
    "ContractOp", "ConvolutionOp", "CumsumOp", "CustomOp", "Elements", "EmptyOp", "ForOp", "FuncOp",
    "GatherOp", "GradOp", "IdentityOp", "IfOp", "Int", "Ints", "IotaOp", "JacobianOp", "JvpOp", "MapOp",
    "PadOp", "PartOp", "ReduceOp", "ReshapeOp", "Scan", "ScanOp", "ScatterOp", "Settings", "SliceOp",
    "SparseProductOp", "StateOp", "TensorType", "Text", "Texts", "TransferOp", "TransposeOp", "UpdateOp",
    "VmapOp", "WhileOp", "WindowOp", "YieldOp",
]

TENSOR = Dialect(
    "mlg_tensor",
    [
        StateOp, FuncOp, YieldOp, CallOp, CompositeOp, ForOp, WhileOp, IfOp, AssertOp, CheckIndexOp, GradOp,
        JvpOp, JacobianOp, VmapOp, CustomOp, ConstantOp, EmptyOp, IotaOp, MapOp, CastOp, ReduceOp,
        ArgReduceOp, ScanOp, CumsumOp, ArgsortOp, ContractOp, SparseProductOp, ReshapeOp, BroadcastOp,
        TransposeOp, SliceOp, UpdateOp, WindowOp, PadOp, ConcatenateOp, GatherOp, ScatterOp, IdentityOp,
        TransferOp, ComplexOp, PartOp, ConvolutionOp, CollectiveOp,
    ],
    [TensorType, Text, Texts, Int, Ints, Elements, Settings],
)
# fmt: on
