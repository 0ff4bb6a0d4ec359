"""Subscripts, read and written, against NumPy's."""

import random

import numpy as np
from numpy.testing import assert_array_equal
from snippets import check_all, each_of, refused

import mlgraph


def random_subscript(rng):
    def item():
        bounds = [rng.choice(["", rng.randint(-6, 6)]) for _ in range(2)]
        slices = ["{}:{}".format(*bounds), "{}:{}:{}".format(*bounds, rng.choice([-3, -1, 2])), ":"]
        return rng.choice([*slices, str(rng.randint(-3, 2)), "i", "i:i + 2", "row", "column", "[2, -3]"])

    items = [item() for _ in range(rng.randint(1, 3))]
    for extra in rng.sample(["None", "...", "None"], rng.randint(0, 2)):
        items.insert(rng.randint(0, len(items)), extra)
    return ", ".join(items)


def test_random_subscripts(loads, device):
    rng = random.Random(0)
    subscripts = [random_subscript(rng) for _ in range(300 if device == "reference" else 25)]
    lines = [
        f"part = x[{each}]; stored = added = x; stored[{each}] = -part; added[{each}] += part\n"
        "results += [[part, stored, added]]\n"
        for each in subscripts
    ]
    x = np.arange(60).reshape(3, 4, 5)
    names = {"x": x, "i": np.int64(1), "row": np.int32([-1, 2]), "column": np.uint8([[0], [1], [0]])}
    model = loads(f"graph f(x, i, row, column) {{\nresults = []\n{''.join(lines)}return results\n}}")
    for subscript, actual in zip(subscripts, model.f(**names), strict=True):
        index = eval(f"np.s_[{subscript}]", {"np": np, **names})
        stored, added = x.copy(), x.copy()
        stored[index] = -x[index]
        np.add.at(added, index, x[index])
        for pair in zip(actual, (x[index], stored, added)):
            assert_array_equal(*pair, subscript, strict=True)


def test_repeats_and_run_time_bounds(device):
    check_all(
        {
            "x[[0, 0, 2]] = [7, 8, 9]; return x": [8, 2, 9],
            "x[[0, 0, -3]] += x; return x": [7, 2, 3],
            "x[[1, 1]] -= 1; return x": [1, 0, 3],
            "y = zeros([2], bool); y[[1, 1]] += [True, False]; return y": [False, True],
            "y = arange(9); return y[i * 3:(i + 1) * 3], y[2 * i + 2:2 * i:-1]": [[3, 4, 5], [4, 3]],
            "y = arange(9); at = cast(x[2], i32); end = at + 2; return y[at:end]": [3, 4],
            "y = zeros([4]); for k in range(2) { y[2 * k:2 * k + 2] = k + 1 }; return y": [1, 1, 2, 2],
            "return x[-i], x[i:i].shape, x[argmax(x)], x[[]].shape, x[range(2)]": [3, [0], 3, [0], [1, 2]],
            "y = arange(9); return y[-i - 2:-i], y[-i:-i - 3:-1], y[-i - 8:-i - 7]": [[6, 7], [8, 7, 6], [0]],
            "y = zeros([5]); for k in range(1, 3) { y[-k - 2:-k] += k }; return y": [0, 2, 3, 1, 0],
            "return zeros([2, 0, 3])[i, :, 0].shape": [0],
            "y = arange(9); return y[y > 6], y[:i], y[i:3 * i]": [[7, 8], [0], [1, 2]],
        },
        device,
    )


@each_of(
    {
        "return x[3]": "index 3 is out of range for axis 0 of f32[3]",
        "return x[[0, -4]]": "index -4 is out of range",
        "return x[0, 0]": "too many indices",
        "return x[..., ...]": "only once",
        "return x[::0]": "cannot be 0",
        "return x[3 / 3]": "'//'",
        "return x[x[0]]": "cast(i, i64)",
        "return x[i:i + 4]": "longer than axis 0",
        "return eye(3)[[0, 1], [0, 1, 2]]": "do not broadcast",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)


@each_of(
    {
        "return x[i + 2]": "index 3 is out of range for axis 0 of f32[3]",
        "x[arange(2) - 4 * i] += 1; return x": "index -4 is out of range",
        "return zeros([0, 3])[i]": "index 1 is out of range for axis 0 of f32[0, 3]",
        "y = zeros([3, 0]); y[0, i] = 1; return y": "index 1 is out of range for axis 1",
        "return x[i + 1:i + 3]": "a slice of 2 from index 2",
        "return x[i - 2:i]": "a slice of 2 from index -1",
        "return x[-i - 3:-i - 1]": "a slice of 2 from index -4",
        "return cross_entropy(x, i + 2)": "label 3",
        "unused = take(x, i + 5)": "index 6",
    }
)
def test_out_of_range_at_run_time(device, snippet, expected):
    refused(snippet, expected, mlgraph.RunError, device)
