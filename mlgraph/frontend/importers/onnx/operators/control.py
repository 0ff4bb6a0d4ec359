"""Branches and loops, which stay branches and loops."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence, Set

import numpy as np
from onnx import GraphProto

from mlgraph.core.elements import is_float
from mlgraph.frontend.importers.onnx.node import Node, Result, Rule, axis_of
from mlgraph.frontend.importers.onnx.symbols import Size, at_least_zero
from mlgraph.frontend.importers.onnx.values import NotKnownError, Value

_ENDLESS = 2**31 - 1  # a trip count from here up stands for "no limit"


def _variable(node: Node, output: int, dtype: str, shape: Sequence[Size | None]) -> Value:
    name = node.script.fresh(node.scope.label(node.proto.output[output]))
    return node.translator.variable(name, dtype, shape, set())


def _assign(node: Node, targets: Sequence[object], values: Sequence[object]) -> None:
    if targets:
        node.script.write(f"{', '.join(map(str, targets))} = {', '.join(map(str, values))}")


def _is_true(condition: Value | None) -> bool:
    return not condition or (condition.numbers is not None and bool(condition.numbers.all()))


def _scalar(value: Value) -> str:
    return f"reshape({value}, [])" if value.rank else value.text


def if_(node: Node, condition: Value, *, then_branch: GraphProto, else_branch: GraphProto) -> list[Result]:
    translator, script = node.translator, node.script
    test = _scalar(condition) if condition.elements is None else str(condition.elements.item())
    if (truth := node.assumed(test) if condition.numbers is None else _is_true(condition)) is not None:
        return list(translator.subgraph(then_branch if truth else else_branch, node.scope, []))
    blocks: tuple[list[ast.stmt], list[ast.stmt]] = [], []
    sides = []
    for block, branch in zip(blocks, (then_branch, else_branch)):
        with script.block(block):
            sides.append(translator.subgraph(branch, node.scope, []))
    results, clashes = [], []
    for output, (a, b) in enumerate(zip(*sides, strict=True)):
        sizes = list(zip(a.shape, b.shape))
        clashes.append([n for n, (x, y) in enumerate(sizes) if {type(x), type(y)} == {int} and x != y])
        if condition.elements is None and (a.rank != b.rank or (clashes[-1] and condition.is_setting)):
            raise NotKnownError("If with branches of different ranks", condition.sources)
        if a.rank != b.rank:
            raise node.open_case(test, "branches of different ranks")
        results.append(_variable(node, output, a.dtype, [x if x == y else None for x, y in sizes]))
    for block, side in zip(blocks, sides):
        with script.block(block):
            values = [
                f"with_run_time_sizes({x}, {axes}, {test})" if axes else x for x, axes in zip(side, clashes)
            ]
            _assign(node, results, values)
    script.compound(f"if {test}", *blocks)
    return list(results)


def _carried(node: Node, starts: Sequence[Value]) -> list[Value]:
    carried = [_variable(node, n, each.dtype, each.shape) for n, each in enumerate(starts)]
    _assign(node, carried, starts)
    return carried


def _collector(node: Node, output: int, item: Value, count: Size, axis: int, outside: Set[str]) -> Value:
    """A tensor, made before the loop, with room along `axis` for what each iteration gives."""
    if not all(word in outside for word in re.findall(r"(?<![\w.])[^\W\d]\w*", str(list(item.shape)))):
        raise NotKnownError(f"{node.proto.op_type} with outputs whose sizes are known only inside its body")
    shape = [*item.shape[:axis], count, *item.shape[axis:]]
    collector = _variable(node, output, item.dtype, shape)
    node.script.write(f"{collector} = zeros({shape}, {item.dtype})")
    return collector


def _first_rows(node: Node, x: Value, count: str) -> Value:
    name = node.let("rows", f"{x}[:{count}]")
    return node.translator.variable(name, x.dtype, [None, *x.shape[1:]], set())


def _follows_from(value: Value | None, counters: Set[Value]) -> bool:
    """Whether it depends on nothing but these and compile-time values."""
    if value is None or value.elements is not None or value in counters:
        return True
    return value.origin is not None and all(_follows_from(each, counters) for each in value.origin.inputs)


def loop(
    node: Node, limit: Value | None, condition: Value | None, *starts: Value, body: GraphProto
) -> list[Result]:
    translator, script = node.translator, node.script
    carried = _carried(node, starts)
    outside, counter = set(script.names), translator.variable(node.name("step"), "i64", [], set())
    block: list[ast.stmt] = []
    with script.block(block):
        true = translator.constant("true", np.array(True), "bool")
        again, *results = translator.subgraph(body, node.scope, [counter, true, *carried])
    finals, items = results[: len(carried)], results[len(carried) :]
    # Without a condition, ONNX ignores the body's.
    counted = not condition or (_is_true(condition) and _is_true(again))
    steps = {
        each: final
        for each, start, final in zip(carried, starts, finals)
        if start.is_number and not is_float(start.dtype)
    }
    only_counts = all(_follows_from(each, {counter, *steps}) for each in (condition, again, *steps.values()))
    if items and limit and condition and only_counts and not counted:
        # TensorFlow's loops repeat their limit as a condition, so it is enough to check that the two agree.
        going = node.let("going", _scalar(condition))
        with script.block(block):
            script.write(f"assert {going}, 'a Loop that stacks its outputs stopped early'")
            script.write(f"{going} = {_scalar(again)}")
        counted = True
    if not limit and counted:
        raise node.refuse("no end")
    trips = limit and (_scalar(limit) if limit.elements is None else limit.elements.item())
    is_endless = not limit or (isinstance(trips, int) and trips >= _ENDLESS)
    if items and is_endless and not counted:
        sources = condition.sources if condition and _is_true(again) else frozenset()
        raise NotKnownError("Loop with outputs whose length is decided at run time", sources)

    collectors = []
    if items and limit:
        count = at_least_zero(node.known(limit, "a trip count")[0])
        collectors = [
            _collector(node, len(carried) + n, each, count, 0, outside) for n, each in enumerate(items)
        ]
    with script.block(block):
        for collector, item in zip(collectors, items):
            script.write(f"{collector}[{counter}] = {item}")
    if counted or not condition:
        with script.block(block):
            _assign(node, carried, finals)
        script.compound(f"for {counter} in range({trips})", block)
        return [*carried, *collectors]

    going = node.let("going", _scalar(condition))
    if limit and limit.elements is not None and not is_endless:
        done = node.let("done", "0")
        with script.block(block):  # in this form, `grad` can pass through
            if collectors:
                script.write(f"{done} = {counter} + 1")
            _assign(node, [*carried, going], [*finals, _scalar(again)])
        guarded: list[ast.stmt] = []
        with script.block(guarded):
            script.compound(f"if {going}", block)
        script.compound(f"for {counter} in range({trips})", guarded)
        return [*carried, *(_first_rows(node, each, done) for each in collectors)]
    script.write(f"{counter} = array(0)")
    with script.block(block):
        _assign(node, [*carried, going, counter], [*finals, _scalar(again), f"{counter} + 1"])
    script.compound(f"while {going} and {counter} < {trips}" if limit else f"while {going}", block)
    return list(carried)


def scan(
    node: Node,
    *inputs: Value,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Result]:
    translator, script = node.translator, node.script
    carried, scanned = _carried(node, inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes = [
        axis_of(scan_input_axes[n] if scan_input_axes else 0, each.rank) for n, each in enumerate(scanned)
    ]
    count, outside, counter = scanned[0].shape[axes[0]], set(script.names), node.name("step")

    def subscript(axis: int, directions: Sequence[int], n: int) -> str:
        return f"[{':, ' * axis}{f'{count - 1} - ' * bool(directions and directions[n])}{counter}]"

    block: list[ast.stmt] = []
    with script.block(block):
        slices = []
        for n, (each, axis) in enumerate(zip(scanned, axes)):
            name = node.let("item", f"{each}{subscript(axis, scan_input_directions, n)}")
            slices.append(
                translator.variable(name, each.dtype, each.shape[:axis] + each.shape[axis + 1 :], set())
            )
        results = translator.subgraph(body, node.scope, [*carried, *slices])
    collectors = []
    for n, item in enumerate(results[len(carried) :]):
        axis = axis_of(scan_output_axes[n] if scan_output_axes else 0, item.rank + 1)
        collectors.append(_collector(node, len(carried) + n, item, count, axis, outside))
        with script.block(block):
            script.write(f"{collectors[-1]}{subscript(axis, scan_output_directions, n)} = {item}")
    with script.block(block):
        _assign(node, carried, results[: len(carried)])
    script.compound(f"for {counter} in range({count})", block)
    return [*carried, *collectors]


RULES: Mapping[str, Rule] = {"If": if_, "Loop": loop, "Scan": scan}
