"""How the elements of a padded axis lie.

An axis is a list of factors, outermost first, and each run-time factor is padded to its own bound. So the
axis that `reshape(x: f32[B, T], [B * T])` makes has padding after every row, and the reshape moves nothing.
A *plain* axis has all its padding at the end, so its elements are at their true positions.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from mlgraph.core.sizes import Size, bound_of, content_of, exact_quotient
from mlgraph.dialects.types import Value

Factors: TypeAlias = tuple[int, ...]
Layout: TypeAlias = tuple[Factors, ...]  # for each axis


class Padded(NamedTuple):
    value: Value
    layout: Layout


def normal(factors: Iterable[int]) -> Factors:
    """With every static part split from its size and joined to its neighbours, and no factor of 1."""
    kept: list[int] = []
    for factor in factors:
        if isinstance(factor, Size):
            content = content_of(factor)
            kept.append(factor if content == 1 else factor // content)
            factor = content
        if kept and not isinstance(kept[-1], Size):
            kept[-1] *= factor
        elif factor != 1:
            kept.append(factor)
    return tuple(kept)


def plain(size: int) -> Factors:
    return normal([size])


def plain_layout(shape: Sequence[int]) -> Layout:
    return tuple(map(plain, shape))


def room_for(factors: Factors) -> int:
    return prod(map(bound_of, factors))


def padded_shape(layout: Layout) -> tuple[int, ...]:
    return tuple(map(room_for, layout))


def joined(layout: Layout) -> Factors:
    return normal(factor for axis in layout for factor in axis)


def static_tail(factors: Factors) -> int:
    return factors[-1] if factors and not isinstance(factors[-1], Size) else 1


def regrouped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The layout in which a reshape moves no element, if there is one."""
    waiting, axes = list(reversed(joined(layout))), []
    for size in shape:
        taken = []
        while size != 1:
            if not waiting or size == 0:
                return None
            factor = waiting.pop()
            if not isinstance(factor, Size) and (part := gcd(factor, content_of(size))) not in (1, factor):
                waiting.append(factor // part)
                factor = part
            if (rest := exact_quotient(size, factor)) is None:
                return None
            taken.append(factor)
            size = rest
        axes.append(normal(taken))
    return None if waiting else tuple(axes)
