"""`mlg_kernel`: what one kernel does, in scalars.

After fusion a body says what to compute at one point of its domain, with `reduction` and `product` for the
work along an inner dimension. Lowering decides the order, and leaves `for` loops in their place.
"""

from xdsl.ir import Dialect

from mlgraph.dialects.kernel.calls import LibraryCallOp, RoutineOp, VerbatimOp
from mlgraph.dialects.kernel.control import (
    Combining,
    GuardOp,
    LoopOp,
    OnceOp,
    ProductOp,
    ReductionOp,
    Scalars,
    ScanStepOp,
    VoteOp,
    WhileOp,
    YieldOp,
    work_in,
    yielded,
)
from mlgraph.dialects.kernel.convolution import ConvolveOp
from mlgraph.dialects.kernel.indexed import IndexAttr, Indexed
from mlgraph.dialects.kernel.kernels import Body, FusedOp, KernelOp, ScheduledOp
from mlgraph.dialects.kernel.scalar import (
    AddressOp,
    ApplyOp,
    ConvertOp,
    EvaluateOp,
    FailOp,
    InsideOp,
    LiteralOp,
    LoadOp,
    LocalOp,
    ReportOp,
    StoreOp,
    WithinOp,
    is_hint,
)
from mlgraph.dialects.types import IndexType, ScalarType

# fmt: off
__all__ = [
    "KERNEL", "AddressOp", "ApplyOp", "Body", "Combining", "ConvertOp", "ConvolveOp", "EvaluateOp",
    "FailOp", "FusedOp", "GuardOp", "IndexAttr", "Indexed", "InsideOp", "KernelOp", "LibraryCallOp",
    "LiteralOp",
    "LoadOp", "LocalOp", "LoopOp", "OnceOp", "ProductOp", "ReductionOp", "ReportOp", "RoutineOp",
    "ScanStepOp", "ScheduledOp", "StoreOp", "VerbatimOp", "VoteOp", "WhileOp", "WithinOp", "YieldOp",
    "is_hint", "work_in", "yielded",
]

KERNEL = Dialect(
    "mlg_kernel",
    [
        FusedOp, ScheduledOp, KernelOp, LiteralOp, ApplyOp, ConvertOp, EvaluateOp, WithinOp, InsideOp,
        LoadOp, StoreOp, LocalOp, AddressOp, FailOp, ReportOp, YieldOp, GuardOp, LoopOp, WhileOp, OnceOp,
        VoteOp, ReductionOp, ScanStepOp, ProductOp, ConvolveOp, RoutineOp, VerbatimOp, LibraryCallOp,
    ],
    [ScalarType, IndexType, IndexAttr, Scalars],
)
# fmt: on
