"""Says which argument keeps a graph being compiled again, and what to do about it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mlgraph.api.bounds import Bounds
from mlgraph.core.signature import ArgumentType, Dense, Items, Known, Parameter, Signature, Sparse


def advice(
    graph: str, parameters: Sequence[Parameter], signatures: Sequence[Signature], bounds: Bounds
) -> str:
    calls = [dict(each) for each in signatures]
    seen = {
        name: list(dict.fromkeys(each[name] for each in calls if name in each))
        for call in calls
        for name in call
    }
    name = max(seen, key=lambda each: len(seen[each]))
    examples = ", ".join(str(each)[:40] for each in seen[name][:3])
    remedy = _remedy(name, seen[name])
    if _changing_sizes([each for each in parameters if each.name == name], signatures):
        written = json.dumps(dict(bounds) | _changing_sizes(parameters, signatures))
        remedy = f"to compile it once for all sizes up to a bound, load it with bounds={written}"
    return (
        f"{graph} has been compiled {len(calls)} times, because its argument '{name}' keeps changing "
        f"({examples}, ...); {remedy}"
    )


def _changing_sizes(parameters: Sequence[Parameter], signatures: Sequence[Signature]) -> dict[str, int]:
    """Those that can have a bound, each with the power of two above all its values."""
    seen, fixed = defaultdict(set), set[object]()
    for types in map(dict, signatures):
        for parameter in (each for each in parameters if each.name in types):
            for name, type_ in _arrays_in(parameter.name, types[parameter.name]):
                axes = (
                    parameter.shape if parameter.dtype else [f"{name}.{n}" for n in range(len(type_.shape))]
                )
                for axis, size in zip(axes, type_.shape):
                    if isinstance(axis, str) and (axis.isidentifier() or not parameter.dtype):
                        seen[axis].add(size)
                if isinstance(type_, Sparse):
                    fixed.update(axes)
    return {x: 1 << max(sizes).bit_length() for x, sizes in seen.items() if len(sizes) > 1 and x not in fixed}


def _arrays_in(name: str, type_: ArgumentType) -> Iterator[tuple[str, Dense | Sparse]]:
    if isinstance(type_, Items):
        for number, item in enumerate(type_.items):
            yield from _arrays_in(f"{name}.{number}", item)
    elif not isinstance(type_, Known):
        yield name, type_


def _remedy(name: str, types: Sequence[ArgumentType]) -> str:
    if declared := _type_of_literal(types[-1]):
        return f"an untyped number is compiled in, so give it a type: '{name}: {declared}'"
    if isinstance(types[-1], Dense | Sparse):
        if len({each.shape for each in types if isinstance(each, Dense | Sparse)}) == 1:
            return "give it a type, and it will be converted"
        return "each shape is compiled anew, so pad it to a few fixed sizes"
    return "each such value is compiled in, so give it a type and pass a tensor"


def _type_of_literal(type_: ArgumentType) -> str | None:
    shape = []
    while isinstance(type_, Items) and type_.items:
        shape.append(len(type_.items))
        type_ = type_.items[0]
    if not isinstance(type_, Known) or not isinstance(type_.value, int | float | complex):
        return None
    return str(
        Dense({bool: "bool", int: "i64", float: "f32", complex: "c64"}[type(type_.value)], tuple(shape))
    )
