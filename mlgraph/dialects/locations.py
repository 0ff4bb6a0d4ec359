"""Source locations on ops: a place, marked if it belongs to a gradient, or several fused."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    ArrayAttr,
    CallSiteLoc,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
)
from xdsl.ir import Attribute, Operation

from mlgraph.core.errors import Place
from mlgraph.core.plan import Origin

_GRADIENT = StringAttr("gradient")


def location_of(place: Place) -> LocationAttr:
    return FileLineColLoc(StringAttr(place.file), IntAttr(place.line), IntAttr(place.column))


def in_gradient(location: LocationAttr) -> LocationAttr:
    return location if isinstance(location, NameLoc) else NameLoc(_GRADIENT, location)


def origins_of(location: Attribute) -> tuple[Origin, ...]:
    if isinstance(location, FileLineColLoc):
        return (Origin(Place(location.filename.data, location.line.data, location.column.data)),)
    if isinstance(location, NameLoc):
        backward = location.desc == _GRADIENT
        return tuple(Origin(each.place, backward) for each in origins_of(location.location))
    if isinstance(location, CallSiteLoc):
        return origins_of(location.callee)
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        return tuple(origin for each in location.locations for origin in origins_of(each))
    return ()


def place_of(op: Operation) -> Place | None:
    origins = origins_of(op.location)
    return origins[0].place if origins else None


def fuse_locations(locations: Iterable[LocationAttr]) -> LocationAttr:
    """One location for each distinct line among these."""
    by_line: dict[tuple[str, int, bool], LocationAttr] = {}
    for location in {id(each): each for each in locations}.values():
        for place, backward in origins_of(location)[:1]:
            by_line.setdefault((place.file, place.line, backward), location)
    distinct = [by_line[key] for key in sorted(by_line)]
    if len(distinct) > 1:
        return FusedLoc(ArrayAttr(distinct), NoneAttr())
    return distinct[0] if distinct else UNKNOWN_LOC


def split_location(location: LocationAttr) -> list[LocationAttr]:
    """The locations that were fused into one."""
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        return [part for each in location.locations for part in split_location(cast(LocationAttr, each))]
    return [location] if origins_of(location) else []


def is_backward(op: Operation) -> bool:
    return any(each.backward for each in origins_of(op.location))
