"""Launches that share no memory overlap, and all others keep their order."""

import random

import pytest

from mlgraph.exec.gpu.overlap import STREAMS, Access, assign_streams


def conflict(first, second):
    return any(a.start < b.end and b.start < a.end and (a.writes or b.writes) for a in first for b in second)


@pytest.mark.parametrize("seed", range(20))
def test_launches_that_conflict_keep_their_order(seed):
    rng = random.Random(seed)

    def access(writes):
        start = rng.randrange(20 + 20 * seed)
        return Access(start, start + rng.randrange(1, 12), writes)

    launches = [[access(False), access(False), access(True)] for _ in range(80)]
    before, lasts = [], {}
    for number, node in enumerate(assign_streams(launches)):
        direct = {*node.waits_for, *lasts.get(node.stream, ())}
        before.append(direct.union(*(before[each] for each in direct)))
        lasts[node.stream] = [number]
        assert {n for n in range(number) if conflict(launches[n], launches[number])} <= before[number]


def test_a_chain_stays_on_one_stream_and_its_readers_spread_out():
    chain = [[Access(n, n + 1, False), Access(n + 1, n + 2, True)] for n in range(5)]
    readers = [[Access(5, 6, False), Access(10 + n, 11 + n, True)] for n in range(STREAMS)]
    nodes = assign_streams(chain + readers)
    assert set(nodes[:6]) == {(0, ())}
    assert sorted(nodes[6:]) == [(stream, (4,)) for stream in range(1, STREAMS)]


def test_collectives_keep_their_order_and_hold_up_only_what_needs_them():
    apart = [[Access(n, n + 1, True)] for n in range(3 * STREAMS)]
    *nodes, reader = assign_streams([*apart, [Access(5, 6, False)]], collectives={1, 5})
    assert [n for n, each in enumerate(nodes) if each.stream == nodes[1].stream] == [1, 5]
    assert not any(each.waits_for for each in nodes)
    assert reader.waits_for == (5,) and reader.stream != nodes[5].stream
