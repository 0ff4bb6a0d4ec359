"""What `vmap`, `custom_gradient` and `recompute` share, and the last of them.

Each gives a closure over a graph. Calling that makes a function which calls the graph, and an op that says
what is to be done with the function. The passes in `transforms/derive` do it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects.builtin import UnitAttr

from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.dialects.tensor.control import RECOMPUTE
from mlgraph.frontend.elaborate.specialisations import Body, Call
from mlgraph.frontend.elaborate.statements import Executor
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import (
    Builtin,
    Callee,
    Closure,
    Locals,
    Record,
    describe_value,
)


def recompute(function: Function, f: Any) -> Closure:
    """A graph like `f` that saves only its arguments for the backward pass."""
    return Closure("recompute", _call_recomputed, (as_graph(f),))


def as_graph(value: Any) -> Any:
    if not isinstance(value, Callee):
        raise CompileError(
            Message("expected a graph, but this is {}", describe_value(value)),
            hint="pass a graph by its name, or write 'lambda x: ...'",
        )
    return value


def outlined(
    evaluator: Executor, closure: Closure, arguments: Sequence[Any], keywords: Locals,
    convert: Callable[[Function, Any], Any] = lambda _, result: result,
) -> Call:  # fmt: skip
    """A call of a function that calls the closure's graph. It takes the arguments first."""
    caller, default_float = evaluator.function, evaluator.function.default_float

    def run(function: Function, names: Locals) -> Any:
        function.default_float = default_float
        given = names["keywords"].by_name()
        inner = type(evaluator)(function, evaluator.namespace)
        return convert(
            function, function.value_of(inner.call(names["closure"].parts[0], names["arguments"], given))
        )

    named = Record.of(list(keywords), list(keywords.values()))
    body = Body(closure.name, caller.place, caller.environment, (caller.place, default_float), run)
    return Call(caller, body, {"arguments": tuple(arguments), "keywords": named, "closure": closure})


def _call_recomputed(
    evaluator: Executor, closure: Closure, arguments: Sequence[Any], keywords: Locals
) -> Any:
    call = outlined(evaluator, closure, arguments, keywords)
    call.function.attributes[RECOMPUTE] = UnitAttr()
    return call.make()


RECOMPUTE_BUILTIN = Builtin("recompute", recompute)
