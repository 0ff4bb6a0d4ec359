"""Translates a whole model: its inputs become the parameters of `main`, and its outputs the results."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np
import onnx

from mlgraph.core.elements import NUMPY_TYPES, Array, describe
from mlgraph.core.errors import CompileError, InputError
from mlgraph.frontend.importers.formats import Legend, refusal_message
from mlgraph.frontend.importers.onnx.cases import Cases
from mlgraph.frontend.importers.onnx.narrow import NARROW_TYPES, Narrow
from mlgraph.frontend.importers.onnx.scope import Scope
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol
from mlgraph.frontend.importers.onnx.translator import Translator, opsets_of
from mlgraph.frontend.importers.onnx.values import SMALL, NotKnownError, RefusalError, Value, element_type
from mlgraph.frontend.importers.script import comment, identifier

_ANONYMOUS = ("", "?", "None", "-1")  # what exporters call a size that has no name


class Translation(NamedTuple):
    text: str
    arrays: Mapping[str, Array]  # what the text loads from the file of weights
    trained: Sequence[str]  # those of them that `weights` lists
    untrained: Sequence[str]  # the other states
    legend: Legend
    deciding: frozenset[str]  # the inputs whose values decide a shape
    narrow: Sequence[Narrow | None]  # for each result, its type in ONNX, if the program's only holds that


class UndecidedError(CompileError):
    """The model might be translated once its inputs are known."""


def translate(
    model: onnx.ModelProto,
    name: str,
    weights_file: str,
    inputs: Mapping[str, Array] | None = None,
    bounded: Set[str] = frozenset(),
) -> Translation:
    """An input that decides a shape becomes a compile-time parameter, or is bound if `inputs` gives it.

    `inputs` also fixes every size that is not `bounded`.
    """
    newest = onnx.defs.onnx_opset_version()
    if (opset := opsets_of(model).get("", newest)) > newest:
        message = f"{name} uses opset {opset}, and the installed onnx package knows up to {newest}"
        raise CompileError(message, hint="upgrade onnx")
    deciding: set[str] = set()
    while True:  # which values decide shapes shows only on the way
        translator, scope = Translator(model, deciding), Scope(opsets_of(model))
        parameters = _Parameters(translator, deciding, inputs or {}, bounded)
        parameters.name_sizes(inputs_of(model))
        for each in inputs_of(model):
            with translator.noting(f"input '{each.name}'", scope, [each.name]):
                narrow = NARROW_TYPES.get(each.type.tensor_type.elem_type)
                scope.values[each.name] = replace(parameters.add(each), narrow=narrow)
        translator.initialisers(model.graph, scope)
        cases = Cases(translator, model.graph).write(list(model.graph.node), scope)
        if translator.wanted <= deciding:
            break
        deciding |= translator.wanted
    if translator.refusals:
        raise _refusal(name, translator)

    annotations = {parameters.result_types(outputs) for outputs in cases}
    results = annotations.pop() if len(annotations) == 1 else ""
    text, stored = translator.script.finish(parameters.texts, results, weights_file)
    title = comment(f"Translated from {os.path.basename(name)} (opset {opset}).")
    return Translation(
        f"{title}\n\n{text}",
        {label: each.array for label, each in stored.items()},
        translator.script.trained(stored),
        [
            label
            for label in stored
            if label in translator.script.untrained and stored[label].keyword == "state"
        ],
        Legend({label: size.text for label, size in parameters.sizes.items()}, translator.script.origins()),
        frozenset(deciding & {each.name for each in inputs_of(model)}),
        [each.narrow for each in cases[0]],
    )


def inputs_of(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller gives. Old models list their weights as inputs too."""
    weights = {each.name for each in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in weights]


def sizes_of(input_: onnx.ValueInfoProto) -> list[int | str]:
    """A number or a name for each axis."""

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return identifier(f"{input_.name} size {axis}") if dim.dim_param in _ANONYMOUS else dim.dim_param

    return [size(*each) for each in enumerate(input_.type.tensor_type.shape.dim)]


class _Parameters:
    def __init__(
        self, translator: Translator, deciding: Set[str], given: Mapping[str, Array], bounded: Set[str]
    ) -> None:
        self._translator, self._deciding, self._given, self._bounded = translator, deciding, given, bounded
        self.sizes: dict[str, Symbol] = {}
        self.texts: list[str] = []

    def name_sizes(self, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        """A name such as `past + new` is the sum that it says, if its terms are sizes too."""
        labels = [size for each in inputs for size in sizes_of(each) if isinstance(size, str)]
        terms = {
            label: [term.strip() for term in label.split("+")]
            for label in labels
            if not self._given or label in self._bounded
        }
        sums = {label: each for label, each in terms.items() if "+" in label and set(each) <= terms.keys()}
        self.sizes = {
            label: Symbol(self._translator.script.fresh(label)) for label in terms if label not in sums
        }
        self.sizes |= {
            label: Symbol(" + ".join(self.sizes[x].text for x in each)) for label, each in sums.items()
        }

    def add(self, input_: onnx.ValueInfoProto) -> Value:
        translator, given = self._translator, self._given.get(input_.name)
        if (kind := input_.type.WhichOneof("value")) != "tensor_type":
            raise RefusalError(f"a value of {(kind or 'no type').replace('_', ' ')}")
        dtype = element_type(input_.type.tensor_type.elem_type)
        shape = self._shape(input_, given)
        if input_.name in self._deciding and given is not None:
            return translator.constant(input_.name, given.astype(NUMPY_TYPES[dtype]), dtype)
        name, fixed = translator.script.fresh(input_.name), [each for each in shape if isinstance(each, int)]
        if input_.name in self._deciding:
            self.texts.append(name)
            items = [Symbol(name + "".join(f"[{n}]" for n in index), False) for index in np.ndindex(*fixed)]
            return translator.constant(name, np.array(items, object).reshape(fixed), dtype)
        self.texts.append(f"{name}: {describe(dtype, list(map(str, shape)))}")
        could_decide = len(fixed) == len(shape) and prod(fixed) <= SMALL
        return translator.variable(name, dtype, shape, {input_.name} if could_decide else set())

    def result_types(self, outputs: Sequence[Value]) -> str:
        """An annotation, if every size can be said in terms of the parameters."""
        named = set(self.sizes.values())
        if not all(isinstance(size, int) or size in named for each in outputs for size in each.shape):
            return ""
        types = ", ".join(describe(each.dtype, list(map(str, each.shape))) for each in outputs)
        return f" -> {types}" if len(outputs) == 1 else f" -> ({types})"

    def _shape(self, input_: onnx.ValueInfoProto, given: Array | None) -> list[Size]:
        type_ = input_.type.tensor_type
        if given is not None:
            declared = [dim.dim_value or size for dim, size in zip(type_.shape.dim, given.shape)]
            wrong = len(type_.shape.dim) != given.ndim or any(
                0 < a != b for a, b in zip(declared, given.shape)
            )
            if type_.HasField("shape") and wrong:
                expected = onnx.helper.printable_type(input_.type)
                raise InputError(f"'{input_.name}' must be {expected}, but its shape is {list(given.shape)}")
            if not type_.HasField("shape"):
                return list(given.shape)
            return [self.sizes.get(str(label), size) for label, size in zip(sizes_of(input_), given.shape)]
        if not type_.HasField("shape"):
            raise NotKnownError("an input whose rank is not declared")
        return [self.sizes[size] if isinstance(size, str) else size for size in sizes_of(input_)]


def _refusal(name: str, translator: Translator) -> CompileError:
    message = refusal_message(name, translator.refusals)
    if translator.refusals.keys() <= translator.undecided:
        return UndecidedError(message, hint="every shape must follow from the shapes of the inputs")
    return CompileError(message)
