"""Walks the nodes of a graph, and applies a rule to each or writes out its function body.

A node that cannot be translated is noted, and its outputs stay undefined. The walk goes on, and
checks what it can of the nodes that follow, so that one message names everything that is missing.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto
from onnx.defs import OpSchema

from mlgraph.core.elements import NUMPY_TYPES, Array, dtype_of
from mlgraph.frontend.importers.onnx import functions
from mlgraph.frontend.importers.onnx.narrow import NARROW_OPERATORS, NARROW_TYPES, Narrow
from mlgraph.frontend.importers.onnx.node import Node, Result, Rule, attribute_value, names_a_type, supports
from mlgraph.frontend.importers.onnx.operators import FIRST_VERSIONS, RULES, TYPED_LIKE
from mlgraph.frontend.importers.onnx.roles import declared_kinds, role_of
from mlgraph.frontend.importers.onnx.scope import AfterRefusalError, Scope
from mlgraph.frontend.importers.onnx.script import OnnxScript
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol, is_natural
from mlgraph.frontend.importers.onnx.values import (
    SMALL,
    NotKnownError,
    Origin,
    Pieces,
    RefusalError,
    Shaped,
    Value,
    array_of,
    element_type,
    literal,
)
from mlgraph.frontend.importers.script import Stored

_LONGEST_LITERAL = 16  # elements; a longer constant goes into the file of weights
_LONGEST_SYMBOL = 60  # characters; a longer one gets a name
_DEEPEST_CALL = 64


class _Inferred(NamedTuple):
    dtype: str = ""
    shape: Sequence[Size | None] | None = None
    narrow: Narrow | None = None


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in owner.opset_import}


class Translator:
    def __init__(self, model: onnx.ModelProto, settings: Set[str]) -> None:
        """`settings` names the initialisers that decide shapes, and so are not weights."""
        self.script = OnnxScript()
        self.refusals: dict[str, list[str]] = {}  # where each was met
        self.undecided: set[str] = set()  # the refusals that known values might lift
        self.wanted: set[str] = set()  # the inputs and weights that would have to be known for that
        self._settings = settings
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @contextmanager
    def noting(self, place: str, scope: Scope, defines: Sequence[str] = ()) -> Iterator[None]:
        try:
            yield
        except (RefusalError, AfterRefusalError) as error:
            scope.undefined.update(filter(None, defines))
            if isinstance(error, RefusalError):
                self.refusals.setdefault(str(error), []).append(place)
            if isinstance(error, NotKnownError):
                self.undecided.add(str(error))
                self.wanted |= error.sources

    def initialisers(self, graph: GraphProto, scope: Scope) -> None:
        kinds = declared_kinds(graph)
        for tensor in graph.initializer:
            with self.noting(f"initialiser '{tensor.name}'", scope, [tensor.name]):
                scope.values[tensor.name] = self._initialiser(tensor, kinds.get(tensor.name))
        for each in graph.sparse_initializer:
            with self.noting(f"initialiser '{each.values.name}'", scope, [each.values.name]):
                raise RefusalError("a sparse initialiser")

    def subgraph(self, graph: GraphProto, scope: Scope, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) != len(graph.input):
            raise RefusalError(f"a subgraph that takes {len(graph.input)} inputs, given {len(arguments)}")
        inner = scope.inner()
        inner.values.update({each.name: value for each, value in zip(graph.input, arguments)})
        self._graph(graph, inner)
        outputs = [inner.output(each.name) for each in graph.output]
        _refuse_narrow("a subgraph", outputs)
        return outputs

    def constant(self, name: str, elements: Array, dtype: str) -> Value:
        """A value that is known at compile time."""
        if any(isinstance(each, Symbol) for each in elements.flat if elements.dtype == object):
            shortened = [self._shortened(name, each) for each in elements.flat]
            elements = np.array(shortened, object).reshape(elements.shape)
            text = f"array({literal(elements)}, {dtype})"
            if elements.ndim and not all(isinstance(each, int) or is_natural(each) for each in shortened):
                text = f"tensor_of({shortened}, {list(elements.shape)}, {dtype})"
            return Value(text, dtype, elements.shape, elements)
        elements = elements.astype(NUMPY_TYPES[dtype], copy=False)
        if not elements.size:
            text = f"zeros({list(elements.shape)}, {dtype})"
        elif (
            elements.size > 2 and elements.tobytes() == (first := elements.flat[0]).tobytes() * elements.size
        ):
            text = f"full({list(elements.shape)}, {literal(np.array(first))}, {dtype})"
        elif elements.size <= _LONGEST_LITERAL:
            text = f"array({literal(elements)}, {dtype})"
        else:
            text = self._stored("const", name, elements, dtype)
        return Value(text, dtype, elements.shape, elements)

    def variable(self, name: str, dtype: str, shape: Sequence[Size | None], sources: Set[str]) -> Value:
        sizes = [
            Symbol(f"{name}.shape[{axis}]") if size is None or len(str(size)) > _LONGEST_SYMBOL else size
            for axis, size in enumerate(shape)
        ]
        return Value(name, dtype, tuple(sizes), None, frozenset(sources))

    def _shortened(self, name: str, element: Any) -> Any:
        if isinstance(element, Symbol) and len(element.text) > _LONGEST_SYMBOL:
            return replace(element, text=self.script.let(name, element.text))
        return element

    def _stored(self, keyword: str, name: str, array: Array, dtype: str) -> str:
        name = self.script.fresh(name)
        self.script.stored[name] = Stored(keyword, array, dtype)
        return name

    def _initialiser(self, tensor: onnx.TensorProto, kind: str | None) -> Value:
        name, array, narrow = tensor.name, array_of(tensor), NARROW_TYPES.get(tensor.data_type)
        dtype, role = dtype_of(array.dtype) or "", role_of(name, array, kind)
        if role == "constant" or name in self._settings or narrow:
            return replace(self.constant(name, array, dtype), narrow=narrow)
        sources = frozenset([name] if array.size <= SMALL else [])
        state = self._stored("state", name, array, dtype)
        if role == "untrained":
            self.script.untrained.add(state)
        return Value(state, dtype, array.shape, None, sources, state=state)

    def _graph(self, graph: GraphProto, scope: Scope) -> None:
        self.initialisers(graph, scope)
        for node in graph.node:
            self.node(node, scope)

    def node(self, node: NodeProto, scope: Scope) -> None:
        outermost = (*scope.callers, node)[0]
        place = place_of(outermost)
        with self.noting(place, scope, node.output), self.script.writing_for(origin_of(outermost)):
            if body := self._functions.get((node.domain, node.op_type, node.overload)):
                self._call(body, node, scope)
                return
            schema = _schema(node, scope.opsets)
            rule = RULES.get(node.op_type) if not schema.domain else None
            if not rule and not functions.is_function(schema):
                raise RefusalError(f"operator {_full_name(node)}")
            attributes = self._attributes(node, schema, rule, scope, place)
            try:
                inputs = [scope.get(name) for name in node.input]
            except AfterRefusalError:
                self._look_inside(node, scope)
                raise
            if node.op_type != "SequenceAt" and any(isinstance(each, Pieces) for each in inputs):
                raise RefusalError(f"{node.op_type} with a value of sequence type")
            if rule:
                self._apply(rule, node, schema, scope, inputs, attributes)
            else:
                body = functions.standard_body(schema, scope.opsets[schema.domain], node, inputs)
                self._call(body, node, scope)

    def _attributes(
        self, node: NodeProto, schema: OpSchema, rule: Rule | None, scope: Scope, place: str
    ) -> dict[str, Any]:
        attributes = {}
        for each in node.attribute:
            with self.noting(place, scope):
                value = attribute_value(each)
                if names_a_type(each):
                    element_type(value)
                if each.name not in schema.attributes or (rule and not supports(rule, each.name, value)):
                    shown = f"={value}" if isinstance(value, int | float | str) else ""
                    raise RefusalError(f"attribute {each.name}{shown} of {node.op_type}")
                attributes[each.name] = value
        if len(attributes) < len(node.attribute):
            raise AfterRefusalError
        return attributes

    def _look_inside(self, node: NodeProto, scope: Scope) -> None:
        for graph in (each.g for each in node.attribute if each.HasField("g")):
            inner = scope.inner()
            inner.undefined.update(each.name for each in graph.input)
            self._graph(graph, inner)

    def _call(self, body: onnx.FunctionProto, node: NodeProto, scope: Scope) -> None:
        if len(scope.callers) > _DEEPEST_CALL:
            raise RefusalError(f"function {node.op_type}, which calls itself")
        inner = Scope(
            {**scope.opsets, **opsets_of(body)},
            ChainMap(dict.fromkeys(body.input)),
            callers=(*scope.callers, node),
            labels={
                formal: scope.label(actual) for formal, actual in zip(body.output, node.output) if actual
            },
            assumed=scope.assumed,
        )
        for formal, actual in zip(body.input, node.input):
            if actual in scope.undefined:
                inner.undefined.add(formal)
            else:
                inner.values[formal] = scope.get(actual)
        for each in functions.instantiated(body, node):
            self.node(each, inner)
        for formal, actual in zip(body.output, node.output):
            if actual:
                scope.values[actual] = inner.output(formal)

    def _apply(
        self,
        rule: Rule,
        node: NodeProto,
        schema: OpSchema,
        scope: Scope,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
    ) -> None:
        types = _inferred(node, schema, scope, inputs)
        if node.op_type not in NARROW_OPERATORS:
            _refuse_narrow(node.op_type, [*inputs, *types])
        dtypes = [each.dtype for each in types]
        context = Node(node, schema.since_version, scope, self, dtypes, types[0].narrow)
        try:
            with np.errstate(all="ignore"):
                results = rule(context, *inputs, **attributes)
        except (ValueError, IndexError, ZeroDivisionError, OverflowError) as error:  # from folding bad values
            raise RefusalError(f"an invalid {node.op_type}: {error}") from None
        results = results if isinstance(results, list) else [results]
        if any(node.output[len(results) :]):
            raise RefusalError(f"{node.op_type} with {len(node.output)} outputs")
        sources = frozenset[str]().union(*(each.sources for each in inputs if each))
        origin = Origin(node.op_type, inputs, attributes)
        for name, result, type_ in zip(node.output, results, types):
            if name:
                value = self._defined(scope.label(name), result, type_, sources)
                made = replace(value, origin=origin, narrow=type_.narrow)
                scope.values[name] = value if value is result else made

    def _defined(self, name: str, result: Result, type_: _Inferred, sources: Set[str]) -> Value:
        dtype, shape, _ = type_
        if isinstance(result, Value):
            return result
        if isinstance(result, Shaped):
            shape, result = _merged(result.shape, shape), result.text
        if not isinstance(result, str):
            return self.constant(name, np.asarray(result), dtype)
        if not dtype or shape is None:
            raise NotKnownError("a result whose type or rank is not known")
        return self.variable(self.script.let(name, result), dtype, shape, sources)


def place_of(node: NodeProto) -> str:
    return f"node '{node.name or next(iter(node.output), node.op_type)}'"


def origin_of(node: NodeProto) -> str:
    return f"{node.op_type}, at {place_of(node)}"


def _refuse_narrow(what: str, values: Sequence[Value | _Inferred | None]) -> None:
    for each in values:
        if each and each.narrow:
            raise RefusalError(f"{what} with element type {each.narrow.name}")


def _full_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> OpSchema:
    domain = "" if node.domain == "ai.onnx" else node.domain
    try:
        schema = onnx.defs.get_schema(
            TYPED_LIKE.get(node.op_type, node.op_type), opsets.get(domain, 0), domain
        )
    except onnx.defs.SchemaError:
        raise RefusalError(f"operator {_full_name(node)}") from None
    if schema.since_version < FIRST_VERSIONS.get(node.op_type, 0):
        raise RefusalError(f"operator {node.op_type} before opset {FIRST_VERSIONS[node.op_type]}")
    return schema


def _inferred(
    node: NodeProto, schema: OpSchema, scope: Scope, inputs: Sequence[Value | None]
) -> list[_Inferred]:
    """The type of each output by ONNX's own rules, which also check the node."""
    if any(each.HasField("g") for each in node.attribute):
        return [_Inferred()] * len(node.output)
    if not schema.has_type_and_shape_inference_function:  # as for LessOrEqual before opset 16
        schema = onnx.defs.get_schema(schema.name, schema.domain)
    plain = NodeProto(op_type=schema.name, attribute=node.attribute, output=node.output)
    plain.input.extend(name if value else "" for name, value in zip(node.input, inputs))
    given = {name: value for name, value in zip(plain.input, inputs) if value}
    data = {  # inference refuses the i32 axes that some operators allow
        name: onnx.numpy_helper.from_array(value.numbers)
        for name, value in given.items()
        if value.numbers is not None
        and value.numbers.size <= SMALL
        and value.dtype != "i32"
        and not value.narrow
    }
    try:
        types = onnx.shape_inference.infer_node_outputs(
            schema,
            plain,
            {name: value.proto for name, value in given.items()},
            data,
            opset_imports=[onnx.helper.make_opsetid(*each) for each in scope.opsets.items()],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise RefusalError(f"an invalid {node.op_type}: {str(error).strip().splitlines()[0]}") from None

    def size(dim: onnx.TensorShapeProto.Dimension) -> Size | None:
        return (
            dim.dim_value if dim.HasField("dim_value") else Symbol(dim.dim_param) if dim.dim_param else None
        )

    def read(type_: onnx.TypeProto.Tensor) -> _Inferred:
        dtype = element_type(type_.elem_type) if type_.elem_type else ""
        shape = [size(dim) for dim in type_.shape.dim] if type_.HasField("shape") else None
        return _Inferred(dtype, shape, NARROW_TYPES.get(type_.elem_type))

    return [read(types.get(name, onnx.TypeProto()).tensor_type) for name in node.output]


def _merged(own: Sequence[Size | None], inferred: Sequence[Size | None] | None) -> Sequence[Size | None]:
    if inferred is None or len(inferred) != len(own):
        return own
    return [theirs if ours is None else ours for ours, theirs in zip(own, inferred)]
