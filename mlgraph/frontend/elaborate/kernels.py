"""Calls of custom kernels."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from math import prod
from types import MappingProxyType
from typing import Any

from mlgraph.core.elements import C_TYPES, is_float, is_half
from mlgraph.core.errors import CompileError, did_you_mean
from mlgraph.core.messages import Message
from mlgraph.core.sizes import static_shape
from mlgraph.dialects.attributes import Ints, Text, Texts
from mlgraph.dialects.base import add_argument
from mlgraph.dialects.tensor import CustomOp, TensorType
from mlgraph.dialects.tensor.custom import is_library
from mlgraph.frontend.elaborate.expressions import Evaluator
from mlgraph.frontend.elaborate.namespace import Definition
from mlgraph.frontend.elaborate.parameters import dtype_of, shape_of
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.conversion import as_ints, as_stored
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import ElementType, Tensor, describe_value, leaves_of

# Each part, and the sets of options that it takes.
_PARTS: Mapping[str, list[list[str]]] = MappingProxyType(
    {"c": [[], ["link"]], "cuda": [["block", "grid"]], "backward": [[]]}
)
_LAUNCH_LIMITS = MappingProxyType({"grid": (2**31 - 1, 65_535, 65_535), "block": (1024, 1024, 64)})
_TAKEN_IN_C = frozenset(
    re.findall(
        r"\w+",
        """asm auto bool case catch char const constexpr default delete do double enum explicit export extern
        false float friend goto inline int long mutable namespace new nullptr operator private protected
        public register restrict short signed sizeof static struct switch template this throw true typedef
        typeid typename typeof union unsigned using virtual void volatile xor
        blockDim blockIdx gridDim threadIdx warpSize b8 u8 i8 i32 i64 f32 f64""",
    )
)


def check_declaration(node: syntax.Kernel) -> None:
    names = [part.name for part in node.parts]
    for part in node.parts:
        if part.name not in _PARTS:
            raise CompileError(
                f"a kernel has no part '{part.name}'", part.place, f"its parts are {', '.join(_PARTS)}"
            )
        if names.count(part.name) > 1:
            raise CompileError(f"the kernel has two '{part.name}' parts", part.place)
        if isinstance(part.content, syntax.Literal) == (part.name == "backward"):
            raise CompileError("'backward' names a graph, and 'c' and 'cuda' take a string", part.place)
        options = sorted(option.name for option in part.options)
        if options not in _PARTS[part.name]:
            known = _PARTS[part.name][-1]
            hint = next((did_you_mean(each, known) for each in options if each not in known), None)
            raise CompileError(
                "write cuda(grid=..., block=...), and c alone or c(link=...); backward takes no options",
                part.place,
                hint,
            )
    if not {"c", "cuda"} & set(names):
        raise CompileError(f"the kernel {node.name} needs a 'c' or a 'cuda' body", node.place)
    for result in node.results:
        if result.type is None or result.type.sparse or result.default:
            raise CompileError("a kernel's result is a name with a dense type", result.place)
    if not node.results:
        raise CompileError(f"the kernel {node.name} needs a result", node.place)
    for parameter in node.parameters:
        if parameter.type and parameter.type.sparse:
            raise CompileError("a kernel cannot take a sparse matrix", parameter.place)
    for parameter in (*node.parameters, *node.results):
        for name in sorted({parameter.name, *syntax.names_used_in(parameter.type)} & _TAKEN_IN_C):
            message = f"the kernel's body could not use '{name}', which means something else in C or CUDA"
            raise CompileError(message, parameter.place, "choose another name")


def call(evaluator: Evaluator, node: syntax.Kernel, evaluator_for: Callable[[Function], Evaluator]) -> Any:
    """`evaluator` has the kernel's parameters and sizes bound."""
    function, place = evaluator.function, evaluator.function.place
    tensors = {each.name: evaluator.names[each.name] for each in node.parameters if each.type}
    declared = [each.type for each in (*node.parameters, *node.results) if each.type]
    types = [
        TensorType.of(dtype_of(evaluator, each), shape_of(evaluator, each))
        for each in declared[len(tensors) :]
    ]
    for each in (*tensors.values(), *types):
        static_shape(each.shape, f"the sizes of the kernel {node.name}")
    _refuse_halves(node, [*evaluator.names.values(), *types])
    in_shapes = sorted(syntax.names_used_in(declared) & evaluator.namespace.declarations.keys())
    constants = {name: evaluator.look_up(name) for name in in_shapes}
    constants = {name: value for name, value in constants.items() if isinstance(value, int)}
    constants |= {name: value for name, value in evaluator.names.items() if name not in tensors}
    properties: dict[str, Any] = {
        "symbol": Text(node.name),
        "names": Texts((*tensors, *(each.name for each in node.results))),
        "definitions": Texts(tuple(_definition(*each) for each in constants.items())),
    }
    for part in node.parts:
        if isinstance(part.content, syntax.Literal):
            properties[part.name] = Texts(
                (part.place.file, str(part.content.place.line), str(part.content.value))
            )
        else:
            properties["backward"] = Text(_backward(evaluator, node, part, types, evaluator_for))
        if part.name == "c" and part.options:
            properties["link"] = Texts(_libraries(evaluator, *part.options))
        elif part.options:
            sizes = {option.name: _launch_sizes(evaluator, option) for option in part.options}
            properties["launch"] = Ints(sizes["grid"] + sizes["block"])
    function.at(place)
    results = function.insert(CustomOp([each.value for each in tensors.values()], types, **properties))
    return Tensor(results[0]) if len(results) == 1 else tuple(map(Tensor, results))


def _refuse_halves(node: syntax.Kernel, values: Sequence[Any]) -> None:
    """In C a half is an integer, its bits, so a body's arithmetic on it would compile and be wrong."""
    for value in values:
        dtype = value.name if isinstance(value, ElementType) else getattr(value, "dtype", "")
        if is_half(dtype):
            hint = "declare f32, to which a half argument converts, or pass the bits with bitcast(x, u16)"
            raise CompileError(f"the kernel {node.name} cannot use {dtype}, which C does not have", hint=hint)


def _definition(name: str, value: Any) -> str:
    if isinstance(value, ElementType):
        return f"typedef {C_TYPES[value.name]} {name};"
    if isinstance(value, int) and abs(value) < 2**63:
        return f"const long long {name} = {int(value)}LL;"
    if isinstance(value, int):
        if not 0 < value < 2**64:
            raise CompileError(Message("'{}' must lie above -2**63 and below 2**64", name))
        return f"const unsigned long long {name} = {value}ULL;"
    if isinstance(value, float):
        special = {"inf": "MLG_INF", "-inf": "-MLG_INF", "nan": "MLG_NAN"}
        return f"const double {name} = {special.get(repr(value), repr(value))};"
    hint = "give the parameter a type to pass a tensor"
    raise CompileError(
        Message("'{}' must be a compile-time number, but it is {}", name, describe_value(value)), hint=hint
    )


def _libraries(evaluator: Evaluator, option: syntax.Keyword) -> tuple[str, ...]:
    environment = evaluator.namespace.environment

    def library(given: Any) -> str:
        is_path = isinstance(given, str) and re.search(r"/|\.(a|so|dylib)\b", given)
        found = environment.data.absolute(environment.file, given) if is_path else given
        if not (isinstance(found, str) and is_library(found)):
            hint = 'give a name, as in link=["gsl"], or a shared library\'s path, such as "lib/libown.so"'
            raise CompileError(Message("cannot link {}", describe_value(given)), option.place, hint)
        return found

    return tuple(map(library, leaves_of(evaluator.evaluate(option.value))))


def _launch_sizes(evaluator: Evaluator, option: syntax.Keyword) -> tuple[int, ...]:
    sizes = as_ints(evaluator.evaluate(option.value), f"the {option.name}")
    padded, limits = sizes + (1,) * (3 - len(sizes)), _LAUNCH_LIMITS[option.name]
    least = 1 if option.name == "block" else 0
    if len(sizes) > 3 or not all(least <= size <= limit for size, limit in zip(padded, limits)):
        raise CompileError(
            Message("the {} {} is beyond CUDA's limits of {}", option.name, list(sizes), list(limits)),
            option.place,
        )
    if option.name == "block" and prod(sizes) > 1024:
        raise CompileError(
            Message("a block of {} threads is beyond CUDA's limit of 1024", prod(sizes)), option.place
        )
    return padded


def _backward(
    evaluator: Evaluator, node: syntax.Kernel, part: syntax.KernelPart, types: Sequence[TensorType],
    evaluator_for: Callable[[Function], Evaluator],
) -> str:  # fmt: skip
    """The name of a function from the kernel's tensors, its results and their gradients to its gradients."""
    unit = evaluator.function.unit
    inputs = [evaluator.names[each.name] for each in node.parameters]
    key = (node.place, tuple(each.type if isinstance(each, Tensor) else repr(each) for each in inputs))
    if key in unit.backward_names:
        return unit.backward_names[key]
    # Named first, because the gradient may use the kernel itself.
    name = unit.backward_names[key] = unit.fresh_name(f"{node.name}.backward")

    function = Function(unit, evaluator.namespace.environment, part.place)
    with function.placing_errors():
        inner = evaluator_for(function)
        graph = inner.evaluate(part.content)
        inputs = [function.argument(each) if isinstance(each, Tensor) else each for each in inputs]
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        rest = [Tensor(add_argument(function.block, type_)) for type_ in (*types, *types)]
        takes_all = isinstance(graph, Definition) and len(graph.node.parameters) >= len(inputs) + len(rest)
        result = inner.call(graph, [*(inputs if takes_all else tensors), *rest], {})
        floats = [each for each in tensors if is_float(each.dtype)]
        gradients = result if isinstance(result, tuple) else (result,)
        if len(gradients) != len(floats):
            raise CompileError(
                f"the backward graph must return one gradient for each float tensor: {len(floats)} in all"
            )
        if function.reads:
            raise CompileError(
                "the backward graph of a kernel cannot use a state, a const tensor or random numbers"
            )
        values = [as_stored(function, g, x.dtype, x.shape, "the gradient") for g, x in zip(gradients, floats)]
        function.finish(name, values)
    return name
