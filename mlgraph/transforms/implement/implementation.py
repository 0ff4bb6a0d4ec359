"""One way to compute a composite or a primitive: a row of `IMPLEMENTATIONS`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import CompositeOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule


class Implementation(NamedTuple):
    name: str | None  # that `--disable` takes. It has none if nothing else can compute the op
    purpose: str
    of: str | type[Op]  # a composite's name, or a primitive
    build: Callable[[Rewriter, Any], Value | Sequence[Value] | None]  # gives None to decline

    def rewrite(self, rewriter: Rewriter, op: Op) -> Value | Sequence[Value] | None:
        """No implementation has to think of empty tensors."""
        is_other = isinstance(op, CompositeOp) and op.symbol.data != self.of
        is_empty = not all(each.type.size for each in (*op.inputs, *op.outputs))
        return None if is_other or is_empty else self.build(rewriter, op)

    @property
    def rule(self) -> Rule:
        return Rule(self.name, (CompositeOp if isinstance(self.of, str) else self.of,), self.rewrite)
