"""`explain`, `profile` and `check_nan` on several ranks."""

import re
import warnings

import numpy as np
import pytest
from ranks.calls import results

import mlgraph

PROGRAM = """state w = ones([250])
graph main(x: f32[250]) {
    assert x[0] > 0, "negative"
    y = sum(all_gather(x * w) ** 2)
    g, total = all_sum([grad(y, w), y])
    w := w - g / total
}"""


def explained(comm, device):
    """Rank 0 alone asks."""
    model = mlgraph.loads(PROGRAM, device, comm=comm)
    if comm.rank == 0:
        report = model.main.explain()
        return report.to_dict(), report.to_text(), report.to_html(), model.main.emit("buffered")
    return None


def test_explain_lists_the_collectives_apart_from_the_kernels(on_ranks, compiled_device):
    facts, text, page, listing = on_ranks(2, explained, compiled_device)[0]
    assert [
        [each[key] for key in ("kind", "tensors", "bytes", "line", "gradient")]
        for each in facts["collectives"]
    ] == [
        ["all_gather", 1, 2000, 4, False],
        ["sum_scatter", 1, 2000, 4, True],
        ["all_sum", 2, 1004, 5, False],
    ]
    assert "3 collectives on 2 ranks" in facts["verdict"]
    assert re.search(r"^sum_scatter +[cg]pu +1 +1 +2(.0)? kB +grad 4$", text, re.MULTILINE)
    assert facts["launches"] == sum(each["launches"] for each in facts["kernels"]) < listing.count(".launch(")
    assert not re.search(r"(wait|all_sum)_\d", text + page)
    assert "<h2>Collectives</h2>" in page
    drawn, described = (
        set(re.findall(rf'<{tag}[^>]* data-kernel="(\d+)"', page)) for tag in ("g", "details")
    )
    assert drawn == described != set()


def profiled(comm, device):
    from mlgraph.report import measurement

    model, x = mlgraph.loads(PROGRAM, device, comm=comm), np.ones(250)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measurement, "_MOST_RUNS", 3 + comm.rank)
        with pytest.raises(mlgraph.RunError) as caught:
            model.main.profile(x - comm.rank)
        report = model.main.profile(x)
    return str(caught.value), report.to_dict(), report.to_text(), model.state["w"]


def test_ranks_profile_together(on_ranks, device):
    for error, facts, text, w in on_ranks(2, profiled, device):
        assert "negative (on rank 1)" in error
        assert (facts["profile"]["repeats"], facts["ranks"], set(w)) == (3, 2, {1})
        assert {4, 5} <= {each["line"] for each in facts["profile"]["lines"]}
        if device != "reference":
            times = [each["seconds"] for each in facts["collectives"]]
            assert min(times) > 0
            assert sum(times) == pytest.approx(facts["profile"]["collective_seconds"])
            assert " in collectives" in text


NANS = """graph main(x: f32[2]) {
    y = log(x)
    z = all_mean(y)
    return z + all_gather(where(rank() == 0, 0, y))[0], all_sum(1 / (x - 5))
}"""


@pytest.mark.parametrize(
    ("xs", "message"),
    [
        ([[1, 1], [1, 1], [1, -1]], r":2:9: error: log\(-1\) made a NaN at \[1\] \(on rank 2\)"),
        ([[1, np.nan], [-2, 1]], r":2:9: error: log\(-2\) made a NaN at \[0\] \(on rank 1\)"),
        ([[1, 1], [np.nan, 1]], r"the argument 'x' already held a NaN at \[0\] \(on rank 1\)"),
        (
            [[0, 1], [np.inf, 1]],
            r"(?s):3:9: error: all_sum made a NaN at \[0\] .*log\(0\) made -inf",
        ),
    ],
)
def test_a_nan_is_blamed_on_the_rank_that_made_it(on_ranks, xs, message):
    found = results(on_ranks, NANS, "reference", [[each] for each in xs], check_nan=True)
    assert len(set(found)) == 1
    assert re.search(message, found[0])


def test_a_nan_that_reaches_only_another_rank_is_found_and_one_that_is_dropped_is_not(on_ranks):
    text = "graph main(x: f32, n: i64) { return all_gather(sqrt(x))[n] }"
    assert results(on_ranks, text, "reference", [[4, 0], [-1, 0]], check_nan=True) == [2, 2]
    for found in results(on_ranks, text, "reference", [[4, 1], [-1, 0]], check_nan=True):
        assert "sqrt(-1) made a NaN (on rank 1)" in found


def with_warnings(comm):
    text = "graph main(x: f32) { return all_sum(grad(exp(log(x)), x)) }"
    with warnings.catch_warnings(record=True, action="always") as given:
        result = mlgraph.loads(text, "reference", comm=comm, check_nan=True).main(comm.rank)
    return result, ["a zero gradient hid it" in str(each.message) for each in given]


def test_one_rank_alone_looks_for_its_hidden_slope(on_ranks):
    assert on_ranks(2, with_warnings) == [(1, [True]), (1, [])]
