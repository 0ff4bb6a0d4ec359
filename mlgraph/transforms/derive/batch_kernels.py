"""`vmap` over what cannot be opened, such as a custom kernel.

A kernel's body is given each row's part of its tensors, under its own names. Then one launch serves all rows:
each is a task on the CPU, and a layer of the grid on a GPU. Failing that, a loop takes one row at a time.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from xdsl.ir import Block

from mlgraph.core.elements import C_TYPES
from mlgraph.dialects.attributes import Int, Ints, Texts
from mlgraph.dialects.base import Op, arguments_of, clone
from mlgraph.dialects.tensor import Builder, CustomOp, ForOp, FuncOp, IfOp, TensorType, YieldOp
from mlgraph.dialects.tensor.control import types_of
from mlgraph.dialects.types import Value
from mlgraph.transforms.derive.rows import Rows

DEEPEST_GRID = 65_535
# A body that keeps something between calls, or could see the grid's third axis.
_NEEDS_OWN_LAUNCH = re.compile(r"\b(static|extern|asm|[ds]?rand\w*|mlg_task|(blockIdx|gridDim)(?!\.[xy]))\b")


def runs_side_by_side(op: CustomOp, rows: Rows) -> bool:
    fits = not op.launch or (op.launch.data[2] == 1 and rows.count <= DEEPEST_GRID)
    is_plain = not any(_NEEDS_OWN_LAUNCH.search(body.data[2]) for body in (op.c, op.cuda) if body)
    return rows.mask is None and not op.tasks and fits and is_plain


def side_by_side(op: CustomOp, rows: Rows, rule: FuncOp | None) -> CustomOp:
    tensors = dict(zip(op.names.data, (*op.inputs, *op.outputs)))
    mapped = {name: x for name, x in tensors.items() if x in rows.varying}

    def for_row(body: Texts, row: str) -> Texts:
        file, line, text = body.data
        pointers = "".join(
            "const " * (x in op.inputs)
            + f"{C_TYPES[x.type.dtype]} *{name} = mlg_rows_{name} + {row} * {x.type.size}LL; "
            for name, x in mapped.items()
        )
        return Texts((file, str(max(1, int(line) - 1)), f"{pointers}{{\n{text}\n}}"))

    properties = dict(op.properties, names=Texts(tuple("mlg_rows_" * (x in mapped) + x for x in tensors)))
    if op.c:
        properties |= {"c": for_row(op.c, "mlg_task"), "tasks": Int(rows.count)}
    if op.cuda and op.launch:
        launch = Ints((*op.launch.data[:2], rows.count, *op.launch.data[3:]))
        properties |= {"cuda": for_row(op.cuda, "blockIdx.z"), "launch": launch}
    if rule:
        properties["backward"] = rule.symbol
    return CustomOp([rows.copy_of(x) for x in op.inputs], [rows.type_of(x) for x in op.outputs], **properties)


def only_if(builder: Builder, condition: Value, op: Op) -> Sequence[Value]:
    """The op's results, or zeros."""
    then, otherwise = builder.inside(Block()), builder.inside(Block())
    then.insert(YieldOp(*then.insert(op)))
    otherwise.insert(YieldOp(*(otherwise.full(each.type, 0) for each in op.outputs)))
    return builder.insert(IfOp(condition, then.block, otherwise.block))


def row_by_row(op: Op, rows: Rows) -> Sequence[Value]:
    stacks = [rows.empty_stack(rows.count, each) for each in op.outputs]
    count = rows.full(TensorType.of("i64"), rows.count)
    block = Block(arg_types=types_of([count, *stacks]))
    inside, (row, *carried) = rows.inside(block), arguments_of(block)
    operands = {
        x: inside.layer(rows.copy_of(x), row) if x in rows.varying else rows.copy_of(x) for x in op.inputs
    }
    copy = clone(op, operands)
    results = (
        inside.insert(copy) if rows.mask is None else only_if(inside, inside.layer(rows.mask, row), copy)
    )
    inside.insert(YieldOp(*(inside.with_layer(stack, row, each) for stack, each in zip(carried, results))))
    return rows.insert(ForOp(count, stacks, block))
