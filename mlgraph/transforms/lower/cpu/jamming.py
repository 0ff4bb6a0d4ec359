"""Runs several vectors through a long chain of operations side by side: unroll and jam.

Each operation of a simulator's step waits for the last, and a core cannot see far enough ahead to start on
the next vector meanwhile. With four vectors interleaved, Runge-Kutta on Zen 3 takes 0.57 of the time.
"""

from __future__ import annotations

from xdsl.ir import Block

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import captures, erase, nested_ops, ops_of
from mlgraph.dialects.elementwise import FUNCTIONS
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import ApplyOp, LoopOp
from mlgraph.dialects.types import AnyValue
from mlgraph.transforms.base import move_before
from mlgraph.transforms.kernel.accesses import accesses
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.kernel.costs import operations_in

COPIES = 4
JAMMED_LANES = 16 * COPIES  # so that each copy gets whole vectors
SHORTEST_CHAIN = 12  # cheap operations. A core looks past a shorter one.
LARGEST_JAMMED = 160  # cheap operations, since each copy costs the C compiler time


def jam_long_chains(block: Block) -> None:
    for op in list(nested_ops(block)):
        if isinstance(op, LoopOp) and op.mode == Text("vector"):
            is_wide = op.variable.type.size >= JAMMED_LANES and len(op.limits) < 2
            is_small = operations_in(op.block, weighted=True) <= LARGEST_JAMMED
            waits_for_memory = bool(accesses(op.block))  # which more streams only make worse
            if is_wide and is_small and not waits_for_memory and _longest_chain(op.block) >= SHORTEST_CHAIN:
                _jam(op)


def _longest_chain(block: Block) -> int:
    lengths: dict[AnyValue, int] = {}
    for op in ops_of(block):
        cost = FUNCTIONS[op.fn.data].cost if isinstance(op, ApplyOp) else 0
        lengths.update(
            dict.fromkeys(op.results, cost + max((lengths.get(x, 0) for x in op.inputs), default=0))
        )
    return max(lengths.values(), default=0)


def _jam(loop: LoopOp) -> None:
    """The lanes that do not fill all the copies follow in a plain loop."""
    size, main, *copies = loop.variable.type.size, *(KernelBuilder(Block()) for _ in range(1 + COPIES))
    for builder in (main, *copies):
        builder.values.update((each, each) for each in captures([loop.block]))
    lanes = Index(size)
    if loop.limits:
        lanes = main.as_index(main.apply("minimum", *loop.limits, main.literal(size, "i64")), size + 1)
    share = main.named(lanes // JAMMED_LANES, size // JAMMED_LANES + 1) * (JAMMED_LANES // COPIES)
    with main.loop(share.bounds[1], "vector", share) as lane:
        for number, builder in enumerate(copies):
            builder.block, builder.indices[loop.variable] = (
                main.block,
                main.named(share * number + lane, size),
            )
        for op in ops_of(loop.block):
            for builder in copies:
                builder.copy(op)
    if loop.limits or size % JAMMED_LANES:
        with main.span(main.evaluate(share * COPIES), main.evaluate(lanes), size, "vector") as lane:
            main.indices[loop.variable] = lane
            main.copy_all(ops_of(loop.block))
    for op in ops_of(main.block):
        move_before(op, loop)
    erase(loop)
