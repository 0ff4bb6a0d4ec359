"""Decides which values are fusion roots: computed in their own right, and not inside each reader.

Reductions, scans, scatters, products and checks always are. For the rest, one backward walk keeps the
accesses of each value: which root reads it, at which index, how often and how much of it. A value with no
reason to be stored hands its accesses on to its operands, through the index arithmetic of any view:

    y = exp(x);  z = y[0::2] + y[1::2]       z reads y at 2i and 2i + 1, so z reads x there

`_reason_to_store` is the cost model, and `explain` shows what it says. Every choice gives the same values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from math import prod
from typing import Literal, NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import is_half, item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import Op, arguments_of, ops_of
from mlgraph.dialects.elementwise import COSTLY, MODERATE
from mlgraph.dialects.index import Index, Quotient, Symbol, flatten
from mlgraph.dialects.kernel import Body
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    AssertOp,
    BroadcastOp,
    CastOp,
    CheckIndexOp,
    CollectiveOp,
    ConcatenateOp,
    ConstantOp,
    ContractOp,
    ConvolutionOp,
    EmptyOp,
    FuncOp,
    GatherOp,
    IotaOp,
    MapOp,
    PadOp,
    ReduceOp,
    ReshapeOp,
    Scan,
    ScatterOp,
    SparseProductOp,
    TransferOp,
    TransposeOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import View, users_of, without_reshapes
from mlgraph.dialects.tensor.ops import Primitive, half_behind, uniform_value
from mlgraph.dialects.tensor.padding import Extents, is_padding_mask, mask_of
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.fuse.reordered import convolution_of
from mlgraph.transforms.fuse.windows import reads_windows, unrolled_taps
from mlgraph.transforms.kernel import views
from mlgraph.transforms.kernel.hints import idle_terms
from mlgraph.transforms.tensor.affine import taking_apart
from mlgraph.transforms.tensor.effects import overwritten_by
from mlgraph.transforms.tensor.extents import Reach

HEAVIEST_ROOT = 96  # ops recomputed inside one root
MOST_GUARDED_PIECES = 3  # of a concatenation that is read through, and not stored
MOST_COPIED_OPS = 96  # that reading a value in parts may add to the code: about a kernel's time to compile
TOLERATED_OVERLAP = 1 / 16  # of the parts. So much of even a costly function takes less time than a store
DEEPEST_LIGHT = 6  # cheap ops in a row that are computed again sooner than stored
LONGEST_TURN = 4  # elements, in which each piece of an interleaving concatenation comes once
CACHE_LINE = 64  # bytes
ACROSS_ROWS = 1.25  # how many times longer it takes to read a tensor in transposed order
LARGEST_DATA = 64  # elements of a uniform constant that are kept as data, and not filled by a kernel
LARGE = 1 << 16  # elements: enough that storing them costs more than a launch
BEYOND_GPU_CACHE = 32 << 20  # bytes. An estimate: an H100 has 50 MB, for a result and what it is made from
LONGEST_KEPT_ROW = 16384  # elements of a row that a kernel holds between two reductions
REUSED_WIDTH = {"cpu": 256, "gpu": 64}  # columns of a product that one copy of its left operand serves

Kind = Literal["map", "piece", "reduce", "scan", "scatter", "product", "sparse", "check"]


@dataclass(eq=False)
class Root:
    """One piece of work, with a flat `position` that runs over it, or for a reduction over its operand."""

    op: Op
    kind: Kind
    position: Symbol
    why: str = ""  # it is not computed inside its readers
    piece: tuple[Value, int] | None = None  # of a concatenation, and where it starts
    reads: list[tuple[Value, Index]] = field(default_factory=list)  # of stored values
    writes: Index | None = None  # where an update stores the element at `position`
    weight: int = 1
    interleaves: bool = False  # it reads a concatenation whose pieces take turns within one vector
    taps: int = 0  # of a reduction that is written without a loop
    extents: Extents = ()  # of its result, or of the piece that it writes
    sizes: list[Value] = field(default_factory=list)  # the run-time ones that its extents and masks need

    @property
    def size(self) -> int:
        return self.position.type.size


class Tile(NamedTuple):
    """The two indices of a product's operand, along which it must be strided."""

    depth: Symbol
    width: Symbol
    is_right: bool
    is_dense: bool = False  # whether it must be contiguous in depth


class Access(NamedTuple):
    root: Root
    at: Index
    repeats: float = 1  # how often each element is asked for
    tile: Tile | None = None
    coverage: float = 1  # the share of the elements that are asked for

    def scaled(self, at: Index, growth: float) -> Access:
        """The access to an op's operand, given how many times larger the op's result is."""
        coverage = min(1, self.coverage * growth)
        return self._replace(at=at, repeats=self.repeats * max(1, growth), coverage=coverage)


class Roots:
    def __init__(self, function: FuncOp, reach: Reach, run: Run, staged: Collection[Value] = ()) -> None:
        """`staged` holds values to store in any case, since their source is about to be overwritten."""
        self.by_op: dict[Op, list[Root]] = defaultdict(list)
        self.by_value: dict[Value, list[Root]] = defaultdict(list)
        self.stored: set[Value] = set()  # readers load these, and compute any other value
        self.needed_whole: set[Value] = set()  # by an op that is not fused
        self.readers: dict[Value, list[Root]] = defaultdict(list)
        self.overwrites: list[tuple[Op, Value]] = []  # each op that would like a value's memory
        self._staged, self.reach = staged, reach
        self._reordered: set[Op] = set()  # convolutions that a later root has taken in
        self._accesses: dict[Value, dict[tuple[Root, Index], Access]] = defaultdict(dict)
        self._unknowns: dict[tuple[Value | None, Index, int], Index] = {}
        self._divisions_behind: dict[Symbol, int] = {}  # each unknown that only names an index
        self.options, self.target = run.options, run.options.target
        self._inlines = run.allows("fuse-producers")
        self._unrolls = run.allows("unroll-reductions")
        self._visit_block(function.block)

    def _visit_block(self, block: Block) -> None:
        taken: set[Value] = set()  # by a later op, so an earlier one must copy, unless it can be blended
        for op in reversed(ops_of(block)):
            for old in overwritten_by(op):
                if old not in taken or isinstance(op, UpdateOp):
                    self.overwrites.append((op, old))
                taken.add(old)
            if isinstance(op, Primitive | CheckIndexOp | AssertOp) and not isinstance(
                op, TransferOp | EmptyOp
            ):
                self._visit(op)
                continue
            for value in op.outputs:
                self._store(value)
            self.needed_whole.update(op.inputs)
            for inner in () if isinstance(op, Body) else op.blocks:
                self._visit_block(inner)
        for value in arguments_of(block):
            self._store(value)

    def _store(self, value: Value) -> None:
        self.stored.add(value)
        for access in self._accesses.pop(value, {}).values():
            access.root.reads.append((value, access.at))
            self.readers[value].append(access.root)

    def _read(self, value: Value, access: Access) -> None:
        known = self._accesses[value].get(access[:2])
        if known is None or known.repeats < access.repeats:
            self._accesses[value][access[:2]] = access

    def _root(self, op: Op, kind: Kind, size: int, why: str = "") -> Access:
        root = Root(op, kind, Symbol(size), why)
        root.taps = unrolled_taps(op) if isinstance(op, ReduceOp) and self._unrolls else 0
        self.by_op[op].append(root)
        if op.results:
            self.by_value[op.value].append(root)
        if isinstance(op, UpdateOp | ScatterOp):
            self._limit(root, self.reach.written_by(op))
        elif op.results and kind not in ("piece", "check"):
            self._limit(root, self.reach.of(op.value))
        self._read_idle_sizes(root, op)
        return Access(root, Index.of(root.position))

    def _read_idle_sizes(self, root: Root, op: Op) -> None:
        for number, operand in enumerate(op.inputs if self.reach.is_padded else ()):
            for each in idle_terms(op, number, Index.of(Symbol(operand.type.size))):
                self._read_size(root, each.size)

    def _limit(self, root: Root, extents: Extents) -> None:
        root.extents = extents
        for each in extents:
            self._read_size(root, each.size)

    def _read_size(self, root: Root, size: Value) -> None:
        if size not in root.sizes:
            root.sizes.append(size)
            self.needed_whole.add(size)
            self._read(size, Access(root, Index()))

    def _visit(self, op: Op) -> None:
        if op in self._reordered:
            return
        if convolution := convolution_of(op):
            self._visit_convolution(op, convolution)
            return
        if isinstance(op, MapOp | CastOp | View | PadOp | GatherOp | ConcatenateOp | ConstantOp | IotaOp):
            self._visit_recomputable(op)
            return
        if op.results:
            self._store(op.value)
        if isinstance(op, ContractOp):
            self._visit_product(op)
        elif isinstance(op, SparseProductOp):
            access = self._root(op, "sparse", op.type.size)
            for operand in (half_behind(each) or each for each in op.inputs):  # halves widen as they are read
                self.needed_whole.add(operand)
                self._read(operand, access._replace(at=Index.of(Symbol(2))))
        elif isinstance(op, UpdateOp | ScatterOp):
            self._visit_overwrite(op)
        else:
            kind: Kind = (
                "reduce"
                if isinstance(op, ReduceOp | ArgReduceOp)
                else "scan"
                if isinstance(op, Scan)
                else "check"
            )
            self._read(op.inputs[0], self._root(op, kind, op.inputs[0].type.size))

    def _visit_product(self, op: ContractOp) -> None:
        root = self._root(op, "product", op.type.size).root
        sizes = op.sizes
        batch, row, column, depth = map(Symbol, sizes)
        width = REUSED_WIDTH[op.type.device or "cpu"]
        for operand, point, tile, repeats in (
            (op.left, (batch, row, depth), Tile(depth, row, False), -(-sizes[2] // width)),
            (op.right, (batch, depth, column), Tile(depth, column, True), -(-sizes[1] // width)),
        ):
            index = flatten([Index.of(each) for each in point], [each.type.size for each in point])
            self._read(operand, Access(root, index, repeats, tile))

    def _visit_convolution(self, last: Op, op: ConvolutionOp) -> None:
        self._store(last.value)
        self._reordered.add(op)
        root, width = self._root(last, "product", op.type.size).root, REUSED_WIDTH[op.type.placement]
        self._read_idle_sizes(root, op)

        def read(operand: Value, sizes: Sequence[int], readers: int) -> None:
            point = list(map(Symbol, sizes))
            tile = Tile(point[-1], Symbol(1), False, is_dense=True)
            self._read(
                operand, Access(root, flatten(list(map(Index.of, point)), sizes), -(-readers // width), tile)
            )

        images, groups, channels, outputs, _ = geometry = op.geometry
        read(op.x, (images, groups, channels, geometry.places), outputs)
        # Many positions read a small filter, so it pays to have its channels and taps in one run.
        run = geometry.taps if geometry.taps > geometry.positions else geometry.depth
        read(op.filter, (groups, outputs, geometry.depth // run, run), images * geometry.positions)

    def _visit_overwrite(self, op: UpdateOp | ScatterOp) -> None:
        access = self._root(op, "piece" if isinstance(op, UpdateOp) else "scatter", op.written.type.size)
        self._read(op.written, access)
        self.needed_whole.add(op.x)
        if isinstance(op, UpdateOp):
            access.root.writes = views.in_whole(op, access.at, self._index_of(access))
        else:
            views.in_indexed(op.type.shape, op.axis.data, op.indices, access.at, self._index_of(access))

    def _visit_recomputable(self, op: Primitive) -> None:
        value = op.value
        accesses = list(self._accesses[value].values())
        whole = value in self.needed_whole
        if isinstance(op, ReshapeOp):  # stays in the program, as another name for its operand's memory
            if whole:
                self.needed_whole.add(op.x)
        elif isinstance(op, ConstantOp) and not op.is_uniform:
            self._store(value)
            return
        elif isinstance(op, ConstantOp | IotaOp):
            if whole and (isinstance(op, IotaOp) or op.type.size > LARGEST_DATA):
                self._root(op, "map", op.type.size)
            return
        elif why := ("it is needed as a whole" if whole else self._reason_to_store(op, accesses)):
            self._store(value)
            if isinstance(op, ConcatenateOp):
                for number, (piece, start) in enumerate(zip(op.inputs, op.starts)):
                    access = self._root(op, "piece", piece.type.size, why)
                    self._limit(access.root, self.reach.of_operand(op, number))
                    access.root.piece = piece, start
                    self._read(piece, access)
                return
            accesses = [self._root(op, "map", op.type.size, why)]
        self._accesses.pop(value, None)
        for access in accesses:
            access.root.weight += not isinstance(op, ReshapeOp | BroadcastOp)
            self._pass_through(op, access)

    def _pass_through(self, op: Primitive, access: Access) -> None:
        if isinstance(op, View):
            index = views.in_source(op, access.at, self._index_of(access))
            self._read(op.source, access.scaled(index, op.type.size / op.source.type.size))
        elif isinstance(op, GatherOp):
            rest = op.type.size // op.indices.type.size
            index_of = self._index_of(access._replace(repeats=access.repeats * rest))
            index = views.in_indexed(op.x.type.shape, op.axis.data, op.indices, access.at, index_of)
            self._read(op.x, access.scaled(index, op.type.size / op.x.type.size))
        elif isinstance(op, PadOp | ConcatenateOp):
            parts = (
                [views.in_padded(op, access.at)] if isinstance(op, PadOp) else views.in_pieces(op, access.at)
            )
            if isinstance(op, ConcatenateOp) and 1 < prod(op.type.shape[op.axis.data :]) <= LONGEST_TURN:
                access.root.interleaves = True
            for part in parts:
                self._read(part.tensor, access._replace(at=part.position(self._named)))
        elif mask := mask_of(op):
            self._read_size(access.root, mask.extent.size)
            for operand in op.inputs[1:]:
                self._read(operand, access)
        else:
            for operand in op.inputs:
                self._read(operand, access)

    def _index_of(self, access: Access) -> views.IndexOf:
        def index_of(integers: Value, position: Index, size: int) -> Index:
            repeats = access.repeats if integers.type.size > 1 else access.root.size
            self._read(integers, Access(access.root, position, repeats))
            for extent in self.reach.of(integers):
                self._read_size(access.root, extent.size)
            return self._unknown(integers, position, size)

        return taking_apart(index_of)

    def _unknown(self, integers: Value | None, position: Index, size: int) -> Index:
        """Stands for an index that the kernel will compute."""
        return self._unknowns.setdefault((integers, position, size), Index.of(Symbol(size)))

    def _named(self, coordinate: Index, size: int) -> Index:
        name = self._unknown(None, coordinate, size)
        self._divisions_behind.update(dict.fromkeys(name.terms, self._divisions_in(coordinate)))
        return name

    def _divisions_in(self, index: Index) -> int:
        """With every name written out, as the schedules do to find strides."""
        return sum(
            1 + self._divisions_in(atom.numerator)
            if isinstance(atom, Quotient)
            else self._divisions_behind.get(atom, 0)
            for atom in index.terms
        )

    def _reason_to_store(self, op: Primitive, accesses: list[Access]) -> str:
        """Why a value is not computed again by each of its readers, if there is a reason."""
        if op.value in self._staged:
            return "its source is overwritten in place before it is used"
        if not isinstance(op, BroadcastOp):
            if any(access.root.weight >= HEAVIEST_ROOT for access in accesses):
                return "its reader's kernel is large enough already"
            if any(self._divisions_in(access.at) > views.MOST_DIVISIONS for access in accesses):
                return "it is read through too many changes of layout"
        if isinstance(op, TransposeOp) and _is_worth_transposing_once(op, accesses, self.target):
            return "it is transposed once for its many readers"
        if isinstance(op, View):
            unfit = any(access.tile and not _stays_strided(op, access, access.tile) for access in accesses)
            return "a matrix product needs it in another layout" if unfit else ""
        if half_behind(op.value):
            return ""  # halves are widened in registers
        if is_padding_mask(op):
            return ""  # its readers skip what it clears
        if not self._inlines:
            return "fuse-producers is disabled"
        if any(access.root.op.parent is not op.parent for access in accesses):
            return "it is used inside a loop or branch"
        if op.type.device == "gpu" and _narrows_f64(op) and any(each.repeats >= LARGE for each in accesses):
            return "each of many threads would compute it in f64"
        if isinstance(op, CastOp) and is_half(op.type.dtype) and _is_all_that_reads_a_root(op):
            return "it is half the size of the tensor that would be stored in its place"
        inputs = _inputs_of_light(op.value, negligible=op.type.size // 8)
        tiled = any(access.tile for access in accesses)
        if isinstance(op, ConcatenateOp) and len(op.inputs) > MOST_GUARDED_PIECES:
            return "it joins many pieces"
        if inputs is not None and not inputs and len(accesses) <= 16:
            return ""  # made of positions and much smaller tensors alone
        if isinstance(op, PadOp) and all(access.root.taps for access in accesses):
            return ""
        is_slight = inputs is not None and len(inputs) == 1
        if any(access.repeats > _free_repeats(access, is_slight) for access in accesses):
            return "each element is read several times"
        copies = max((access.root.taps - 1 for access in accesses), default=0)
        if copies > 0 and copies * _ops_only_for(op) > MOST_COPIED_OPS and not reads_windows(op.value):
            return "each tap of a window would need a copy of its code"
        if tiled and inputs is None:
            return "it is too costly to compute while a matrix product copies its operand"
        if len(accesses) == 2 and _is_quicker_than_memory(op, *(each.root for each in accesses)):
            return ""
        if len(accesses) > 1 and not _is_worth_computing_in_parts(op, accesses):
            # Storing reads the inputs once, writes once and reads once for each access.
            saves = inputs is not None and len(accesses) * len(inputs) <= len(inputs) + 1 + len(accesses)
            # Of one input, as `x - mean` is, it never moves more. But it slows a product's copying.
            slows = sum(bool(x.tile) for x in accesses) > 2 and not _widens(op, inputs)
            is_few = len(accesses) <= (16 if is_slight and not slows else 4)
            return "" if saves and op.type.size >= LARGE and is_few else "it has several readers"
        return ""


def _free_repeats(access: Access, is_slight: bool) -> int:
    """A small window's taps compute once what they share, and find a slight value's input in the cache."""
    if not (taps := access.root.taps) or is_slight:
        return max(1, taps)
    window, tap = Symbol(access.root.size // taps), Symbol(taps)
    at = access.at.substitute({access.root.position: Index.of(window) * taps + Index.of(tap)})
    return 1 if at.mentions(tap) else taps


def _is_worth_transposing_once(op: TransposeOp, accesses: list[Access], target: Target) -> bool:
    """The costs are in passes over the tensor. Outside the cache, a column costs a line for each element."""
    order, shape = op.order.data, op.type.shape
    kept = takewhile(lambda axis: order[axis] == axis, reversed(range(len(shape))))
    contiguous = item_size(op.type.dtype) * prod(shape[axis] for axis in kept)
    if contiguous >= CACHE_LINE:
        return False
    shares: dict[Root, float] = defaultdict(float)
    for access in accesses:
        shares[access.root] = min(1, shares[access.root] + access.coverage)
    fetched = CACHE_LINE / contiguous if op.type.bytes > target.cache_bytes else 1
    each_time = sum(max(ACROSS_ROWS * share, min(1, fetched * share)) for share in shares.values())
    return each_time > ACROSS_ROWS + 1 + sum(shares.values())


def _is_worth_computing_in_parts(op: Primitive, accesses: list[Access]) -> bool:
    """Readers of separate parts, as in pooling, repeat no arithmetic. But each gets a copy of the code."""
    if sum(access.coverage for access in accesses) > 1 + TOLERATED_OVERLAP or _follows_product(op.value):
        return False
    return (len(accesses) - 1) * _ops_only_for(op) <= MOST_COPIED_OPS


def _is_quicker_than_memory(op: Primitive, *readers: Root) -> bool:
    """Beyond its cache, a GPU computes `exp` again in less time than it takes to store and load it.

    Readers in one kernel would store nothing, so they must be apart: a row is too long for registers, or a
    library call stands between them, as between an activation and its gradient. What is made of a half, every
    device computes again, and across any product.
    """
    if not isinstance(op, MapOp) or op.function.cost != COSTLY or len(op.inputs) > 1:
        return False
    inputs = _inputs_of_light(op.inputs[0], op.type.size // 8) or set()
    if len(inputs) != 1 or op.type.dtype == "f64" or op.type.size < LARGE:
        return False
    is_widened = _widens(op, inputs)
    if not is_widened and (op.type.device != "gpu" or op.type.bytes < BEYOND_GPU_CACHE):
        return False
    if op.type.shape[-1] > LONGEST_KEPT_ROW and any(each.kind == "reduce" for each in readers):
        return True
    assert op.parent is not None
    ops = ops_of(op.parent)
    first, last = sorted(ops.index(each.op) for each in readers)
    return any(isinstance(x, Body) or (is_widened and _is_product(x)) for x in ops[first:last])


def _ops_only_for(op: Op) -> int:
    """The op, and the elementwise ops that nothing else needs. No root would take more than so many."""
    pending, count = [op], 0
    while pending and count < HEAVIEST_ROOT:
        user = pending.pop()
        count += 1
        for operand in dict.fromkeys(user.inputs):
            source = operand.owner
            if isinstance(source, MapOp | CastOp) and all(use.operation is user for use in operand.uses):
                pending.append(source)
    return count


def _stays_strided(op: View, access: Access, tile: Tile) -> bool:
    index = views.in_source(op, access.at, lambda _, __, size: Index.of(Symbol(size)))
    along_width = index.stride(tile.width)
    if index.stride(tile.depth) is None or along_width is None:
        return False
    if tile.is_dense and index.stride(tile.depth) not in (0, 1):
        return False
    # A right operand that a loop would transpose in every iteration is transposed once, outside it.
    hoisted = isinstance(op, TransposeOp) and op.parent is not access.root.op.parent
    return not (hoisted and tile.is_right and along_width != 1)


def _inputs_of_light(value: Value, negligible: int, depth: int = DEEPEST_LIGHT) -> set[Value] | None:
    """The larger tensors that a value is computed from, if that takes only a few cheap ops."""
    op = value.owner
    if value.type.size <= negligible or isinstance(op, IotaOp) or uniform_value(value) is not None:
        return set()
    if isinstance(op, MapOp) and is_padding_mask(op):
        return _inputs_of_light(op.inputs[1], negligible, depth)
    is_operand = depth < DEEPEST_LIGHT
    if is_operand and _is_stored_for_reduction(value):
        return {without_reshapes(value)}
    half = half_behind(value) if value.type.size >= 8 * negligible else None  # unless a view spreads it out
    if half is not None and _follows_product(half):
        return {without_reshapes(half)}  # the smallest form in which to store that product
    if isinstance(op, ContractOp | SparseProductOp | PadOp | GatherOp | ConcatenateOp) or convolution_of(op):
        return None  # what follows a product belongs in its kernel
    if not isinstance(op, MapOp | CastOp | View):
        return {value} if value.type.size > 1 else set()
    depth -= not (isinstance(op, ReshapeOp | BroadcastOp) or half_behind(value))
    if depth < 0 or (isinstance(op, MapOp) and op.function.cost > MODERATE):
        return None
    inputs: set[Value] = set()
    for operand in op.inputs[:1] if isinstance(op, View) else op.inputs:
        found = _inputs_of_light(operand, negligible, depth)
        if found is None:
            return None
        inputs |= found
    return inputs


def _widens(op: Primitive, inputs: set[Value] | None) -> bool:
    """Whether it makes an f32 of halves alone, so that to store it would undo what they save."""
    return op.type.dtype == "f32" and all(is_half(each.type.dtype) for each in inputs or [op.value])


def _narrows_f64(op: Primitive) -> bool:
    is_cast = isinstance(op, CastOp) and (op.x.type.dtype, op.type.dtype) == ("f64", "f32")
    return is_cast and isinstance(op.inputs[0].owner, MapOp)


def _is_stored_for_reduction(value: Value) -> bool:
    """Of a value with other readers too, such as the residual stream that a norm reads.

    No reduction joins a product's kernel, so one tensor is stored between them. One is also less to read than
    all that is added to a library's product or to a table's rows.
    """
    if isinstance(value.owner, CollectiveOp):  # a bucket has a reader for each of its tensors, and each asks
        return False
    return any(isinstance(x, ReduceOp) for x in users_of(value)) and any(
        _is_product(x) or isinstance(x, Body | GatherOp) for x in _before_maps(value)
    )


def _follows_product(value: Value) -> bool:
    return any(map(_is_product, _before_maps(value)))


def _before_maps(value: Value, depth: int = 4) -> Iterator[object]:
    """The ops from which a few elementwise ones lead to a value."""
    op = without_reshapes(value).owner
    if isinstance(op, MapOp | CastOp) and (isinstance(op, MapOp) or is_half(op.type.dtype)) and depth:
        for operand in op.inputs:
            yield from _before_maps(operand, depth - 1)
    else:
        yield op


def _is_product(op: object) -> bool:
    return isinstance(op, ContractOp | SparseProductOp) or bool(convolution_of(op))


def _is_all_that_reads_a_root(op: Op, depth: int = DEEPEST_LIGHT) -> bool:
    """Whether elementwise ops lead here, and nowhere else, from a large product or reduction."""
    sources = (x.owner for x in op.inputs if x.type.size >= LARGE and x.has_one_use())
    return any(
        _is_all_that_reads_a_root(each, depth - 1)
        if isinstance(each, MapOp | ReshapeOp) and depth
        else isinstance(each, ReduceOp) or _is_product(each)
        for each in sources
    )
