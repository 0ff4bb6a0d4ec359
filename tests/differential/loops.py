"""Checks generated loops over a batch of rows: what sinking, splitting and chunks work on. For a long run:

python tests/differential/loops.py FIRST_SEED COUNT [DEVICES]

The rows lie on any axis, and now and then a statement mixes them. NumPy is the oracle for values. Gradients
are checked against central differences of NumPy's values, and then against `reference`.
"""

import random
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
from halves import HALVES, assert_near, declared, retyped

import mlgraph
from mlgraph.transforms.loops import layout, split

FUNCTIONS = "sin tanh abs sum mean max argmax cumsum concatenate stack where maximum minimum zeros arange all"


class _Generator:
    """`x` and `y` have rows and a width, `u` has rows alone, and all rows share `c`, `v` and `k`."""

    def __init__(self, chooser):
        self.pick, self.chance = chooser.choice, chooser.random
        self.rows, self.width = self.pick([1, 3, 9, 40, 70, 130]), self.pick([2, 3, 5, 12, 40])
        self.steps, self.axis = self.pick([2, 7, 12, 23]), self.pick([0, 1, 1])  # the axis of the width
        self.has_gradient, self.mixes = self.chance() < 0.3, self.chance() < 0.25
        self.lines, self.depth, self.counters = [], 1, ["t"]

    def along(self, index):
        return f"[:, {index}]" if self.axis else f"[{index}]"

    def across(self, index):
        return f"[{index}]" if self.axis else f"[:, {index}]"

    def spread(self, rows):
        return f"({rows})[:, None]" if self.axis else rows

    def chosen(self):
        """One element of each row."""
        at, rows = f"(argmax(x + ramp, axis={self.axis}) + k) % {self.width}", f"arange({self.rows})"
        return f"[{rows}, {at}]" if self.axis else f"[{at}, {rows}]"

    def position(self):
        moving = f"({self.pick(self.counters)} + k) % {self.width}"
        return self.pick([0, self.width - 1, moving, "p[t]"])

    def scalar(self):
        return self.pick(["c", "0.5", "v[1]", "v[t % 3]", "sum(v)", "signal[t]"])

    def narrow(self):
        x = self.pick("xy")
        return self.pick(
            [
                "u",
                f"{x}{self.along(self.position())}",
                f"{self.pick(['sum', 'mean', 'max'])}({x}, axis={self.axis})",
                f"{x}{self.chosen()}",
                f"sum(x * y, axis={self.axis})",
                f"0.1 * u * (argmax({x} + ramp, axis={self.axis}) == 1)",
                f"table[(arange({self.rows}) + k) % 5]",
            ]
        )

    def wide(self):
        x, axis = self.pick("xy"), self.axis
        ways = [
            x,
            f"{x} * {self.spread(self.narrow())}",
            f"{x} @ w" if axis else f"w @ {x}",
            f"{x}{self.along('::-1')}",
            f"concatenate([{x}{self.along('1:')}, y{self.along(':1')}], axis={axis})",
            f"0.2 * cumsum({x}, axis={axis})",
            f"{x} - {self.spread(f'mean({x}, axis={axis})')}",
            f"where(x > 0.1, y, {self.scalar()} * x)",
            f"{x}{self.along('order')}",
            "start",
        ]
        mixing = [f"{x}{self.across('::-1')}", f"{x} - mean({x})", f"{x} * {x}{self.across('0:1')}"]
        return self.pick(ways + mixing * self.mixes)

    def line(self, text):
        self.lines.append((self.depth, text))

    @contextmanager
    def block(self, head):
        self.line(f"{head} {{")
        self.depth += 1
        yield
        self.statements(self.pick([1, 2]))
        self.depth -= 1
        self.line("}")

    def statements(self, count):
        for _ in range(count):
            if self.depth < 4 and self.chance() < 0.3:
                self.control()
            else:
                self.line(self.assignment())

    def assignment(self):
        x, at = self.pick("xy"), self.along(self.position())
        return self.pick(
            [
                f"{x} = 0.6 * {x} + 0.3 * sin({self.wide()})",
                f"{x} = 0.6 * {self.pick('xy')} + 0.3 * tanh({self.wide()})",
                "x, y = y, x",
                f"u = 0.5 * u + 0.3 * sin({self.narrow()} + {self.scalar()})",
                f"{x}{at} = 0.5 * sin({self.narrow()})",
                f"{x}{self.along('pairs[t]')} *= 0.9",
                f"y{self.chosen()} {self.pick(['=', '+='])} 0.1 * sin({self.narrow()})",
                f"c = 0.5 * c + 0.3 * sin({self.scalar()})",
                f"v[{self.pick(['0', 'k % 3'])}] = 0.5 * sin({self.scalar()})",
                "v = 0.9 * v[::-1]",
                "k = (3 * k + 1) % 7",
                f"trail[t] = {self.narrow()}",
                f"log[t] += {self.pick([self.scalar(), f'max({x})', 'sum(u)'])}",
                f"total += mean({x} * {x})",
                f"gram += {'x.T @ y' if self.axis else 'x @ y.T'}",
                f"assert all({x}{self.along(0)} < 1e6)",
            ]
        )

    def control(self):
        name = f"i{len(self.lines)}"
        kind = self.pick(["if", "for", *["count", "while"] * (not self.has_gradient)])
        if kind == "if":
            with self.block(f"if {self.pick(['k % 2 == 0', 'c > 0.1', 't > 3'])}"):
                pass
            if self.chance() < 0.5:
                self.lines.pop()
                with self.block("} else"):
                    pass
        elif kind == "while":
            self.line(f"{name} = k % 2")
            with self.block(f"while {name} < t % 4"):
                self.line(f"{name} = {name} + 1")
        else:
            with self.block(f"for {name} in range({self.pick([1, 3]) if kind == 'for' else 'k % 4 - 1'})"):
                self.line(f"c = 0.9 * c + 0.01 * {name}")

    def program(self):
        rows, width, steps = self.rows, self.width, self.steps
        self.line("x, y, u, c, v, k = start, 0.5 * start, first, signal[0], signal[:1] * table[:3], p[0]")
        self.line(f"trail, log, total = zeros([{steps}, {rows}], f64), zeros([{steps}], f64), 0 * c")
        self.line(f"gram = zeros([{width}, {width}], f64)")
        with self.block(
            f"for t in range({steps if self.has_gradient else self.pick([steps, steps, 'count'])})"
        ):
            self.statements(self.pick([1, 3, 5]))
        results = "x, y, u, c, v, trail, log, total, gram"
        self.line(f"loss = {' + '.join(f'sum(sin({each}))' for each in results.split(', '))}")
        self.results = f"{results}, k, loss"

    def arguments(self, rng):
        shape = (self.rows, self.width) if self.axis else (self.width, self.rows)
        return {
            "start": rng.normal(size=shape),
            "first": rng.normal(size=self.rows),
            "w": rng.normal(size=(self.width, self.width)) / self.width,
            "signal": rng.normal(size=self.steps),
            "table": rng.normal(size=5),
            "ramp": 1e-3 * rng.normal(size=shape),
            "p": rng.integers(0, self.width, self.steps),
            "pairs": np.array([rng.permutation(self.width)[:2] for _ in range(self.steps)]),
            "order": rng.integers(0, self.width, self.width),
            "count": np.array(self.steps - 1),
        }


def _as_python(depth, text):
    """Tensors are values, so each assignment copies."""
    text = text.removeprefix("} ").replace(" {", ":")
    target, equals, value = text.partition(" = ")
    if equals and "[" not in target:
        text = f"{target} = copied(({value}))"
    return "" if text == "}" else "    " * depth + text


def _in_numpy(generator, arguments):
    names = {name: getattr(np, name) for name in FUNCTIONS.split()} | {"f64": np.float64}
    names["copied"] = lambda x: tuple(map(np.array, x)) if isinstance(x, tuple) else np.array(x)
    body = "\n".join(_as_python(*each) for each in generator.lines)
    exec(f"def main({', '.join(arguments)}):\n{body}\n    return {generator.results}", names)
    return names["main"]


def check(seed, devices):
    """Returns how the loops were run."""
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    generator = _Generator(chooser)
    generator.program()
    arguments, variables = generator.arguments(rng), ["start", "first", "w", "signal"]
    gradients = f", grad(loss + sum(w) + sum(first), [{', '.join(variables)}])" * generator.has_gradient
    body = "\n".join("    " * depth + text for depth, text in generator.lines)
    head = f"default f64\ngraph main({', '.join(arguments)})"
    text = f"{head} {{\n{body}\n    return {generator.results}{gradients}\n}}"
    chunk, stack = chooser.choice([200, 4000, layout.LONGEST_CHUNK]), chooser.choice([20_000, 1 << 22])
    half = chooser.choice([*HALVES, None, None, None, None])
    try:
        in_numpy = _in_numpy(generator, arguments)
        expected, ways = list(in_numpy(**arguments)), set()
        if generator.has_gradient:
            found = mlgraph.loads(text, device="reference").main(**arguments)[-1]
            _check_slope(in_numpy, arguments, dict(zip(variables, found)), rng)
            expected += found
        if half:  # which leaves NumPy's path at the first comparison that rounding turns
            arguments = {n: x.astype(HALVES[half]) if x.dtype == float else x for n, x in arguments.items()}
            text = declared(retyped(text.removeprefix("default f64"), {"f64": half}), "main", arguments)
            expected = _flat(mlgraph.loads(text, device="reference").main(**arguments))
        with (
            mock.patch.object(layout, "LONGEST_CHUNK", chunk),
            mock.patch.object(split, "STACK_BYTES", stack),
        ):
            for device in devices:
                main = mlgraph.loads(text, device=device).main
                _compare(_flat(main(**arguments)), expected, half, device)
                report = main.explain(**arguments).to_dict()
                ways |= {each["kind"] for each in report["kernels"] if each["kind"].startswith("loop")}
                ways |= {"chunks" for each in report["loops"] if "chunks" in each["why"]}
                ways |= {"split" for each in report["rewrites"] if each["name"] == "split-loops"}
    except Exception as error:
        error.add_note(f"{text}\nrows: {generator.rows}, width: {generator.width}, chunk: {chunk}")
        raise
    return ways


def _flat(results):
    *values, last = results
    return values + (list(last) if isinstance(last, list | tuple) else [last])


def _compare(actual, expected, half, device):
    if half:
        assert_near(actual, expected, half, 4, device)
        return
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_allclose(*pair, rtol=1e-7, atol=1e-8, err_msg=f"{device}, result {number}")


def _check_slope(in_numpy, arguments, gradients, rng, step=1e-7):
    direction = {name: rng.normal(size=each.shape) for name, each in gradients.items()}

    def loss_at(distance):
        moved = arguments | {name: arguments[name] + distance * each for name, each in direction.items()}
        return in_numpy(**moved)[-1] + moved["w"].sum() + moved["first"].sum()

    slope = sum(np.vdot(gradients[name], each) for name, each in direction.items())
    np.testing.assert_allclose(slope, (loss_at(step) - loss_at(-step)) / (2 * step), rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    seen = Counter()
    for seed in range(first, first + count):
        try:
            seen.update(check(seed, (sys.argv[3:] or ["cpu,emulator"])[0].split(",")))
        except Exception:
            seen["failed"] += 1
            print(f"seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
    print(dict(seen))
    sys.exit(seen["failed"] > 0)
