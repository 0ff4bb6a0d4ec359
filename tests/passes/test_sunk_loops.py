"""Which loops become one kernel, and that they still compute, fail and stop as loops of launches do."""

import os
import re
import signal
import threading
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.transforms.loops import layout

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
both_targets = pytest.mark.parametrize("target", ["cpu", "gpu"])
RNG = np.random.default_rng(0)


def explain(text, target, *arguments, **options):
    return mlgraph.loads(text, device=target, **options).f.explain(*arguments).to_dict()


def loop_kinds(report):
    return [each["kind"] for each in report["kernels"] if each["kind"].startswith("loop")]


@pytest.fixture
def short_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "LONGEST_CHUNK", 50)
    monkeypatch.setenv("MLGRAPH_CACHE_DIR", str(tmp_path))


RACES = {
    "orbit": ("orbit", [(4,)]),
    "ensemble": ("orbit", [(10_000, 4)]),
    "garch": ("garch", [(1_000_000,)]),
    "tracker": ("tracker", [(4, 4), (50_000,)]),
    "alignment": ("alignment", [(1000,), (1000,)]),
}


@both_targets
@pytest.mark.parametrize("graph", [*RACES, *(f"{name}_gradient" for name in list(RACES)[:-1])])
def test_the_raced_programs_and_their_gradients_take_few_launches_and_no_copy_an_iteration(graph, target):
    file, shapes = RACES[graph.removesuffix("_gradient")]
    arguments = [np.zeros(shape, "i8" if file == "alignment" else "f8") for shape in shapes]
    model = mlgraph.load(BENCHMARKS / "loops" / f"{file}.mlg", device=target)
    report = getattr(model, graph).explain(*arguments).to_dict()
    assert report["launches"] <= 300 and report["launches_exact"]
    assert all(each["one_kernel"] for each in report["loops"])
    assert sum(each["bytes"] * each["times"] for each in report["copies"]) < 1e7


def test_a_gpu_block_keeps_its_row_for_a_whole_rollout_and_the_cpu_keeps_its_tiles():
    inputs = [np.zeros(shape, "f4") for shape in ((256, 16), (16, 16), (4, 16))]
    gpu, cpu = (
        mlgraph.load(BENCHMARKS / "rollout.mlg", device=each).step.explain(*inputs).to_dict()
        for each in ("gpu", "cpu")
    )
    assert gpu["launches"] <= 190
    assert [x["gradient"] for x in gpu["loops"] if "block for each of 256 rows" in x["why"]] == [False, True]
    assert not loop_kinds(cpu) and "split-loops" not in [each["name"] for each in cpu["rewrites"]]


PENDULUMS = {
    "rows first": ((300, 2), "y = y + 0.1 * stack([y[:, 1], -sin(y[:, 0])], axis=1)"),
    "rows last": ((2, 300), "y = y + 0.1 * stack([y[1], -sin(y[0])])"),
    "rows between": ((2, 300, 3), "y = y + 0.1 * stack([y[1, :, ::-1], -sin(y[0])]) * y[:, :, :1]"),
    "rows on two axes": ((20, 15, 2), "y = y + 0.1 * sin(y[..., ::-1])"),
    "updated in turn": ((300, 2), "y[:, 0] += 0.1 * y[:, 1]; y[:, 1] -= 0.1 * sin(y[:, 0])"),
    "a product": ((300, 2), "y = y + 0.1 * sin(y) @ array([[0.0, -1], [1, 0]])"),
    "a norm": ((300, 2), "y = y / sqrt(1 + sum(y * y, axis=1, keepdims=True))"),
    "an element of each": (
        (300, 5),
        "a = argmax(y, 1); y[arange(300), a] -= 0.3 * y[arange(300), (a + t) % 5]",
    ),
    "one of each column": (
        (5, 300),
        "y[argmax(y, 0), arange(300)] += take_along_axis(-y, argmin(y, 0)[None], 0)[0]",
    ),
    "a clock": ((300, 2), "y = y + sin(y[:, ::-1] + 0.1 * t)"),
    "substeps": ((300, 2), "for s in range(t % 3) { y = y + 0.1 * sin(y[:, ::-1]) }"),
    "a branch": ((300, 2), "if t % 2 == 0 { y = y + sin(y[:, ::-1]) } else { y = 0.5 * y }"),
}


@pytest.mark.parametrize("name", PENDULUMS)
def test_each_row_gets_a_lane_or_a_thread_on_whichever_axis(name, compiled_device):
    shape, step = PENDULUMS[name]
    text, y = f"graph f(y) {{ for t in range(9) {{ {step} }}; return y }}", RNG.normal(size=shape)
    f = mlgraph.loads(text, device=compiled_device).f
    (loop,) = f.explain(y).to_dict()["loops"]
    assert loop["one_kernel"] and "for each of 300 rows" in loop["why"]
    assert_allclose(f(y), mlgraph.loads(text, device="reference").f(y), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("step", ["y[1:] = y[:-1] + 1", "y = y - mean(y)", "y = y[::-1] * 2", "y = y + y[t]"])
def test_rows_that_meet_are_not_run_apart(step, compiled_device):
    text, y = f"graph f(y) {{ for t in range(5) {{ {step} }}; return y }}", RNG.normal(size=20_000)
    f = mlgraph.loads(text, device=compiled_device).f
    (loop,) = f.explain(y).to_dict()["loops"]
    assert not loop["one_kernel"] and "line 1 mixes its rows" in loop["why"]
    assert_allclose(f(y), mlgraph.loads(text, device="reference").f(y), atol=1e-12)


@cache
def sums_over_the_rows(steps):
    """A program, its arguments and its results, which take `reference` seconds."""
    text = f"""graph f(y, w) {{
        cost, peaks = 0 * w[0, 0], zeros([{steps}], f64)
        for t in range({steps}) {{
            y = 0.9 * y + 0.1 * sin(y @ w)
            cost += mean(y * y)
            peaks[t] = max(y)
        }}
        return cost, peaks, grad(cost, w)
    }}"""
    y, w = RNG.normal(size=(500, 2)), RNG.normal(size=(2, 2))
    return text, y, w, mlgraph.loads(text, device="reference").f(y, w)


@pytest.mark.parametrize("steps", [40, 1009], ids=["one span", "uneven spans"])
def test_sums_over_the_rows_leave_the_loop(steps, compiled_device):
    text, y, w, results = sums_over_the_rows(steps)
    f = mlgraph.loads(text, device=compiled_device).f
    report = f.explain(y, w).to_dict()
    assert [x["gradient"] for x in report["loops"] if "500 rows" in x["why"]] == [False, True]
    assert report["launches"] < 40
    for actual, expected in zip(f(y, w), results):
        assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("count", ["n", "minimum(n, 50)"])
def test_sums_leave_a_loop_whose_count_is_known_only_at_run_time(count, compiled_device):
    text = f"""graph f(y, n: i64) {{
        cost = 0 * y[0, 0]
        for t in range({count}) {{ y = 0.9 * y + 0.1 * y[:, ::-1]; cost += sum(y * y) }}
        return cost
    }}"""
    y = RNG.normal(size=(500, 2))
    ours, right = (mlgraph.loads(text, device=each).f for each in (compiled_device, "reference"))
    assert "500 rows" in ours.explain(y, 1).to_dict()["loops"][0]["why"]
    for n in (-(2**63), 0, 1, 32, 70):
        assert_allclose(ours(y, n), right(y, n), rtol=1e-12)


@pytest.mark.parametrize("rows", [1024, 1001, 3])
def test_interleaved_vectors_leave_no_row_out(rows):
    model = mlgraph.load(BENCHMARKS / "loops" / "orbit.mlg", device="cpu")
    apart = mlgraph.load(BENCHMARKS / "loops" / "orbit.mlg", device="cpu", disable="mlg-sink-loops")
    k = RNG.uniform(0.5, 2, (rows, 4))
    assert_array_equal(model.ensemble(k), apart.ensemble(k))


def test_a_block_shares_the_steps_of_long_sums():
    text = """graph f(v, d) {
        for t in range(6) { v = v * d; v = v / sqrt(sum(v * v)); v[argmax(v)] *= 0.5; v = cumsum(v, 0) / 9 }
        return v
    }"""
    v, d = RNG.uniform(0.5, 1, (2, 200))
    f = mlgraph.loads(text, device="emulator").f
    assert loop_kinds(f.explain(v, d).to_dict()) == ["loop in blocks"]
    assert_allclose(f(v, d), mlgraph.loads(text, device="reference").f(v, d), rtol=1e-12)


def test_what_a_blocks_threads_exchange_is_not_restricted():
    text = """graph f(v: f32[2000], w: f32[99]) {
        for t in range(50) { v[t + 1 : t + 100] = v[t : t + 99] * w }
        return v
    }"""
    (header,) = (x for x in mlgraph.loads(text, device="gpu").f.emit("cuda").splitlines() if " loop_" in x)
    assert "const f32 *__restrict__" in header and not re.search(r"[(,] ?f32 \*__restrict__", header)


def test_small_carries_and_products_need_no_memory_in_the_loop():
    model = mlgraph.load(BENCHMARKS / "loops" / "tracker.mlg", device="cpu")
    text = model.tracker.emit("lowered", np.eye(4), np.zeros(1000))
    loop = text[text.index("mlg_kernel.for", text.index('symbol = "loop')) :]
    body = loop[: loop.index("mlg_kernel.yield")]
    assert (body.count("mlg_kernel.load"), body.count("mlg_kernel.store"), body.count("mlg_kernel.for")) == (
        1,
        0,
        1,
    )


COLLATZ = """graph f(starts: i64[N], y: f64[B]) {
    lengths = zeros([N], i64)
    for i in range(N) {
        n = starts[i]
        if n % 5 == 0 {
            for j in range(n) { y = y + 1 }
        } else {
            while n != 1 {
                if n % 2 == 0 { n = n // 2 } else { n = 3 * n + 1 }
                for j in range(n % 3) { y = y + j }
                lengths[i] += 1
            }
        }
        y = y - i
    }
    return lengths, y
}"""


def collatz(starts, y):
    lengths = np.zeros(len(starts), int)
    for i, n in enumerate(starts):
        y = y + n * (n % 5 == 0) - i
        while starts[i] % 5 and n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            y, lengths[i] = y + (n % 3 == 2), lengths[i] + 1
    return lengths, y


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("rows", [1, 100])
def test_nested_loops_pause_anywhere_and_go_on(rows, compiled_device):
    f, starts, y = (
        mlgraph.loads(COLLATZ, device=compiled_device).f,
        np.array([27, 1, 45, 6, 0, 7]),
        np.ones(rows),
    )
    assert [each["why"].endswith("in chunks") for each in f.explain(starts, y).to_dict()["loops"]] == [True]
    for actual, expected in zip(f(starts, y), collatz(starts, y)):
        assert_array_equal(actual, expected)
    assert f.profile(starts, y).to_dict()["launches"] > 20


ENDLESS = {
    "while": "while x[0] < 2 { x = sin(x) }",
    "counted": "for t in range(10 ** 15) { x = sin(x) }",
    "in the middle": "for t in range(3) { for u in range(10**11) { while x[0] > 2 { x /= 2 }; x = sin(x) } }",
    "inner": "for t in range(3) { x = cos(x); while x[0] < 2 { x = sin(x) } }",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_an_endless_loop_and_leaves_the_state(name, compiled_device):
    text = (
        f"state s: f32[3]\ngraph f(go: bool) {{ s := s + 0.5; x = s; if go {{ {ENDLESS[name]} }}; s := x }}"
    )
    model = mlgraph.loads(text, device=compiled_device)
    assert loop_kinds(model.f.explain(False).to_dict()) == ["loop"]
    model.f(False)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        model.f(True)
    assert_array_equal(model.state["s"], [0.5] * 3)


@pytest.mark.parametrize("size", [4, 1 << 19], ids=["copied", "updated in place"])
def test_the_first_failure_is_reported_and_the_state_stays_whole(size, compiled_device):
    text = f"""state counts: f32[{size}]
    graph f(p: i64[T]) {{
        for t in range(T) {{
            counts[p[t]] := counts[p[t]] + 1
            assert t < T - 2 or p[0] > 0, "late"
        }}
    }}"""
    model, p = mlgraph.loads(text, device=compiled_device), np.zeros(20_000, int)
    assert loop_kinds(model.f.explain(p).to_dict()) == ["loop"]
    with pytest.raises(mlgraph.RunError, match="late") as caught:
        model.f(p)
    assert caught.value.place.line == 5
    p[[-9, -7]] = 7_000_000, 8_000_000
    with pytest.raises(mlgraph.RunError, match="7000000") as caught:
        model.f(p)
    assert caught.value.place.line == 4 and not model.state["counts"].any()
    model.f(np.ones_like(p))
    assert model.state["counts"][1] == 20_000


def test_a_state_that_a_run_time_loop_rewrites_is_saved_ahead_of_its_kernel(compiled_device):
    text = """state y: f32[150000, 2]
    graph f(n: i64) { for t in range(n) { y[:, 0] := y[:, 0] + y[:, 1] + 1; assert t < 3 } }"""
    model = mlgraph.loads(text, device=compiled_device)
    assert all(each["one_kernel"] for each in model.f.explain(1).to_dict()["loops"])
    model.f(2)
    with pytest.raises(mlgraph.RunError):
        model.f(5)
    assert (model.state["y"] == [2, 0]).all()


def test_a_failure_ends_a_loop_that_would_never_end_after_it(compiled_device):
    text = "graph f(next: i64[N], i: i64) { while i != 2 { i = next[i] }; return i }"
    with pytest.raises(mlgraph.RunError, match="77"):
        mlgraph.loads(text, device=compiled_device).f(np.array([1, 77, 0]), 0)


def test_a_failure_ends_a_nest_of_more_iterations_than_an_i64_counts(compiled_device):
    text = """graph f(x: f64, n: i64) {
        for e in range(3) { for t in range(10 ** 10) { for u in range(10 ** 10) {
            for s in range(n) { x += 1 }
            assert x < 5, "too far"
        } } }
        return x
    }"""
    with pytest.raises(mlgraph.RunError, match="too far"):
        mlgraph.loads(text, device=compiled_device).f(0, 2)


@both_targets
def test_a_long_inner_loop_is_cut_into_chunks_of_its_own(target):
    text = (
        "graph f(x: f64) { for e in range(30) { for t in range(2000000) { x = x * 0.5 + 0.1 } }; return x }"
    )
    outer, inner = explain(text, target, 0.0)["loops"]
    assert "long enough" in outer["why"] and "chunks" in inner["why"] and "block" not in inner["why"]


def test_partial_results_count_against_a_blocks_shared_memory():
    text = """graph f(x: f64[16, 1900]) {
        for t in range(3) {
            unroll for k in range(80) {
                x[:, k] = max(x[:, k:k + 40], axis=1) + argmax(x[:, k + 1:k + 41], 1)
            }
        }
        return x
    }"""
    source = mlgraph.loads(text, device="gpu").f.emit("cuda")
    for kernel in source.split("__global__"):
        arrays = re.findall(r"__shared__ \S+ [a-z](\d+) \w+\[(\d+)\]", kernel)
        assert sum(int(bits) // 8 * int(size) for bits, size in arrays) <= 48 << 10


def test_a_branch_carries_only_the_elements_that_it_changes():
    text = """graph f(h: f64[32], n: i64) {
        for t in range(n) { unroll for k in range(30) { if h[k] > t { h[k + 1] += 1 } } }
        return h
    }"""
    guards = re.findall(
        r"mlg_kernel.guard\(%\w+\) : (.*) do", mlgraph.loads(text, device="cpu").f.emit("lowered")
    )
    assert guards == ["f64"] * 30


@pytest.mark.parametrize("size", [2, 6, 40])
def test_a_sampler_is_one_kernel(size, compiled_device):
    text = """graph f(x) {
        for t in range(200) {
            y = x + 0.3 * random_normal(x.shape, f64)
            if log(random_uniform([], dtype=f64)) < sum(x * x - y * y) / 2 { x = y }
        }
        return x
    }"""
    ours, right = (mlgraph.loads(text, device=each, seed=1).f for each in (compiled_device, "reference"))
    assert ours.explain(np.ones(size)).to_dict()["launches"] < 5
    assert_allclose(ours(np.ones(size)), right(np.ones(size)), rtol=1e-9)


def test_a_failure_in_one_lane_is_reported(compiled_device):
    text = "graph f(i, table) { for t in range(20) { i = table[i] + 1 }; return i }"
    f, table = mlgraph.loads(text, device=compiled_device).f, np.arange(100)
    starts = np.zeros(300, int)
    assert_array_equal(f(starts, table), starts + 20)
    starts[271] = 90
    with pytest.raises(mlgraph.RunError, match="100"):
        f(starts, table)


def test_the_bits_do_not_depend_on_the_threads():
    text = """graph f(y) {
        c = 0 * y[0, 0]
        for t in range(300) { y = sin(y[:, ::-1] + y); c += sum(y) }
        return y, c
    }"""
    y = RNG.normal(size=(3001, 2)).astype("f4")
    one, many = (mlgraph.loads(text, device="cpu", threads=count).f(y) for count in (1, 4))
    assert [each.tobytes() for each in one] == [each.tobytes() for each in many]


def test_a_long_f32_sum_in_a_loop_is_still_accurate():
    text = "graph f(x) { out = zeros([4]); for t in range(4) { out[t] = sum(x + t) }; return out }"
    f, x = mlgraph.loads(text, device="emulator").f, np.array([2.0**24, *[1] * 999], "f4")
    assert loop_kinds(f.explain(x).to_dict())
    assert_allclose(f(x)[0], 2**24 + 999, rtol=1e-7)


KEPT = {
    "custom kernel twice": "x = twice(x)",
    "schedule of its own, for sort": "x = sort(tile(x, 3))[::3] * 2",
    "more than 256 kernels": "unroll for i in range(300) { x = cumsum(x, 0) }",
    "work on both devices": "on cpu { x = sin(x) }; x = cos(x)",
}


@pytest.mark.parametrize("reason", KEPT)
def test_explain_says_why_a_loop_is_kept(reason):
    text = f'''kernel twice(x: f32[4]) -> (y: f32[4]) {{ c """for (int i = 4; i--;) y[i] = 2 * x[i];""" }}
    graph f(x: f32[4]) {{
        for t in range(50) {{ {KEPT[reason]} }}
        for t in range(50) {{ x = sin(x) }}
        return x
    }}'''
    target = "gpu" if "devices" in reason else "cpu"
    report = mlgraph.loads(text, device=target).f.explain(np.ones(4, "f4"))
    kept, sunk = report.to_dict()["loops"]
    assert (kept["line"], kept["one_kernel"], sunk["line"], sunk["one_kernel"]) == (3, False, 4, True)
    assert reason in kept["why"]
    assert "Loops kept    line 3: " in report.to_text() and "Loop kernels  line 4: on one" in report.to_text()


def test_explain_names_a_copy_inside_a_loop_kernel():
    text = "graph f(y) { for t in range(50) { z = y; z[t] = sin(y[t]); y = z if z[t] > 0 else y }; return y }"
    (loop,) = explain(text, "gpu", np.ones(2000, "f4"))["loops"]
    assert loop["one_kernel"] and "line 1 copies 2,000 elements" in loop["why"]


def test_a_loop_inside_one_that_is_kept_is_sunk():
    text = """graph f(x) {
        for t in range(10) {
            for s in range(100) { x = x + sin(x[:, ::-1]) }
            x = x - mean(x)
        }
        return x
    }"""
    loops = explain(text, "cpu", np.ones((5000, 2)))["loops"]
    assert [(each["line"], each["one_kernel"]) for each in loops] == [(2, False), (3, True)]


def test_a_call_that_is_kept_goes_into_the_kernel(compiled_device):
    text = """graph g(x, n) { for i in range(n) { x = sin(x) * 2 }; return x + array([1.0, 2]) }
    graph f(x) { for t in range(5) { x = g(g(x, t)[::-1], t + 1) }; return g(x, 2) }"""
    f, x = mlgraph.loads(text, device=compiled_device, disable="mlg-inline").f, np.array([0.3, 0.4])
    assert all(each["one_kernel"] for each in f.explain(x).to_dict()["loops"])
    assert_allclose(f(x), mlgraph.loads(text, device="reference").f(x), rtol=1e-9)


def test_a_profile_gives_a_loops_time_to_its_lines_by_their_work():
    text = """graph f(x, a) {
        for t in range(2000) {
            x = x + 1
            for s in range(20) { a = sin(a @ a) }
        }
        return x, a
    }"""
    report = mlgraph.loads(text, device="cpu").f.profile(np.ones(1), np.eye(3)).to_dict()
    seconds = {each["line"]: each["forward_seconds"] for each in report["profile"]["lines"]}
    assert loop_kinds(report) == ["loop"] and seconds[4] > 50 * seconds[3] > 0


def test_check_nan_names_the_iteration():
    text = "graph f(x) {\n for t in range(9) {\n x = sqrt(x) - 1\n }\n return x }"
    with pytest.raises(mlgraph.Error, match="in iteration 3 of the loop on line 2"):
        mlgraph.loads(text, device="cpu", check_nan=True).f(np.array(9.0))
