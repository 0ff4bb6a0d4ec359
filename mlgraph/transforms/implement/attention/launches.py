"""Replaces attention, or its gradient, by the launches of a schedule and the ops that merge their parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType

from xdsl.ir import Block

from mlgraph.core.target import TENSOR_CORES, Target
from mlgraph.dialects.attributes import Int
from mlgraph.dialects.elementwise import IS_NEEDED
from mlgraph.dialects.kernel import KernelOp, ScheduledOp
from mlgraph.dialects.tensor import CompositeOp, EmptyOp, TensorType, Text
from mlgraph.dialects.tensor.padding import Axes, masked
from mlgraph.dialects.types import BufferType, Value
from mlgraph.transforms.base import take_block
from mlgraph.transforms.implement.attention import cpu, gpu, tensor_cores
from mlgraph.transforms.implement.attention.masks import LiveBlocks, live_blocks
from mlgraph.transforms.implement.attention.problem import (
    SCORE_GRADIENT,
    WEIGHT,
    Attention,
    Diagonals,
    Product,
    Recipe,
    Whole,
)
from mlgraph.transforms.implement.attention.sweep import Sweep
from mlgraph.transforms.lower.gpu.warp import storage_of
from mlgraph.transforms.tensor.rewriter import Rewriter
from mlgraph.transforms.tensor.shifts import shift_for


def _read(rewriter: Rewriter, op: CompositeOp) -> Attention | None:
    if "shifted" not in op.settings:  # another composite of this name
        return None
    attention, widest = Attention(op), (gpu if op.value.type.device == "gpu" else cpu).WIDEST
    if max(attention.depth, attention.width) > widest:
        rewriter.run.remark("unfused", "attention", op, f"its heads are wider than {widest}")
        return None
    return attention if attention.is_elementwise else None


def _schedule_for(rewriter: Rewriter, attention: Attention) -> ModuleType:
    if attention.q.type.device != "gpu":
        return cpu
    if (format_ := tensor_cores.format_of(attention, rewriter.run.options)) is None:
        return gpu
    attention.keep_in_vectors(rewriter, storage_of(format_))
    rewriter.note(TENSOR_CORES, attention.op)
    return tensor_cores


def _live(rewriter: Rewriter, sweep: Sweep) -> LiveBlocks | None:
    return (
        live_blocks(rewriter, sweep.attention, sweep.tiling) if rewriter.run.allows("skip-blocks") else None
    )


def _launch(
    rewriter: Rewriter, sweep: Sweep, write: Callable[[KernelOp, Sweep, Target], None],
    results: Sequence[TensorType], widths: int,
) -> Sequence[Value]:  # fmt: skip
    """`widths` is the sum of those of its products. The count of operations leaves no block out."""
    a, types = sweep.attention, [*(each.type for each in sweep.sources), *results]
    kernel = KernelOp(Block(arg_types=map(BufferType.holding, types)))
    write(kernel, sweep, rewriter.run.options.target)
    facts = {
        "symbol": Text(a.op.symbol.data),
        "traffic": Int(sum(each.bytes for each in types)),
        "operations": Int(2 * a.batches * a.queries * a.keys * widths),
    }
    return rewriter.insert(
        ScheduledOp(sweep.sources, results, take_block(kernel), **facts, **kernel.properties)
    )


def _in_parts(value: Value, parts: int) -> TensorType:
    return value.type.shaped((parts, *value.type.shape))


def _with_hints(rewriter: Rewriter, a: Attention, result: Value) -> Value:
    """A result for each query. Its rows of padding are left as they were."""
    rows = Axes((a.batches, a.queries, a.keys), (a.batches, a.queries, result.type.shape[-1]), {0: 0, 1: 1})
    for extent in rows.moved(a.extents):
        result = masked(rewriter, result, extent, IS_NEEDED)
    return result


def attend(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    if (attention := _read(rewriter, op)) is None:
        return None
    schedule = _schedule_for(rewriter, attention)
    sweep = Sweep(attention, schedule.forward_tiling(attention, rewriter.run.options.target))
    sweep, parts = sweep._replace(live=_live(rewriter, sweep)), sweep.tiling.key_parts
    types = [_in_parts(each, parts) for each in op.outputs]
    results = _launch(rewriter, sweep, schedule.write_forward, types, attention.depth + attention.width)
    results = [_with_hints(rewriter, attention, each) for each in results]
    if parts == 1:
        return [rewriter.reshape(new, old.type.shape) for new, old in zip(results, op.outputs)]
    output, tops, *sums = results
    top = rewriter.reduce(tops, "max", [0])
    shift = rewriter.broadcast(shift_for(rewriter, top), tops.type.shape)
    scales = rewriter.map("exp", rewriter.map("subtract", tops, shift))
    output, *sums = (
        rewriter.reduce(
            rewriter.map("multiply", each, rewriter.broadcast(scales, each.type.shape)), "sum", [0]
        )
        for each in (output, *sums)
    )
    return [output, top, *sums]


def attend_backwards(rewriter: Rewriter, op: CompositeOp) -> Sequence[Value] | None:
    """Only the results that are used are computed. A sum along an axis is a product with ones."""
    if (attention := _read(rewriter, op)) is None:
        return None
    schedule = _schedule_for(rewriter, attention)
    recipes: list[Recipe] = [
        Product(SCORE_GRADIENT, False, attention.k),
        Product(SCORE_GRADIENT, True, attention.q),
        Product(WEIGHT, True, attention.d_output),
    ]
    for term, result in enumerate(op.outputs[3:], SCORE_GRADIENT + 1):
        queries, keys = result.type.shape[-2:]
        if (queries, keys) == (attention.queries, attention.keys):
            recipes.append(Whole(term))
        else:
            recipes.append(Diagonals(term) if keys > attention.keys else Product(term, keys > 1, None))
    wanted = {recipe: result for recipe, result in zip(recipes, op.outputs) if result.uses}

    made: dict[Recipe, Value] = {}
    tables: dict[tuple[int, ...], LiveBlocks | None] = {}
    for sweep in schedule.gradient_sweeps(attention, list(wanted), rewriter.run.options.target):
        tiling = sweep.tiling
        if tiling[:2] not in tables:
            tables[tiling[:2]] = _live(rewriter, sweep)
        types = [_in_parts(wanted[each], tiling.parts_of(each)) for each in sweep.recipes]
        # What is still to be added to is not rounded. A CPU's kernel adds to its results in memory.
        types = [x.typed(attention.dtype) if x.shape[0] > 1 or schedule is cpu else x for x in types]
        widths = attention.depth + attention.width + sum(each.width for each in sweep.products)
        results = _launch(
            rewriter, sweep._replace(live=tables[tiling[:2]]), schedule.write_gradient, types, widths
        )
        for recipe, parts in zip(sweep.recipes, results):
            made[recipe] = rewriter.cast(rewriter.reduce(parts, "sum", [0]), wanted[recipe].type.dtype)
    return [made.get(recipe) or rewriter.add(EmptyOp(old.type)) for recipe, old in zip(recipes, op.outputs)]
