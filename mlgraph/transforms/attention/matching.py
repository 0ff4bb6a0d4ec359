"""Follows a product's result forwards, and says what each tensor of its size is, or why it must be stored.

Such a tensor passes through up to three forms.

1. *Logits*: any elementwise function of the product and of other tensors. A maximum along the keys may
   read them.
2. *Shifted* logits: less some numbers for each query, which come from such a maximum or from a sum.
3. *Weights*: the exponentials, times other tensors, with zeros chosen among them. Sums along the keys may
   read them, and so may one product.

Any other reader would need the tensor whole. A cast between `f32` and a half type counts as nothing. Nor does
the mask of a run-time size, which `padding.py` accounts for.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import Operation

from mlgraph.core.elements import ELEMENTS, Shape, is_float, is_half
from mlgraph.dialects.base import Op, captures
from mlgraph.dialects.tensor import (
    BroadcastOp,
    CastOp,
    ContractOp,
    IdentityOp,
    MapOp,
    ReduceOp,
    ReshapeOp,
    TransposeOp,
)
from mlgraph.dialects.tensor.builder import pin_of
from mlgraph.dialects.tensor.ops import Primitive, uniform_value
from mlgraph.dialects.tensor.padding import is_padding_mask, without_padding_masks
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.layout import Laid, Layout

_Rearranging = ReshapeOp | TransposeOp


class Refusal(Exception):
    """Why the scores must be stored."""


class WrongAxis(Refusal):
    def __init__(self) -> None:
        super().__init__("its softmax and its second product do not run along one axis of the first")


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise function of one tensor of scores. With no op it is that tensor."""

    op: MapOp | CastOp | None = None
    operands: tuple[Formula | Laid, ...] = ()


class Step(NamedTuple):
    """What happens to all the weights of a query alike, and so can wait until they are summed.

    `multiply` and `divide` have a number for each query. `keep` and `drop` have the condition of a `where`,
    which matters here if it leaves nothing of a row that is NaN. `clear` turns such a row into zeros.
    """

    kind: str
    operand: Laid | None = None


class Scores(NamedTuple):
    layout: Layout
    logits: Formula
    shifts: tuple[Laid, ...] = ()
    weights: Formula | None = None  # of the exponentials
    steps: tuple[Step, ...] = ()
    is_stopped: bool = False  # behind a `stop_gradient`


@dataclass
class Match:
    first: ContractOp
    layout: Layout  # of its result
    keys_are_rows: bool  # of that product
    frame: Shape
    readers: dict[ReduceOp | ContractOp, Scores] = field(default_factory=dict)  # in program order
    work: list[Op] = field(default_factory=list)  # all that depends on `first`, up to the last reader

    def reductions(self, kind: str) -> list[ReduceOp]:
        return [op for op in self.readers if isinstance(op, ReduceOp) and op.kind.data == kind]

    @property
    def totals(self) -> list[ReduceOp | ContractOp]:
        """The readers of the weights, in the order of the composite's results."""
        return [self.second, *self.reductions("sum")]

    @property
    def tensors(self) -> list[Value]:
        """Those that the logits and the weights read besides the scores."""
        found: dict[Formula | Laid, None] = {}

        def visit(item: Formula | Laid) -> None:
            if item not in found:
                found[item] = None
                for each in item.operands if isinstance(item, Formula) else ():
                    visit(each)

        for op in self.totals:
            visit(self.readers[op].logits)
            visit(self.readers[op].weights or Formula())
        return [each.value for each in found if isinstance(each, Laid)]

    @property
    def second(self) -> ContractOp:
        return next(op for op in self.readers if isinstance(op, ContractOp))

    @property
    def weights_are_left(self) -> bool:
        layout = self.readers[self.second].layout
        return layout.key_axis == len(layout.shape) - 1

    @property
    def is_shifted(self) -> bool:
        return bool(self.reductions("max"))


def keys_after(first: ContractOp) -> int | None:
    """A quick test: if exponentials of the product are summed and reach another product, the sum's length."""
    pending, seen, size = [(first.value, False)], set[Operation](), first.type.size
    keys, is_multiplied = None, False
    while pending:
        value, is_exponential = pending.pop()
        for op in (use.operation for use in value.uses):
            if isinstance(op, ContractOp):
                is_multiplied |= is_exponential
            elif isinstance(op, ReduceOp):
                keys = value.type.size // op.type.size if is_exponential and op.kind.data == "sum" else keys
            elif isinstance(op, Primitive) and size / 2 < op.type.size <= 2 * size and op not in seen:
                seen.add(op)
                fn = op.fn.data if isinstance(op, MapOp) else None
                keeps_form = fn in (None, "multiply", "divide", "where", "add", "subtract")
                pending.append((op.value, fn == "exp" or (is_exponential and keeps_form)))
    return keys if is_multiplied else None


def match_attention(first: ContractOp, keys: int, has_derivatives: bool) -> Match:
    """The keys are the product's columns or its rows, or a run of them if several batches share queries."""
    _, rows, columns, _ = first.sizes
    sides = {False: columns, True: rows}
    ways = sorted((size // keys, is_rows) for is_rows, size in sides.items() if size % keys == 0)
    for copies, keys_are_rows in ways:
        with suppress(WrongAxis):
            match = _Walk(first, keys_are_rows, copies).run()
            if has_derivatives and not all(_cancels(op, match) for op in match.reductions("max")):
                raise Refusal("its maximum has a gradient that does not cancel: wrap it in stop_gradient")
            return match
    raise WrongAxis


class _Walk:
    def __init__(self, first: ContractOp, keys_are_rows: bool, copies: int) -> None:
        batches, rows, columns, _ = first.sizes
        queries, keys = (columns, rows // copies) if keys_are_rows else (rows, columns // copies)
        frame, start = (batches * copies, queries, keys), first.value
        layout = Layout.of_frame(frame).reshaped((batches, copies, queries, keys))
        layout = layout.transposed((0, 1, 3, 2) if keys_are_rows else (0, 2, 1, 3)).reshaped(start.type.shape)
        self._match = Match(first, layout, keys_are_rows, frame)
        self._scores = {start: Scores(layout, Formula())}
        self._nan_tests: dict[Value, Value] = {}  # and the weights that each is of
        self._results: set[Value] = set()  # of the readers, and all that is computed from those
        self._waiting = {use.operation for use in start.uses}

    def run(self) -> Match:
        match = self._match
        op = match.first.next_op
        while self._waiting:
            if not isinstance(op, Op):
                raise Refusal("a loop or a branch also reads its scores")
            if op in self._waiting:
                self._waiting.remove(op)
                self._visit(op)
                match.work.append(op)
            elif not self._results.isdisjoint((*op.inputs, *captures(op.blocks))):
                if not isinstance(op, Primitive):
                    raise Refusal(f"'{name_of(op)}' reads its maximum or its sum before it is done")
                self._results.add(op.value)
                match.work.append(op)
            op = op.next_op
        if not any(isinstance(op, ContractOp) for op in match.readers) or not match.reductions("sum"):
            raise WrongAxis
        if len({each.logits for each in match.readers.values()}) > 1:
            raise Refusal("its maximum and its exponentials are not of the same scores")
        return match

    def _visit(self, op: Op) -> None:
        if pin_of(op) != pin_of(self._match.first):
            raise Refusal("its parts are pinned to different devices")
        if is_padding_mask(op) and op.inputs[1] in self._scores:
            self._scores[op.value] = self._scores[op.inputs[1]]
        elif isinstance(op, MapOp) and op.fn.data == "not_equal" and self._is_normalised(*op.inputs):
            self._nan_tests[op.value] = op.inputs[0]
        elif any(each in self._nan_tests for each in op.inputs):
            self._scores[op.value] = self._without_nans(op)
        elif isinstance(op, ReduceOp | ContractOp):
            self._match.readers[op] = self._reduced(op) if isinstance(op, ReduceOp) else self._multiplied(op)
            self._results.add(op.value)
            return
        elif isinstance(op, ReshapeOp):
            scores = self._scores[op.x]
            self._scores[op.value] = scores._replace(layout=scores.layout.reshaped(op.type.shape))
        elif isinstance(op, TransposeOp):
            scores = self._with_key_axis(op.x)
            self._scores[op.value] = scores._replace(layout=scores.layout.transposed(op.order.data))
        elif isinstance(op, IdentityOp) and op.role.data == "stop_gradient":
            self._scores[op.value] = self._scores[op.x]._replace(is_stopped=True)
        elif _only_rounds(op):
            self._scores[op.value] = self._scores[op.inputs[0]]
        elif isinstance(op, MapOp | CastOp) and not _takes_bits_of_halves(op):
            self._scores[op.value] = self._mapped(op)
        else:
            raise _needed_by(op)
        self._waiting.update(use.operation for use in op.value.uses)

    def _with_key_axis(self, value: Value) -> Scores:
        if (scores := self._scores[value]).layout.shape != value.type.shape:
            raise WrongAxis
        return scores

    def _reduced(self, op: ReduceOp) -> Scores:
        scores = self._with_key_axis(op.x)
        is_sum = op.kind.data == "sum" and scores.weights and not scores.is_stopped
        if not is_sum and (op.kind.data != "max" or scores.weights):
            raise _needed_by(op)
        if [axis for axis in op.axes.data if op.x.type.shape[axis] > 1] != [scores.layout.key_axis]:
            raise WrongAxis
        return scores

    def _multiplied(self, op: ContractOp) -> Scores:
        is_left = op.left in self._scores
        scores, other = self._with_key_axis(op.inputs[not is_left]), op.inputs[is_left]
        if not scores.weights or scores.is_stopped or other in self._scores or other in self._results:
            raise _needed_by(op)
        if any(isinstance(each, ContractOp) for each in self._match.readers):
            raise Refusal("two products read its weights")
        layout = scores.layout
        if layout.key_axis != len(layout.shape) - (1 if is_left else 2):
            raise WrongAxis
        if layout.batches_among(op.sizes[0]) is None:
            raise Refusal("queries that share their keys do not share their values")
        return scores

    def _mapped(self, op: MapOp | CastOp) -> Scores:
        own = [self._scores[each] for each in op.inputs if each in self._scores]
        scores, fn = own[0], op.fn.data if isinstance(op, MapOp) else "cast"
        if any(each.is_stopped or each.layout.position != scores.layout.position for each in own):
            raise _needed_by(op)
        others = [Laid(each, scores.layout) for each in op.inputs if each not in self._scores]
        others = [
            x._replace(value=without_padding_masks(x.value)) if x.value in self._results else x
            for x in others
        ]
        late = [each for each in others if each.value in self._results]
        if not all(each.is_per_query for each in late):
            raise WrongAxis
        if scores.weights and len(own) == 1 and isinstance(op, MapOp):
            return self._scaled(op, scores, others[0] if others else None)
        if fn == "exp":
            if _computed_in(op.value) != _computed_in(self._match.first.value):
                raise Refusal("its softmax has another element type than its products")
            return scores._replace(weights=Formula()) if _is_summed(op.value) else self._logits(op, own)
        if fn == "subtract" and op.inputs[1] in self._results:
            return scores._replace(shifts=(*scores.shifts, *late))
        if late:
            raise _needed_by(op)
        return self._logits(op, own)

    def _logits(self, op: MapOp | CastOp, own: list[Scores]) -> Scores:
        if any(each.shifts or each.weights for each in own):
            raise _needed_by(op)
        layout = own[0].layout
        operands = (self._scores[x].logits if x in self._scores else Laid(x, layout) for x in op.inputs)
        return Scores(layout, Formula(op, tuple(operands)))

    def _scaled(self, op: MapOp, scores: Scores, other: Laid | None) -> Scores:
        """Only what is linear in the weights commutes with a change of their shift."""
        fn, steps = op.fn.data, scores.steps
        if fn == "where" and any(uniform_value(each) == 0 for each in op.inputs[1:]):
            step = Step("keep" if op.inputs[1] in self._scores else "drop", other)
        elif fn == "multiply" or (fn == "divide" and op.inputs[0] in self._scores):
            step = Step(fn, other)
        else:
            raise _needed_by(op)
        assert other and scores.weights
        if other.value in self._results:
            return scores._replace(steps=(*steps, step))
        # Dropout leaves some of a long row, so its draws need not be made twice to find that out.
        if fn == "where" and (scores.shifts or steps) and not comes_from("philox", other.value):
            steps = (*steps, step)
        operands = (scores.weights if x in self._scores else Laid(x, scores.layout) for x in op.inputs)
        return scores._replace(weights=Formula(op, tuple(operands)), steps=steps)

    def _is_normalised(self, x: Value, y: Value) -> bool:
        """Then a row is NaN as a whole or not at all."""
        scores = self._scores.get(x)
        return x is y and bool(scores and scores.weights and not scores.weights.op and scores.steps)

    def _without_nans(self, op: Op) -> Scores:
        """`where(isnan(p), 0, p)`, which is how PyTorch exports its attention."""
        is_choice = isinstance(op, MapOp) and op.fn.data == "where" and uniform_value(op.inputs[1]) == 0
        if not is_choice or self._nan_tests.get(op.inputs[0]) is not op.inputs[2]:
            raise _needed_by(op)
        scores = self._scores[op.inputs[2]]
        return scores._replace(steps=(*scores.steps, Step("clear")))


def name_of(op: Op) -> str:
    if isinstance(op, MapOp | ReduceOp):
        return op.fn.data if isinstance(op, MapOp) else op.kind.data
    return op.name.partition(".")[2]


def _computed_in(value: Value) -> str:
    return ELEMENTS[value.type.dtype].compute


def _only_rounds(op: Op) -> bool:
    return isinstance(op, CastOp) and is_float(op.type.dtype) and _computed_in(op.x) == _computed_in(op.value)


def _takes_bits_of_halves(op: Op) -> bool:
    has_halves = any(is_half(each.type.dtype) for each in (*op.inputs, op.value))
    return isinstance(op, MapOp) and op.function.on_bits and has_halves


def _needed_by(op: Op) -> Refusal:
    if isinstance(op, IdentityOp) and op.role.data == "anchor":
        return Refusal("a derivative is taken by its scores or its weights")
    if name_of(op) == "yield":
        return Refusal("its scores or its weights are a result too")
    return Refusal(f"'{name_of(op)}' needs its scores or its weights")


def _is_summed(value: Value) -> bool:
    """Whether an exponential is the softmax's, and not a part of the logits."""
    for op in (use.operation for use in value.uses):
        passes = isinstance(op, MapOp) and op.fn.data in ("multiply", "divide", "where")
        if isinstance(op, ContractOp) or (isinstance(op, ReduceOp) and op.kind.data == "sum"):
            return True
        if (passes or isinstance(op, _Rearranging | CastOp)) and _is_summed(op.results[0]):
            return True
    return False


def comes_from(fn: str, value: Value, depth: int = 8) -> bool:
    op = value.owner
    if isinstance(op, MapOp) and op.fn.data == fn:
        return True
    sources = op.inputs if isinstance(op, MapOp | CastOp | _Rearranging | BroadcastOp) and depth else ()
    return any(comes_from(fn, each, depth - 1) for each in sources)


def _cancels(maximum: ReduceOp, match: Match) -> bool:
    """Whether nothing that has a gradient changes with the maximum, so that it may count as a constant.

    Add `d` to it. The maximum and the shifted logits move by `d`. Each other value is multiplied by a power
    of `exp(-d)`, and only the power 0 may go on into the program.
    """
    if match.readers[maximum].is_stopped:
        return True
    moves, powers = {maximum.value: 1}, dict[Value, int]()
    waiting = {use.operation for use in maximum.value.uses}
    op = maximum.next_op
    while waiting and isinstance(op, Op):
        if op in waiting:
            waiting.remove(op)
            fn, is_view = name_of(op), isinstance(op, _Rearranging | BroadcastOp) or _only_rounds(op)
            moved, raised = ([table.get(each, 0) for each in op.inputs] for table in (moves, powers))
            if is_padding_mask(op):
                is_view, moved, raised = True, moved[1:2], raised[1:2]
            if any(moved) and (is_view or fn in ("subtract", "max")):
                moves[op.value] = moved[0] - sum(moved[1:])
            elif any(moved) and fn == "exp":
                powers[op.value] = -moved[0]
            elif not any(moved) and (is_view or fn in ("multiply", "divide", "contract", "sum")):
                powers[op.value] = raised[0] + sum(raised[1:]) * (-1 if fn == "divide" else 1)
            elif not any(moved) and fn == "where" and any(uniform_value(x) == 0 for x in op.inputs[1:]):
                powers[op.value] = sum(raised)
            elif not isinstance(op, IdentityOp) or op.role.data != "stop_gradient":
                return False
            if moves.get(op.value) or powers.get(op.value):
                waiting.update(use.operation for use in op.value.uses)
        op = op.next_op
    return not waiting
