"""Compiles some of a model's graphs for another machine, as a library with the model's present state."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from mlgraph.api import proof
from mlgraph.api.arguments import Arguments, count_bound
from mlgraph.api.bounds import bounds_of
from mlgraph.api.devices import Device, has_nvidia_driver
from mlgraph.api.engine import Engine
from mlgraph.api.planner import Planner
from mlgraph.api.sizes import size_names
from mlgraph.api.source import Request
from mlgraph.core.errors import CompileError, InputError
from mlgraph.core.signature import (
    ANY_COUNT,
    ArgumentType,
    CountNeededError,
    Items,
    Parameter,
    Signature,
    Sparse,
    count_name,
    value_of,
)
from mlgraph.core.sizes import Size
from mlgraph.core.target import TENSOR_CORES, Target
from mlgraph.exec.host import host_target
from mlgraph.exec.storage.cache import Cache
from mlgraph.standalone import Library
from mlgraph.standalone.interface import Compiled

VECTOR_WIDTHS = (
    "128",
    "256",
    "512",
    "native",
)  # in bits. Every x86-64 and 64-bit Arm processor has the first
USUAL_CAPACITY = 2**20  # values that a sparse argument may store, unless more are asked for
_GPU_LIBRARIES = ("use-cublas", "use-cufft", "use-cusolver")


class Wanted(NamedTuple):
    """A graph to export. Only the types of its arguments count, unless they are compile-time values."""

    graph: str
    arguments: Mapping[str, Any]
    parameters: Sequence[Parameter] = ()  # with other types or bounds than the graph's own
    capacities: Mapping[str, int] = {}  # the most values that each sparse argument may store
    pads_results: bool = False  # the caller leaves room for their bounds


def cpu_target(vector_width: str = VECTOR_WIDTHS[0], lapack: bool = False) -> Target:
    """Only `native` depends on this machine."""
    if vector_width == "native":
        return host_target("cpu")._replace(has_lapack=int(lapack))
    vector_bytes = int(vector_width) // 8
    return Target("cpu", vector_bytes, 32 if vector_bytes == 64 else 16, has_lapack=int(lapack))


def export_for_cpu(engine: Engine, name: str, wanted: Sequence[Wanted], target: Target) -> Library:
    with engine.serving():
        return _library(engine, name, [_compiled(engine, engine.planner, x, target) for x in wanted], target)


def export_for_gpu(engine: Engine, name: str, wanted: Sequence[Wanted], device_name: str) -> Library:
    """For this machine's card, or else the default one. Tensor cores need a card that has proved them."""
    device = Device(device_name, Cache())
    card = device.describe()
    target = Target("gpu", gpu_architecture=card.gpu_architecture, multiprocessors=card.multiprocessors)

    def compiled_without(*rewrites: str) -> list[Compiled]:
        planner = engine.planner.without(*_GPU_LIBRARIES, *rewrites)
        return [_compiled(engine, planner, each, target) for each in wanted]

    with engine.serving():
        graphs = compiled_without() if device.kind == "emulator" or has_nvidia_driver() else []
        if not (graphs and all(proof.can_run(each.plan, device) for each in graphs)):
            graphs = compiled_without(TENSOR_CORES)
        return _library(engine, name, graphs, target)


def _library(engine: Engine, name: str, graphs: Sequence[Compiled], target: Target) -> Library:
    for each in graphs:
        engine.runner.declare(each.plan.states, Request(each.graph, each.signature))
    names = [x.name for each in graphs for x in each.plan.bindings if x.role == "state"]
    engine.runner.initialise(names)
    states = {each: engine.store.states[each].on_host() for each in names}
    return Library(name, engine.source.name, graphs, states, target)


def _compiled(engine: Engine, planner: Planner, wanted: Wanted, target: Target) -> Compiled:
    """With the most general counts of stored values that serve, as `Planner.for_call` has for a call."""
    graph = wanted.graph
    parameters = wanted.parameters or engine.source.outline.graphs[graph]
    arguments = Arguments(graph, parameters, (), wanted.arguments)
    _require_sizes_that_c_can_follow(graph, parameters, arguments.signature)
    matrices = dict(leaf for each in arguments.counted_signature for leaf in _matrices_in(*each))
    for name in wanted.capacities.keys() - matrices.keys():
        raise InputError(f"'{name}' of {graph} is not a sparse matrix")
    usual = {name: max(x.stored, min(prod(x.shape), USUAL_CAPACITY)) for name, x in matrices.items()}
    most = {name: count_bound(x._replace(stored=usual[name])) for name, x in matrices.items()}
    most |= wanted.capacities
    exact = {name: wanted.capacities.get(name, each.stored) for name, each in matrices.items()}

    def with_counts(count_of: Callable[[str], int], capacities: Mapping[str, int]) -> Compiled:
        signature: Signature = tuple((x, _counted(x, type_, count_of)) for x, type_ in arguments.signature)
        plan = planner.plan(Request(graph, signature), target)
        return Compiled(graph, signature, plan, capacities, wanted.pads_results)

    with suppress(CountNeededError):
        return with_counts(lambda _: ANY_COUNT, most)
    with suppress(CountNeededError, CompileError):  # it needs the very number
        return with_counts(lambda name: Size.given(count_name(name), most[name]), most)
    for name in (name for name, count in exact.items() if count == ANY_COUNT):
        message = f"{graph} needs the very number of values that '{name}' stores"
        raise InputError(message, hint=f"add {name}.stored=N, or give the matrix itself")
    return with_counts(exact.__getitem__, exact)


def _require_sizes_that_c_can_follow(
    graph: str, parameters: Sequence[Parameter], signature: Signature
) -> None:
    """For any other, a call from Python compiles the graph again."""
    types: dict[str, Any] = dict(signature)
    ones = dict.fromkeys(size_names(parameters), 1)
    for each in (each for each in parameters if each.dtype and each.name in types):
        for declared, formula, size in zip(each.shape, each.formulas, types[each.name].shape):
            bounded = sorted(bounds_of(parameters).keys() & re.findall(r"\w+", str(declared)))
            if bounded and not isinstance(size, Size) and value_of(formula, ones) is None:
                raise InputError(
                    f"cannot export '{each.name}' of {graph}: its size {declared} changes with {bounded[0]}",
                    hint=f"write that size with + - * // and % alone, or give {bounded[0]} a value",
                )


def _matrices_in(name: str, type_: ArgumentType) -> Iterator[tuple[str, Sparse]]:
    if isinstance(type_, Sparse):
        yield name, type_
    for number, item in enumerate(type_.items if isinstance(type_, Items) else ()):
        yield from _matrices_in(f"{name}.{number}", item)


def _counted(name: str, type_: ArgumentType, count_of: Callable[[str], int]) -> ArgumentType:
    if isinstance(type_, Items):
        return Items(tuple(_counted(f"{name}.{n}", item, count_of) for n, item in enumerate(type_.items)))
    return type_._replace(stored=count_of(name)) if isinstance(type_, Sparse) else type_
