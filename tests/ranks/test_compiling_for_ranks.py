"""What the compiler makes of collectives, or refuses. No other rank is needed for that."""

import re
import sys
from itertools import pairwise

import numpy as np
import pytest

import mlgraph
from mlgraph.api.model import model_of
from mlgraph.api.source import TextSource
from mlgraph.dialects import parse_module, print_module
from mlgraph.transforms import STAGES
from mlgraph.transforms.base import Compilation
from mlgraph.transforms.pipeline import advance
from mlgraph.transforms.tensor import inline


def compiled_for(ranks, text, device="cpu", **options):
    return model_of(lambda cache, _: TextSource("ranks.mlg", text, {}, cache, ranks), device, **options).main


def buckets(text, *arguments, **options):
    found = compiled_for(4, text, **options).explain(*arguments).to_dict()["collectives"]
    return [(each["kind"], each["tensors"], each["bytes"]) for each in found]


def launches(text, *arguments, **options):
    """The kernels' names without their numbers, in order."""
    lines = compiled_for(4, text, **options).emit("buffered", *arguments).splitlines()
    return [
        each.split('kernel = "')[1].split('"')[0].rpartition("_")[0] for each in lines if ".launch(" in each
    ]


def network(width, exchange):
    return f"""state ws = [zeros([{width}, {width}]) for _ in range(4)]
    graph layers(ws, x) {{ unroll for w in ws {{ x = tanh(x @ w) }}; return x }}
    graph averaged(x) {{ return all_mean(x) }}
    graph main(x: f32[64, {width}]) {{
        gs = grad(sum(layers(ws, x)), ws)
        sgd(ws, {exchange}, lr=0.1)
    }}"""


SPELLINGS = [
    "all_mean(gs)",
    "all_mean(gs[::-1])[::-1]",
    "[all_mean(g) for g in gs]",
    "[averaged(g) for g in gs[::-1]][::-1]",
]


@pytest.mark.parametrize("exchange", SPELLINGS)
def test_small_gradients_share_a_bucket(exchange):
    assert buckets(network(8, exchange)) == [("all_sum", 4, 4 * 8 * 8 * 4)]


@pytest.mark.parametrize("exchange", SPELLINGS)
def test_a_large_gradient_leaves_uncopied_as_soon_as_it_is_made_and_is_awaited_last(exchange):
    names = launches(network(512, exchange))
    starts = [number for number, name in enumerate(names) if name == "all_sum"]
    products = [number for number, name in enumerate(names) if name == "product"]
    assert len(starts) == 4
    assert all(start - 1 in products for start in starts)
    assert all(any(first < each < second for each in products) for first, second in pairwise(starts))
    assert names.index("wait") > max(starts)


def test_a_small_collective_is_not_charged_with_the_wait_for_a_large_one_before_it():
    text = """graph main(x: f32[1000000], n: i64) {
        total = all_sum(x)
        if all_max(n) > 0 { total = sin(total) }
        return total
    }"""
    lines = compiled_for(2, text).emit("buffered").splitlines()
    starts, waits = (
        [each.partition(".launch(")[2].partition(")")[0] for each in lines if f'kernel = "{name}' in each]
        for name in ("all_", "wait")
    )
    assert len(starts) == 2
    assert waits == starts


def test_kinds_types_and_dependent_collectives_get_buckets_of_their_own():
    text = """graph main(x: f32[2], n: i64) {
        a, b, c, d = all_sum(x), all_max(x), all_sum(n), all_sum(cast(x, bf16))
        return all_sum(a), b, c, d
    }"""
    expected = [("all_max", 1, 8), ("all_sum", 1, 8), ("all_sum", 1, 8), ("all_sum", 2, 16)]
    assert sorted(buckets(text)) == expected


def test_ranks_whose_callees_simplify_differently_make_the_same_buckets(monkeypatch):
    """With two rows the index is proved, which would bring the callee within the budget."""
    text = """graph f(x, n) { return all_sum(exp(x[n % 2])) }
    graph main(x: f32[B], n: i64) { return f(x, n), f(x + 1, n) }"""
    monkeypatch.setattr(inline, "GROWTH_BUDGET", 3)
    small, large = (buckets(text, np.ones(size, np.float32), 0) for size in (1, 2))
    assert small == large


def test_packing_and_overlap_can_be_disabled():
    assert len(buckets(network(8, "all_mean(gs)"), disable=["share-buckets"])) == 4
    names = launches(network(512, "all_mean(gs)"), disable=["overlap-collectives"])
    assert names[names.index("all_sum") :][:8] == ["all_sum", "wait"] * 4


def test_a_lone_program_pays_nothing_for_its_collectives():
    with_them, without = (
        compiled_for(1, network(8, each)).explain().to_dict() for each in ("all_mean(gs)", "gs")
    )
    for key in ("launches", "arena_bytes", "copies", "collectives"):
        assert with_them[key] == without[key]


def lines_run(count):
    """By the passes that order, pack and wait for so many large gradients."""
    text = f"""state ws = [zeros([300000]) for _ in range({count})]
    graph main(x: f32[300000]) {{
        unroll for w in ws {{ x = x * sum(x * w) }}
        return [all_sum(g) for g in grad(sum(x), ws)]
    }}"""
    graph, lines = compiled_for(2, text), 0

    def trace(frame, event, _):
        nonlocal lines
        lines += 1
        is_watched = any(each in frame.f_code.co_filename for each in ("collectives", "buckets", "bufferize"))
        return trace if is_watched else None

    module = parse_module(graph.emit("tensor"))
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        advance(module, "buffered", Compilation())
    finally:
        sys.settrace(earlier)
    return lines


def test_the_work_of_compiling_is_linear_in_the_tensors():
    assert lines_run(24) < 4.2 * lines_run(6)


def placeless(text):
    return re.sub(r" loc\(.*", "", text)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_every_stage_prints_parses_and_resumes(target):
    text = """graph main(x: f32[3], n: i64) {
        y = all_gather(x)[1]
        if n > 0 { y = all_max(y) }
        return all_mean([grad(sum(y), x), n])
    }"""
    graph = compiled_for(2, text, target)
    last = placeless(graph.emit(STAGES[-1]))
    for stage in STAGES:
        module = parse_module(graph.emit(stage))
        advance(module, STAGES[-1], Compilation(), verify=True)
        assert placeless(print_module(module)) == last, stage


SHARED = "a starting value is the same on every rank"
NO_SIZE = r"ranks\(\) is a run-time value"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state w = ones([2]) * rank()\ngraph main(x) {}", SHARED),
        ("graph f(x) { return all_sum(x) }\nconst c = f(ones([2]))\ngraph main(x) {}", SHARED),
        ("state w = 1.0\ngraph f(p) { state p.m = all_max(ones([])) }\ngraph main(x) { f(w) }", SHARED),
        ('graph main(x) { return all_sum([x, "text"]) }', "all_sum takes tensors and lists of them"),
        ("graph main(x) { return all_gather(sparse([[0, 0]], x[:1], [2, 2])) }", "not sparse f32"),
        ("graph main(x) { return all_max(x * 1j) }", "complex numbers have no largest"),
        ("graph main(x) { return all_sum(zeros([2 ** 31])) }", "over the limit of 2,147,483,647"),
        ("graph main(x) { return zeros([ranks()]) }", NO_SIZE),
        ("graph main(x) { return split(x, ranks()) }", NO_SIZE),
        ("graph main(x) { n = 2 // ranks(); return all_sum(x[rank() * n:rank() * n + n]) }", "run time"),
        (
            "graph main(x) { return custom_gradient(sin, lambda x, y, dy: dy * rank())(x) }",
            r"a backward graph cannot use rank\(\)",
        ),
    ],
)
def test_refusals(ranks, text, message):
    with pytest.raises(mlgraph.CompileError, match=message):
        compiled_for(ranks, text).explain(np.ones(2, np.float32))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("vmap(lambda x: all_sum(x) if x > 0 else x)(x)", "only some rows run"),
        ("vmap(lambda x: all_sum(x + zeros([2 ** 30])))(x)", "over 2,147,483,647 elements"),
    ],
)
def test_refusals_under_vmap(body, message):
    with pytest.raises(mlgraph.CompileError, match=f"ranks.mlg:1:.*{message}"):
        compiled_for(2, f"graph main(x: f32[2]) {{ return {body} }}").explain()
