"""Draws programs whose sizes may have bounds, each with a static self that needs no run-time size.

A program is a chain of steps. In a step's text, `x` is the operand, `a` one of its axes, `n` that axis's
size, `y` something that broadcasts to it, and `:>` stands for the `:, ` of every axis before `a`. Where the
data gives a size, the text after `<=>` says the same without one.
"""

import re
from math import prod
from typing import NamedTuple

MOST_ELEMENTS, MOST_AXES = 150_000, 4

HELPERS = """
state total: REAL[3]
graph wavy(v) { return sin(v + 0.7 * cumsum(ones_like(v), -1)) if v.ndim else sin(v) }
graph whole(v) { return round(2 * tanh(stop_gradient(v)) + 0.137) }
graph digest(vs) { return sum(stack([sum(sin(v)) for v in vs])) }
graph places(v, a) { return reshape(arange(v.shape[a]), [v.shape[a]] + [1] * (v.ndim - 1 - a)) }
graph mixed(v, a) { return tanh(v - sum(v * v, a, keepdims=True) / 9) + log(1.5 + cos(v)) }
graph long(v, a) {
    graph twice(f) { return lambda u: f(f(u)) }
    return twice(twice(lambda u: sin(mixed(u, a)) * 0.5 + u / (1 + u * u)))(v)
}
graph early(v, a) {
    if v.shape[a] < 2 { return v * 2 }
    for i in range(v.shape[a]) {
        if i == 1 { continue }
        if i == 4 { break }
        if sum(v) > 30.1 { return cos(v) }
        v = mixed(v, a)
    }
    return v
}
graph doubled(row, one) {
    assert one > 0, "a row of padding was checked"
    v = one + sum(row * row) % 1
    while v < 5.37 { v = 2 * v }
    return sin(row * v)
}
"""

# Steps whose result has the operand's shape. Those that jump somewhere would magnify a rounding.
SMOOTH = [
    "x * y", "x - y", "x / (1 + y * y)", "log(x * x + ones_like(x) * 0.3)", "tanh(x) / exp(y / (1 + y * y))",
    "x / (sum(x * x, a, keepdims=True) + 1)", "x - mean(x, a, keepdims=True)", "softmax(x, a)",
    "log_softmax(x, a)", "cumsum(x, a) / 3", "cumprod(cos(x), a)", "x[:>::-1]", "layer_norm(x, 0.1)",
    "x * n / 7 + x.size % 3", "exp(x - logsumexp(x, a, keepdims=True))", "broadcast_to(y, x.shape) + x",
    "reshape(cumsum(reshape(x, [-1])), x.shape) / 9", "reshape(reshape(x, x.shape[::-1]) * 2, x.shape)",
    "reshape(transpose(x), x.shape)", "dropout(x, 0.25)", "x + random_normal(x.shape)",
    "x * random_uniform(x.shape[a:])", "x[:>(arange(n) * 2 + 1) % n]",
    "x[:>-1 - arange(n)]", "mixed(x, a)", "long(long(long(x, a), a), a)",
    "recompute(lambda v: mixed(v * y, a))(x)", "x if n > 2 else cos(x)", "x if n % 2 else mixed(x, a)",
    "custom_gradient(lambda v: mixed(v, a), lambda v, r, dr: dr * r - sum(dr * v, a, keepdims=True))(x)",
    "custom_gradient(lambda v, u: v * u, lambda v, u, r, dr: [dr / (1 + u * u), sum(dr * v)])(x, sum(y))",
    "vmap(lambda r: r * sum(cos(r)) / 9, a, a)(x)", "vmap(lambda r, s: r * sum(s) / 9, [a, None], a)(x, y)",
    "vmap(lambda r: grad(sum(sin(r)) ** 2 / 9, r), a, a)(x)", "vmap(lambda r: dropout(r, 0.5), a, a)(x)",
    "vmap(lambda r: vmap(sin)(r) if r.ndim else r, a, a)(x)",
    "real(cumsum(complex(x, x * y) * (1 + 2j), a))", "abs(sum(exp(1j * x), a, keepdims=True) + 0.1) * x / 9",
    "roll(x, 2, a)", "flip(x, a) * reshape(linspace(0, 1, n), places(x, a).shape)",
    "r = x; r[:>1:] = 2 * x[:>:-1]", "r = x; r[:>::-2] = 0.5", "r = x; r[:>n // 2:] *= sum(y) / 9",
    "r = x; r[:>-2:] = cos(x[:>:2])", "r = x; r[:>1::2] = x[:>:-1:2]", "r = x; r[:>::-1] += x * y",
    "r = x; r[:>arange(n) // 2] += x * y", "r = x; r[:>-1 - arange(n)] = x * y",
    "r = x; if n > 0 { r[:>n - 1] = x[:>0] * 3 }", "r = x; for i in range(3) { r = mixed(r, a) * y }",
    "r = x; for i in range(min(n, 5)) { r[:>i] = sin(r[:>i - 1] + x[:>i]) }",
    "r = x; i = 0; while i * i < n { r = tanh(r + x * i); i += 1 }",
    "r = x; total := total / 2 + sum(sin(x)); r = r + total[1]",
    "r = x; r[:>k:] = 0.5 <=> r = where(places(x, a) >= (k if k >= 0 else k + n), 0.5, x)",
    "r = x; r[:>:k] *= 3 <=> r = where(places(x, a) < (k if k >= 0 else k + n), 3 * x, x)",
    "r = x; for i in range(min(n, 6)) { r[:>i] = sum(sin(r[:>:i]), a) } <=> "
    "r = x; for i in range(min(n, 6)) { r[:>i] = sum(where(places(x, a) < i, sin(r), 0), a) }",
]  # fmt: skip
JUMPING = [
    "where(x > 0.137, y, x)", "relu(x - 0.137)", "x - max(wavy(x), axis=a, keepdims=True)",
    "cummax(wavy(x), a)",
    "x if sum(x) > 0.137 else mixed(x, a)", "early(x, a)", "x + cast(cumsum(cast(whole(x), i8), a), REAL)",
    "vmap(doubled, a, a)(x, ones([n])) if a == 0 else x", "x * random_int(0, 5, x.shape)",
    "x + cast(cumsum(cast(whole(x), f16), a), REAL)", "x + cast(argsort(whole(x), a), REAL) / 9",
    "sort(wavy(x), a)",
    "r = x; assert all(ones_like(x) > 0), 'padding was checked'",
    "r = x; r[x > 0.137] = 2 <=> r = where(x > 0.137, 2, x)",
    "r = x; r[x > 0.137] = log(x[x > 0.137]) <=> r = where(x > 0.137, log(maximum(x, 0.1)), x)",
    "x * sum(sqrt(x[x > 0.137])) / 9 <=> x * sum(where(x > 0.137, sqrt(maximum(x, 0.1)), 0)) / 9",
    "x + x[x > 0.137].size <=> x + sum(x > 0.137)",
]  # fmt: skip
# Steps that take the axis away.
SMOOTH_REDUCTIONS = [
    "sum(x, a) / 3", "mean(x, a)", "prod(cos(x), a)", "var(x, a)", "logsumexp(x, a)",
    "log(sum(exp(x), a) + 1)",
    "sum(x[:>1:] * x[:>:-1], a) / 3", "x[:>0] if n else sum(x, a)", "x[:>n // 2] if n else sum(x, a)",
    "real(prod(exp(1j * x), a))", "vmap(sum, a)(x)[0] * sum(x, a) / 9 if n else sum(x, a)",
    "r = sum(x, a); for i in range(n) { r = r / 2 + sin(x[:>i]) }",
    "sum(sin(x[:>k:]), a) <=> sum(where(places(x, a) >= (k if k >= 0 else k + n), sin(x), 0), a)",
    "sum(cos(x[:>:abs(k):2]), a) <=> "
    "sum(where((places(x, a) < abs(k)) & (places(x, a) % 2 == 0), cos(x), 0), a)",
]  # fmt: skip
JUMPING_REDUCTIONS = [
    "max(wavy(x), axis=a)", "min(wavy(x), axis=a)", "cast(argmax(whole(x), a), REAL)",
    "cast(argmin(whole(x), a), REAL)",
    "cast(any(x > 1.137, a), REAL)", "cast(all(x < 1.137, a), REAL)", "cast(sum(x > 0.137, a), REAL)",
    "cast(max(cast(whole(x), i32) - 5, axis=a), REAL)", "cast(min(cast(whole(x) + 3, u8), axis=a), REAL)",
    "cast(sum(cast(whole(x), bf16), a), REAL)", "cast(argmax(x > 9, a), REAL)",
]  # fmt: skip
# Steps that change the axis's size, each with a bound on its growth.
RESIZINGS = [
    ("x[:>1:]", 1), ("x[:>:-1]", 1), ("x[:>::2]", 1), ("x[:>:3]", 1), ("x[:>-2:]", 1), ("x[:>-2::-2]", 1),
    ("x[:>n // 2:]", 1), ("x[:>:n - 2]", 1), ("x[:>3:0:-1]", 1), ("x[:>1:-1:3]", 1), ("x[:>n - 3::-1]", 1),
    ("concatenate([x, x * y], a)", 2), ("concatenate([sum(x, a, keepdims=True), x[:>1:], x], a)", 3),
    ("concatenate([x, ones_like(x)[:>:2]], a)", 2),
    ("pad(x, [[1, 2] if i == a else [0, 0] for i in range(x.ndim)])", 2),
    ("reshape(stack([x, -x], a + 1), x.shape[:a] + [2 * n] + x.shape[a + 1:])", 2),
    ("reshape(stack([x, -x], a), x.shape[:a] + [2 * n] + x.shape[a + 1:])", 2),
    ("repeat(x, 2, a)", 2), ("diff(x, 1, a)", 1),
    ("x[:>[0, -1, 0]] if n else zeros(x.shape[:a] + [3] + x.shape[a + 1:])", 3),
]  # fmt: skip
# Results whose size the data gives, with the same in NumPy.
SELECTIONS = [
    "x[x > 0.137]", "nonzero(x > 0.137)[-1]", "x[:>k:]", "x[:>:k]", "x[:>k::-2]", "x[:>1:k:2]",
    "x[:>-k:k + 2]",
    "x[x > 0.137][1:]", "x[x > 0.137][::-1][:k]", "concatenate([x[x > 0.137], x[x < -0.137]])",
    "reshape(x[:>:k], [-1])", "x[:>:k][x[:>:k] < 0.137]",
]  # fmt: skip
# How the derivatives of `loss`, or of the last tensor `x`, are taken. `vs` lists the variables.
DERIVATIVES = {
    "value": "[]",
    "gradient": "grad(loss, vs, True)",
    "second": "grad(digest(grad(loss, vs, True)), vs, True)",
    "jvp": "[jvp(x + loss + digest(vs), vs, [cos(v) for v in vs])]",
    "jvp of gradient": "[jvp(grad(loss, vs[0]) + digest(vs), vs, [cos(v) for v in vs])]",
    "jacobian": "[jacobian(x + loss, vs[0])]",
}


class Axis(NamedTuple):
    size: str
    room: int

    @property
    def is_declarable(self):
        return self.size.isalnum()


class Variable(NamedTuple):
    name: str
    axes: tuple[Axis, ...]


class Program(NamedTuple):
    text: str
    static_text: str  # which gives each selection's operand in its place
    bounds: dict[str, int]
    parameters: list[tuple[str, list[str]]]  # element types and shapes. They follow the integer `k`
    selections: list[str]  # the first results
    values: int  # how many results come before the derivatives
    real: str
    derivative: str


def generate(chooser):
    return _Drawing(chooser).program()


def _fixed(size):
    return Axis(str(size), size)


def _listed(axes):
    return f"[{', '.join(axis.size for axis in axes)}]"


def _room(axes):
    return prod(axis.room for axis in axes)


class _Drawing:
    def __init__(self, chooser):
        self.chooser, self.pick = chooser, chooser.choice
        self.is_large = chooser.randrange(4) == 0
        self.real = self.pick(["f32", "f64"] if self.is_large else ["f32", "f64", "f64", "f64"])
        self.sizes = [
            Axis(name, self.pick([1, 2, 3, 4, 5, 7, 8, 9])) for name in "BTS"[: self.pick([1, 2, 2, 3])]
        ]
        for number in range(min(len(self.sizes), self.pick([1, 1, 2])) * self.is_large):
            rooms = [[100, 128, 257, 300, 640, 1100], [17, 32, 70, 130]][number]
            self.sizes[number] = self.sizes[number]._replace(room=self.pick(rooms))
        self.parameters, self.variables, self.lines, self.static_lines = [], [], [], []

    def program(self):
        axes = [*self.sizes, *(self.fixed_axis() for _ in range(self.pick([0, 1, 1, 2])))][:MOST_AXES]
        self.chooser.shuffle(axes)
        while _room(axes) > MOST_ELEMENTS:
            axes.remove(min(axes, key=lambda axis: axis.room))
        self.variables.append(self.parameter(axes))
        if self.pick([0, 1]):  # zeros in the padding become NaNs and infinities
            self.define(
                self.pick(["log(x * x) / 3", "tanh(1 / x)", "stop_gradient(x / abs(x)) + x"]),
                self.variables[0],
                axes,
            )
        steps = [self.same] * 5 + [self.reduction, self.resizing, self.rearrangement] * 2 + [self.product] * 3
        steps += [self.attention, self.window, self.meeting, self.lookup]
        count = len(self.variables) + self.chooser.randint(1, 6)
        while len(self.variables) < count:
            ranked = [each for each in self.variables if each.axes]
            x = ranked[-1] if self.pick([0, 1, 1, 1]) else self.pick(ranked)
            self.pick(steps)(x, self.chooser.randrange(len(x.axes)))
        return self.finished()

    def finished(self):
        first, last = self.variables[0], self.variables[-1]
        derivative = self.pick(["value", "gradient", "gradient", *DERIVATIVES])
        if derivative == "jacobian" and _room(first.axes) * _room(last.axes) > 20_000:
            derivative = "gradient"
        if derivative not in ("value", "gradient"):
            self.real = "f64"  # a second derivative can lose every digit of an f32
        selected = [self.pick([x for x in self.variables if x.axes]) for _ in range(self.pick([0, 0, 1]))]
        selected = [first] * len(selected) if self.real == "f32" else selected
        selections = [self.spelt(self.pick(SELECTIONS), x, len(x.axes) - 1, "x") for x in selected]
        values = list(dict.fromkeys([last.name, self.pick(self.variables).name]))
        inputs = [x.name for x, dtype in self.parameters if dtype == "REAL"]
        declared = [f"{x.name}: {dtype}{_listed(x.axes)}" for x, dtype in self.parameters]

        def text(lines, results):
            ending = [
                f"x, vs = {last.name}, [{', '.join(inputs)}]",
                f"loss = sum(wavy(x)) + sum(sin({values[-1]})) + sum(sin({first.name}))",
                f"return [{', '.join([*results, *values])}] + {DERIVATIVES[derivative]}",
            ]
            body = "\n    ".join([*lines, *ending])
            main = f"graph main({', '.join(['k: i64', *declared])}) {{\n    {body}\n}}"
            return f"default REAL{HELPERS}{main}".replace("REAL", self.real)

        used = {axis.size for x, _ in self.parameters for axis in x.axes}
        return Program(
            text(self.lines, [re.sub(r"\bx\b", x.name, each) for x, each in zip(selected, selections)]),
            text(self.static_lines, [x.name for x in selected]),
            {axis.size: axis.room for axis in self.sizes if axis.size in used},
            [
                (dtype.replace("REAL", self.real), [axis.size for axis in x.axes])
                for x, dtype in self.parameters
            ],
            selections,
            len(selections) + len(values),
            self.real,
            derivative,
        )

    @property
    def may_jump(self):
        return self.real == "f64"

    def fixed_axis(self):
        return _fixed(self.pick([3, 8, 16, 24, 33, 64] if self.is_large else [1, 2, 3, 4, 6]))

    def any_axis(self):
        return self.pick(self.sizes) if self.pick([0, 1]) else self.fixed_axis()

    def parameter(self, axes, dtype="REAL"):
        self.parameters.append((Variable(f"p{len(self.parameters)}", tuple(axes)), dtype))
        return self.parameters[-1][0]

    def operand(self, axes):
        """The text of a tensor with these axes."""
        alike = [each.name for each in self.variables if each.axes == tuple(axes)]
        if alike and self.pick([0, 1]):
            return self.pick(alike)
        if not all(axis.is_declarable for axis in axes):
            return f"wavy(full({_listed(axes)}, sum({self.parameter([_fixed(2)]).name})))"
        dtype = self.pick(["REAL"] * 12 + ["f16", "bf16", "c64", "i8", "bool"])
        name = self.parameter(axes, dtype).name
        if dtype == "REAL":
            return self.pick([name, name, f"tanh(log({name} * {name}))"])
        return f"cast({f'imag({name})' if dtype == 'c64' else name}, REAL)"

    def spelt(self, text, x, axis, name=None):
        name = name or x.name
        words = {"x": name, "a": str(axis), "n": f"{name}.shape[{axis}]"}
        text = re.sub(r"\b[xan]\b", lambda found: words[found[0]], text)
        return text.replace(":>", ":, " * axis)

    def define(self, text, x, axes, axis=0):
        """An axis whose size is empty gets it from the result."""
        name = f"v{len(self.variables)}"
        if re.search(r"\by\b", text):
            kept = [self.pick([each, each, _fixed(1)]) for each in x.axes[self.pick([0, 0, 1]) :]]
            text = re.sub(r"\by\b", f"y{name}", text)
            for lines, operand in zip((self.lines, self.static_lines), [self.operand(kept)] * 2):
                lines.append(f"y{name} = {operand}")
        forms = self.spelt(text, x, axis).split(" <=> ")
        for lines, form in ((self.lines, forms[0]), (self.static_lines, forms[-1])):
            lines.append(re.sub(r"\br\b", name, form) if form.startswith("r = ") else f"{name} = {form}")
        named = (each if each.size else Axis(f"{name}.shape[{n}]", each.room) for n, each in enumerate(axes))
        self.variables.append(Variable(name, tuple(named)))

    def fits(self, *shapes):
        return all(len(axes) <= MOST_AXES and _room(axes) <= MOST_ELEMENTS for axes in shapes)

    def same(self, x, axis):
        self.define(self.pick(SMOOTH + JUMPING * self.may_jump), x, x.axes, axis)

    def reduction(self, x, axis):
        if len(x.axes) > 2 and self.pick([0, 0, 1]):
            text = self.pick(["sum(x, [0, -1]) / 9", "mean(x, [0, -1])", "logsumexp(x, [0, -1])"])
            self.define(text, x, x.axes[1:-1])
            return
        text = self.pick(SMOOTH_REDUCTIONS + JUMPING_REDUCTIONS * self.may_jump)
        self.define(text, x, x.axes[:axis] + x.axes[axis + 1 :], axis)

    def resizing(self, x, axis):
        text, growth = self.pick(RESIZINGS)
        if self.fits(axes := (*x.axes[:axis], Axis("", x.axes[axis].room * growth), *x.axes[axis + 1 :])):
            self.define(text, x, axes, axis)

    def rearrangement(self, x, axis):
        order = self.chooser.sample(range(len(x.axes)), len(x.axes))
        shuffled, pair = [x.axes[n] for n in order], x.axes[axis : axis + 2]
        merged = Axis(" * ".join(each.size for each in pair), _room(pair))
        factors = [Axis(size, 1) for size in x.axes[axis].size.split(" * ")]
        factors = [factors[0]._replace(room=x.axes[axis].room), *factors[1:]][:: self.pick([1, -1])]
        wider = (*x.axes[:axis], self.any_axis(), *x.axes[axis:])
        text, axes = self.pick(
            [
                (f"transpose(x, {order})", shuffled),
                (f"transpose(x, {order})", shuffled),
                ("reshape(x, {})", shuffled),
                ("reshape(x, {})", (*x.axes[:axis], merged, *x.axes[axis + 2 :])),
                ("reshape(x, {})", (*x.axes[:axis], merged, *x.axes[axis + 2 :])),
                ("reshape(x, {})", (*x.axes[:axis], *factors, *x.axes[axis + 1 :])),
                ("broadcast_to(x[:>None], {})", wider),
            ]
        )
        if self.fits(axes) and self.is_known(axes):
            self.define(text.format(_listed(axes)), x, axes, axis)

    def is_known(self, axes):
        """A size has a name once a parameter has it."""
        taken = {axis.size for x, _ in self.parameters for axis in x.axes}
        return all(axis.size in taken for axis in axes if axis in self.sizes)

    def meeting(self, x, axis):
        """An outer product, or a concatenation with another size."""
        other = self.any_axis()
        joined = (*x.axes[:axis], Axis("", x.axes[axis].room + other.room), *x.axes[axis + 1 :])
        if not self.is_known([other]):
            self.parameter([other])
        if self.pick([0, 1]) and self.fits(joined):
            pieces = ["x", self.operand((*x.axes[:axis], other, *x.axes[axis + 1 :]))][:: self.pick([1, -1])]
            self.define(f"concatenate([{', '.join(pieces)}], a)", x, joined, axis)
        elif self.fits(axes := (*x.axes, other)):
            self.define(f"x[..., None] * {self.operand([other])}", x, axes)

    def lookup(self, x, axis):
        """A gather or a scatter, by indices that the caller gives."""
        other = self.any_axis()
        if not self.fits(axes := (*x.axes[:axis], other, *x.axes[axis + 1 :])):
            return
        indices = self.parameter([other], "i64").name
        if self.pick([0, 1]):
            self.define(f"x[:>{indices} % n] if n else zeros({_listed(axes)})", x, axes, axis)
        else:
            self.define(f"r = x; if n {{ r[:>{indices} % n] += {self.operand(axes)} }}", x, x.axes, axis)

    def product(self, x, axis):
        other, letters, batch = self.any_axis(), "bcde"[: len(x.axes)], x.axes[:-2][: self.pick([0, 9])]
        rest = x.axes[:axis] + x.axes[axis + 1 :]
        inner = f"einsum('{letters},{letters[axis]}z->{letters.replace(letters[axis], '')}z', x, {{}})"
        in_halves = "cast(cast(whole(x), bf16) @ cast(whole({}), bf16), REAL)"
        choices = [
            ("x @ {}", (*batch, x.axes[-1], other), (*x.axes[:-1], other)),
            ("x @ {}", x.axes[-1:], x.axes[:-1]),
            (inner, (x.axes[axis], other), (*rest, other)),
            *[(in_halves, (x.axes[-1], other), (*x.axes[:-1], other))] * self.may_jump,
        ]
        if len(x.axes) > 1:
            choices += [
                ("{} @ x", (*batch, other, x.axes[-2]), (*x.axes[:-2], other, x.axes[-1])),
                ("x @ {}.mT", x.axes, (*x.axes[:-1], x.axes[-2])),
                ("x.mT @ {}", x.axes, (*x.axes[:-2], x.axes[-1], x.axes[-1])),
            ]
        text, second, axes = self.pick(choices)
        if self.fits(second, axes):
            if not self.is_known([other]):
                self.parameter([other])
            self.define(f"tanh(({text.format(self.operand(second))}) / 5)", x, axes)

    def attention(self, x, axis):
        keys = (*x.axes[:-2], self.any_axis(), x.axes[-1])
        if len(x.axes) < 2 or not self.fits(keys, (*x.axes[:-1], keys[-2])):
            return
        if not self.is_known(keys):
            self.parameter([keys[-2]])
        text = self.pick(
            ["attention(x, {0}, {1}, scale=0.3)", "attention(x, x, x, causal=True, scale=0.3)",
             "softmax(x @ {0}.mT / 4) @ {1}", "attention(x, {0}, {1}, causal=True)"]
        )  # fmt: skip
        self.define(text.format(self.operand(keys), self.operand(keys)) if "{0}" in text else text, x, x.axes)

    def window(self, x, axis):
        """A convolution or a pooling, along the last axis or the last two."""
        if len(x.axes) < 3:
            return
        count, channels, stride = len(x.axes) - 2, self.pick([1, 2, 5]), self.pick([1, 1, 2])
        spatial = [Axis("", each.room + 2) for each in x.axes[2:]]
        if self.pick([0, 1]) and self.fits(
            (x.axes[0], Axis("", 4 * max(channels, x.axes[1].room)), *spatial)
        ):
            weight = self.operand([_fixed(channels), x.axes[1], *[_fixed(self.pick([1, 2, 3]))] * count])
            text = f"conv{count}d(x, {weight}, stride={stride}, padding={self.pick([1, 2])}) / 3"
            self.define(text, x, (x.axes[0], _fixed(channels), *spatial))
        else:
            kind = self.pick(["avg", "max"] if self.may_jump else ["avg"])
            text = f"{kind}_pool{count}d(wavy(x), {self.pick([2, 3])}, {stride}, 1)"
            self.define(text, x, (*x.axes[:2], *spatial))
