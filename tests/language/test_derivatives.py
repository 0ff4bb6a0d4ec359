"""jvp, vjp, jacobian, hessian, recompute and custom_gradient. In each snippet x is [1, 2, 3] and i is 1."""

import numpy as np
import pytest
from snippets import check_all, each_of, plain, refused, run

import mlgraph

CUBE = "y = x; for n in range(i + 1) { y = y * x }\n"
DIAGONAL = [[3, 0, 0], [0, 12, 0], [0, 0, 27]]
STRAIGHT = "f = custom_gradient(lambda a: floor(a / 2), lambda a, y, dy: dy * a)\n"
HALVE = "graph halve(b) { y = 0 * b; while any(2 * y != b) { y += (b - 2 * y) / 2 }; return y }\n"
SOLVE = HALVE + "const solve = custom_gradient(halve, lambda b, y, dy: halve(dy))§"


def test_each_derivative(device):
    check_all(
        {
            CUBE + "return y, jvp(y, x, [1, 1, 2]), vjp(y, x, [1, 1, 2])":
                [[1, 8, 27], [3, 12, 54], [3, 12, 54]],
            CUBE + "return jacobian(y, x), jacobian(y[1:], x)": [DIAGONAL, DIAGONAL[1:]],
            CUBE + "return hessian(sum(y), x)": [[6, 0, 0], [0, 12, 0], [0, 0, 18]],
            "return jvp(x * x, x, x), vjp(x * x, x, x)": [[2, 8, 18]] * 2,
            "return grad(sum(vjp(x * x, x, x)), x), grad(sum(jvp(x * x, x, x)), x)": [[4, 8, 12]] * 2,
            "y = x * x if i else -x; return jvp(y, x, ones([3]))": [2, 4, 6],
            "return jvp(where(x > 1, sqrt(x - 2 + 1) * 0, x), x, x)": [1, 0, 0],
            "return jvp(x * stop_gradient(x), x, ones([3]))": [1, 2, 3],
            "return grad(x[0], [x, 2 * x], allow_unused=True)": [[1, 0, 0], [0, 0, 0]],
        },
        device,
    )  # fmt: skip


@each_of(
    {
        "a, b = x[0], x[1:]; return jacobian([a * b, a], [a, b])": [[[2, 3], [[1, 0], [0, 1]]], [1, [0, 0]]],
        "a, b = x[0], x[1:]; return jacobian([a * b[1]], [a, b])": [[3, [0, 1]]],
        "p = record(a=x[0], b=x[1]); h = hessian(p.a * p.b ** 2, p); return h.a.b, h.b.b": [4, 2],
        "h = 2 * x; return jvp(h * x, [x, h], [ones([3]), ones([3])])": [5, 10, 15],
        "h = 2 * x; t = jvp(h * h, x, ones([3])); return grad(sum(t), h)": [4, 4, 4],
        "return hessian(sum(x), x)": [[0] * 3] * 3,
        "return jacobian(x[:0], x).shape, jacobian(ones([2, 1]) * x, x).shape": [[0, 3], [2, 3, 3]],
        "return jacobian(cast(x, f64), x).dtype == f64, grad(1.0, x, allow_unused=True)": [True, [0, 0, 0]],
        "t = 0.5 * i; y = t * t * x; return jvp(y, t, 1), jacobian(y, t)": [[1, 2, 3]] * 2,
        "return jacobian(jacobian(x[:1] ** 3 * x[1], x), x)": [[[12, 3, 0], [3, 0, 0], [0, 0, 0]]],
        "state w = 2.0§y = w * x; if not i { w := 5 }; y += w; return jvp(y, w, 1), jacobian(y, w)":
            [[2, 3, 4]] * 2,
        "state w = 2.0§y = w * x; if i { w := 5 }; y += w; return jvp(y, w, 1), jacobian(y, w)":
            [[1, 1, 1]] * 2,
        "const A = sparse([[0, 1], [1, 2]], [2.0, 3], [2, 3])§return jacobian(A @ x, x)":
            [[0, 2, 0], [0, 0, 3]],
        "y = sparse([[0, 1], [1, 2], [0, 0]], x, [2, 3]) @ x; return jvp(y, x, [1, 0, 0])": [5, 0],
        STRAIGHT + "return f(x), grad(sum(f(x)), x), jvp(f(x), x, ones([3]))":
            [[0, 1, 1], [1, 2, 3], [1, 2, 3]],
        STRAIGHT + "return hessian(sum(f(x)), x), grad(sum(vmap(f)(x)), x)": [np.eye(3).tolist(), [1, 2, 3]],
        STRAIGHT + "return vmap(lambda a: grad(f(a) if a > 1 else a * 0, a))(x)": [0, 2, 3],
        STRAIGHT + "return grad(sum(vmap(lambda a: f(a) if a > 1 else a * 0)(x)), x)": [0, 2, 3],
        "k = -x; return grad(sum(custom_gradient(lambda a: a, lambda a, y, dy: k * dy)(x)), x)": [-1, -2, -3],
        "graph f(a, n, b: f32 = 2) { return a * b, n * b }; "
        "graph g(a, b, y, z, dy, dz) { return dy, sum(dy) }"
        "§b = x[0]; return grad(sum(custom_gradient(f, g)(x, 4, b=b)[0]), b)": 3,
        "graph f(a, n) { return a }; graph g(a, n, y, dy) { return n * dy }"
        "§return grad(sum(custom_gradient(f, g)(x, 4)), x)": [4, 4, 4],
        "graph f(a) { return custom_gradient(lambda a: 0 * a + 1, lambda a, y, dy: 2 * f(a) * dy)(a) }"
        "§g = grad(sum(f(x)), x); return g, grad(sum(g), x)": [[2, 2, 2], [4, 4, 4]],
        "f = custom_gradient(lambda a, w: a * w, lambda a, w, y, dy: [dy, 10 * dy * a]); w = x[0]\n"
        "return grad(sum(vmap(lambda a: f(a, w) if a > 1 else a)(x)), w)": 50,
        SOLVE + "y = solve(x); return jacobian(y, x)[0], hessian(y @ y, x)[0]": [[0.5, 0, 0], [0.5, 0, 0]],
        HALVE + "graph solve(b) { return custom_gradient(halve, lambda b, y, dy: solve(dy))(b) }"
        "§return jvp(solve(x), x, x)": [0.5, 1, 1.5],
        "f = custom_gradient(lambda p: p.a + p.b, lambda p, y, dy: record(b=10 * dy, a=dy))\n"
        "p = record(a=x[0], b=x[1]); return grad(f(p), p)": [1, 10],
        "graph back(a, y, dy, scale=3) { return dy * scale }; "
        "graph both(a, k, y, dy) { return dy * k, None }§"
        "f, g = [custom_gradient(lambda a, k: a, each) for each in [back, both]]\n"
        "return [grad(sum(y), x)[0] for y in [f(x, 5), g(x, 2.0), g(x, x[0])]]": [3, 2, 1],
        "state w = 1.0; graph f(a) { w := w + 1; return a * a }§return grad(sum(recompute(f)(x)), x), w":
            [[2, 4, 6], 2],
        "return hessian(sum(recompute(lambda a: a * a * x)(x)), x)": [[6, 0, 0], [0, 12, 0], [0, 0, 18]],
        "y = recompute(lambda a: a * random_normal([3]))(x); return all(grad(sum(y), x) * x == y)": True,
    }
)  # fmt: skip
def test_corners(snippet, expected):
    assert plain(run(snippet)) == expected


@each_of(
    {
        "return jvp(x, x, ones([2]))": "'v' must be shaped like 'x' ... f32[2] for f32[3]",
        "return vjp([x, x], x, [x])": "'u' must be shaped like 'y'",
        "return jacobian(x > 1, x)": "must be float tensors",
        "return hessian(x, x)": "float scalar ... reduce it first",
        "z = x + 1; return jvp(x, z, z)": "does not depend on 'z'",
        "return jacobian(sin, x)": "takes a value, not a function ... jacobian(loss, x)",
        "y = x; for n in range(3) { y = y + jvp(y, x, x) }; return y": "earlier iteration",
        SOLVE + "return jvp(solve(x), x, x)": "not linear ... use vjp or jacobian",
        "return recompute(x)": "expected a graph",
        "return custom_gradient(sin, lambda a, y, dy: [dy, dy])(x)":
            "one gradient for each argument with floats: 1",
        "return grad(sum(custom_gradient(lambda a: a * x, lambda a, y, dy: dy)(ones([3]))), x)":
            "as an argument",
        "state w = 1.0§return custom_gradient(sin, lambda a, y, dy: dy * w)(x)": "cannot use a state",
        "state w = 1.0; graph f(a) { w := 2; return a }§return custom_gradient(f, sin)(x)":
            "cannot update a state",
    }
)  # fmt: skip
def test_mistakes(snippet, expected):
    refused(snippet, expected)


def plan_of(text, *arguments):
    return mlgraph.loads(text, "cpu").main.explain(*arguments).to_dict()


def test_recompute_saves_only_its_arguments():
    text = """graph block(h, w) { unroll for n in range(8) { h = tanh(h @ w) }; return h }
    graph main(h, w) { y = h; unroll for n in range(8) { y = CALL(y, w) }; return grad(sum(y), w) }"""
    arguments = np.ones((512, 32), "f"), np.ones((32, 32), "f")
    whole, small = (plan_of(text.replace("CALL", x), *arguments) for x in ("block", "recompute(block)"))
    assert small["arena_bytes"] < 0.4 * whole["arena_bytes"]


@pytest.mark.parametrize(
    ("rows", "said"), [(100, "4 directions, in forward"), (2, "2 directions, in reverse")]
)
def test_a_jacobian_takes_the_cheaper_mode(rows, said):
    plan = plan_of("graph main(w, x) { return jacobian(tanh(w @ x), x) }", np.ones((rows, 4)), np.ones(4))
    assert said in plan["derivatives"][0]["what"]


@pytest.mark.parametrize("result", ["jvp(y, x, x)", "jacobian(y, x)", "vmap(f12)(stack([x, x]))"])
def test_each_callee_is_treated_once(result):
    levels = "".join(f"graph f{n + 1}(x) {{ return f{n}(f{n}(x)) }}\n" for n in range(12))
    text = f"graph f0(x) {{ return sin(x) }}\n{levels}graph main(x) {{ y = f12(x); return {result} }}"
    assert len(mlgraph.loads(text, "cpu").main.emit("optimized", np.ones(2)).splitlines()) < 800
