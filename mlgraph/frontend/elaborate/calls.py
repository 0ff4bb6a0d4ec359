"""Calls. Library graphs are written out where they are called; a user's graph becomes a function."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.frontend import limits
from mlgraph.frontend.elaborate import kernels
from mlgraph.frontend.elaborate.closures import closure_of
from mlgraph.frontend.elaborate.initialisers import slot_like
from mlgraph.frontend.elaborate.namespace import Definition
from mlgraph.frontend.elaborate.specialisations import RECURSION_HINT, Call, body_of
from mlgraph.frontend.elaborate.statements import Executor
from mlgraph.frontend.library import EXACT_FILES
from mlgraph.frontend.library.derivatives import DERIVATIVES
from mlgraph.frontend.library.precision import rounded_like
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import (
    Builtin,
    Callee,
    Closure,
    ElementType,
    describe_value,
)


class Elaborator(Executor):
    def declare_slot(self, owner: Any, node: syntax.State) -> None:
        assert node.slot is not None
        inner = Function(self.function.unit, self.function.environment, self.function.place)
        like = slot_like(Elaborator(inner, self.namespace, dict(self.names)), node)
        self.function.read(self.function.unit.slot(owner, node.slot, like))

    def call(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        function, place, default_float = self.function, self.function.place, self.function.default_float
        if not isinstance(callee, Builtin | Definition | Closure):
            hint = f"convert with cast(x, {callee.name})" if isinstance(callee, ElementType) else None
            raise CompileError(Message("cannot call {}", describe_value(callee)), hint=hint)
        function.budget.spend()
        function.budget.call_depth += 1
        try:
            limits.within(function.budget.call_depth, limits.CALL_DEPTH, "the depth of calls", RECURSION_HINT)
            if isinstance(callee, Builtin):
                result = _call_builtin(function, callee, arguments, keywords)
                if callee.name == "cast" and not self.namespace.is_library:
                    function.unit.explicit_casts.add(result.value)
                return result
            if isinstance(callee, Closure):
                return callee.code(self, callee, arguments, keywords)
            inner = self.entering(callee, arguments, keywords)
            if isinstance(callee.node, syntax.Kernel):
                return kernels.call(inner, callee.node, lambda f: Elaborator(f, callee.namespace))
            if callee.namespace.is_library:
                with function.exactly(callee.node.place.file in EXACT_FILES):
                    result = inner.run_graph(callee.node)
                if self.namespace.is_library:
                    return result
                return rounded_like(function, result, (*arguments, *keywords.values()))
            return Call(function, body_of(callee, Elaborator), inner.names).make()
        except CompileError as error:
            name = callee.name
            if error.place is None and function.place != place and not isinstance(callee, Builtin):
                error.place = function.place  # in the type or default of a parameter
                error.calls.append((name, place))
            if error.place is None and not self.namespace.is_library and name not in error.message.split():
                error.message = Message("in {}: {}", name, error.message)
            raise
        finally:
            function.budget.call_depth -= 1
            function.default_float = default_float
            if function.place is not place and not isinstance(callee, Builtin):
                function.at(place)

    def closure_of(self, node: syntax.Graph) -> Closure:
        return closure_of(self, node)


def _call_builtin(
    function: Function, builtin: Builtin, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    if builtin.name in DERIVATIVES and arguments and isinstance(arguments[0], Callee):
        rest = {"jvp": "x, v", "vjp": "x, u"}.get(builtin.name, "x")
        hint = f"compute the loss, and then write {builtin.name}(loss, {rest})"
        hint += f"; for a function, write lambda {rest}: {builtin.name}(f(x), {rest})"
        raise CompileError(f"{builtin.name} takes a value, not a function", hint=hint)
    try:
        return builtin.function(function, *arguments, **keywords)
    except TypeError:
        signature = inspect.signature(builtin.function)
        parameters = list(signature.parameters.values())[1:]
        try:
            signature.replace(parameters=parameters).bind(*arguments, **keywords)
        except TypeError as mismatch:
            shown = [str(each.replace(annotation=each.empty)) for each in parameters]
            raise CompileError(str(mismatch), hint=f"write {builtin.name}({', '.join(shown)})") from None
        raise
