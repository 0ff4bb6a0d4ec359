"""`from_module`: a model from IR that another toolchain built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mlgraph.api.model import Model, model_of
from mlgraph.api.source import Request, Source, compiling
from mlgraph.core.elements import complex_of
from mlgraph.core.errors import CompileError, InputError
from mlgraph.core.signature import (
    ANY_COUNT,
    SIZE_PREFIX,
    SPARSE_PARTS,
    VECTOR_PREFIX,
    CountNeededError,
    Formula,
    Outline,
    Parameter,
    Sparse,
    count_name,
)
from mlgraph.core.sizes import Size, bound_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.module import (
    all_ops,
    entry_of,
    functions_of,
    functions_used_by,
    members,
    record_stage,
    stage_of,
)
from mlgraph.dialects.sizes import SIZES, RunTimeSizes
from mlgraph.dialects.tensor import CallLike, FuncOp, StateOp, TensorType
from mlgraph.dialects.tensor.complex import COMPLEX_BINDINGS, is_complex_binding
from mlgraph.dialects.tensor.control import backward_of
from mlgraph.dialects.verify import verify_module
from mlgraph.transforms.base import Compilation
from mlgraph.transforms.pipeline import check_added, run_added
from mlgraph.transforms.tensor.check_indices import CheckIndices

_ONLY_FOR_THE_ENTRY = ("parameters", "reads", "writes", "structure")


def from_module(
    module: ModuleOp, device: str = "auto", *, passes: Mapping[str, Any] | None = None, **options: Any
) -> Model:
    """A model with a graph for each function of an `mlg_tensor` module, which is copied and left unchanged.

    `passes` maps a stage to xDSL passes of your own. Those for `tensor` run before the module is verified,
    so they can lower other dialects. The other options are those of `loads`, but for `consts`.
    """
    if not isinstance(module, ModuleOp):
        hint = "parse it with mlgraph.dialects.parse_module(text)" if isinstance(module, str) else None
        raise InputError(f"from_module takes a builtin.module, not a {type(module).__name__}", hint=hint)
    if "consts" in options:
        raise InputError("a module has no consts to set")
    if options.get("bounds"):
        raise InputError("a module's sizes and bounds are settled", hint="give the bounds when it is emitted")
    added = dict(check_added({} if passes is None else passes))
    with compiling():
        module = _copy(module)
        if stage_of(module) == "optimized":  # which is the tensor stage with less in it
            record_stage(module, "tensor")
        if stage_of(module) == "tensor":
            run_added(module, {"tensor": added.pop("tensor", ())})
        verify_module(module)
        if (stage := stage_of(module)) != "tensor":
            raise CompileError(
                f"from_module takes the tensor or the optimized stage, and this module is {stage}",
                hint="`mlgraph opt -t c` compiles a later stage on to source text",
            )
        CheckIndices().apply(Compilation(), module)
        source = ModuleSource(module)
    return model_of(lambda *_: source, device, passes=added, **options)


def _copy(module: ModuleOp) -> ModuleOp:
    """A clone that holds no use of a value outside the module, which would show in that value's IR."""
    own = {value for op in module.walk() for value in _values_defined_by(op)}
    for op in module.walk():
        if not own.issuperset(op.operands):
            message = f"{op.name}: an operand belongs to an op or block that is not in this module"
            raise CompileError(message, place_of(op), "add every op that you make to a block")
    return module.clone()


def _values_defined_by(op: Operation) -> Iterator[object]:
    yield from op.results
    yield from (argument for region in op.regions for block in region.blocks for argument in block.args)


class ModuleSource(Source):
    """A verified module of the tensor stage. Any of its functions can be the entry."""

    def __init__(self, module: ModuleOp) -> None:
        self.name, self.texts = "<module>", {}
        self._functions = functions_of(module)
        self._entry = entry_of(module)
        self._attributes = {x: y for x, y in module.attributes.items() if x in (COMPLEX_BINDINGS, SIZES)}
        self._states = {state.symbol.data: state for state in members(module, StateOp)}
        for state in self._states.values():
            if not (state.fill or state.file):  # only the caller can give it a value
                state.properties.pop("constant", None)
        used = {op.callee.data for op in all_ops(module) if isinstance(op, CallLike)}
        used |= {rule for op in all_ops(module) if (rule := backward_of(op))}
        self.outline = Outline(
            {name: tuple(_parameters(function, module)) for name, function in self._functions.items()},
            tuple(name for name in self._functions if name not in used),
            tuple(state.declaration for state in self._states.values()),
        )

    def module(self, request: Request) -> ModuleOp:
        if request.graph is None:
            names = [name for name, state in self._states.items() if not (state.fill or state.file)]
            raise InputError(
                f"the module gives no starting value for {', '.join(names)}",
                hint=f"assign each first, as in model.state['{names[0]}'] = ...",
            )
        entry = self._functions[request.graph]
        _check_counts(entry, dict(request.signature))
        functions = [each.clone() for each in functions_used_by(entry, self._functions)]
        for callee in functions[:-1]:
            for name in _ONLY_FOR_THE_ENTRY:
                callee.properties.pop(name, None)
        states = [self._states[name].clone() for name in entry.read_states]
        return ModuleOp([*states, *functions], dict(self._attributes) if entry is self._entry else {})


def _sparse_arguments(function: FuncOp) -> dict[str, Sparse]:
    """Parameters named `a.starts`, `a.columns` and so on are the arrays of one sparse argument, `a`."""
    types: dict[str, TensorType] = {x.removeprefix(VECTOR_PREFIX): y.type for x, y in function.arguments}
    found = {}
    for name in (each.removesuffix(".starts") for each in types):
        parts = {part: types[f"{name}.{part}"] for part in SPARSE_PARTS if f"{name}.{part}" in types}
        if len(parts) == len(SPARSE_PARTS) and name not in types:
            shape = parts["starts"].size - 1, parts["t_starts"].size - 1
            matrix = Sparse(parts["values"].dtype, shape, parts["values"].size)
            if all(matrix.part(part) == (type_.dtype, type_.shape) for part, type_ in parts.items()):
                is_bound = SIZE_PREFIX + count_name(name) in types
                count = Size.given(count_name(name), matrix.stored) if is_bound else matrix.stored
                found[name] = matrix._replace(stored=count)
    return found


def _parameters(function: FuncOp, module: ModuleOp) -> Iterator[Parameter]:
    matrices = _sparse_arguments(function)
    counts = {count_name(each) for each in matrices}
    sizes = RunTimeSizes.of(module) if function is entry_of(module) else RunTimeSizes((), {})
    bounds = tuple(
        (each.size, each.most) for each in sizes.bounds if each.place is None and each.size not in counts
    )
    for name, value in function.arguments:
        if name.startswith(SIZE_PREFIX) and (bounds or name.removeprefix(SIZE_PREFIX) in counts):
            continue
        owner, _, part = name.removeprefix(VECTOR_PREFIX).rpartition(".")
        is_complex = function is entry_of(module) and is_complex_binding(module, "argument", name)
        if owner not in matrices and (formulas := sizes.shapes.get(own := name.removeprefix(VECTOR_PREFIX))):
            dtype = complex_of(value.type.dtype) if is_complex else value.type.dtype
            yield Parameter(own, dtype, tuple(map(_spelt, formulas)), formulas=formulas, bounds=bounds)
        elif is_complex:
            yield Parameter(name, complex_of(value.type.dtype), value.type.shape[:-1])
        elif owner not in matrices or part not in SPARSE_PARTS:
            yield Parameter(name, value.type.dtype, value.type.shape)
        elif part == SPARSE_PARTS[0]:
            yield Parameter(owner, matrices[owner].dtype, matrices[owner].shape, sparse=True)


def _spelt(size: Formula) -> int | str:
    return f"({_spelt(size[1])} {size[0]} {_spelt(size[2])})" if isinstance(size, tuple) else size


def _check_counts(entry: FuncOp, arguments: Mapping[str, Any]) -> None:
    if any(ANY_COUNT in value.type.shape for value in entry.returned):
        raise CompileError(f"the results of '{entry.symbol.data}' must have known sizes", place_of(entry))
    for name, matrix in _sparse_arguments(entry).items():
        given = arguments[name].stored
        if matrix.stored == ANY_COUNT:
            continue
        if isinstance(given, Size) and isinstance(matrix.stored, Size):
            if bound_of(given) > bound_of(matrix.stored):
                raise InputError(f"'{name}' must have at most {bound_of(matrix.stored)} stored values")
        elif given == ANY_COUNT or isinstance(given, Size):
            raise CountNeededError
        elif given != matrix.stored:
            raise InputError(f"'{name}' must have {matrix.stored} stored values, but it has {given}")
