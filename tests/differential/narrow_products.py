"""Checks generated products of a few vectors with a matrix, on the CPU, against NumPy. For a long run:

python tests/differential/narrow_products.py FIRST_SEED COUNT

The elements are small integers, so each sum is exact in any order. One may be NaN, which must reach its own
row or column and no other. The width of the vectors and the number of threads are drawn too.
"""

import random
import sys
import traceback
from unittest import mock

import numpy as np
from numpy.testing import assert_array_equal
from products import OPERANDS

import mlgraph
from mlgraph.api import devices
from mlgraph.core.elements import NUMPY_TYPES

TARGETS = [
    {"vector_bytes": 16, "vector_registers": 16},
    {"vector_bytes": 16, "vector_registers": 32},
    {"vector_bytes": 32, "vector_registers": 16},
    {"vector_bytes": 64, "vector_registers": 32},
    {"vector_bytes": 64, "vector_registers": 32},
]
# These leave the rows contiguous, so the `dots` schedule reads them where they lie.
IN_PLACE = [
    (lambda r, c: (2 * r, c + 3), "{}[..., ::-2, 1:-2]", lambda x: x[..., ::-2, 1:-2]),
    (lambda r, c: (1, c), "broadcast_to({}, {})", None),
]


def draw_operand(draw, integers, name, batch, rows, depth):
    shape, text, meaning = draw.choices(OPERANDS + IN_PLACE, [8, 2, 2, 1, 1, 1, 1, 1, 3, 1])[0]
    given = integers(batch + shape(rows, depth))
    if draw.random() < 0.15:
        given.flat[-1] = np.nan
    value = meaning(given) if meaning else np.broadcast_to(given, (*batch, rows, depth))
    return given, text.format(name, list(value.shape)), value


def draw_product(draw, integers, rounded):
    vectors = draw.choice([1, draw.randint(2, 8), draw.randint(2, 40)])
    rows = draw.choice([draw.randint(2, 70), draw.randint(64, 700), 64 * draw.randint(1, 20)])
    depth = draw.choice([draw.randint(2, 600), 4 * draw.randint(1, 64), *[16 * draw.randint(1, 80)] * 3])
    if draw.random() < 0.05:
        rows, depth = rows % 80 + 2, 16 * draw.randint(200, 2000)
    batch = draw.choice([(), (), (), (2,), (3,)])
    x, left, a = draw_operand(draw, integers, "x", draw.choice([batch, batch, ()]), vectors, depth)
    w, right, b = draw_operand(draw, integers, "w", draw.choice([batch, ()]), rows, depth)
    exact = a @ b.mT
    y, z = integers(exact.shape), rounded(exact)
    uses = {
        "return [a @ b.mT]": lambda: [z],
        "return [b @ a.mT]": lambda: [z.mT],
        "return [relu(matmul(a, b.mT, dtype=f32)) + cast(y, f32)]": lambda: [np.maximum(exact, 0) + y],
        "z = a @ b.mT; return [z.mT, z * y]": lambda: [z.mT, rounded(z * y)],
        "return [exp(-1000 * abs(a @ b.mT - y)) + y]": lambda: [np.where(z == z, z == y, z) + y],
        "return [max(a @ b.mT, axis=-1)]": lambda: [z.max(-1)],
        "return [vmap(lambda c: c @ b.mT)(stack([a, -a]))]": lambda: [np.stack([z, -z])],
        "return [layer(a, b, y), layer(-a, b, y)]": lambda: [rounded(z + y), rounded(y - z)],
        "for i in range(n) { y = maximum(y, (a - cast(i, a.dtype)) @ b.mT) }; return [y]": lambda: [
            np.maximum(np.maximum(y, z), rounded((a - 1) @ b.mT))
        ],
    }
    use = draw.choice(list(uses))
    return f"a = {left}; b = {right}; {use}", (x, w, y), uses[use]()


def check(seed):
    """Gives the kinds of the plan's kernels."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    dtype, facts = draw.choice(["f16", "bf16", "f32", "f64"]), draw.choice(TARGETS)
    body, arguments, expected = draw_product(
        draw,
        lambda shape: rng.integers(-2, 3, shape).astype(float),
        lambda x: x.astype(NUMPY_TYPES[dtype]).astype(float),
    )
    parameters = ", ".join(f"{name}: {dtype}{list(x.shape)}" for name, x in zip("xwy", arguments))
    text = f"graph layer(a, b, y) {{ return a @ b.mT + y }}\ngraph main({parameters}, n: i64) {{ {body} }}"
    arguments, usual = [*(each.astype(NUMPY_TYPES[dtype]) for each in arguments), 2], devices.host_target
    options = {"threads": draw.choice([1, 2, 5]), "disable": draw.choice([(), "mlg-inline"])}
    with mock.patch.object(devices, "host_target", lambda device: usual(device)._replace(**facts)):
        main = mlgraph.loads(text, "cpu", **options).main
        for ours, theirs in zip(main(*arguments), expected, strict=True):
            assert_array_equal(ours.astype(float), theirs, f"{text}\nwith {options} for {facts}")
        return {each["kind"] for each in main.explain(*arguments).to_dict()["kernels"]}


if __name__ == "__main__":
    first, count, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception:
            failures += 1
            print(f"seed {seed}:\n{traceback.format_exc()}", flush=True)
    sys.exit(f"{failures} failed" if failures else None)
