"""`grad` by a state counts every read of its present value, wherever the `:=` stands."""

import warnings

import pytest
from snippets import each_of, plain, refused, run

DECLARATIONS = """state w = 0.5
state v = 0.0
graph layer(a) { w := clip(w, -1, 1); return a * w }
graph deep(a) { return layer(a) }
graph set(p, c) { if c { p := clip(p, -1, 1) } }
§a = 10 * x[0]
"""

CASES = {
    "y = layer(a)": 11,
    "y = deep(a) + 2 * a * w": 31,
    "y = layer(2 * a) + layer(a)": 11,
    "y = layer(a); w := w + 0": 1,
    "y = a; if i > 0 { w := clip(w, -1, 1); y = a * w }": 11,
    "y = a; if i > 0 { y = layer(a) } else { y = layer(2 * a) }": 11,
    "y = a * w; if i < 0 { w := clip(w, -1, 1) }": 11,
    "y = a * w; if i > 0 { w := clip(w, -1, 1) }": 1,
    "y = a * w; set(w, i < 0); y += 2 * a * w; set(w, i < 0)": 31,
    "y = a * w; set(w, i > 0); y += 2 * a * w; set(w, i < 0)": 21,
    "y = a * w; if i > 0 { y += a * w; set(w, i < 0); y += a * w }": 31,
    "y = a * w; if i > 0 { y += a * w; set(w, i > 0); y += a * w }": 11,
    "y = w; set(w, i < 0)": 2,
    "v := a * w; set(w, i < 0); y = v": 11,
    "y = a * w; for k in range(3) { w := clip(w, -1, 1); y += k * a * w }": 21,
    "y = a * w; for k in range(3) { y += a * w; w := clip(w, -1, 1) }": 1,
    "y = 0 * a; for k in range(2) { for n in range(3) { y += (k + n) * layer(a) } }": 31,
    "y = 0 * a; for k in range(2) { y += layer(a); set(w, i < 0) }": 11,
    "y = a * w; for k in range(2) { set(w, k > 5) }": 11,
    "y = a * w; for k in range(2) { set(w, k == 0) }": 1,
    "y = a * w; for k in range(i - 1) { w := w * 1 }": 11,
    "y = a * w; old = w; n = 0; while n < i { w := (w + old) / 2; n += 1 }": 1,
    "for k in range(i + 1) { g = grad(w * v, [w, v]); if k > 5 { sgd([w, v], g, 1) } }; y = w * v": 1,
}


@each_of(CASES)
@pytest.mark.parametrize("device_name", ["reference", "cpu"])
def test_every_read_of_the_present_value_counts(snippet, expected, device_name):
    assert plain(run(f"{DECLARATIONS}{snippet}\nreturn grad(y + w * w, w)", device_name)) == expected


@each_of(
    {
        "return grad(layer(a), w)": 10,
        "y = layer(a); now = w; return grad(y + now, now)": 11,
        "y = layer(a) ** 2; return grad(grad(y + w * w, w), w)": 202,
        "y = layer(a); return grad(y * w, [a, w]), grad(y, w)": [[0.25, 10], 10],
        "t = 0 * a; for k in range(2) { t += grad(layer(a) + w, w) }; return t": 22,
        "y = layer(a); t = 0 * a; for k in range(2) { t += grad(y + w, w) }; return t": 22,
        "y = w; set(w, i < 0); return grad(y, w)": 1,
    }
)
def test_it_composes(snippet, expected):
    assert plain(run(DECLARATIONS + snippet)) == expected


@each_of(
    {
        "y = a; for k in range(3) { set(w, k == 1); y += w }\nreturn grad(y, w)": "updates ... cannot tell",
        "y = a; while y < 20 { y += layer(a) }\nreturn grad(y, w)": "updates ... cannot tell",
        "y = a; for k in range(3) { y += w; w := w * 2 }\nreturn grad(y, w)": "updated since",
    }
)
def test_what_cannot_be_counted_is_refused(snippet, expected):
    refused(DECLARATIONS + snippet, expected)


@each_of(
    {
        "y = a * w; for k in range(2) { sgd(w, grad(y + w, w), 1) }": 1,
        "for k in range(4) { a *= w; if k % 2 == 1 { sgd(w, grad(a, w), 1) } }": 1,
        "y = stop_gradient(w); for k in range(2) { sgd(w, grad(y * w, w), 1) }": 0,
        "for k in range(4) { y = w * v; if k % 2 == 1 { sgd([w, v], grad(y, [w, v]), 1) } }": 0,
        "for k in range(2) { sgd(w, grad(w * v, w), 1); sgd(v, grad(w * v, v), 1) }": 0,
    }
)
def test_a_loop_that_updates_the_state_warns_of_reads_before_the_iteration(snippet, expected):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(DECLARATIONS + snippet)
    assert ["before this iteration" in str(each.message) for each in caught] == [True] * expected
