"""Draws programs for several ranks, each with a twin in NumPy that runs all the ranks at once.

A program is made of pieces, each of which changes the locals `h: f64[B, 2]` and `w: f64[2]`. Each rank has a
`B` of its own. In the twin, `w` has a row for each rank, and `h` has all their rows one after another.

Where a branch depends on the rank, both sides have the same pieces, and differ in the work between the
collectives. So a piece has a text for each side, and its twin is told which side each rank is on.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

TURNS = np.array([1, 1j, -1, -1j])
PARAMETERS = "h: f64[B, 2], w: f64[2], n: i64"
PRELUDE = """state total: f64[2]
const summed_sine = custom_gradient(lambda w: all_sum(sin(w)), lambda w, y, dy: all_sum(dy) * cos(w))
graph own() { return cast(rank(), f64) }
"""


@dataclass(frozen=True)
class World:
    owners: np.ndarray  # of the rows of h
    sides: np.ndarray  # for each rank
    n: int
    radius: float  # of the differences
    total: np.ndarray  # the state

    @property
    def own(self):
        return np.arange(len(self.sides))[:, None]

    def sums(self, h):
        """Of each rank's own rows."""
        return (self.owners == self.own) @ h


@dataclass(frozen=True)
class Piece:
    texts: tuple[str, str]
    run: Callable  # from h, w and the world, to h and w


def all_sum(x):
    return np.broadcast_to(x.sum(0), x.shape)


def all_mean(x):
    return all_sum(x) / len(x)


def all_max(x):
    return np.broadcast_to(np.take_along_axis(x, x.real.argmax(0)[None], 0), x.shape)


def _normalised(h, w, world):
    mean = all_sum(world.sums(h * h)) / (len(h) + 1)
    return h / np.sqrt(1 + mean)[world.owners], np.sin(w + all_mean(w))


def _added_to_state(h, w, world):
    world.total[:] += all_mean(w) + w
    return h, np.sin(world.total)


def _on_w(function):
    return lambda h, w, world: (h, function(w, world))


# Ties for a maximum have no finite differences, so each rank adds an offset of its own.
EXCHANGES = {
    "w = sin(all_sum(w) + own())": _on_w(lambda w, it: np.sin(all_sum(w) + it.own)),
    "w = all_mean(w) - 0.5 * w": _on_w(lambda w, _: all_mean(w) - 0.5 * w),
    "w = sin(w + all_max(w + 0.3 * own()))": _on_w(lambda w, it: np.sin(w + all_max(w + 0.3 * it.own))),
    "w = all_gather(w)[(rank() + 1) % ranks()]": _on_w(lambda w, _: np.roll(w, -1, 0)),
    "w = log(sum(exp(all_gather(w)), axis=0)) - w": _on_w(lambda w, _: np.log(all_sum(np.exp(w))) - w),
    "w = exp(w) / all_sum(exp(w))": _on_w(lambda w, _: np.exp(w) / all_sum(np.exp(w))),
    "w = sin(summed_sine(w) + w)": _on_w(lambda w, _: np.sin(all_sum(np.sin(w)) + w)),
    "w = w * imag(all_mean(complex(w, cos(w))))": _on_w(lambda w, _: w * all_mean(np.cos(w))),
    "w = all_mean(sin(w)) if n > 1 else cos(all_sum(w))": _on_w(
        lambda w, it: all_mean(np.sin(w)) if it.n > 1 else np.cos(all_sum(w))
    ),
    "w = w[::-1] * all_mean(w)[all_sum(n) % 2]": _on_w(
        lambda w, it: w[:, ::-1] * all_mean(w)[:, [len(w) * it.n % 2]]
    ),
    "old = all_mean(w); w[0] = w[1]; w = w - old * all_mean(w)": _on_w(
        lambda w, _: w[:, [1, 1]] - all_mean(w) * all_mean(w[:, [1, 1]])
    ),
    "a, b, c = [all_mean(x) for x in [w, cos(w), sum(h, axis=0)]]; w = sin(a + b * c)": lambda h, w, it: (
        h,
        np.sin(all_mean(w) + all_mean(np.cos(w)) * all_mean(it.sums(h))),
    ),
    "a = all_mean(w); d = a[n % 2] * h[:, n % 2]; w = sin(a + all_sum(sum(h)) + sum(d))": lambda h, w, it: (
        h,
        np.sin(all_mean(w) + h.sum() + all_mean(w)[:, [it.n % 2]] * it.sums(h)[:, [it.n % 2]]),
    ),
    "a, r = all_sum([sum(h * h, axis=0), record(rows=B, w=w, no=None)])\n"
    "h = h / sqrt(1 + a / (r.rows + 1)); w = sin(w + r.w / ranks())": _normalised,
    "unused = all_sum([w, sum(h)]); assert all_sum(1) == ranks()": lambda h, w, _: (h, w),
}

LOCAL_WORK = (
    ("w = {}(w + 0.5)", lambda f, h, w, it: (h, f(w + 0.5))),
    ("h = {}(h * w + w)", lambda f, h, w, it: (f(h * w[it.owners] + w[it.owners]), w)),
    ("w = {}(w + sum(h, axis=0) / 4)", lambda f, h, w, it: (h, f(w + it.sums(h) / 4))),
    ("h = {}(h @ stack([w, w * w]))", lambda f, h, w, it: (f(_times(h, w[it.owners])), w)),
)
FUNCTIONS = {"sin": np.sin, "cos": np.cos, "tanh": np.tanh}

CONDITIONS = {
    "n > 1": lambda w, it: it.n > 1,
    "all_max(rank()) > n": lambda w, it: len(w) - 1 > it.n,
    "n > 1 and all_sum(n) > 5": lambda w, it: it.n > 1 and len(w) * it.n > 5,
    "n == 2 or all_max(rank() == 2)": lambda w, it: it.n == 2 or len(w) > 2,
}
DATA_CONDITIONS = {"all_sum(w[0]) > 0.37": lambda w, it: w[:, 0].real.sum() > 0.37}
SPLITS = {"rank() == 0": lambda own: own == 0, "rank() % 2 == 1": lambda own: own % 2 == 1}

# Each has a place for the body, and the number of iterations.
LOOPS = {
    "for i{0} in range(3) {{\n{1}\n}}": lambda it: 3,
    "for i{0} in range(7) {{\n{1}\n}}": lambda it: 7,
    "for i{0} in range(n) {{\n{1}\n}}": lambda it: it.n,
    "for i{0} in range(5) {{\n{1}\nif all_max(i{0}) >= n {{ break }}\n}}": lambda it: it.n + 1,
    "k{0} = 0\nwhile all_sum(k{0}) < 5 {{\n{1}\nk{0} += 1\n}}": lambda it: -(-5 // len(it.sides)),
}

DERIVATIVES = ("grad", "jvp", "jacobian")
CONSTRUCTS = ("loop", "branch", "split", "call", "recompute", "vmap", "pin", *DERIVATIVES)


def _times(h, w):
    return h[:, :1] * w + h[:, 1:] * w * w


def _slope(function, w, direction, radius):
    """By differences round a circle, which may be nested."""
    samples = [function(w + turn * radius * direction) for turn in TURNS]
    return np.tensordot(1 / (4 * radius * TURNS), np.stack(samples), 1)


def _slopes_of_total(function, w, radius):
    """Of the sum over the ranks, by each rank's own `w`."""
    units = np.eye(w.size).reshape(-1, *w.shape)
    slopes = np.stack([_slope(function, w, unit, radius).sum(0) for unit in units])
    return slopes.reshape(*w.shape, *slopes.shape[1:])


@dataclass(frozen=True)
class Context:
    depth: int = 3
    order: int = 0  # of the derivatives around
    is_mapped: bool = False
    is_split: bool = False
    has_effects: bool = True  # whether it may update the state
    is_pinned: bool = False

    def inner(self, **changes):
        return replace(self, depth=self.depth - 1, **changes)


@dataclass
class Program:
    """With `is_lopsided`, a derivative or `vmap` may reach a collective on one side of a branch alone."""

    chooser: object
    plan: set = field(default_factory=set)
    graphs: list = field(default_factory=list)
    numbers: count = field(default_factory=count)
    is_lopsided: bool = False

    def __post_init__(self):
        first, last = self.block(Context()), self.block(Context(depth=1))
        self._run = _chained([first, last]).run
        body = f'{first.texts[0]}\nassert rank() != culprit, "chosen"\n{last.texts[0]}'
        main = f"graph main({PARAMETERS}, culprit: i64) {{\n{body}\nreturn h, w, total\n}}"
        self.text = "\n".join([PRELUDE, *self.graphs, main])

    def expected(self, hs, ws, n, radius):
        """Each rank's results."""
        owners = np.repeat(np.arange(len(hs)), [len(each) for each in hs])
        world = World(owners, np.zeros(len(hs), bool), n, radius, np.zeros(ws.shape, complex))
        h, w = self._run(np.concatenate(hs).astype(complex), ws.astype(complex), world)
        return [(h[owners == rank].real, w[rank].real, world.total[rank].real) for rank in range(len(hs))]

    def block(self, context):
        choose = self.chooser.choice
        kinds = [choose(["exchange", "local"]) for _ in range(choose([0, 1, 2]))] + ["local"]
        allowed = [
            each
            for each in CONSTRUCTS
            if not (each in DERIVATIVES and context.order == 2) and not (each == "pin" and context.is_pinned)
        ]
        if context.depth == 3:
            allowed += DERIVATIVES * 2
        kinds.append(choose(allowed) if context.depth else "exchange")
        kinds += ["state"] * (context.has_effects and choose([0, 0, 1]))
        kinds += ["constant"] * (context.is_split and not self.chooser.randrange(6))
        self.chooser.shuffle(kinds)
        self.plan.update(kinds)
        return _chained([getattr(self, f"_{kind}")(context) for kind in kinds])

    def _one_of(self, table):
        return self.chooser.choice(list(table.items()))

    def _graph(self, piece, result="h, w"):
        """Its name on each side."""
        names = {}
        for text in dict.fromkeys(piece.texts):
            names[text] = f"g{next(self.numbers)}"
            self.graphs.append(f"graph {names[text]}({PARAMETERS}) {{\n{text}\nreturn {result}\n}}")
        return [names[text] for text in piece.texts]

    def _exchange(self, context):
        text, run = self._one_of(EXCHANGES)
        return Piece((text, text), run)

    def _state(self, context):
        return Piece(("total := total + (all_mean(w) + w); w = sin(total)",) * 2, _added_to_state)

    def _local(self, context):
        text, work = self.chooser.choice(LOCAL_WORK)
        names = self.chooser.sample(list(FUNCTIONS), 2)

        def run(h, w, world):
            return _by_side(world, *(work(FUNCTIONS[name], h, w, world) for name in names))

        return Piece(tuple(map(text.format, names)), run)

    def _constant(self, context):
        self.is_lopsided = True
        texts = "", "w = full([2], 0.25, f64)"
        return Piece(texts, lambda h, w, world: _by_side(world, (h, w), (h, np.full_like(w, 0.25))))

    def _loop(self, context):
        (text, iterations), body = self._one_of(LOOPS), self.block(context.inner())
        number = next(self.numbers)
        return Piece(
            tuple(text.format(number, each) for each in body.texts),
            lambda h, w, world: _chained([body] * iterations(world)).run(h, w, world),
        )

    def _branch(self, context):
        text, holds = self._one_of(CONDITIONS | ({} if context.is_mapped else DATA_CONDITIONS))
        then, otherwise = self.block(context.inner()), self.block(replace(context, depth=0))
        return Piece(
            tuple(f"if {text} {{\n{a}\n}} else {{\n{b}\n}}" for a, b in zip(then.texts, otherwise.texts)),
            lambda h, w, world: (then if holds(w, world) else otherwise).run(h, w, world),
        )

    def _split(self, context):
        (text, holds), body = self._one_of(SPLITS), self.block(context.inner(is_split=True))
        return Piece(
            (f"if {text} {{\n{body.texts[1]}\n}} else {{\n{body.texts[0]}\n}}",) * 2,
            lambda h, w, world: body.run(h, w, replace(world, sides=holds(world.own[:, 0]))),
        )

    def _pin(self, context):
        body = self.block(context.inner(is_pinned=True))
        return Piece(tuple(f"on cpu {{\n{each}\n}}" for each in body.texts), body.run)

    def _call(self, context):
        """One side may have the graph's text in place of the call."""
        body = self.block(context.inner())
        first, second = (f"h, w = {name}(h, w, n)" for name in self._graph(body))
        return Piece((first, self.chooser.choice([second, body.texts[1]])), body.run)

    def _recompute(self, context):
        body = self.block(context.inner(has_effects=False))
        return Piece(tuple(f"h, w = recompute({name})(h, w, n)" for name in self._graph(body)), body.run)

    def _vmap(self, context):
        body = self.block(context.inner(has_effects=False, is_mapped=True))
        text = "hs, ws = vmap({}, (None, 0, None))(h, stack([w, cos(w)]), n); h = hs[1]; w = ws[0] * ws[1]"

        def run(h, w, world):
            (_, first), (h, second) = body.run(h, w, world), body.run(h, np.cos(w), world)
            return h, first * second

        return Piece(tuple(map(text.format, self._graph(body))), run)

    def _derivative(self, context, result, find):
        """In a graph of its own, where `h` does not depend on `w`."""
        body = self.block(context.inner(has_effects=False, order=context.order + 1))
        names = self._graph(Piece(tuple(f"given = w\n{each}" for each in body.texts), None), result)

        def run(h, w, world):
            return h, np.sin(w + find(lambda moved: body.run(h, moved, world), w, world) / 4)

        return Piece(tuple(f"w = sin(w + {name}(h, w, n) / 4)" for name in names), run)

    def _grad(self, context):
        def find(function, w, world):
            def y(moved):
                h, w = function(moved)
                return (world.sums(np.sin(h)) + w * w * (1 + world.own)).sum(1)

            return _slopes_of_total(y, w, world.radius)

        result = "grad(sum(sin(h)) + sum(w * w) * (1 + own()), given, allow_unused=True)"
        return self._derivative(context, result, find)

    def _jvp(self, context):
        def find(function, w, world):
            return _slope(lambda moved: function(moved)[1], w, np.cos(w + world.own), world.radius)

        return self._derivative(context, "jvp(w, given, cos(given + own()), allow_unused=True)", find)

    def _jacobian(self, context):
        def find(function, w, world):
            return _slopes_of_total(lambda moved: function(moved)[1], w, world.radius) @ [1, -2]

        return self._derivative(context, "array([1, -2], f64) @ jacobian(w, given, allow_unused=True)", find)


def _by_side(world, first, second):
    sides = world.sides[:, None]
    return np.where(sides[world.owners], second[0], first[0]), np.where(sides, second[1], first[1])


def _chained(pieces):
    def run(h, w, world):
        for piece in pieces:
            h, w = piece.run(h, w, world)
        return h, w

    return Piece(tuple("\n".join(piece.texts[side] for piece in pieces) for side in (0, 1)), run)
