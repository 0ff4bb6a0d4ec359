"""Makes executables over one store, and gives each state its starting value when that is first needed.

The two go together: a starting value is a program, and an executable needs the states that it reads.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod

from mlgraph.api import proof
from mlgraph.api.devices import Device
from mlgraph.api.notices import Notices
from mlgraph.api.planner import Planner, Settings
from mlgraph.api.source import Request
from mlgraph.core.elements import item_size
from mlgraph.core.signature import Outline, StateDeclaration
from mlgraph.core.target import TENSOR_CORES
from mlgraph.exec.executable import Executable, nested
from mlgraph.exec.host import memory_bytes
from mlgraph.exec.memory import too_large
from mlgraph.exec.ranks.group import ALONE
from mlgraph.exec.storage.cache import Cache, key_of
from mlgraph.exec.storage.store import Store
from mlgraph.report.terminal import counted

_MOST_QUIET_VERSIONS = 5  # of one graph; the next brings a warning
_MOST_WASTED_BYTES = 16 << 20  # of starting values that are computed for states that have a value


class Runner:
    def __init__(
        self,
        planner: Planner,
        device: Device,
        settings: Settings,
        notices: Notices,
        cache: Cache,
        store: Store,
        outline: Outline,
    ) -> None:
        self._outline = outline
        self._planner, self._device, self._settings = planner, device, settings
        self._notices, self._cache, self.store = notices, cache, store
        self._executables: dict[Request, tuple[Executable, Sequence[StateDeclaration]]] = {}
        self._slot_makers: dict[str, Request] = {}
        self._on_reset: list[weakref.WeakMethod[Callable[[], None]]] = []

    def executable(self, request: Request) -> Executable:
        """Ready to run: compiled, with every state that it reads given a value."""
        if request not in self._executables:
            with self._planner.waiting_for(request), self._turn_to_build(request):
                self._executables[request] = self._build(request)
            self._warn_of_many_versions(request)
        executable, states = self._executables[request]
        self.initialise(each.name for each in states)
        return executable

    def initialise(self, names: Iterable[str]) -> None:
        """Compute the starting values that these states lack. One that was assigned first costs nothing."""
        states = self.store.states
        for name in names:
            if states[name].needs_computing:
                request = self._request_for(name)
                executable = self.executable(request)
                results = list(nested(executable.structure, executable.run({})))
                while results:  # each is freed once it is copied, or else the state would be held twice
                    computed, value = results.pop()
                    if states[computed].needs_computing:
                        states[computed].assign(value)
                del self._executables[request]  # it runs once, so its arena need not stay

    def reset(self, name: str) -> None:
        """Send a state back to its starting value, or drop a held slot."""
        if self.store.held.pop(name, None) is None:
            self.store.states[name].current.clear()
            for reference in self._on_reset:
                if callback := reference():
                    callback()

    def on_reset(self, method: Callable[[], None]) -> None:
        """Held weakly: with no cycle, a model's memory is freed as soon as the model is dropped."""
        self._on_reset.append(weakref.WeakMethod(method))

    def rehearsal(self) -> Runner:
        """One with the same plans and a copy of the state: what runs on it changes nothing here."""
        settings = self._settings._replace(check_nan=False)
        store = self.store.copy()
        other = Runner(
            self._planner, self._device, settings, self._notices, self._cache, store, self._outline
        )
        other._slot_makers = dict(self._slot_makers)
        return other

    def _request_for(self, name: str) -> Request:
        """One program gives all the starting values, but not those of large weights that were loaded."""
        request = self._slot_makers.get(name, Request(None))
        valued = [
            stored.declaration
            for each, stored in self.store.states.items()
            if stored.current and stored.is_computed and self._slot_makers.get(each, Request(None)) == request
        ]
        if sum(prod(each.shape) * item_size(each.dtype) for each in valued) <= _MOST_WASTED_BYTES:
            return request
        return request._replace(without=tuple(each.name for each in valued))

    def _turn_to_build(self, request: Request) -> AbstractContextManager[None]:
        """Ranks that share a cache compile a request once between them."""
        if self._device.group.size == 1 or self._is_interpreted:
            return nullcontext()
        return self._cache.one_process_first(key_of(self._planner.source_name, request))

    @property
    def _is_interpreted(self) -> bool:
        return self._device.kind == "reference" or self._settings.check_nan

    def _build(self, request: Request) -> tuple[Executable, Sequence[StateDeclaration]]:
        # One rank may come to need a starting value while the others do not.
        group = ALONE if request.graph is None or request.initialises else self._device.group
        if self._is_interpreted:
            from mlgraph.exec.reference.interpreter import ReferenceExecutable
            from mlgraph.exec.reference.nans import NanFinder

            wanted = request._replace(for_nan_search=self._settings.check_nan)
            module, kernel_sources, _ = self._planner.interpretable(wanted)
            kind = NanFinder if self._settings.check_nan else ReferenceExecutable
            interpreter = kind(module, kernel_sources, self.store, self._cache, group)
            self._declare(interpreter.states, request)
            return interpreter, interpreter.states
        plan = self._planner.plan(request)
        if not proof.can_run(plan, self._device):
            self._planner.disable(TENSOR_CORES)
            plan = self._planner.plan(request)
        self._declare(plan.states, request)
        self._planner.activity.enter(f"building {counted(len(plan.kernels), 'kernel')}")
        return self._device.executable(plan, self.store, self._settings.threads, group), plan.states

    def _declare(self, states: Sequence[StateDeclaration], request: Request) -> None:
        self.declare(states, request)
        self.initialise(each.name for each in states)

    def declare(self, states: Sequence[StateDeclaration], request: Request) -> None:
        """Add the slots and constants that a call brings. Their values wait until they are needed."""
        sizes = [(prod(each.shape) * item_size(each.dtype), each.describe()) for each in states]
        if (needed := sum(size for size, _ in sizes)) > memory_bytes():
            raise too_large(sizes, needed, memory_bytes())
        for each in states:
            if each.name not in self.store.states:
                self._slot_makers[each.name] = request._replace(initialises=True)
        self.store.declare(states)

    def _warn_of_many_versions(self, request: Request) -> None:
        if request.graph is None or request.initialises:
            return
        calls = (each for each in self._executables if each.graph == request.graph and not each.initialises)
        if len(versions := [each.signature for each in calls]) == _MOST_QUIET_VERSIONS + 1:
            from mlgraph.api.recompiling import advice

            parameters = self._outline.graphs[request.graph]
            self._notices.warn(advice(request.graph, parameters, versions, self._settings.bounds))
