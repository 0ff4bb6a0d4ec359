"""Run-time loops: which values and states go round them, with what types, and how they end early.

A `while` that exits makes its condition false. A `for` stays a `for`, which `grad` can pass through and whose
counter has known bounds. Its body goes under a guard, and it ends when that fails (see `ForOp.guard`):

    for i { if c { break }; REST }    =>  for i, going { if going { if c { False } else { REST; True } } }

What a `return` gives leaves the loop in the carry that holds it already, or else in one of its own, which
holds nothing until then.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Block, BlockArgument

from mlgraph.core.elements import is_complex, wider
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import may_be_alike
from mlgraph.dialects.base import add_argument, arguments_of, block_of, ops_of
from mlgraph.dialects.tensor import EmptyOp, ForOp, IfOp, TensorType, WhileOp, YieldOp
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.branches import choose, is_same
from mlgraph.frontend.elaborate.exits import Ending, is_held_by
from mlgraph.frontend.tensors.conversion import as_form, as_value, own_form
from mlgraph.frontend.tensors.function import Function, Scope
from mlgraph.frontend.tensors.promotion import is_weak, outranks
from mlgraph.frontend.tensors.values import (
    Form,
    Locals,
    Range,
    Strength,
    Tensor,
    Unusable,
    are_alike,
    describe_value,
    holds_only_numbers,
    is_number,
    leaves_of,
    map_leaves,
    relisted,
)

# Takes the counter, if there is one, and the carried locals. Its ending has what they then hold.
Body = Callable[[Value | None, Locals], Ending]


@dataclass
class Memory:
    """How a loop's carries settled. An outer loop builds it again, and then it needs no second try."""

    forms: Sequence[Form] = ()
    lists_are_tensors: bool = False


def loop(function: Function, count: Value | None, initial: Locals, body: Body, memory: Memory) -> Ending:
    """Run `body` `count` times, or while the first local is true. Gives the final locals, and any result."""
    place, checks = function.place, len(function.final_checks)
    function.budget.walk(tuple(initial.values()))

    def attempt(lists_are_tensors: bool) -> Ending:
        templates = {
            name: (_Carry if lists_are_tensors and _is_list_of_numbers(each) else _template)(name, each)
            for name, each in initial.items()
        }
        final = _loop(function, count, templates, body, memory)
        memory.lists_are_tensors = lists_are_tensors
        return final

    try:
        return attempt(memory.lists_are_tensors)
    except CompileError as error:
        error.place = error.place or function.place
        if not any(map(_is_list_of_numbers, initial.values())):
            raise
        # The body may need a list of numbers as one tensor.
        del function.final_checks[checks:]
        function.at(place)
        try:
            return attempt(lists_are_tensors=True)
        except CompileError:
            raise error from None


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) > 0 and holds_only_numbers(value)


class _Carry:
    """A number or tensor that goes round a loop. One that starts as a number has yet to settle its type."""

    def __init__(self, name: str, initial: Any) -> None:
        self.name, self.initial = name, initial
        self.form = own_form(initial)
        self.constant = is_number(initial)  # so far, the body has only bound it to that number again

    def settle(self, final: Any) -> bool:
        """Adapt to what the body gave. True if nothing had to change."""
        self.constant = self.constant and is_same(self.initial, final)
        if not (isinstance(final, Tensor) or holds_only_numbers(final)):
            raise self._changes(final)
        old, given = self.form, own_form(final)
        if may_be_alike(old.shape, given.shape):  # each iteration checks that they are
            given = given._replace(shape=old.shape)
        was_weak = old.strength is Strength.WEAK
        if is_weak(final) and given.shape in ((), old.shape) and not outranks(given.dtype, old.dtype):
            self.form = old._replace(has_twin=old.has_twin or (was_weak and given.has_twin))
        elif (old.dtype, old.shape) == (given.dtype, given.shape) and not was_weak:
            self.form = old._replace(strength=max(old.strength, given.strength))
        elif is_weak(self.initial) and old.shape in ((), given.shape) and self._may_become(given.dtype):
            self.form = given
        else:
            raise self._changes(final)
        return self.form == old

    def _may_become(self, dtype: str) -> bool:
        """The start must survive, and once the type is a tensor's it only widens, so that it settles."""
        if self.form.strength is not Strength.WEAK:
            return wider(self.form.dtype, dtype) == dtype
        return not outranks(self.form.dtype, dtype) or (is_number(self.initial) and self.initial in (0, 1))

    def _changes(self, final: Any) -> CompileError:
        return _changed(self.name, self.form.describe(), final)


class _Fixed:
    """What a loop cannot carry, so that its body must leave it as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _template(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return relisted(value, [_template(name, each) for each in value])
    return _Carry(name, value) if is_number(value) or isinstance(value, Tensor) else _Fixed(value)


def _loop(function: Function, count: Value | None, templates: Locals, body: Body, memory: Memory) -> Ending:
    place, checks = function.place, len(function.final_checks)
    carries = [leaf for leaf in leaves_of(tuple(templates.values())) if isinstance(leaf, _Carry)]
    for carry, form in zip(carries, memory.forms):
        carry.form = form

    def flattened(values: Sequence[Any]) -> list[Value]:
        return [
            part
            for each, value in zip(carries, values)
            for part in as_form(function, value, each.form).values
        ]

    def filled(values: Iterator[Value], final: bool) -> Locals:
        tensors = {each: each.form.holding(values) for each in carries}

        def fill(leaf: _Carry | _Fixed) -> Any:
            if isinstance(leaf, _Fixed):
                return leaf.value
            return leaf.initial if final and leaf.constant else tensors[leaf]

        return {name: map_leaves(fill, template) for name, template in templates.items()}

    while True:  # the body is built again until the types of the carries settle
        counter = [] if count is None else [TensorType.of("i64")]
        scope = Scope(
            Block(arg_types=counter + [type_ for each in carries for type_ in each.form.types]),
            takes_states=True,
        )
        with function.within(scope):
            arguments = iter(arguments_of(scope.block))
            ending = body(next(arguments) if counter else None, filled(arguments, False))
            function.at(place)
            finals = [
                leaf for name in templates for leaf in _matched(name, templates[name], ending.names[name])
            ]
            settled = [each.settle(final) for each, final in zip(carries, finals)]
            if all(settled):
                cells = [cell for cell in scope.arguments if cell in scope.written]
                ends = [*flattened(finals), *(scope.written[cell] for cell in cells)]
                held = _held_by_carries(function, ending.result, ends)
                exits = _carried_for_exits(function, ending, held, is_counted=count is not None)
                function.insert(YieldOp(*ends, *(end for _, end in exits)))
                break
        scope.block.drop_all_references()
        del function.final_checks[checks:]

    memory.forms = [each.form for each in carries]
    starts = flattened([each.initial for each in carries])
    for cell, argument in scope.arguments.items():
        if cell not in scope.written:  # only read, so the body can use the value from outside
            assert isinstance(argument, BlockArgument)
            argument.replace_all_uses_with(function.read(cell))
            scope.block.erase_arg(argument)
    starts += map(function.read, cells)
    for start, end in exits:
        starts.append(function.add(EmptyOp(end.type)) if start is None else as_value(function, start))
        add_argument(scope.block, end.type)
    if count is None:
        op: Loop = WhileOp(starts, scope.block)
    else:
        op = ForOp(count, starts, _guarded(function, scope.block) if exits else scope.block)
    results = iter(function.insert(op))
    final = filled(results, True)
    for cell, value in zip(cells, results):
        function.write(cell, value)
    if ending.returned is False:
        return Ending(final)
    returned = Tensor(next(results))
    outside = dict(zip((end for _, end in exits[1:]), results))
    outside |= {value: op.outputs[number] for value, number in held.items()}
    result = _map_values(lambda value: outside.get(value, value), ending.result)
    is_certain = ending.returned is True and (uniform_value(op.inputs[0]) or 0) > 0
    return Ending(final, returned=is_certain or returned, result=result)


def set_aside(function: Function, result: Any) -> Any:
    """A result that is made where its `return` stands, so that no other path copies it into its carry."""
    if any(isinstance(leaf, Range) for leaf in leaves_of(result)):
        raise CompileError("a run-time range cannot leave a run-time loop", hint="return its bounds")
    outermost = function.scopes[0].block
    return _map_values(lambda value: value if block_of(value) is outermost else function.fresh(value), result)


def _map_values(move: Callable[[Value], Value], result: Any) -> Any:
    return map_leaves(lambda leaf: leaf.mapped(move) if isinstance(leaf, Tensor) else leaf, result)


def goes_on(function: Function, ending: Ending, condition: Callable[[], Tensor]) -> Tensor:
    """The condition of a `while`, which is not evaluated after an exit."""
    stopped = _has_stopped(function, ending)
    if isinstance(stopped, bool):
        return Tensor(as_value(function, False)) if stopped else condition()
    going: Tensor = choose(function, stopped, lambda: False, condition)
    return going


def _has_stopped(function: Function, ending: Ending) -> bool | Value:
    flags = [each.value for each in (ending.broke, ending.returned) if isinstance(each, Tensor)]
    if not flags:
        return bool(ending.broke or ending.returned)
    return function.map("or", *flags) if len(flags) == 2 else flags[0]


def _made_here(function: Function, result: Any) -> list[Value]:
    values = (value for leaf in leaves_of(result) if isinstance(leaf, Tensor) for value in leaf.values)
    return [value for value in dict.fromkeys(values) if block_of(value) is function.block]


def _held_by_carries(function: Function, result: Any, ends: Sequence[Value]) -> dict[Value, int]:
    """The parts of a result that a carry has whenever the body returns, each with that carry's number."""
    parts = _made_here(function, result)
    return {value: number for value in parts for number, end in enumerate(ends) if is_held_by(value, end)}


def _carried_for_exits(
    function: Function, ending: Ending, held: Collection[Value], is_counted: bool
) -> list[tuple[bool | None, Value]]:
    """How each starts and ends: whether the body has returned, what, and whether a `for` goes on."""
    carries: list[tuple[bool | None, Value]] = []
    if ending.returned is not False:
        carries.append((False, as_value(function, ending.returned)))
        carries += ((None, value) for value in _made_here(function, ending.result) if value not in held)
    if is_counted and (stopped := _has_stopped(function, ending)) is not False:
        going = as_value(function, False) if stopped is True else function.map("equal", stopped, False)
        carries.append((True, going))
    return carries


def _guarded(function: Function, body: Block) -> Block:
    """The body of a `for`, changed to do nothing once its last carry is false."""
    carried, work, rest = arguments_of(body)[1:], Block(), Block()
    for op in ops_of(body):
        work.add_op(body.detach_op(op))
    with function.within(Scope(rest, takes_states=False)):
        function.insert(YieldOp(*carried))
    with function.within(Scope(body, takes_states=False)):
        function.insert(YieldOp(*function.insert(IfOp(carried[-1], work, rest))))
    return body


def _matched(name: str, template: Any, final: Any) -> list[Any]:
    """What the body gave for each carry in the template. The rest must not have changed."""
    if isinstance(final, Unusable):
        raise CompileError(Message("'{}' {}", name, final.reason), hint=final.hint)
    if isinstance(template, _Carry):
        return [final]
    if isinstance(template, _Fixed):
        if not is_same(template.value, final):
            raise _changed(name, describe_value(template.value), final)
        return []
    if not isinstance(final, tuple) or not are_alike(template, final):
        raise _changed(name, describe_value(template), final)
    return [leaf for pair in zip(template, final) for leaf in _matched(name, *pair)]


def _changed(name: str, before: str, final: Any) -> CompileError:
    if before == describe_value(final):  # as for a sparse matrix
        return CompileError(
            Message("a run-time loop cannot change '{}', {}", name, before), hint="write 'unroll for'"
        )
    hint = "a run-time loop keeps each variable's type; 'unroll for' lets it change"
    if isinstance(final, Tensor) and is_complex(final.dtype):
        hint += f", or start it as complex with cast({name}, {final.dtype})"
    return CompileError(
        Message(
            "'{}' is {} before this loop, but {} at the end of its body", name, before, describe_value(final)
        ),
        hint=hint,
    )
