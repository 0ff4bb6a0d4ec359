"""The schedule for `argsort`: a stable merge sort, whose bodies are the files beside this one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mlgraph.core.elements import C_TYPES
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import ArgsortOp
from mlgraph.dialects.tensor.ops import is_argsort
from mlgraph.dialects.types import Value
from mlgraph.transforms.implement.implementation import Implementation
from mlgraph.transforms.kernel.scheduled import Grid, Source, Tasks, kernel_from_text
from mlgraph.transforms.tensor.rewriter import Rewriter

SPAN = 2048  # elements that one CPU task, or one GPU block, sorts at least


def sort_by_merging(rewriter: Rewriter, op: Op) -> Value | None:
    if not is_argsort(op):
        return None
    (keys,), type_ = op.inputs, op.value.type
    length = type_.shape[-1]
    rows = type_.size // length

    def kernel(file: str, operands: Sequence[Value], names: str, launch: Tasks | Grid, **sizes: int) -> Value:
        constants = {"rows": rows, "length": length, **sizes}
        definitions = [f"const i64 {name} = {number};" for name, number in constants.items()]
        definitions.append(f"typedef {C_TYPES[keys.type.dtype]} key;")
        text = Path(__file__).with_name(file).read_text(encoding="utf-8")
        source = Source(text, names.split(), definitions, file)
        results = [type_] * (len(source.names) - len(operands))
        return rewriter.add(kernel_from_text("argsort", "sort", operands, results, source, launch))

    if type_.device != "gpu":
        share = max(1, SPAN // length)
        return kernel("sort.c", [keys], "keys order spare", Tasks(-(-rows // share)), share=share)
    has_enough_rows = 2 * rows >= rewriter.run.options.target.busy_blocks
    span = length if has_enough_rows or length <= 2 * SPAN else SPAN
    grid = Grid.of(min(rows * -(-length // span), 2**31 - 1), min(1024, -(-span // 32) * 32))
    order = kernel("sort.cuh", [keys], "keys order spare", grid, span=span)
    while span < length:
        order = kernel(
            "merge.cuh", [keys, order], "keys runs order", Grid.of(-(-type_.size // 256), 256), span=span
        )
        span *= 2
    return order


IMPLEMENTATIONS = (
    Implementation(
        "merge-sort", "sort with a merge sort, and not a sorting network", "argsort", sort_by_merging
    ),
    Implementation(None, "sort with a merge sort", ArgsortOp, sort_by_merging),
)
