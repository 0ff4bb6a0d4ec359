"""A runaway program is refused at its line, and a large honest one compiles."""

import pytest
from snippets import each_of, plain, refused, run

from mlgraph.frontend import limits

DOUBLING = "a = [1]; unroll for k in range(99) { %s }"


@each_of(
    {
        "graph f(n) { return f(n + 1) }  #!§f(0)": "depth of calls",
        "".join(f"const C{n} = C{n + 1}; " for n in range(999)) + "#!§": "chain of declarations",
        "return " + "-" * 20_000 + "x": "nesting of this expression",
        "return " + "[" * 20_000 + "]" * 20_000: "nesting of this expression",
        "return x" + "[:]" * 10_000: "nesting of this expression",
        "x" + "[:]" * 10_000 + " = 1": "nesting",
        "[" * 20_000 + "a" + "]" * 20_000 + " = 1": "nesting",
        "ref a, " + "[" * 20_000 + "b" + ",]" * 20_000 + " = 1, 'b'": "nesting",
        "return " + " < ".join(["i"] * 1000): "chain of comparisons",
        "if i { " * 5000 + "}" * 5000: "nesting of blocks",
        "if i { } else " * 5000 + "{ }": "nesting of blocks",
        "a = []; unroll for k in range(999) { ref a = [a] }": "nesting of this list",
        "return zeros([1] * 17)": "rank",
        "return x[" + "None, " * 16 + "]": "rank",
        "return array(" + "[" * 70 + "1" + "]" * 70 + ")": "rank",
        "return zeros([2 ** 40, 2 ** 40])": "size of this tensor",
        "return [0] * 10 ** 12": "length of this list",
        "return [[0] * 10 ** 6] * 10 ** 6": "length of this list",
        "return array([range(10 ** 6)] * 10 ** 3)": "length of this list",
        "return range(10 ** 12)": "length of this list",
        "return sum(range(10 ** 12))": "length of this list",
        "unroll for k in range(10 ** 12) { }": "length of this list",
        "return [v for v in zeros([10 ** 9])]": "number of rows",
        DOUBLING % "a = a + a": "length of this list",
        DOUBLING % "a = [a, a]": "length of this list",
        DOUBLING % "ref a = record(p=a, q=a)": "length of this list",
        DOUBLING % "a[0] = [a, a]": "length of this list",
        "return 9 ** 9 ** 9": "size in bits",
        "return 0x" + "f" * 5000: "size in bits",
        "n = 3; unroll for k in range(99) { n *= n }": "size in bits",
    }
)
def test_runaway_programs(snippet, expected):
    refused(snippet, f"{expected} ... over the limit")


@pytest.mark.parametrize(
    ("limit", "snippet"),
    [
        ("OPERATIONS", "unroll for k in range(10 ** 6) { x = tanh(x) }"),
        ("STEPS", "unroll for k in range(10 ** 3) { unroll for j in range(10 ** 3) { } }"),
        ("STEPS", "return [0 for a in range(999) for b in range(999) if False]"),
        ("STEPS", "unroll for k in range(500) { n = " + " + ".join(["k"] * 500) + " }"),
        ("STEPS", "a = [0] * 9999; unroll for k in range(500) { b = array(a) }"),
        ("STEPS", "graph f(p) { return len(p) < 40 and f(p + [0]) + f(p + [1]) }  #!§f([])"),
    ],
)
def test_the_limits_on_work(monkeypatch, limit, snippet):
    monkeypatch.setattr(limits, limit, 3000)
    refused(snippet, f"number of {limit.lower()} ... limit of 3,000")


def test_a_sum_of_10_000_terms():
    assert plain(run("return " + " + ".join(["x"] * 10_000))) == [10_000, 20_000, 30_000]


def test_10_000_statements():
    lines = [f"v{n + 1} = v{n} + x" for n in range(10_000)]
    assert plain(run("\n".join(["v0 = 0", *lines, "return v10000"]))) == [10_000, 20_000, 30_000]


def test_programs_just_inside_the_limits():
    chain = "".join(f"if i == {n} {{ y = {n} }} else " for n in range(150, 0, -1))
    deep = "graph f(n, a) { return a if n == 0 else f(n - 1, a) + 1 }"
    assert plain(run(f"{deep}§{chain}{{ y = 0 }}; return f(190, y), len([0] * 10 ** 6)")) == [191, 10**6]
