"""Generates well-typed programs, each as .mlg text and as the Python that means the same.

An `exact` value holds small whole numbers, so every device must agree on it to the bit. Only those
feed comparisons, casts and indices, where a rounding difference would become a large one. The inputs
are exact too, so they are full of zeros and ties.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from oracles import TORCH_TYPES, TYPES, numpy_names
from science import forms_for, written_out

SMALL = (1, 2, 3, 4, 5, 7, 8, 16, 17, 33)
LARGE = (64, 65, 100, 130, 257, 600, 5000, 20011)
MOST_ELEMENTS = 150_000
BOUND = 6
WIDENED = ("i16", "u16", "u32", "u64")  # by a parameter that has no type


@dataclass(frozen=True)
class Term:
    text: str  # x{...} stands for a subscript, which the two languages spell differently
    dtype: str
    shape: tuple
    exact: bool = True

    @property
    def is_float(self):
        return _kind(self.dtype) == "f"

    @property
    def declared(self):
        return f"{self.text}: {self.dtype}{list(self.shape) if self.shape else ''}"


@dataclass
class Program:
    mlg: str
    python: str
    arguments: dict
    states: dict
    order: int  # the last results are a total, and this many of its derivatives along the directions
    directions: dict  # for each argument and state that the total is differentiated by


def generate(random):
    return Generator(random).program()


class Generator:
    small, most_elements = SMALL, MOST_ELEMENTS

    def __init__(self, random):
        self.random = random
        self.data = np.random.default_rng(random.randrange(1 << 16))
        self.sizes = [random.choice(self.small) for _ in range(3)]
        self.specials = random.randrange(6) == 5
        self.order = 0 if self.specials else random.choice([0, 0, 0, 1, 1, 2, 3, 4])
        flavour = random.randrange(10 if self.order < 3 else 6)
        if flavour >= 6:
            self.sizes[1:] = random.choice(LARGE), random.choice(LARGE[:5])
        elif flavour == 5:
            self.sizes.append(0)
        self.float = random.choice(["f32", "f32", "f64"])
        self.types = TORCH_TYPES if self.order else tuple(TYPES)
        self.lines, self.graphs, self.callees = [], [], []
        self.scope, self.states, self.counters = [], [], []
        self.count = self.depth = self.loops = 0
        self.results = None  # of the present graph, if they are known before its end

    def program(self):
        inputs = [self.named("x") for _ in range(self.random.randint(2, 4))]
        self.states = [self.named("w") for _ in range(self.random.randint(0, 2))]
        self.scope = inputs + self.states
        variables = [each for each in self.scope if each.is_float and self.order]
        directions = {x.text: np.array(self.data.uniform(-1, 1, x.shape), TYPES[x.dtype]) for x in variables}
        arguments = {x.text: self.values(x) for x in inputs} | {f"d{x}": d for x, d in directions.items()}
        with self.block(f"graph f({', '.join(arguments)})", depth=0):
            self.statements(self.random.randint(2, 12 if self.order < 3 else 6))
            returned = [each.text for each in self.scope[-1:] + self.some(self.scope, 3)]
            returned += self.derivatives(list(directions)) if directions else []
            self.line(f"return [{', '.join(returned)}]")
        lines = self.graphs + self.lines
        declarations = [f"state {w.declared}" for w in self.states]
        mlg = "\n".join(declarations + [as_mlg(line) for line in lines])
        for x in inputs:
            if x.dtype in WIDENED:
                mlg = re.sub(rf"(graph f\(.*?)\b{x.text}\b", rf"\1{x.declared}", mlg, count=1)
        return Program(
            mlg,
            "\n".join(as_python(line, [w.text for w in self.states]) for line in lines),
            arguments,
            {each.text: self.values(each) for each in self.states},
            self.order if directions else 0,
            directions,
        )

    # Choices

    def some(self, items, count):
        return [self.random.choice(items) for _ in range(count)] if items else []

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def shape(self):
        shape = tuple(self.some(self.sizes, self.random.choice([0, 1, 1, 2, 2, 2, 3])))
        return shape if prod(shape) <= self.most_elements else shape[:1]

    def named(self, prefix):
        dtype = self.float if self.random.randrange(4) < 3 else self.random.choice(self.types)
        return Term(self.fresh(prefix), dtype, self.shape())

    def values(self, term):
        values = np.array(self.data.integers(0 if _kind(term.dtype) in "ub" else -3, 4, term.shape))
        values = (values % 2 if term.dtype == "bool" else values).astype(TYPES[term.dtype])
        if self.specials and term.is_float and values.size:
            values = np.array(values)
            values.flat[self.data.integers(0, values.size, 2)] = self.data.choice(
                [np.nan, np.inf, -np.inf, -0.0], 2
            )
        return np.asarray(values)

    def pick(self, exact=False):
        terms = [each for each in self.scope if each.exact or not exact]
        if not terms:
            return Term("ones([3], f32)", "f32", (3,))
        return terms[-1 - min(self.random.randrange(len(terms)), self.random.randrange(len(terms)))]

    # Expressions

    def term(self, text, *operands, exact=True):
        """Learns the type by evaluating the text on stand-ins."""
        names = numpy_names() | {x.text: np.zeros(x.shape, TYPES[x.dtype]) for x in self.scope}
        with np.errstate(all="ignore"):
            value = np.asarray(eval(_python_subscripts(text), names | dict.fromkeys(self.counter_names, 0)))
        dtype = next(name for name, each in TYPES.items() if each == value.dtype)
        return Term(text, dtype, value.shape, exact and all(each.exact for each in operands))

    @property
    def counter_names(self):
        return [name for name, _ in self.counters]

    def bounded(self, x, bound=BOUND):
        if x.dtype == "bool":
            return x
        return replace(x, text=f"clip({x.text}, {0 if _kind(x.dtype) == 'u' else -bound}, {bound})")

    def cast(self, x, dtype):
        return x if x.dtype == dtype else replace(x, text=f"cast({x.text}, {dtype})", dtype=dtype)

    def numeric(self, x):
        return self.cast(x, self.float) if x.dtype == "bool" else x

    def fitted(self, dtype, shape, exact=False, whole=False):
        """A term of an element type that broadcasts to a shape, or with `whole`, has it."""
        x = self.pick(exact or _kind(dtype) != "f")
        x = (
            self.cast(x, dtype)
            if x.dtype == dtype or _kind(dtype) != "u"
            else self.cast(self.term(f"abs({x.text})", x), dtype)
        )
        x = self.bounded(x) if _kind(dtype) != "f" else x
        target = shape
        if not whole and self.random.randrange(3) == 2:
            target = tuple(
                self.random.choice([size, 1]) for size in shape[self.random.randint(0, len(shape)) :]
            )
        if x.shape == target:
            return x
        if len(target) == 2 and x.shape == target[::-1]:
            return self.term(f"transpose({x.text})", x)
        have, need = prod(x.shape), prod(target)
        if not have or not need:
            return Term(f"ones({list(target)}, {dtype})", dtype, target)
        text = x.text if have == need else f"reshape({x.text}, [{have}])"
        text = f"tile({text}, [{-(-need // have)}])" if have < need else text
        return self.term(f"reshape({text}{f'{{:{need}}}' * (have != need)}, {list(target)})", x)

    def expression(self):
        kinds = [self.arithmetic] * 3 + [
            self.smooth,
            self.delicate,
            self.choice,
            self.view,
            self.view,
            self.reduction,
            self.reduction,
        ]
        kinds += [self.product, self.product, self.indexed, self.joined, self.ordered, self.scientific]
        kinds += [self.scrambled] * (not self.order)
        x = self.random.choice(kinds)(self.pick())
        return x if prod(x.shape) <= self.most_elements and len(x.shape) <= 5 else self.pick()

    def arithmetic(self, x):
        x = self.numeric(x)
        y = self.fitted(x.dtype, x.shape)
        forms = ["({} + {})", "({} - {})", "({} * {})", "({} * 2 + {})"]
        forms += ["maximum({}, {})", "minimum({}, {})"] * (x.exact and y.exact)
        forms += ["({} // {})", "({} % {})", "({} ^ {})"] * (not x.is_float and not self.order)
        result = self.term(self.random.choice(forms).format(x.text, y.text), x, y)
        return self.bounded(result) if result.exact else self.term(f"({result.text} * 0.25)", result)

    def scrambled(self, x):
        """Small integers are spread over a whole word, mixed with wraparound, and made small again."""
        dtype = self.random.choice([each for each in TYPES if _kind(each) in "iu"])
        limits = np.iinfo(TYPES[dtype])

        def word():
            return self.random.randint(int(limits.min), int(limits.max))

        x = self.cast(self.fitted("i32", x.shape, whole=True), dtype)
        text = f"({x.text} * {word()} + {word()})"
        axes = self.some(range(len(x.shape)), 1) if prod(x.shape) else []
        for _ in range(self.random.randint(1, 3)):
            other = self.cast(self.fitted("i32", x.shape), dtype).text
            count = self.random.choice([other, self.random.randint(0, limits.bits)])
            forms = [f"({text} {symbol} {count})" for symbol in ("<<", ">>")]
            forms += [f"({text} {symbol} {self.random.choice([other, word()])})" for symbol in "*-^%"]
            forms += [f"({text} // {other})", f"maximum({text}, {word()})", f"abs(-{text})", f"(~{text})"]
            forms += [f"{name}({text}, {axis})" for name in ("cummax", "cummin", "sort") for axis in axes]
            text = self.random.choice(forms)
        endings = [f"popcount({text})", f"({text} >> {limits.bits - 2})", f"({text} % 5)"]
        endings += [f"(bitcast({text}, i{limits.bits}) % 5)", f"({text} > cast({x.text}, i32))"]
        endings += [f"({name}({text} | 1, {axis}) % 5)" for name in ("cumprod", "argmax") for axis in axes]
        if limits.bits >= 32:
            endings += [f"(bitcast(cast({text}, f{limits.bits}), {dtype}) % 7)"]
        return self.term(self.random.choice(endings))

    def smooth(self, x):
        x = self.cast(x, x.dtype if x.is_float else self.float)
        forms = ["tanh({0})", "exp(-{0} * {0})", "sin({0})", "({0} / (1 + {0} * {0}))", "sqrt(1 + {0} ** 2)"]
        if x.shape and prod(x.shape):
            forms += [f"softmax({{0}}, {self.random.randrange(len(x.shape))})", "softmax({0}, -1)"]
        return self.term(self.random.choice(forms).format(x.text), exact=False)

    def delicate(self, x):
        """Forms that are rewritten for stability, or that have an infinite slope where it does not count."""
        if self.specials or not x.exact:
            return self.smooth(x)
        x = self.bounded(self.cast(x, x.dtype if x.is_float else self.float))
        forms = ["({0} ** 3 / 50)", "({0} * exp({0} / 4) / 6)", "abs({0})", "log(1 + exp({0}))"]
        forms += ["log(sigmoid({0}))", "log(1 - sigmoid({0}))", "sqrt(maximum(2 * {0} - 1, 0))"]
        forms += ["where(whole({0}) > 0, sqrt({0}), 0)", "where(whole({0}) < 1, {0}, log({0}))"]
        if x.shape and prod(x.shape):
            forms += ["log(softmax({0}, -1))", "log(sum(exp({0}), axis=[-1], keepdims=False))"]
        return self.term(self.random.choice(forms).format(x.text), exact=False)

    def scientific(self, x):
        """The library promises second derivatives. Higher ones take many seconds to compile."""
        if self.specials or self.order > 2:
            return self.smooth(x)
        if not self.order and x.exact and x.shape and prod(x.shape) and self.random.randrange(3) == 0:
            x, count = self.numeric(x), self.random.randint(1, x.shape[-1])
            forms = [
                f"top_k({x.text}, {count})[0]",
                f"searchsorted(sort(reshape({x.text}, [-1]), 0), {x.text})",
            ]
            return self.bounded(self.term(self.random.choice(forms)))
        x = self.cast(x, x.dtype if x.is_float else self.float)
        return self.term(f"{self.random.choice(forms_for(x.shape))}(tanh({x.text} / 4))", exact=False)

    def choice(self, x):
        left = self.fitted(self.float, x.shape, exact=True)
        condition = f"(whole({left.text}) {self.random.choice(['<', '==', '>=', '!='])} 1)"
        if self.random.randrange(4) == 3:
            return self.term(condition)
        y = self.fitted(x.dtype, x.shape)
        return self.term(f"where({condition}, {x.text}, {y.text})", x, y)

    def view(self, x):
        rank, random = len(x.shape), self.random
        if not rank:
            return self.term(f"broadcast_to({x.text}, {list(self.shape())})", x)
        axis = random.randrange(rank)
        forms = [
            f"transpose({x.text}, {random.sample(range(rank), rank)})",
            f"reshape({x.text}, {random.sample(x.shape, rank)})",
            f"reshape({x.text}, [{prod(x.shape[:axis])}, {prod(x.shape[axis:])}])",
            f"{x.text}{{{self.slices(x.shape)}}}",
            f"flip({x.text}, {axis})",
            f"tile({x.text}, {[random.randint(1, 3) for _ in range(rank)]})",
            f"repeat({x.text}, 2, {axis})",
            f"broadcast_to({x.text}, {[random.choice(self.small), *x.shape]})",
        ]
        return self.term(random.choice(forms), x)

    def slices(self, shape):
        def one(size):
            bounds = [self.random.choice(["", self.random.randint(-size - 1, size + 1)]) for _ in range(2)]
            return f"{bounds[0]}:{bounds[1]}:{self.random.choice([1, 1, 1, 2, 3, -1, -2])}"

        return ", ".join(one(size) if self.random.randrange(2) else ":" for size in shape)

    def subscript(self, shape):
        """A subscript, and whether it can name a place twice."""
        axis = self.random.randrange(len(shape))
        size, before = shape[axis], ":, " * axis
        kind = self.random.randrange(5) if size else 0
        if kind == 0:
            return self.slices(shape), False
        if kind < 3:
            counters = [name for name, count in self.counters if count <= size]
            index = self.random.choice(counters) if counters else f"({self.fitted('i64', ()).text} % {size})"
            return f"{before}{index}" + (f":{index} + 1" if kind == 2 else ""), False
        count = (self.random.choice(self.sizes[:1] + list(self.small)),)
        indices = f"{self.fitted('i64', count, whole=True).text} % {size} - {self.random.choice([0, size])}"
        if kind == 4 and axis + 1 < len(shape) and shape[-1]:
            between = ":, " * (len(shape) - axis - 2)
            return (
                f"{before}{indices}, {between}{self.fitted('i64', count, whole=True).text} % {shape[-1]}",
                True,
            )
        return before + indices, True

    def indexed(self, x):
        return self.term(f"{x.text}{{{self.subscript(x.shape)[0]}}}", x) if x.shape else x

    def joined(self, x):
        if not x.shape:
            return x
        axis, kind = self.random.randrange(len(x.shape)), self.random.randrange(3)
        if kind == 0:
            return self.term(
                f"pad({x.text}, {[[self.random.randint(0, 2) for _ in 'ab'] for _ in x.shape]})", x
            )
        if kind == 1:
            return self.term(f"roll({x.text}, {self.random.randint(-3, 3)}, {axis})", x)
        shapes = [
            (*x.shape[:axis], n, *x.shape[axis + 1 :])
            for n in self.some([1, 2, x.shape[axis]], self.random.randint(1, 4))
        ]
        pieces = [x, *(self.fitted(x.dtype, shape, whole=True) for shape in shapes)]
        return self.term(f"concatenate([{listed(pieces)}], {axis})", *pieces)

    def reduction(self, x):
        x = self.numeric(x)
        axes = tuple(sorted(set(self.some(range(len(x.shape)), self.random.randint(1, 2)))))
        if not axes:
            return x
        count = prod(x.shape[axis] for axis in axes)
        kind = self.random.choice(["sum", "sum", "max", "min"]) if count and x.exact else "sum"
        keeps = self.random.choice([True, False])
        result = self.term(f"{kind}({x.text}, axis={list(axes)}, keepdims={keeps})", x)
        result = self.bounded(result) if x.exact else self.term(f"({result.text} / {count + 1})", result)
        if keeps and self.random.randrange(2):
            centred = self.term(f"({self.cast(x, result.dtype).text} - {result.text})", x)
            return self.bounded(centred) if _kind(centred.dtype) == "u" else centred
        return result

    def ordered(self, x):
        if not (x.shape and x.exact and prod(x.shape)):
            return x
        function = self.random.choice(["cumsum", "cumprod", "cummax", "cummin", "argmax", "sort", "argsort"])
        x = self.numeric(x)
        x = self.bounded(x, 1) if function == "cumprod" else x  # larger factors would soon be rounded
        return self.bounded(self.term(f"{function}({x.text}, {self.random.randrange(len(x.shape))})"))

    def product(self, x):
        x = self.cast(x, self.float) if x.dtype == "bool" or self.order else x
        if not x.shape:
            return x
        columns, depth = self.random.choice(self.sizes), x.shape[-1]
        if max(depth, prod(x.shape[:-1])) * columns > self.most_elements:
            columns = 3
        shape = self.random.choice(
            [(depth, columns), (depth, columns), (depth,), (*x.shape[:-2], depth, columns)]
        )
        y = self.fitted(x.dtype, shape if prod(shape) <= self.most_elements else (depth,), whole=True)
        text = f"({x.text} @ {y.text})"
        if (
            x.is_float
            and len(y.shape) == 2
            and prod(x.shape) * columns < 10**6
            and self.random.randrange(3) == 2
        ):
            text = f"sum({x.text}{{..., None}} * {y.text}, axis=[-2], keepdims=False)"
        result = self.term(text, x, y)
        return self.bounded(result) if result.exact else self.term(f"({text} / {4 * depth + 1})", result)

    # Statements

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, head, depth=None):
        outer_depth, visible = self.depth, list(self.scope)
        self.depth = outer_depth if depth is None else depth
        self.line(head + ":")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("end")
        self.depth, self.scope = outer_depth, visible

    def bind(self, x):
        name = self.fresh("v")
        self.line(f"{name} = {x.text}")
        self.scope.append(replace(x, text=name))
        return self.scope[-1]

    def statements(self, count):
        for _ in range(count):
            kinds = [self.assignment] * 6 + [self.partial_update, self.state_update]
            if self.depth < 3:
                kinds += [self.loop, self.branch, self.call, self.pinned]
            kinds += [self.exit] * 3 * bool(self.loops)
            self.random.choice(kinds)()

    def assignment(self):
        self.bind(self.expression())

    def like(self, x):
        """A new value for a variable, which keeps its type and stays exact if it was."""
        y = self.fitted(x.dtype, x.shape, exact=x.exact, whole=True)
        if x.dtype != "bool" and self.random.randrange(2):
            y = self.term(
                f"({x.text} + {y.text})" if x.exact else f"(0.5 * {x.text} + 0.25 * {y.text})", x, y
            )
        return self.bounded(y) if x.exact else y

    def change(self, x, operator="="):
        if not x.shape or self.random.randrange(2):
            self.line(f"{x.text} {operator} {self.like(x).text}")
            return
        subscript, _ = self.subscript(x.shape)
        part = self.term(f"{x.text}{{{subscript}}}")
        if prod(part.shape) <= self.most_elements:
            adds = operator == "=" and x.dtype != "bool" and self.random.randrange(2)
            value = self.fitted(x.dtype, part.shape, exact=x.exact)
            self.line(f"{x.text}{{{subscript}}} {'+=' if adds else operator} {value.text}")
            if adds and x.exact:
                self.line(f"{x.text} = {self.bounded(x).text}")

    def partial_update(self):
        self.change(self.bind(self.pick()))

    def state_update(self):
        if not self.states:
            self.assignment()
        elif len(self.states) == 2 and self.random.randrange(3) == 2:
            a, b = self.states
            self.line(f"{a.text}, {b.text} := {self.like(a).text}, {self.like(b).text}")
        else:
            self.change(self.random.choice(self.states), ":=")

    def body(self, carried):
        self.statements(self.random.randint(1, 3))
        if len(carried) == 2 and self.random.randrange(3) == 2:
            self.line(f"{listed(carried)} = {listed(map(self.like, carried))}")
        else:
            for each in carried:
                self.change(each)

    def carried(self):
        return [self.bind(self.pick()) for _ in range(self.random.randint(1, 2))]

    def loop(self):
        carried, counter, count = self.carried(), self.fresh("t"), self.random.randint(1, 4)
        if self.has_known_count():
            self.counters.append((counter, count))
            with self.block(f"for {counter} in range({count})"):
                self.loop_body(carried)
            self.counters.pop()
            return
        self.line(f"{counter} = {self.fitted('i64', ()).text} % 3")
        with self.block(
            f"while {counter} < {count}"
            if self.random.randrange(2)
            else f"for {counter}_ in range({counter})"
        ):
            self.line(f"{counter} = {counter} + 1")
            self.loop_body(carried)

    def has_known_count(self):
        """The derivative of a `while` grows severalfold with each order."""
        return self.order > 2 or self.random.randrange(3)

    def loop_body(self, carried):
        self.loops += 1
        self.body(carried)
        if self.random.randrange(4) == 3:
            self.exit()
        self.loops -= 1

    def exit(self):
        with self.block(f"if {self.condition()}"):
            if self.random.randrange(2):
                self.state_update()
            if self.results and self.random.randrange(3):
                self.line(f"return {listed(map(self.like, self.results))}")
            else:
                self.line(self.random.choice(["break", "continue"]))

    def condition(self):
        parity = f" + {self.counters[-1][0]}" if self.counters else ""
        return f"({self.fitted('i64', ()).text}{parity}) % 2 == 0"

    def branch(self):
        carried = self.carried()
        with self.block(f"if {self.condition()}"):
            self.body(carried)
        if self.random.randrange(2):
            with self.block("else"):
                self.body(carried[::-1])

    def pinned(self):
        carried = self.carried()
        with self.block(f"on {self.random.choice(['cpu', 'cpu', 'gpu'])}"):
            self.body(carried)

    def call(self):
        if not self.callees or self.random.randrange(2):
            outer = self.lines, self.scope, self.counters, self.loops, self.results
            parameters = [replace(self.pick(), text=self.fresh("p")) for _ in range(2)]
            name = self.fresh("g")
            self.lines, self.scope, self.counters = [], self.states + parameters, []
            self.loops, self.results = 0, parameters[::-1] if self.random.randrange(3) == 2 else None
            callees, self.callees = self.callees, list(self.callees)
            with self.block(f"graph {name}({', '.join(f'{p.text}_' for p in parameters)})", depth=0):
                self.depth = 2  # leaves room for one more level of blocks
                for each in parameters:
                    self.line(f"{each.text} = {each.text}_")
                if self.results:
                    self.loop()
                self.body(parameters[:1])
                results = self.results or [self.scope[-1], parameters[0]]
                self.line(f"return {listed(results)}")
                self.depth = 1
            self.graphs += self.lines
            self.callees = [*callees, (name, parameters, results)]
            self.lines, self.scope, self.counters, self.loops, self.results = outer
        name, parameters, results = self.random.choice(self.callees)
        for _ in range(self.random.randint(1, 2)):
            arguments = [self.fitted(p.dtype, p.shape, exact=p.exact, whole=True).text for p in parameters]
            named = [replace(each, text=self.fresh("v")) for each in results]
            self.line(f"{listed(named)} = {name}({', '.join(f'array({x})' for x in arguments)})")
            self.scope += named

    def derivatives(self, variables):
        """The gradients of each order in reverse mode, then the total and its directional derivatives."""
        terms = [each.text for each in self.scope[-2:] + self.some(self.scope, 3) if each.is_float]
        forms = ["sin({0})", "sin({0})", "{0} * sin({0})", "{0} * tanh({0})"]
        parts = [f"sin({x})" for x in variables] + [self.random.choice(forms).format(x) for x in terms]
        self.line(f"along0 = {' + '.join(f'sum(cast({each}, f64))' for each in parts)}")
        results = []
        for order in range(1, self.order + 1):
            if self.random.randrange(4) == 3:
                pair = f"[{', '.join(variables)}], [{', '.join(f'd{x}' for x in variables)}]"
                self.line(f"along{order} = jvp(along{order - 1}, {pair})")
                continue
            self.line(f"slopes{order} = grad(along{order - 1}, [{', '.join(variables)}])")
            slopes = [f"slopes{order}[{number}]" for number in range(len(variables))]
            products = [f"sum(cast({slope} * d{x}, f64))" for slope, x in zip(slopes, variables)]
            self.line(f"along{order} = {' + '.join(products)}")
            results += slopes
        return results + [f"along{order}" for order in range(self.order + 1)]


def _kind(dtype):
    return np.dtype(TYPES[dtype]).kind


def listed(terms):
    return ", ".join(each.text for each in terms)


def _python_subscripts(text):
    """`x{...}` becomes `at(x, s_[...])`."""
    while (end := text.find("}")) >= 0:
        brace = text.rindex("{", 0, end)
        start, depth = brace, 0
        while start and (depth or text[start - 1].isalnum() or text[start - 1] in "_)]"):
            start -= 1
            depth += (text[start] in ")]") - (text[start] in "([")
        text = f"{text[:start]}at({text[start:brace]}, s_[{text[brace + 1 : end]}]){text[end + 1 :]}"
    return text


def as_mlg(line):
    line = written_out(line.replace("{", "[").replace("}", "]").replace("whole(", "("))
    return re.sub(r"end$", "}", re.sub(r":$", " {", line))


def as_python(line, states):
    indent, text = re.match(r"( *)(.*)", line).groups()
    if text == "end":
        return ""
    if text.startswith("graph "):
        first = "\n" + " " * (4 if text.startswith("graph f") else 8)
        return f"def {text[6:]}" + f"{first}global {', '.join(states)}" * bool(states)
    written = re.findall(r"(\w+)(?:\{.*\})?,? ", text.partition(":=")[0]) if ":=" in text else []
    if update := re.fullmatch(r"(\w+)\{(.*)\} (\+=|:=|=) (.*)", text):
        name, subscript, operator, value = update.groups()
        text = f"{name} = updated({name}, s_[{subscript}], {value}, {operator == '+='})"
    text += "".join(f"; {name} = written('{name}', {name})" for name in written)
    return indent + _python_subscripts(re.sub(r"^on \w+:", "if True:", text).replace(":=", "="))
