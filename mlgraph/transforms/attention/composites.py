"""Builds the `attention` composite of a match, with its decomposition and its gradient.

    attention(q, k, v, *operands)  ->  output, maximum, *sums
        z = attention_logits(q @ k.T, *operands)
        w, *terms = attention_weights(exp(z - maximum), *operands)
        output, sums = w @ v, [sum(each, -1) for each in terms]

    attention_gradient(q, k, v, d_output, shift, *d_sums, *operands)  ->  dq, dk, dv, *others
        z, w, ds, *terms = attention_terms(q @ k.T, d_output @ v.T, shift, *d_sums, *operands)
        dq, dk, dv = ds @ k, ds.T @ q, w.T @ d_output

The three inner composites are elementwise, and are all that a schedule reads. The maximum counts as a
constant. Nothing is normalised here, so the gradient is linear in `d_output` and `d_sums` op by op, and
higher derivatives come from its decomposition. Each of `others` is the gradient by one use of a float
operand, summed along an axis that repeats it, or along the diagonals if they do.

Any of `q`, `k` and `v` may be of a half type, and so is its gradient then. All else is `f32`. The setting
`half` is a type to which the program rounds its weights, so that a schedule may too.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block

from mlgraph.core.elements import ELEMENTS, is_float
from mlgraph.dialects.base import arguments_of, ops_of
from mlgraph.dialects.tensor import (
    Builder,
    CompositeOp,
    ContractOp,
    FuncOp,
    IdentityOp,
    ScatterOp,
    TensorType,
    YieldOp,
)
from mlgraph.dialects.tensor.builder import PIN
from mlgraph.dialects.tensor.control import PLACELESS
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.diagonals import first_of_diagonals, sums_of_diagonals
from mlgraph.transforms.attention.elementwise import Copier, Leaf
from mlgraph.transforms.attention.matching import Formula, Match
from mlgraph.transforms.attention.operands import operands_of
from mlgraph.transforms.derive.adjoints import Adjoints
from mlgraph.transforms.derive.rules import pull_back
from mlgraph.transforms.tensor.shifts import shift_for


class Composites:
    def __init__(self, match: Match, functions: dict[str, FuncOp], half: str | None) -> None:
        self._functions, self._location = functions, match.second.location
        self._settings = {"batched": True, "shifted": match.is_shifted} | ({"half": half} if half else {})
        readers = [match.readers[op] for op in match.totals]
        self._logits = readers[0].logits
        self._weights: list[Formula] = [each.weights for each in readers if each.weights]
        self._operands = operands_of(match.tensors, match.frame)
        self._scores = match.first.type.shaped(match.frame)
        self._row = self._scores.shaped((*match.frame[:2], 1))

    def attention(self, q: Value, k: Value, v: Value, has_rule: bool) -> CompositeOp:
        types = [q.type, k.type, v.type]
        rule = self._rule(types).symbol.data if has_rule else None
        return CompositeOp(
            "attention", self._forward(types), [q, k, v, *self._operands], self._settings, rule
        )

    def _forward(self, types: Sequence[TensorType]) -> FuncOp:
        inner, (s,), _ = self._start([self._scores])
        logits = self._finish(inner, "attention_logits", [inner.formula(self._logits, s)])
        inner, (e,), _ = self._start([self._scores])
        weights = self._finish(inner, "attention_weights", [inner.formula(each, e) for each in self._weights])

        b, (q, k, v), operands = self._start(types)
        (z,) = _apply(b, logits, [_product(b, q, b.swap_last(k)), *operands])
        top = _reduce(b, z, "max", 2) if self._settings["shifted"] else b.full(self._row, 0)
        e = b.exponential(z, shift_for(b, b.add(IdentityOp(top, "stop_gradient"))))
        w, *terms = _apply(b, weights, [e, *operands])
        sums = [_reduce(b, each, "sum", 2) for each in terms]
        return self._finish(b, "attention.decomposition", [_product(b, w, v), top, *sums])

    def _terms(self) -> tuple[FuncOp, list[Leaf]]:
        rows = [self._row] * len(self._weights)
        b, (s, dw, shift, *d_sums), _ = self._start([self._scores, self._scores, *rows])
        z = b.formula(self._logits, s)
        e = b.exponential(z, shift)
        weights = [b.formula(each, e) for each in self._weights]
        seeds = [dw, *(b.broadcast(each, s.type.shape) for each in d_sums)]
        gradients = _pull_back(b, b.arithmetic, list(zip(weights, seeds)), [s, *b.leaves.values()])
        terms = [z, weights[0], *(_widened(b, each) for each in gradients)]
        return self._finish(b, "attention_terms", terms), list(b.leaves)

    def _gradient(self, types: Sequence[TensorType]) -> tuple[FuncOp, list[Leaf]]:
        terms, leaves = self._terms()
        b, (q, k, v, d_output, *rows), operands = self._start(types)
        products = _product(b, q, b.swap_last(k)), _product(b, d_output, b.swap_last(v))
        _, w, ds, *others = _apply(b, terms, [*products, *rows, *operands])
        results = [_product(b, ds, k), _product(b, b.swap_last(ds), q), _product(b, b.swap_last(w), d_output)]
        results = [b.cast(each, x.type.dtype) for each, x in zip(results, (q, k, v))]
        for leaf, term in zip(leaves, others):
            if (along := leaf.repeats_along) == "diagonals":
                term = sums_of_diagonals(b, term)
            elif along:
                term = _reduce(b, term, "sum", 2 if along == "keys" else 1)
            results.append(term)
        return self._finish(b, "attention_gradient.decomposition", results), leaves

    def _rule(self, types: Sequence[TensorType]) -> FuncOp:
        output = self._scores.shaped((*self._row.shape[:2], types[2].shape[2]))
        results = [output, *[self._row] * len(self._weights)]
        gradient, leaves = self._gradient([*types, *results])
        b, (q, k, v, *rest), operands = self._start(types, [*results, *results])
        shift, (d_output, _, *d_sums) = shift_for(b, rest[1]), rest[len(results) :]
        if "half" in self._settings:
            shift, (d_output, *d_sums) = _normalised(b, shift, rest[2], [d_output, *d_sums])
        arguments = [q, k, v, d_output, shift, *d_sums, *operands]
        dq, dk, dv, *others = b.insert(CompositeOp("attention_gradient", gradient, arguments, self._settings))

        seeds, start = [], len(ops_of(b.block))
        for leaf, total in zip(leaves, others):
            if leaf.repeats_along == "diagonals":
                seeds.append((_widened(b, b.copy(leaf.value)), _scattered(b, leaf, total)))
            else:  # spread evenly again, a sum can take the ordinary way back
                share = b.map("divide", total, self._scores.size // total.type.size)
                seeds.append((b.moved(leaf, total.type.dtype), b.broadcast(share, self._scores.shape)))
        moves = [op for op in ops_of(b.block)[start:] if isinstance(op, Primitive)]
        floats = [each for each in operands if is_float(each.type.dtype)]
        return self._finish(b, "attention.backward", [dq, dk, dv, *_pull_back(b, moves, seeds, floats)])

    def _start(
        self, before: Sequence[TensorType], after: Sequence[TensorType] = ()
    ) -> tuple[Copier, list[Value], list[Value]]:
        """A function that takes the stored operands between some others: its builder, those, and these."""
        block = Block(arg_types=[*before, *(each.type for each in self._operands), *after])
        own = list[Value](arguments_of(block))
        operands = [own.pop(len(before)) for _ in self._operands]
        builder = Copier(block, dict(zip(self._operands, operands)))
        builder.location = self._location
        return builder, own, operands

    def _finish(self, builder: Builder, name: str, results: Sequence[Value]) -> FuncOp:
        builder.insert(YieldOp(*results))
        for op in builder.block.ops:
            op.attributes.pop(PIN, None)  # the composite's own pin holds for all of it
        symbol = next(each for n in count(1) if (each := f"{name}.{n}") not in self._functions)
        function = self._functions[symbol] = FuncOp(symbol, builder.block)
        function.attributes[PLACELESS] = UnitAttr()
        return function


def _apply(builder: Builder, function: FuncOp, operands: Sequence[Value]) -> Sequence[Value]:
    name = function.symbol.data.partition(".")[0]
    return builder.insert(CompositeOp(name, function, operands, {"batched": True}))


def _widened(builder: Builder, x: Value) -> Value:
    return builder.cast(x, ELEMENTS[x.type.dtype].compute)


def _product(builder: Builder, left: Value, right: Value) -> Value:
    return builder.add(ContractOp(_widened(builder, left), _widened(builder, right)))


def _normalised(
    builder: Builder, shift: Value, total: Value, gradients: Sequence[Value]
) -> tuple[Value, list[Value]]:
    """A shift for which the weights sum to 1, and the gradients that go with it.

    The output's gradient arrives divided by the sum. This gives it back the size that it has in the program,
    so that rounding it to a half type neither underflows nor, as a rule, changes it.
    """
    raised = builder.map("add", shift, builder.map("log", builder.map("maximum", total, 1)))
    raised = builder.add(IdentityOp(raised, "stop_gradient"))
    growth = builder.map("exp", builder.map("subtract", raised, shift))
    return raised, [builder.map("multiply", x, builder.broadcast(growth, x.type.shape)) for x in gradients]


def _reduce(builder: Builder, x: Value, kind: str, axis: int) -> Value:
    kept = [1 if each == axis else size for each, size in enumerate(x.type.shape)]
    return builder.reshape(builder.reduce(x, kind, [axis]), kept)


def _scattered(builder: Copier, leaf: Leaf, sums: Value) -> Value:
    """Add each diagonal's sum to the element that it repeats."""
    type_, positions = leaf.value.type, first_of_diagonals(builder, builder.positions(leaf))
    zeros = builder.full(sums.type.shaped((type_.size,)), 0)
    total = builder.add(ScatterOp(zeros, positions, sums, 0, "sum"))
    return builder.reshape(total, type_.shape)


def _pull_back(
    builder: Builder, ops: Sequence[Primitive], seeds: Sequence[tuple[Value, Value]], by: Sequence[Value]
) -> list[Value]:
    """The gradients by some values, through some ops, from the gradients of others."""
    adjoints = Adjoints(builder.block, set(by))
    adjoints.location = builder.location
    for op in ops:
        if is_float(op.type.dtype) and not adjoints.active.isdisjoint(op.inputs):
            adjoints.active.add(op.value)
    for value, gradient in seeds:
        adjoints.accumulate(value, gradient)
    for op in reversed(ops):
        if op.value in adjoints.pending:
            pull_back(op, adjoints.take(op.value), adjoints)
    return [adjoints.take(each) for each in by]
