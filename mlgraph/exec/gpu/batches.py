"""Prepares a batch's launches once for each set of addresses. Used a second time, they become a graph."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial
from typing import Any

from mlgraph.core.plan import Copy, Plan
from mlgraph.exec.gpu.buffers import Buffers
from mlgraph.exec.gpu.interface import Action, Gpu, Span
from mlgraph.exec.gpu.libraries import FUNCTIONS
from mlgraph.exec.gpu.overlap import Access, assign_streams
from mlgraph.exec.gpu.schedule import Batch, Work

MOST_VERSIONS = 8  # of one batch, each for other addresses of arguments, results and the arena


class Version:
    def __init__(self, actions: Sequence[Action]) -> None:
        self.actions, self.uses = actions, 0
        self.replay: Action | None = actions[0] if len(actions) == 1 else None
        # With collectives: which of the ranks' captures made `replay`, and the use that may try another.
        self.capture, self.next_try = 0, 2


class Batches:
    def __init__(self, plan: Plan, gpu: Gpu, buffers: Buffers) -> None:
        self._plan, self._gpu, self._buffers = plan, gpu, buffers
        kernels = [each for each in plan.kernels if each.device == "gpu" and not each.library_call]
        self._module: Any = gpu.load(plan.cuda, kernels) if kernels else None
        self._versions: dict[Batch, dict[object, Version]] = {}

    def replay(self, batch: Batch) -> Action | None:
        """One action that queues the whole batch, if there is one yet for the present addresses."""
        version = self._versions.get(batch, {}).get(self._key(batch))
        return version.replay if version else None

    def version(self, batch: Batch) -> Version:
        """For one more use of a batch that holds no collective."""
        version = self.prepared(batch)
        version.uses += 1
        # A broken capture is tried again ever more rarely, since each try may fail another thread's wait.
        if (
            version.replay is None
            and version.uses > 1
            and version.uses.bit_count() == 1
            and self.can_capture(batch)
        ):
            version.replay = self.capture(batch, version)
        return version

    def prepared(self, batch: Batch) -> Version:
        """For the present addresses."""
        versions, key = self._versions.setdefault(batch, {}), self._key(batch)
        version = versions.pop(key, None)
        if version is None:
            distinct = {id(work): work for work in batch.works}
            actions = {identity: self._prepare(work) for identity, work in distinct.items()}
            version = Version([actions[id(work)] for work in batch.works])
            if len(versions) == MOST_VERSIONS:
                del versions[next(iter(versions))]
        versions[key] = version  # the most recently used comes last
        return version

    def capture(self, batch: Batch, version: Version, collectives: Container[int] = ()) -> Action | None:
        nodes = assign_streams([self._accesses(work) for work in batch.works], collectives)
        return self._gpu.capture(version.actions, nodes)

    def can_capture(self, batch: Batch) -> bool:
        launches = (work.step for work in batch.works if not isinstance(work.step, Copy))
        calls = filter(None, (self._plan.kernels[each.kernel].library_call for each in launches))
        return all(FUNCTIONS[call.library, call.function].is_capturable for call in calls)

    def _key(self, batch: Batch) -> object:
        addresses, sizes, arena = self._buffers.addresses, self._buffers.sizes, self._buffers.frames["gpu"]
        return arena, *[addresses[n] for n in batch.parameters], *[sizes[n] for n in batch.varying_parameters]

    def _spans(self, work: Work) -> list[Span]:
        return [self._buffers.span(each) for each in work.buffers]

    def _prepare(self, work: Work) -> Action:
        spans = self._spans(work)
        if isinstance(work.step, Copy):
            return partial(self._gpu.copy, spans[1].address, spans[0].address, spans[0].size)
        return self._gpu.prepare(self._module, self._plan.kernels[work.step.kernel], spans)

    def _accesses(self, work: Work) -> list[Access]:
        kernel = None if isinstance(work.step, Copy) else self._plan.kernels[work.step.kernel]
        written = kernel.written if kernel else (1,)
        return [Access(x.address, x.address + x.size, n in written) for n, x in enumerate(self._spans(work))]
