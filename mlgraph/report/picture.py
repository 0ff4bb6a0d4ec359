"""The kernel graph as SVG: steps in rows by dependence, and loops, branches and calls as boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from mlgraph.core.collectives import WAIT, collective_of, describe_collective
from mlgraph.core.messages import readable_bytes
from mlgraph.core.plan import (
    Branch,
    Buffer,
    Call,
    Copy,
    Launch,
    Origin,
    Plan,
    Repeat,
    Save,
    Step,
    While,
    walk,
)

_NODE_HEIGHT, _GAP, _ROW_GAP, _PADDING, _TITLE = 24, 8, 22, 10, 22
_LETTER = 6.7  # the width of one, in the page's monospaced font
_WIDEST_ROW = 600
_LONGEST_PATTERN = 12  # steps in a pattern that is drawn once where it repeats

Memory = frozenset[tuple[str, int, str]]


class _Shape(NamedTuple):
    svg: str
    width: float
    height: float
    reads: Memory = frozenset()
    writes: Memory = frozenset()


def picture_of(plan: Plan, keys: Callable[[Iterable[Origin]], str]) -> str:
    """`keys` gives the names that the page has for some source lines."""
    whole = _Painter(plan, keys).block(plan.functions[-1].steps)
    width, height = whole.width + 4, whole.height + 4
    return (
        f'<svg role="img" aria-label="The kernel graph" viewBox="-2 -2 {width:.0f} {height:.0f}" '
        f'width="{width:.0f}">{whole.svg}</svg>'
    )


class _Painter:
    def __init__(self, plan: Plan, keys: Callable[[Iterable[Origin]], str]) -> None:
        self._plan, self._keys = plan, keys
        self._bodies: dict[int, _Shape] = {}  # of the functions that have been drawn
        # Temporaries share addresses, so the step that starts one's life does not read what was there.
        self._born: dict[int, list[Buffer]] = defaultdict(list)
        for function in plan.functions:
            steps = dict(enumerate(walk(function.steps)))
            for each in function.temporaries:
                self._born[id(steps.get(each.first))].append(each.buffer)

    def block(self, steps: Sequence[Step]) -> _Shape:
        shapes = []
        for repeats, times in _folded(steps):
            if times == 1:
                shapes.append(self._step(repeats[0]))
            else:
                body = self._arranged([self._step(each) for each in repeats[: len(repeats) // times]])
                reads, writes = zip(*(self._step(each)[3:] for each in repeats))
                box = self._box("loop", f"written out {times:,} times", body, ())
                shapes.append(
                    box._replace(reads=frozenset().union(*reads), writes=frozenset().union(*writes))
                )
        return self._arranged(shapes)

    def _step(self, step: Step) -> _Shape:
        shape = self._drawn(step)
        return shape._replace(reads=shape.reads - _memory(self._born[id(step)]))

    def _drawn(self, step: Step) -> _Shape:
        if isinstance(step, Launch):
            kernel = self._plan.kernels[step.kernel]
            if not (call := collective_of(kernel)):
                choosable = f'data-kernel="{step.kernel}" tabindex="0"'
                node = self._node(kernel.device, kernel.name, step.origins, choosable)
            elif call.function == WAIT:
                node = self._node("transfer", "wait for the ranks", step.origins)
            else:
                label = f"{call.function} {readable_bytes(kernel.traffic)}"
                node = self._node("transfer", label, step.origins, tip=describe_collective(call, step))
            return node._replace(
                reads=_memory(step.buffers), writes=_memory(step.buffers[n] for n in kernel.written)
            )
        if isinstance(step, Copy):
            moves = step.source.device != step.target.device
            label = f"to {step.target.device}" if moves else "copy"
            size = f" {readable_bytes(step.source.size)}" if step.source.size >= 0 else ""
            node = self._node("transfer" if moves else "copy", label + size, step.origins, tip=step.why)
            return node._replace(reads=_memory([step.source]), writes=_memory([step.target]))
        if isinstance(step, Call):
            return self._call(step)
        if isinstance(step, Save) and step.body:
            return self._box("call", "save rows", self.block(step.body), step.origins)
        if isinstance(step, Save):
            node = self._node("copy", f"save {readable_bytes(step.state.size)}", step.origins)
            return node._replace(reads=_memory([step.state]))
        if isinstance(step, Branch):
            sides = [
                self._box("branch", title, self.block(side), ())
                for title, side in (("then", step.then), ("else", step.otherwise))
                if side
            ]
            box = self._box("branch", "if", self._arranged(sides, linked=False), step.origins)
        else:
            title = (
                "while"
                if isinstance(step, While)
                else "loop" + f" x{step.times:,}"
                if isinstance(step.times, int)
                else "loop"
            )
            box = self._box("loop", title, self.block(step.body), step.origins)
        return box._replace(reads=box.reads | _memory([step[0]] if isinstance(step[0], Buffer) else []))

    def _call(self, call: Call) -> _Shape:
        """A function's body is drawn at its first call alone."""
        title = f"call {self._plan.functions[call.function].name}"
        if call.function in self._bodies:
            box = self._box("call", f"{title} again", _Shape("", 0, -_PADDING), call.origins)
        else:
            self._bodies[call.function] = self.block(self._plan.functions[call.function].steps)
            box = self._box("call", title, self._bodies[call.function], call.origins)
        written = [
            call.buffers[at] for space, at, _ in self._bodies[call.function].writes if space == "parameter"
        ]
        return box._replace(reads=_memory(call.buffers), writes=_memory(written))

    def _node(
        self, kind: str, label: str, origins: Sequence[Origin], extra: str = "", tip: str = ""
    ) -> _Shape:
        width = len(label) * _LETTER + 14
        backward = " backward" if bool(origins) and all(each.backward for each in origins) else ""
        return _Shape(
            f'<g class="node {kind}{backward}" data-lines="{self._keys(origins)}" {extra}>'
            f'<title>{escape(tip or label)}</title><rect width="{width:.0f}" height="{_NODE_HEIGHT}" rx="5"/>'
            f'<text x="7" y="16">{escape(label)}</text></g>',
            width,
            _NODE_HEIGHT,
        )

    @staticmethod
    def _box(kind: str, title: str, body: _Shape, origins: Sequence[Origin]) -> _Shape:
        if origins:
            title += f", {'gradient of ' * origins[0].backward}line {origins[0].place.line}"
        width, height = max(body.width, len(title) * _LETTER) + 2 * _PADDING, body.height + _TITLE + _PADDING
        svg = (
            f'<g class="box {kind}"><rect width="{width:.0f}" height="{height:.0f}" rx="8"/>'
            f'<text x="{_PADDING}" y="15">{escape(title)}</text>'
            f"{_moved(body.svg, (width - body.width) / 2, _TITLE)}</g>"
        )
        return body._replace(svg=svg, width=width, height=height)

    @staticmethod
    def _arranged(shapes: Sequence[_Shape], linked: bool = True) -> _Shape:
        needs = _dependences(shapes) if linked else [[] for _ in shapes]
        depths = _depths(needs)
        rows = list(_rows(shapes, depths))
        widths = [sum(shapes[n].width + _GAP for n in row) - _GAP for row in rows]
        width, y = max(widths, default=0), 0.0
        corners = {}
        for row, row_width in zip(rows, widths):
            x = (width - row_width) / 2
            for number in row:
                corners[number] = x, y
                x += shapes[number].width + _GAP
            y += max(shapes[n].height for n in row) + _ROW_GAP
        edges = []
        for number, sources in enumerate(needs):
            x2, y2 = corners[number][0] + shapes[number].width / 2, corners[number][1]
            for source in sorted(sources):
                x1, y1 = (
                    corners[source][0] + shapes[source].width / 2,
                    corners[source][1] + shapes[source].height,
                )
                edges.append(
                    f"M{x1:.0f} {y1:.0f}C{x1:.0f} {y1 + 16:.0f} {x2:.0f} {y2 - 16:.0f} {x2:.0f} {y2:.0f}"
                )
        svg = f'<path class="edge" d="{"".join(edges)}"/>' if edges else ""
        svg += "".join(_moved(shape.svg, *corners[number]) for number, shape in enumerate(shapes))
        reads = frozenset(item for each in shapes for item in each.reads)
        writes = frozenset(item for each in shapes for item in each.writes)
        return _Shape(svg, width, max(y - _ROW_GAP, 0), reads, writes)


def _dependences(shapes: Sequence[_Shape]) -> list[list[int]]:
    """For each shape, those whose results it reads, leaving out any that a longer path already leads from."""
    writers: dict[object, int] = {}
    needs: list[list[int]] = []
    ancestors: list[int] = []  # as bit sets
    for number, shape in enumerate(shapes):
        direct, reached = [], 0
        for source in sorted({writers[each] for each in shape.reads if each in writers}, reverse=True):
            if not reached >> source & 1:
                direct.append(source)
                reached |= ancestors[source] | 1 << source
        needs.append(direct)
        ancestors.append(reached)
        writers.update(dict.fromkeys(shape.writes, number))
    return needs


def _depths(needs: Sequence[Sequence[int]]) -> list[int]:
    """Each shape sits just above its first reader, which keeps the edges short."""
    depths: list[int] = []
    for sources in needs:
        depths.append(max((depths[each] + 1 for each in sources), default=0))
    latest: dict[int, int] = {}
    for number in reversed(range(len(needs))):
        depths[number] = latest.get(number, depths[number])
        for source in needs[number]:
            latest[source] = min(latest.get(source, len(needs)), depths[number] - 1)
    return depths


def _rows(shapes: Sequence[_Shape], depths: Sequence[int]) -> Iterator[list[int]]:
    levels = defaultdict(list)
    for number, depth in enumerate(depths):
        levels[depth].append(number)
    for depth in sorted(levels):
        row: list[int] = []
        for number in levels[depth]:
            if row and sum(shapes[n].width + _GAP for n in (*row, number)) > _WIDEST_ROW:
                yield row
                row = []
            row.append(number)
        yield row


def _folded(steps: Sequence[Step]) -> Iterator[tuple[Sequence[Step], int]]:
    """The steps in repeatses, each with how many repeats of one pattern it is. Unrolled loops make these."""
    kinds = [
        (type(step), step[0] if isinstance(step, Launch | Call) else None, step.origins) for step in steps
    ]
    at = 0
    while at < len(steps):
        period, times = 1, 1
        for length in range(1, _LONGEST_PATTERN + 1):
            pattern, count = kinds[at : at + length], 1
            while kinds[at + count * length : at + (count + 1) * length] == pattern:
                count += 1
            if (
                count > 3
                and count * length > period * times
                and not any(kind in (Repeat, While, Branch) for kind, *_ in pattern)
            ):
                period, times = length, count
        yield steps[at : at + period * times], times
        at += period * times


def _memory(buffers: Iterable[Buffer]) -> Memory:
    return frozenset(
        (each.space, each.at, each.device) for each in buffers if each.space not in ("failure", "record")
    )


def _moved(svg: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:.0f} {y:.0f})">{svg}</g>'
