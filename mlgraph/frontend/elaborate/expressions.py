"""Evaluates expressions. A state stays a state until something needs its value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

from mlgraph.core.errors import CompileError, Place, did_you_mean
from mlgraph.core.messages import Message
from mlgraph.core.signature import ANY_COUNT, CountNeededError
from mlgraph.dialects.tensor import TransposeOp
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.elaborate import branches
from mlgraph.frontend.elaborate.namespace import Definition, Namespace
from mlgraph.frontend.syntax import habits
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors import operators
from mlgraph.frontend.tensors.conversion import as_bool, as_condition, as_int, as_value, part_of, through
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.indexing import items_of, subscripted
from mlgraph.frontend.tensors.products import transposed
from mlgraph.frontend.tensors.promotion import own_dtype
from mlgraph.frontend.tensors.sizes import as_seen
from mlgraph.frontend.tensors.values import (
    Builtin,
    Callee,
    Cell,
    Closure,
    ElementType,
    Record,
    SparseMatrix,
    Tensor,
    Unusable,
    WhichStateError,
    describe_value,
    holds_only_numbers,
    is_number,
    is_state,
)

Evaluate = Callable[[syntax.Expression], Any]
_PASS_STATES_ON = (
    syntax.List,
    syntax.Comprehension,
    syntax.Binary,
    syntax.Call,
    syntax.Subscript,
    syntax.Conditional,
)


class Evaluator:
    def __init__(self, function: Function, namespace: Namespace, names: dict[str, Any] | None = None) -> None:
        self.function = function
        self.namespace = namespace
        self.names = names or {}
        self._depth = 0

    def at(self, place: Place) -> None:
        """Library code keeps the place of the user's call."""
        if not self.namespace.is_library:
            self.function.at(place)

    def call(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def closure_of(self, node: syntax.Graph) -> Any:
        raise NotImplementedError

    def value(self, node: syntax.Expression) -> Any:
        """Each state is read where it stands, so that a later item of a list cannot change an earlier one."""
        return self.function.value_of(self.evaluate(node, self.value))

    def evaluate(self, node: syntax.Expression, each_item: Evaluate | None = None) -> Any:
        if isinstance(node, syntax.Literal):
            return node.value
        self.at(node.place)
        if isinstance(node, syntax.Name):
            return self.look_up(node.name)
        self._depth += 1
        try:
            limits.within(self._depth, limits.NESTING, "the nesting of this expression")
            self.function.budget.spend()
            rule = getattr(self, f"_{type(node).__name__.lower()}")
            value = (
                rule(node, each_item or self.evaluate) if isinstance(node, _PASS_STATES_ON) else rule(node)
            )
        finally:
            self._depth -= 1
        if isinstance(value, tuple) and not isinstance(node, syntax.Subscript | syntax.Attribute):
            self.function.budget.measure(value)
        return value

    def _may_update(self, *nodes: syntax.Expression) -> bool:
        """Whether these call one of the program's own graphs. A state before them must then be read first."""
        return not self.namespace.is_library and any(
            not isinstance(each, syntax.Name)
            or each.name in self.names
            or each.name in self.namespace.declarations
            for each in syntax.callees_in(nodes)
        )

    def look_up(self, name: str) -> Any:
        if name in self.names:
            value = self.names[name]
            if isinstance(value, Unusable):
                raise CompileError(Message("'{}' {}", name, value.reason), hint=value.hint)
            if isinstance(value, Tensor) and not self.namespace.is_library:
                value.name = name
            return value
        if name not in self.namespace:
            own = [*self.names, *self.namespace.declarations]
            raise habits.undefined(name, own, self.namespace.visible_names())
        return self.namespace[name]

    def bind(self, target: syntax.Expression, value: Any) -> None:
        """Give names to a value as it is, states included."""
        if isinstance(target, syntax.Name):
            self.names[target.name] = value
        else:
            assert isinstance(target, syntax.List)
            for each, item in zip(target.items, self.unpacked(value, len(target.items))):
                self.bind(each, item)

    def unpacked(self, value: Any, count: int) -> Sequence[Any]:
        is_sequence = isinstance(value, tuple | range | str) or bool(getattr(value, "shape", ()))
        if not is_sequence or len(items := items_of(self.function, value)) != count:
            names = "name" if count == 1 else "names"
            raise CompileError(Message("cannot unpack {} into {} {}", describe_value(value), count, names))
        return items

    def _list(self, node: syntax.List, each_item: Evaluate) -> Any:
        self.function.budget.spend(len(node.items) / 8)
        return tuple([each_item(item) for item in node.items])

    def _graph(self, node: syntax.Graph) -> Any:
        return self.closure_of(node)

    def _slice(self, node: syntax.Slice) -> Any:
        return slice(*(self.value(bound) if bound else None for bound in node.bounds))

    def _comprehension(self, node: syntax.Comprehension, each_item: Evaluate) -> Any:
        def generate(clauses: Sequence[syntax.Clause]) -> Iterator[Any]:
            if not clauses:
                yield each_item(node.item)
                return
            target, items, condition = clauses[0]
            for item in items_of(self.function, self.evaluate(items)):
                self.function.budget.spend()
                self.bind(target, item)
                wanted = condition is None or as_condition(self.function, self.evaluate(condition))
                if not isinstance(wanted, bool):
                    raise CompileError("the condition of a comprehension must be known at compile time")
                if wanted:
                    yield from generate(clauses[1:])

        limits.within(len(node.clauses), limits.NESTING, "the nesting of this comprehension")
        outer, self.names = self.names, dict(self.names)
        try:
            return tuple(generate(node.clauses))
        finally:
            self.names = outer

    def _unary(self, node: syntax.Unary) -> Any:
        operand = self.value(node.operand)
        self.at(node.place)
        if node.operator != "not":
            return operators.unary(self.function, node.operator, operand)
        condition = as_condition(self.function, operand, "negate a mask with '~'")
        return (
            not condition
            if isinstance(condition, bool)
            else Tensor(self.function.map("xor", condition, True))
        )

    def _binary(self, node: syntax.Binary, each_item: Evaluate) -> Any:
        chain = [node]  # a sum of thousands of terms nests to the left, too deep for recursion
        while isinstance(chain[-1].left, syntax.Binary):
            chain.append(chain[-1].left)
        self.function.budget.spend(len(chain) - 1)
        result = self.evaluate(chain[-1].left, each_item)
        for link in reversed(chain):
            if not isinstance(result, tuple):  # before the right side can update it
                result = self.function.value_of(result)
            right = self.evaluate(link.right, each_item)
            self.at(link.place)
            # Joining two lists keeps the states in them.
            if not (isinstance(result, tuple) and isinstance(right, tuple) and link.operator == "+"):
                result, right = self.function.value_of(result), self.function.value_of(right)
            result = operators.binary(self.function, link.operator, result, right)
        return result

    def _logical(self, node: syntax.Logical) -> Any:
        left = self.evaluate(node.left)
        self.at(node.place)
        return self._short_circuit(left, node.operator == "or", lambda: self.evaluate(node.right))

    def _chain(self, node: syntax.Chain) -> Any:
        def compare(left: Any, link: syntax.Binary, *rest: syntax.Binary) -> Any:
            right = self.value(link.right)
            self.at(link.place)
            result = operators.binary(self.function, link.operator, left, right)
            return self._short_circuit(result, False, lambda: compare(right, *rest)) if rest else result

        limits.within(len(node.links), limits.NESTING, "the length of this chain of comparisons")
        return compare(self.value(node.links[0].left), *node.links)

    def _short_circuit(self, left: Any, is_or: bool, right: Callable[[], Any]) -> Any:
        hint = "combine masks with '&' and '|', as in (0 < x) & (x < 1)"
        condition = as_condition(self.function, left, hint)
        if isinstance(condition, bool):
            return left if condition == is_or else right()

        def second() -> Any:
            value = self.function.value_of(right())
            truth = as_condition(self.function, value, hint)
            is_scalar = is_number(value) or (isinstance(value, Tensor) and not value.shape)
            return value if is_scalar else as_bool(self.function, truth)

        def first() -> Any:
            return is_or if left.dtype == "bool" or left.shape else left

        return branches.choose(self.function, condition, *((first, second) if is_or else (second, first)))

    def _conditional(self, node: syntax.Conditional, each_item: Evaluate) -> Any:
        condition = as_condition(self.function, self.evaluate(node.condition))
        if isinstance(condition, bool):
            return self.evaluate(node.then if condition else node.otherwise, each_item)
        self.at(node.place)
        return branches.choose(
            self.function, condition, lambda: self.value(node.then), lambda: self.value(node.otherwise)
        )

    def _call(self, node: syntax.Call, each_item: Evaluate) -> Any:
        callee = self.evaluate(node.callee)
        may_update = self._may_update(*node.arguments, *(each.value for each in node.keywords))

        def argument(expression: syntax.Expression, parameter: int | str) -> Any:
            if isinstance(callee, Builtin) and not callee.takes_states:
                return self.value(expression)
            if not may_update or _keeps_states(callee, parameter):
                return self.evaluate(expression)
            return each_item(expression) if isinstance(callee, Builtin) else self.value(expression)

        arguments = [argument(each, number) for number, each in enumerate(node.arguments)]
        keywords = {each.name: argument(each.value, each.name) for each in node.keywords}
        self.at(node.place)
        if len(keywords) < len(node.keywords):
            raise CompileError("a keyword argument is given twice")
        name = node.callee.name if isinstance(node.callee, syntax.Name) else ""
        if not isinstance(callee, Callee | ElementType) and name in self.namespace.library:
            hint = f"this program's own '{name}' hides the library's: rename it"
            raise CompileError(Message("cannot call {}", describe_value(callee)), hint=hint)
        return self.call(callee, arguments, keywords)

    def _subscript(self, node: syntax.Subscript, each_item: Evaluate) -> Any:
        # Asking at every link of `x[i][j]...` would take quadratic time.
        reads_first = each_item != self.evaluate and self._may_update(node)
        base = each_item(node.base) if reads_first else self.evaluate(node.base)
        items = [self.value(item) for item in node.items]
        self.at(node.place)
        return self.indexed(base, items)

    def indexed(self, base: Any, items: Sequence[Any]) -> Any:
        if is_list_subscript(base, items):
            part = base[list_position(base, items[0])]
            if isinstance(items[0], slice) and isinstance(part, tuple):
                self.function.budget.measure(part)
            return part
        if isinstance(base, ElementType):
            raise CompileError("a type is not a value", hint=f"make a tensor with zeros([...], {base.name})")
        return subscripted(self.function, base, items)

    def _attribute(self, node: syntax.Attribute) -> Any:
        base = self.evaluate(node.base)
        self.at(node.place)
        return self.attribute_of(base, node.name)

    def attribute_of(self, base: Any, name: str) -> Any:
        function = self.function
        if isinstance(base, Namespace):
            if name not in base.declarations:
                # The nearest of a shipped module's names may well be another distribution.
                names = base.declarations
                hint = f"it has {', '.join(sorted(names))}" if base.is_library else did_you_mean(name, names)
                raise CompileError(f"{base.file} does not define '{name}'", hint=hint)
            return base[name]
        if isinstance(base, Record) and name in base.names:
            return base[base.names.index(name)]
        if isinstance(base, Cell) and (base, name) in function.unit.slots:
            return function.unit.slots[base, name]
        if isinstance(base, SparseMatrix) and name == "T":
            return transposed(base)
        if isinstance(base, SparseMatrix) and name == "values":
            if base.parts[0].shape[0] == ANY_COUNT:
                raise CountNeededError
            return base.parts[0]
        if name in ("mT", "real", "imag") and isinstance(base, Cell) and base.is_stand_in:
            raise WhichStateError(f"the state may have a slot '{name}'")  # which would hide the attribute
        if name == "mT":
            return through(function, base, partial(_swap_last, function))
        if name == "T":
            return through(
                function, base, lambda x: function.add(TransposeOp(x, range(len(x.type.shape))[::-1]))
            )
        if name in ("real", "imag") and (isinstance(base, Tensor | Cell) or is_number(base)):
            return part_of(function, base, name)
        if name in ("shape", "ndim", "size", "dtype"):
            if is_number(base) or isinstance(base, tuple):
                base = Tensor(as_value(function, base))
            if isinstance(base, Tensor | Cell | SparseMatrix):
                dtype = own_dtype(base, function.default_float) if isinstance(base, Tensor) else base.dtype
                if name == "shape":
                    return tuple(as_seen(function, size) for size in base.shape)
                if name == "size":
                    return as_seen(function, prod(base.shape))
                return len(base.shape) if name == "ndim" else ElementType(dtype)
        message = Message("{} has no '.{}'", describe_value(base), name)
        if isinstance(base, Record):
            hint = did_you_mean(name, base.names) or f"its items are {', '.join(base.names) or 'none'}"
            raise CompileError(message, hint=hint)
        if name in self.namespace.library or name in habits.NAMES:
            raise (WhichStateError if is_state(base) else CompileError)(
                message, hint=f"there are no methods: {habits.NAMES.get(name, f'write {name}(x)')}"
            )
        if is_state(base):
            raise WhichStateError(
                message, hint=f"declare the slot first, as in 'state p.{name} = zeros_like(p)'"
            )
        raise CompileError(
            message,
            hint=did_you_mean(name, ("T", "shape", "ndim", "size", "dtype", "values", "real", "imag")),
        )


def _swap_last(function: Function, x: Value) -> Value:
    if len(x.type.shape) < 2:
        raise CompileError(Message("'.mT' needs a matrix or a batch of them, but this is {}", x.type))
    return function.swap_last(x)


def _keeps_states(callee: Any, parameter: int | str) -> bool:
    """An untyped parameter names the state that it is given. In the library, only an optimiser's does."""
    if isinstance(callee, Closure):  # the first part of a transformed graph is that graph
        inner = getattr(callee.code, "definition", None) or callee.parts[0]
        return _keeps_states(inner, parameter)
    if not isinstance(callee, Definition) or not isinstance(callee.node, syntax.Graph):
        return False
    return any(
        each.name == "params" if callee.namespace.is_library else each.type is None
        for number, each in enumerate(callee.node.parameters)
        if parameter in (number, each.name)
    )


def is_list_subscript(base: Any, items: Sequence[Any]) -> bool:
    """Whether this picks from a list at compile time. Any other subscript treats a list as a tensor."""
    if not isinstance(base, tuple | range | str) or len(items) != 1:
        return False
    if isinstance(items[0], Tensor) and not holds_only_numbers(base):
        as_int(items[0], "an index into a list")
    return not isinstance(items[0], Tensor | tuple) and items[0] is not None


def list_position(base: Sequence[Any], item: Any) -> Any:
    if isinstance(item, slice):
        bounds = [
            each if each is None else as_int(each, "a slice of a list")
            for each in (item.start, item.stop, item.step)
        ]
        if bounds[2] == 0:
            raise CompileError("the step of a slice cannot be 0")
        return slice(*bounds)
    if isinstance(base, Record) and item in base.names:
        raise CompileError("a record's items are not looked up by strings", hint=f"write '.{item}'")
    index = as_int(item, "an index into a list")
    try:
        base[index]
    except IndexError:
        raise CompileError(Message("index {} is out of range for {}", index, describe_value(base))) from None
    return index
