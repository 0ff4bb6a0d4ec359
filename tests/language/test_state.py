"""State, `:=`, `ref` and slots."""

import numpy as np
import pytest
from snippets import ARGUMENTS, each_of, plain, program_of, refused, run

import mlgraph

STATES = """
    state a = 1.0; state b = 2.0; state v: f32[3]
    graph bump(p) { p := p + 10; return p }
"""


@each_of(
    {
        "v := 5; v[i] := 6; v[[0, 0]] := [7, 8]; return v": [8, 6, 5],
        "a, b := b, a; return a, b": [2, 1],
        "old = [a, record(b=b)]; a := 5; b := 6; return old, a": [[1, [2]], 5],
        "ref p = [a, b]; a := 5; first = p[0]; p := [7, 8]; p[1] := p[1] + 1; return first, a, b": [5, 7, 9],
        "ref p, n = a, 3; p := n; return a": 3,
        "ref p = [a] + [b]; ref q = [each for each in p[::-1]]; q[0] := 7; return b": 7,
        "for p in [a, b] { p := -p }; return a, b": [-1, -2],
        "for n, (p, q) in enumerate(zip([a], leaves([[b]]))) { p := q + n }; return a": 2,
        "return bump(a), bump(a), bump(b), a": [11, 21, 12, 21],
        "return a + bump(a), bump(b) + b": [12, 24],
        "return [a, bump(a)]": [1, 11],
        "return maximum(a, -bump(a))": 1,
        "return stack([a, bump(a), bump(a)])": [1, 11, 21],
        "return clip(a, 0, bump(a)), record(p=b, q=bump(b))": [1, [2, 12]],
        "return [a] + [bump(a)], [b, bump(b)][0], zip([a], [bump(a)])": [[1, 11], 2, [[11, 21]]],
        "graph f(p: f32, q) { return p }§return f(a, bump(a)), f(q=bump(b), p=b)": [1, 12],
        "ref p = [a] + [bump(b)]; p[0] := 3; sgd(b, bump(a), lr=1); return a, b": [13, -1],
        "graph both(p, q) { p := p + 1; return q }§return both(a, b), both(a, a)": [2, 3],
        "graph by_name(p) { p := p + 1; return a }§return by_name(b), by_name(a)": [1, 2],
        "graph f(p) { p = p * 2; p += 1; return p }§return f(b), b": [5, 2],
        "graph f(p: f32) { bump(a); return p }§return f(a)": 1,
        "graph get() { return [a] }§ref p = get(); bump(a); return p": [1],
        "ref both = [a, b]§both := [3, 4]; return a, b": [3, 4],
        "ref p = a if len(x) == 3 else b; p := 9; return a": 9,
        "state c = a + b; state d: i8[2] = 3; state e = [[1, 2]]§return c, d, e.shape": [3, [3, 3], [1, 2]],
        "state c = zeros([2, 2])§c[0][i] := 4; c[:, 0] := x[1:]; return c": [[2, 4], [3, 0]],
    }
)
def test_reads_and_updates(snippet, expected):
    assert plain(run(STATES + snippet if "§" in snippet else f"{STATES}§{snippet}")) == expected


def test_state_persists_through_calls_loops_and_branches(loads):
    body = """
        for k in range(3) { if x[k] > 1 { bump(a); v[k] := v[k] + a } else { b := 2 * b } }
        while a < 25 { a := a + 3 }"""
    model = loads(program_of(f"{STATES}§{body}"))
    model.main(*ARGUMENTS)
    model.main(*ARGUMENTS)
    assert plain([model.state[name] for name in "abv"]) == [47, 8, [0, 48, 68]]


def test_lists_and_records_declare_a_state_for_each_tensor():
    program = "state layers = [record(w=zeros([8, 8]), b=zeros([8])) for i in range(2)]; const C = ones([2])"
    assert list(mlgraph.loads(program, "reference").state) == [f"layers.{n}.{p}" for n in "01" for p in "wb"]


def test_a_slot_is_made_once_for_each_state(loads):
    model = loads("""
        state a = 1.0; state b = ones([2])
        graph count(p) { state p.calls = full(p.shape, 10) + arange(1)[0]; p.calls := p.calls + 1 }
        graph f() { count(a); for i in range(2) { count(b) }; count(a); return a.calls }
        graph g() { count(a) }""")
    assert model.f() == 12
    model.g()
    assert {name: plain(model.state[name]) for name in model.state if "." in name} == {
        "a.calls": 13,
        "b.calls": [12, 12],
    }


@each_of(
    {
        "a = 2": "'a' stands for a state ... ':='",
        "a += 2": "':='",
        "v[0] = 2": "':='",
        "y, a = 1, 2": "':='",
        "ref p = [a]; p = 1": "':='",
        "for p in [a] { p = 1 }": "':='",
        "for k in range(2) { a = a + 1 }": "':='",
        "graph f(p) { p += 1 }  #!§f(a)": "'p' stands for a state",
        "x := 1": "this is a value ... ref",
        "p = a; p := 1": "ref",
        "p = [a]; adam(p, [1.0])": "in adam ... ref",
        "graph f(p: f32) { p := 1 }  #!§f(a)": "ref",
        "a := x": "cannot store f32[3]",
        "state n = 0§n := 0.5": "holds i64 ... cast",
        "a, b := 1, 2, 3": "cannot unpack",
        "const C = ones([2])§C := 0": "const cannot be updated",
        "const C = [a]  #!§": "const cannot hold or read a state",
        "const C = a + 1  #!§": "const cannot hold or read a state",
        "state c = bump(a)  #!§": "cannot update a state",
        "state c  #!§": "needs a type or a starting value",
        "state c: f32[2] = [1, 2, 3]  #!§": "cannot store",
        "state c = sparse([[0, 0]], [1.0], [1, 1])  #!§": "cannot be sparse",
        "state c = 1": "cannot declare a state of its own",
        "state a.m = 0  #!§": "already declared",
        "state a.m = a": "only the shape and type",
        "state a.m = x": "only the shape and type",
        "state a.m = 0; state a.m = 0.5": "both i64 and f32",
        "return a.m": "declare the slot first",
        "sgd([a, b], [1.0], 0.1)": "2 parameters but 1 gradients",
        "sgd([a, None], [None, 1.0], 0.1)": "the gradient None does not fit",
        "state c = record(w=1.0, b=None)§c := [1, 2]": "only a state can be updated",
        "return jvp(a * a, [a, None], [1, 1])": "it has 1 for None",
    }
)
def test_mistakes(snippet, expected):
    refused(STATES + snippet if "§" in snippet else f"{STATES}§{snippet}", expected)


def test_a_record_may_hold_none_and_training_passes_over_it():
    text = """state net = record(w=3.0, shortcut=None, b=4.0)
    graph f() {
        y = (net.w * net.w + net.b * net.b) / 2
        g = grad(y, net)
        derivatives = g, jvp(y, net, g), hessian(y, net).w
        net := g
        sgd(net, clip_by_norm(g, 2.5), lr=1)
        adam(net, g, lr=0.5)
        return derivatives, net
    }"""
    model = mlgraph.loads(text, "reference")
    derivatives, (w, shortcut, b) = model.f()
    assert derivatives == ((3, None, 4), 25, (1, None, 0))
    assert (w, shortcut, b) == (pytest.approx(1), None, pytest.approx(1.5))
    assert not any("shortcut" in name for name in model.state)


def test_a_failed_call_leaves_the_state(loads):
    model = loads(f"{STATES}\ngraph f(n) {{ for k in range(n) {{ bump(a); v[k] := a }} }}")
    with pytest.raises(mlgraph.RunError, match="index 3 is out of range"):
        model.f(np.int64(4))
    assert plain([model.state["a"], model.state["v"]]) == [1, [0, 0, 0]]
