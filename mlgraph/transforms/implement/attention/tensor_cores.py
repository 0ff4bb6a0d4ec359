"""Attention on a GPU's tensor cores, in the manner of FlashAttention-2. See `gpu_block` for the arithmetic.

A warp has rows of its own, and holds their operands in registers from the start. Its scores are the sums of
`mma`. The weights take their place, and are rounded there to be the left operand of the next product. So only
the streamed rows pass through shared memory, where the next live block arrives while one is multiplied.

Registers set the sizes. A warp takes 32 rows if they fit, since each load from shared memory then serves
twice as many products. It goes through a block in as few tiles as fit beside those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mlgraph.core.elements import is_half, item_size
from mlgraph.core.target import Target
from mlgraph.dialects.gpu import VECTOR_BYTES, WARP, AwaitCopiesOp, CommitCopiesOp, CopyAsyncOp
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, KernelOp, LiteralOp, RoutineOp
from mlgraph.dialects.module import Options
from mlgraph.dialects.types import Scalar, Value
from mlgraph.transforms.implement.attention import gpu
from mlgraph.transforms.implement.attention.gpu_block import BlockWriter, Tile, tiling_of
from mlgraph.transforms.implement.attention.problem import Attention, Recipe, Tiling
from mlgraph.transforms.implement.attention.sweep import Sweep
from mlgraph.transforms.lower.gpu.thread import ceil_div, power_of_two
from mlgraph.transforms.lower.gpu.warp import STEP, SharedTile, Sums, Warp, format_for, padded, storage_of

WIDEST_BYTES = 256  # of a head
FEWEST_QUERIES = 16  # with fewer, the time goes to reading the keys
WARPS = 4
LONGEST_BLOCK = 64  # of streamed rows
SHARED_BYTES = 48 << 10
# Of a thread's 255 registers, those for tiles. The work on each score needs the rest, or NVRTC spills.
TILE_REGISTERS, BESIDE_LOADS, BESIDE_COSTLY_WORK = 160, 128, 96

# One instruction each. The exponential is within a few last bits, and the maximum keeps a NaN as ours does.
_QUICK = {
    "exp": "MLG_INLINE f32 mlg_quick_exp(f32 x) {\n"
    '    f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f)); return y;\n}',
    "maximum": "MLG_INLINE f32 mlg_quick_maximum(f32 x, f32 y) {\n"
    '    f32 z; asm("max.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y)); return z;\n}',
}


def format_of(attention: Attention, options: Options) -> str | None:
    """The format in which tensor cores may take all its products, if they suit it."""
    dtypes = {each.type.dtype for each in (attention.q, attention.k, attention.v)}
    format_ = format_for(attention.half if dtypes == {attention.half} else attention.dtype, options)
    if format_ is None or attention.queries < FEWEST_QUERIES:
        return None
    if format_ == "tf32" and any(map(is_half, dtypes)):  # it would need a widened copy
        return None
    sizes = [each * item_size(storage_of(format_)) for each in (attention.depth, attention.width)]
    return format_ if all(each % VECTOR_BYTES == 0 and each <= WIDEST_BYTES for each in sizes) else None


def _whole_steps(size: int) -> int:
    return ceil_div(size, STEP) * STEP


def _operands(sweep: Sweep) -> tuple[list[Value], list[Value]]:
    """The matrices whose rows are held, and those that stream."""
    a = sweep.attention
    if not sweep.recipes:
        return [a.q], [a.k, a.v]
    held, streamed = ([a.q, a.d_output], [a.k, a.v])[:: -1 if sweep.owns_keys else 1]
    return held[: 1 + sweep.needs_d_weights], streamed


def _held_registers(sweep: Sweep) -> int:
    """What a thread keeps throughout, for each 16 rows of its warp."""
    widths = (
        [each.width for each in sweep.products if each.operand] if sweep.recipes else [sweep.attention.width]
    )
    words = [_whole_steps(x.type.shape[-1]) * item_size(x.type.dtype) // 4 for x in _operands(sweep)[0]]
    return STEP * (sum(words) + sum(map(_whole_steps, widths))) // WARP


class _Sizes(NamedTuple):
    warps: int
    warp_rows: int
    columns: int  # of a block
    tile_columns: int

    @staticmethod
    def of(sweep: Sweep) -> _Sizes:
        a, held = sweep.attention, _held_registers(sweep)
        owned, streamed = a.owned_and_streamed(sweep.owns_keys)
        line = sum(padded(_whole_steps(x), a.q.type.dtype) for x in (a.depth, a.width))
        lines = power_of_two(SHARED_BYTES // (line * item_size(a.q.type.dtype)) + 1) // 2
        columns = min(LONGEST_BLOCK, lines // 2, power_of_two(_whole_steps(streamed)))
        for_scores = STEP * STEP // WARP * max(1 + sweep.needs_d_weights, len(sweep.terms))  # of 16 by 16
        registers = (
            BESIDE_COSTLY_WORK if a.is_costly else BESIDE_LOADS if a.reads_for_scores else TILE_REGISTERS
        )
        is_tall = 2 * (held + for_scores) <= registers and min(lines, owned) >= 2 * STEP * WARPS
        steps = 2 if is_tall else 1
        fitting = max(1, (registers // steps - held) // for_scores)
        tile_columns = min(columns, STEP * power_of_two(fitting + 1) // 2)
        return _Sizes(min(WARPS, power_of_two(ceil_div(owned, STEP))), STEP * steps, columns, tile_columns)


def _tiled(sweep: Sweep, target: Target) -> Sweep:
    warps, warp_rows, columns, _ = _Sizes.of(sweep)
    wanted = 2 * target.busy_blocks * WARPS // warps  # a multiprocessor has registers for eight warps
    return sweep._replace(
        tiling=tiling_of(sweep.attention, sweep.owns_keys, warps * warp_rows, columns, wanted)
    )


def forward_tiling(attention: Attention, target: Target) -> Tiling:
    return _tiled(Sweep(attention, Tiling(0, 0)), target).tiling


def gradient_sweeps(attention: Attention, recipes: Sequence[Recipe], target: Target) -> list[Sweep]:
    """Those of the plain schedule, which keeps the sums of diagonals."""
    sweeps = []
    for sweep in gpu.gradient_sweeps(attention, recipes, target):
        if sweep.sums_diagonals:
            sweeps.append(sweep)
        elif _held_registers(sweep) > TILE_REGISTERS:  # so each result takes a kernel
            sweeps += [_tiled(sweep._replace(recipes=[each]), target) for each in sweep.recipes]
        else:
            sweeps.append(_tiled(sweep, target))
    return sweeps


class _Writer(BlockWriter):
    row_threads, run, starts_with_last = 4, 2, True

    def __init__(self, kernel: KernelOp, sweep: Sweep) -> None:
        self._sizes = sizes = _Sizes.of(sweep)
        super().__init__(kernel, sweep, sizes.warps * WARP)
        thread, dtype = self.builder, sweep.attention.q.type.dtype
        self._warp = warp = Warp(thread, dtype if is_half(dtype) else "tf32")
        self.row_share = sizes.warp_rows // 8

        held, self._streamed = _operands(sweep)
        lines = max(self.rows, 2 * self.columns)
        pitches = [padded(_whole_steps(each.type.shape[-1]), dtype) for each in self._streamed]
        self._shared = [SharedTile(thread.shared(dtype, lines * x), Index(), x) for x in pitches]
        self._line = Index()  # of those, where the present tile's rows start

        self._start_copies(held, self.top, self.rows, Index())
        self._finish_copies()
        self._held = {
            matrix: warp.hold(
                shared.moved(warp.number * sizes.warp_rows, Index()),
                sizes.warp_rows,
                _whole_steps(matrix.type.shape[-1]),
            )
            for matrix, shared in zip(held, self._shared)
        }

    def _start_copies(self, matrices: Sequence[Value], first: Index, count: int, line: Index) -> None:
        """Of some rows, to shared memory from a line on. Its padding, and all beyond a matrix, is 0."""
        thread = self.builder
        for matrix, shared in zip(matrices, self._shared):
            (rows, width), length = matrix.type.shape[-2:], VECTOR_BYTES // item_size(matrix.type.dtype)
            vectors = _whole_steps(width) // length
            with self.dealt(count * vectors, "unroll") as number:
                i, j = thread.coordinates(number, (count, vectors))
                is_real = self._are_within((first + i, rows), (j * length, width))
                to = thread.add(AddressOp(shared.buffer, shared.at(line + i, j * length)))
                source, index, tests = self.vector_in_memory(matrix, first + i, j)
                thread.insert(CopyAsyncOp(to, thread.all_of([is_real, *tests]) or is_real, source, index))
        thread.insert(CommitCopiesOp())

    def _finish_copies(self) -> None:
        self.builder.insert(AwaitCopiesOp())
        self.builder.barrier()

    def _are_within(self, *bounds: tuple[Index, int]) -> Scalar:
        return self.builder.test(*bounds) or self.builder.literal(True, "bool")

    def row(self, i: Index) -> Index:
        return self.top + self._warp.number * self._sizes.warp_rows + self._warp.row(i)

    def column(self, tile: Tile, j: Index) -> Index:
        return self._warp.column(j)

    def tile(self, width: int | None = None) -> Tile:
        sums = self._warp.zeros(self._sizes.warp_rows, _whole_steps(width or self._sizes.tile_columns))
        return Tile(sums.registers, sums.columns, sums.share[1])

    def _sums(self, tile: Tile) -> Sums:
        return Sums(tile.buffer, self._sizes.warp_rows, tile.columns)

    @contextmanager
    def streaming(self) -> Iterator[Index]:
        """Each live block starts its own copy, and then works on the one before. An extra step ends the last.

        Its barrier shows that the one before has arrived, and that no warp still reads the half to be filled.
        """
        thread, count, needed = self.builder, self.column_blocks, self.needed_blocks
        none, one = thread.literal(-1, "i32"), thread.literal(1, "i32")
        state = [none, one]  # the block that is on its way, and the half that it goes to
        limit = (needed + (2 * self.parts - 1) - self.part) // self.parts
        with thread.loop(ceil_div(count, self.parts) + 1, limit=limit, carrying=[state]) as step:
            block = step * self.parts + self.part
            is_real = self._are_within((needed - 1 - block if needed.terms else block, count))
            is_due = [thread.literal(True, "bool")]
            with thread.when(is_real, [is_due]):
                is_due[0] = self.is_live(*(self.block, block)[:: self.order])
            with thread.when(is_due[0], [state]):
                arrived, half = state[0], thread.as_index(state[1], 2)
                self._finish_copies()
                with thread.when(is_real):
                    first, line = thread.named(block, count) * self.columns, (Index(1) - half) * self.columns
                    self._start_copies(self._streamed, first, self.columns, line)
                state[:] = thread.convert(thread.evaluate(block), "i32"), thread.apply("xor", state[1], one)
                with (
                    thread.when(thread.apply("not_equal", arrived, none)),
                    thread.loop(self.columns // self._sizes.tile_columns, "rolled") as tile,
                ):
                    self._line = half * self.columns + tile * self._sizes.tile_columns
                    yield thread.as_index(arrived, count) * self.columns + tile * self._sizes.tile_columns

    def _rows_of(self, matrix: Value) -> SharedTile:
        return self._shared[self._streamed.index(matrix)].moved(self._line, Index())

    def scores(self, of_queries: Value, of_keys: Value, first: Index) -> Tile:
        held, streamed = (of_queries, of_keys)[:: self.order]
        tile, depth = self.tile(), _whole_steps(held.type.shape[-1])
        self._warp.multiply(self._sums(tile), self._held[held], self._rows_of(streamed), depth)
        return tile

    def accumulate(self, sums: Tile, weights: Tile, matrix: Value, first: Index) -> None:
        right = self._rows_of(matrix)._replace(is_transposed=True)
        self._warp.multiply(self._sums(sums), self._sums(weights), right, weights.columns)

    @contextmanager
    def at_score(self, row: Index, column: Index, values: list[Scalar]) -> Iterator[Index]:
        """Beyond the edge it works on the last real score, since a branch for each would cost more."""
        thread, outside = self.builder, list(values)
        point = self._clamped(row, self.owned), self._clamped(column, self.streamed)
        yield self.position(*point[:: self.order])
        if (is_real := thread.test((column, self.streamed))) is not None:
            values[:] = [thread.apply("where", is_real, *pair) for pair in zip(values, outside)]

    def _clamped(self, index: Index, size: int) -> Index:
        if index.bounds[1] < size:
            return index
        thread = self.builder
        x, last = thread.convert(thread.evaluate(index), "i32"), thread.literal(size - 1, "i32")
        return thread.as_index(thread.apply("minimum", x, last), size)

    def on_scores(self, fn: str, *operands: Scalar) -> Scalar:
        """Each instruction here costs as much as a score's products, and their rounding hides a last bit."""
        thread, last = self.builder, operands[-1]
        if last.type.dtype == "f32" and fn in _QUICK:
            return thread.add(RoutineOp(f"mlg_quick_{fn}", operands, [last.type], _QUICK[fn]))
        if (
            fn == "divide"
            and isinstance(last.owner, LiteralOp)
            and 1e-30 < abs(last.owner.number.array[0]) < 1e30
        ):
            inverse = thread.literal(1 / last.owner.number.array[0], last.type.dtype)
            return thread.apply("multiply", operands[0], inverse)
        return thread.apply(fn, *operands)


def write_forward(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    _Writer(kernel, sweep).write_forward()


def write_gradient(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    if sweep.sums_diagonals:
        gpu.write_gradient(kernel, sweep, target)
    else:
        _Writer(kernel, sweep).write_gradient()
