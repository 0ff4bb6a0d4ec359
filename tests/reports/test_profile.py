import itertools
import re
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from commands import mlgraph as command

import mlgraph
from mlgraph.report.measurement import Timing, measure

PROGRAM = """state w = 0.05 * random_normal([96, 96])
state count: i64
graph train(x: f32[B, 96]) {
    count := count + 1
    assert count < 3, "the profile moved on"
    y = x @ w
    loss = mean(y * random_normal([96]))
    adam(w, grad(loss, w))
    return loss
}
graph doubling(x: f32[1000]) {
    while x[0] < 100 {
        x = x * 2
    }
    return x
}
graph heavy(x: f32[384, 384], v: f32[8]) {
    for i in range(8) {
        x = tanh(x @ x)
    }
    return x, v + 1
}
"""
X = np.ones((64, 96), np.float32)


def test_a_profile_changes_nothing(loads):
    profiled, plain = loads(PROGRAM), loads(PROGRAM)
    profiled.train.profile(X)
    assert list(profiled.state) == ["w", "count"]
    for _ in range(2):
        assert profiled.train(X) == plain.train(X)
        if plain.state["count"] == 1:
            profiled.train.profile(X)
    assert {name: each.tobytes() for name, each in profiled.state.items()} == {
        name: each.tobytes() for name, each in plain.state.items()
    }


def test_lines_and_kernels_account_for_the_same_time(loads, device):
    report = loads(PROGRAM).train.profile(X)
    facts = report.to_dict()
    profile = facts["profile"]
    lines = {each["line"]: each for each in profile["lines"]}
    assert lines[6]["forward_seconds"] > 0 < lines[6]["backward_seconds"]
    assert lines[8]["forward_seconds"] > 0
    assert lines[4]["backward_seconds"] == 0
    assert {"frontend", "mlg-fuse", "mlg-differentiate"} <= set(profile["compile_seconds"])
    assert re.search(r"\n6 +\d+% .* y = x @ w\n", report.to_text(everything=True))
    if device != "reference":
        in_kernels = sum(each["seconds"] for each in facts["kernels"]) + profile["copy_seconds"]
        assert in_kernels == pytest.approx(profile["forward_seconds"] + profile["backward_seconds"])
        for each in facts["kernels"]:
            assert each["gb_per_second"] * each["seconds"] * 1e9 == pytest.approx(
                each["bytes"] * each["launches"]
            )
            assert each["gflop_per_second"] * each["seconds"] * 1e9 == pytest.approx(
                each["operations"] * each["launches"]
            )


def test_a_sparse_product_is_timed_but_has_no_made_up_rate(compiled_device):
    model = mlgraph.loads("graph f(a, x) { return a @ x, exp(x) }", compiled_device)
    arguments = scipy.sparse.eye_array(300, dtype=np.float32), np.ones((300, 8), np.float32)
    report = model.f.profile(*arguments)
    kernels = report.to_dict()["kernels"]
    rated = {(each["name"].partition("_")[0], each["gb_per_second"] is not None) for each in kernels}
    assert rated == {("sparse", False), ("map", True)}
    assert all(each["seconds"] > 0 for each in kernels)
    for text in (report.to_text(), model.f.explain(*arguments).to_text()):
        assert re.search(r"\nsparse_\d .* varies +varies ", text)


def test_a_profile_counts_the_iterations_that_ran(compiled_device):
    model = mlgraph.loads(PROGRAM, compiled_device, disable="mlg-sink-loops")
    facts = model.doubling.profile(np.ones(1000)).to_dict()
    assert {each["launches"] for each in facts["kernels"] if 13 in each["lines"]} == {7}
    assert facts["launches_exact"]


def test_the_times_add_up_to_the_step():
    """Both are the best of many runs on one thread, so a busy machine slows neither."""
    heavy = mlgraph.loads(PROGRAM, "cpu", threads=1).heavy
    ratios = []
    while len(ratios) < 10 and not any(0.8 < each < 1.2 for each in ratios):
        facts = heavy.profile(np.eye(384), np.ones(8)).to_dict()
        ratios.append(facts["profile"]["forward_seconds"] / facts["profile"]["seconds"])
    assert 0.8 < ratios[-1] < 1.2, ratios
    assert facts["profile"]["lines"][0]["line"] == 19
    assert not facts["too_small_for_gpu"]


def test_the_best_runs_are_kept(monkeypatch):
    clock, lengths = [0.0], itertools.chain([9, 0.3, 0.1], itertools.repeat(0.2))
    timings = (
        [Timing(None, (), seconds, 1)] for seconds in itertools.chain([0.5, 0.4, 0.09], itertools.repeat(1))
    )
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def plain():
        clock[0] += (seconds := next(lengths))
        return seconds

    result = measure(plain, lambda: next(timings), bool)
    assert (result.seconds, result.timings[0].seconds, result.repeats) == (pytest.approx(0.1), 0.09, 3)


def test_run_prints_results_and_the_profile_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.mlg").write_text("state n: i64\ngraph main() { n := n + 1; return n }")
    status, out, err = command("run p.mlg --steps 2 --profile --device cpu")
    assert (status, out) == (0, "2\n")
    assert "GFLOP/s" in err
    assert "too small to gain from a GPU" in err
