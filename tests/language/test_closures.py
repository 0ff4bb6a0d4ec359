"""Lambdas and graphs inside graphs. In each snippet x is [1, 2, 3] and i is 1."""

from snippets import ARGUMENTS, check_all, each_of, plain, refused, run

import mlgraph


def test_closures_capture_values_where_they_stand(device):
    check_all(
        {
            "k = 2 * x; f = lambda a: a + k; k = 0; return f(1)": [3, 5, 7],
            "return [f(1) for f in [lambda a: a + n for n in range(3)]]": [1, 2, 3],
            "return (lambda: x[i])(), (lambda a, b=i + 1: a * b)(3), (lambda i=i: i)()": [2, 6, 1],
            "add = lambda a: lambda b: a + b + x; return add(i)(10)": [12, 13, 14],
            "graph twice(f, a) { return f(f(a)) }; return twice(lambda a: a * x, 1)": [1, 4, 9],
            "graph power(n) { return x * power(n - 1) if n else 1 }; return power(3)": [1, 8, 27],
            "graph f() { x[0] = 7; return x }; return f(), x": [[7, 2, 3], [1, 2, 3]],
            "graph f() { x = 0; for n in range(3) { x += n }; return x }; return f()": 3,
            "N = 3; graph f(a: f32[N]) { return a[N - 1] }; return f(x)": 3,
            "t = 0; for n in range(3) { f = lambda: n * x[n]; t += f() }; return t": 8,
            "return (lambda a: a if a > 1 else -a)(i)": -1,
        },
        device,
    )


@each_of(
    {
        "const double = lambda a: 2 * a§return double(x)": [2, 4, 6],
        "const K = array([1, 2]); const f = (lambda k: lambda: 2 * k)(K + 1)§return f()": [4, 6],
        "state w = 1.0§f = lambda: w; w := 5; return f()": 5,
        "state w = 1.0§old = w; f = lambda: old; w := 5; return f()": 1,
        "state w = 1.0; graph by(p) { return lambda: p }§f = by(w); w := 5; return f()": 5,
        "state w = 1.0; graph f(p) { graph bump() { p := p + 1 }; bump(); bump() }§f(w); return w": 3,
    }
)
def test_closures_with_consts_and_states(snippet, expected):
    assert plain(run(snippet)) == expected


@each_of(
    {
        "y = x * x; return (lambda v: jvp(y, x, v))(ones([3]))": [2, 4, 6],
        "y = x * x; return (lambda: grad(sum(y * x), x))()": [3, 12, 27],
        "y = x * x; return vmap(lambda u: vjp(y, x, u))(eye(3)[:2])": [[2, 0, 0], [0, 4, 0]],
        "graph at(f, v) { return f(v) }§g = grad(sum(x ** 3), x); return at(lambda v: jvp(g, x, v), x)":
            [6, 24, 54],
        "z = x + 1; h = z * z; g = grad(sum(h * x), [x, z])[1]; return (lambda: grad(sum(g), z))()":
            [2, 4, 6],
        "y = x; for n in range(i + 1) { y = y * x }; return (lambda: grad(sum(y), x))()": [3, 12, 27],
        "f = lambda: sum(x * x); return (lambda: grad(f() + sum(x), x))()": [3, 5, 7],
        "y = x * x; graph f() { z = x; return grad(sum(y * z), z) }; return f()": [3, 12, 27],
        "y = x * x; return (lambda: [grad(sum(y * p), p) for p in [x]])()": [[3, 12, 27]],
        "y = x * x; z = (lambda: y * (lambda x: grad(x * x, x))(x[0]))(); return grad(sum(z), y)": [2, 2, 2],
        "state w = 2.0§y = w ** 3; return (lambda: grad(y + w * w, w))()": 16,
        "const w = array(2.0)§y = w ** 3; return (lambda: grad(y + w * w, w))()": 16,
        "state w = 2.0; graph by_name() { return w * w }; graph at(f, v) { return f(v) }\n"
        "graph slope(p) { g = grad(p ** 3, p); return at(lambda v: jvp(g + by_name(), p, v), 1) }"
        "§return slope(w)": 16,
        "return (lambda a: grad(sum(a * x), x))(x * x)": [1, 4, 9],  # a parameter is independent
    }
)  # fmt: skip
def test_a_derivative_sees_the_work_between_captured_values(snippet, expected):
    assert plain(run(snippet)) == expected


def test_a_closure_is_one_function_however_often_it_is_made():
    text = "graph main(x) { unroll for n in range(9) { y = x + 1; x = (lambda a: sin(a) * y)(x) }; return x }"
    assert mlgraph.loads(text, "cpu").main.emit("tensor", ARGUMENTS[0]).count("mlg_tensor.func") == 2


@each_of(
    {
        "return (lambda a: a)(1, 2)": "lambda takes 1 argument",
        "y = x; for n in range(2) { y = y * x; t = (lambda: grad(sum(y), x))() }": "earlier iteration",
        "state w = 2.0§y = w * w\nfor n in range(2) { t = (lambda: grad(y * w, w))() }": "before the loop",
        "h = x * x; y = (lambda: h * grad(sum(x), x))(); return grad(sum(y + h), h)": "this variable again",
        "state w = 2.0§y = w * w; graph f() { w := grad(y, w) }; f()": "cannot update that state",
        "f = (lambda: 1) if i else (lambda: 2)": "another function on each side",
        "return lambda a, a: 1": "two parameters named 'a'",
        "f = lambda: later; later = 1; return f()": "'later' is not defined",
        "graph f() { return f() }; return f()": "calls itself",
        "f = sin; for n in range(3) { f = lambda a: a }": "'f' is the function sin before this loop",
        "for n in range(3) { graph f() { break } }": "not inside a loop",
        "return lambda a: a + lambda": "reserved word",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)
