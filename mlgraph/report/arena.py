"""The arena as SVG: each temporary is a rectangle, as wide as its life and as tall as its bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from html import escape
from typing import NamedTuple

from mlgraph.core.messages import readable_bytes
from mlgraph.core.plan import Call, Origin, Plan, walk

_WIDTH, _HEIGHT, _LEFT, _BELOW = 560, 170, 62, 22


class _Span(NamedTuple):
    first: int
    last: int
    offset: int
    size: int
    origins: tuple[Origin, ...]
    callee: str = ""  # whose frame this is


def charts_of(plan: Plan, keys: Callable[[Iterable[Origin]], str]) -> Iterator[str]:
    """One for each device and each function that has memory there. A callee's frame lies in its caller's."""
    for device in sorted(plan.arena_bytes, key=lambda each: -plan.arena_bytes[each]):
        frames: list[int] = []
        charts = []
        for function in plan.functions:
            steps = list(walk(function.steps))
            spans = [
                _Span(each.first, each.last, each.buffer.at, each.buffer.size, each.origins)
                for each in function.temporaries
                if each.buffer.device == device and each.buffer.size > 0
            ]
            spans += [
                _Span(at, at, step.frame[device], size, step.origins, plan.functions[step.function].name)
                for at, step in enumerate(steps)
                if isinstance(step, Call) and (size := frames[step.function])
            ]
            frames.append(max((each.offset + each.size for each in spans), default=0))
            if spans:
                length = max(len(steps), *(each.last + 1 for each in spans))
                scale = _WIDTH / length, _HEIGHT / frames[-1]
                body = "".join(_rectangle(each, device, keys(each.origins), *scale) for each in spans)
                charts.append(_chart(f"{function.name}, on the {device.upper()}", body, frames[-1], length))
        yield from reversed(charts)


def _rectangle(span: _Span, device: str, lines: str, across: float, up: float) -> str:
    tip = f"{readable_bytes(span.size)} at offset {span.offset:,}" + (
        f", for {span.callee}" if span.callee else ""
    )
    tip += f", line {span.origins[0].place.line}" if span.origins else ""
    return (
        f'<rect class="span {"frame" if span.callee else device}" data-lines="{lines}" '
        f'x="{span.first * across:.1f}" width="{max((span.last - span.first + 1) * across, 1):.1f}" '
        f'y="{_HEIGHT - (span.offset + span.size) * up:.1f}" height="{max(span.size * up, 1):.1f}">'
        f"<title>{escape(tip)}</title></rect>"
    )


def _chart(title: str, rectangles: str, size: int, steps: int) -> str:
    ticks = "".join(
        f'<text x="-6" y="{_HEIGHT * (1 - share) + 4:.0f}" text-anchor="end">'
        f"{readable_bytes(size * share)}</text>"
        for share in (0, 0.5, 1)
    )
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg role="img" aria-label="Offset against time" '
        f'viewBox="{-_LEFT} -8 {_WIDTH + _LEFT + 4} {_HEIGHT + _BELOW + 8}">'
        f'{rectangles}<path class="axis" d="M0 0V{_HEIGHT}H{_WIDTH}"/>{ticks}'
        f'<text y="{_HEIGHT + 16}">first step</text>'
        f'<text x="{_WIDTH}" y="{_HEIGHT + 16}" text-anchor="end">step {steps:,}</text></svg></figure>'
    )
