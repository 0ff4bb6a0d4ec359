"""Translates a graph once for each case, where a rank depends on a size that is still a symbol.

Every rule needs the ranks of its inputs. So from such a node on, the rest of the graph is written on both
sides of a compile-time `if`, and the compiler takes the side that the sizes select:

    if steps == 1 {                     # was: h = If(steps == 1, Squeeze(x), x); y = Relu(h)
        return relu(squeeze(x, 1))
    } else {
        return relu(x)
    }

Often the rest makes sense on one side only. The other side then becomes an `assert`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from mlgraph.frontend.importers.onnx.scope import Scope
from mlgraph.frontend.importers.onnx.translator import Translator, origin_of, place_of
from mlgraph.frontend.importers.onnx.values import NotKnownError, OpenCaseError, Value

_MOST_SPLITS = 31  # each writes the rest of the graph once more


class _Side(NamedTuple):
    statements: list[ast.stmt]
    refusals: dict[str, list[str]]
    outputs: list[list[Value]]  # of each case within it


class Cases:
    def __init__(self, translator: Translator, graph: GraphProto) -> None:
        self._translator, self._graph = translator, graph
        self._splits = 0

    def write(self, nodes: Sequence[NodeProto], scope: Scope) -> list[list[Value]]:
        """These nodes and the `return` after them. Gives the outputs of each case."""
        translator, script = self._translator, self._translator.script
        for position, node in enumerate(nodes):
            earlier_names = len(script.names)
            try:
                translator.node(node, scope)
            except OpenCaseError as error:
                inner_names = list(script.names)[earlier_names:]
                if self._splits < _MOST_SPLITS and not error.mentions(inner_names):
                    return self._split(error.condition, nodes[position:], scope)
                with translator.noting(place_of(node), scope, node.output):
                    raise NotKnownError(error.what) from None
        outputs = []
        for each in self._graph.output:
            with translator.noting(f"output '{each.name}'", scope):
                outputs.append(scope.output(each.name))
        script.write(f"return {', '.join(map(str, outputs))}")
        return [outputs]

    def _split(self, condition: str, nodes: Sequence[NodeProto], scope: Scope) -> list[list[Value]]:
        translator, script = self._translator, self._translator.script
        self._splits += 1
        true, false = (
            self._side(nodes, replace(scope.inner(), assumed={**scope.assumed, condition: truth}))
            for truth in (True, False)
        )
        for kept, lost, needed in ((true, false, condition), (false, true, f"not ({condition})")):
            if lost.refusals.keys() - translator.undecided and not kept.refusals:
                script.write(f"assert {needed}, {_explanation(lost)!r}")
                script.statements += kept.statements
                return kept.outputs
        for cause, places in (*true.refusals.items(), *false.refusals.items()):
            translator.refusals.setdefault(cause, []).extend(places)
        with script.writing_for(origin_of(nodes[0])):
            script.compound(f"if {condition}", true.statements, false.statements)
        return true.outputs + false.outputs

    def _side(self, nodes: Sequence[NodeProto], scope: Scope) -> _Side:
        translator, statements = self._translator, list[ast.stmt]()
        earlier, translator.refusals = translator.refusals, {}
        with translator.script.block(statements):
            outputs = self.write(nodes, scope)
        refusals, translator.refusals = translator.refusals, earlier
        return _Side(statements, refusals, outputs)


def _explanation(side: _Side) -> str:
    """In characters that need no escapes, since it quotes the model's own names."""
    cause, places = next(iter(side.refusals.items()))
    return re.sub(r"[^\w ,.:=/\[\]-]", "", f"with these sizes the model has {cause}, at {places[0]}")
