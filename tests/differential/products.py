"""Checks generated products of halves, and under `precision`, against NumPy. For a long run:

python tests/differential/products.py FIRST_SEED COUNT [DEVICES]

The elements are small integers, which every format holds, so each sum is exact and is rounded once. One may
be NaN, which must reach its own row or column and no other. The GPU is drawn too: a small one gets large
tiles and cuBLAS from small shapes, and an old one the plain schedule.
"""

import os
import random
import sys
import traceback
from unittest import mock

import numpy as np
from convolutions import Layer
from numpy.testing import assert_array_equal

import mlgraph
from mlgraph.api import devices
from mlgraph.core.elements import NUMPY_TYPES

FORMATS = [
    ("f16", "exact"),
    ("bf16", "exact"),
    ("bf16", "tf32"),
    ("f32", "tf32"),
    ("f32", "tf32"),
    ("f32", "bf16"),
]
TARGETS = [
    {},
    {"multiprocessors": 1},
    {"multiprocessors": 1},
    {"multiprocessors": 4},
    {"gpu_architecture": 75},
]
# How an operand is made: the shape to give for some rows and columns, the text, and its meaning.
OPERANDS = [
    (lambda r, c: (r, c), "{}", lambda x: x),
    (lambda r, c: (c, r), "{}.mT", lambda x: x.mT),
    (lambda r, c: (r + 8, c + 8), "{}[..., 8:, 8:]", lambda x: x[..., 8:, 8:]),
    (lambda r, c: (c + 1, r + 3), "{}[..., 1:, 2:-1].mT", lambda x: x[..., 1:, 2:-1].mT),
    (lambda r, c: (r, 2 * c), "{}[..., ::-1, ::2]", lambda x: x[..., ::-1, ::2]),
    (lambda r, c: (r, c), "(2 * {} - 1)", lambda x: 2 * x - 1),
    (lambda r, c: (c, r), "abs({}).mT", lambda x: abs(x).mT),
    (lambda r, c: (r, c), "roll({}, 3, -1)", lambda x: np.roll(x, 3, -1)),
]


def draw_size(draw):
    return draw.choice([draw.randint(2, 150), 8 * draw.randint(2, 20), 32 * draw.randint(1, 8)])


def draw_product(draw, integers, rounded):
    rows, columns, depth = draw_size(draw), draw_size(draw), draw_size(draw) * draw.choice([1, 1, 1, 5])
    batch = draw.choice([(), (), (2,), (3,)])
    left, right = draw.choices(OPERANDS, [3, 3, *[1] * 6], k=2)
    x = integers(batch + left[0](rows, depth))
    w, y = integers(draw.choice([batch, ()]) + right[0](depth, columns)), integers((*batch, rows, columns))
    if draw.random() < 0.3:
        draw.choice([x, w]).flat[-1] = np.nan
    a, b = left[2](x), right[2](w)
    start = f"a = {left[1].format('x')}; b = {right[1].format('w')}; return "
    uses = {
        "[a @ b]": lambda: [rounded(a @ b)],
        "[relu(matmul(a, b, dtype=f32)) + y]": lambda: [np.maximum(a @ b, 0) + y],
        "[(a @ b).mT, (a @ b) * y]": lambda: [rounded(a @ b).mT, rounded(rounded(a @ b) * y)],
        "vjp(a @ b, [a, b], y)": lambda: [
            rounded(y @ b.mT),
            rounded((a.mT @ y).reshape(-1, *b.shape).sum(0)),
        ],
        "[jvp(a @ b, b, -b)]": lambda: [rounded(-a @ b)],
        "[vmap(lambda c: a @ c)(stack([b, -b]))]": lambda: [rounded(np.stack([a @ b, -a @ b]))],
    }
    use = draw.choice(list(uses))
    return start + use, (x, w, y), uses[use]()


def draw_convolution(draw, integers, rounded):
    rank = draw.choice([1, 2, 2])
    counts = draw.randint(1, 3), draw.choice([1, 1, 2]), draw.choice([3, 16, 21]), draw.choice([16, 19, 40])
    sizes = [draw.randint(9, 120 if rank == 1 else 16) for _ in range(rank)]
    layer = Layer(
        *counts, sizes, *(draw.choices(x, k=rank) for x in ([1, 2, 3, 3], [1, 1, 2], [0, 1, 2], [1, 1, 2]))
    )
    x, w, y = map(integers, layer.shapes)
    options = ", ".join(
        f"{name}={getattr(layer, name)}" for name in ("stride", "padding", "dilation", "groups")
    )
    results = layer.missing(x, w), layer.missing(w=w, y=y), layer.missing(x=x, y=y)
    return (
        f"z = conv{rank}d(x, w, {options}); return [z] + vjp(z, [x, w], y)",
        (x, w, y),
        list(map(rounded, results)),
    )


def check(seed, device):
    """Gives the kinds of the plan's kernels."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    (dtype, precision), facts = draw.choice(FORMATS), draw.choice(TARGETS)
    body, arguments, expected = draw.choice([draw_product] * 3 + [draw_convolution])(
        draw,
        lambda shape: rng.integers(-2, 3, shape).astype(float),
        lambda x: x.astype(NUMPY_TYPES[dtype]).astype(float),
    )
    parameters = ", ".join(f"{name}: {dtype}{list(x.shape)}" for name, x in zip("xwy", arguments))
    text, usual = f"graph main({parameters}) {{ {body} }}", devices.host_target
    arguments = [each.astype(NUMPY_TYPES[dtype]) for each in arguments]
    options = {"precision": precision, "disable": draw.choice([(), "use-cublas"])}
    with (
        mock.patch.object(devices, "host_target", lambda device: usual(device)._replace(**facts)),
        mock.patch.dict(os.environ, MLGRAPH_EMULATOR=draw.choice(["", "reverse"])),
    ):
        main = mlgraph.loads(text, device, **options).main
        for ours, theirs in zip(main(*arguments), expected, strict=True):
            assert_array_equal(ours.astype(float), theirs, f"{text}\nwith {options} for {facts}")
        return {each["kind"] for each in main.explain(*arguments).to_dict()["kernels"]}


if __name__ == "__main__":
    first, count, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for seed in range(first, first + count):
        for device in (sys.argv[3:] or ["emulator"])[0].split(","):
            try:
                check(seed, device)
            except Exception:
                failures += 1
                print(f"seed {seed} on {device}:\n{traceback.format_exc()}", flush=True)
    sys.exit(f"{failures} failed" if failures else None)
