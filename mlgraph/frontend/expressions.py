"""Evaluates expressions. A state stays a state until something needs its value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from mlgraph.dialects.tensor import TransposeOp
from mlgraph.errors import CompileError, Place, did_you_mean
from mlgraph.frontend import control, limits, operators, syntax
from mlgraph.frontend.conversion import as_condition, as_int, as_list, as_value
from mlgraph.frontend.function import Function
from mlgraph.frontend.indexing import Selection, items_of
from mlgraph.frontend.namespace import Namespace
from mlgraph.frontend.products import transposed
from mlgraph.frontend.values import (
    Cell,
    ElementType,
    Record,
    SparseMatrix,
    Tensor,
    Unusable,
    describe_value,
    is_number,
    is_state,
)
from mlgraph.signature import CountNeededError


class WhichStateError(CompileError):
    """An error that may go away once it is known which state a parameter stands for."""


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

    def value(self, node: syntax.Expression) -> Any:
        return self.function.value_of(self.evaluate(node))

    def evaluate(self, node: syntax.Expression) -> Any:
        if isinstance(node, syntax.Literal):
            return node.value
        self.at(node.place)
        if isinstance(node, syntax.Name):
            return self.look_up(node.name)
        self._depth += 1
        try:
            limits.within(self._depth, limits.NESTING, "the nesting of this expression")
            return getattr(self, f"_{type(node).__name__.lower()}")(node)
        finally:
            self._depth -= 1

    def look_up(self, name: str) -> Any:
        if name in self.names:
            value = self.names[name]
            if isinstance(value, Unusable):
                raise CompileError(f"'{name}' {value.reason}")
            return value
        if name not in self.namespace:
            hint = did_you_mean(name, [*self.names, *self.namespace.visible_names()])
            if name in ("np", "jnp", "numpy", "torch", "math"):
                hint = "the library's functions need no prefix: write exp(x)"
            raise CompileError(f"'{name}' is not defined", hint=hint)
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
        items = items_of(self.function, value)
        if len(items) != count:
            raise CompileError(f"cannot unpack {describe_value(value)} into {count} names")
        return items

    def _list(self, node: syntax.List) -> Any:
        return tuple([self.evaluate(item) for item in node.items])

    def _slice(self, node: syntax.Slice) -> Any:
        return slice(*(bound and self.value(bound) for bound in node.bounds))

    def _comprehension(self, node: syntax.Comprehension) -> Any:
        def generate(clauses: Sequence[syntax.Clause]) -> Iterator[Any]:
            if not clauses:
                yield self.evaluate(node.item)
                return
            target, items, condition = clauses[0]
            for item in items_of(self.function, self.evaluate(items)):
                self.function.unit.spend()
                self.bind(target, item)
                wanted = condition is None or as_condition(self.function, self.evaluate(condition))
                if not isinstance(wanted, bool):
                    raise CompileError("the condition of a comprehension must be known at compile time")
                if wanted:
                    yield from generate(clauses[1:])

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
        condition = as_condition(self.function, operand)
        return (
            not condition
            if isinstance(condition, bool)
            else Tensor(self.function.map("xor", condition, True))
        )

    def _binary(self, node: syntax.Binary) -> Any:
        chain = [node]  # a sum of thousands of terms nests to the left, too deep for recursion
        while isinstance(chain[-1].left, syntax.Binary):
            chain.append(chain[-1].left)
        evaluate = self.evaluate if node.operator == "+" or node.operator[0] == "i" else self.value
        result = evaluate(chain[-1].left)
        for link in reversed(chain):
            if not isinstance(result, tuple):  # joining two lists keeps the states in them
                result = self.function.value_of(result)
            right = self.evaluate(link.right)
            self.at(link.place)
            if not (isinstance(result, tuple) and isinstance(right, tuple) and link.operator == "+"):
                result, right = self.function.value_of(result), self.function.value_of(right)
            result = operators.binary(self.function, link.operator, result, right)
        return result

    def _logical(self, node: syntax.Logical) -> Any:
        left = self.evaluate(node.left)
        self.at(node.place)
        condition = as_condition(self.function, left)
        is_or = node.operator == "or"
        if isinstance(condition, bool):
            return left if condition == is_or else self.evaluate(node.right)

        def right() -> Any:
            truth = as_condition(self.function, self.evaluate(node.right))
            return Tensor(as_value(self.function, truth) if isinstance(truth, bool) else truth)

        sides = (lambda: is_or, right) if is_or else (right, lambda: is_or)
        return control.choose(self.function, condition, *sides)

    def _conditional(self, node: syntax.Conditional) -> Any:
        condition = as_condition(self.function, self.evaluate(node.condition))
        if isinstance(condition, bool):
            return self.evaluate(node.then if condition else node.otherwise)
        self.at(node.place)
        return control.choose(
            self.function, condition, lambda: self.value(node.then), lambda: self.value(node.otherwise)
        )

    def _call(self, node: syntax.Call) -> Any:
        callee = self.evaluate(node.callee)
        arguments = [self.evaluate(argument) for argument in node.arguments]
        keywords = {keyword.name: self.evaluate(keyword.value) for keyword in node.keywords}
        self.at(node.place)
        if len(keywords) < len(node.keywords):
            raise CompileError("a keyword argument is given twice")
        return self.call(callee, arguments, keywords)

    def _subscript(self, node: syntax.Subscript) -> Any:
        base = self.evaluate(node.base)
        items = [self.value(item) for item in node.items]
        self.at(node.place)
        return self.indexed(base, items)

    def indexed(self, base: Any, items: Sequence[Any]) -> Any:
        if is_list_subscript(base, items):
            position = list_position(base, items[0])
            return base[position]
        if isinstance(base, ElementType):
            raise CompileError("a type is not a value", hint=f"make a tensor with zeros([...], {base.name})")
        return Tensor(Selection(self.function, as_value(self.function, base), items).read())

    def _attribute(self, node: syntax.Attribute) -> Any:
        base = self.evaluate(node.base)
        self.at(node.place)
        return self.attribute_of(base, node.name)

    def attribute_of(self, base: Any, name: str) -> Any:
        function = self.function
        if isinstance(base, Namespace):
            if name not in base.declarations:
                raise CompileError(
                    f"{base.file} does not define '{name}'", hint=did_you_mean(name, base.declarations)
                )
            return base[name]
        if isinstance(base, Record) and name in base.names:
            return base[base.names.index(name)]
        if isinstance(base, Cell) and (base, name) in function.unit.slots:
            return function.unit.slots[base, name]
        if isinstance(base, SparseMatrix) and name == "T":
            return transposed(base)
        if isinstance(base, SparseMatrix) and name == "values":
            if base.parts[0].shape[0] < 0:
                raise CountNeededError
            return base.parts[0]
        if name in ("T", "shape", "ndim", "size", "dtype"):
            if is_number(base) or isinstance(base, tuple) or name == "T":
                base = Tensor(as_value(function, base))
            if isinstance(base, Tensor) and name == "T":
                return function.tensor(TransposeOp(base.value, range(len(base.shape))[::-1]))
            if isinstance(base, Tensor | Cell | SparseMatrix):
                facts = {"shape": base.shape, "ndim": len(base.shape), "size": prod(base.shape)}
                return facts.get(name, ElementType(base.dtype))
        message = f"{describe_value(base)} has no '.{name}'"
        if name in self.namespace.library or name == "astype":
            call = "cast(x, f32)" if name == "astype" else f"{name}(x)"
            raise CompileError(message, hint=f"there are no methods: write {call}")
        if is_state(base):
            raise WhichStateError(
                message, hint=f"declare the slot first, as in 'state p.{name} = zeros_like(p)'"
            )
        hint = "there are no methods: join lists with '+'" if name in ("append", "extend") else None
        raise CompileError(
            message, hint=hint or did_you_mean(name, getattr(base, "names", ("shape", "dtype")))
        )


def is_list_subscript(base: Any, items: Sequence[Any]) -> bool:
    """Whether this picks from a list at compile time. Any other subscript treats a list as a tensor."""
    if not isinstance(base, tuple | range | str) or len(items) != 1:
        return False
    if isinstance(items[0], Tensor) and any(
        isinstance(each, Tensor | Cell | Record) for each in as_list(base)
    ):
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
    index = as_int(item, "an index into a list")
    try:
        base[index]
    except IndexError:
        raise CompileError(f"index {index} is out of range for {describe_value(base)}") from None
    return index
