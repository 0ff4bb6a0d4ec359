"""Compiles requests, and remembers their plans. It runs nothing, and knows no state's value.

The compiler is imported only where the cache has no answer, so that a warm start does without it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from mlgraph.api.arguments import Arguments
from mlgraph.api.bounds import Bounds
from mlgraph.api.devices import Device
from mlgraph.api.notices import Notices
from mlgraph.api.source import Request, Source, compiling
from mlgraph.core.errors import CompileError, InputError
from mlgraph.core.plan import Plan
from mlgraph.core.signature import CountNeededError
from mlgraph.core.target import Target
from mlgraph.report.waiting import Activity

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from mlgraph.api.compiler import Interpretable
    from mlgraph.dialects.module import Options
    from mlgraph.transforms.export import Export
    from mlgraph.transforms.pipeline import Added

T = TypeVar("T")


class Settings(NamedTuple):
    seed: int
    threads: int
    strict_placement: bool
    disabled: tuple[str, ...]
    tape_bytes: int
    precision: str
    check_nan: bool
    verify: str  # how often to verify the IR
    passes: Added | None = None  # of third parties
    bounds: Bounds = ()

    @property
    def for_compiler(self) -> tuple[bool, tuple[str, ...], int, str]:
        return self.strict_placement, self.disabled, self.tape_bytes, self.precision


class Planner:
    def __init__(self, source: Source, device: Device, settings: Settings, notices: Notices) -> None:
        self._source, self._device, self._settings, self._notices = source, device, settings, notices
        self.activity = Activity(is_quiet=device.group.rank > 0)
        self._plans: dict[tuple[Request, Target], Plan] = {}
        self._counted: set[Request] = set()  # calls that need their sparse arguments' counts

    @property
    def source_name(self) -> str:
        return self._source.name

    def for_call(self, graph: str, arguments: Arguments, make: Callable[[Request], T]) -> T:
        """Apply `make` to the most general request that serves these arguments."""
        request = Request(graph, arguments.signature)
        if request not in self._counted:
            try:
                return make(request)
            except CountNeededError:
                self._counted.add(request)
        bounded = Request(graph, arguments.with_bounded_counts())
        if bounded not in self._counted:
            try:
                return make(bounded)
            except (CountNeededError, CompileError):  # it needs the very number
                self._counted.add(bounded)
        with suppress(CountNeededError):
            return make(Request(graph, arguments.counted_signature))
        message = f"{graph} reads the stored values of a sparse argument, so a type alone is not enough"
        raise InputError(message, hint="give the matrix itself")

    def plan(self, request: Request, target: Target | None = None) -> Plan:
        """For the device in use, unless another target is given."""
        target, settings = target or self._device.describe(), self._settings
        if (request, target) not in self._plans:
            key = request, target, *settings.for_compiler
            with self.waiting_for(request):
                if settings.passes:  # the cache cannot tell whether their code has changed
                    with compiling():
                        plan = self._compile(request, target)
                else:
                    plan = self._source.remembered(key, lambda: self._compile(request, target))
            self._plans[request, target] = plan
            self._notices.pass_on(plan.remarks)
        return self._plans[request, target]

    def disable(self, name: str) -> None:
        """Leave a rewrite out of every plan from now on."""
        self._settings = self._settings._replace(disabled=tuple(sorted({*self._settings.disabled, name})))
        self._plans.clear()

    def without(self, *names: str) -> Planner:
        """Another, whose plans also leave out these rewrites."""
        other = Planner(self._source, self._device, self._settings, self._notices)
        for name in names:
            other.disable(name)
        return other

    def interpretable(self, request: Request) -> Interpretable:
        """What the reference device runs."""
        from mlgraph.api.compiler import to_interpretable

        with self.waiting_for(request), compiling():
            program = to_interpretable(self._module(request), self._options())
        self._notices.pass_on(program.remarks)
        return program

    def text(self, request: Request, stage: str) -> str:
        """The IR of one stage."""
        from mlgraph.api.compiler import to_text

        with self.waiting_for(request), compiling():
            return to_text(self._module(request), self._options(), stage, self._settings.passes)

    def export(self, request: Request) -> Export:
        """What StableHLO is written from."""
        from mlgraph.transforms.export import Export

        with self.waiting_for(request), compiling():
            return Export(self._module(request), self._options(), self._settings.passes)

    def check(self, request: Request) -> None:
        """Raise whatever error compiling would, at a small part of the cost."""
        from mlgraph.api.compiler import check

        with self.waiting_for(request), compiling():
            self._notices.pass_on(check(self._module(request), self._options()))

    def waiting_for(self, request: Request) -> AbstractContextManager[None]:
        return self.activity.compiling(request.graph or "the starting values")

    def _compile(self, request: Request, target: Target) -> Plan:
        from mlgraph.api.compiler import to_plan

        self.activity.enter("reading the program")
        start = time.perf_counter()
        module, settings = self._module(request), self._settings
        frontend = "frontend", time.perf_counter() - start
        plan = to_plan(module, self._options(target), settings.verify, settings.passes, self.activity.enter)
        return plan._replace(pass_seconds=(frontend, *plan.pass_seconds))

    def _module(self, request: Request) -> ModuleOp:
        from mlgraph.transforms.pipeline import run_added

        module = self._source.module(request)
        run_added(module, self._settings.passes)
        return module

    def _options(self, target: Target | None = None) -> Options:
        from mlgraph.dialects.module import Options

        return Options(target or self._device.describe(), *self._settings.for_compiler)
