"""Builds the syntax tree as the parser goes: one method for each rule of grammar.lark."""

from __future__ import annotations

import ast
import builtins
import warnings
from types import MappingProxyType
from typing import Any

from lark import Token, Transformer, v_args

from mlgraph.core.errors import CompileError, Place
from mlgraph.frontend import limits
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.syntax.nodes import Expression

_LOOSEST_FIRST = ("|", "^", "&", "<< >>", "+ -", "* / // % @")
_PRECEDENCE = MappingProxyType({each: n for n, level in enumerate(_LOOSEST_FIRST) for each in level.split()})


@v_args(inline=True)
class TreeBuilder(Transformer[Token, Any]):
    file_name = ""
    lines_before = 0

    def place(self, token: Token) -> Place:
        return Place(self.file_name, (token.line or 1) + self.lines_before, token.column or 1)

    def file(self, *nodes: Any) -> builtins.list[Any]:
        return [*nodes]

    block = parameters = lambda_parameters = items = arguments = subscripts = results = file

    def one_result(self, node: Any) -> Any:
        return node

    annotation = bound = one_result

    def import_(self, path: syntax.Literal, name: Token) -> syntax.Import:
        return syntax.Import(path.place, name.value, str(path.value))

    def default(self, dtype: Token) -> syntax.Default:
        if dtype not in ("f32", "f64"):
            raise CompileError(f"'{dtype}' is not a float type", self.place(dtype), "write 'default f64'")
        return syntax.Default(self.place(dtype), dtype.value)

    def const(self, name: Token, value: Expression) -> syntax.Const:
        return syntax.Const(self.place(name), name.value, value)

    def state(self, name: Token, slot: Token | None, type_: Any, value: Any) -> syntax.State:
        return syntax.State(self.place(name), name.value, slot and slot.value, type_, value)

    def ref(self, target: Expression, value: Expression) -> syntax.Ref:
        return syntax.Ref(target.place, _shallow(target), value)

    def graph(self, name: Token, parameters: Any, results: Any, body: Any) -> syntax.Graph:
        for each in syntax.statements_in(body, enters_loops=False):
            if isinstance(each, syntax.Jump):
                hint = "leave a graph with 'return'; a graph cannot end its caller's loop"
                raise CompileError(f"'{each.word}' is not inside a loop", each.place, hint)
        return syntax.Graph(self.place(name), name.value, parameters, results, body)

    def lambda_(self, word: Token, parameters: Any, result: Expression) -> syntax.Graph:
        return self.graph(word, parameters, None, [syntax.Return(result.place, result)])

    def lambda_parameter(self, name: Token, default: Any) -> syntax.Parameter:
        return self.parameter(name, None, default)

    def kernel(self, name: Token, parameters: Any, results: Any, *parts: Any) -> syntax.Kernel:
        return syntax.Kernel(self.place(name), name.value, parameters, results, parts)

    def kernel_part(self, name: Token, options: Any, content: Expression) -> syntax.KernelPart:
        for option in options or ():
            if not isinstance(option, syntax.Keyword):
                raise CompileError("name each option, as in cuda(grid=4, block=256)", option.place)
        return syntax.KernelPart(self.place(name), name.value, options or (), content)

    def kernel_link(self, name: Token, graph: Expression) -> syntax.KernelPart:
        return self.kernel_part(name, None, graph)

    def expression_name(self, first: Token, *rest: Token) -> Expression:
        node: Expression = self.name(first)
        for name in rest:
            node = self.attribute(node, name)
        return node

    def parameter(self, name: Token, type_: Any, default: Any) -> syntax.Parameter:
        return syntax.Parameter(self.place(name), name.value, type_, default)

    def type(self, sparse: Token | None, dtype: Token, shape: Any) -> syntax.Type:
        return syntax.Type(self.place(dtype), sparse is not None, dtype.value, shape or ())

    def assign(self, *parts: Expression) -> syntax.Assign:
        return syntax.Assign(_start_of(parts[0]), "=", [*map(_shallow, parts[:-1])], parts[-1])

    def update(self, target: Expression, value: Expression) -> syntax.Assign:
        return syntax.Assign(_start_of(target), ":=", [_shallow(target)], value)

    def augment(self, target: Expression, operator: Token, value: Expression) -> syntax.Assign:
        return syntax.Assign(_start_of(target), operator.value, [_shallow(target)], value)

    def evaluate(self, value: Expression) -> syntax.Evaluate:
        return syntax.Evaluate(value.place, value)

    def return_(self, word: Token, value: Any) -> syntax.Return:
        return syntax.Return(self.place(word), value)

    def jump(self, word: Token) -> syntax.Jump:
        return syntax.Jump(self.place(word), word.value)

    def assert_(self, word: Token, condition: Expression, message: Any) -> syntax.Assert:
        if isinstance(condition, syntax.List) and len(condition.items) > 1 and message is None:
            # `assert(c, "message")` would test a list, and never fail.
            message = syntax.List(condition.place, condition.items[1:])
            condition = condition.items[0]
        return syntax.Assert(self.place(word), condition, message)

    def if_(self, word: Token, condition: Expression, body: Any, otherwise: Any) -> syntax.If:
        otherwise = [otherwise] if isinstance(otherwise, syntax.If) else otherwise or ()
        return syntax.If(self.place(word), condition, body, otherwise, syntax.exits_from([*body, *otherwise]))

    def for_(self, unroll: Token | None, target: Expression, items: Expression, body: Any) -> syntax.For:
        return syntax.For(target.place, unroll is not None, _shallow(target), items, body)

    def while_(self, word: Token, condition: Expression, body: Any) -> syntax.While:
        return syntax.While(self.place(word), condition, body)

    def on(self, device: Token, body: Any) -> syntax.On:
        if device not in ("cpu", "gpu"):
            raise CompileError(
                f"'{device}' is not a device", self.place(device), "write 'on cpu' or 'on gpu'"
            )
        return syntax.On(self.place(device), device.value, body)

    def tuple(self, *items: Expression) -> syntax.List:
        return syntax.List(items[0].place, items)

    name_list = tuple

    def conditional(self, then: Expression, word: Token, condition: Any, otherwise: Any) -> Expression:
        return syntax.Conditional(self.place(word), condition, then, otherwise)

    def logical(self, left: Expression, operator: Token, right: Expression) -> Expression:
        return syntax.Logical(self.place(operator), operator.value, left, right)

    def unary(self, operator: Token, operand: Expression) -> Expression:
        return syntax.Unary(self.place(operator), operator.value, operand)

    def binary(self, left: Expression, operator: Token, right: Expression) -> syntax.Binary:
        return syntax.Binary(self.place(operator), operator.value, left, right)

    def arithmetic(self, first: Expression, *rest: Any) -> Expression:
        """Operators wait on a stack until one that binds no tighter follows."""
        operands = [first]
        waiting: builtins.list[Token] = []

        def apply_down_to(precedence: int) -> None:
            while waiting and _PRECEDENCE[waiting[-1].value] >= precedence:
                operands[-2:] = [self.binary(operands[-2], waiting.pop(), operands[-1])]

        for operator, operand in zip(rest[::2], rest[1::2]):
            apply_down_to(_PRECEDENCE[operator.value])
            waiting.append(operator)
            operands.append(operand)
        apply_down_to(0)
        return operands[0]

    def comparison(self, *parts: Any) -> Expression:
        links = [self.binary(*parts[n : n + 3]) for n in range(0, len(parts) - 1, 2)]
        return links[0] if len(links) == 1 else syntax.Chain(links[0].place, links)

    def call(self, callee: Expression, arguments: builtins.list[Any]) -> Expression:
        keywords = [each for each in arguments if isinstance(each, syntax.Keyword)]
        positional = arguments[: len(arguments) - len(keywords)]
        for each in positional:
            if isinstance(each, syntax.Keyword):
                raise CompileError("keyword arguments must come last", each.place)
        return syntax.Call(callee.place, callee, positional, keywords)

    def call_on_comprehension(
        self, callee: Expression, item: Expression, *clauses: syntax.Clause
    ) -> Expression:
        return self.call(callee, [syntax.Comprehension(item.place, item, clauses)])

    def keyword(self, name: Token, value: Expression) -> syntax.Keyword:
        return syntax.Keyword(self.place(name), name.value, value)

    def subscript(self, base: Expression, items: Any) -> Expression:
        return syntax.Subscript(base.place, base, items)

    def slice(self, start: Any, colon: Token, stop: Any, step: Any) -> Expression:
        return syntax.Slice(self.place(colon), (start, stop, step))

    def attribute(self, base: Expression, name: Token) -> Expression:
        return syntax.Attribute(self.place(name), base, name.value)

    def name(self, name: Token) -> Expression:
        return syntax.Name(self.place(name), name.value)

    def number(self, token: Token) -> Expression:
        return self._literal(token, "number")

    singleton = number

    def string(self, token: Token) -> Expression:
        if token[:3] in ('"""', "'''"):  # kernel bodies keep their backslashes
            return syntax.Literal(self.place(token), token[3:-3])
        with warnings.catch_warnings(action="ignore"):  # an unknown escape stays as it is
            return self._literal(token, "string")

    def _literal(self, token: Token, kind: str) -> Expression:
        try:
            value = ast.literal_eval(token.value)
        except (SyntaxError, ValueError):
            raise CompileError(f"{token[:40]} is not a valid {kind}", self.place(token)) from None
        if isinstance(value, int):
            what = "this integer's size in bits"
            limits.within(value.bit_length(), limits.INTEGER_BITS, what, place=self.place(token))
        return syntax.Literal(self.place(token), value)

    def empty(self, bracket: Token) -> Expression:
        return self.list(bracket, ())

    def list(self, bracket: Token, items: Any) -> Expression:
        return syntax.List(self.place(bracket), items)

    def comprehension(self, bracket: Token, item: Expression, *clauses: syntax.Clause) -> Expression:
        return syntax.Comprehension(self.place(bracket), item, clauses)

    def clause(self, target: Expression, items: Expression, _: Token | None, condition: Any) -> syntax.Clause:
        return syntax.Clause(_shallow(target), items, condition)


def _start_of(target: Expression) -> Place:
    return next(syntax.names_bound_by(target), target).place


def _shallow(target: Expression) -> Expression:
    level = [target]
    for depth in range(limits.NESTING + 2):
        limits.within(depth, limits.NESTING, "the nesting of this target", place=target.place)
        level = [part for each in level for part in syntax.parts_of_target(each)]
        if not level:
            break
    return target
