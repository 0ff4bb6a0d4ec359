"""The `bounds` option, and the run-time sizes that a call's arguments have."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from mlgraph.core.elements import Shape
from mlgraph.core.errors import InputError, did_you_mean
from mlgraph.core.signature import Outline, Parameter, value_of
from mlgraph.core.sizes import Size

Bounds = tuple[tuple[str, int], ...]

MOST_ELEMENTS = 2**48


def checked_bounds(bounds: object) -> Bounds:
    if not (isinstance(bounds, Mapping) and all(isinstance(name, str) for name in bounds)):
        raise InputError("'bounds' maps sizes to their largest values", hint="write bounds={'B': 512}")
    for name, bound in bounds.items():
        if isinstance(bound, bool) or not (hasattr(bound, "__index__") and 0 < bound <= MOST_ELEMENTS):
            raise InputError(f"the bound of {name} must be an integer from 1 to 2**48, not {bound!r}")
    return tuple((name, int(bound)) for name, bound in bounds.items())


def with_bounds(outline: Outline, bounds: Bounds) -> Outline:
    """Each parameter gets all the bounds of its graph. Of two for one size, the lower holds."""
    parameters = [each for graph in outline.graphs.values() for each in graph]
    sizes = {
        size for each in parameters for size in each.shape if isinstance(size, str) and size.isidentifier()
    }
    untyped = {each.name for each in parameters if each.dtype is None}
    for name, _ in bounds:
        owner, *path = name.split(".")
        if name not in sizes and not (
            owner in untyped and path and all(re.fullmatch("0|[1-9][0-9]*", x) for x in path)
        ):
            known = f"its sizes are {', '.join(sorted(sizes))}" if sizes else "no parameter's type names one"
            hint = did_you_mean(name, sizes) or f"{known}, and 'x.0' is axis 0 of an untyped parameter x"
            raise InputError(f"the program has no size '{name}' to bound", hint=hint)

    def bounded(graph: Sequence[Parameter]) -> tuple[Parameter, ...]:
        given = [*bounds, *(bound for each in graph for bound in each.bounds)]
        lowest = tuple(dict(sorted(given, reverse=True)).items())
        return tuple(each._replace(bounds=lowest) for each in graph)

    return outline._replace(graphs={name: bounded(graph) for name, graph in outline.graphs.items()})


def bounds_of(graph: Sequence[Parameter]) -> dict[str, int]:
    """Once `with_bounds` has given them to each parameter."""
    return dict(graph[0].bounds) if graph else {}


class Extents:
    """The value of each run-time size in one call."""

    def __init__(self, graph: str, parameters: Sequence[Parameter], shapes: Mapping[str, Shape]) -> None:
        """`shapes` has those of the typed arguments, which agree on each size."""
        self._graph, self._bounds = graph, bounds_of(parameters)
        self.values: dict[str, int] = {}
        self._named: dict[str, int] = {}
        for each in parameters:
            for name, size in zip(each.shape, shapes.get(each.name, ())):
                if isinstance(name, str) and (name.isidentifier() or name in self._bounds):
                    self._named[name] = self._size(name, size, each.name)

    def of_typed(self, parameter: Parameter, shape: Shape) -> Shape:
        sizes = list(shape)
        for axis, formula in enumerate(parameter.formulas):
            if isinstance(size := value_of(formula, self._named), Size):
                if (expected := size.at(self.values)) != shape[axis]:
                    raise InputError(
                        f"'{parameter.name}' of {self._graph} must be {parameter.describe_type()}, so its "
                        f"axis {axis} must have {expected} elements, but it has {shape[axis]}"
                    )
                sizes[axis] = size
        return tuple(sizes)

    def of_untyped(self, name: str, shape: Shape) -> Shape:
        return tuple(self._size(f"{name}.{axis}", size, name) for axis, size in enumerate(shape))

    def _size(self, name: str, size: int, argument: str) -> int:
        if (bound := self._bounds.get(name)) is None:
            return size
        if size > bound:
            raise InputError(
                f"'{argument}' of {self._graph} makes {name} {size}, which is past its bound of {bound}",
                hint="raise the bound, or pass the data in parts",
            )
        self.values[name] = size
        return Size.given(name, bound)
