"""The C function that a graph becomes: its sizes, its arguments, its results, and the sizes that it finds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from mlgraph.core.elements import ELEMENTS, Kind, is_complex, is_half
from mlgraph.core.plan import Plan
from mlgraph.core.signature import (
    SIZE_PREFIX,
    SPARSE_PARTS,
    VECTOR_PREFIX,
    ArgumentType,
    Dense,
    Items,
    Known,
    Signature,
    Sparse,
    count_name,
)
from mlgraph.core.sizes import Size, bound_of, is_static, roots_of
from mlgraph.core.target import Target
from mlgraph.standalone.spelling import Names


class Compiled(NamedTuple):
    graph: str
    signature: Signature
    plan: Plan
    capacities: Mapping[str, int]  # the most values that each sparse argument may store
    pads_results: bool  # the caller leaves room for all that the plan may write to one with run-time sizes


class RunTimeSize(NamedTuple):
    name: str  # its parameter's, if it has one
    title: str  # in the program
    most: int
    binding: int | None  # of the plan, if it has one


class Tensor(NamedTuple):
    name: str
    title: str
    dtype: str
    shape: tuple[int | RunTimeSize, ...]  # an argument's may hold a `Size`, and a result's a `RunTimeSize`
    binding: int | None
    padded_length: int = 0  # of a result that the caller has room for

    @property
    def room(self) -> int:
        """The most elements that the caller's memory needs."""
        if self.padded_length:
            return self.padded_length
        return prod(each.most if isinstance(each, RunTimeSize) else bound_of(each) for each in self.shape)

    @property
    def is_bounded(self) -> bool:
        return any(isinstance(each, Size | RunTimeSize) for each in self.shape)


class Matrix(NamedTuple):
    names: tuple[str, ...]  # of its starts, columns and values
    title: str
    type: Sparse
    least: int  # stored values
    most: int
    bindings: Mapping[str, int]  # of the parts that are read, and of "count"


def c_type(dtype: str) -> str:
    """A half is its bits, and a complex number two of its parts."""
    row = ELEMENTS[ELEMENTS[dtype].compute if is_complex(dtype) else dtype]
    if row.kind is Kind.FLOAT and not is_half(dtype):
        return "float" if row.size == 4 else "double"
    return "bool" if row.kind is Kind.BOOL else f"{'u' * (row.kind is not Kind.SIGNED)}int{row.bits}_t"


class Function:
    def __init__(self, prefix: str, compiled: Compiled) -> None:
        self.graph, self.plan, self.symbol = compiled.graph, compiled.plan, f"{prefix}_{compiled.graph}"
        self._pads_results = compiled.pads_results
        self._names = Names(["model", f"{prefix}_model"])
        numbered = list(enumerate(self.plan.bindings))
        self._read = {x.name.removeprefix(VECTOR_PREFIX): n for n, x in numbered if x.role == "argument"}
        self._returned = [n for n, each in numbered if each.role == "result"]
        leaves = [leaf for name, type_ in compiled.signature for leaf in _leaves(name, type_)]
        self.known = [(name, type_) for name, type_ in leaves if isinstance(type_, Known)]
        self.arguments = [
            self._tensor(name, type_) if isinstance(type_, Dense) else self._matrix(name, type_, compiled)
            for name, type_ in leaves
            if not isinstance(type_, Known)
        ]
        atoms = roots_of(size for _, each in leaves if isinstance(each, Dense) for size in each.shape)
        self.sizes = [
            RunTimeSize(self._names.fresh(x.name), x.name, x.high, self._read.get(SIZE_PREFIX + x.name))
            for x in atoms
        ]
        self._result_sizes: dict[int, RunTimeSize] = {}
        self.results = list(self._results("result", self.plan.structure))
        self.result_sizes = list(self._result_sizes.values())
        self.results += [Tensor(x.name, x.name, "i64", (), x.binding) for x in self.result_sizes if x.name]

    @property
    def tensors(self) -> list[Tensor]:
        """The dense arguments, and then the results."""
        return [each for each in (*self.arguments, *self.results) if isinstance(each, Tensor)]

    @property
    def matrices(self) -> list[Matrix]:
        return [each for each in self.arguments if isinstance(each, Matrix)]

    def parameters(self) -> Iterator[tuple[str, str]]:
        """The type and the name of each but the model."""
        yield from (("int64_t ", each.name) for each in self.sizes)
        for each in self.arguments:
            if isinstance(each, Matrix):
                types = "int64_t", "int32_t", c_type(each.type.dtype)
                yield from ((f"const {type_} *", name) for type_, name in zip(types, each.names))
            else:
                yield f"const {c_type(each.dtype)} *", each.name
        yield from ((f"{c_type(each.dtype)} *", each.name) for each in self.results)

    def _tensor(self, title: str, type_: Dense) -> Tensor:
        return Tensor(self._names.fresh(title), title, *type_, self._read.get(title))

    def _matrix(self, title: str, type_: Sparse, compiled: Compiled) -> Matrix:
        names = tuple(self._names.fresh(f"{title}_{part}") for part in SPARSE_PARTS[:3])
        in_plan = {part: f"{title}.{part}" for part in SPARSE_PARTS} | {
            "count": SIZE_PREFIX + count_name(title)
        }
        bindings = {part: self._read[name] for part, name in in_plan.items() if name in self._read}
        least = max(type_.stored, 0) if is_static([type_.stored]) else 0
        return Matrix(names, title, type_, least, compiled.capacities[title], bindings)

    def _results(self, title: str, structure: Any) -> Iterator[Tensor]:
        """A string or a `None` is known when the graph is compiled, and takes no parameter."""
        if isinstance(structure, list):
            for number, each in enumerate(structure):
                yield from self._results(f"{title}.{number}", each)
        elif isinstance(structure, int | dict):
            binding = self._returned[structure["vector"] if isinstance(structure, dict) else structure]
            dtype, shape = self.plan.bindings[binding].type
            name, axes = self._names.fresh(title), list[int | RunTimeSize](shape)
            if isinstance(structure, dict):
                facts = zip(structure["shape"], structure["formulas"], structure["bounds"])
                axes = [self._result_size(*x, *rest) if isinstance(x, list) else x for x, *rest in facts]
            is_padded = self._pads_results and isinstance(structure, dict)
            yield Tensor(name, title, dtype, tuple(axes), binding, prod(shape) * is_padded)

    def _result_size(self, result: int, formula: str, bound: int) -> RunTimeSize:
        """The caller is told one that the data gives, and can work out the others."""
        if result not in self._result_sizes:
            name = self._names.fresh(f"size_{len(self._result_sizes)}") if "?" in formula else ""
            self._result_sizes[result] = RunTimeSize(name, name or formula, bound, self._returned[result])
        return self._result_sizes[result]


class Interface:
    def __init__(self, name: str, origin: str, graphs: Sequence[Compiled], target: Target) -> None:
        self.name, self.origin, self.target = name, origin, target
        self.functions = [Function(name, each) for each in graphs]
        self.source_name = f"{name}.cu" if target.device == "gpu" else f"{name}.c"
        self.calls_lapack = any(x.library_call for each in graphs for x in each.plan.kernels)


def _leaves(name: str, type_: ArgumentType) -> Iterator[tuple[str, Dense | Sparse | Known]]:
    if isinstance(type_, Items):
        for number, item in enumerate(type_.items):
            yield from _leaves(f"{name}.{number}", item)
    else:
        yield name, type_
