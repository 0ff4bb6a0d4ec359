"""Writes the kernel for a loop, and the steps that launch it in the loop's place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.dialects.attributes import Elements, Int, Ints, Text
from mlgraph.dialects.base import Op, erase, nested_ops, position_of
from mlgraph.dialects.buffer import CopyOp, DataOp, LaunchOp, RepeatOp, RepeatWhileOp, TemporaryOp
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import KernelOp, StoreOp, VoteOp
from mlgraph.dialects.locations import fuse_locations, origins_of, split_location
from mlgraph.dialects.types import Buffer, BufferType
from mlgraph.transforms.base import insert_like, move_before
from mlgraph.transforms.kernel.builder import remove_unused
from mlgraph.transforms.kernel.costs import steps_of
from mlgraph.transforms.loops.body import Body
from mlgraph.transforms.loops.control import Chunk, write_bounded, write_until_stopped
from mlgraph.transforms.loops.layout import Layout
from mlgraph.transforms.loops.nest import Branch, is_unbounded, pausing_loops, trips, walk


class Outliner:
    def __init__(self, op: Op, layout: Layout) -> None:
        self._op, self._layout, self._body = op, layout, Body(layout)
        self._snapshots: dict[Buffer, Buffer] = {}
        loop = layout.loop
        self.chunks: int | None = None  # if their number is known
        self._fuel = layout.chunk_work
        self._counted = (
            loop.control if isinstance(loop.control, int) else 1
        )  # iterations in a launch's figures
        if isinstance(loop.control, int) and not is_unbounded(loop):
            work = layout.work(*loop.body)
            self.chunks = -(-loop.control // max(1, self._fuel // work))
            self._counted = -(-loop.control // self.chunks)
            self._fuel = self._counted * work

    def replace_loop(self, symbol: str) -> KernelOp:
        private = {*self._layout.registers, *self._layout.local} - self._layout.scratch
        carries = [each for each in self._layout.written if each in private]
        if (flags := self._layout.loop.flags) and self._layout.rows.total > 1:
            repeats: int | Buffer = self._write_running_rows(carries, flags)
        else:
            repeats = self._write_whole(carries) if self.chunks == 1 else self._write_chunk(carries)
        kernel = self._kernel(symbol)
        self._launch(symbol, repeats)
        erase(self._op)
        return kernel

    def _write_whole(self, carries: list[Buffer]) -> int:
        with self._holding(carries, kept=[each for each in carries if _is_used_after(each, self._op)]):
            write_bounded(self._body, [self._layout.loop])
        return 1

    def _write_chunk(self, carries: list[Buffer]) -> int | Buffer:
        """Gives the number of launches, or else the flag that asks for another."""
        body, loop = self._body, self._layout.loop
        loops = [loop, *pausing_loops(*loop.body)]
        progress = self._variable([0] * (1 + len(loops)), "i64")
        with self._holding([*carries, progress], kept=[*carries, progress]):
            is_unfinished = Chunk(body, loops, progress, self._fuel).write(loop)
        if self.chunks:
            return self.chunks
        body.store_outside(is_unfinished, flag := self._variable([True], "bool"), Index())
        return flag

    def _write_running_rows(self, carries: list[Buffer], flags: Buffer) -> Buffer:
        """The flags themselves ask for another launch, in which a row that has stopped only reads its own."""
        body = self._body
        is_running = body.add(VoteOp(body.any_of(flags, is_held=False)))
        with body.rest_when(is_running), self._holding(carries, kept=carries):
            write_until_stopped(body, self._layout.loop, flags, self._fuel)
        return flags

    @contextmanager
    def _holding(self, buffers: list[Buffer], kept: list[Buffer]) -> Iterator[None]:
        """Each row works on its own copy of the buffers, and puts back those that are kept."""
        for each in buffers:
            self._body.copy_in(each, self._snapshot(each) if each in kept else each)
        yield
        for each in kept:
            self._body.copy_out(each)

    def _variable(self, start: list[int], dtype: str) -> Buffer:
        (data,) = insert_like(DataOp(Elements.of(start, dtype), self._layout.device), self._op)
        (variable,) = insert_like(TemporaryOp(data.type), self._op)
        insert_like(CopyOp(data, variable, "it starts as a constant"), self._op)
        return variable

    def _snapshot(self, buffer: Buffer) -> Buffer:
        """The first row may have stored a shared buffer's last value before the last row loads its first."""
        rows = self._layout.rows
        if rows.total == 1 or buffer in rows.strides:
            return buffer
        self._snapshots[buffer] = TemporaryOp(BufferType.holding(buffer.type)).value
        return self._snapshots[buffer]

    def _kernel(self, symbol: str) -> KernelOp:
        body, loop = self._body, self._layout.loop
        remove_unused(body.entry)
        body.hint_rows()
        for buffer, argument in list(body.arguments.items()):
            if not argument.uses:
                body.entry.erase_arg(body.entry.args[position_of(body.arguments.pop(buffer))])
        stored = {op.buffer for op in nested_ops(body.entry) if isinstance(op, StoreOp)}
        operations = sum(times * each.points * each.operations for each, times in trips(*loop.body))
        varies = is_unbounded(loop) or any(isinstance(each, Branch) for each in walk(loop))
        return KernelOp(
            body.entry,
            symbol=Text(symbol),
            device=Text(self._layout.device),
            written=Ints(tuple(n for n, each in enumerate(body.arguments.values()) if each in stored)),
            traffic=Int(self._traffic()),
            operations=Int(operations * self._counted),
            work_varies=Int(1) if varies else None,
            holds=Text("loop" if self.chunks == 1 else "chunk"),
        )

    def _traffic(self) -> int:
        """What stays in memory and is written moves in every iteration, and the rest at most once."""
        layout, counts = self._layout, Counter[Buffer]()
        for launch, times in trips(*layout.loop.body, times=self._counted):
            touched = Counter[tuple[Buffer, type]]()
            for op, buffer in launch.accesses:
                steps = prod(steps_of(each) for each in launch.sums if each.is_ancestor(op))
                touched[buffer, type(op)] += launch.points * steps
            for (buffer, _), count in touched.items():
                counts[buffer] += times * min(count, buffer.type.size)
        moving = set(layout.written) - {*layout.registers, *layout.local}
        return sum(
            item_size(each.type.dtype)
            * (counts[each] if each in moving else min(counts[each], each.type.size))
            for each in self._body.arguments
        )

    def _launch(self, symbol: str, repeats: int | Buffer) -> None:
        op, buffers = self._op, list(self._body.arguments)
        steps: list[Op] = [
            CopyOp(buffer, snapshot, "each row of a loop starts from what they all share")
            for buffer, snapshot in self._snapshots.items()
            if snapshot in buffers
        ]
        for each in (*self._snapshots, *buffers):
            if isinstance(each.owner, Op) and not each.owner.parent:
                move_before(each.owner, op)
        for step in steps:
            step.location = op.location
        steps.append(self._located(LaunchOp(symbol, buffers)))
        if self.chunks == 1:
            for step in steps:
                move_before(step, op)
        elif isinstance(repeats, int):
            insert_like(RepeatOp(repeats, Block(steps)), op)
        else:
            insert_like(RepeatWhileOp(repeats, Block(steps)), op)

    def _located(self, launch: LaunchOp) -> LaunchOp:
        """A loop's own line only keeps the books, so it takes no share of the work that it is fused with."""
        headers = {x.place for each in self._op.walk() if each.regions for x in origins_of(each.location)}
        weights, locations = Counter[object](), list[LocationAttr]()
        for each, times in trips(*self._layout.loop.body):
            parts = {origins_of(x)[0]: x for x in split_location(each.op.location)}
            own = [origin for origin in parts if origin.place not in headers] or list(parts)
            locations += parts.values()
            for place, backward in own:
                weights[place.file, place.line, backward] += -(-times * each.points * each.work // len(own))
        launch.location = fuse_locations([self._op.location, *locations])
        lines = [(place.file, place.line, backward) for place, backward in origins_of(launch.location)]
        total = max(1, weights.total())
        launch.properties["weights"] = Ints(tuple(-(-weights[each] * 10**6 // total) for each in lines))
        return launch


def _is_used_after(buffer: Buffer, loop: Op) -> bool:
    block = loop.parent
    if block is None or not isinstance(buffer.owner, TemporaryOp) or buffer.owner.parent is not block:
        return True
    users = (block.find_ancestor_op_in_block(use.operation) for use in buffer.uses)
    return any(user is not None and loop.is_before_in_block(user) for user in users)
