"""The functions of a module while derivatives and `vmap` are expanded, which adds more."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from xdsl.ir import Block

from mlgraph.core.errors import CompileError
from mlgraph.core.symbols import Derived, derived_symbol
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.tensor import CallLike, FuncOp, VmapOp
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.transforms.tensor.effects import Exchanges


class Functions:
    def __init__(self, by_name: dict[str, FuncOp], expand: Callable[[Op], None]) -> None:
        """`expand` replaces one derivative or `vmap`, given that those before it and inside it are gone."""
        self.by_name, self._expand = by_name, expand
        self.dependence = Dependence(by_name, differentiable=True)
        self.exchanges = Exchanges(by_name)
        self._expanded: set[str] = set()
        self._under_way: set[str] = set()

    def expanded(self, name: str) -> FuncOp:
        """The function with no derivative and no `vmap` left in it, or in what it calls."""
        if name in self._under_way:
            raise CompileError(
                "a backward graph cannot take a gradient through its own operation",
                hint="differentiate the formula of the operation instead",
            )
        function = self.by_name[name]
        if name not in self._expanded:
            self._under_way.add(name)
            for op in [op for op in nested_ops(function.block) if isinstance(op, CallLike | Derivative)]:
                if isinstance(op, CallLike):
                    self.expanded(op.callee.data)
                if isinstance(op, Derivative | VmapOp):
                    self._expand(op)
            self._under_way.remove(name)
            self.exchanges.forget(name)  # a derivative may have brought in a rule's
            self._expanded.add(name)
        return function

    def derive(self, source: FuncOp, kind: Derived, block: Block) -> FuncOp:
        """A new function, which has the name and the marks of the one that it is made from."""
        symbols = (derived_symbol(source.symbol.data, kind, variant) for variant in count())
        function = FuncOp(next(each for each in symbols if each not in self.by_name), block)
        function.attributes = dict(source.attributes)
        self.by_name[function.symbol.data] = function
        self._expanded.add(function.symbol.data)
        return function
