"""Generates programs that nest derivatives, `vmap`, `recompute`, `custom_gradient` and closures.

A plan names the constructs from the outside in, with loops and branches among them. Round each stand
statements from programs.py. In Python, the statements that a derivative looks back over are a function.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

from programs import Generator, Term, as_mlg, as_python, listed

ORDERS = {"grad": 1, "vjp": 1, "jvp": 1, "jacobian": 1, "hessian": 2}
WRAPPERS = ("vmap", "vmap", "vmap", "vmap", "recompute", "custom_gradient", "custom_gradient", "closure")
CONTROL = ("loop", "loop", "loop", "branch", "guarded", "guarded")
MOST_DIRECTIONS = 6  # of one variable, since an oracle takes them one at a time
TABLE = (4, 2)  # the shape of a carry that changes by small writes alone

# Unlike a plain sum, it notices elements that have changed places.
PRELUDE = "graph digest(x) { return mean(sin(x + reshape(arange(x.size, dtype=f64), x.shape))) }"


@dataclass
class Program:
    mlg: str
    python: str
    arguments: dict
    states: dict
    plan: list
    order: int
    has_false_rule: bool  # a custom gradient that is not the derivative, so differences cannot check it


@dataclass(frozen=True)
class Callee:
    text: str
    parameters: list
    results: list


def generate(random):
    return _Generator(random).program()


class _Generator(Generator):
    small, most_elements = (1, 2, 3), 24

    def __init__(self, random):
        super().__init__(random)
        self.sizes, self.float, self.types = [2, 3, random.randint(1, 4)], "f64", ("i64",)
        self.specials, self.order = False, 1
        self.python, self.plan, self.most_rows = [], [], 0
        self.independent = []  # parameters or variables, until something is computed from them
        self.deciders = []  # the first parameter of each graph round this place
        self.moving = []  # what the derivatives so far are by
        self.has_false_rule = False

    def program(self):
        plan = self.planned()
        self.plan, self.most_rows = list(plan), 37 if plan.count("vmap") + _order_of(plan) < 3 else 5
        inputs = [Term(self.fresh("x"), "f64", shape) for shape in (self.few(), self.shape(), (3, 4))]
        state = Term("w", "f64", self.few())
        self.scope, self.independent = [state, *inputs], [state, inputs[0]]
        with self.block(f"graph f({listed(inputs)})", depth=0):
            self.statements(1)
            self.line(f"return [{listed(self.scope[4:])}]")
        return Program(
            "\n".join([f"state {state.declared}", PRELUDE, *self.lines]),
            "\n".join(self.python),
            {each.text: self.values(each) for each in inputs},
            {"w": self.values(state)},
            plan,
            _order_of(plan),
            self.has_false_rule,
        )

    def planned(self):
        """Batching has the most ways to go wrong, and a rule shows only under a derivative."""
        wanted = self.random.choice(
            [set(), {"vmap"}, {"vmap"}, {"custom_gradient"}, {"vmap", "custom_gradient"}]
        )
        least = int(wanted != {"vmap"})
        while True:
            plan = self.some([*ORDERS, *ORDERS, *WRAPPERS], self.random.choice([2, 2, 3, 3, 3, 4]))
            if least <= _order_of(plan) <= self.random.choice([2, 3]) and wanted <= {*plan}:
                break
        if self.random.randrange(2):
            plan.sort(key=lambda kind: kind == "custom_gradient")
        plan.append(self.random.choice([*CONTROL, "long_loop", "long_loop"]))
        for kind in self.some(CONTROL, self.random.randint(0, 2 if _order_of(plan) < 3 else 1)):
            plan.insert(self.random.randint(1, len(plan)), kind)
        return plan

    # Expressions

    def few(self):
        return self.random.choice([(), (2,), (3,), (3,), (2, 2), (1, 3)])

    def delicate(self, x):
        """PyTorch gives NaN for a slope that a `where` did not choose. `guarded` uses branches for that."""
        return self.smooth(x)

    def fitted(self, dtype, shape, exact=False, whole=False):
        """Most conditions, counts and indices follow a parameter, so that they differ from row to row."""
        if dtype != "i64" or not self.deciders or self.random.randrange(5) == 0:
            return super().fitted(dtype, shape, exact, whole)
        with self.seeing([self.random.choice(self.deciders)]):
            return super().fitted(dtype, shape, exact, whole)

    @contextmanager
    def seeing(self, terms):
        outer, self.scope = self.scope, terms
        yield
        self.scope = outer

    def varied(self, like):
        """A new value of a type, whose rows differ even if it is made by tiling."""
        x = self.fitted(like.dtype, like.shape, like.exact, whole=True)
        offsets = self.data.integers(-2, 3, like.shape).tolist()
        x = replace(x, text=f"({x.text} + array({offsets}, {x.dtype}))")
        return self.bounded(x) if like.exact else x

    def mixed(self, like, terms):
        """A value that each float among the terms moves, and not in a straight line."""
        factors = [f"digest({each.text})" for each in terms if each.is_float and prod(each.shape)]
        x = self.fitted("f64", like.shape, whole=True)
        return replace(x, text=f"(sin({x.text} + 1) * ({' + '.join(['0.5', *factors])}))", exact=False)

    def inexact(self, shape):
        return replace(self.fitted("f64", shape, whole=True), exact=False)

    # Statements

    def line(self, text, python=None):
        """Empty text adds nothing."""
        indent = "    " * self.depth
        self.lines += [indent + as_mlg(text)] * bool(text)
        self.python.append(indent + as_python(text if python is None else python, []))

    def bind(self, x):
        self.independent = []
        return super().bind(x)

    def bind_all(self, terms, text):
        named = [replace(each, text=self.fresh("v")) for each in terms]
        self.line(f"{listed(named)} = {text}")
        self.scope += named

    def statements(self, count):
        """The first block to ask gets the next construct of the plan."""
        if self.plan and self.random.randrange(2):
            self.simple_statement()
        if self.plan:
            kind = self.plan.pop(0)
            if kind in ORDERS:
                self.derivative(kind)
            elif kind in WRAPPERS:
                self.apply(self.wrapped(kind))
            else:
                getattr(self, kind)()
        for _ in range(count - 1):
            self.simple_statement()

    def simple_statement(self):
        kinds = [self.assignment] * 3 + [self.partial_update] + [self.exit] * 2 * bool(self.loops)
        kinds += [lambda: self.apply(self.random.choice(self.callees))] * 3 * bool(self.callees)
        self.independent = []
        self.random.choice(kinds)()

    def carried(self):
        other = self.pick() if self.random.randrange(2) else self.inexact(TABLE)
        return [self.bind(self.inexact(self.few())), self.bind(other)]

    def change(self, x, operator="="):
        if x.shape != TABLE or x.exact:
            return super().change(x, operator)
        row, columns = (f"{self.fitted('i64', shape, whole=True).text} % 4" for shape in ((), (2,)))
        subscript = self.random.choice([row, f"{row}, 1", f"{columns}, 0", "1"])
        value = self.mixed(Term("", "f64", ()), [x]).text
        return self.line(f"{x.text}{{{subscript}}} {self.random.choice(['=', '+='])} {value}")

    def body(self, carried):
        start, callees = len(self.scope), list(self.callees)
        super().body(carried)
        total = next(each for each in carried if not each.exact and each.shape != TABLE)
        self.line(f"{total.text} = 0.5 * {total.text} + {self.mixed(total, self.scope[start:]).text}")
        self.callees = callees

    def has_known_count(self):
        return self.random.randrange(3) == 0

    def long_loop(self):
        """It has more iterations than there are checkpoints, and forgets none of them."""
        total, counter = self.bind(self.inexact(self.few())), self.fresh("t")
        count = f"{self.varied(Term('', 'i64', ())).text} * 3 + 12"
        self.line(f"{counter}_ = {count}")
        kind = self.random.randrange(4)
        heads = [f"for {counter} in range({each})" for each in (f"{counter}_", 23, 23)]
        self.line(f"{counter} = 0" * (kind == 3))
        with self.block([*heads, f"while {counter} < {counter}_"][kind]):
            self.assignment()
            step = self.mixed(total, [total, self.scope[-1]]).text
            self.line(f"{total.text} = {total.text} + {step} / 8")
            self.line(f"{counter} = {counter} + 1" * (kind == 3))
            if kind == 2:
                with self.block(f"if {counter} > {counter}_"):
                    self.line("break")

    def guarded(self):
        """A block that gives NaN, fails a check or never ends for the rows that do not enter it."""
        carried, x = self.carried(), self.bind(self.cast(self.varied(Term("", "i64", (3,))), "f64"))
        index = self.fresh("i")
        self.line(f"{index} = cast({x.text}{{0}}, i64)")
        first, kind = f"{x.text}{{0}}", self.random.choice([0, 0, 1, 2, 3, 4])
        conditions = [f"if {index} > 0"] * 2 + [f"if abs({index}) < 3"] * 2
        with self.block([*conditions, f"while abs({index}) < 3"][kind]):
            if kind == 0:
                self.line(f'assert {index} > 0, "a row that took the other side"')
                form = self.random.choice(["log({})", "sqrt({})", "(1 / {})", "{} ** 1.5"]).format(first)
                with self.seeing([each for each in self.moving if each in self.scope] or self.scope):
                    matrix = self.fitted("f64", (3, 2), whole=True).text
                self.bind(Term(f"(({form} * {x.text} / 6) @ {matrix})", "f64", (2,), exact=False))
            elif kind == 1:
                with self.block(f"while {index} != 0"):
                    self.line(f"{index} = {index} - 1")
                    self.line(f"{carried[0].text} = sin({carried[0].text} + {first})")
            elif kind == 2:
                self.line(f"{x.text}{{{index}}} = {self.fitted('f64', (), exact=True).text}")
                self.bind(x)
            else:
                self.bind(Term(f"{x.text}{{{index}}}", "f64", ()))
                self.line(f"{index} = {index} + 2")
            self.body(carried)

    # Graphs and derivatives

    @contextmanager
    def function(self, name, parameters, is_graph=True):
        """Python would look a captured name up when it is used, so it is made a default."""
        outer = self.scope, self.loops, self.results, self.callees
        names = [each.text for each in self.scope if each not in parameters] + self.counter_names
        defaults = "".join(f", {each}={each}" for each in names)
        head = f"{name}({listed(parameters)}"
        self.line(f"graph {head}):" * is_graph, f"def {head}{defaults}):")
        self.scope = [each for each in self.scope if each not in parameters] + parameters
        self.loops, self.results, self.callees = 0, None, list(self.callees)
        self.depth += 1
        yield
        self.depth -= 1
        self.line("end" * is_graph)
        self.scope, self.loops, self.results, self.callees = outer
        self.independent = []

    @contextmanager
    def capturing_nothing(self):
        outer = self.scope, self.counters, self.callees, self.deciders
        self.scope, self.counters, self.callees, self.deciders = [], [], [], []
        yield
        self.scope, self.counters, self.callees, self.deciders = outer

    def graph(self):
        name, is_last = self.fresh("g"), not {*self.plan} & {*ORDERS, *WRAPPERS}
        parameters = [Term(self.fresh("p"), "f64", self.few())]
        for dtype in self.some(["f64", "f64", "i64"], self.random.randint(0, 2)):
            parameters.append(
                Term(self.fresh("p"), dtype, self.few(), dtype == "i64" or self.random.random() < 0.5)
            )
        with self.function(name, parameters):
            self.independent, start = [x for x in parameters if x.is_float], len(self.scope)
            results = [self.inexact(self.few()), *self.some(parameters, self.random.randrange(2))]
            self.results, self.deciders = results, [*self.deciders, parameters[0]]
            self.statements(self.random.randint(1, 2))
            terms = [*parameters[:1], *self.scope[start:]]
            self.line(f"return {listed([self.mixed(results[0], terms), *map(self.like, results[1:])])}")
        self.deciders = self.deciders[:-1]
        return Callee(name, parameters, results), is_last

    def wrapped(self, kind):
        if kind == "custom_gradient":
            with self.capturing_nothing():
                return self.with_rule(self.inner())
        inner = self.inner()
        if kind == "vmap":
            return self.mapped(inner)
        if kind == "recompute":
            return replace(inner, text=f"recompute({inner.text})")
        first, *rest = inner.parameters
        others = "".join(f", {self.varied(each).text}" for each in rest)
        name = self.fresh("p")
        return Callee(f"(lambda {name}: {inner.text}({name}{others}))", [first], inner.results)

    def inner(self):
        """One that holds no more than loops and branches may be called again, under other transformations."""
        if self.plan and self.plan[0] in WRAPPERS and self.random.randrange(2):
            return self.wrapped(self.plan.pop(0))
        callee, is_plain = self.graph()
        self.callees += [callee] * is_plain
        return callee

    def mapped(self, inner):
        rows = self.random.choice([1, 2, 3, 3, 4, 4, 5, self.most_rows])

        def axis_of(x):
            return self.random.choice([0, self.random.randint(-len(x.shape) - 1, len(x.shape))])

        def stacked(x, axis):
            if axis is None:
                return x
            axis %= len(x.shape) + 1
            return replace(x, shape=(*x.shape[:axis], rows, *x.shape[axis:]))

        ins, outs = [axis_of(x) for x in inner.parameters], [axis_of(x) for x in inner.results]
        mapped = self.random.choice([0, 0, self.random.randrange(len(ins))])
        ins = [axis if n == mapped or self.random.randrange(2) else None for n, axis in enumerate(ins)]
        return Callee(
            f"vmap({inner.text}, {ins}, {outs if len(outs) > 1 else outs[0]})",
            list(map(stacked, inner.parameters, ins)),
            list(map(stacked, inner.results, outs)),
        )

    def with_rule(self, inner):
        """The rule is linear in the gradients, so it has a transpose for forward mode."""
        parameters = [replace(each, text=self.fresh("p")) for each in inner.parameters]
        results, gradients = (
            [replace(each, text=self.fresh(prefix), exact=False) for each in inner.results] for prefix in "yu"
        )
        floats, name = [each for each in parameters if each.is_float], self.fresh("rule")
        seeds = [each for each in gradients if each.is_float]
        with self.function(name, parameters + results + gradients):
            self.scope = parameters + [each for each in results if each.is_float]
            if self.random.randrange(3):
                self.has_false_rule = True
                slopes = [f"{self.mixed(x, self.scope[-2:]).text} * {self.spread(seeds, x)}" for x in floats]
                self.line(f"return [{', '.join(slopes)}]")
            else:
                own = self.fresh("f")
                with self.function(own, floats, is_graph=False):
                    self.bind_all(inner.results, f"{inner.text}({listed(parameters)})")
                    targets = listed(x for x in self.scope[-len(results) :] if x.is_float)
                    self.line("", f"return [{targets}]")
                rest = f"[{listed(floats)}], [{listed(seeds)}]"
                self.line(f"return vjp([{targets}], {rest}, allow_unused=True)", f"return vjp({own}, {rest})")
        return replace(inner, text=f"custom_gradient({inner.text}, {name})")

    def spread(self, terms, like):
        """A linear function of all the terms."""
        parts = []
        for x in terms:
            with self.seeing([x]):
                parts += [self.fitted("f64", like.shape, whole=True).text, f"mean({x.text})"]
        return f"({' + '.join(parts)})"

    def apply(self, callee):
        arguments = [
            self.varied(x) if self.random.randrange(4) else self.fitted(x.dtype, x.shape, x.exact, whole=True)
            for x in callee.parameters
        ]
        self.independent = []
        self.bind_all(callee.results, f"{callee.text}({listed(arguments)})")

    def derivative(self, kind):
        variables, name = self.variables(), self.fresh("f")
        self.moving += variables
        is_scalar = kind in ("grad", "hessian")
        shapes = [()] if is_scalar else [self.few() for _ in range(self.random.randint(1, 2))]
        with self.function(name, variables, is_graph=False):
            start, self.independent = len(self.scope), variables
            self.statements(self.random.randint(1, 2))
            made = self.scope[start:]
            targets = [self.bind(self.mixed(Term("", "f64", shape), variables + made)) for shape in shapes]
            self.line("", f"{name}.made = [{listed(made + targets)}]")
            self.line("", f"return [{listed(targets)}]")
        if self.random.randrange(3):  # what was differentiated is used again
            self.line("", f"{name}({listed(variables)})")
            self.line("", f"[{listed(made + targets)}] = {name}.made")
            self.scope += self.some(made, 1) + targets
        for each in [kind, *self.some(["vjp", "jvp", "jacobian"], self.random.randrange(4) == 0)]:
            self.take(each, name, targets, variables)

    def variables(self):
        count = self.random.choice([1, 1, 2])
        if self.independent and self.random.randrange(3):
            variables = self.random.sample(self.independent, min(count, len(self.independent)))
        else:
            variables = list(map(self.bind, [self.varied(Term("", "f64", self.few())) for _ in range(count)]))
        return variables if sum(prod(x.shape) for x in variables) <= MOST_DIRECTIONS else variables[:1]

    def take(self, kind, function, targets, variables):
        """A product with a vector may be taken in a closure, for one vector or for a batch."""
        seeds = [replace(x, exact=False) for x in {"vjp": targets, "jvp": variables}.get(kind, [])]
        outer = {"jacobian": targets, "hessian": variables}.get(kind)
        firsts, call = [x.shape for x in outer] if outer else [()], f"{kind}($, [{listed(variables)}]"
        inner = targets if kind == "jvp" else variables
        can_capture = all(x.text != "w" for x in variables)  # a closure reads a state afresh
        if seeds and self.random.randrange(3) == 0 and can_capture:
            parameters = listed(replace(x, text=self.fresh("p")) for x in seeds)
            call = f"(lambda {parameters}: {call}, [{parameters}]))"
            if self.random.randrange(2):
                firsts, call = [(2,)], f"vmap({call}, {[0] * len(seeds)}, {[0] * len(inner)})"
                seeds = [replace(x, shape=(2, *x.shape)) for x in seeds]
            call += f"({listed(map(self.varied, seeds))})"
        else:
            call += f", [{listed(map(self.varied, seeds))}])" if seeds else ")"

        blocks = [[Term(self.fresh("d"), "f64", first + x.shape, False) for x in inner] for first in firsts]
        pattern = ", ".join(f"[{listed(each)}]" for each in blocks)
        text = f"[{pattern}] = {call}" if outer else f"{pattern} = {call}"
        y = targets[0].text if kind in ("grad", "hessian") else f"[{listed(targets)}]"
        self.line(text.replace("$", y), text.replace("$", function))
        self.scope += [each for row in blocks for each in row]


def _order_of(plan):
    return sum(ORDERS.get(each, 0) for each in plan)
