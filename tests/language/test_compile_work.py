"""Small programs that must take few steps to elaborate, since the obvious way doubles at each level."""

import pytest
from snippets import plain, run

from mlgraph.frontend import limits

DEPTH = 16


@pytest.mark.parametrize(
    ("start", "update"),
    [("0", "t{0} += t{1}"), ("0.0", "t{0} = 0.5 * t{0} + t{1}"), ("[0, 0, 0]", "t{0} = t{0} + array(t{1})")],
)
def test_nested_loops_whose_totals_start_as_numbers(monkeypatch, start, update):
    monkeypatch.setattr(limits, "STEPS", 20_000)
    opened = "".join(f"t{n} = {start}; for k{n} in range(1) {{\n" for n in range(DEPTH))
    closed = "".join(update.format(n, n + 1) + " }\n" for n in reversed(range(DEPTH)))
    assert plain(run(f"{opened}t{DEPTH} = x\n{closed}return t0")) == [1, 2, 3]


def test_one_loop_settles_anew_for_other_types():
    body = "found = []; for v in [x, array(1, i8), 0.5] { t = 0; for k in range(2) { t += v }; found += [t] }"
    assert [each.dtype.name for each in run(f"{body}; return found")] == ["float32", "int8", "float32"]


def test_a_slice_whose_bound_reuses_its_parts():
    fibonacci = "a, b = i - 1, i - 1; unroll for k in range(2000) { a, b = b, a + b }"
    assert plain(run(f"{fibonacci}; return x[a + 1:a + 3], x[2 * (a + b):b + a + 2 * b + a - b + 1]")) == [
        [2, 3],
        [1],
    ]
