"""Checks generated convolutions and their derivatives against NumPy. For a long run:

python tests/differential/convolutions.py FIRST_SEED COUNT [DEVICES]

The elements are small integers, so every order of a sum gives the same bits, and a half is that sum
rounded. One may be NaN, which must reach its own windows and no others. The CPU that a program is
tiled for is drawn too.
"""

import random
import sys
import traceback
from math import prod
from typing import NamedTuple
from unittest import mock

import numpy as np
from halves import HALVES, declared
from numpy.testing import assert_array_equal

import mlgraph
from mlgraph.api import devices

MOST_WORK = {"reference": 3e6, "cpu": 3e7, "emulator": 5e5, "gpu": 3e7}
LENGTHS = {1: [5, 40, 300, 5000], 2: [4, 9, 30, 80], 3: [4, 9, 16]}
INPUTS = {"x": lambda x: x, "2 * x + 1": lambda x: 2 * x + 1, "flip(x, -1)": lambda x: x[..., ::-1]}
TARGETS = [
    {},
    {},
    {"vector_bytes": 16},
    {"vector_bytes": 32, "vector_registers": 16},
    {"cache_bytes": 1 << 18},
]


class Layer(NamedTuple):
    """Of the plain convolution, even if the program has its transpose."""

    images: int
    groups: int
    channels: int
    outputs: int
    sizes: list
    taps: list
    stride: list
    padding: list
    dilation: list

    @property
    def room(self):
        axes = zip(self.sizes, self.padding, self.taps, self.dilation)
        return [size + 2 * padding - (taps - 1) * dilation - 1 for size, padding, taps, dilation in axes]

    @property
    def positions(self):
        return [room // stride + 1 for room, stride in zip(self.room, self.stride)]

    @property
    def shapes(self):
        """Of the input, the filter and the result."""
        images, groups, channels, outputs, sizes, taps = self[:6]
        return (
            (images, groups * channels, *sizes),
            (groups * outputs, channels, *taps),
            (images, groups * outputs, *self.positions),
        )

    def missing(self, x=None, w=None, y=None):
        """The derivative of `sum(y * conv(x, w))` by the one that is not given."""
        which = [x is None, w is None, y is None].index(True)
        x, w, y = (np.zeros(shape) if each is None else each for each, shape in zip((x, w, y), self.shapes))
        padded = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in self.padding)])
        grouped = [each.reshape(len(each), self.groups, -1, *each.shape[2:]) for each in (padded, y)]
        filters = w.reshape(self.groups, self.outputs, self.channels, *self.taps)
        for tap in np.ndindex(*self.taps):
            axes = zip(tap, self.dilation, self.stride, self.positions)
            parts = grouped[0][..., *(slice(k * d, k * d + n * s, s) for k, d, s, n in axes)]
            operands, space = [parts, filters[..., *tap], grouped[1]], "xyz"[: len(tap)]
            labels = [f"ngc{space}", "goc", f"ngo{space}"]
            target, label = operands.pop(which), labels.pop(which)
            target += np.einsum(f"{','.join(labels)}->{label}", *operands)
        inside = (slice(each, each + size) for each, size in zip(self.padding, self.sizes))
        return [padded[..., *inside], w, y][which]


def draw_layer(draw, most):
    while True:
        rank = draw.choice([1, 2, 2, 2, 3])
        sizes = [draw.randint(1, draw.choice(LENGTHS[rank])) for _ in range(rank)]
        counts = [1, 2, 3, 5, 13, 37], [1, 1, 1, 2, 5], [1, 2, 3, 8, 37, 70], [1, 2, 3, 7, 16, 70, 130]
        taps = [draw.choice([1, 2, 3, 3, 4, 5, 7, draw.randint(1, size)]) for size in sizes]
        steps = [1, 1, 1, 1, 2, 2, 3, 5], [0, 0, 1, 1, 2, 3, 9], [1, 1, 1, 1, 1, 2, 3, 11]
        layer = Layer(*map(draw.choice, counts), sizes, taps, *(draw.choices(each, k=rank) for each in steps))
        work = prod(layer[:4]) * prod(layer.positions) * prod(taps)
        if min(layer.room) >= 0 and most / 1000 < work < most and max(map(prod, layer.shapes)) < most / 8:
            return layer


def draw_case(seed, device):
    """The text, the arguments, the results, and the facts of the CPU."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    layer, dtype = draw_layer(draw, MOST_WORK[device]), draw.choice("ffd")
    x, w, y = (rng.integers(-2, 3, shape).astype(float) for shape in layer.shapes)
    rank, formula = len(layer.sizes), draw.choice(list(INPUTS))
    options = ", ".join(
        f"{name}={getattr(layer, name)}" for name in ("stride", "padding", "dilation", "groups")
    )
    extra = [room % stride for room, stride in zip(layer.room, layer.stride)]
    use, missing = draw.choice(["gradient", "gradient", "transposed", "second", "jvp", "vmap"]), layer.missing
    if use == "gradient":
        if draw.random() < 0.5:
            x.flat[draw.randrange(x.size)] = np.nan
        body = f"u = {formula}; z = f(u, w); return [relu(z) + y] + vjp(z, [u, w], y)"
        u = INPUTS[formula](x)
        results = [np.maximum(missing(u, w), 0) + y, missing(w=w, y=y), missing(x=u, y=y)]
    elif use == "transposed":
        body = f"z = conv_transpose{rank}d(y, w, {options}, output_padding={extra})\n"
        body += "return [z] + vjp(z, [y, w], x)"
        results = [missing(w=w, y=y), missing(x, w), missing(x=x, y=y)]
    elif use == "second":
        body = "return vjp(vjp(f(x, w), w, y), [x, y], w) + [vjp(vjp(f(x, w), x, y), w, x)]"
        results = [missing(w=w, y=y), missing(x, w), missing(x=x, y=y)]
    elif use == "jvp":
        body, results = "return [jvp(f(x, w), [x, w], [x + 1, -w])]", [missing(x * 0 + 1, w)]
    else:
        axes = draw.choice([[0, None], [None, 0], [0, 0]])
        stacks = [each if axis is None else f"stack([{each}, 1 - {each}])" for each, axis in zip("xw", axes)]
        body = f"return [vmap(f, {axes})({', '.join(stacks)})]"
        second = (each if axis is None else 1 - each for each, axis in zip((x, w), axes))
        results = [np.stack([missing(x, w), missing(*second)])]
    text = f"graph f(x, w) {{ return conv{rank}d(x, w, {options}) }}\ngraph main(x, w, y) {{ {body} }}"
    facts, half = draw.choice(TARGETS), draw.choice([*HALVES, None, None, None, None])
    if half:
        dtype, text = (
            HALVES[half],
            declared(text, "main", {n: a.astype(HALVES[half]) for n, a in zip("xwy", (x, w, y))}),
        )
        if use == "gradient":
            results[0] = _rounded(results[0] - y, dtype) + y
        if use == "jvp":
            results = [_rounded(missing(x + 1, w), dtype) - _rounded(missing(x, w), dtype)]
        results = [_rounded(each, dtype) for each in results]
    return text, [each.astype(dtype) for each in (x, w, y)], results, facts


def _rounded(x, dtype):
    with np.errstate(over="ignore"):
        return x.astype(dtype).astype(float)


def check(seed, device):
    text, arguments, expected, facts = draw_case(seed, device)
    usual = devices.host_target
    with mock.patch.object(devices, "host_target", lambda device: usual(device)._replace(**facts)):
        results = mlgraph.loads(text, device).main(*arguments)
    for ours, theirs in zip(results, expected, strict=True):
        assert_array_equal(
            ours.astype(float), theirs, f"{text}\non {[each.shape for each in arguments]} for {facts}"
        )


if __name__ == "__main__":
    first, count, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for seed in range(first, first + count):
        for device in (sys.argv[3:] or ["reference,cpu,emulator"])[0].split(","):
            try:
                check(seed, device)
            except Exception:
                failures += 1
                print(f"seed {seed} on {device}:\n{traceback.format_exc()}", flush=True)
    sys.exit(f"{failures} failed" if failures else None)
