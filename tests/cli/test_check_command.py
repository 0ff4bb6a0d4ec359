from pathlib import Path

import pytest
from commands import mlgraph

STATES = "state w: f32[16, 8]\nstate image: f32[3, 4]\nconst PAD = 2\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(graphs, words=""):
        Path("p.mlg").write_text(STATES + graphs)
        return mlgraph(f"check p.mlg --device reference {words}")

    return check


@pytest.mark.parametrize(
    "graph",
    [
        "graph f(x: f32[B, D]) { return x @ w }",
        "graph f(x: f32[A, B], y: f32[C, D]) { return x @ y + y @ x }",
        "graph f(x: f32[H, W]) { return concatenate([x, image]) @ image.T }",
        "graph f(x: f32[N]) { return reshape(x, [28, 28]) }",
        "graph f(x: f32[H, W]) { return reshape(x, [35]) }",
        "graph f(x: f32[N]) { return x[500] }",
        "graph f(x: f32[H, W]) { return reshape(x[::7, ::7], [-1]) @ w }",
        "graph f(x: f32[N]) { return split(x, 7)[0] }",
        'graph f(x: f32[N]) { assert N == 7, "seven" }',
        "graph f(x: f32[N], y: f32[N + PAD]) { return x + y[PAD:] }",
        "graph f(a: sparse f32[M, K], x: f32[K]) { return sum(a @ x) + sum(a.values) }",
        "graph f(x: f32[2], rate=0.5) { while True { x = x * rate }; assert x[0] > 0 }",
    ],
)
def test_sound_graphs(check, graph):
    assert check(graph) == (0, "", "p.mlg: no errors in 1 graph\n")


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("graph f(x: f32[B, 3]) { return x @ w }", "f32[B, 3]"),
        ("graph f(x: f32[B, D]) { return (x @ w) @ w }", "f32[B, 8]"),
        ("graph f(x: f32[B, 3]) { return sofmax(x) }", "softmax"),
        ("graph f(x: f32[B, D]) { return sofmax(x @ w) }", "softmax"),
        ("graph f(x: f32[B]) { return grad(x, x) }", "scalar"),
        ("graph f(x: f32[B], y: f32[B]) { return grad(sum(y), x) }", "depend"),
        ('graph f() { assert PAD == 7, "seven" }', "seven"),
        ("graph f() { return 1 + }", "}"),
    ],
)
def test_mistakes_are_found_whatever_the_sizes(check, graph, message):
    status, _, err = check(graph)
    assert status == 1
    assert err.startswith("p.mlg:4:")
    assert message in err.replace(graph, "")


def test_a_guess_that_fails_is_no_error(check):
    graph = "graph f(x: f32[N]) { return concatenate([x[5:], x[5:]]) @ w }"
    status, _, err = check(graph)
    assert status == 0
    assert "warning: f is checked only this far" in err
    assert check(graph, "N=13") == (0, "", "p.mlg: no errors in 1 graph\n")
    assert check(graph, "N=14").status == 1
    assert "no graph has a size 'M'" in check(graph, "N=13 M=1").err


def test_a_subgraph_may_return_a_sparse_matrix(check):
    inner = "graph inner() { return sparse([[0, 0]], [1.0], [2, 2]) }\n"
    assert check(inner + "graph outer() { return inner() @ ones([2]) }").status == 0
    assert check(inner).status == 1


def test_pins_are_checked(check):
    graph = "graph f(x: f32[B]) { on gpu { return exp(x) } }"
    assert "warning: 'on gpu' cannot be met" in check(graph).err
    assert check(graph, "--strict-placement").status == 1
    assert check(graph, "--strict-placement --device gpu").status == 0


def test_each_mistake_is_reported_once_and_every_file_is_read(check):
    Path("q.mlg").write_text("graph h(x) { return x }")
    graphs = "graph a(x: f32[2]) { return y }\ngraph b(x: f32[2]) { return a(x) }\ngraph c() { return z }"
    status, _, err = check(graphs, "gone.mlg q.mlg")
    assert (status, err.count("error:")) == (1, 3)
    assert "not checked, for want of parameter types: h" in err
