"""What `grad` sees, and what it refuses. tests/ops checks each function's derivative."""

from snippets import check_all, each_of, plain, refused, run


def test_rules(device):
    check_all(
        {
            "y = 2 * x; g = grad(sum(x * y), [x, record(y=y)]); return g[0], g[1].y": [[4, 8, 12], [1, 2, 3]],
            "y = x; return grad(sum(x * y), y)": [2, 4, 6],
            "a = x + 0; b = x + 0; return grad(sum(a * b), a)": [1, 2, 3],
            "a = reshape(x, [3]); b = cast(x, f32); return grad(sum(a * b * x), [a, b])": [[1, 4, 9]] * 2,
            "a = ones([3]); b = ones([3]); return grad(sum(a * x + b), a)": [1, 2, 3],
            "y = sum(x); return grad(y, y), grad(y * y, [y, y])": [1, [12, 12]],
            "return grad(sum(x * stop_gradient(x)), x), grad(sum(floor(x)), x)": [[1, 2, 3], [0, 0, 0]],
            "return grad(sum(cast(x, f64) ** 2), x).dtype": "f32",
            "y = x[0]; for k in range(1, 3) { y = y * x[k] }; return grad(y, x)": [6, 3, 2],
            "y = sum(x * x) if i > 0 else sum(x); return grad(y, x)": [2, 4, 6],
            "y = x; y[i] = x[0] * x[2]; y[[0, 0]] = x[1:]; return grad(sum(y), x)": [3, 0, 3],
            "a = x[1]; y = 1; for k in range(4) { y *= a }; return grad(grad(grad(y, a), a), a)": 48,
            "for k in range(2) { x -= 0.25 * grad(sum(x * x), x) }; return x": [0.25, 0.5, 0.75],
            "y = x; for k in range(2) { y -= 0.25 * grad(sum(y * y), y) }; "
            "return grad(sum(y), x)": [0.25] * 3,
            "t = 0; for k in range(3) { t += grad(x[k] * x[k], x) }; return t": [2, 4, 6],
            "n = 0; while n < i { n += 1 }; return grad(sum(x) * n, x)": [1, 1, 1],
            "return grad(sum(maximum(x, 2)), x), grad(max(abs(x - 2)), x)": [[0, 0.5, 1], [-0.5, 0, 0.5]],
            "z = x - 1; return [grad(sum(y), z)[0] for y in [relu(z), abs(z), z ** 0]]": [0, 0, 0],
            "z = x - 2; return grad(sum(where(z > 0, sqrt(z) + log(z) / z, 0)), z)": [0, 0, 1.5],
            "z = x - 1; return grad(sum(sqrt(z) * [0, 2, 0]), z)": [0, 1, 0],
        },
        device,
    )  # fmt: skip


@each_of(
    {
        "graph d(a, b) { return grad(sum(a * b), a) }§return d(x, x)": [1, 2, 3],
        "graph d(a) { return grad(sum(a * a), a) }§return grad(sum(d(x * x)), x)": [4, 8, 12],
        "state w = 3.0\ngraph f(p) { return p * w }§return grad(f(w) + f(2), w)": 8,
        "state w = 3.0\ngraph d(p) { return grad(p * w, p) }§return d(w), d(array(1.0))": [6, 3],
        "state w = 3.0\ngraph f() { return w * w }\ngraph d(p) { return grad(f(), p) }§return d(w)": 6,
        "state w = 3.0§w := sum(x * x); return grad(2 * w, x), grad(w * w, w)": [[4, 8, 12], 28],
        "state w = 3.0§old = w; w := w * w; return grad(2 * w, old)": 12,
        "state w = 3.0§before = w * w; w := w + 1; return grad(before + 5 * w, w)": 5,
        "state w = 8.0§for k in range(2) { sgd(w, grad(w * w, w), 0.25) }; return w": 2,
        "state h = 1.0§for k in range(3) { h := h * x[k] }; return grad(h, x)": [6, 3, 2],
        "const C = array([1.0, 2.0])\ngraph f() { return sum(C * C) }§return grad(f() + sum(C), C)": [3, 5],
    }
)
def test_graphs_and_state(snippet, expected):
    assert plain(run(snippet)) == expected


@each_of(
    {
        "return grad(x, x)": "must be a float scalar, not f32[3] ... sum",
        "return grad(i, x)": "must be a float scalar, not i64",
        "return grad(sum(x), i)": "float tensors, not by i64",
        "a = 2.0; return grad(sum(a * x), a)": "array(...)",
        "a = 2.0; return grad(a * a, a)": "compile-time number",
        "graph f(a) { return a }§return grad(f)(x)": "compute the loss",
        "loss = sum(x); y = 2 * x\nreturn grad(loss, y)": "'loss' does not depend on 'y'",
        "return grad(sum(x * x), x[0])": "does not depend ... variable of its own",
        "state w = 1.0; state b = 1.0§return grad(w * w, [w, b])": "does not depend on the state b",
        "state w = 1.0§loss = w * w; w := w - 1\nreturn grad(loss, w)": "state w: it was updated since",
        "state w = 1.0\ngraph up(p) { p := 0 }§loss = w * w; up(w)\nreturn grad(loss, w)": "updated since",
        "state w = 1.0§y = w * w; for k in range(2) { sgd(w, grad(y, w), 0.1) }": "updated since",
        "graph d(y, a) { return grad(y, a) }  #!§return d(sum(x), x)": "'y' does not depend on 'a'",
        "h = 1.0; for k in range(2) {\n h *= sum(x); g = grad(h, x)  #!\n i += g[0] > 0 }; "
        "return i": "earlier iteration",
    }
)  # fmt: skip
def test_mistakes(snippet, expected):
    refused(snippet, expected)
