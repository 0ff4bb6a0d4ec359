"""A model makes its mask once, and passes it to each layer. Where the layers stay calls, that would store it.

So if every call passes the same large tensor, and that is made from small ones, the callee takes those too
and makes it again. The old parameter is then dead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from xdsl.ir import Block

from mlgraph.core.elements import Shape
from mlgraph.dialects.base import Op, arguments_of, clone, position_of
from mlgraph.dialects.tensor import CallLike, CallOp, FuncOp, VmapOp
from mlgraph.dialects.tensor.control import backward_of
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.diagonals import read_by_diagonals
from mlgraph.transforms.attention.operands import is_large, operands_of, sources_of

Calls = Mapping[str, Sequence[Op]]  # the ops that name each function
LEAST_SAVING = 4  # a factor


def calls_among(ops: Iterable[Op]) -> Calls:
    calls = defaultdict[str, list[Op]](list)
    for op in ops:
        for name in filter(None, (op.callee.data if isinstance(op, CallLike) else None, backward_of(op))):
            calls[name].append(op)
    return calls


def recompute_arguments(values: Iterable[Value], frame: Shape, calls: Calls) -> bool:
    """For the parameters behind some tensors. Says if any was replaced."""
    is_changed = False
    for value in sources_of(values):
        function = value.owner.parent_op() if isinstance(value.owner, Block) else None
        if isinstance(function, FuncOp) and is_large(value, frame):
            is_changed |= _recompute(value, function.block, calls[function.symbol.data], frame, calls)
    return is_changed


def _recompute(parameter: Value, body: Block, sites: Sequence[Op], frame: Shape, calls: Calls) -> bool:
    number = position_of(parameter)
    if not all(isinstance(each, CallOp | VmapOp) for each in sites):  # a composite's signature is fixed
        return False
    if len({each.inputs[number] for each in sites}) != 1 or sites[0].inputs[number].type != parameter.type:
        return False
    recompute_arguments([sites[0].inputs[number]], frame, calls)
    read_by_diagonals([sites[0].inputs[number]], frame)
    argument = sites[0].inputs[number]
    stored = operands_of([argument], frame)
    if LEAST_SAVING * sum(each.type.size for each in stored) > argument.type.size:
        return False

    count = len(body.args)
    for each in stored:
        body.insert_arg(each.type, len(body.args))
    copies: dict[Value, Value] = dict(zip(stored, arguments_of(body)[count:]))
    for call in sites:
        call.operands = [*call.inputs, *stored]
    start = body.first_op

    def copy(value: Value) -> Value:
        if value not in copies:
            assert isinstance(value.owner, Op) and start
            op = clone(value.owner, {x: copy(x) for x in value.owner.inputs})
            body.insert_op_before(op, start)
            copies[value] = op.value
        return copies[value]

    parameter.replace_all_uses_with(copy(argument))
    return True
