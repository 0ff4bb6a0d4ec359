"""What a rule sees of the node that it translates.

A rule is a function. It takes the `Node`, then ONNX's inputs in order, then the attributes by keyword, so its
signature says which attributes are supported, and a `Literal` says which of their values. For each output
it returns an expression, a `Shaped` one, a `Value` that passes through, or an array if it has been folded.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Protocol, get_args, get_origin

import onnx
from onnx import AttributeProto

from mlgraph.core.elements import Array
from mlgraph.frontend.importers.onnx.narrow import Narrow
from mlgraph.frontend.importers.onnx.scope import Scope
from mlgraph.frontend.importers.onnx.script import OnnxScript
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol, product
from mlgraph.frontend.importers.onnx.values import (
    NotKnownError,
    OpenCaseError,
    RefusalError,
    Shaped,
    Value,
    array_of,
    shortest,
)

Result = str | Shaped | Value | Array
Rule = Callable[..., Result | list[Result]]
Flag = Literal[0, 1]

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class Translation(Protocol):
    """What a rule may ask of the translator that applies it."""

    script: OnnxScript

    def constant(self, name: str, elements: Array, dtype: str) -> Value: ...

    def variable(self, name: str, dtype: str, shape: Sequence[Size | None], sources: Set[str]) -> Value: ...

    def subgraph(self, graph: onnx.GraphProto, scope: Scope, arguments: Sequence[Value]) -> list[Value]: ...


@dataclass
class Node:
    proto: onnx.NodeProto
    version: int  # the opset in which this form of the operator appeared
    scope: Scope
    translator: Translation
    dtypes: Sequence[str]  # of the outputs, as inferred; empty where one was not
    narrow: Narrow | None  # the first output's type in ONNX, if its dtype only holds that

    @property
    def dtype(self) -> str:
        return self.dtypes[0]

    @property
    def script(self) -> OnnxScript:
        return self.translator.script

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def name(self, role: str) -> str:
        """A new name for a step towards the outputs."""
        return self.script.fresh(f"{self.scope.label(next(filter(None, self.proto.output), ''))}_{role}")

    def let(self, role: str, expression: str) -> str:
        name = self.name(role)
        self.script.write(f"{name} = {expression}")
        return name

    def untrained(self, *values: Value) -> None:
        """Keeps any states among these out of `weights`."""
        self.script.untrained |= {each.state for each in values}

    def known(self, value: Value, role: str) -> list[Any]:
        """The elements of an input that decides a shape. Some may be symbols."""
        elements = value.elements
        if elements is None and value.state:  # a weight that is only ever a setting
            elements = self.script.stored[value.state].array
        if elements is None:
            raise NotKnownError(f"{self.proto.op_type} with {role} computed at run time", value.sources)
        return list(elements.ravel().tolist())

    def integers(self, value: Value, role: str) -> list[Size]:
        """The same, for an input that may also be computed at run time, since a bound follows anyway."""
        if value.elements is not None or value.state or value.is_setting:
            return self.known(value, role)
        (count,) = self.fixed([product(value.shape)], role)
        name = self.let(role, value.text if value.dtype == "i64" else f"cast({value}, i64)")
        self.script.sized_by_data.add(name)
        return [Symbol(f"{name}[{n}]" if value.rank else name, natural=False) for n in range(count)]

    def sized_by_data(self, expression: str, shape: Sequence[Size | None]) -> Value:
        name = self.script.let(self.scope.label(self.proto.output[0]), expression)
        self.script.sized_by_data.add(name)
        return self.translator.variable(name, self.dtype, shape, set())

    def numbers(self, value: Value, role: str) -> list[Any]:
        return self.fixed(self.known(value, role), role)

    def fixed(self, sizes: Sequence[Size], role: str) -> list[Any]:
        if symbols := [each.text for each in sizes if isinstance(each, Symbol)]:
            raise NotKnownError(f"{self.proto.op_type} with symbolic {role} ({', '.join(symbols)})")
        return list(sizes)

    def assumed(self, condition: str) -> bool | None:
        """Whether a condition on symbols holds in the case being translated, if that is settled."""
        return self.scope.assumed.get(_normalised(condition))

    def open_case(self, condition: str, what: str) -> OpenCaseError:
        """Asks for the rest of the model to be translated with the condition true, and then false."""
        return OpenCaseError(_normalised(condition), f"{self.proto.op_type} with {what}")

    def refuse(self, what: str) -> RefusalError:
        return RefusalError(f"{self.proto.op_type} with {what}")


def _normalised(expression: str) -> str:
    return ast.unparse(ast.parse(expression))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise RefusalError(f"axis {axis} of a tensor of rank {rank}")
    return axis % rank


def call(function: str, *arguments: object, **keywords: tuple[object, object]) -> str:
    """A call. Each keyword is a value and its default, and is left out if the two are equal."""
    given = [f"{name}={value!r}" for name, (value, default) in keywords.items() if value != default]
    return f"{function}({', '.join([*map(str, arguments), *given])})"


def attribute_value(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return array_of(value)

    def plain(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode(errors="replace")
        return shortest(item) if isinstance(item, float) else item

    return [plain(item) for item in value] if isinstance(value, list) else plain(value)


def names_a_type(attribute: AttributeProto) -> bool:
    return attribute.name in _TYPE_ATTRIBUTES and attribute.i != onnx.TensorProto.UNDEFINED


def supports(rule: Rule, name: str, value: Any) -> bool:
    choices = _attributes_of(rule)
    return name in choices and (not choices[name] or value in choices[name])


@cache
def _attributes_of(rule: Rule) -> Mapping[str, tuple[Any, ...]]:
    """Each attribute that a rule takes, with its allowed values if it lists them."""
    return {
        each.name: get_args(each.annotation) if get_origin(each.annotation) is Literal else ()
        for each in inspect.signature(rule, eval_str=True).parameters.values()
        if each.kind == each.KEYWORD_ONLY
    }
