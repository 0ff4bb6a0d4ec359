"""Checks generated elementwise work on halves against NumPy, to the bit. For a long run:

python tests/differential/halves.py FIRST_SEED COUNT [DEVICES]

Every operation here is one that f32 rounds correctly, so nothing that fusion, folding or a schedule does
may change a bit. The other testers run some of their programs in halves too, with the helpers here.
"""

import random
import re
import sys
import traceback

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.core.elements import describe, dtype_of, is_float
from mlgraph.transforms.pipeline import optional_rewrites

HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}

# Each as the program and as NumPy spell it. `r` rounds to the half type, and `R` to the other one.
FORMS = [
    *((f"({{0}} {symbol} {{1}})", f"r({{0}} {symbol} {{1}})") for symbol in "++--**/"),
    *((f"({{0}} {symbol} {{n}})", f"r({{0}} {symbol} r({{n}}))") for symbol in "+*/"),
    ("({n} - {0})", "r(r({n}) - {0})"),
    ("({0} ** 2)", "r({0} * {0})"),
    ("({0} ** -1)", "r(1 / {0})"),
    ("({0} * t + {n} * t)", "r(r({0} * t) + r({n} * t))"),
    ("sqrt(abs({0}))", "r(sqrt(abs({0})))"),
    ("rsqrt(abs({0}))", "r(1 / sqrt(abs({0})))"),
    ("floor(-{0})", "floor(-{0})"),
    ("where({0} < {n}, {1}, {0})", "where({0} < r({n}), {1}, {0})"),
    ("where({0} > {1}, {n}, {0})", "where({0} > {1}, r({n}), {0})"),
    ("cast(cast({0}, f32) * {n} + 0 * {1}, HALF)", "r({0} * float32({n}) + r(0 * {1}))"),
    ("cast(cast({0}, OTHER), HALF)", "r(R({0}))"),
    ("cast(cast({0}, OTHER) * {1}, HALF)", "r(R({0}) * {1})"),
    *((each, each) for each in ("{0}[::-1]", "roll({0}, 1, 1)", "reshape({0}.T, {0}.shape)")),
    ("({0} + {1}[:, :1])", "r({0} + {1}[:, :1])"),
    ("({0} * {1}[t % rows])", "r({0} * {1}[t % rows])"),
    ("({0} - max(abs({1}), axis=1, keepdims=True))", "r({0} - max(abs({1}), axis=1, keepdims=True))"),
]


def retyped(text, dtypes):
    """With each float type in `dtypes` replaced, but for those whose bits are read."""
    return re.sub(r"\bf(32|64)\b(?!\), [iu]\1\) % 7)", lambda found: dtypes.get(found[0], found[0]), text)


def declared(text, graph, arguments):
    """A parameter without a type would widen a half."""
    parameters = ", ".join(f"{name}: {describe(dtype_of(x.dtype), x.shape)}" for name, x in arguments.items())
    return re.sub(rf"graph {graph}\(.*\) {{", f"graph {graph}({parameters}) {{", text, count=1)


def assert_near(actual, expected, half, roundings, who):
    """Within so many of the half's spacings at each tensor's largest element."""
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        what = f"value {number} in {half}, with {who}"
        assert ours.shape == theirs.shape, what
        if not is_float(dtype_of(theirs.dtype)):
            assert_array_equal(ours, theirs, what)
            continue
        ours, theirs = ours.astype("d"), theirs.astype("d")
        spacing = float(ml_dtypes.finfo(HALVES[half]).eps) * np.abs(theirs[np.isfinite(theirs)]).max(
            initial=1
        )
        assert_allclose(ours, theirs, 0, roundings * spacing, err_msg=what)


def _statements(draw):
    """The lines of a body, in the program and in Python."""

    def expression(depth):
        if not depth:
            return [draw.choice("xyz")] * 2
        operands = [expression(draw.randrange(depth)) for _ in range(2)]
        number = draw.choice([0.1, 1 / 3, 0.9, 1, 2, 3, 1e-3, 257])
        return [form.format(*each, n=number) for form, each in zip(draw.choice(FORMS), zip(*operands))]

    def assignments(indent):
        targets = [draw.choice(["x", "y", "z", "z", "z"]) for _ in range(draw.randint(1, 4))]
        return [[f"{indent}{name} = {each}" for each in expression(4)] for name in targets]

    head = f"for t in range({draw.randint(1, 5)})"
    loop = [[f"{head} {{", f"{head}:"], *assignments(" "), ["}", ""]]
    return zip(*[["t = 1"] * 2, *assignments(""), *loop * draw.randrange(2)])


def check(seed, devices):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    half, other = draw.sample(list(HALVES), 2)
    shape = draw.choice([1, 3, 17, 130]), draw.choice([2, 5, 16, 67])
    arguments = {
        name: (rng.normal(size=shape) * 4 ** rng.normal(size=shape)).astype(HALVES[half]) for name in "xyz"
    }
    body, python = ("\n".join(lines) for lines in _statements(draw))
    text = f"const rows = {shape[0]}\ngraph f() {{\n{body}\nreturn x, y, z\n}}"
    text = declared(text.replace("HALF", half).replace("OTHER", other), "f", arguments)
    disable = draw.sample(sorted(optional_rewrites()), draw.choice([0, 0, 1, 3]))

    underflows = []  # f32 may flush those, and so may bf16

    def rounding(dtype):
        def rounded(x):
            underflows.append(((x != 0) & (np.abs(x) < 1e-37)).any())
            return np.asarray(x, "f").astype(HALVES[dtype]).astype("f")

        return rounded

    names = vars(np) | {"r": rounding(half), "R": rounding(other), "rows": shape[0]}
    names |= {name: each.astype("f") for name, each in arguments.items()}
    with np.errstate(all="ignore"):
        exec(python, names)
    for device in [] if any(underflows) else devices:
        for name, ours in zip("xyz", mlgraph.loads(text, device, disable=disable).f(**arguments)):
            assert ours.dtype == HALVES[half], text
            assert_array_equal(ours.astype("f"), names[name], f"{name} on {device} without {disable}\n{text}")
    return not any(underflows)


if __name__ == "__main__":
    first, count, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for seed in range(first, first + count):
        try:
            check(seed, (sys.argv[3:] or ["reference,cpu,emulator"])[0].split(","))
        except Exception:
            failures += 1
            print(f"seed {seed}:\n{traceback.format_exc(limit=-4)}", flush=True)
    sys.exit(f"{failures} failed" if failures else None)
