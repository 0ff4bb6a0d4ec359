"""Executes the statements of one graph call, leaving ops for whatever cannot be decided now."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import permutations
from typing import Any, Self

from mlgraph.core.errors import AssertError, CompileError
from mlgraph.core.messages import joined
from mlgraph.dialects.tensor import AssertOp, TensorType
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.elaborate import branches, loops
from mlgraph.frontend.elaborate.assignment import assign, not_a_state
from mlgraph.frontend.elaborate.exits import (
    Ending,
    Exit,
    Fork,
    Outcome,
    Side,
    ending_of,
    landed,
    merged,
    open_sides,
    result_of,
    should_merge,
)
from mlgraph.frontend.elaborate.expressions import Evaluator
from mlgraph.frontend.elaborate.namespace import Definition
from mlgraph.frontend.elaborate.parameters import check_results, match_arguments
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors import operators
from mlgraph.frontend.tensors.conversion import as_bool, as_condition, as_value, length_of
from mlgraph.frontend.tensors.indexing import items_of
from mlgraph.frontend.tensors.values import Locals, Range, Strength, Tensor, Unusable, is_state, key_of, show

Step = Callable[[], Outcome]
_GOING = ""  # the condition of a `while`, carried like a local


class Executor(Evaluator):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rebindable = set(self.names)
        self._loop_depth = self._block_depth = 0
        self._copies = 1  # how many paths round early exits the present statement is built for
        self._loop_memories: defaultdict[object, loops.Memory] = defaultdict(loops.Memory)

    def declare_slot(self, owner: Any, node: syntax.State) -> None:
        raise NotImplementedError

    def entering(
        self,
        graph: Definition,
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        captured: Locals | None = None,
    ) -> Self:
        """An evaluator in the graph's file, with its parameters bound."""
        inner = type(self)(self.function, graph.namespace, captured)
        if not graph.namespace.is_library:  # its parameters' defaults belong to its own file
            self.function.default_float = graph.namespace.environment.default_float
        match_arguments(graph.node, inner, arguments, keywords)
        return inner

    def run_graph(self, node: syntax.Graph) -> Any:
        self.rebindable, signature = set(self.names), dict(self.names)
        outcome = self._in_turn([partial(self._block, node.body), lambda: Exit("return", None)])
        assert outcome is not None
        result = result_of(self.function, outcome)
        self.names = signature
        return check_results(self, node, result)

    def _in_turn(self, steps: Iterable[Step]) -> Outcome:
        """Take each step wherever control is still going on."""
        outcome: Outcome = None
        sides: list[Side] = []
        for step in steps:
            if isinstance(outcome, Fork) and should_merge(self.function, sides, self._copies):
                outcome = self._go_on(merged(self.function, outcome))
                sides = open_sides(outcome) if outcome else []
            if outcome is None:
                outcome = step()
                sides = open_sides(outcome) if outcome else []
            else:
                copies = self._copies
                self._copies *= len(sides)
                sides = [each for side in sides for each in self._extend(side, step)]
                self._copies = copies
            if outcome and not sides:
                break
        return outcome

    def _go_on(self, after: Exit | Fork | Locals) -> Outcome:
        if isinstance(after, Exit | Fork):
            return after
        self.names = after
        return None

    def _extend(self, side: Side, step: Step) -> list[Side]:
        """Take a step on one side of a fork, and give the sides that are then open in its place."""
        with self.function.resuming(side.scopes):
            self.names = side.names
            side.outcome = step()
            side.names = self.names
        return [side] if side.outcome is None else open_sides(side.outcome)

    def _block(self, body: Sequence[syntax.Statement]) -> Outcome:
        self._block_depth += 1
        try:
            limits.within(self._block_depth, limits.NESTING, "the nesting of blocks")
            return self._in_turn(partial(self._execute, node) for node in body)
        finally:
            self._block_depth -= 1

    def _execute(self, node: syntax.Statement) -> Outcome:
        self.at(node.place)
        self.function.budget.spend()
        outcome: Outcome = getattr(self, f"_execute_{type(node).__name__.lower()}")(node)
        return outcome

    def _execute_default(self, node: syntax.Default) -> None:
        raise CompileError("'default' belongs at the top of the file, and holds for all of it")

    def _execute_assign(self, node: syntax.Assign) -> None:
        assign(self, node, self.rebindable)

    def _execute_graph(self, node: syntax.Graph) -> None:
        self.names[node.name] = self.closure_of(node)

    def _execute_ref(self, node: syntax.Ref) -> None:
        self.bind(node.target, self.evaluate(node.value))
        self.rebindable -= {each.name for each in syntax.names_bound_by(node.target)}

    def _execute_const(self, node: syntax.Const) -> None:
        raise CompileError("a const belongs at the top of the file", hint=f"here, write '{node.name} = ...'")

    def _execute_state(self, node: syntax.State) -> None:
        if node.slot is None:
            hint = "declare it at the top of the file, or as a slot of another state: 'state p.m = ...'"
            raise CompileError("a graph cannot declare a state of its own", hint=hint)
        owner = self.look_up(node.name)
        if not is_state(owner):
            raise not_a_state(owner)
        self.declare_slot(owner, node)

    def _execute_evaluate(self, node: syntax.Evaluate) -> None:
        if not isinstance(node.value, syntax.Call | syntax.Literal | syntax.Comprehension):
            self.evaluate(node.value)
            self.at(node.place)
            raise CompileError(
                "the value of this expression is not used", hint="to run on over a line end, open a '('"
            )
        self.evaluate(node.value)

    def _execute_return(self, node: syntax.Return) -> Exit:
        result = self.value(node.value) if node.value else None
        return Exit("return", loops.set_aside(self.function, result) if self._loop_depth else result)

    def _execute_jump(self, node: syntax.Jump) -> Exit:
        return Exit(node.word)

    def _execute_assert(self, node: syntax.Assert) -> None:
        condition = as_condition(self.function, self.evaluate(node.condition))
        if condition is True:
            return
        message = "assertion failed"
        if node.message:
            parts = self.evaluate(node.message)
            self.function.budget.walk(parts)
            message = joined(" ", map(show, parts)) if isinstance(node.message, syntax.List) else show(parts)
        self.at(node.place)
        if condition is False:
            if self.namespace.is_library:
                raise CompileError(message)
            if not self.function.is_in_branch:
                raise _failed(node, message)
            condition = as_value(self.function, False)  # it fails only if this branch is taken
        self.function.insert(AssertOp(condition, str(message)))

    def _execute_on(self, node: syntax.On) -> Outcome:
        with self.function.pinned(node.device):
            return self._block(node.body)

    def _execute_if(self, node: syntax.If) -> Outcome:
        condition = as_condition(self.function, self.evaluate(node.condition))
        if isinstance(condition, bool):
            return self._block(node.body if condition else node.otherwise)
        self.at(node.place)
        if node.exits:
            return self._fork(node, condition)
        before = self.names

        def binding(body: Sequence[syntax.Statement]) -> Locals:
            self.names = dict(before)
            self._block(body)
            return self.names

        self.names = branches.branch(
            self.function, condition, lambda: binding(node.body), lambda: binding(node.otherwise)
        )
        return None

    def _fork(self, node: syntax.If, condition: Value) -> Outcome:
        fork = Fork(self.function, condition, self.names)
        self._extend(fork.then, partial(self._block, node.body))
        self._extend(fork.otherwise, partial(self._block, node.otherwise))
        if should_merge(self.function, open_sides(fork), self._copies):
            return self._go_on(merged(self.function, fork))
        return fork

    def _execute_for(self, node: syntax.For) -> Outcome:
        items = self.evaluate(node.items)
        self.at(node.place)
        if isinstance(items, range | Range) and not node.unrolled:
            return self._counted_loop(node, items)
        if isinstance(items, Range):
            raise CompileError("'unroll for' needs a range that is known at compile time")
        items = items_of(self.function, items)
        targets = {each.name for each in syntax.names_bound_by(node.target)}
        exits = syntax.exits_from(node.body)

        def land(outcome: Outcome, word: str) -> Outcome:
            return self._go_on(landed(self.function, outcome, word, self.names)) if word in exits else outcome

        def iteration(item: Any) -> Outcome:
            self.at(node.place)
            self.function.budget.spend()
            self.bind(node.target, item)
            self.rebindable -= targets
            return land(self._block(node.body), "continue")

        outcome = self._in_turn(partial(iteration, item) for item in items)
        self.rebindable |= targets
        return land(outcome, "break")

    def _counted_loop(self, node: syntax.For, numbers: range | Range) -> Outcome:
        function = self.function
        if not isinstance(node.target, syntax.Name):
            raise CompileError("a range gives one number at a time, so it takes one name")

        def calculate(left: Any, symbol: str, right: Any) -> Any:
            return operators.binary(function, symbol, left, right)

        if isinstance(numbers, range):
            if not numbers:
                return None
            count = length_of(numbers)
        else:
            if isinstance(numbers.step, Tensor):
                function.insert(
                    AssertOp(calculate(numbers.step, "!=", 0).value, "the step of a range cannot be 0")
                )
            bounds = numbers.start, numbers.stop
            if any(type(each) is int and abs(each) >= 2**62 for each in bounds):  # as an endless range has
                for low, high in permutations(bounds):
                    fits = calculate(
                        calculate(low, "<", high), "==", calculate(calculate(high, "-", low), ">", 0)
                    )
                    function.insert(
                        AssertOp(as_value(function, fits), "this range is too long for an i64 to count")
                    )
            count = calculate(
                0, "-", calculate(calculate(numbers.start, "-", numbers.stop), "//", numbers.step)
            )

        def body(counter: Value | None) -> Outcome:
            assert counter is not None
            index = calculate(calculate(Tensor(counter), "*", numbers.step), "+", numbers.start)
            self.bind(node.target, Tensor(index.value, Strength.INDEX))
            return self._block(node.body)

        # As in Python, a name that held an integer before the loop holds the last index after it.
        earlier = self.names.get(index := node.target.name)
        held_integer = type(earlier) is int or (
            isinstance(earlier, Tensor) and earlier.type == TensorType.of("i64")
        )
        return self._loop(
            node, as_value(function, count, "i64"), {index: earlier} if held_integer else {}, body
        )

    def _execute_while(self, node: syntax.While) -> Outcome:
        first = self._condition_of(node)
        self.at(node.place)
        outcome = self._loop(node, None, {_GOING: first}, lambda _: self._block(node.body))
        return outcome.then.outcome if isinstance(outcome, Fork) and _ends_only_by_return(node) else outcome

    def _condition_of(self, loop: syntax.While) -> Tensor:
        return as_bool(self.function, as_condition(self.function, self.evaluate(loop.condition)))

    def _loop(
        self, node: syntax.For | syntax.While, count: Value | None, initial: Locals,
        body: Callable[[Value | None], Outcome],
    ) -> Outcome:  # fmt: skip
        loop = f"the run-time loop on line {node.place.line}"
        before = dict(self.names)
        assigned, named = _names_rebound_in(node)
        for name in named:
            if name in before and name not in (*assigned, *initial):
                before[name] = Unusable(
                    f"is rebound by a 'for', a 'ref' or a 'graph' in {loop}", "rename one of them"
                )
        for name in assigned:
            if name not in before and isinstance(self.namespace.declarations.get(name), syntax.Const):
                before[name] = Unusable(f"is a const, but {loop} assigns to it", "copy it to a local first")
            elif name in before and not isinstance(before[name], Unusable):
                # A name that must not be rebound keeps its state, so that the body reports the mistake.
                initial[name] = (
                    self.function.value_of(before[name]) if name in self.rebindable else before[name]
                )

        def iteration(counter: Value | None, carried: Locals) -> Ending:
            self.names = before | carried
            ending = ending_of(self.function, body(counter), self.names)
            if ending.returned is not True:
                self.names = ending.names
            else:  # nothing reads them again
                self.names |= carried
            if isinstance(node, syntax.While):
                self.at(node.place)
                self.names[_GOING] = loops.goes_on(self.function, ending, lambda: self._condition_of(node))
            return ending._replace(names={name: self.function.value_of(self.names[name]) for name in carried})

        inputs = tuple(
            (name, self.names[name]) for name in sorted(syntax.names_used_in(node) & self.names.keys())
        )
        memory = self._loop_memories[node.place, key_of(inputs, {})]
        self._loop_depth += 1
        try:
            final = loops.loop(self.function, count, initial, iteration, memory)
        finally:
            self._loop_depth -= 1
        ended = Unusable(f"was first bound in {loop}, and ended with it", "give it a value before the loop")
        self.names = {name: ended for name in self.names if name not in self.namespace} | before | final.names
        self.names.pop(_GOING, None)
        if isinstance(final.returned, bool):
            return Exit("return", final.result) if final.returned else None
        fork = Fork(self.function, final.returned.value, self.names)
        fork.then.outcome = Exit("return", final.result)
        return fork


def _failed(assertion: syntax.Assert, message: str) -> AssertError:
    def integers(nodes: Iterable[object]) -> list[int]:
        values = (each.value for each in nodes if isinstance(each, syntax.Literal))
        return [value for value in values if type(value) is int]

    nodes = list(syntax.nodes_in(assertion.condition))[::-1]  # from left to right
    error = AssertError(message)
    error.literals = [
        *integers(nodes),
        *(integers(each.items) for each in nodes if isinstance(each, syntax.List)),
    ]
    return error


def _ends_only_by_return(loop: syntax.While) -> bool:
    is_endless = isinstance(loop.condition, syntax.Literal) and bool(loop.condition.value)
    return is_endless and "break" not in syntax.exits_from(loop.body)


def _names_rebound_in(loop: syntax.For | syntax.While) -> tuple[list[str], list[str]]:
    """Those that are assigned to, and those that a `for`, a `ref` or a `graph` gives to something else."""
    assigned, named = [], []
    for each in syntax.statements_in([loop]):
        if isinstance(each, syntax.Assign) and each.operator != ":=":
            assigned += [name.name for name in syntax.names_bound_by(*each.targets)]
        elif isinstance(each, syntax.For | syntax.Ref):
            named += [name.name for name in syntax.names_bound_by(each.target)]
        elif isinstance(each, syntax.Graph):
            named.append(each.name)
    return assigned, named
