"""Functions, calls, loops and branches. Regions may use the values around them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import (
    CallableOpInterface,
    EffectInstance,
    IsolatedFromAbove,
    IsTerminator,
    MemoryEffect,
    MemoryEffectKind,
    Pure,
    RecursivelySpeculatable,
    RecursiveMemoryEffect,
    ReturnLike,
    SymbolUserOpInterface,
    get_effects,
)
from xdsl.utils.exceptions import VerifyException

from mlgraph.core.elements import is_inexact
from mlgraph.dialects.attributes import Int, Text, Texts
from mlgraph.dialects.base import Op, Symbol, arguments_of, operand_of
from mlgraph.dialects.tensor.settings import Settings
from mlgraph.dialects.tensor.traits import AllocatesVariables, Forwarding
from mlgraph.dialects.types import TensorType, Value, short_type

RECOMPUTE = "mlg.recompute"  # on a function whose gradient is to save only its arguments
REPLAYS = "mlg.replays"  # on the backward half of such a function
PLACELESS = "mlg.placeless"  # on library code that many lines share. Inlined, it takes the place of the call
# A composite that is there only for its rule. Its setting `covers` has a "-" for each operand that the rule
# gives no true gradient for.
OWN_GRADIENT = "custom_gradient"


def types_of(values: Sequence[Value]) -> list[Attribute]:
    return [value.type for value in values]


def yielded(block: Block) -> tuple[Value, ...]:
    terminator = block.last_op
    return terminator.inputs if isinstance(terminator, YieldOp) else ()


def _is_scalar(value: Value, dtype: str) -> bool:
    return isinstance(value.type, TensorType) and value.type.data[:2] == (dtype, ())


@irdl_op_definition
class YieldOp(Forwarding):
    """Ends a block, and gives its results.

    1. It is the last op of a `func`, `for`, `while` or `if` block, and every such block ends in one.
    """

    name = "mlg_tensor.yield"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), ReturnLike(), Pure())

    def __init__(self, *values: Value) -> None:
        self.define(values)

    def new_names(self, operand: int) -> Iterable[Value]:
        parent = self.parent_op()
        if isinstance(parent, FuncOp):
            return [call.results[operand] for call in parent.callers()]
        if isinstance(parent, Loop):
            return parent.carried[operand], parent.results[operand]
        return [parent.results[operand]] if isinstance(parent, IfOp) else []


class _Callable(CallableOpInterface):
    @classmethod
    def get_callable_region(cls, op: Operation) -> Region:
        return op.regions[0]

    @classmethod
    def get_argument_types(cls, op: Operation) -> tuple[Attribute, ...]:
        return tuple(types_of(arguments_of(op.regions[0].block)))

    @classmethod
    def get_result_types(cls, op: Operation) -> tuple[Attribute, ...]:
        return tuple(types_of(yielded(op.regions[0].block)))


@irdl_op_definition
class FuncOp(Op):
    """A function. The last one in a module is its entry.

    State is threaded as values. The entry's trailing arguments are the states in `reads`, and its trailing
    results are new values for those in `writes`. `parameters` names the other arguments, and `structure`
    says in JSON how the other results nest.

    1. Its name is unique in the module, and it stands after every function that it calls.
    2. Each state in `reads` is declared with its argument's type, and each one in `writes` is also read.
    3. Its arguments are tensors. `parameters` and `reads` name them all, each name once on a device.
    4. `structure` is nested lists of `null`, strings, numbers of results, and tensors with run-time sizes.
       `{"vector": 0, "shape": [[1], 3]}` is the start of result 0, as rows of 3, and result 1 says how many.
       It may also list each axis's `"formulas"`, as text, and `"bounds"`, for the header of an export.
    """

    name = "mlg_tensor.func"
    symbol = prop_def(Text)
    parameters = opt_prop_def(Texts)
    reads = opt_prop_def(Texts)
    writes = opt_prop_def(Texts)
    structure = opt_prop_def(Text)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), Symbol(), _Callable())

    def __init__(
        self,
        symbol: str,
        block: Block,
        parameters: Sequence[str] = (),
        reads: Sequence[str] = (),
        writes: Sequence[str] = (),
        structure: str | None = None,
    ) -> None:
        names = {"parameters": parameters, "reads": reads, "writes": writes}
        lists: dict[str, Any] = {key: Texts(tuple(value)) for key, value in names.items() if value}
        self.define(
            blocks=[block], symbol=Text(symbol), structure=Text(structure) if structure else None, **lists
        )

    @property
    def read_states(self) -> dict[str, Value]:
        names = self.reads.data if self.reads else ()
        return dict(zip(names, arguments_of(self.block)[len(self.block.args) - len(names) :]))

    @property
    def written_states(self) -> dict[str, Value]:
        names, values = self.writes.data if self.writes else (), yielded(self.block)
        return dict(zip(names, values[len(values) - len(names) :]))

    @property
    def arguments(self) -> list[tuple[str, Value]]:
        values = arguments_of(self.block)[: len(self.block.args) - len(self.read_states)]
        names = self.parameters.data if self.parameters else [f"arg{n}" for n in range(len(values))]
        return list(zip(names, values))

    @property
    def returned(self) -> tuple[Value, ...]:
        values = yielded(self.block)
        return values[: len(values) - len(self.written_states)]

    @property
    def nesting(self) -> Any:
        if self.structure:
            return json.loads(self.structure.data)
        count = len(self.returned)
        return list(range(count)) if count > 1 else 0 if count else None

    def callers(self) -> Iterator[CallLike]:
        """They stand in later functions, so the entry has none to search."""
        later: Operation | None = self
        while later and (later := later.next_op):
            yield from (op for op in later.walk() if isinstance(op, CallLike) and op.callee == self.symbol)

    def verify_(self) -> None:
        arguments = self.block.args
        reads, writes = (each.data if each else () for each in (self.reads, self.writes))
        self.require(all(isinstance(x.type, TensorType) for x in arguments), "its arguments must be tensors")
        names = [(name, value.type.device) for name, value in self.arguments]
        named = len(self.parameters.data) if self.parameters else len(names)
        self.require(
            named + len(reads) == len(arguments) == len(set(names)) + len(set(reads)),
            f"'parameters' and 'reads' must name each of its {len(arguments)} arguments once",
        )
        self.require(
            len(set(writes) & set(reads)) == len(writes) <= len(yielded(self.block)),
            "each state in 'writes' must stand there once, be in 'reads', and be yielded",
        )
        try:
            nests = _nests(self.nesting, len(self.returned))
        except ValueError:
            nests = False
        self.require(nests, f"'structure' must be JSON that nests numbers below {len(self.returned)}")


def _nests(structure: object, count: int) -> bool:
    if isinstance(structure, list):
        return all(_nests(each, count) for each in structure)
    if isinstance(structure, dict):
        vector, shape = structure.get("vector"), structure.get("shape")
        if type(vector) is not int or not isinstance(shape, list):
            return False
        numbers = [each[0] for each in shape if isinstance(each, list) and len(each) == 1]
        sizes = [each for each in shape if type(each) is int and each >= 0]
        is_shape = len(numbers) + len(sizes) == len(shape) and all(type(each) is int for each in numbers)
        return is_shape and _nests([vector, *numbers], count)
    return 0 <= structure < count if type(structure) is int else isinstance(structure, str | None)


def find_function(user: Operation, name: str) -> FuncOp | None:
    """The function of that name in the module around an op."""
    holder = user.parent_op()
    while holder and not isinstance(holder, ModuleOp):
        holder = holder.parent_op()
    members = holder.ops if isinstance(holder, ModuleOp) else ()
    return next((op for op in members if isinstance(op, FuncOp) and op.symbol.data == name), None)


def backward_of(op: Operation) -> str | None:
    """The function that an op names as its derivative rule."""
    rule = op.properties.get("backward")
    return rule.data if isinstance(rule, Text) else None


class UsesFunctions(SymbolUserOpInterface):
    """The callee and the derivative rule exist, and have the signatures that the op needs."""

    def verify(self, op: Operation) -> None:
        if not isinstance(op.get_toplevel_object(), ModuleOp):  # it is still being built
            return
        operands, results = list(op.operand_types), list(op.result_types)
        if isinstance(op, CallLike):
            _require_signature(op, op.callee.data, *op.callee_signature())
        if rule := backward_of(op):
            floats = [each for each in operands if isinstance(each, TensorType) and is_inexact(each.dtype)]
            _require_signature(op, rule, operands + results + results, floats)


def _require_signature(
    user: Operation, name: str, takes: Sequence[Attribute], gives: Sequence[Attribute]
) -> None:
    function = find_function(user, name)
    if function is None:
        raise VerifyException(f"'{name}' is not declared before this op")
    for verb, own, needed in (
        ("takes", types_of(arguments_of(function.block)), takes),
        ("gives", types_of(yielded(function.block)), gives),
    ):
        if own != list(needed):
            expected, found = (", ".join(map(short_type, each)) for each in (own, needed))
            raise VerifyException(f"'{name}' {verb} ({expected}), not ({found})")


class _CalleeEffects(MemoryEffect):
    """A call may fail if its callee may. What the callee allocates is its own affair."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance] | None:
        assert isinstance(op, CallLike)
        effects: set[EffectInstance] = set()
        for inner in op.ops_run():
            own = get_effects(inner)
            if own is None:
                return None
            effects.update(each for each in own if each.kind is not MemoryEffectKind.ALLOC)
        return effects


class CallLike(Forwarding):
    """An op whose results are those of `callee`, a function of the module, on its operands."""

    arguments = var_operand_def(TensorType)
    callee = prop_def(Text)
    returned = var_result_def(TensorType)
    traits = traits_def(AllocatesVariables(), _CalleeEffects(), UsesFunctions())

    @property
    def function(self) -> FuncOp:
        function = find_function(self, self.callee.data)
        if function is None:
            raise VerifyException(f"'{self.callee.data}' is not declared before this op")
        return function

    def callee_signature(self) -> tuple[Sequence[Attribute], Sequence[Attribute]]:
        """The types that the callee must take and give."""
        return self.operand_types, self.result_types

    def new_names(self, operand: int) -> Iterable[Value]:
        return [arguments_of(self.function.block)[operand]]

    def ops_run(self) -> Iterator[Operation]:
        """The ops of the callee and of all that it calls, without the calls, `for` and `if` around them."""
        pending, seen = [self.function], {self.callee}
        while pending:
            for op in pending.pop().body.walk():
                if not isinstance(op, CallLike | ForOp | IfOp):
                    yield op
                elif isinstance(op, CallLike) and op.callee not in seen:
                    seen.add(op.callee)
                    pending.append(op.function)


@irdl_op_definition
class CallOp(CallLike):
    """Calls a function of the module.

    1. The operands and results have the callee's types.
    """

    name = "mlg_tensor.call"

    def __init__(self, callee: FuncOp, arguments: Sequence[Value]) -> None:
        self.define(arguments, types_of(yielded(callee.block)), callee=callee.symbol)


@irdl_op_definition
class VmapOp(CallLike):
    """Calls a function for each of `rows` rows, and stacks its results along a new first axis.

    An operand of the callee's own type is shared by all rows.

    1. Each other operand, and each result, has the callee's type with a first axis of `rows` added.
    """

    name = "mlg_tensor.vmap"
    rows = prop_def(Int)

    def __init__(self, callee: FuncOp, arguments: Sequence[Value], rows: int) -> None:
        types = [each.type.shaped((rows, *each.type.shape)) for each in yielded(callee.block)]
        self.define(arguments, types, callee=callee.symbol, rows=Int(rows))

    def callee_signature(self) -> tuple[Sequence[Attribute], Sequence[Attribute]]:
        def row_of(value: Value) -> TensorType:
            shape = value.type.shape
            self.require(
                shape[:1] == (self.rows.data,), f"{value.type.short()} has not {self.rows.data} rows"
            )
            return value.type.shaped(shape[1:])

        parameters = types_of(arguments_of(self.function.block))
        takes = [x.type if x.type in parameters[n : n + 1] else row_of(x) for n, x in enumerate(self.inputs)]
        return takes, [row_of(each) for each in self.outputs]

    def verify_(self) -> None:
        self.require(self.rows.data >= 0, "'rows' cannot be negative")


@irdl_op_definition
class CompositeOp(CallLike):
    """An operation with a name, `symbol`, which means what its decomposition `callee` computes.

    It stays whole until `mlg-implement`, which may know a faster way to compute an operation of that name
    with those `settings`. `grad` uses the rule `backward` if there is one, and otherwise the decomposition.
    One that is set `batched` cannot fail, and treats new leading axes as a batch, so `vmap` keeps it.

    1. `symbol` is a name. The operands and results have the callee's types, and sizes that are known.
    2. `backward` is a function of the module. It takes the operands, the results and their gradients,
       and gives a gradient for each float operand.
    3. After placement, the operands and results are on one device.
    """

    name = "mlg_tensor.composite"
    symbol = prop_def(Text)
    written_settings = opt_prop_def(Settings, prop_name="settings")
    backward = opt_prop_def(Text)

    def __init__(
        self,
        symbol: str,
        callee: FuncOp,
        arguments: Sequence[Value],
        settings: Mapping[str, Any] | None = None,
        backward: str | None = None,
    ) -> None:
        """`backward` is given by name, since the rule may use the composite itself."""
        self.define(
            arguments,
            types_of(yielded(callee.block)),
            symbol=Text(symbol),
            callee=callee.symbol,
            settings=Settings.of(settings) if settings else None,
            backward=Text(backward) if backward else None,
        )

    @property
    def settings(self) -> dict[str, Any]:
        return self.written_settings.mapping if self.written_settings else {}

    def verify_(self) -> None:
        self.require(self.symbol.data.isidentifier(), f"'{self.symbol.data}' is not a name")


class Loop(Forwarding):
    """A body whose results are its next arguments. The last results are the op's."""

    traits = traits_def(AllocatesVariables(), RecursiveMemoryEffect())

    @property
    def initial(self) -> tuple[Value, ...]:
        return self.inputs[len(self.inputs) - len(self.results) :]

    @property
    def carried(self) -> tuple[Value, ...]:
        arguments = arguments_of(self.block)
        return arguments[len(arguments) - len(self.results) :]

    def new_names(self, operand: int) -> Iterable[Value]:
        carry = operand - (len(self.inputs) - len(self.results))
        return (self.carried[carry], self.results[carry]) if carry >= 0 else ()

    def verify_carried(self, operands: int, arguments: int) -> None:
        lists = (self.inputs[operands:], arguments_of(self.block)[arguments:], yielded(self.block))
        self.require(
            all(types_of(each) == types_of(self.results) for each in lists),
            "a carried value must keep its type from the operand to the result",
        )


@irdl_op_definition
class ForOp(Loop):
    """Runs its body `count` times. The body's first argument counts the iterations from 0.

    If the body is one `if` on a carried value, whose other side only yields the carries, the iterations
    after that value turns false cost nothing.

    1. The count and the counter are `i64` scalars. A negative count runs nothing.
    2. The other operands, the other arguments, the yielded values and the results have the same types.
    3. After placement the counter is unused: a loop that needs one carries it.
    """

    name = "mlg_tensor.for"
    traits = traits_def(RecursivelySpeculatable())
    count = operand_of(TensorType)
    starts = var_operand_def(TensorType)
    ends = var_result_def(TensorType)
    body = region_def("single_block")

    def __init__(self, count: Value, initial: Sequence[Value], block: Block) -> None:
        self.define([count, *initial], types_of(initial), [block])

    @property
    def counter(self) -> Value:
        return arguments_of(self.block)[0]

    @property
    def guard(self) -> IfOp | None:
        """The branch on a carried flag that is the whole body, if it only hands the carries on otherwise.

        Once that flag is false no iteration does anything, so the loop can end. A `break` has this form.
        """
        branch = self.block.first_op
        if not isinstance(branch, IfOp) or branch.condition not in self.carried:
            return None
        otherwise = branch.otherwise.block
        if branch.next_op is not self.block.last_op or otherwise.first_op is not otherwise.last_op:
            return None
        skipped = dict(zip(branch.outputs, yielded(otherwise)))
        hands_on = all(skipped.get(new, new) is old for old, new in zip(self.carried, yielded(self.block)))
        return branch if hands_on else None

    def verify_(self) -> None:
        self.verify_carried(1, 1)
        scalars = self.block.args and _is_scalar(self.count, "i64") and _is_scalar(self.counter, "i64")
        self.require(scalars, "the count and the counter must be i64 scalars")


@irdl_op_definition
class WhileOp(Loop):
    """Runs its body for as long as the first carried value is true.

    If that value has axes, it holds a flag for each row of a batch, and the body runs while any is true. The
    body must then leave alone each row whose flag is false, the flag included, so a row may stop on its own.

    1. The first operand is `bool`. Its axes, if it has any, are the first axes of every carry that changes.
    2. The operands, the arguments, the yielded values and the results have the same types.
    """

    name = "mlg_tensor.while"
    starts = var_operand_def(TensorType)
    ends = var_result_def(TensorType)
    body = region_def("single_block")

    def __init__(self, initial: Sequence[Value], block: Block) -> None:
        self.define(initial, types_of(initial), [block])

    def verify_(self) -> None:
        self.require(self.inputs and self.inputs[0].type.dtype == "bool", "the condition must be bool")
        self.verify_carried(0, 0)
        rows = self.inputs[0].type.shape
        for old, new in zip(self.carried, yielded(self.block)):
            has_rows = old.type.shape[: len(rows)] == rows
            self.require(has_rows or new is old, "a carry that changes must start with the condition's axes")


@irdl_op_definition
class IfOp(Op):
    """Runs one of two blocks.

    1. The condition is a `bool` scalar. Both blocks take no arguments and yield the results' types.
    """

    name = "mlg_tensor.if"
    traits = traits_def(AllocatesVariables(), RecursiveMemoryEffect(), RecursivelySpeculatable())
    condition = operand_of(TensorType)
    chosen = var_result_def(TensorType)
    then = region_def("single_block")
    otherwise = region_def("single_block")

    def __init__(self, condition: Value, then: Block, otherwise: Block) -> None:
        self.define([condition], types_of(yielded(then)), [then, otherwise])

    def verify_(self) -> None:
        self.require(_is_scalar(self.condition, "bool"), "the condition must be a bool scalar")
        for block in self.blocks:
            agrees = not block.args and types_of(yielded(block)) == types_of(self.results)
            self.require(agrees, "both branches must yield the results' types")
