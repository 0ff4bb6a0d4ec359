"""Writes plans as a library that needs no Python: a header, one file of C or CUDA, and the weights.

The kernels are the plans' own, and the `cpu` device's interpreter runs them. This adds an interface in C.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from mlgraph.core.elements import Array
from mlgraph.core.target import Target
from mlgraph.standalone.header import header_text
from mlgraph.standalone.interface import Compiled, Interface
from mlgraph.standalone.layout import Layout
from mlgraph.standalone.refusals import require_exportable
from mlgraph.standalone.source import source_text
from mlgraph.standalone.weights import Weights


class Library:
    def __init__(
        self, name: str, origin: str, graphs: Sequence[Compiled], states: Mapping[str, Array], target: Target
    ) -> None:
        """`origin` names the program, and `states` has a value for each that a plan binds."""
        require_exportable(name, graphs, target)
        self.interface = Interface(name, origin, graphs, target)
        self._weights = Weights(name, [each.plan for each in graphs], states)
        self._layout = Layout(self.interface, self._weights)

    def files(self) -> dict[str, Iterable[bytes | memoryview]]:
        """The header, the source and the weights, by their names. The last has the states' own memory."""
        parts, name = (self.interface, self._weights, self._layout), self.interface.name
        return {
            f"{name}.h": [header_text(*parts).encode()],
            self.interface.source_name: [source_text(*parts).encode(errors="surrogateescape")],
            f"{name}.bin": self._weights.file(),
        }
