"""The tables of runtime/library.h for one export, and the functions that its header declares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from mlgraph.core.elements import is_complex, item_size
from mlgraph.core.plan import Check
from mlgraph.core.sizes import Atom, Size
from mlgraph.exec.cpu.words import PARAMETERS, Code, Kind, Links, Word
from mlgraph.standalone.interface import Function, Interface, RunTimeSize, Tensor
from mlgraph.standalone.kernels import launchable
from mlgraph.standalone.layout import WEIGHTS_AT, Layout, bytes_of
from mlgraph.standalone.spelling import comment, string, wrapped
from mlgraph.standalone.weights import Weights

_CULPRIT, _NUMBER_BYTES = "\1", 20  # stands for the offending value in a message, and the most that it takes
_LEAST_ERROR_BYTES = 4608  # a path, and a sentence


def table_sizes(interface: Interface) -> Iterator[str]:
    """The macros that a model's own size depends on."""
    messages = (_message(each) for function in interface.functions for each in function.plan.checks)
    longest = max((len(string(x)) + _NUMBER_BYTES * x.count(_CULPRIT) for x in messages), default=0)
    yield f"#define MLG_MATRICES {sum(len(each.matrices) for each in interface.functions)}"
    yield f"#define MLG_NUMBER_BYTES {_NUMBER_BYTES}"
    yield f"#define MLG_ERROR_BYTES {max(longest, _LEAST_ERROR_BYTES)}\n"


def library_tables(interface: Interface, weights: Weights, layout: Layout) -> Iterator[str]:
    name, model = interface.name, f"{interface.name}_model"
    types = {x.name: x for each in interface.functions for x in each.plan.bindings if x.role == "state"}
    states = [
        (string(x.name), WEIGHTS_AT + weights.offsets[x.name], bytes_of(types[x.name]))
        for x in weights.states
    ]
    yield from _table("MlgNamedState", "mlg_states", states)
    fields = (
        string(name), _braced(weights.identity), WEIGHTS_AT, weights.size, WEIGHTS_AT + weights.states_size,
        layout.spare_at, layout.bytes, layout.filled_bytes, layout.log_bytes, layout.fetched_bytes,
        *_counted("mlg_states", states),
    )  # fmt: skip
    yield wrapped("static const MlgLibrary mlg_library = {", fields, "};\n")
    yield f"{model} *{name}_create(const char *weights_path, int threads) {{"
    yield f"    return ({model} *)mlg_create(&mlg_library, weights_path, threads);\n}}"
    yield f"void {name}_destroy({model} *model) {{ mlg_destroy((MlgModel *)model); }}"
    yield f"const char *{name}_error(const {model} *model) {{ return mlg_error((const MlgModel *)model); }}"
    yield f"int {name}_save({model} *model, const char *path) {{ return mlg_save((MlgModel *)model, path); }}"
    yield f"void *{name}_state({model} *model, const char *name, size_t *bytes) {{"
    yield "    return mlg_state((MlgModel *)model, name, bytes);\n}\n"
    for number in range(len(interface.functions)):
        yield from _GraphTables(interface, number, weights, layout).lines()


class _GraphTables:
    def __init__(self, interface: Interface, number: int, weights: Weights, layout: Layout) -> None:
        self._function, self._rooms = interface.functions[number], layout.rooms[number]
        self._prefix, self._model, self._layout = f"mlg_graph{number}", f"{interface.name}_model", layout
        self._first_matrix = sum(len(each.matrices) for each in interface.functions[:number])
        self._plan = plan = self._function.plan
        self._device = interface.target.device
        constants = [WEIGHTS_AT + weights.offsets[each] for each in plan.constants]
        links = Links(
            constants, 0, lambda step, _: launchable(number, plan.kernels[step.kernel]), self._device
        )
        self._code = Code(plan, links, commits=bool(plan.written_states))

    def lines(self) -> Iterator[str]:
        function, plan, rooms, prefix = self._function, self._plan, self._rooms, self._prefix
        yield comment(f"---- {function.graph} ----") + "\n"
        yield f"static const i64 {prefix}_code[] = {{"
        yield from (wrapped("    ", step, ",", " " * 8) for step in _by_step(self._code.words))
        yield "};"
        bases = [0, self._layout.arena_at, 0, *(rooms.offsets[n] for n in range(len(plan.bindings)))]
        yield wrapped(f"static const i64 {prefix}_bases[] = {{", bases, "};")
        at_risk, sizes, tensors, matrices = self._at_risk(), self._sizes(), self._tensors(), self._matrices()
        yield from _table("MlgStateAtRisk", f"{prefix}_at_risk", at_risk)
        yield from _table("MlgSize", f"{prefix}_sizes", sizes)
        yield from _table("MlgTensor", f"{prefix}_tensors", tensors)
        yield from _table("MlgMatrix", f"{prefix}_matrices", matrices)
        messages = [string(_message(each)) for each in plan.checks]
        yield wrapped(f"static const char *const {prefix}_messages[] = {{", [*messages, 0], "};\n")
        yield f"static i64 {prefix}_bytes(i64 tensor, const i64 *size) {{"
        for number, tensor in enumerate(function.tensors):
            yield f"    if (tensor == {number}) return {_bytes_formula(tensor, function)};"
        yield "    return 0;\n}\n"
        fields = (
            string(function.graph), f"{prefix}_code", self._code.starts[-1],
            plan.undo.logs[self._device].size, int(bool(plan.written_states)),
            *_counted(f"{prefix}_bases", bases), *_counted(f"{prefix}_at_risk", at_risk),
            len(function.sizes), *_counted(f"{prefix}_sizes", sizes),
            len(tensors) - len(function.results), *_counted(f"{prefix}_tensors", tensors), f"{prefix}_bytes",
            *_counted(f"{prefix}_matrices", matrices), f"{prefix}_messages",
        )  # fmt: skip
        yield wrapped(f"static const MlgGraph {prefix} = {{", fields, "};\n")
        yield from self._definition()

    def _definition(self) -> Iterator[str]:
        """Its parameters go by number, since a system header may define any name."""
        function = self._function
        own = {name: f"p{number}" for number, (_, name) in enumerate(function.parameters())}
        parameters = (type_ + own[name] for type_, name in function.parameters())
        yield wrapped(f"int {function.symbol}(", [f"{self._model} *model", *parameters], ") {", " " * 8)
        sizes = [*(own[each.name] for each in function.sizes), *[0] * len(function.result_sizes), 0]
        tensors = [*(f"(void *){own[each.name]}" for each in function.tensors), 0]
        matrices = [*(_braced(map(own.get, each.names)) for each in function.matrices), "{0, 0, 0}"]
        yield wrapped("    i64 sizes[] = {", sizes, "};", " " * 8)
        yield wrapped("    void *tensors[] = {", tensors, "};", " " * 8)
        yield wrapped("    MlgRows matrices[] = {", matrices, "};", " " * 8)
        yield f"    return mlg_call((MlgModel *)model, &{self._prefix}, sizes, tensors, matrices);\n}}\n"

    def _at_risk(self) -> list[Sequence[object]]:
        rows: list[Sequence[object]] = []
        spare_at = 0
        for number in self._plan.undo.states:
            size, dtype = bytes_of(self._plan.bindings[number]), self._plan.bindings[number].type.dtype
            rows.append((self._rooms.offsets[number], size, item_size(dtype) >> is_complex(dtype), spare_at))
            spare_at += size
        return rows

    def _sizes(self) -> list[Sequence[object]]:
        sizes = *self._function.sizes, *self._function.result_sizes
        return [(string(each.title), at, each.most) for each, at in zip(sizes, self._rooms.sizes)]

    def _tensors(self) -> list[Sequence[object]]:
        rows: list[Sequence[object]] = []
        for tensor, is_staged in zip(self._function.tensors, self._rooms.staged):
            size = 0 if tensor.binding is None else bytes_of(self._plan.bindings[tensor.binding])
            rows.append((string(tensor.title), _base(tensor.binding), size, int(is_staged)))
        return rows

    def _matrices(self) -> list[Sequence[object]]:
        rows: list[Sequence[object]] = []
        for number, (x, parts) in enumerate(zip(self._function.matrices, self._rooms.matrices)):
            facts = self._first_matrix + number, *x.type.shape, item_size(x.type.dtype), x.least, x.most
            rooms = _braced(_braced((_base(binding), at, size)) for binding, at, size in parts)
            rows.append((string(x.title), *facts, rooms))
        return rows


def _base(binding: int | None) -> int:
    return 0 if binding is None else PARAMETERS + binding


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _table(type_: str, name: str, rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """C has no empty array."""
    if rows:
        yield "\n".join([f"static const {type_} {name}[] = {{", *(f"    {_braced(x)}," for x in rows), "};"])


def _counted(name: str, rows: Sequence[object]) -> tuple[int, str]:
    return len(rows), name if rows else "0"


def _by_step(words: Sequence[Word]) -> list[list[Word]]:
    steps: list[list[Word]] = []
    for word in words:
        if isinstance(word, Kind):
            steps.append([f"MLG_{word.name}"])
        else:
            steps[-1].append(word)
    return steps


def _message(check: Check) -> str:
    """As the first line of the `RunError`."""
    parts = check.message.replace(_CULPRIT, "?").split("{{}}")
    place = str(check.place).replace(_CULPRIT, "?")
    return f"{place}: error: " * bool(check.place) + "{}".join(x.replace("{}", _CULPRIT) for x in parts)


def _bytes_formula(tensor: Tensor, function: Function) -> str:
    given = [each.title for each in function.sizes]

    def of_atom(atom: Atom) -> str:
        """In an argument's type, the only derived atoms are quotients."""
        if atom.fn:
            return f"mlg_quotient({', '.join(map(spelt, atom.operands))})"
        return f"size[{given.index(atom.name)}]"

    def spelt(size: int | RunTimeSize) -> str:
        if isinstance(size, RunTimeSize):
            return f"size[{len(given) + function.result_sizes.index(size)}]"
        if not isinstance(size, Size):
            return str(size)
        return " + ".join(
            " * ".join([*map(of_atom, x), *[str(n)] * (n != 1 or not x)]) for x, n in size.terms
        )

    if not tensor.is_bounded:
        return str(tensor.room * item_size(tensor.dtype))
    return reduce("mlg_times({}, {})".format, map(spelt, tensor.shape), str(item_size(tensor.dtype)))
