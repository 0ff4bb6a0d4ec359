"""Says which argument keeps a graph being compiled again, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence

from mlgraph.core.signature import ArgumentType, Dense, Items, Known, Signature, Sparse


def advice(graph: str, signatures: Sequence[Signature]) -> str:
    calls = [dict(each) for each in signatures]
    seen = {
        name: list(dict.fromkeys(each[name] for each in calls if name in each))
        for call in calls
        for name in call
    }
    name = max(seen, key=lambda each: len(seen[each]))
    examples = ", ".join(str(each)[:40] for each in seen[name][:3])
    return (
        f"{graph} has been compiled {len(calls)} times, because its argument '{name}' keeps changing "
        f"({examples}, ...); {_remedy(name, seen[name])}"
    )


def _remedy(name: str, types: Sequence[ArgumentType]) -> str:
    if declared := _type_of_literal(types[-1]):
        return f"an untyped number is compiled in, so give it a type: '{name}: {declared}'"
    if all(isinstance(each, Sparse) and each[:2] == types[0][:2] for each in types):
        return (
            "a graph that reads .values is compiled for each count of them, so pad the matrices to one count"
        )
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
