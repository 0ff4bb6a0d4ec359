"""The schedules for the composites `sort` and `argsort`. Both are stable, and put NaN last.

A very short row is sorted in registers, by ops that a loop's kernel can take in. Any other is sorted as
integer codes (`codes.h`), by a merge sort. That is n log n whatever the data, and the shape alone
says how to share it out.
"""

from __future__ import annotations

from mlgraph.core.elements import is_half
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import ArgsortOp, CompositeOp
from mlgraph.dialects.tensor.ops import is_argsort
from mlgraph.dialects.types import Value
from mlgraph.transforms.implement.implementation import Implementation
from mlgraph.transforms.implement.sorting.cpu import sort_on_cpu
from mlgraph.transforms.implement.sorting.gpu import argsort_on_gpu
from mlgraph.transforms.implement.sorting.unrolled import LONGEST_UNROLLED, sort_unrolled
from mlgraph.transforms.tensor.rewriter import Rewriter


def _is_sort(op: Op) -> bool:
    """A composite of that name with other settings or types means something else."""
    return (
        isinstance(op, CompositeOp)
        and (op.symbol.data, op.settings, len(op.inputs)) == ("sort", {"batched": True}, 1)
        and op.result_types == (op.inputs[0].type,)
        and bool(op.value.type.shape)
    )


def _unrolled(rewriter: Rewriter, op: Op) -> Value | None:
    if (is_argsort(op) or _is_sort(op)) and op.value.type.shape[-1] <= LONGEST_UNROLLED:
        return sort_unrolled(rewriter, op.inputs[0], is_argsort(op))
    return None


def _merged(rewriter: Rewriter, op: Op) -> Value | None:
    """On a GPU, `sort` is left to its decomposition, which gathers by `argsort`."""
    on_gpu, keys = op.outputs[0].type.device == "gpu", op.inputs[0]
    if not is_argsort(op) and (on_gpu or not _is_sort(op)):
        return None
    keys = rewriter.cast(keys, "f32") if is_half(keys.type.dtype) else keys
    ordered = argsort_on_gpu(rewriter, keys) if on_gpu else sort_on_cpu(rewriter, keys, is_argsort(op))
    return rewriter.cast(ordered, op.value.type.dtype)


IMPLEMENTATIONS = (
    *(
        Implementation(name, purpose, composite, build)
        for name, purpose, build in (
            ("unroll-sort", "sort very short rows in registers", _unrolled),
            ("merge-sort", "sort with a merge sort, and not a sorting network", _merged),
        )
        for composite in ("sort", "argsort")
    ),
    Implementation(None, "sort with a merge sort", ArgsortOp, _merged),
)
