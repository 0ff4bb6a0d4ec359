"""FILE [GRAPH] [NAME=VALUE ...]: the call that `run`, `explain` and `compile` work on."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mlgraph.api.arguments import Arguments
from mlgraph.api.bounds import bounds_of
from mlgraph.api.model import Graph, Model, engine_of
from mlgraph.api.sizes import size_names, sized_type
from mlgraph.api.source import Source
from mlgraph.cli.options import assignments, load_model
from mlgraph.cli.values import Random, parse_value, random_values
from mlgraph.core.errors import InputError, did_you_mean
from mlgraph.core.plan import Plan
from mlgraph.core.signature import Dense, Parameter, Sparse
from mlgraph.exec.executable import nested


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [GRAPH] [NAME=VALUE ...] [options]"
    parser.add_argument(
        "file", metavar="FILE", help="a .mlg program, an .onnx or .keras model, or StableHLO in .mlir"
    )
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="[GRAPH] NAME=VALUE",
        help="the graph (default: main, or the one that no other calls), its arguments and sizes. A VALUE "
        "is a literal ([1,2,3]), a file (x.npy, data.npz:x, w.safetensors:w, a.mtx), random, or a type "
        "(f32[64,16]) for random values",
    )


def chosen_graph(source: Source, named: str | None) -> str:
    file, outline = source.name, source.outline
    if not outline.graphs:
        raise InputError(f"{file} has no graph", hint="write one: graph main() { return 1 }")
    if named is None and "main" in outline.graphs:
        return "main"
    if named is None:
        choices = outline.entry_points or tuple(outline.graphs)
        if len(choices) > 1:
            hint = f"name one after the file: {', '.join(choices)}"
            raise InputError(f"{file} has several graphs, and none is called main", hint=hint)
        return choices[0]
    if named not in outline.graphs:
        hint = did_you_mean(named, outline.graphs) or (
            f"its graphs are {', '.join(outline.graphs)}; an argument is written NAME=VALUE"
        )
        raise InputError(f"{file} has no graph '{named}'", hint=hint)
    return named


def call_of(arguments: argparse.Namespace, check_nan: bool = False) -> Call:
    words = list(arguments.words)
    named = words.pop(0) if words and "=" not in words[0] else None
    texts = assignments(words, "NAME=VALUE")
    model = load_model(arguments.file, arguments, check_nan)
    return Call(model, chosen_graph(engine_of(model).source, named), texts)


class Call:
    def __init__(
        self, model: Model, graph: str, texts: Mapping[str, str], parameters: Sequence[Parameter] = ()
    ) -> None:
        """`parameters` may stand in for the graph's own."""
        self.model, self.engine, self.name = model, engine_of(model), graph
        self.graph = Graph(self.engine, self.name)
        self._parameters = {
            each.name: each for each in parameters or self.engine.source.outline.graphs[graph]
        }
        self._values = {
            name: parse_value(name, text, takes_words=self._parameters[name].dtype is None)
            for name, text in texts.items()
            if name in self._parameters
        }
        self._sizes = self._given_sizes({name: texts[name] for name in texts if name not in self._values})
        self._infer_sizes()

    def types(self, fills_bounds: bool = False) -> dict[str, Any]:
        """Arguments for a call that will not run: a type stands in for each value that was not given.

        With `fills_bounds`, a size that has a bound needs no value either.
        """
        sizes = (bounds_of(list(self._parameters.values())) if fills_bounds else {}) | self._sizes
        return {
            name: self._described(each, sizes)
            for name, each in self._parameters.items()
            if name in self._values or not each.optional
        }

    def values(self, invents: bool = False) -> dict[str, Any]:
        """Arguments to run with. With `invents`, a typed parameter that has none is random."""
        missing = [
            each.name
            for each in self._parameters.values()
            if each.dtype and not each.optional and each.name not in self._values
        ]
        if missing and not invents:
            listing = ", ".join(f"{name}: {self._parameters[name].describe_type()}" for name in missing)
            free = [size for size in size_names(self._parameters.values()) if size not in self._sizes]
            words = " ".join([*(f"{name}=random" for name in missing), *(f"{size}=64" for size in free)])
            hint = f"give a literal or a file, as in {missing[0]}=data.npy, or try it with {words}"
            raise InputError(f"{self.name} needs a value for {listing}", hint=hint)
        return {
            name: self._drawn(name, value) if isinstance(value, Dense | Sparse) else value
            for name, value in self.types().items()
        }

    def compiled(self, values: Mapping[str, Any]) -> tuple[Callable[[], Any], Any]:
        """A function that makes the call, with the arguments converted once, and how its results nest."""
        group = self.engine.group
        call, structure = group.together(f"compiling {self.name}", lambda: self._compiled(values))
        return call if group.size == 1 else partial(group.together, f"calling {self.name}", call), structure

    def _compiled(self, values: Mapping[str, Any]) -> tuple[Callable[[], Any], Any]:
        engine = self.engine
        with engine.serving():
            arguments = Arguments(self.name, list(self._parameters.values()), (), values)
            executable = engine.planner.for_call(self.name, arguments, engine.runner.executable)
            arrays = arguments.arrays(executable.inputs, executable.takes_gpu_arrays)
            if executable.takes_gpu_arrays:
                arrays |= self._uploaded(
                    arrays, engine.planner.for_call(self.name, arguments, engine.planner.plan)
                )

        def call() -> Any:
            with engine.serving():
                return nested(executable.structure, executable.run(arrays))

        return call, executable.structure

    def _uploaded(self, arrays: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
        """The arguments that the GPU reads, sent to it once and not at every step."""
        from mlgraph.exec.gpu.interface import Resident

        names = [each.name for each in plan.bindings if each.role == "argument" and each.device == "gpu"]
        return {
            name: Resident(self.engine.device.gpu.upload(arrays[name])) for name in names if name in arrays
        }

    def _given_sizes(self, texts: Mapping[str, str]) -> dict[str, int]:
        in_types = [each.shape for each in self._values.values() if isinstance(each, Random)]
        known = size_names([*self._parameters.values(), *(Parameter("", shape=each) for each in in_types)])
        for name, text in texts.items():
            if name not in known:
                raise InputError(
                    f"{self.name} has no parameter or size '{name}'", hint=self._advice(name, text)
                )
            if not (text.isdecimal() and len(text) < 19):
                raise InputError(f"the size {name} must be a whole number, not '{text}'")
        return {name: int(text) for name, text in texts.items()}

    def _advice(self, name: str, text: str) -> str:
        names = [*self._parameters, *size_names(self._parameters.values())]
        if name in self.model.state:
            return f"it is a state: 'mlgraph run' sets it with --set {name}={text}"
        takes = f"it takes {', '.join(names) or 'none'}; a const is set with -D {name}={text}"
        return did_you_mean(name, names) or takes

    def _infer_sizes(self) -> None:
        given = dict(self._sizes)
        for name, value in self._values.items():
            try:
                shape = value.shape if hasattr(value, "shape") else np.shape(value)
            except ValueError:  # a ragged list, which the call itself will refuse
                continue
            declared = self._parameters[name].shape
            for size, length in zip(declared, shape) if len(declared) == len(shape) else ():
                length = given.get(length, length)
                if isinstance(size, str) and isinstance(length, int):
                    if given.get(size, length) != length:
                        raise InputError(
                            f"{size}={given[size]} was given, but '{name}' makes {size} {length}"
                        )
                    self._sizes.setdefault(size, length)

    def _described(self, parameter: Parameter, sizes: Mapping[str, int]) -> Any:
        value = self._values.get(parameter.name, Random())
        if not isinstance(value, Random):
            return value
        if value.dtype is not None:
            sparse = value.sparse or (parameter.sparse and len(value.shape) == 2)
            parameter = Parameter(parameter.name, value.dtype, value.shape, sparse)
        elif parameter.dtype is None:
            raise InputError(
                f"'{parameter.name}' of {self.name} has no declared type, so it needs a value or a type",
                hint=f"write {parameter.name}=3, {parameter.name}=data.npy or {parameter.name}=f32[64,16]",
            )
        type_ = sized_type(self.engine.source, self.name, parameter, sizes)
        if isinstance(type_, Sparse) and parameter.name in self._values:  # the graph may need its count
            return self._drawn(parameter.name, type_)
        return type_

    def _drawn(self, name: str, type_: Dense | Sparse) -> Any:
        """Each rank has data of its own."""
        return random_values(name, type_, self.engine.settings.seed, self.engine.group.rank)
