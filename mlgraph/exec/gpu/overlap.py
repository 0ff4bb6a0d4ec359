"""Finds the launches of a batch that may run side by side, and deals them out to a few streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from mlgraph.exec.gpu.interface import GraphNode

STREAMS = 8


class Access(NamedTuple):
    start: int
    end: int
    writes: bool


def assign_streams(launches: Sequence[Sequence[Access]], collectives: Container[int] = ()) -> list[GraphNode]:
    """A launch follows one that it needs on that one's stream, or else takes the stream idle the longest.

    The collectives have one more stream to themselves. So they keep their order, and hold up no other work.
    """
    nodes: list[GraphNode] = []
    lasts = [-1] * (STREAMS + 1)
    follows: list[
        list[int]
    ] = []  # for each launch, the latest on each stream that is sure to be done by then
    for number, needed in enumerate(_predecessors(launches)):
        done, direct = [-1] * len(lasts), []
        for other in sorted(needed, reverse=True):
            if done[nodes[other].stream] < other:
                direct.append(other)
                done = list(map(max, done, follows[other]))
        choices = [STREAMS] if number in collectives else range(STREAMS)
        free = [stream for stream in choices if lasts[stream] == done[stream]]
        stream = max(free, key=lasts.__getitem__) if free else min(choices, key=lasts.__getitem__)
        if lasts[stream] >= 0:
            done = list(map(max, done, follows[lasts[stream]]))
        done[stream] = lasts[stream] = number
        follows.append(done)
        nodes.append(GraphNode(stream, tuple(other for other in direct if nodes[other].stream != stream)))
    return nodes


def _predecessors(launches: Sequence[Sequence[Access]]) -> Iterator[set[int]]:
    """For each launch, the earlier ones that write what it touches, or read what it writes."""
    edges = sorted({edge for accesses in launches for each in accesses for edge in each[:2]})
    piece_from = {edge: number for number, edge in enumerate(edges)}
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    for number, accesses in enumerate(launches):
        needed = set()
        for start, end, writes in accesses:
            for piece in range(piece_from[start], piece_from[end]):
                needed.add(writers.get(piece, number))
                if writes:
                    needed.update(readers.pop(piece, ()))
                    writers[piece] = number
                else:
                    readers[piece].append(number)
        yield needed - {number}
