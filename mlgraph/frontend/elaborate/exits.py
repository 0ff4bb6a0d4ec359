"""`return`, `break` and `continue`, in an IR whose branches have only one way out.

A run-time `if` that may exit is a `Fork`. Its blocks stay open, and each later statement is added to
every side that has not exited. With one such side, that is all there is to it:

    if a { return x }; REST           =>  if a { x } else { REST }

With several, the rest would be built once for each, and would double with every such `if`. So they are
merged first, into a branch that gives a flag for each kind of exit:

    if a { if b { return x } }; REST  =>  done, result = if a { if b { True, x } else { False, _ } }
                                                         else { False, _ }
                                          if done { result } else { REST }

A long chain of forks is merged in the same way, which keeps the IR shallow.

A side that took a `break` or a `continue` keeps its locals. In an unrolled loop it opens again where that
jump lands. In a run-time loop, the end of the body closes every fork, and `loops` gets the flags.

The rest may depend on what merging loses: a size that differs by path, say, or which variable a local
names. That ends in an error, and `entry` then builds the graph again with the next kind of `Merging`. A local
that merging would convert, such as the `k` of `2 ** -k`, could change unnoticed. So at first it is dropped,
and if it proves to be needed, its paths stay apart.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError
from mlgraph.dialects.base import position_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import EmptyOp, IfOp, ReshapeOp
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.tensor.derivatives import is_named_as_variable
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.branches import UNREAD, as_result, is_same, join
from mlgraph.frontend.tensors.function import Function, Merging, Scope
from mlgraph.frontend.tensors.promotion import is_weak, outranks, own_dtype
from mlgraph.frontend.tensors.values import Cell, Locals, Tensor, Unusable, is_number, key_of, leaves_of

# Joined like locals, under names that none can have: a flag for each kind of exit, and what is returned.
_WORDS, _RESULT = ("return", "break", "continue"), "<result>"
_DEEPEST = 24  # of a chain of forks, since the passes' work on a branch grows with all that it holds
_MOST_APART = 16  # paths, for the sake of a number that could be a run-time one


class Exit(NamedTuple):
    word: str
    result: Any = UNREAD
    kept: tuple[str, ...] = ()  # the locals that keep their values past a `return`, since it gives them


@dataclass(eq=False)
class Side:
    """One side of a fork. It is open while it has no outcome."""

    scopes: list[Scope]  # its own is the last
    names: Locals
    outcome: Outcome = None


class Fork:
    def __init__(self, function: Function, condition: Value, names: Locals) -> None:
        self.condition, self.place, self.pin = condition, function.place, function.pin
        self.then, self.otherwise = (
            Side([*function.scopes, Scope(Block(), takes_states=False)], dict(names)) for _ in range(2)
        )


Outcome = Exit | Fork | None  # of some statements. None if control simply goes on after them.


class Ending(NamedTuple):
    """How a run-time loop's body ended. Each flag is a `bool` scalar, or is known."""

    names: Locals
    broke: bool | Tensor = False
    returned: bool | Tensor = False
    result: Any = UNREAD


def open_sides(outcome: Exit | Fork) -> list[Side]:
    """Where control goes on, in a fork and in those within it."""
    return [side for side in _last_sides(outcome) if side.outcome is None]


def _last_sides(outcome: Outcome) -> Iterator[Side]:
    """Those that are open or have exited."""
    if isinstance(outcome, Fork):
        for side in (outcome.then, outcome.otherwise):
            yield from _last_sides(side.outcome) if isinstance(side.outcome, Fork) else [side]


def result_of(function: Function, outcome: Exit | Fork) -> Any:
    """What a graph returns, once no side is open."""
    return outcome.result if isinstance(outcome, Exit) else _closed(function, outcome)[_RESULT]


def ending_of(function: Function, outcome: Outcome, names: Locals) -> Ending:
    """Close the body of a run-time loop. A local is `UNREAD` if every path returns."""
    if isinstance(outcome, Fork):
        _reopen(outcome, "continue")
        _keep_returned_locals(outcome)
        names = _closed(function, outcome)
    else:
        names = _bound_at(outcome, names, (), dict.fromkeys(names, UNREAD))
    broke, returned, _, result = map(names.pop, ("break", "return", "continue", _RESULT))
    return Ending(names, broke, returned, result)


def _keep_returned_locals(fork: Fork) -> None:
    """A tensor that a loop carries and returns can then leave in one carry, and is never copied."""
    sides = list(_last_sides(fork))
    others = [side for side in sides if not _has_returned(side.outcome)]
    for side in sides:
        if isinstance(side.outcome, Exit) and side not in others:
            results = [each for each in leaves_of(side.outcome.result) if isinstance(each, Tensor)]
            kept = (
                name
                for name, local in side.names.items()
                if isinstance(local, Tensor) and any(is_held_by(each.value, local.value) for each in results)
                if others and all(getattr(x.names.get(name), "form", None) == local.form for x in others)
            )
            side.outcome = side.outcome._replace(kept=tuple(kept))


def is_held_by(result: Value, local: Value) -> bool:
    """Whether a local has a result's value on every path that gives the result one."""
    op = result.owner
    if result.type != local.type or result is local or isinstance(op, EmptyOp):
        return result.type == local.type
    if isinstance(op, IfOp):
        sides = (yielded(block) for block in op.blocks)
        return all(
            is_held_by(side[position_of(result)], side[position_of(local)] if local.owner is op else local)
            for side in sides
        )
    return isinstance(op, ReshapeOp) and is_held_by(op.x, local)


def landed(function: Function, outcome: Outcome, word: str, names: Locals) -> Exit | Fork | Locals:
    """Go on where an unrolled loop's `break` or `continue` leads. If no other exit is left, the locals."""
    if not isinstance(outcome, Fork):
        return names if outcome is None or outcome.word == word else outcome
    _reopen(outcome, word)
    if any(side.outcome for side in _last_sides(outcome)):
        return outcome
    return _locals_in(_closed(function, outcome))


def _reopen(fork: Fork, word: str) -> None:
    for side in _last_sides(fork):
        if isinstance(side.outcome, Exit) and side.outcome.word == word:
            side.outcome = None


def should_merge(function: Function, sides: list[Side], copies: int) -> bool:
    """Whether to make one of the open sides of a fork, in code that is itself built `copies` times."""
    if not sides or (merging := function.unit.merging) is Merging.NONE:
        return False
    is_deep = len(sides[0].scopes) - len(function.scopes) > _DEEPEST
    keeps_numbers = copies * len(sides) <= _MOST_APART and not is_deep
    return (len(sides) > 1 or is_deep) and (merging is Merging.ALL or not _converted(sides, keeps_numbers))


def merged(function: Function, fork: Fork) -> Fork | Locals:
    """A fork with the same meaning, which has only one open side. If no side has exited, the locals."""
    function.unit.has_merged_paths = True
    sides = open_sides(fork)
    if function.unit.merging is Merging.ALL:
        dropped = dict.fromkeys(_converted(sides, True), Unusable("differs on the ways round an early exit"))
        for side in sides:
            side.names = side.names | dropped
    unmerged, apart = sides[0].names, _unlike_at_jumps(fork)
    joined = _closed(function, fork, apart)
    names = _locals_in(joined)
    _forbid_gradients_by(function, [each for name, each in names.items() if each is not unmerged.get(name)])
    at_jumps = {name: each for name, each in names.items() if name not in apart}
    at_jumps |= {name: joined[_at_jump(name)] for name in apart if _at_jump(name) in joined}

    def chain(words: list[str]) -> Fork:
        word, *others = words
        fork = Fork(function, joined[word].value, names)
        fork.then.outcome = Exit(word, joined[_RESULT] if word == "return" else UNREAD)
        fork.then.names = dict(at_jumps)
        if others:
            with function.resuming(fork.otherwise.scopes):
                fork.otherwise.outcome = chain(others)
        return fork

    taken = [word for word in _WORDS if joined[word] is not False]
    return chain(taken) if taken else names


def _unlike_at_jumps(fork: Fork) -> list[str]:
    """The locals that must not be joined with their values at a jump, since that would convert them.

    The others are, which lets a tensor be updated in place on either path.
    """
    sides = [side for side in _last_sides(fork) if not _has_returned(side.outcome)]
    if not any(side.outcome for side in sides):
        return []
    return [
        name
        for name in dict.fromkeys(name for side in sides for name in side.names)
        if len({key_of(side.names.get(name, UNREAD), {}) for side in sides}) > 1
    ]


def _has_returned(outcome: Outcome) -> bool:
    return isinstance(outcome, Exit) and outcome.word == "return"


def _at_jump(name: str) -> str:
    return f"<{name} at a jump>"


def _locals_in(joined: Locals) -> Locals:
    return {name: each for name, each in joined.items() if name not in _WORDS and not name.startswith("<")}


def _closed(function: Function, fork: Fork, apart: Collection[str] = ()) -> Locals:
    """Make the branch. Besides the locals, it gives which exit was taken, and what was returned."""
    unread = {
        _at_jump(name) if side.outcome and name in apart else name: UNREAD
        for side in _last_sides(fork)
        if not _has_returned(side.outcome)
        for name in side.names
    }

    def bound_by(side: Side) -> Locals:
        if not isinstance(side.outcome, Fork):
            return _bound_at(side.outcome, side.names, apart, unread)
        with function.resuming(side.scopes):
            return close(side.outcome)

    def close(fork: Fork) -> Locals:
        sides = [bound_by(fork.then), bound_by(fork.otherwise)]
        function.at(fork.place)
        with function.pinned(fork.pin):
            names = join(function, fork.condition, [fork.then.scopes[-1], fork.otherwise.scopes[-1]], sides)
        as_result(names[_RESULT])
        return names

    return close(fork)


def _bound_at(exit_: Exit | None, names: Locals, apart: Collection[str], unread: Locals) -> Locals:
    """What one path hands to a join. `unread` has each name that any path does."""
    if exit_ is None:
        names = names | {key: UNREAD for key in map(_at_jump, apart) if key in unread}
    elif exit_.word == "return":
        names = unread | {name: names[name] for name in exit_.kept}
    else:
        names = {_at_jump(name) if name in apart else name: each for name, each in names.items()}
        names |= {name: UNREAD for name in apart if name in unread}
    word, result = exit_[:2] if exit_ else (None, UNREAD)
    return names | {each: each == word for each in _WORDS} | {_RESULT: result}


def _converted(sides: list[Side], keeps_numbers: bool) -> list[str]:
    return [
        name
        for first, second in combinations(sides, 2)
        for name, value in first.names.items()
        if _is_converted(keeps_numbers, value, second.names.get(name))
    ]


def _is_converted(keeps_numbers: bool, *pair: Any) -> bool:
    """Whether joining two values would broadcast or promote one, which could change a result unnoticed."""
    if pair[0] is pair[1] or not all(
        is_number(each) or isinstance(each, Tensor | Cell | tuple) for each in pair
    ):
        return False
    if lists := [each for each in pair if isinstance(each, tuple)]:
        return len(lists) == 1 or any(_is_converted(keeps_numbers, *items) for items in zip(*lists))
    if keeps_numbers and any(map(is_number, pair)):
        return not is_same(*pair)
    if len({getattr(each, "shape", ()) for each in pair}) > 1:
        return True
    if len(strong := [each for each in pair if not is_weak(each)]) == 1 and is_inexact(strong[0].dtype):
        return any(outranks(own_dtype(each), strong[0].dtype) for each in pair)
    return bool(strong) and own_dtype(pair[0]) != own_dtype(pair[1])


def _forbid_gradients_by(function: Function, joined: list[Any]) -> None:
    """A joined local is a new variable, on which nothing computed before the join depends."""
    values = [leaf.value for leaf in leaves_of(tuple(joined)) if isinstance(leaf, Tensor)]

    def check() -> None:
        for use in (use for value in values for use in value.uses):
            if is_named_as_variable(use):
                message = "there are too many early exits between this grad and its variable"
                raise CompileError(message, place_of(use.operation), "move them into a graph of their own")

    function.final_checks.append(check)
