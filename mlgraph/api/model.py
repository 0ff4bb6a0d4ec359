"""A loaded program, whose graphs are its methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlgraph.api.arguments import Arguments, with_numbers_held
from mlgraph.api.bounds import bounds_of, checked_bounds
from mlgraph.api.devices import Device
from mlgraph.api.engine import Engine
from mlgraph.api.planner import Settings
from mlgraph.api.sizes import size_names
from mlgraph.api.source import Request, Source, TextSource
from mlgraph.api.state import State
from mlgraph.api.suffixes import IMPORTED_SUFFIXES, STABLEHLO_SUFFIXES
from mlgraph.core.errors import Error, InputError, did_you_mean
from mlgraph.core.signature import Dense, Parameter, Signature, Sparse, value_of
from mlgraph.core.target import PRECISIONS, TAPE_BYTES
from mlgraph.exec.executable import Executable, nested
from mlgraph.exec.host import default_threads
from mlgraph.exec.ranks import group_of
from mlgraph.exec.ranks.group import Group
from mlgraph.exec.storage.cache import Cache

if TYPE_CHECKING:
    from mlgraph.core.plan import Plan
    from mlgraph.report.measurement import Measurement
    from mlgraph.report.report import Report

IR_STAGES = ("tensor", "optimized", "placed", "fused", "buffered", "lowered")
SOURCE_STAGES = ("c", "cuda", "ptx")
EMITTED = (*IR_STAGES, *SOURCE_STAGES, "stablehlo")


class Model:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        kind = Graph if engine.group.size == 1 else SharedGraph
        self._graphs = {name: kind(engine, name) for name in engine.source.outline.graphs}
        vars(self).update({name: graph for name, graph in self._graphs.items() if name not in vars(self)})
        self.state = State(engine)

    def __getattr__(self, name: str) -> Graph:
        graphs = vars(self).get("_graphs", {})
        hint = did_you_mean(name, graphs) or f"its graphs are {', '.join(graphs) or 'none'}"
        raise AttributeError(f"the program has no graph '{name}': {hint}")

    def __repr__(self) -> str:
        engine = self._engine
        return f"<mlgraph model {engine.source.name} on {engine.device.kind}: {', '.join(self._graphs)}>"


class Graph:
    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self._name = engine, name
        self._parameters = engine.source.outline.graphs[name]
        self._shortcuts: dict[tuple[Signature, bool], Callable[..., Any] | None] = {}
        self._shortcut: Callable[..., Any] | None = None  # for the types of the last call
        self._kept_on_device = False  # in that call
        engine.runner.on_reset(self._drop_shortcut)

    def __call__(self, /, *args: Any, keep_on_device: bool = False, **kwargs: Any) -> Any:
        if self._shortcut is not None and keep_on_device is self._kept_on_device and not kwargs:
            try:
                with self._engine.lock:
                    result = self._shortcut(*args)
                    if result is NotImplemented and (held := with_numbers_held(self._parameters, args)):
                        result = self._shortcut(*held)
            except Error as error:
                raise error.quoting(self._engine.source.texts) from None
            if result is not NotImplemented:
                return result
        with self._engine.serving():
            arguments = Arguments(self._name, self._parameters, args, kwargs)
            executable = self._engine.planner.for_call(self._name, arguments, self._engine.runner.executable)
            results = executable.run(
                arguments.arrays(executable.inputs, executable.takes_gpu_arrays), keep_on_device
            )
            self._kept_on_device = bool(keep_on_device)
            self._find_shortcut(arguments.signature, executable)
            return nested(executable.structure, results)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What the compiler makes of a call with these arguments. Nothing runs."""
        with self._engine.serving():
            arguments = self._described(args, kwargs)
            return self._report(
                arguments, self._engine.planner.for_call(self._name, arguments, self._engine.planner.plan)
            )

    def profile(self, /, *args: Any, **kwargs: Any) -> Report:
        """The same report, with measured times. The call runs several times, on a copy of the state."""
        from mlgraph.api.profiling import Rehearsal

        engine, activity = self._engine, f"profiling {self._name}{self._engine.title}"

        def prepare() -> tuple[Arguments, Rehearsal]:
            with engine.serving():
                arguments = Arguments(self._name, self._parameters, args, kwargs)
                return arguments, engine.planner.for_call(
                    self._name, arguments, lambda request: Rehearsal(engine, request, arguments, activity)
                )

        arguments, rehearsal = engine.group.together(activity, prepare)
        measurement = rehearsal.measure()
        with engine.serving():
            return self._report(arguments, rehearsal.plan, measurement)

    def emit(self, stage: str, /, *args: Any, **kwargs: Any) -> str:
        """The text of one stage of a call with these arguments."""
        from mlgraph.api.listing import TARGETS, has_kernels_in, source_text, stablehlo_text

        engine, stages = self._engine, EMITTED
        if stage not in stages:
            raise InputError(
                f"there is no stage '{stage}'", hint=did_you_mean(stage, stages) or f"use {', '.join(stages)}"
            )

        def text(request: Request) -> str:
            if stage in SOURCE_STAGES:
                # Where the device's own plan has nothing in this language, the other target's is meant.
                plan = engine.planner.plan(request) if engine.device.target == "gpu" else None
                if plan is None or not has_kernels_in(plan, stage):
                    plan = engine.planner.plan(request, engine.device.describe(TARGETS[stage]))
                return source_text(plan, stage)
            return engine.planner.text(request, stage)

        with engine.serving():
            if stage != "stablehlo":
                return engine.planner.for_call(self._name, self._described(args, kwargs), text)
            static = [each._replace(bounds=()) for each in self._parameters]
            arguments = self._described(args, kwargs, static)
            return stablehlo_text(engine, Request(self._name, arguments.counted_signature))

    def __repr__(self) -> str:
        parameters = [each.name + f": {each.describe_type()}" * bool(each.dtype) for each in self._parameters]
        return f"<mlgraph graph {self._name}({', '.join(parameters)})>"

    def _report(self, arguments: Arguments, plan: Plan, measurement: Measurement | None = None) -> Report:
        from mlgraph.report.facts import Subject
        from mlgraph.report.report import Report

        source, device = self._engine.source, self._engine.device.kind
        signature = arguments.static_signature if measurement else arguments.signature
        types = ", ".join(f"{name}: {type_}" for name, type_ in signature)
        interpreted = device == "reference" or (self._engine.settings.check_nan and measurement is None)
        ranks = self._engine.group.size
        subject = Subject(self._name, types, device, source.name, source.texts, interpreted, ranks)
        return Report(plan, subject, measurement)

    def _described(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], parameters: Sequence[Parameter] = ()
    ) -> Arguments:
        """Where nothing runs, a parameter needs no value if its type is known, or known up to its bounds."""
        parameters = parameters or self._parameters
        lacking = [each for each in parameters[len(args) :] if each.name not in kwargs]
        settled = size_names(each for each in parameters if each not in lacking)
        sizes = {name: bound for name, bound in bounds_of(parameters).items() if name not in settled}
        known = {}
        for each in lacking:
            shape = tuple(value_of(size, sizes) for size in each.formulas or each.shape)
            if each.dtype and not each.optional and None not in shape:
                known[each.name] = (Sparse if each.sparse else Dense)(each.dtype, shape)  # type: ignore[arg-type]
        return Arguments(self._name, parameters, args, known | dict(kwargs))

    def _find_shortcut(self, signature: Signature, executable: Executable) -> None:
        key = signature, self._kept_on_device
        if key not in self._shortcuts:
            dense = [(name, type_) for name, type_ in signature if isinstance(type_, Dense)]
            by_position = [name for name, _ in dense] == [
                each.name for each in self._parameters[: len(signature)]
            ]
            self._shortcuts[key] = executable.shortcut(dense, self._kept_on_device) if by_position else None
        self._shortcut = self._shortcuts[key]

    def _drop_shortcut(self) -> None:
        self._shortcut = None


class SharedGraph(Graph):
    """One that several ranks call together."""

    def __call__(self, /, *args: Any, keep_on_device: bool = False, **kwargs: Any) -> Any:
        call = partial(super().__call__, *args, keep_on_device=keep_on_device, **kwargs)
        return self._engine.group.together(f"calling {self._name}{self._engine.title}", call)


def engine_of(model: Model) -> Engine:
    """Not a method, since a model's attributes are its graphs."""
    return model._engine


def load(path: str | os.PathLike[str], device: str = "auto", **options: Any) -> Model:
    """Load a `.mlg` program, or as one graph, `main`, a model in ONNX, Keras or StableHLO (`.mlir`).

    The options are those of `loads`.
    """
    name, consts = os.fspath(path), options.pop("consts", None) or {}

    def source(cache: Cache, ranks: int) -> Source:
        if name.lower().endswith(IMPORTED_SUFFIXES):
            from mlgraph.api.imported import ImportedSource

            return ImportedSource(name, consts, cache, ranks)
        try:
            text = Path(name).read_bytes()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if not name.lower().endswith(STABLEHLO_SUFFIXES):
            return TextSource(name, text, consts, cache, ranks)
        if consts:
            raise InputError("a StableHLO module has no consts to set")
        from mlgraph.api.stablehlo import StablehloSource

        return StablehloSource(name, text, cache)

    return model_of(source, device, **options)


def loads(text: str, device: str = "auto", **options: Any) -> Model:
    """Load a program from its text. Its imports are relative to the working directory.

    The options are `consts`, `bounds`, `seed`, `threads`, `strict_placement`, `disable`, `tape_bytes`,
    `precision`, `check_nan`, `passes` and `comm`.
    """
    consts = options.pop("consts", None) or {}
    return model_of(
        lambda cache, ranks: TextSource("<string>", text, consts, cache, ranks), device, **options
    )


def model_of(
    make_source: Callable[[Cache, int], Source], device: str = "auto", *, comm: Any = None, **options: Any
) -> Model:
    """`make_source` is given the cache and the number of ranks."""
    group = group_of(comm)

    def engine() -> Engine:
        if unknown := min(options.keys() - (known := _settings.__kwdefaults__ or {}), default=None):
            hint = did_you_mean(unknown, [*known, "consts", "comm", "device"])
            raise TypeError(f"a model has no option '{unknown}'" + f"; {hint}" * bool(hint))
        settings, cache = _settings(group, **options), Cache()
        if group.size > 1:
            from mlgraph.api.joining import shared_engine

            return shared_engine(make_source, device, settings, cache, group)
        chosen = Device(device, cache)
        return Engine(make_source(cache, 1), chosen, settings, cache)

    return Model(group.together("loading a program", engine))


def _settings(
    group: Group,
    *,
    seed: int = 0,
    threads: int | None = None,
    strict_placement: bool = False,
    disable: str | Iterable[str] = (),
    tape_bytes: int = TAPE_BYTES,
    precision: str = "exact",
    check_nan: bool = False,
    passes: Mapping[str, Any] | None = None,
    bounds: Mapping[str, int] | None = None,
) -> Settings:
    if not hasattr(seed, "__index__"):
        raise InputError(f"the seed must be an integer, not {seed!r}")
    if threads is not None and not (hasattr(threads, "__index__") and threads > 0):
        raise InputError(f"the number of threads must be a positive integer, not {threads!r}")
    if not (hasattr(tape_bytes, "__index__") and 0 <= tape_bytes < 2**63):
        raise InputError(f"tape_bytes must be a whole number of bytes, not {tape_bytes!r}")
    if not (isinstance(precision, str) and precision in PRECISIONS):
        raise InputError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}")
    disabled = tuple(sorted({disable} if isinstance(disable, str) else set(disable)))
    if disabled:
        from mlgraph.transforms.pipeline import check_disabled

        check_disabled(disabled)
    if passes is not None:
        from mlgraph.transforms.pipeline import check_added

        passes = check_added(passes)
    verify = os.environ.get("MLGRAPH_VERIFY", "")
    return Settings(
        int(seed),
        int(threads or default_threads(group.cores)),
        bool(strict_placement),
        disabled,
        int(tape_bytes),
        precision,
        bool(check_nan),
        verify,
        passes,
        checked_bounds({} if bounds is None else bounds),
    )
