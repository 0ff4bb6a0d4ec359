"""What stands behind a model: a planner and a runner, and the lock under which calls take turns at them."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mlgraph.api.bounds import with_bounds
from mlgraph.api.devices import Device
from mlgraph.api.notices import Notices
from mlgraph.api.planner import Planner, Settings
from mlgraph.api.runner import Runner
from mlgraph.api.source import Source
from mlgraph.core.errors import Error
from mlgraph.core.recursion import deep_stack
from mlgraph.core.signature import RANDOM_OFFSET, RANDOM_SEED, RANK
from mlgraph.exec.storage.cache import Cache
from mlgraph.exec.storage.store import Store

_SEED_SPACING = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, so no rank draws as a small seed would


class Engine:
    def __init__(self, source: Source, device: Device, settings: Settings, cache: Cache) -> None:
        settings = settings._replace(disabled=tuple(sorted({*settings.disabled, *source.disabled})))
        bounds = tuple((source.size_named(name), bound) for name, bound in settings.bounds)
        source.outline = with_bounds(source.outline, bounds)
        self.source, self.device, self.settings = source, device, settings
        self.lock = threading.RLock()  # calls share the state and an arena
        self.group = device.group
        self.title = ""  # what ranks call the model, if they share more than one
        notices = Notices(is_quiet=self.group.rank > 0)
        for warning in source.outline.warnings:
            notices.warn(warning)
        self.store = _store_for(source, settings.seed, self.group.rank)
        self.planner = Planner(source, device, settings, notices)
        self.runner = Runner(self.planner, device, settings, notices, cache, self.store, source.outline)
        _ENGINES.add(self)

    @contextmanager
    def serving(self) -> Iterator[None]:
        with self.lock, deep_stack:
            try:
                self.device.workspace.show_committed_state()
                yield
            except Error as error:
                error.quoting(self.source.texts)
                raise


def _store_for(source: Source, seed: int, rank: int) -> Store:
    """Data files are read late, so their versions are noted now."""
    store = Store(source.outline.states, source.versions)
    for name, number in ((RANDOM_SEED, seed), (RANK, rank), (RANDOM_OFFSET, rank * _SEED_SPACING)):
        if name in store.states:
            store.states[name].assign(np.array(number % 2**64, np.uint64).view(np.int64))
    starting_files = {each.file.path for each in source.outline.states if each.file}
    for path in source.outline.data_files | starting_files:
        source.versions.watch(path)
    return store


def _unlock_engines() -> None:
    """In a forked child, the thread that held a lock is gone."""
    for engine in _ENGINES:
        engine.lock = threading.RLock()


# One hook serves them all, since a hook can never be taken back.
_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_engines)
