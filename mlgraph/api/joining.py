"""Loads one program on several ranks."""

from __future__ import annotations

from collections.abc import Callable

from mlgraph.api.devices import Device
from mlgraph.api.engine import Engine
from mlgraph.api.planner import Settings
from mlgraph.api.source import Source
from mlgraph.core.errors import InputError
from mlgraph.exec.ranks.group import Group
from mlgraph.exec.ranks.mpi import MpiGroup
from mlgraph.exec.storage.cache import Cache, key_of


def shared_engine(
    make_source: Callable[[Cache, int], Source], device: str, settings: Settings, cache: Cache, group: Group
) -> Engine:
    assert isinstance(group, MpiGroup)
    with cache.one_process_first("loading"):
        chosen = Device(device, cache, group)
        source = make_source(cache, group.size)
        if chosen.kind == "cpu":
            chosen.finish_warming_up()
    engine = Engine(source, chosen, settings, cache)
    facts = {
        "programs": key_of(sorted(source.texts.values()), list(source.outline.graphs))[:8],
        "seeds": settings.seed,
        "devices": chosen.kind,
        "values of check_nan": settings.check_nan,
    }
    everyones, counts = zip(*group.share((facts, group.models), "the comparison of the programs"))
    for name, first in everyones[0].items():
        for rank, own in enumerate(everyones):
            if own[name] != first:
                raise InputError(
                    f"the ranks have different {name}: {first} on rank 0, and {own[name]} on rank {rank}",
                    hint="draws inside a call differ by rank already" if name == "seeds" else None,
                )
    group.models = max(counts) + 1  # Ctrl-C may have kept a rank from counting the last
    engine.title = f" of model {group.models}" * (group.models > 1)
    return engine
