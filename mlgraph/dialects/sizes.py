"""What a padded module remembers of its run-time sizes, for its callers and for the report."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.errors import CompileError, Place
from mlgraph.core.plan import Bound
from mlgraph.core.signature import Formula
from mlgraph.dialects.attributes import Text

SIZES = "mlg.sizes"


class RunTimeSizes(NamedTuple):
    bounds: Sequence[Bound]
    shapes: Mapping[str, tuple[Formula, ...]]  # of the arguments that are passed as vectors

    def record_in(self, module: ModuleOp) -> None:
        module.attributes[SIZES] = Text(json.dumps(self))

    @staticmethod
    def of(module: ModuleOp) -> RunTimeSizes:
        if not isinstance(recorded := module.attributes.get(SIZES), Text):
            return RunTimeSizes((), {})
        try:
            bounds, shapes = json.loads(recorded.data)
            return RunTimeSizes(
                [Bound(name, int(most), place and Place(*place)) for name, most, place in bounds],
                {name: _as_tuples(shape) for name, shape in shapes.items()},
            )
        except (AttributeError, TypeError, ValueError):
            raise CompileError(
                f"'{SIZES}' must be JSON with a list of bounds and a table of shapes"
            ) from None


def _as_tuples(item: Any) -> Any:
    return tuple(map(_as_tuples, item)) if isinstance(item, list) else item
